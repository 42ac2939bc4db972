"""Sparse attention against its reference: in the simulator from tests/kernels, and on a GPU."""

import dataclasses
import math

import pytest
import torch
from torch.testing import assert_close

import precast_kernels as pk
from precast_kernels.sparse_attn import reference
from precast_kernels.sparse_attn.plan import PrefillPlan
from precast_kernels.sparse_attn.samples import (
    check_plan,
    minimax_call,
    plan_for_each_binary,
    problem_of,
    sample_call,
)
from tests.support.poison import poisoned
from tests.support.suites.indexer import causalities, misaligned

cache_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)


def check(call):
    with poisoned():
        found = pk.sparse_attention(**call, return_lse=True)
    reference.assert_agrees(found, reference.sparse_attention(**call), call["cu_seqlens_q"])
    return found


def check_every_binary(call):
    problem, expected = problem_of(call), reference.sparse_attention(**call)
    plans = plan_for_each_binary(problem)
    assert len({type(plan) for plan in plans}) == 2
    for plan in plans:
        check_plan(problem, plan, expected)
    return expected


def check_minimax(call, **options):
    with poisoned():
        found = pk.sparse_atten_func(**call, **options, return_softmax_lse=True)
    reference.assert_agrees(found, reference.sparse_atten_func(**call), call["cu_seqlens_q"])
    return found


def prefill_plan(problem):
    return next(plan for plan in plan_for_each_binary(problem) if isinstance(plan, PrefillPlan))


class TestEveryBinary:
    @cache_dtypes
    def test_a_ragged_and_padded_batch_with_scales(self, device, dtype):
        """The first request's queries cross a page, and the third has more queries than keys."""
        lengths = [(4, 514), (0, 0), (3, 1)]
        call = sample_call(lengths, picks="random", dtype=dtype, padding=1, device=device)
        scales = {"k_scale": torch.tensor([0.5]), "v_scale": torch.tensor([-3.0])}
        out, lse = check_every_binary(call | {name: x.to(device) for name, x in scales.items()})
        sees_nothing = [4, 5, 7]
        assert not out[sees_nothing].any()
        assert (lse[sees_nothing] == -math.inf).all()


class TestAgreement:
    @pytest.mark.parametrize("heads", [(1, 1), (4, 2), (4, 1), (16, 2)])
    def test_each_size_of_group(self, device, heads):
        check_every_binary(sample_call([(3, 400)], heads=heads, topk=2, device=device))

    def test_without_the_causal_mask(self, device):
        check_every_binary(sample_call([(2, 300), (3, 2)], causal=False, device=device))

    @pytest.mark.parametrize("topk", [1, 32])
    def test_the_fewest_and_the_most_picks(self, device, topk):
        check(sample_call([(1, 128 * topk + 200)], topk=topk, device=device))

    def test_a_query_that_skips_its_own_page_or_picks_a_later_one(self, device):
        call = sample_call([(3, 257)], topk=2, device=device)
        call["topk_indices"][:, 0] = torch.tensor([[2, -1], [2, 0], [1, 0]])
        out, _ = check_every_binary(call)
        assert out.flatten(1).any(1).tolist() == [False, True, True]

    @pytest.mark.parametrize("size", [2.0**-60, 2.0**60])
    def test_queries_beyond_fp16s_range_on_an_e4m3_cache(self, device, size):
        call = sample_call([(1, 200)], dtype=torch.float8_e4m3fn, device=device)
        call["q"][:, ::3] /= 1024
        call["q"][:, 1] = 0
        check(call | {"q": size * call["q"], "softmax_scale": 0.1 / size})

    @pytest.mark.parametrize("softmax_scale", [0.0, -0.1, 4.0])
    def test_any_softmax_scale_and_numbers_for_the_caches_scales(self, device, softmax_scale):
        call = sample_call([(1, 300)], dtype=torch.float8_e4m3fn, device=device)
        check(call | {"softmax_scale": softmax_scale, "k_scale": 0.25, "v_scale": 3})

    def test_a_prefill_in_parts_of_the_queries_and_of_the_heads(self, device):
        call = sample_call([(3, 700), (4, 390)], heads=(8, 2), picks="random", device=device)
        problem = problem_of(call)
        plan = dataclasses.replace(prefill_plan(problem), part_queries=5, part_heads=1)
        check_plan(problem, plan, reference.sparse_attention(**call))

    def test_a_prefills_bits_do_not_depend_on_the_order_of_the_picks(self, device):
        call = sample_call([(5, 900)], picks="random", device=device)
        expected = reference.sparse_attention(**call)
        first = problem_of(call)
        second = problem_of(call | {"topk_indices": call["topk_indices"].flip(2)})
        for problem in (first, second):
            check_plan(problem, prefill_plan(problem), expected)
        assert torch.equal(first.out, second.out)

    def test_requests_may_share_pages(self, device):
        call = sample_call([(2, 512), (2, 512)], picks="random", device=device)
        call["block_table"][1, :3] = call["block_table"][0, :3]
        check_every_binary(call)


