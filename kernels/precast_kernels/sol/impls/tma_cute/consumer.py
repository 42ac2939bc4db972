"""A consumer warpgroup of Sol-Attn: it attends for 64 queries, which stay in its registers."""

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from precast_kernels.device import memory, ptx, softmax
from precast_kernels.device.attention_mma import AttentionMma, RareWarpMmaAttention
from precast_kernels.device.pipeline import Pipeline, PipelineState
from precast_kernels.sol.impls.tma_cute.cta import (
    BLOCK,
    END_FLAG,
    HEAD_DIM,
    INDEX_SHIFT,
    K_PART,
    PHASE_FLAG,
    QUEUE_DEPTH,
    STAGE_MASK,
    SUMMARIES_FLAG,
    V_PART,
    Params,
    SharedStorage,
    WorkTile,
    count_blocks,
    count_queries,
    positive_scale,
)
from precast_kernels.sol.impls.tma_cute.routing import route

_RESCALE_THRESHOLD = 8.0
_PAIRS_PER_ROW = HEAD_DIM // 8  # of bf16, in one lane


class Consumer:
    """The four warps that take one query block. `consumer` is their number in the CTA."""

    def __init__(self, pipeline: Pipeline, mma: AttentionMma) -> None:
        self.pipeline, self.mma = pipeline, mma
        self.warp_mma = RareWarpMmaAttention(tile_n=BLOCK, head_dim=HEAD_DIM)

    @cute.jit
    def run(self, params: Params, tile: WorkTile, shared: SharedStorage, consumer: Int32) -> None:
        """Attends to each stage that the consumer's queue names, and stores the result."""
        q, state = _load_queries(params, tile, consumer), softmax.initial_state(HEAD_DIM)
        # With lazy rescaling, a row's largest probability isn't 1, and so is rounded. Only a whole
        # block has enough rows to average that out.
        is_whole = count_queries(params, tile, consumer) == BLOCK
        threshold = Float32(cutlass.select_(is_whole, Float32(_RESCALE_THRESHOLD), Float32(0)))
        count = Int32(0)
        entry = _dequeue(shared, consumer, count)
        while entry & END_FLAG == 0:
            self.attend(params, tile, shared, consumer, entry, q, threshold, state)
            count += 1
            entry = _dequeue(shared, consumer, count)
        for row in cutlass.range_constexpr(2):
            token = _token_of(tile, consumer, row)
            pairs, lse = softmax.finalize(state, row)
            _store_row(params, tile, token, pairs, lse)

    @cute.jit
    def attend(
        self,
        params: Params,
        tile: WorkTile,
        shared: SharedStorage,
        consumer: Int32,
        entry: Int32,
        q: cute.Tensor,
        rescale_threshold: Float32,
        state: softmax.SoftmaxState,
    ) -> None:
        """Attends to one stage: a block of 64 keys, or a group of 64 summaries."""
        smem, index = shared.pipeline, entry >> INDEX_SHIFT
        stage = PipelineState(entry & STAGE_MASK, entry // PHASE_FLAG & 1)
        k_tile = self.pipeline.buffer(smem, stage)
        self.pipeline.consumer_wait(smem, stage, K_PART)
        scores = self.mma.qk_gemm(q, k_tile)
        if cutlass.const_expr(self.pipeline.stages == 1):
            self.pipeline.consumer_release(smem, stage, K_PART)

        is_summaries = entry & SUMMARIES_FLAG != 0
        all_columns = cutlass.select_(is_summaries, count_blocks(params.seqlen_k), params.seqlen_k)
        columns_left = Int32(all_columns) - BLOCK * index
        is_masked = is_summaries | (columns_left < BLOCK)
        if is_masked:
            masked = Int64(-2) << Int64(cutlass.min(columns_left, BLOCK) - 1)
            if is_summaries:
                masked |= route(params, tile, shared, consumer, index, scores)
            softmax.mask_columns(scores, masked)
        keys_per_column = Float32(cutlass.select_(is_summaries, Float32(BLOCK), Float32(1)))
        terms = state, scores, positive_scale(params), rescale_threshold, keys_per_column
        if cutlass.const_expr(self.pipeline.stages == 1):  # the keys are gone already
            softmax.update(*terms)
        else:
            softmax.update_optimistically(
                *terms,
                needs_maxima=is_masked | (rescale_threshold == 0),
                score_again=lambda: self.warp_mma.qk_gemm(q, ptx.opaque(k_tile)),
            )
        if is_summaries & (columns_left <= BLOCK):
            _discount_short_block(state, scores, columns_left - 1, -params.seqlen_k & BLOCK - 1)
        p = softmax.pack_probabilities(scores)

        self.pipeline.consumer_wait(smem, stage, V_PART)
        self.mma.pv_gemm(p, k_tile + self.mma.tile_bytes, state.acc_o)
        self.pipeline.consumer_release(smem, stage, V_PART)


def _dequeue(shared: SharedStorage, consumer: Int32, count: Int32) -> Int32:
    """Waits for the consumer's entry number `count`, and returns it."""
    position = consumer * QUEUE_DEPTH + Int32(Uint32(count) % QUEUE_DEPTH)
    cute.arch.mbarrier_wait(shared.queued + position, Int32(Uint32(count) // QUEUE_DEPTH % 2))
    return cute.arch.make_warp_uniform(Int32(memory.load_shared(shared.queues + 4 * position)))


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


def _token_of(tile: WorkTile, consumer: Int32, row: int) -> Int32:
    """Returns the position in Q of one of this lane's two rows."""
    thread = ptx.fresh_thread_index() & 127
    return BLOCK * (tile.first_q_block + consumer) + thread // 32 * 16 + 8 * row + thread % 32 // 4


@cute.jit
def _load_queries(params: Params, tile: WorkTile, consumer: Int32) -> cute.Tensor:
    """Returns the A operand of `qk_gemm`, times the scale's sign. Rows past the end are zero."""
    q = cute.make_rmem_tensor((2, _PAIRS_PER_ROW), Uint32)
    q.fill(0)
    head = params.q.toint() + tile.batch_index * params.stride_qb + tile.head * params.stride_qh
    signs = Uint32(cutlass.select_(params.softmax_scale_log2 < 0, Uint32(0x80008000), Uint32(0)))
    for row in cutlass.range_constexpr(2):
        token = _token_of(tile, consumer, row)
        if token < params.seqlen_q:
            address = head + token * params.stride_qs + cute.arch.lane_idx() % 4 * 4
            for pair in cutlass.range_constexpr(_PAIRS_PER_ROW):
                code = "ld.global.nc.u32 $0, [$1];"
                q[row, pair] = ptx.asm(code, [Uint32], address + 16 * pair, pure=False)[0]
    q.store(q.load() ^ signs)
    return q


@cute.jit
def _store_row(
    params: Params, tile: WorkTile, token: Int32, pairs: list[Uint32], lse: Float32
) -> None:
    lane = cute.arch.lane_idx()
    vectors = [_transpose_in_quad(pairs[i : i + 4]) for i in range(0, _PAIRS_PER_ROW, 4)]
    if token < params.seqlen_q:
        row = (Int64(tile.batch_index) * params.seqlen_q + token) * params.heads_q + tile.head
        for i in cutlass.range_constexpr(len(vectors)):
            address = params.out.toint() + row * (2 * HEAD_DIM) + (64 * i + lane % 4 * 16)
            ptx.asm(
                "st.global.v4.b32 [$0], {$1, $2, $3, $4};", [], address, *vectors[i], pure=False
            )
        if (params.lse.toint() != 0) & (lane % 4 == 0):
            cute.make_tensor(params.lse + row, 1)[0] = lse


def _transpose_in_quad(words: list[Uint32]) -> list[Uint32]:
    """Returns 4 × 4 words transposed among a row's four lanes, so each has a 16-byte vector."""
    for distance in (1, 2):
        is_upper = cute.arch.lane_idx() & distance != 0
        for low in (0, 3 - distance):
            high = low + distance
            given = Uint32(cutlass.select_(is_upper, words[low], words[high]))
            taken = Uint32(cute.arch.shuffle_sync_bfly(given, distance))
            words[low] = Uint32(cutlass.select_(is_upper, taken, words[low]))
            words[high] = Uint32(cutlass.select_(is_upper, words[high], taken))
    return words
