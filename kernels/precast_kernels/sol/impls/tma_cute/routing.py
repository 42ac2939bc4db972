"""A consumer's choice of exact blocks, from its scores against a group of 64 key means.

A block's score for the whole query block is the mean of its column. Each warp adds up its 16 rows,
the first warp adds up the four sums and decides, and the others read its answer.
"""

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from precast_kernels.device import memory, ptx, softmax
from precast_kernels.sol.impls.tma_cute.cta import (
    BLOCK,
    ROUND,
    Params,
    SharedStorage,
    WorkTile,
    count_blocks,
    count_groups,
    count_queries,
    positive_scale,
)

_WARP_SUMS_BYTES = 4 * BLOCK


@cute.jit
def route(
    params: Params,
    tile: WorkTile,
    shared: SharedStorage,
    consumer: Int32,
    group: Int32,
    scores: cute.Tensor,
) -> Int64:
    """Returns a bit for each exact block of the group. The producer and `routes` get them too."""
    threshold = cute.make_tensor(params.thresholds + _threshold_index(params, tile, consumer), 1)[0]
    # It is compared with the sum of a column, and queries past the end score zero.
    threshold *= Float32(count_queries(tile, consumer))
    thread = ptx.fresh_thread_index()
    warp, lane = thread >> 5 & 3, thread & 31
    other_sums = shared.column_sums + consumer * 3 * _WARP_SUMS_BYTES + 8 * lane
    exact_bits = shared.exact_bits + 8 * (consumer * ROUND + (group & ROUND - 1))
    sums = _column_sums(scores)
    if warp > 0:
        for i in cutlass.range_constexpr(2):
            memory.store_shared(other_sums + _WARP_SUMS_BYTES * (warp - 1) + 4 * i, sums[i], "f32")
    cute.arch.barrier(barrier_id=1 + consumer, number_of_threads=128)
    if warp == 0:
        words = _decide(params, tile, consumer, group, sums, other_sums, threshold)
        if lane == 0:
            for i in cutlass.range_constexpr(2):
                memory.store_shared(exact_bits + 4 * i, words[i])
            cute.arch.mbarrier_arrive(shared.routed + (group & ROUND - 1))
            if params.routes.toint() != 0:
                _store_routes(params, tile, consumer, group, words)
    cute.arch.barrier(barrier_id=1 + consumer, number_of_threads=128)
    return ptx.asm("ld.shared.b64 $0, [$1];", [Int64], exact_bits, pure=False)[0]


@cute.jit
def clear_padding_routes(params: Params, tile: WorkTile, consumer: Int32) -> None:
    """Writes zeros to `routes` for the groups after the sample's last, which `route` never sees."""
    if params.routes.toint() != 0:
        first = count_groups(tile.sample.keys) + (ptx.fresh_thread_index() & 127)
        groups = count_groups(params.seqlen_k)
        for group in cutlass.range(first, groups, 128, unroll=1):
            _store_routes(params, tile, consumer, group, [Uint32(0), Uint32(0)])


def _store_routes(
    params: Params, tile: WorkTile, consumer: Int32, group: Int32, words: list[Uint32]
) -> None:
    groups = count_groups(params.seqlen_k)
    index = _threshold_index(params, tile, consumer) * groups + group
    code = "st.global.v2.b32 [$0], {$1, $2};"
    ptx.asm(code, [], params.routes.toint() + 8 * index, *words, pure=False)


def _threshold_index(params: Params, tile: WorkTile, consumer: Int32) -> Int64:
    """Returns the query block's index in a tensor `[batch, q_blocks, heads_q]`."""
    first_of_batch = Int64(tile.batch_index) * count_blocks(params.seqlen_q)
    return (first_of_batch + tile.first_q_block + consumer) * params.heads_q + tile.head


def _column_sums(scores: cute.Tensor) -> list[Float32]:
    """Returns the sums of columns 2·lane and 2·lane + 1 over the warp's 16 rows.

    Three times, a lane gives half of its columns to a partner and adds the partner's other half.
    """
    row_0, row_1 = softmax.row_elements(scores, 0), softmax.row_elements(scores, 1)
    sums = [scores[i] + scores[j] for i, j in zip(row_0, row_1, strict=True)]
    for distance in (16, 8, 4):
        is_upper, half = cute.arch.lane_idx() & distance != 0, len(sums) // 2
        sums = [
            Float32(cutlass.select_(is_upper, high, low))
            + cute.arch.shuffle_sync_bfly(Float32(cutlass.select_(is_upper, low, high)), distance)
            for low, high in zip(sums[:half], sums[half:], strict=True)
        ]
    return sums


def _decide(
    params: Params,
    tile: WorkTile,
    consumer: Int32,
    group: Int32,
    sums: list[Float32],
    other_sums: Int32,
    threshold: Float32,
) -> list[Uint32]:
    """Returns the group's 64 bits as two words. Each lane decides for two blocks."""
    sample, q_block = tile.sample, tile.first_q_block + consumer
    lane, bits = ptx.fresh_thread_index() & 31, Uint32(0)
    for i, column_sum in enumerate(sums):
        for warp in range(3):
            column_sum += memory.load_shared(other_sums + _WARP_SUMS_BYTES * warp + 4 * i, "f32")
        block = BLOCK * group + 2 * lane + i
        is_near = Uint32(block - params.q_block_offset - q_block + 1) <= 2
        is_sink = (sample.sink_block_begin <= block) & (block < sample.sink_block_end)
        is_exact = (column_sum * positive_scale(params) > threshold) | is_near | is_sink
        is_exact &= block < count_blocks(sample.keys)
        if params.is_padded:
            is_exact &= count_queries(tile, consumer) > 0
        bits |= Uint32(cutlass.select_(is_exact, Int32(1 << i), 0)) << Uint32(lane % 16 * 2)
    halves = [Uint32(cutlass.select_(lane // 16 == i, bits, Uint32(0))) for i in range(2)]
    return [Uint32(cute.arch.warp_redux_sync(half, "or")) for half in halves]
