"""Cuts the indexer's work into work tiles, from what the host knows: shapes and maxima.

A request's pages are cut into *splits* of `pages_per_split`. A *work tile*, which one CTA takes, is
one query tile, as tiling.py defines it, against one split.

Query tiles are counted from a request's last query, so tile `u` sees at most
`max_seqlen_k − u·tile_queries` keys, however long the request really is. A *compact schedule*
launches only the work tiles that may see a key. There, the last work tile of a query tile also
writes −inf to all the pages after its split.

Hopper has two more kernels, on the schedule of persistent.py: its usual prefill, and the prefill of
`precision="fp8"`.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from precast import Device, Library
from precast_kernels._host.arithmetic import cdiv
from precast_kernels._host.binaries import library
from precast_kernels._host.devices import gpu_of
from precast_kernels.fp4_indexer.persistent import PersistentPlan, persistent_plan, persistent_plans
from precast_kernels.fp4_indexer.problem import PAGE, IndexerProblem, IndexerShape
from precast_kernels.fp4_indexer.tiling import (
    TileConfig,
    Tiling,
    cheapest_for_many_tiles,
    choose_tiling,
    smallest_for_one_tile,
)

PREFILL, DECODE = "fp4_indexer_prefill", "fp4_indexer_decode"
PERSISTENT, FP8 = "fp4_indexer_persistent", "fp4_indexer_fp8"

_COMPACT_SAVING = 0.05  # the share of work tiles that a compact schedule must save
_MAX_SPLITS = 256  # a compact prefill finds its work tile by walking the splits


@dataclass(frozen=True)
class IndexerPlan:
    """A binary, and how its grid covers the problem."""

    kernel: str
    config: str
    compact_schedule: bool
    tiling: Tiling
    pages_per_split: int
    work_tiles: int

    def __str__(self) -> str:
        schedule = "compact" if self.compact_schedule else "full"
        return f"{self.kernel} {self.config}, {schedule}, splits of {self.pages_per_split}"


Plan = IndexerPlan | PersistentPlan


def choose_plan(problem: IndexerProblem) -> Plan:
    """Returns the plan that is expected to be fastest. The problem must have work to do."""
    lib = library()
    return plan_for(lib, gpu_of(problem.q_fp4, "q_fp4"), IndexerShape.of(problem))


def candidates(problem: IndexerProblem, pages_per_split: int | None = None) -> list[Plan]:
    """Returns a plan for each binary that can serve the problem, that of `choose_plan` first.

    Each has the splits that the planner would give its config, unless `pages_per_split` is given.
    """
    lib, shape, chosen = library(), IndexerShape.of(problem), choose_plan(problem)
    device = gpu_of(problem.q_fp4, "q_fp4")
    plans = _plans(lib, device, shape, pages_per_split)
    return sorted(plans, key=lambda plan: _binary_of(plan) != _binary_of(chosen))


@functools.lru_cache(maxsize=1024)
def plan_for(lib: Library, device: Device, shape: IndexerShape) -> Plan:
    """Returns what `choose_plan` would on that device, which need not be at hand."""
    plans = _plans(lib, device, shape)
    if tuned := lib.tuned("fp4_indexer_block_scores", device, shape.for_tuning(), plans):
        return tuned
    if fp8 := _fp8_configs(lib, device, shape):
        return persistent_plan(shape, cheapest_for_many_tiles(shape, fp8), device.sm_count)
    if shape.precision != "default":
        return plan_for(lib, device, shape._replace(precision="default"))
    config = _choose_config(shape, _configs(lib, device, shape.fp4_format, shape.causal))
    persistent = _optional_configs(lib, device, PERSISTENT, shape.fp4_format)
    if persistent and config.kernel == PREFILL:
        return persistent_plan(shape, cheapest_for_many_tiles(shape, persistent), device.sm_count)
    full, *others = _schedules(shape, config, device.sm_count)
    enough = (1 - _COMPACT_SAVING) * full.work_tiles
    return next((plan for plan in others if plan.work_tiles <= enough), full)


def _plans(
    lib: Library, device: Device, shape: IndexerShape, pages_per_split: int | None = None
) -> Iterator[Plan]:
    for config in _configs(lib, device, shape.fp4_format, shape.causal):
        yield from _schedules(shape, config, device.sm_count, pages_per_split)
    exact = _optional_configs(lib, device, PERSISTENT, shape.fp4_format)
    yield from persistent_plans(shape, exact + _fp8_configs(lib, device, shape), device.sm_count)


def _binary_of(plan: Plan) -> tuple[str, str, bool]:
    return plan.kernel, plan.config, isinstance(plan, IndexerPlan) and plan.compact_schedule


@functools.lru_cache(maxsize=64)
def _configs(lib: Library, device: Device, fp4_format: str, causal: bool) -> list[TileConfig]:
    """Returns both kernels' configs. The two schedules have the same ones."""
    return [
        TileConfig.of(kernel, config)
        for kernel in (PREFILL, DECODE)
        for config in lib.configs(
            kernel, device, fp4_format=fp4_format, causal=causal, compact_schedule=False
        )
    ]


