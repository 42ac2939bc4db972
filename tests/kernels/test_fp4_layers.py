"""The FP4 layers in the simulator, their checks of their arguments, and their planner."""

import dataclasses

import pytest
import torch

import precast_kernels as pk
from precast_aot import simulate
from precast_kernels._host.binaries import library
from precast_kernels.fp4 import reference
from precast_kernels.fp4.formats import FORMATS
from precast_kernels.fp4_layers import plan
from precast_kernels.fp4_layers.layouts import LAYOUTS
from precast_kernels.fp4_layers.problem import MoeShape, MoeSpec
from precast_kernels.fp4_layers.samples import (
    linear_problem,
    linear_sample,
    moe_sample,
    selftest_cases,
)
from tests.support.suites.fp4_checkpoints import TestRecipes
from tests.support.suites.fp4_layers import (
    TestLinear,
    TestModule,
    TestMoe,
    TestPacking,
    check_moe,
    checkpoint_of,
)

__all__ = ["TestLinear", "TestModule", "TestMoe", "TestPacking", "TestRecipes"]

# sm103 and sm120 have sm100's source. Only binaries have gfx950's FP4 conversions.
TARGETS = ["sm100", "gfx950:binaries"]
ALL_TARGETS = ["sm90", "sm100", "sm103", "sm120", "gfx950"]


def weight_of(*shape, fp4_format="mxfp4"):
    return lambda _: pk.pack_fp4_weight(**checkpoint_of(shape, fp4_format, "cpu"))


BAD = [
    ("pack_fp4_weight", "packed", torch.Tensor.int, TypeError, "packed must have dtype"),
    ("pack_fp4_weight", "packed", lambda p: p[0, 0], ValueError, r"shape \[N, K/2\] or"),
    ("pack_fp4_weight", "packed", lambda p: p[:0], ValueError, "at least one expert"),
    ("pack_fp4_weight", "packed", lambda p: p[..., :8], ValueError, "multiple of 32, and packed"),
    ("pack_fp4_weight", "scales", lambda s: s.view(torch.float8_e4m3fn), TypeError, "scales must"),
    ("pack_fp4_weight", "scales", lambda s: s.to("meta"), ValueError, "scales is on meta"),
    ("pack_fp4_weight", "fp4_format", lambda _: "nvfp4", ValueError, r"nvfp4 .* \[2, 6, 4\]"),
    ("pack_fp4_weight", "fp4_format", lambda _: "int4", ValueError, "fp4_format must be"),
    ("pack_fp4_weight", "global_scale", lambda _: torch.ones(3), ValueError, "one for each row"),
    ("pack_fp4_weight", "global_scale", lambda _: [1.0, 2.0], TypeError, "must be a number"),
    ("fp4_linear", "x", torch.Tensor.float, TypeError, "x must have dtype"),
    ("fp4_linear", "x", lambda x: x[:, :32], ValueError, r"x must have shape \[\.\.\., 64\]"),
    ("fp4_linear", "x", lambda x: x[0, 0], ValueError, "x must have shape"),
    ("fp4_linear", "weight", lambda w: w.dequantize(), TypeError, "from pack_fp4_weight"),
    ("fp4_linear", "weight", weight_of(1, 6, 64), ValueError, "with no experts"),
    ("fp4_linear", "weight", lambda w: w.to("meta"), ValueError, "weight is on meta"),
    ("fp4_linear", "weight", lambda w: dataclasses.replace(w, _layout=""), ValueError, "another"),
    ("fp4_linear", "bias", lambda b: b[:5], ValueError, r"bias must have shape \[6\]"),
    ("fp4_linear", "bias", torch.Tensor.int, TypeError, "bias must have dtype"),
    ("fp4_linear", "bias", lambda _: True, TypeError, "bias must be a tensor"),
    ("fp4_linear", "out", lambda _: torch.ones(2, 6), TypeError, "out must have dtype"),
    ("fp4_linear", "out", lambda _: torch.ones(6, 2).bfloat16(), ValueError, "out must have shape"),
    ("fp4_linear", "out", lambda _: torch.ones(6).bfloat16().expand(2, 6), ValueError, "written"),
    ("fp4_moe", "x", lambda x: x[None], ValueError, r"x must have shape \[T, 64\]"),
    ("fp4_moe", "gate_up", weight_of(64, 64), ValueError, "with experts"),
    ("fp4_moe", "gate_up", weight_of(2, 32, 64), ValueError, r"\[E, 2I, H\] and \[E, H, I\]"),
    ("fp4_moe", "down", weight_of(3, 64, 32), ValueError, r"not \[2, 64, 64\] and \[3, 64, 32\]"),
    ("fp4_moe", "down", weight_of(2, 64, 32, fp4_format="nvfp4"), ValueError, "one format"),
    ("fp4_moe", "topk_ids", torch.Tensor.float, TypeError, "topk_ids must have dtype"),
    ("fp4_moe", "topk_ids", lambda _: None, TypeError, "topk_ids must be a tensor"),
    ("fp4_moe", "topk_ids", lambda ids: ids[:1], ValueError, r"topk_ids must have shape \[2, topk"),
    ("fp4_moe", "topk_ids", lambda ids: ids.to("meta"), ValueError, "topk_ids is on meta"),
    ("fp4_moe", "topk_weights", torch.Tensor.long, TypeError, "topk_weights must have dtype"),
    ("fp4_moe", "topk_weights", lambda w: w.T, ValueError, "topk_weights must have shape"),
    ("fp4_moe", "gate_up_bias", lambda b: b[0], ValueError, "gate_up_bias must have shape"),
    ("fp4_moe", "down_bias", lambda b: b[:1], ValueError, "down_bias must have shape"),
    ("fp4_moe", "activation", lambda _: "gelu", ValueError, "'swiglu' or 'swiglu_oai'"),
]