class TestForms:
    @pytest.mark.parametrize(
        "view",
        [
            lambda x: torch.cat([x, -x], dim=1)[:, : x.shape[1]],  # a part of a fused projection
            lambda x: x.mT.contiguous().mT,
            lambda x: misaligned(x).copy_(x),
        ],
    )
    def test_q_and_out_may_have_any_strides(self, device, view):
        call = sample_call([(2, 130)], heads=(2, 1), device=device)
        out = view(torch.full_like(call["q"], math.nan))
        assert pk.sparse_attention(**call | {"q": view(call["q"])}, out=out) is out
        reference.assert_agrees([out], reference.sparse_attention(**call), call["cu_seqlens_q"])

    def test_a_cache_with_tokens_before_heads_and_strided_indices(self, device):
        call = sample_call([(2, 300), (1, 200)], heads=(2, 2), topk=2, device=device)
        for name in ("k", "v"):
            call[name] = call[name].transpose(1, 2).contiguous().transpose(1, 2)
        call["topk_indices"] = call["topk_indices"].permute(2, 1, 0).contiguous().permute(2, 1, 0)
        call["block_table"] = call["block_table"].T.contiguous().T
        check_every_binary(call)

    @pytest.mark.parametrize(
        ("lengths", "padding"), [([], 0), ([], 2), ([(0, 5)], 0), ([(2, 0)], 0)]
    )
    def test_calls_with_nothing_to_attend_to(self, device, lengths, padding):
        out, _ = check(sample_call(lengths, padding=padding, device=device))
        assert not out.any()


class TestMiniMax:
    @causalities
    @pytest.mark.parametrize("is_flat", [False, True])
    def test_paged_and_flat_keys(self, device, is_flat, causal):
        call = sample_call([(3, 130), (4, 600)], picks="random", causal=causal, device=device)
        check_minimax(minimax_call(call, is_flat=is_flat))

    def test_our_own_index_and_schedule_with_a_workspace_and_tuning_keywords(self, device):
        plain = sample_call([(6, 520)], picks="random", device=device)
        call = minimax_call(plain)
        call["k2q_row_ptr"], call["k2q_q_indices"], schedule = pk.build_k2q_csr(
            plain["topk_indices"].transpose(0, 1),
            call["cu_seqlens_q"],
            call["cu_seqlens_k"],
            128,
            total_k=520,
            return_schedule=True,
        )
        size = pk.sparse_atten_workspace_size(6, 16, 3)
        memory = torch.full((size + 16,), 255, dtype=torch.uint8, device=device)
        check_minimax(call, schedule=schedule, workspace=memory[:size], usable_SM_count=4)
        assert (memory[:size] != 255).any()
        assert (memory[size:] == 255).all()

    def test_seqused_k_and_an_output_scale(self, device):
        call = minimax_call(sample_call([(3, 300)], device=device))
        call["seqused_k"] = torch.tensor([200], dtype=torch.int32, device=device)
        check_minimax(call | {"output_scale": torch.tensor(2.5, device=device)})

    @pytest.mark.parametrize("temperature", [1.0, 4.0])
    def test_the_temperature_lse(self, device, temperature):
        call = minimax_call(sample_call([(2, 200)], device=device))
        out, lse, temperature_lse = pk.sparse_atten_func(
            **call,
            return_softmax_lse=True,
            return_temperature_lse=True,
            lse_temperature_scale=temperature,
        )
        expected = reference.sparse_atten_func(**call)
        reference.assert_agrees([out, lse], expected, call["cu_seqlens_q"])
        _, cooled = reference.sparse_atten_func(**call, softmax_scale=128**-0.5 / temperature)
        assert_close(temperature_lse.double(), cooled, rtol=1e-3, atol=1e-3)