@functools.lru_cache(maxsize=64)
def _optional_configs(
    lib: Library, device: Device, kernel: str, fp4_format: str
) -> list[TileConfig]:
    """Returns the configs of a kernel that only some GPUs and formats have."""
    if lib.select(kernel, device, fp4_format=fp4_format).record is None:
        return []
    configs = lib.configs(kernel, device, fp4_format=fp4_format)
    return [TileConfig.of(kernel, config) for config in configs]


def _fp8_configs(lib: Library, device: Device, shape: IndexerShape) -> list[TileConfig]:
    """Returns none unless the call is a prefill that allows FP8."""
    if shape.precision != "fp8":
        return []
    exact = _choose_config(shape, _configs(lib, device, shape.fp4_format, shape.causal))
    if exact.kernel == DECODE:
        return []
    return _optional_configs(lib, device, FP8, shape.fp4_format)


def _choose_config(shape: IndexerShape, configs: Sequence[TileConfig]) -> TileConfig:
    """Prefers decode wherever one tile holds a request, since it then reads each page once."""
    decode = [config for config in configs if config.kernel == DECODE]
    prefill = [config for config in configs if config.kernel == PREFILL]
    return smallest_for_one_tile(shape, decode) or cheapest_for_many_tiles(shape, prefill)


def _schedules(
    shape: IndexerShape, config: TileConfig, sm_count: int, pages_per_split: int | None = None
) -> Iterator[IndexerPlan]:
    """Yields the config's plan with the full schedule, then with the compact one if it has one."""
    tiling = choose_tiling(shape, config.tile_m)
    pages_per_split = pages_per_split or _choose_pages_per_split(shape, tiling, config, sm_count)
    splits = cdiv(shape.max_pages, pages_per_split)

    def plan(*, compact: bool, per_head_tile: int) -> IndexerPlan:
        work_tiles = tiling.head_tiles * per_head_tile
        return IndexerPlan(config.kernel, config.name, compact, tiling, pages_per_split, work_tiles)

    yield plan(compact=False, per_head_tile=shape.batch * tiling.query_tiles * splits)
    if config.kernel == DECODE:
        # Request b has the splits from number cu_page_offsets[b] // pages_per_split + b on.
        listed_splits = shape.listed_pages // pages_per_split + shape.batch
        yield plan(compact=True, per_head_tile=tiling.query_tiles * listed_splits)
    elif shape.is_triangular:
        # The first split has every query tile, and each later one the tiles that may reach it.
        tiles = tiling.query_tiles
        for split in range(1, splits):
            keys_left = shape.max_seqlen_k - split * pages_per_split * PAGE
            tiles += min(tiling.query_tiles, cdiv(keys_left, tiling.tile_queries))
        yield plan(compact=True, per_head_tile=shape.batch * tiles)


def _choose_pages_per_split(
    shape: IndexerShape, tiling: Tiling, config: TileConfig, sm_count: int
) -> int:
    """Weighs long splits, which start fewer CTAs, against short ones, which end more evenly."""
    wave = sm_count * config.ctas_per_sm
    tiles = tiling.most_query_tiles(shape) * tiling.head_tiles
    mean_pages = min(shape.max_pages, cdiv(shape.listed_pages, shape.batch))
    is_uneven = mean_pages < shape.max_pages
    if shape.is_triangular and shape.max_queries > PAGE:
        mean_pages -= min(shape.max_queries // PAGE, mean_pages) // 2
        is_uneven = True

    def time_in_pages(pages: int) -> float:
        if is_uneven:  # the CTAs pack well, but the last to start may have a whole split to go
            starts = mean_pages / pages + 0.5
            return tiles * (mean_pages + starts * config.start_cost) / wave + pages
        return cdiv(tiles * cdiv(mean_pages, pages), wave) * (pages + config.start_cost)

    # Counts of splits that just fill a few waves, and a ladder of others.
    counts = {waves * wave // tiles for waves in range(1, 9)} | {2**i for i in range(9)}
    choices = {cdiv(shape.max_pages, min(max(count, 1), _MAX_SPLITS)) for count in counts}
    return min(sorted(choices, reverse=True), key=time_in_pages)
