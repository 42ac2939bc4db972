"""Hopper's prefills on the persistent schedule: the exact one, and that of `precision="fp8"`."""

import pytest
import torch

import precast_kernels as pk
from precast_kernels.fp4.reference import quantize_mxfp4
from precast_kernels.fp4_indexer import reference
from precast_kernels.fp4_indexer.plan import FP8, PERSISTENT, candidates, choose_plan
from precast_kernels.fp4_indexer.samples import (
    FP8_TOLERANCE,
    assert_agrees,
    check_plan,
    problem_of,
    sample_call,
)
from tests.support.poison import poisoned
from tests.support.suites.indexer import causalities, formats, ints


@pytest.fixture
def hopper(any_device):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has these kernels")
    return any_device


def check_every_config(call, shares=(2,)):
    problem = problem_of(call | {"precision": "fp8"})
    expected = reference.fp4_indexer_block_scores(**call)
    plans = {(plan.kernel, plan.config): plan for plan in candidates(problem)}
    plans = [plan for plan in plans.values() if plan.kernel in (PERSISTENT, FP8)]
    assert len(plans) == (3 if call["fp4_format"] == "mxfp4" else 2)
    for plan in plans:
        first, *others = (check_plan(problem, plan.with_shares(n), expected) for n in shares)
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0, equal_nan=True)
    return expected


@formats
@causalities
def test_a_ragged_batch_gives_the_same_bits_in_any_number_of_shares(hopper, fp4_format, causal):
    lengths = [(150, 1300), (70, 40), (1, 257), (0, 200), (2, 0)]
    call = sample_call(lengths, fp4_format=fp4_format, causal=causal, device=hopper)
    check_every_config(call | {"max_seqlen_k": 2000}, shares=(1, 5, 40))


@pytest.mark.parametrize("heads", [(1, 1), (5, 1), (6, 2), (70, 1)])
def test_any_ratio_of_heads(hopper, heads):
    check_every_config(
        sample_call(
            [(1 + 130 // heads[0] * heads[1], 200)], heads=heads, causal=True, device=hopper
        )
    )


def test_offsets_of_any_sign_and_size(hopper):
    offsets = [0, -2, 126, 1000, -1000, 2**31 - 1, -(2**31)]
    call = sample_call([(70, 200)] * len(offsets), heads=(2, 1), causal=True, device=hopper)
    check_every_config(call | {"qo_offset": ints(offsets, hopper)})


def test_listed_pages_that_hold_no_key_are_never_read(hopper):
    call = sample_call([(70, 300), (70, 100)], device=hopper)
    first, unused = call["kv_indices"][:3], ints([2**30], hopper)
    call["kv_indices"] = torch.cat([unused, first, unused, call["kv_indices"][3:4], unused])
    check_every_config(call | {"cu_page_offsets": ints([1, 5, 6], hopper)})


def test_tokens_after_the_last_request_get_minus_infinity(hopper):
    call = sample_call([(70, 300), (140, 0)], device=hopper)
    call |= {name: call[name][:2] for name in call if name.startswith("cu_")}
    assert check_every_config(call)[..., 70:].isneginf().all()


def test_a_nan_scale_reaches_just_its_scores_and_garbage_none(hopper):
    call = sample_call([(40, 386)], causal=True, device=hopper)
    k_scale, pages = call["k_scale"].view(torch.uint8), call["kv_indices"]
    k_scale[pages[1], 0, 77, 2] = 255  # every query sees this key,
    k_scale[pages[2], 0, 127, 0] = 255  # the last three see this one,
    k_scale[pages[3], 0, 2::2], k_scale[pages[3], 0, 3::2] = 254, 255  # and none sees these
    call["q_scale"].view(torch.uint8)[0, 3, 1] = 255
    is_nan = torch.zeros(4, 4, 40, dtype=torch.bool, device=hopper)  # head, page, query
    is_nan[:, 1] = is_nan[:, 2, 37:] = is_nan[3, :3, 0] = True
    assert torch.equal(check_every_config(call).isnan(), is_nan)


@pytest.mark.parametrize(
    ("q_bytes", "k_bytes"),
    [
        ((250, 252), (1, 3)),  # the largest and the least scales
        ((1, 3), (250, 252)),
        ((115, 116), (251, 252)),  # products up to 2^114
        ((77, 78), (77, 78)),  # and down to 2^-100
        ((114, 140), (114, 140)),  # the widest spread that FP8 takes
    ],
)
def test_scales_at_the_ends_of_their_range(hopper, q_bytes, k_bytes):
    call = sample_call([(40, 200)], causal=True, device=hopper)
    for name, (low, high) in (("q_scale", q_bytes), ("k_scale", k_bytes)):
        call[name].view(torch.uint8).random_(low, high + 1)
    check_every_config(call)


def test_groups_2_to_the_26_below_the_largest_still_count(hopper):
    """The queries' large group meets the keys' small one, and the other way round."""
    call = sample_call([(40, 200)], causal=True, device=hopper)
    for name, large in (("q_scale", 0), ("k_scale", 1)):
        call[name].view(torch.uint8).fill_(114)[..., large] = 140
    check_every_config(call)


@pytest.mark.parametrize("scale", [0, 254])
def test_zeros_may_have_any_scale(hopper, scale):
    call = sample_call([(40, 200)], causal=True, device=hopper)
    for scales, values in (("q_scale", "q_fp4"), ("k_scale", "k_fp4")):
        call[values][..., :16] = call[values][0] = 0
        call[scales].view(torch.uint8)[..., 0] = call[scales].view(torch.uint8)[0] = scale
    check_every_config(call)


@pytest.mark.parametrize("data", ["gaussian", "an outlier channel", "all positive"])
def test_large_fp8_calls_stay_within_their_tolerance(hopper, data):
    call = sample_call([(3000, 9000), (500, 500)], causal=True, device=hopper)
    torch.manual_seed(0)
    for name in "qk":
        x = torch.randn(*call[f"{name}_fp4"].shape[:-1], 128, device=hopper)
        if data == "an outlier channel":
            x[..., 5] *= 30
        call[f"{name}_fp4"], call[f"{name}_scale"] = quantize_mxfp4(
            x.abs() if data == "all positive" else x
        )
    call["precision"] = "fp8"
    assert choose_plan(problem_of(call)).kernel == FP8
    with poisoned():
        scores = pk.fp4_indexer_block_scores(**call)
    assert_agrees(scores, reference.fp4_indexer_block_scores(**call), FP8_TOLERANCE)
    assert torch.equal(scores, pk.fp4_indexer_block_scores(**call))
