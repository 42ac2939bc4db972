"""The FP4 products. tests/gpu runs the classes again on a GPU."""

import itertools

import pytest
import torch

import precast_kernels as pk
from precast import Config
from precast_kernels.binaries import library
from precast_kernels.fp4.layouts import Blocked
from precast_kernels.fp4_gemm import mxfp4, nvfp4, reference
from precast_kernels.fp4_gemm.launch import multiply
from precast_kernels.fp4_gemm.plan import Shape, choose_plan, plan_of, splits
from precast_kernels.fp4_gemm.reference import assert_agrees
from precast_kernels.fp4_gemm.samples import fused_arguments, nvfp4_arguments, prequant_arguments
from tests.kernels.poison import poisoned

TARGETS = ["sm100", "gfx950"]  # sm103 and sm120 have sm100's source and constants


def check(name, *args, **named):
    with poisoned():
        result = getattr(pk, name)(*args, **named)
    assert_agrees(result, getattr(reference, name)(*args, **named))
    return result


def check_every_plan(product, exact):
    for config in product.configs():
        options = splits(product.shape, config)
        for split in options if product.out.is_cuda else options[:4]:
            product.out.fill_(torch.nan)
            with poisoned():
                assert_agrees(multiply(product, plan_of(config, split)), exact)


def blocked_view(scales):
    """With NaN for padding."""
    rows, groups, planes = scales.shape
    flat = pk.to_blocked(scales).view(torch.uint8)
    storage = flat.masked_fill(flat == 0, 0x7F).view(Blocked(planes, rows, groups).storage_shape)
    return Blocked.view_of(storage.view(scales.dtype))


class TestMxfp4:
    def test_every_tile_and_split_with_poisoned_padding_and_half_a_step(self, device):
        size = (150, 400, 2112) if device.type == "cuda" else (35, 208, 832)
        args = fused_arguments(*size, device)
        check_every_plan(mxfp4.describe_fused(*args), reference.mxfp4_gemm(*args))

    def test_every_tile_and_split_of_the_prequantised_entry(self, device):
        size = (150, 397, 2112) if device.type == "cuda" else (35, 197, 832)
        args = prequant_arguments(*size, device)
        check_every_plan(mxfp4.describe_prequant(*args), reference.mxfp4_gemm_prequant(*args))

    @pytest.mark.parametrize(
        "size", [(1, 16, 64), (0, 16, 64), (3, 0, 64), (2, 16, 0), (70, 48, 256)]
    )
    def test_small_and_empty_shapes(self, device, size):
        assert check("mxfp4_gemm", *fused_arguments(*size, device)).shape == size[:2]
        check("mxfp4_gemm_prequant", *prequant_arguments(*size, device))

    def test_a_is_quantised_exactly_as_the_quantiser_does(self, device):
        """Times the identity, each value comes back alone."""
        ties = torch.randint(-27, 28, (24, 64), device=device) / 4
        sizes = torch.tensor([2.0**e for e in (-120, -60, -9, 0, 1, 30, 119, 124)], device=device)
        a = torch.cat([ties, torch.randn(24, 64, device=device)]) * sizes.repeat(6)[:, None]
        b_q, b_scale = pk.quantize_mxfp4(torch.eye(64, device=device))
        weights = pk.shuffle_mxfp4_weight(b_q), pk.shuffle_mxfp4_scales(b_scale)
        expected = pk.dequantize_fp4(*pk.quantize_mxfp4(a.bfloat16()), fp4_format="mxfp4")
        torch.testing.assert_close(pk.mxfp4_gemm(a.bfloat16(), *weights), expected, rtol=0, atol=0)

    def test_a_nan_or_infinity_spoils_its_own_row_only(self, device):
        a, *weights = fused_arguments(5, 32, 192, device)
        a[1, 70], a[3, 191] = torch.nan, -torch.inf
        assert check("mxfp4_gemm", a, *weights).isnan().all(1).tolist() == [0, 1, 0, 1, 0]

    def test_the_leaderboards_tuple(self, device):
        a, b_shuffle, b_scale_sh = fused_arguments(4, 32, 128, device)
        data = a.T.contiguous().T, None, None, b_shuffle.view(torch.float4_e2m1fn_x2), b_scale_sh
        assert_agrees(pk.leaderboard.mxfp4_mm(data), reference.mxfp4_gemm(a, b_shuffle, b_scale_sh))


