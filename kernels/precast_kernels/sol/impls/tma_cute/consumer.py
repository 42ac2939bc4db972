"""A consumer warpgroup of Sol-Attn: it attends for 64 queries, which stay in its registers."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from precast_kernels.device import ptx, softmax, wgmma
from precast_kernels.device.attention_mma import (
    AttentionMma,
    RareWarpMmaAttention,
    WarpMmaAttention,
    WgmmaAttention,
)
from precast_kernels.device.pipeline import Pipeline, has_completed
from precast_kernels.sol.impls.tma_cute import queues
from precast_kernels.sol.impls.tma_cute.cta import (
    BLOCK,
    HEAD_DIM,
    K_PART,
    V_PART,
    Params,
    SharedStorage,
    WorkTile,
    count_blocks,
    count_queries,
    positive_scale,
    work_tile_at,
)
from precast_kernels.sol.impls.tma_cute.queues import (
    END_FLAG,
    FIRST_FLAG,
    SHORT_FLAG,
    SUMMARIES_FLAG,
    Queue,
)
from precast_kernels.sol.impls.tma_cute.routing import clear_padding_routes, route
from precast_kernels.sol.impls.tma_cute.rows import load_queries, store_results

_RESCALE_THRESHOLD = 8.0


class QueryBlock(NamedTuple):
    """A consumer's share of a work tile, and what it has in registers for it."""

    tile: WorkTile
    consumer: Int32
    q: cute.Tensor
    state: softmax.SoftmaxState


class Consumer(ABC):
    """The four warps that take one query block at a time. `consumer` is their number in the CTA."""

    mma: AttentionMma

    def __init__(self, pipeline: Pipeline, consumers: int) -> None:
        self.pipeline, self.consumers = pipeline, consumers

    @cute.jit
    def run(self, params: Params, shared: SharedStorage, consumer: Int32) -> None:
        """Attends to each stage that the consumer's queue names, and stores each tile's result."""
        queue = queues.open_queue(shared, consumer)
        entry = self.wait_for_keys(shared, queue)
        while entry & END_FLAG == 0:
            label = queues.read_label(shared, queues.stage_of(entry))
            tile = work_tile_at(params, self.consumers, label.work_tile)
            q = load_queries(params, tile, consumer)
            block = QueryBlock(tile, consumer, q, softmax.initial_state(HEAD_DIM))
            entry ^= FIRST_FLAG
            while entry & (FIRST_FLAG | END_FLAG) == 0:
                queues.advance(queue)
                entry = self.attend(params, shared, queue, block, entry)
            store_results(params, tile, consumer, block.state)
            if cutlass.const_expr(params.is_padded):
                clear_padding_routes(params, tile, consumer)

    @abstractmethod
    def attend(
        self, params: Params, shared: SharedStorage, queue: Queue, block: QueryBlock, entry: Int32
    ) -> Int32:
        """Attends to a stage and releases it. Returns the next entry, as `wait_for_keys` does."""

    @cute.jit
    def wait_for_keys(self, shared: SharedStorage, queue: Queue) -> Int32:
        """Returns the entry at the front of the queue, once its stage's keys have arrived."""
        queues.wait_for_entry(queue)
        entry = queues.front(queue)
        if entry & END_FLAG == 0:
            self.pipeline.consumer_wait(shared.pipeline, queues.stage_of(entry), K_PART)
        return entry


class WarpMmaConsumer(Consumer):
    """For a pipeline of one stage, whose next keys arrive while its values are in use."""

    mma = WarpMmaAttention(tile_n=BLOCK, head_dim=HEAD_DIM)

    def attend(
        self, params: Params, shared: SharedStorage, queue: Queue, block: QueryBlock, entry: Int32
    ) -> Int32:
        pipeline, smem, stage = self.pipeline, shared.pipeline, queues.stage_of(entry)
        k_tile, label = pipeline.buffer(smem, stage), queues.read_label(shared, stage)
        scores = self.mma.qk_gemm(block.q, k_tile)
        pipeline.consumer_release(smem, stage, K_PART)
        is_masked = entry & (SUMMARIES_FLAG | SHORT_FLAG) != 0
        _update_softmax(params, shared, block, entry, label.block_or_group, scores, is_masked)
        p = softmax.pack_probabilities(scores)
        pipeline.consumer_wait(smem, stage, V_PART)
        self.mma.pv_gemm(p, k_tile + self.mma.tile_bytes, block.state.acc_o)
        pipeline.consumer_release(smem, stage, V_PART)
        return self.wait_for_keys(shared, queue)


