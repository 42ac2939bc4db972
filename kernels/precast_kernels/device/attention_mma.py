"""Attention's two GEMMs, Q·Kᵀ and P·V, in 16 bits: by wgmma, or by warp MMA.

Each warp has 16 query rows. Q and P are in registers, four for each 16 of K, as A is in mma.py.
Every class leaves the same scores in the same lanes, which softmax.py describes.

A tile of K or V is `tile_n` tokens by `head_dim`. It lies in shared memory as TMA leaves it: as
*slabs* of 64 dimensions, each with a row of 128 bytes for every token, under the 128-byte swizzle.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from cutlass import Float32, Int32, Int64, Uint32, cute
from cutlass.cute.nvgpu import warpgroup

from precast_kernels.device import e4m3, memory, ptx, wgmma
from precast_kernels.device.mma import mma_m16n8k16
from precast_kernels.device.tma import SWIZZLE_BYTES, swizzled_offset

_ROWS_8_BYTES = 8 * SWIZZLE_BYTES


class AttentionMma(ABC):
    """The GEMMs on tiles of `tile_n` tokens, a multiple of 16, by `head_dim`, a multiple of 64.

    Args:
        slab_tokens: how many tokens a slab has, where the tile is only some of them.
    """

    element_bytes = 2  # of K and V
    dtype: ptx.HalfType = "bf16"  # of Q and P

    def __init__(self, *, tile_n: int, head_dim: int, slab_tokens: int | None = None) -> None:
        self.tile_n, self.head_dim = tile_n, head_dim
        self.slabs = head_dim * self.element_bytes // SWIZZLE_BYTES
        self.slab_bytes = (slab_tokens or tile_n) * SWIZZLE_BYTES
        self.tile_bytes = self.slabs * self.slab_bytes

    @abstractmethod
    def qk_gemm(self, q: cute.Tensor, k_tile: Int32) -> cute.Tensor:
        """Returns the unscaled scores against the tile at that address, which is then free."""

    @abstractmethod
    def pv_gemm(self, p: cute.Tensor, v_tile: Int32, acc_o: cute.Tensor) -> None:
        """Adds P·V to `acc_o`, for the tile at that address, which is then free."""

    def dimension_of(self, lane_in_quad: Int32, pair: int) -> Int32:
        """Returns where a lane's first or second pair lies, in each 16 dimensions of Q or O."""
        return 2 * lane_in_quad + 8 * pair

    def smem_offset(self, row: Int32, vector: int, lane_vector: Int32) -> Int32:
        """Returns where a token's 16-byte vector `vector + lane_vector` lies, within one slab."""
        return vector // 8 * self.slab_bytes + swizzled_offset(row, vector % 8 + lane_vector)


