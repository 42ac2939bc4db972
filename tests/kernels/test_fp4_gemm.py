"""The FP4 GEMMs in the simulator, their checks of their arguments, and their planner."""

import itertools

import pytest
import torch

import precast_kernels as pk
from precast_kernels._host.binaries import library
from precast_kernels.fp4_gemm.plan import (
    GemmConfig,
    Plan,
    best_plan,
    built_configs,
    candidates,
    choose_plan,
)
from precast_kernels.fp4_gemm.problem import GemmShape, prequant_problem
from precast_kernels.fp4_gemm.samples import fused_arguments, nvfp4_arguments, prequant_arguments
from tests.support.suites.fp4_gemm import TestMxfp4, TestNvfp4, blocked_view, odd_start, spaced_rows

__all__ = ["TestMxfp4", "TestNvfp4"]

# sm103 and sm120 have sm100's source and constants. Only binaries have gfx950's FP4 conversions.
TARGETS = ["sm100", "gfx950:binaries"]

GEMMS = [("mxfp4_gemm",), ("mxfp4_gemm_prequant",), ("nvfp4_gemm", "nvfp4_gemv")]


def shifted(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


BAD = [
    ("mxfp4_gemm", 0, torch.Tensor.half, TypeError, "a must have dtype"),
    ("mxfp4_gemm", 0, lambda a: a[:, :64], ValueError, r"a must have shape \[M, 128\]"),
    ("mxfp4_gemm", 0, lambda a: a.T.contiguous().T, ValueError, "a must be contiguous"),
    ("mxfp4_gemm", 0, shifted, ValueError, "a must start at a multiple of 16"),
    ("mxfp4_gemm", 1, lambda b: b[:8], ValueError, "N a multiple of 16"),
    ("mxfp4_gemm", 2, lambda s: s[:16], ValueError, "b_scale_sh must be the shuffled scales"),
    ("mxfp4_gemm", 2, lambda s: s.to("meta"), ValueError, "b_scale_sh is on meta"),
    ("mxfp4_gemm_prequant", 1, lambda s: s[:, :2], ValueError, "a_scale must have shape"),
    ("mxfp4_gemm_prequant", 3, lambda s: s.view(torch.float8_e4m3fn), TypeError, "b_scale must"),
    ("nvfp4_gemm", 0, torch.Tensor.contiguous, ValueError, r"a must have strides \(64, 1, 256\)"),
    ("nvfp4_gemm", 1, lambda b: b[..., :1], ValueError, "b must have shape"),
    ("nvfp4_gemm", 2, lambda s: s[..., 0], ValueError, "sfa must have shape"),
    ("nvfp4_gemm", 2, lambda s: torch.cat([s, s]), ValueError, "sfa must have 4 rows"),
    ("nvfp4_gemm", 3, lambda s: s[:31], ValueError, "sfb must have 32 rows"),
    ("nvfp4_gemm", 3, torch.Tensor.flatten, ValueError, "sfb is flat"),
    ("nvfp4_gemm", 3, lambda s: blocked_view(s).contiguous(), ValueError, "must be blocked scales"),
]


@pytest.mark.parametrize(("name", "position", "spoil", "error", "words"), BAD)
def test_bad_input_is_named_even_after_a_good_call(any_device, name, position, spoil, error, words):
    args = {
        "mxfp4_gemm": list(fused_arguments(4, 32, 128, any_device)),
        "mxfp4_gemm_prequant": list(prequant_arguments(4, 32, 128, any_device)),
        "nvfp4_gemm": list(nvfp4_arguments(4, 32, 128, 2, any_device)),
    }[name]
    getattr(pk, name)(*args)
    args[position] = spoil(args[position])
    with pytest.raises(error, match=words):
        getattr(pk, name)(*args)


def test_scales_are_loaded_as_words_exactly_when_they_can_be(device):
    a_q, a_scale, b_q, b_scale = prequant_arguments(16, 2048, 512, device)
    aligned = prequant_problem(a_q, spaced_rows(a_scale), b_q, b_scale)
    assert best_plan(library(), library().device(a_q), aligned.spec).config.needs_scale_words
    plans = candidates(prequant_problem(a_q, odd_start(a_scale), b_q, b_scale))
    assert {plan.config.needs_scale_words for plan in plans} == {False}


def test_the_planner_splits_only_when_the_gpu_would_be_idle():
    tile = {"tile_m": 16, "tile_n": 64, "ctas_per_sm": 2, "max_split_k": 4}
    config = GemmConfig("a kernel", "a config", **tile, start_ns=2000, step_ns=150)
    assert choose_plan(GemmShape(16, 2112, 7168), 256, [config]) == Plan(config, split_k=4)
    assert choose_plan(GemmShape(16, 2112, 256), 256, [config]).split_k == 1
    assert choose_plan(GemmShape(16, 64 * 512, 7168), 256, [config]).split_k == 1


@pytest.mark.parametrize("kernels", GEMMS)
def test_every_sm90_config_is_the_best_for_some_shape(kernels):
    """Only sm90's costs are measured. Elsewhere a config that never wins may yet be the fastest."""
    configs = built_configs(library(), "sm90", kernels, torch.bfloat16, has_scale_words=True)
    sizes = itertools.product(
        [1, 4, 16, 32, 48, 64, 88, 128, 256, 272, 4096],
        [512, 2048, 2880, 4096, 7168, 14336, 49152],
        [512, 7168],
    )
    assert {choose_plan(GemmShape(*size), 128, configs).config for size in sizes} == set(configs)


@pytest.mark.parametrize("target", ["sm100", "sm103", "sm120", "gfx950"])
@pytest.mark.parametrize("kernel", [kernels[0] for kernels in GEMMS])
def test_the_planner_counts_on_as_many_ctas_as_fit(target, kernel):
    for config in library().configs(kernel, target, dtype="bf16"):
        assert GemmConfig.of(kernel, config).ctas_per_sm == config.blocks_per_sm
