"""Moves a warp's 16 rows of Q and of the result between global memory and MMA registers.

Each row may lie anywhere. A lane names the address of row `lane % 16`, or 0 for a row that doesn't
exist. Global memory is read and written in whole 128-byte lines, through a buffer that is the
warp's own, and that has the layout of a tile in attention_mma.py.

One buffer serves both ways, in this order: `take_queries` for the next tile, `store` for the tile
that is done, and `fetch_queries` for the tile after the next. So queries have a whole tile's time
to arrive.
"""

from collections.abc import Iterator

import cutlass
from cutlass import Float32, Int32, Int64, cute

from precast_kernels.device import memory, ptx, softmax
from precast_kernels.device.tma import SWIZZLE_BYTES, swizzled_offset
from precast_kernels.sparse_attn.impls.sm90_cute.arguments import HEAD_DIM, apply_sign

_SLAB_BYTES = 16 * SWIZZLE_BYTES
BUFFER_BYTES = 2 * _SLAB_BYTES


def row_of_lane(warps: int) -> Int32:
    """Returns the row whose address this lane names, in a tile that so many warps share."""
    thread = cutlass.Uint32(ptx.fresh_thread_index())
    return Int32(thread // 32 % warps * 16 + thread % 16)


def fetch_queries(buffer: Int32, row_address: Int64) -> None:
    """Starts copying the rows to the buffer. One that doesn't exist becomes zeros."""
    for offset, address, exists in _vectors(row_address):
        memory.cp_async_row(buffer + offset, address, row=0, rows=Int32(exists), pitch=0, size=16)
    cute.arch.cp_async_commit_group()


def take_queries(buffer: Int32, q: cute.Tensor, logit_scale: Float32) -> None:
    """Waits for the fetched rows, and makes `q` the A operand of `qk_gemm`."""
    cute.arch.cp_async_wait_group(0)
    cute.arch.sync_warp()
    for k, offset in enumerate(_matrices()):
        for i, word in enumerate(memory.ldmatrix_x4(buffer + offset)):
            q[4 * k + i] = word
    cute.arch.sync_warp()
    apply_sign(q, logit_scale)


def store(
    buffer: Int32,
    state: softmax.SoftmaxState,
    out_scale: Float32,
    row_address: Int64,
    lse_address: Int64,
    *,
    streaming: bool = False,
) -> None:
    """Stores the rows' results, and their log-sum-exp where its address isn't 0.

    Args:
        streaming: whether L2 should evict the results first.
    """
    (upper, upper_lse), (lower, lower_lse) = (
        softmax.finalize(state, row, out_scale) for row in range(2)
    )
    for k, offset in enumerate(_matrices()):
        words = [upper[2 * k], lower[2 * k], upper[2 * k + 1], lower[2 * k + 1]]
        memory.stmatrix_x4(buffer + offset, words)
    cute.arch.sync_warp()
    for offset, address, exists in _vectors(row_address):
        words = memory.load_shared_v4(buffer + offset)
        memory.store_global(address, words, exists, "cs.v4.b32" if streaming else "v4.b32")
    cute.arch.sync_warp()

    lane = _fresh_lane()
    offered = Float32(cutlass.select_(lane % 2 == 0, upper_lse, lower_lse))
    lse = cute.arch.shuffle_sync(offered, lane % 8 * 4 + lane // 8 % 2)
    memory.store_global(lse_address, [Float32(lse)], (lse_address != 0) & (lane < 16), "f32")


def _vectors(row_address: Int64) -> Iterator[tuple[Int32, Int64, cutlass.Boolean]]:
    """Yields each of the lane's 16-byte vectors: its offset, its address, and if its row exists."""
    lane = _fresh_lane()
    for first_row in range(0, 16, 4):
        row, vector = first_row + lane // 8, lane % 8
        start = Int64(cute.arch.shuffle_sync(row_address, row))
        for slab in range(2):
            offset = slab * _SLAB_BYTES + swizzled_offset(row, vector)
            yield offset, start + 16 * vector + slab * SWIZZLE_BYTES, start != 0


def _matrices() -> list[Int32]:
    """Returns the offset that the lane gives `ldmatrix` or `stmatrix`, for each 16 dimensions."""
    lane = _fresh_lane()
    return [
        k // 4 * _SLAB_BYTES + swizzled_offset(lane % 16, k % 4 * 2 + lane // 16)
        for k in range(HEAD_DIM // 16)
    ]


def _fresh_lane() -> Int32:
    return ptx.fresh_thread_index() & 31