class WgmmaAttention(AttentionMma):
    """For sm90. All four warps of a warpgroup make each call together.

    A warp with something to do during a GEMM calls `start_qk_gemm` or `start_pv_gemm`, and later
    `finish`. Until then it must not touch the operands or the accumulator.
    """

    def qk_gemm(self, q: cute.Tensor, k_tile: Int32) -> cute.Tensor:
        scores = self.start_qk_gemm(q, self.k_descriptor(k_tile))
        self.finish(scores)
        return scores

    def pv_gemm(
        self, p: cute.Tensor, v_tile: Int32, acc_o: cute.Tensor, *, accumulate: bool = True
    ) -> None:
        self.start_pv_gemm(p, self.v_descriptor(v_tile), acc_o, accumulate=accumulate)
        self.finish(acc_o)

    def k_descriptor(self, k_tile: Int32) -> Int64:
        """Returns wgmma's descriptor of the keys at that address."""
        return wgmma.smem_descriptor(
            k_tile, leading_bytes=16, stride_bytes=_ROWS_8_BYTES, swizzled=True
        )

    def v_descriptor(self, v_tile: Int32) -> Int64:
        """Returns wgmma's descriptor of the values at that address."""
        return wgmma.smem_descriptor(
            v_tile, leading_bytes=self.slab_bytes, stride_bytes=_ROWS_8_BYTES, swizzled=True
        )

    def start_qk_gemm(self, q: cute.Tensor, descriptor: Int64) -> cute.Tensor:
        """Returns the registers that will hold the unscaled scores."""
        scores = cute.make_rmem_tensor(self.tile_n // 2, Float32)
        warpgroup.fence()
        for k in range(self.head_dim // 16):
            offset = k // 4 * self.slab_bytes + k % 4 * 32
            wgmma.mma(scores, _fragment(q, k), descriptor + offset // 16, accumulate=k > 0)
        warpgroup.commit_group()
        return scores

    def start_pv_gemm(
        self, p: cute.Tensor, descriptor: Int64, acc_o: cute.Tensor, *, accumulate: bool = True
    ) -> None:
        """Starts adding P·V to `acc_o`."""
        wgmma.fence_operand(p)
        if accumulate:
            wgmma.fence_operand(acc_o)
        warpgroup.fence()
        for k in range(self.tile_n // 16):
            offset, adds = 2 * k * _ROWS_8_BYTES, accumulate or k > 0
            wgmma.mma(
                acc_o, _fragment(p, k), descriptor + offset // 16, accumulate=adds, transpose_b=True
            )
        warpgroup.commit_group()

    def finish(self, acc: cute.Tensor) -> None:
        """Waits for the GEMM that is writing `acc`."""
        warpgroup.wait_group(0)
        wgmma.fence_operand(acc)


class WarpMmaAttention(AttentionMma):
    """For a GPU with no wgmma, such as sm120. Each `ldmatrix` feeds two MMAs."""

    is_rare = False

    def qk_gemm(self, q: cute.Tensor, k_tile: Int32) -> cute.Tensor:
        lane = ptx.fresh_thread_index() & 31 if self.is_rare else cute.arch.lane_idx()
        scores = cute.make_rmem_tensor(self.tile_n // 2, Float32)
        scores.fill(0.0)
        for k in range(0, self.head_dim // 16, 2):
            for n in range(self.tile_n // 8):
                address = k_tile + self.smem_offset(lane % 8, 2 * k, lane // 8)
                b = memory.ldmatrix_x4(address + n * _ROWS_8_BYTES)
                _mma_into(scores, n, _fragment(q, k), b[:2])
                _mma_into(scores, n, _fragment(q, k + 1), b[2:])
        return scores

    def pv_gemm(self, p: cute.Tensor, v_tile: Int32, acc_o: cute.Tensor) -> None:
        lane = cute.arch.lane_idx()
        for k in range(self.tile_n // 16):
            for n in range(0, self.head_dim // 8, 2):
                address = v_tile + self.smem_offset(lane % 16, n, lane // 16)
                b = memory.ldmatrix_x4(address + 2 * k * _ROWS_8_BYTES, transposed=True)
                _mma_into(acc_o, n, _fragment(p, k), b[:2])
                _mma_into(acc_o, n + 1, _fragment(p, k), b[2:])


class RareWarpMmaAttention(WarpMmaAttention):
    """For a loop's rare branch. It works its addresses out anew, and so holds no register."""

    is_rare = True


class E4m3WarpMmaAttention(AttentionMma):
    """Warp MMA on e4m3 tiles, whose slabs have 128 dimensions. It dequantizes in registers.

    That takes one instruction for a pair of fp16, and four for bf16, so Q and P must be fp16.
    `ldmatrix` gives a lane four neighbouring dimensions, so Q and O have them in that order too.
    """

    element_bytes, dtype = 1, "f16"

    def dimension_of(self, lane_in_quad: Int32, pair: int) -> Int32:
        return 4 * lane_in_quad + 2 * pair

    def qk_gemm(self, q: cute.Tensor, k_tile: Int32) -> cute.Tensor:
        lane = cute.arch.lane_idx()
        scores = cute.make_rmem_tensor(self.tile_n // 2, Float32)
        scores.fill(0.0)
        for k in range(0, self.head_dim // 16, 4):
            for n in range(self.tile_n // 8):
                address = k_tile + self.smem_offset(lane % 8, k, lane // 8)
                for i, word in enumerate(memory.ldmatrix_x4(address + n * _ROWS_8_BYTES)):
                    _mma_into(scores, n, _fragment(q, k + i), e4m3.to_f16_pairs(word), "f16")
        return scores

    def pv_gemm(self, p: cute.Tensor, v_tile: Int32, acc_o: cute.Tensor) -> None:
        lane = cute.arch.lane_idx()
        for k in range(self.tile_n // 16):
            for n in range(0, self.head_dim // 16, 2):
                address = v_tile + self.smem_offset(lane % 16, n, lane // 16)
                words = memory.ldmatrix_x4(address + 2 * k * _ROWS_8_BYTES, transposed=True)
                self._multiply_16_dimensions(_fragment(p, k), words[:2], acc_o, n)
                self._multiply_16_dimensions(_fragment(p, k), words[2:], acc_o, n + 1)

    def _multiply_16_dimensions(
        self, p: Sequence[Uint32], words: Sequence[Uint32], acc_o: cute.Tensor, n: int
    ) -> None:
        """A word has two dimensions of two tokens. Even and odd dimensions each take an MMA."""
        by_dimension = [e4m3.to_f16_pairs(cute.arch.prmt(word, 0, 0x3120)) for word in words]
        for odd, b in enumerate(zip(*by_dimension, strict=True)):
            elements = [8 * n + 4 * pair + 2 * row + odd for row in range(2) for pair in range(2)]
            sums = mma_m16n8k16(p, b, [acc_o[element] for element in elements], "f16")
            for element, value in zip(elements, sums, strict=True):
                acc_o[element] = value


def _fragment(registers: cute.Tensor, index: int) -> list[Uint32]:
    """Returns the four registers of one MMA: 16 of an operand's K, or 8 accumulator columns."""
    return [registers[4 * index + i] for i in range(4)]


def _mma_into(
    acc: cute.Tensor, n: int, a: Sequence[Uint32], b: Sequence[Uint32], dtype: ptx.HalfType = "bf16"
) -> None:
    for i, value in enumerate(mma_m16n8k16(a, b, _fragment(acc, n), dtype)):
        acc[4 * n + i] = value