@pytest.fixture(scope="module")
def good_calls():
    """Each function's arguments, once it has been called with them."""
    with simulate("sm100"):
        calls = {
            "pack_fp4_weight": checkpoint_of((2, 6, 64), "mxfp4", "cpu"),
            "fp4_linear": linear_sample(2, 6, 64, "cpu").arguments,
            "fp4_moe": moe_sample(2, 1, 2, 64, 32, "cpu").arguments,
        }
        for name, arguments in calls.items():
            getattr(pk, name)(**arguments)
    return calls


@pytest.mark.parametrize(("name", "argument", "spoil", "error", "words"), BAD)
def test_bad_input_is_named(good_calls, any_device, name, argument, spoil, error, words):
    arguments = good_calls[name] | {argument: spoil(good_calls[name].get(argument))}
    with pytest.raises(error, match=words):
        getattr(pk, name)(**arguments)


@pytest.mark.parametrize("target", ["sm100", "sm120", "gfx950"])
def test_each_configs_source_passes_the_selftest(target):
    """One cell each: the emulator runs all of gfx950's binaries in a test of its own."""
    cell = "nvfp4 and torch.float16" if target == "sm120" else "mxfp4 and torch.bfloat16"
    with simulate(target):
        cases = [case for name, case in selftest_cases("cpu") if cell in name and "oai" not in name]
        assert cases
        for case in cases:
            case()


def test_too_many_experts_are_refused(any_device):
    with pytest.raises(ValueError, match="experts must be at most 4096"):
        pk.fp4_moe(**moe_sample(1, 1, 4097, 32, 32, any_device).arguments)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"weight_scale": None}, "give all or none"),
        ({"weight_scale_2": None}, "Missing key.*weight_scale_2"),
        ({"weight": torch.ones(4, 32)}, "while packing weight: packed must have dtype"),
        (pk.Fp4Linear(64, 4, fp4_format="nvfp4").state_dict(), r"\[4, 64\] values, and the layer"),
    ],
)
def test_a_module_names_what_is_wrong_with_a_state(change, words):
    layer = pk.Fp4Linear(32, 4, fp4_format="nvfp4")
    state = {
        key: value for key, value in (layer.state_dict() | change).items() if value is not None
    }
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(state)


def test_a_module_refuses_what_it_cannot_replace():
    with pytest.raises(ValueError, match="in_features must be a positive multiple of 32, not 48"):
        pk.Fp4Linear.from_linear(torch.nn.Linear(48, 4))
    with pytest.raises(TypeError, match="Linear, not Embedding"):
        pk.Fp4Linear.from_linear(torch.nn.Embedding(4, 32))


