"""Chooses the tile and the number of CTAs for `index_block_scores`.

Every config runs the persistent schedule of fp4_indexer/persistent.py.
"""

import functools
from typing import NamedTuple

from torch import Tensor

from precast import Device, Library
from precast_kernels._host.binaries import library
from precast_kernels._host.devices import gpu_of
from precast_kernels.fp4_indexer.persistent import PersistentPlan, persistent_plan, persistent_plans
from precast_kernels.fp4_indexer.problem import PAGE, IndexerShape
from precast_kernels.fp4_indexer.tiling import (
    TileConfig,
    cheapest_for_many_tiles,
    smallest_for_one_tile,
)
from precast_kernels.index_cache.layout import CacheLayout

KERNEL = "index_block_scores"

_MAX_DECODE_ROWS = 128  # past these, two small tiles may beat one large one


class ScoresProblem(NamedTuple):
    """The arguments of `torch.ops.precast.index_block_scores`, in order."""

    q: Tensor
    cache: Tensor
    cu_seqlens_q: Tensor
    seq_lens: Tensor
    block_table: Tensor
    out: Tensor
    max_seqlen_q: int
    fp4_format: str
    causal: bool


def shape_of(problem: ScoresProblem) -> IndexerShape:
    """Returns all that a plan depends on, apart from the GPU."""
    heads_q, max_pages, total_q = problem.out.shape
    batch = problem.seq_lens.numel()
    return IndexerShape(
        batch=batch,
        total_q=total_q,
        heads_q=heads_q,
        heads_k=CacheLayout.of(problem.cache, problem.fp4_format).heads,
        max_seqlen_q=problem.max_seqlen_q,
        max_seqlen_k=max_pages * PAGE,
        listed_pages=batch * max_pages,
        fp4_format=problem.fp4_format,
        causal=problem.causal,
        has_qo_offset=False,
    )


def candidates(problem: ScoresProblem) -> list[PersistentPlan]:
    """Returns every way to run a problem that has work to do, the planner's choice first."""
    lib, device, shape = library(), gpu_of(problem.q, "q"), shape_of(problem)
    chosen = plan_for(lib, device, shape)
    plans = persistent_plans(shape, _configs(lib, device, shape.fp4_format), device.sm_count)
    return sorted(plans, key=lambda plan: plan != chosen)


@functools.lru_cache(maxsize=1024)
def plan_for(lib: Library, device: Device, shape: IndexerShape) -> PersistentPlan:
    """Returns the plan that is expected to be fastest on a device, which need not be at hand."""
    configs = _configs(lib, device, shape.fp4_format)
    plans = persistent_plans(shape, configs, device.sm_count)
    if tuned := lib.tuned(KERNEL, device, shape.for_tuning(), plans):
        return tuned
    decode = [config for config in configs if config.tile_m <= _MAX_DECODE_ROWS]
    config = smallest_for_one_tile(shape, decode) or cheapest_for_many_tiles(shape, configs)
    return persistent_plan(shape, config, device.sm_count)


@functools.lru_cache(maxsize=64)
def _configs(lib: Library, device: Device, fp4_format: str) -> list[TileConfig]:
    configs = lib.configs(KERNEL, device, fp4_format=fp4_format)
    return [TileConfig.of(KERNEL, config) for config in configs]