class WgmmaConsumer(Consumer):
    """For a pipeline of several stages.

    It has too few registers to start one GEMM before the other ends. So each cycle between the two
    counts, and it looks at barriers while a GEMM runs.
    """

    mma: WgmmaAttention = WgmmaAttention(tile_n=BLOCK, head_dim=HEAD_DIM)
    warp_mma = RareWarpMmaAttention(tile_n=BLOCK, head_dim=HEAD_DIM)

    @cute.jit
    def attend(
        self, params: Params, shared: SharedStorage, queue: Queue, block: QueryBlock, entry: Int32
    ) -> Int32:
        smem, stage = shared.pipeline, queues.stage_of(entry)
        stage_offset = stage.index * (self.pipeline.stage_bytes // 16)
        keys = wgmma.moved_descriptor(self.mma.k_descriptor(smem), stage_offset)
        scores = self.mma.start_qk_gemm(block.q, keys)
        self.pipeline.consumer_wait(smem, stage, V_PART)
        self.mma.finish(scores)

        self.update_softmax(params, shared, block, entry, scores)

        first_values = self.mma.v_descriptor(smem + self.mma.tile_bytes)
        values = wgmma.moved_descriptor(first_values, stage_offset)
        self.mma.start_pv_gemm(softmax.pack_probabilities(scores), values, block.state.acc_o)
        has_keys = queues.has_entry(queue)
        if has_keys:
            entry = queues.front(queue)
            next_stage = queues.stage_of(entry)
            barrier = self.pipeline.full_barrier(smem, next_stage, K_PART)
            has_keys = has_completed(barrier, next_stage.phase)
        self.mma.finish(block.state.acc_o)
        self.pipeline.consumer_release(smem, stage, V_PART)
        if ~has_keys:
            entry = self.wait_for_keys(shared, queue)
        return entry

    @cute.jit
    def update_softmax(
        self,
        params: Params,
        shared: SharedStorage,
        block: QueryBlock,
        entry: Int32,
        scores: cute.Tensor,
    ) -> None:
        """Turns the scores into probabilities. An ordinary block tries the maxima so far first."""
        stage, is_done = queues.stage_of(entry), Boolean(False)
        if entry & (SUMMARIES_FLAG | SHORT_FLAG) == 0:
            is_done = softmax.try_update(block.state, scores, positive_scale(params))
            if ~is_done:  # for this warp alone, so wgmma can't score again
                k_tile = self.pipeline.buffer(shared.pipeline, stage)
                for _ in cutlass.range(ptx.runtime_one(), unroll=1):
                    scores.store(self.warp_mma.qk_gemm(block.q, ptx.opaque(k_tile)).load())
        if ~is_done:
            label = queues.read_label(shared, stage)
            # A needless mask is rare here. With a branch around it, ptxas would stop using uniform
            # registers for most of the kernel, which then takes 2% longer.
            is_masked = Boolean(True)
            _update_softmax(params, shared, block, entry, label.block_or_group, scores, is_masked)


@cute.jit
def _update_softmax(
    params: Params,
    shared: SharedStorage,
    block: QueryBlock,
    entry: Int32,
    block_or_group: Int32,
    scores: cute.Tensor,
    is_masked: Boolean,
) -> None:
    """Turns any stage's scores into probabilities. It routes by those of summaries first.

    Summaries and a short block of keys need `is_masked`, and it does no harm to other blocks.
    """
    is_summaries = entry & SUMMARIES_FLAG != 0
    keys = block.tile.sample.keys
    all_columns = cutlass.select_(is_summaries, count_blocks(keys), keys)
    columns_left = Int32(all_columns) - BLOCK * block_or_group
    if is_masked:
        masked = _surplus_columns(params, is_summaries, cutlass.min(columns_left, BLOCK))
        if is_summaries:
            masked |= route(params, block.tile, shared, block.consumer, block_or_group, scores)
        softmax.mask_columns(scores, masked)
    # With lazy rescaling, a row's largest probability isn't 1, and so is rounded. Only a whole
    # block has enough rows to average that out.
    is_whole = count_queries(block.tile, block.consumer) == BLOCK
    threshold = Float32(cutlass.select_(is_whole, Float32(_RESCALE_THRESHOLD), Float32(0)))
    keys_per_column = Float32(cutlass.select_(is_summaries, Float32(BLOCK), Float32(1)))
    softmax.update(block.state, scores, positive_scale(params), threshold, keys_per_column)
    if is_summaries & (columns_left <= BLOCK):
        _discount_short_block(block.state, scores, columns_left - 1, -keys & BLOCK - 1)


def _surplus_columns(params: Params, is_summaries: Boolean, used: Int32) -> Int64:
    """Returns a bit for each column of a stage beyond the `used` ones. See `first_key_of`."""
    last_columns = Int64(-2) << Int64(used - 1)
    if not params.is_padded:
        return last_columns
    first_columns = ~(Int64(-1) << Int64(BLOCK - used))
    return Int64(cutlass.select_(is_summaries, last_columns, first_columns))


def _discount_short_block(
    state: softmax.SoftmaxState, p: cute.Tensor, column: Int32, missing_keys: Int32
) -> None:
    """Takes the keys that the last block lacks back out of `row_sum`. Its summary is `column`."""
    lane_column = column - (ptx.fresh_thread_index() & 3) * 2
    for row in range(2):
        last_p = Float32(0)
        for element in softmax.row_elements(p, row):
            is_last_block = lane_column == softmax.column_of(element)
            last_p = Float32(cutlass.select_(is_last_block, p[element], last_p))
        state.row_sum[row] -= Float32(missing_keys) * last_p
