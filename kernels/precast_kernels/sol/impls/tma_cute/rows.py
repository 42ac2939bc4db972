"""Moves a Sol-Attn consumer's rows: its queries into registers, and its results out of them."""

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from precast_kernels.device import ptx, softmax
from precast_kernels.sol.impls.tma_cute.cta import BLOCK, HEAD_DIM, Params, WorkTile

_PAIRS_PER_ROW = HEAD_DIM // 8  # of bf16, in one lane


@cute.jit
def load_queries(params: Params, tile: WorkTile, consumer: Int32) -> cute.Tensor:
    """Returns the A operand of `qk_gemm`, times the scale's sign. Rows past the end are zero."""
    q = cute.make_rmem_tensor((2, _PAIRS_PER_ROW), Uint32)
    q.fill(0)
    head = params.q.toint() + tile.batch_index * params.stride_qb + tile.head * params.stride_qh
    signs = Uint32(cutlass.select_(params.softmax_scale_log2 < 0, Uint32(0x80008000), Uint32(0)))
    for row in cutlass.range_constexpr(2):
        token = _token_of(tile, consumer, row)
        if token < tile.sample.queries:
            address = head + token * params.stride_qs + (ptx.fresh_thread_index() & 3) * 4
            for pair in cutlass.range_constexpr(_PAIRS_PER_ROW):
                code = "ld.global.nc.u32 $0, [$1];"
                q[row, pair] = ptx.asm(code, [Uint32], address + 16 * pair, pure=False)[0]
    q.store(q.load() ^ signs)
    return q


def store_results(
    params: Params, tile: WorkTile, consumer: Int32, state: softmax.SoftmaxState
) -> None:
    """Writes the consumer's rows of `out`, and of `lse` unless that is null.

    A row of padding is 0, with an `lse` of −inf.
    """
    for row in range(2):
        token = _token_of(tile, consumer, row)
        pairs, lse = softmax.finalize(state, row)
        if params.is_padded:
            is_query = token < tile.sample.queries
            pairs = [Uint32(cutlass.select_(is_query, pair, Uint32(0))) for pair in pairs]
            lse = Float32(cutlass.select_(is_query, lse, Float32(-Float32.inf)))
        _store_row(params, tile, token, pairs, lse)


def _token_of(tile: WorkTile, consumer: Int32, row: int) -> Int32:
    """Returns the position in Q of one of this lane's two rows."""
    thread = ptx.fresh_thread_index() & 127
    return BLOCK * (tile.first_q_block + consumer) + thread // 32 * 16 + 8 * row + thread % 32 // 4


@cute.jit
def _store_row(
    params: Params, tile: WorkTile, token: Int32, pairs: list[Uint32], lse: Float32
) -> None:
    lane = ptx.fresh_thread_index() & 31
    vectors = [_transpose_in_quad(pairs[i : i + 4], lane) for i in range(0, _PAIRS_PER_ROW, 4)]
    if token < params.seqlen_q:
        row = (Int64(tile.batch_index) * params.seqlen_q + token) * params.heads_q + tile.head
        for i in cutlass.range_constexpr(len(vectors)):
            address = params.out.toint() + row * (2 * HEAD_DIM) + (64 * i + lane % 4 * 16)
            ptx.asm(
                "st.global.v4.b32 [$0], {$1, $2, $3, $4};", [], address, *vectors[i], pure=False
            )
        if (params.lse.toint() != 0) & (lane % 4 == 0):
            cute.make_tensor(params.lse + row, 1)[0] = lse


def _transpose_in_quad(words: list[Uint32], lane: Int32) -> list[Uint32]:
    """Returns 4 × 4 words transposed among a row's four lanes, so each has a 16-byte vector."""
    for distance in (1, 2):
        is_upper = lane & distance != 0
        for low in (0, 3 - distance):
            high = low + distance
            given = Uint32(cutlass.select_(is_upper, words[low], words[high]))
            taken = Uint32(cute.arch.shuffle_sync_bfly(given, distance))
            words[low] = Uint32(cutlass.select_(is_upper, taken, words[low]))
            words[high] = Uint32(cutlass.select_(is_upper, words[high], taken))
    return words
