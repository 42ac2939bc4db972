"""The index cache's shapes and forms, on one target's sources, and its planner."""

import pytest
import torch

import precast_kernels as pk
from precast import Device
from precast_aot import simulate
from precast_kernels._host.binaries import library
from precast_kernels.fp4_indexer.problem import IndexerShape
from precast_kernels.index_cache import reference
from precast_kernels.index_cache.plan import plan_for
from precast_kernels.index_cache.samples import sample_call
from tests.support.suites.index_cache import TestAppend, TestBadInput, TestScores

__all__ = ["TestAppend", "TestBadInput", "TestScores"]

TARGETS = ["sm120"]  # test_index_cache_binaries.py has the other targets


@pytest.fixture
def device(request):
    """A GPU so small that these inputs get shares of several pages, as real ones do."""
    with simulate(request.param, sm_count=1):
        yield torch.device("cpu")


def test_cpu_tensors_are_refused_outside_a_simulation():
    call = sample_call([(3, 200)], heads=(1, 1))
    with pytest.raises(ValueError, match="q is on the cpu"):
        pk.index_block_scores(**call)
    with pytest.raises(ValueError, match="k is on the cpu"):
        pk.index_cache_append(call["q"], call["cache"], torch.arange(3), fp4_format="mxfp4")


def test_the_reference_on_a_case_worked_by_hand():
    """Queries of all 1 against keys of all 6 and all 12, at places 0 and 1 of page 1."""
    cache = torch.zeros(2, 128, 68, dtype=torch.uint8)
    k = torch.tensor([6.0, 99.0, 12.0]).bfloat16()[:, None, None].expand(3, 1, 128)
    reference.index_cache_append(k, cache, torch.tensor([128, -1, 129]), fp4_format="mxfp4")
    page = [0x77] * 128 + [0] * (8192 - 128) + [127] * 4 + [128] * 4 + [0] * (512 - 8)
    assert cache.flatten(1).tolist() == [[0] * 8704, page]
    call = sample_call([(2, 2)], heads=(1, 1), max_seqlen_k=129) | {"cache": cache}
    call["q"].fill_(1)
    call["block_table"][0, 0] = 1
    scores = reference.index_block_scores(**call)
    assert scores.tolist() == [[[768.0, 1536.0], [-torch.inf, -torch.inf]]]


@pytest.mark.parametrize("target", ["sm90", "sm100", "sm120", "gfx950"])
class TestPlanner:
    def plan(self, target, batch, queries, max_seqlen_k):
        shape = IndexerShape(
            batch=batch,
            total_q=batch * queries,
            heads_q=4,
            heads_k=1,
            max_seqlen_q=queries,
            max_seqlen_k=max_seqlen_k,
            listed_pages=batch * max_seqlen_k // 128,
            fp4_format="mxfp4",
            causal=True,
            has_qo_offset=False,
        )
        return plan_for(library(), Device.describe(target), shape)

    def test_the_launch_does_not_grow_with_max_seqlen_k(self, target):
        assert self.plan(target, 32, 1, 2**13) == self.plan(target, 32, 1, 2**19)

    def test_decode_reads_each_page_once(self, target):
        for queries in (1, 4, 5, 16):
            tiling = self.plan(target, 32, queries, 2**16).tiling
            assert (tiling.query_tiles, tiling.head_tiles) == (1, 1)

    def test_prefill_takes_the_largest_tile(self, target):
        assert self.plan(target, 1, 8192, 8192).config == {"sm90": "rows384"}.get(target, "rows128")