BAD_IN_EITHER_CALL = [
    ("q", lambda t: t.half(), TypeError),
    ("q", lambda t: t.to(torch.float8_e4m3fn), TypeError),
    ("q", lambda t: t[..., :64], ValueError),
    ("q", lambda t: t[:, :3], ValueError),
    ("k", lambda t: t.half(), TypeError),
    ("k", lambda t: t[:, :, :64], ValueError),
    ("k", lambda t: t.mT, ValueError),
    ("k", misaligned, ValueError),
    ("v", lambda t: t.to(torch.float8_e4m3fn), TypeError),
    ("v", lambda t: t[1:], ValueError),
    ("v", lambda t: t.to("meta"), ValueError),
    ("cu_seqlens_q", lambda t: t.long(), TypeError),
    ("cu_seqlens_q", lambda t: t[:0], ValueError),
    ("max_seqlen_q", float, TypeError),
    ("softmax_scale", lambda _: math.nan, ValueError),
    ("out", lambda _: torch.empty(3, 16, 128), TypeError),
]


class TestBadInput:
    @pytest.mark.parametrize(
        ("name", "change", "error"),
        [
            *BAD_IN_EITHER_CALL,
            ("topk_indices", lambda t: t.long(), TypeError),
            ("topk_indices", lambda t: t.transpose(0, 1), ValueError),
            ("topk_indices", lambda t: t.repeat(1, 1, 11), ValueError),
            ("seq_lens", lambda t: t.repeat(2), ValueError),
            ("block_table", lambda t: t.long(), TypeError),
            ("k_scale", lambda _: torch.ones(2), ValueError),
            ("v_scale", lambda _: math.inf, ValueError),
        ],
    )
    def test_the_error_names_the_argument(self, any_device, name, change, error):
        call = sample_call([(3, 200)], device=any_device)
        with pytest.raises(error, match=rf"\b{name}\b"):
            pk.sparse_attention(**call | {name: change(call.get(name))})

    @pytest.mark.parametrize(
        ("name", "change", "error"),
        [
            *BAD_IN_EITHER_CALL,
            ("k2q_row_ptr", lambda t: t.long(), TypeError),
            ("k2q_q_indices", lambda t: t[:, :8], ValueError),
            ("topK", lambda _: 33, ValueError),
            ("blk_kv", lambda _: 64, ValueError),
            ("cu_seqlens_k", lambda t: t[:1], ValueError),
            ("page_table", lambda t: t[0], ValueError),
            ("return_temperature_lse", lambda _: True, ValueError),
            ("lse_temperature_scale", lambda _: 0, ValueError),
            ("partial_dtype", lambda _: torch.int8, TypeError),
            ("workspace", lambda _: torch.empty(16, dtype=torch.uint8), ValueError),
        ],
    )
    def test_minimaxs_error_names_the_argument(self, any_device, name, change, error):
        call = minimax_call(sample_call([(3, 200)], device=any_device))
        with pytest.raises(error, match=rf"\b{name}\b"):
            pk.sparse_atten_func(**call | {name: change(call.get(name))})
