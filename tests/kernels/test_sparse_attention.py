"""Sparse attention's shapes and forms, on one target's sources, and its reference and planner."""

import math

import pytest
import torch

import precast_kernels as pk
from precast import Device
from precast_kernels._host.binaries import library
from precast_kernels.sparse_attn import reference
from precast_kernels.sparse_attn.plan import (
    PARTIAL_BYTES,
    AttentionShape,
    DecodePlan,
    PrefillPlan,
    plan_for,
)
from precast_kernels.sparse_attn.samples import sample_call
from tests.support.suites.sparse_attention import (
    TestAgreement,
    TestBadInput,
    TestForms,
    TestMiniMax,
)

__all__ = ["TestAgreement", "TestBadInput", "TestForms", "TestMiniMax"]

TARGETS = ["sm103"]  # test_sparse_attention_binaries.py has the other targets


def test_cpu_tensors_are_refused_outside_a_simulation():
    with pytest.raises(ValueError, match="q is on the cpu"):
        pk.sparse_attention(**sample_call([(3, 200)]))


def test_the_reference_on_a_case_worked_by_hand():
    """Zero queries weigh keys equally, and each value is its key's position."""
    call = sample_call([(2, 258)], heads=(1, 1), topk=2)
    call["q"].zero_()
    call["v"][call["block_table"][0, :3].long()] = (
        torch.arange(384).view(3, 1, 128, 1).remainder(256).bfloat16()
    )
    call["topk_indices"][:, 0] = torch.tensor([[2, 0], [2, -1]])
    out, lse = reference.sparse_attention(**call)
    assert out[:, 0, 0].tolist() == pytest.approx([sum(range(128)) / 129, 0.5])
    assert lse[:, 0].tolist() == pytest.approx([math.log(129), math.log(2)])


def test_the_test_of_agreement_sees_one_wrong_row_and_a_wrong_lse():
    call = sample_call([(40, 200)])
    out, lse = expected = reference.sparse_attention(**call)
    wrong = out.clone()
    wrong[7, 3] *= 1.03
    with pytest.raises(AssertionError, match=r"\[7, 3\] are wrong"):
        reference.assert_agrees([wrong], expected, call["cu_seqlens_q"])
    with pytest.raises(AssertionError, match="Mismatched"):
        reference.assert_agrees([out, lse + 0.02], expected, call["cu_seqlens_q"])


@pytest.mark.parametrize("target", ["sm90", "sm100", "sm120", "gfx950"])
class TestPlanner:
    def plan(self, target, batch, queries, topk=16):
        shape = AttentionShape(
            queries=batch * queries,
            batch=batch,
            max_seqlen_q=queries,
            heads_q=64,
            heads_k=4,
            topk=topk,
            kv_dtype="bf16",
            from_reverse_index=False,
        )
        return plan_for(library(), Device.describe(target), shape)

    def test_a_decode_splits_its_picks_only_to_fill_the_gpu(self, target):
        few, many = self.plan(target, 1, 1), self.plan(target, 512, 1)
        assert isinstance(few, DecodePlan)
        assert (few.splits, many.splits) == (16, 1)

    def test_speculated_queries_share_their_pages(self, target):
        plan = self.plan(target, 128, 4)
        assert isinstance(plan, PrefillPlan)
        assert plan.by_key is None

    @pytest.mark.parametrize(("queries", "topk"), [(8192, 16), (2**20, 16), (2**20, 32)])
    def test_a_prefills_partial_results_stay_under_448_mib(self, target, queries, topk):
        plan = self.plan(target, 1, queries, topk)
        assert plan.by_key is not None
        assert plan.part_queries * plan.part_heads * 16 * topk * PARTIAL_BYTES <= 448 * 2**20