def test_routing_on_a_small_gpu_takes_more_pairs_than_a_block_has_threads():
    with simulate("gfx950", binaries=True, sm_count=1):
        check_moe(moe_sample(350, 3, 5, 32, 32, "cpu"))


@pytest.mark.parametrize(("n", "k"), [(2, 32), (130, 288), (384, 2880)])
@pytest.mark.parametrize("fp4_format", FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_packed_weight_unpacks_to_the_same_values(layout, fp4_format, n, k):
    chance = torch.Generator().manual_seed(0)
    codes, scales = (
        torch.randint(256, (3, n, k // per_byte), dtype=torch.uint8, generator=chance)
        for per_byte in (2, FORMATS[fp4_format].group)
    )
    # Every scale that a layout is given: NVFP4's but for NaN, and MXFP4's up to 128.
    scales = scales.masked_fill(scales & 0x7F == 0x7F, 0) if fp4_format == "nvfp4" else scales % 129
    unpacked = layout.unpack(*layout.pack(codes, scales, fp4_format), n, k, fp4_format)
    found, wanted = (
        reference.dequantize_fp4(*each, fp4_format=fp4_format, dtype=torch.float64)
        for each in (unpacked, (codes, scales))
    )
    assert torch.equal(found, wanted)


@pytest.mark.parametrize("fp4_format", FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("shape", [(2880, 736), (2880, 1440), (1472, 2880), (1024, 4096)])
def test_a_real_layer_grows_by_at_most_a_tenth(layout, fp4_format, shape):
    n, k = shape
    plain = [
        torch.zeros(1, n, k // each, dtype=torch.uint8) for each in (2, FORMATS[fp4_format].group)
    ]
    packed = sum(tensor.nbytes for tensor in layout.pack(*plain, fp4_format)) + 4 * n
    assert packed <= 1.1 * sum(tensor.nbytes for tensor in plain)


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_torchs_gemm_is_planned_only_for_many_rows_and_exact_weights(target):
    def planned(m, n, k, **changes):
        shape = spec.shape._replace(m=m, n=n, k=k)
        return plan.best_linear_plan(library(), gpu, spec._replace(shape=shape, **changes))

    with simulate(target):
        spec = linear_problem(**linear_sample(1, 32, 32, "cpu").arguments).spec
        gpu = library().device(torch.ones(1))
    assert isinstance(planned(65536, 4096, 4096), plan.DequantizePlan) == (target != "sm90")
    assert not isinstance(planned(65536, 4096, 4096, is_exact_in_bf16=False), plan.DequantizePlan)
    for size in [(64, 14336, 4096), (4096, 128, 14336), (65536, 131072, 4096)]:
        assert not isinstance(planned(*size), plan.DequantizePlan), size


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_an_expert_layers_tiles_grow_with_its_tokens(target):
    with simulate(target):
        gpu, layout = library().device(torch.ones(1)), weight_of(1, 32)(None)._layout
    shapes = [MoeShape(tokens, 4, 32, 2880, 2880) for tokens in (1, 16384)]
    specs = [MoeSpec(shape, torch.bfloat16, "mxfp4", layout, "swiglu_oai") for shape in shapes]
    few, many = (plan.best_moe_plan(library(), gpu, spec).down.config.tile_m for spec in specs)
    assert few <= 16 < 64 <= many


@pytest.mark.parametrize("tokens", [1, 16, 128, 2048])
@pytest.mark.parametrize("tile_m", [16, 128])
def test_the_expected_tiles_are_those_of_random_routing(tokens, tile_m):
    shape, generator = MoeShape(tokens, 4, 32, 32, 32), torch.Generator().manual_seed(0)
    ids = torch.rand(20, tokens, 32, generator=generator).topk(4).indices
    rows = torch.stack([each.flatten().bincount(minlength=32) for each in ids])
    tiles = (rows / tile_m).ceil().sum(1)
    assert plan.expected_tiles(shape, tile_m)[1] == pytest.approx(tiles.mean().item(), rel=0.05)
    assert tiles.max() <= plan.most_tiles(shape, tile_m)
