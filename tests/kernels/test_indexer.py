"""The indexer's shapes and forms, on one target's sources, and its planner."""

import json

import pytest
import torch

import precast_kernels as pk
from precast import Device
from precast_aot import simulate
from precast_kernels._host.binaries import library
from precast_kernels.fp4_indexer import reference
from precast_kernels.fp4_indexer.plan import DECODE, FP8, candidates, choose_plan, plan_for
from precast_kernels.fp4_indexer.problem import IndexerShape
from precast_kernels.fp4_indexer.samples import problem_of, sample_call
from tests.support.paths import ROOT
from tests.support.suites.indexer import TestBadInput, TestForms, TestScaleRange, TestScores

__all__ = ["TestBadInput", "TestForms", "TestScaleRange", "TestScores"]

TARGETS = ["sm120"]  # it has a tile of each size; test_indexer_binaries.py has the other targets


@pytest.fixture
def device(request):
    """A GPU so small that these inputs get splits of several pages, as real ones do."""
    with simulate(request.param, sm_count=6):
        yield torch.device("cpu")


def test_cpu_tensors_are_refused_outside_a_simulation():
    with pytest.raises(ValueError, match="q_fp4 is on the cpu"):
        pk.fp4_indexer_block_scores(**sample_call([(3, 200)]))


def test_the_four_tuples():
    nvfp4 = {"fp4_format": "nvfp4"}
    assert pk.fp4_indexer_mma_scale_shape(300, 5, **nvfp4) == (32, 4, 3, 4, 2, 5)
    assert pk.fp4_indexer_mma_scale_stride(300, 5, **nvfp4) == (16, 4, 1024, 1, 512, 3072)
    assert pk.fp4_indexer_mma_scale_storage_shape(300, 5, **nvfp4) == (5, 3, 2, 32, 4, 4)
    assert pk.fp4_indexer_mma_scale_storage_stride(300, 5, **nvfp4) == (3072, 1024, 512, 16, 4, 1)


def test_the_reference_on_a_case_worked_by_hand():
    """Queries of all 1.0 against key p of all 0.5·(p + 1), the last at twice the scale."""
    call = sample_call([(2, 3)], heads=(1, 1), causal=True)
    call["q_fp4"].fill_(0x22)
    call["k_fp4"].fill_(0x77)[0, 0, :3] = torch.tensor([0x11, 0x22, 0x33], dtype=torch.uint8)[
        :, None
    ]
    call["q_scale"].view(torch.uint8).fill_(127)
    call["k_scale"].view(torch.uint8).fill_(127)[0, 0, 2] = 128
    scores = reference.fp4_indexer_block_scores(**call | {"max_seqlen_k": 129})
    assert scores.tolist() == [[[128.0, 384.0], [-torch.inf, -torch.inf]]]


def test_the_candidates_are_every_binary_with_the_planners_choice_first(device):
    problem = problem_of(sample_call([(2, 300), (1, 40)], causal=True))
    plans = candidates(problem)
    assert plans[0] == choose_plan(problem)
    manifest = next(m for m in library().manifests if m.target.name == "sm120")
    assert sorted((plan.kernel, plan.config, plan.compact_schedule) for plan in plans) == sorted(
        (record.kernel, record.config, record.axes["compact_schedule"])
        for record in manifest.records()
        if record.kernel.startswith("fp4_indexer")
        and (record.axes["fp4_format"], record.axes["causal"]) == ("mxfp4", True)
    )


class TestPlanner:
    PREFILL_8K = IndexerShape(
        batch=1,
        total_q=8192,
        heads_q=4,
        heads_k=1,
        max_seqlen_q=8192,
        max_seqlen_k=8192,
        listed_pages=64,
        fp4_format="mxfp4",
        causal=True,
        has_qo_offset=False,
    )

    def plan(self, target, **changes):
        return plan_for(library(), Device.describe(target), self.PREFILL_8K._replace(**changes))

    @pytest.mark.parametrize("target", ["sm90", "sm100", "sm120", "gfx950"])
    def test_decode_packs_every_ratio_into_one_tile(self, target):
        for heads, queries in [(1, 1), (4, 1), (4, 4), (16, 8), (7, 3)]:
            chosen = self.plan(target, heads_q=heads, max_seqlen_q=queries, total_q=queries)
            assert chosen.kernel == DECODE
            assert (chosen.tiling.query_tiles, chosen.tiling.head_tiles) == (1, 1)

    def test_prefill_is_compact_only_on_a_triangle_that_saves_work_tiles(self):
        assert self.plan("sm100").compact_schedule
        assert not self.plan("sm100", has_qo_offset=True).compact_schedule
        assert not self.plan("sm100", max_seqlen_k=2**20, listed_pages=2**13).compact_schedule

    def test_hoppers_prefill_is_persistent_and_just_fills_the_gpu(self):
        assert str(self.plan("sm90")) == "fp4_indexer_persistent rows384, 132 CTAs"

    def test_fp8_changes_only_hoppers_mxfp4_prefill(self):
        assert self.plan("sm90", precision="fp8").kernel == FP8 != self.plan("sm90").kernel
        for target, changes in [
            ("sm90", {"fp4_format": "nvfp4"}),
            ("sm90", {"max_seqlen_q": 16, "total_q": 16}),
            ("sm100", {}),
            ("sm120", {}),
            ("gfx950", {}),
        ]:
            assert self.plan(target, **changes, precision="fp8") == self.plan(target, **changes)

    def test_the_shipped_table_knows_a_shape_by_the_same_fields(self):
        table = json.loads((ROOT / "kernels/precast_kernels/h100_tuning.json").read_text())
        assert self.PREFILL_8K.for_tuning() in [entry["shape"] for entry in table["entries"]]

    def test_decode_is_compact_only_for_a_ragged_batch(self):
        batch = {"batch": 32, "total_q": 32, "max_seqlen_q": 1, "max_seqlen_k": 2**16}
        assert not self.plan("sm90", **batch, listed_pages=32 * 512).compact_schedule
        assert self.plan("sm90", **batch, listed_pages=512 + 31).compact_schedule
