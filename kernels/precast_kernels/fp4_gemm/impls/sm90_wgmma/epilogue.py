"""How the accumulators of the wgmma kernel reach the result."""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from precast_kernels.device import memory, ptx
from precast_kernels.fp4_gemm.impls.sm90.arguments import Arguments, Tiling
from precast_kernels.fp4_gemm.impls.sm90.split_k import SplitK, sums_of
from precast_kernels.fp4_gemm.impls.sm90_wgmma.producer import WorkTile


def b_row_of_lane(warp: Int32, half: int) -> Int32:
    """Returns the row of B that the lane has in the upper or lower half of its MMA operand.

    The rows are permuted so that, once the accumulator is transposed, a lane has four in a run.
    """
    g = cute.arch.lane_idx() // 4
    return 16 * warp + g // 2 * 4 + g % 2 + 2 * half


class Epilogue:
    """The split-K reduce and the stores. It reuses the first `smem_bytes` of the stages."""

    def __init__(self, tiling: Tiling, max_cluster_size: int) -> None:
        self.tiling, self.row_groups = tiling, tiling.tile_m // 8
        self.split_k = SplitK(tiling.tile_m, tiling.tile_n, max_cluster_size)
        self.smem_bytes = self.split_k.smem_bytes

    @cute.jit
    def run(
        self,
        args: Arguments,
        work: WorkTile,
        barrier: cute.Pointer,
        acc: cute.Tensor,
        alpha: Float32,
    ) -> None:
        """Stores the warp's share of the tile. `barrier` is the warp's own."""
        if args.split_k > 1:
            mine = work.smem + 16 * cute.arch.thread_idx()[0]
            self.split_k.reduce(args.split_k, work.split_index, mine, barrier, acc)
        acc.store(acc.load() * alpha)
        m, lane = work.tile.m + 8 * work.split_index, cute.arch.lane_idx()
        m_left = cutlass.min(args.a.rows - m, self.tiling.tile_m - 8 * work.split_index)
        n = work.tile.n + cute.arch.thread_idx()[0] // 32 * 16
        start = self.tiling.output_address(args, work.tile.batch, m, n)
        if cutlass.const_expr(self.tiling.has_aligned_out):
            if n < args.b.rows:
                self.store_vectors(args, start + lane % 4 * 8, m_left, acc)
        elif (
            (args.stride_on == 1)
            & ((start | 2 * args.stride_om) & 7 == 0)
            & (n + 16 <= args.b.rows)
        ):
            self.store_vectors(args, start + lane % 4 * 8, m_left, acc)
        else:
            self.store_elements(args, start, m_left, args.b.rows - n, acc)

    def store_vectors(self, args: Arguments, start: Int64, m_left: Int32, acc: cute.Tensor) -> None:
        """Stores four neighbours along N at once, in aligned and whole rows."""
        m, pitch = cute.arch.lane_idx() // 4, 2 * args.stride_om
        address = start + m * pitch
        for i in range(self.row_groups):
            sums = sums_of(acc, i)
            words = [
                cute.arch.movmatrix_trans(Int32(self.tiling.pack_output(args, *sums[j : j + 2])))
                for j in (0, 2)
            ]
            memory.store_global(address, words, m < m_left, "v2.b32")
            m, address = m + 8 * args.split_k, address + 8 * args.split_k * pitch

    def store_elements(
        self, args: Arguments, start: Int64, m_left: Int32, n_left: Int32, acc: cute.Tensor
    ) -> None:
        """Stores one element at a time, for any strides and edges."""
        for j in range(4):
            m, n = cute.arch.lane_idx() % 4 * 2 + j % 2, b_row_of_lane(0, j // 2)
            address = start + 2 * (m * args.stride_om + n * args.stride_on)
            left = cutlass.select_(n < n_left, m_left - m, 0)
            for i in range(self.row_groups):
                value = self.tiling.pack_output(args, acc[4 * i + j], 0.0)
                memory.store_global(address, [value], 8 * i * args.split_k < left, "u16")
                address += 16 * args.split_k * args.stride_om


class TallEpilogue(Epilogue):
    """For tiles whose accumulators leave no register for a bound of each 8-row group."""

    def store_elements(
        self, args: Arguments, start: Int64, m_left: Int32, n_left: Int32, acc: cute.Tensor
    ) -> None:
        """Stores one element at a time, moving one address and one bound along M."""
        m, columns = cute.arch.lane_idx() % 4 * 2, [b_row_of_lane(0, half) for half in (0, 1)]
        offsets = [
            2 * (j % 2 * args.stride_om + columns[j // 2] * args.stride_on) for j in range(4)
        ]
        address, left = start + 2 * m * args.stride_om, m_left - m
        for i in range(self.row_groups):
            for j, value in enumerate(sums_of(acc, i)):
                exists = (left > j % 2) & (columns[j // 2] < n_left)
                word = self.tiling.pack_output(args, value, 0.0)
                memory.store_global(address + offsets[j], [word], exists, "u16")
            address = ptx.opaque(address + 16 * args.split_k * args.stride_om)
            left = ptx.opaque(left - 8 * args.split_k)
