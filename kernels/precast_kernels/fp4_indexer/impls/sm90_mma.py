"""The indexer on Hopper for fewer than 64 rows, where reading the keys is all that takes time.

Each of a CTA's four warps holds all TILE_M rows, dequantized, and takes every fourth page of the
split. It has a pipeline of its own, which TMA fills with packed pages, so no warp ever waits for
another. Keys are dequantized in registers, 32 at a time, and feed warp MMAs.
"""

from collections.abc import Sequence

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from precast_kernels.device import memory, scale_layouts, tma
from precast_kernels.device.dequantize import FAST_DEQUANTIZERS, dequantize_words, fragment_factors
from precast_kernels.device.mma import mma_m16n8k16
from precast_kernels.device.pipeline import Pipeline, PipelineState
from precast_kernels.fp4_indexer.impls.sm90_base import (
    PAGE_BYTES,
    Sm90Indexer,
    maximum,
    store_row_maxima,
)
from precast_kernels.fp4_indexer.impls.sm90_scheduler import (
    PAGE,
    AnyParams,
    Params,
    QueryRow,
    WorkTile,
    cdiv,
    pool_index,
    query_row,
)

WARPS = 4


class MmaIndexer(Sm90Indexer):
    """The kernel on warp MMA. Each warp's pipeline holds STAGES pages."""

    threads = 32 * WARPS
    page_step = WARPS  # from one of a warp's pages to its next

    def __init__(
        self,
        FORMAT: str,
        CAUSAL: bool,
        COMPACT: bool,
        DECODE: bool,
        TILE_M: int,
        CTAS_PER_SM: int,
        STAGES: int,
    ) -> None:
        super().__init__(FORMAT, CAUSAL, COMPACT, DECODE, TILE_M, CTAS_PER_SM)
        # A warp refills its own stages, so it has no use for their empty barriers.
        self.pipeline = Pipeline(STAGES, PAGE_BYTES + self.page_scale_bytes)
        self.bytes_per_warp = cdiv(self.pipeline.size, 128) * 128
        self.fast_dequantizer = FAST_DEQUANTIZERS[FORMAT]

    @cute.kernel
    def kernel(self, params: Params) -> None:
        thread = cute.arch.thread_idx()[0]
        warp = cute.arch.make_warp_uniform(thread // 32)
        smem = self.start_pipeline(thread, warp)
        tile = self.scheduler.work_tile(params)
        if tile.begin + warp < tile.masked_end:
            self.score_pages(params, tile, tile.begin + warp, smem, 0)
        self.fill_unseen(params, tile, thread)

    @cute.jit
    def start_pipeline(self, thread: Int32, warp: Int32) -> Int32:
        """Returns the address of this warp's pipeline, ready for use."""
        pipelines = cutlass.memory.SmemAllocator().allocate(WARPS * self.bytes_per_warp, 128)
        smem = Int32(pipelines.toint()) + warp * self.bytes_per_warp
        if thread % 32 == 0:
            self.pipeline.init_barriers(smem, producers=1, consumers=1)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_warp()
        return smem

    @cute.jit
    def score_pages(
        self, params: AnyParams, tile: WorkTile, first_page: Int32, smem: Int32, pages_done: Int32
    ) -> None:
        """Scores this warp's pages from `first_page` on. Its pipeline has had `pages_done`."""
        lane, stages, step = cute.arch.lane_idx(), self.pipeline.stages, self.page_step
        if (lane < stages) & (first_page + step * lane < tile.masked_end):
            index = pool_index(params, tile, first_page + step * lane)
            self.load_page(params, index, smem, self.pipeline.state_at(pages_done + lane))
        rows = [query_row(params, tile, first + lane // 4) for first in range(0, self.tile_m, 8)]
        queries = [self.load_query(params, row) for row in rows]
        row_max = cute.make_rmem_tensor(len(rows), Float32)
        for page in cutlass.range(first_page, tile.masked_end, step, unroll=1):
            refill_page = page + step * stages
            refill_index = pool_index(params, tile, refill_page)
            state = self.pipeline.state_at(pages_done + (page - first_page) // step)
            row_max.fill(-Float32.inf)
            self.pipeline.consumer_wait(smem, state)
            stage = self.pipeline.buffer(smem, state)
            if (page < tile.unmasked_end) & self.has_ordinary_scales(stage):
                for key in cutlass.range(0, 32, 8, unroll=1):
                    self.score_32_keys(stage, key, queries, None, row_max)
                row_max.store(row_max.load() * self.fast_dequantizer.gain)
            else:
                for key in cutlass.range(0, 32, 8, unroll=1):
                    keys_seen = [row.keys_seen - page * PAGE - key - lane % 4 * 2 for row in rows]
                    self.score_32_keys(stage, key, queries, keys_seen, row_max)
            cute.arch.sync_warp()  # every lane has read the stage
            if (lane == 0) & (refill_page < tile.masked_end):
                self.load_page(params, refill_index, smem, state)
            for i in cutlass.range_constexpr(0, len(rows), 2):
                store_row_maxima(params, rows[i : i + 2], page, row_max[i], row_max[i + 1])

    def load_page(self, params: AnyParams, index: Int64, smem: Int32, state: PipelineState) -> None:
        """Starts loading a page's values and then its scales into a stage. One lane calls this."""
        values, scales = self.page_addresses(params, index)
        stage, barrier = self.pipeline.buffer(smem, state), self.pipeline.full_barrier(smem, state)
        self.pipeline.producer_expect(smem, state, self.pipeline.stage_bytes)
        tma.load_bulk(stage, values, PAGE_BYTES, barrier)
        tma.load_bulk(stage + PAGE_BYTES, scales, self.page_scale_bytes, barrier)

    def has_ordinary_scales(self, stage: Int32) -> Boolean:
        """Returns whether the fast dequantizer takes every scale of the page in a stage."""
        address = stage + PAGE_BYTES + 16 * cute.arch.lane_idx()
        tiles = range(0, self.page_scale_bytes, scale_layouts.TILE_BYTES)
        words = [word for tile in tiles for word in memory.load_shared_v4(address + tile)]
        return cute.arch.vote_all_sync(self.fast_dequantizer.accepts(words))

    def load_query(self, params: AnyParams, row: QueryRow) -> list[Uint32]:
        """Returns the bf16 pairs of this lane's fragment of a query."""
        fragment = cute.arch.lane_idx() % 4
        words, scales = self.load_query_fragment(params, row, fragment)
        return dequantize_words(words, fragment_factors(self.format, scales, fragment))

    def score_32_keys(
        self,
        stage: Int32,
        first_key: Int32,
        queries: Sequence[list[Uint32]],
        keys_seen: Sequence[Int32] | None,
        row_max: cute.Tensor,
    ) -> None:
        """Folds eight keys from `first_key`, in each quarter of the page, into `row_max`.

        A lane's fragment of a key meets the same fragment of a query, so neither has to move.
        `keys_seen` counts from this lane's first key. Without it, all keys are seen and the fast
        dequantizer is used, so the results are its `gain` times too small.
        """
        lane = cute.arch.lane_idx()
        fragment = lane % 4
        offsets = self.key_offsets(first_key + lane // 4, fragment)
        scales = self.load_staged_key_scales(stage + PAGE_BYTES + offsets.scales)
        for quarter, offset in enumerate(offsets.values):
            words = memory.load_shared_v4(stage + offset)
            if keys_seen is None:
                keys = self.fast_dequantizer.dequantize(words, scales[quarter], fragment)
            else:
                factors = fragment_factors(self.format, scales[quarter], fragment)
                keys = dequantize_words(words, factors)
            for first_row in range(0, len(queries), 2):
                dots = _qk_gemm(queries[first_row], queries[first_row + 1], keys)
                for i, dot in enumerate(dots):
                    row = first_row + i // 2
                    larger = maximum(row_max[row], dot)
                    if keys_seen is not None:
                        is_seen = 32 * quarter + i % 2 < keys_seen[row]
                        larger = cutlass.select_(is_seen, larger, row_max[row])
                    row_max[row] = larger


def _qk_gemm(row_0: list[Uint32], row_1: list[Uint32], keys: list[Uint32]) -> list[Float32]:
    """Returns a lane's part of 16 queries times 8 keys: two dot products of each of its rows."""
    acc = [0.0] * 4
    for i in range(0, len(keys), 2):
        acc = mma_m16n8k16((row_0[i], row_1[i], row_0[i + 1], row_1[i + 1]), keys[i : i + 2], acc)
    return acc