class TestNvfp4:
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_every_tile_and_split(self, device, dtype):
        m, n, k = (150, 397, 2112) if device.type == "cuda" else (19, 131, 576)
        args = nvfp4_arguments(m, n, k, 2, device)
        out = torch.empty(2, m, n, dtype=dtype, device=device).permute(1, 2, 0)
        check_every_plan(nvfp4.describe(*args, out, 0.3), reference.nvfp4_gemm(*args, alpha=0.3))

    @pytest.mark.parametrize(("m", "n"), [(5, 140), (140, 5)])
    def test_each_layout_of_scales_gives_the_same_bits(self, device, m, n):
        a, b, sfa, sfb = nvfp4_arguments(m, n, 320, 2, device)
        result = check("nvfp4_gemm", a, b, sfa, sfb)
        assert (result.dtype, result.stride()) == (torch.float16, (n, 1, m * n))
        for convert in (blocked_view, pk.to_blocked, torch.Tensor.contiguous):
            assert torch.equal(check("nvfp4_gemm", a, b, convert(sfa), sfb), result)
            assert torch.equal(check("nvfp4_gemm", a, b, sfa, convert(sfb)), result)

    def test_matrices_give_a_matrix_and_alpha_may_be_a_tensor(self, device):
        args = [tensor[..., 0] for tensor in nvfp4_arguments(3, 7, 64, 1, device)]
        result = check("nvfp4_gemm", *args, alpha=torch.tensor([-0.125], device=device))
        assert result.shape == (3, 7)

    def test_every_scale_byte_is_exact(self, device):
        a, b, sfa, sfb = (tensor[..., 0] for tensor in nvfp4_arguments(256, 1, 64, 1, device))
        sfa = torch.arange(256, device=device).byte()[:, None].expand(256, 4)
        b = torch.zeros_like(b)
        b[0, 0] = 2
        found = pk.nvfp4_gemm(a, b, sfa, torch.full_like(sfb.view(torch.uint8), 0x38))
        expected = pk.dequantize_fp4(a, sfa, fp4_format="nvfp4", dtype=torch.float16)[:, :1]
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)

    @pytest.mark.parametrize("size", [(0, 3, 64, 1), (3, 0, 64, 2), (3, 3, 0, 1), (3, 3, 64, 0)])
    def test_empty_shapes(self, device, size):
        check("nvfp4_gemm", *nvfp4_arguments(*size, device))

    def test_the_leaderboards_vector_is_padded_to_128_rows(self, device):
        a, b, sfa, sfb = nvfp4_arguments(130, 128, 256, 3, device)
        for scales in ([sfa.cpu(), sfb.cpu()], [None, None, blocked_view(sfa), blocked_view(sfb)]):
            c = torch.full((3, 130, 1), torch.nan, device=device).half().permute(1, 2, 0)
            assert pk.leaderboard.nvfp4_mm((a, b, *scales, c)) is c
            assert_agrees(c, reference.nvfp4_gemm(a, b, sfa, sfb, c))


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
    ("nvfp4_gemm", 3, lambda s: s[:31], ValueError, "sfb must have 32 rows"),
    ("nvfp4_gemm", 3, torch.Tensor.flatten, ValueError, "sfb is flat"),
    ("nvfp4_gemm", 3, lambda s: blocked_view(s).contiguous(), ValueError, "must be blocked scales"),
]


@pytest.mark.parametrize(("name", "position", "spoil", "error", "words"), BAD)
def test_bad_input_is_named(any_device, name, position, spoil, error, words):
    make = {"mxfp4_gemm": fused_arguments, "mxfp4_gemm_prequant": prequant_arguments}.get(name)
    args = [*(make(4, 32, 128, any_device) if make else nvfp4_arguments(4, 32, 128, 2, any_device))]
    args[position] = spoil(args[position])
    with pytest.raises(error, match=words):
        getattr(pk, name)(*args)


def test_the_planner_splits_only_when_the_gpu_would_be_idle():
    tile = {
        "TOKENS": 16,
        "ROWS": 64,
        "RESIDENT": 2,
        "START_NS": 2000,
        "STEP_NS": 150,
        "MAX_SPLIT": 4,
    }
    configs = [Config("any name", tile)]
    assert choose_plan(Shape(16, 2112, 7168, 1), 256, configs) == plan_of(configs[0], 4)
    assert choose_plan(Shape(16, 2112, 256, 1), 256, configs).split == 1
    assert choose_plan(Shape(16, 64 * 512, 7168, 1), 256, configs).split == 1


@pytest.mark.parametrize("target", ["sm90", "sm100", "sm120", "gfx950"])
@pytest.mark.parametrize("kernel", ["mxfp4_gemm", "mxfp4_gemm_prequant", "nvfp4_gemm"])
def test_every_config_is_the_best_for_some_shape(target, kernel):
    configs = library().configs(kernel, target, dtype="bf16")
    sizes = itertools.product(
        [1, 16, 32, 64, 256, 4096], [512, 2880, 7168, 49152], [512, 7168], [1]
    )
    chosen = {choose_plan(Shape(*size), 128, configs).config for size in sizes}
    assert chosen == {config.name for config in configs}
