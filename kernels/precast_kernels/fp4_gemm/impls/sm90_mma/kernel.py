"""The Hopper GEMM for small M, where reading B and starting up take the time.

Each warp of a CTA computes the whole tile over every so many k-tiles, through `cp.async` stages of
its own, so no warp waits for another. Both operands are dequantized in registers and feed warp
MMAs, with B on the side of 16 rows. At the end, the warps' accumulators are added in order. The
CTAs of a split-K form a cluster, interleave their k-tiles in the same way, and send their sums to
the first.
"""

import cutlass
from cutlass import Float32, Int32, Uint32, cute
from cutlass.cutlass_dsl.cutlass import KernelLauncher

from precast_kernels.device import memory
from precast_kernels.device.mma import mma_m16n8k16
from precast_kernels.device.pipeline import mbarrier_at, spin_wait
from precast_kernels.fp4_gemm.impls.sm90.arguments import Arguments, Tile, Tiling
from precast_kernels.fp4_gemm.impls.sm90.gemm import HopperGemm
from precast_kernels.fp4_gemm.impls.sm90_mma.operands import Cursor, Packed, Shuffled, Unquantized


class MmaGemm(HopperGemm):
    """The kernel. kernels.yaml explains its constants."""

    def __init__(
        self,
        FP4_FORMAT: str,
        A_FORMAT: str,
        B_LAYOUT: str,
        TILE_M: int,
        TILE_N: int,
        CTAS_PER_SM: int,
        WARPS: int,
        STAGES: int,
        MAX_CLUSTER_SIZE: int = 1,
    ) -> None:
        super().__init__(
            Tiling(FP4_FORMAT, a_format=A_FORMAT, b_layout=B_LAYOUT, tile_m=TILE_M, tile_n=TILE_N),
            threads=32 * WARPS,
            ctas_per_sm=CTAS_PER_SM,
            max_cluster_size=MAX_CLUSTER_SIZE,
        )
        self.warps, self.stages = WARPS, STAGES
        self.a = Unquantized(TILE_M) if A_FORMAT == "unquantized" else Packed(FP4_FORMAT, TILE_M)
        self.b = Shuffled(TILE_N) if B_LAYOUT == "shuffled" else Packed(FP4_FORMAT, TILE_N)
        if self.a.steps != self.b.steps:
            raise ValueError(f"a {A_FORMAT} A and a {B_LAYOUT} B have k-tiles of different sizes")
        self.stage_bytes = self.b.size + self.a.size
        self.acc_pitch = 4 * (TILE_N + 4)  # of a row of sums in shared memory, padded for the banks
        self.warp_bytes = max(STAGES * self.stage_bytes, TILE_M * self.acc_pitch)
        self.vectors = TILE_M * TILE_N // 4  # in a tile of sums, each four neighbours along N

    def bind(self, args: Arguments, scratch: cute.Pointer) -> KernelLauncher:
        return self.kernel(args)

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        allocator, thread = cutlass.memory.SmemAllocator(), cute.arch.thread_idx()[0]
        smem = Int32(allocator.allocate(self.warps * self.warp_bytes, 128).toint())
        number, split_index, split_k, partials = cute.arch.block_idx()[0], 0, 1, Int32(0)
        if cutlass.const_expr(self.max_cluster_size > 1):
            number, split_index = cute.arch.cluster_idx()[0], cute.arch.block_idx_in_cluster()
            split_k = args.split_k
            partial_bytes = 16 * self.vectors * self.max_cluster_size
            partials = Int32(allocator.allocate(partial_bytes, 16).toint())
            self.init_split_k_barrier(partials)
        warp = cute.arch.make_warp_uniform(thread // 32)
        tile, alpha = self.tiling.find_tile(args, number), self.tiling.output_scale(args)
        warp_smem = smem + warp * self.warp_bytes
        self.main_loop(args, tile, warp_smem, warp * split_k + split_index, split_k)
        cute.arch.sync_threads()
        if cutlass.const_expr(self.max_cluster_size > 1):
            cute.arch.cluster_wait()
        row_vectors = self.tiling.tile_n // 4
        for vector in cutlass.range(thread, self.vectors, self.threads, unroll=1):
            m, n = Int32(Uint32(vector) // row_vectors), Int32(Uint32(vector) % row_vectors * 4)
            sums = self.reduce_warps(smem + m * self.acc_pitch + 4 * n)
            if cutlass.const_expr(self.max_cluster_size > 1):
                self.reduce_split_k(partials, vector, split_index, split_k, sums)
            if (split_index == 0) & (tile.m + m < args.a.rows):
                scaled = [sums[i] * alpha for i in range(4)]
                self.store(args, tile.batch, tile.m + m, tile.n + n, scaled)

    @cute.jit
    def main_loop(
        self, args: Arguments, tile: Tile, warp_smem: Int32, first_k_tile: Int32, split_k: Int32
    ) -> None:
        """Multiplies the warp's k-tiles, and leaves its accumulator where its stages were."""
        b = self.b.cursor(args.b, tile.batch, tile.n)
        a = self.a.cursor(args.a, tile.batch, tile.m)
        acc = cute.make_rmem_tensor((self.tiling.tile_m // 2, self.tiling.tile_n // 16), Float32)
        acc.fill(0.0)
        k_tiles, stride = cute.ceil_div(args.b.fragments, 4 * self.b.steps), self.warps * split_k
        k_tile, count = first_k_tile - (self.stages - 1) * stride, Uint32(0)
        # The first iterations only copy. One loop for both keeps the code short, and it runs cold.
        while k_tile < k_tiles:
            coming = k_tile + (self.stages - 1) * stride
            if coming < k_tiles:
                self.b.copy(args.b, b, coming, self.stage(warp_smem, count))
                self.a.copy(args.a, a, coming, self.stage(warp_smem, count) + self.b.size)
            cute.arch.cp_async_commit_group()
            count += 1
            if k_tile >= 0:
                cute.arch.cp_async_wait_group(self.stages - 1)
                cute.arch.sync_warp()
                for step in cutlass.range_constexpr(self.b.steps):
                    self.mma_step(a, b, k_tile, step, self.stage(warp_smem, count), acc)
                cute.arch.sync_warp()
            k_tile += stride
        for i in cutlass.range_constexpr(self.tiling.tile_n // 16):
            self.share_accumulator(warp_smem + 64 * i, acc[None, i])

    def stage(self, warp_smem: Int32, count: Uint32) -> Int32:
        """Returns the address of the stage that the warp's copy number `count` goes to."""
        return warp_smem + Int32(count % self.stages) * self.stage_bytes

    def mma_step(
        self, a: Cursor, b: Cursor, k_tile: Int32, step: int, stage: Int32, acc: cute.Tensor
    ) -> None:
        """Multiplies 128 of K. A lane has the same fragment of both operands, so neither moves."""
        a_groups = self.a.read(a, k_tile, step, stage + self.b.size, range(self.a.row_groups))
        for n in range(self.b.row_groups // 2):
            upper, lower = self.b.read(b, k_tile, step, stage, range(2 * n, 2 * n + 2))
            for m, a_pairs in enumerate(a_groups):
                sums = [acc[4 * m + i, n] for i in range(4)]
                for p in range(0, 16, 2):
                    b_pairs = upper[p], lower[p], upper[p + 1], lower[p + 1]
                    sums = mma_m16n8k16(b_pairs, a_pairs[p : p + 2], sums, self.tiling.mma_dtype)
                for i in range(4):
                    acc[4 * m + i, n] = sums[i]

    def share_accumulator(self, address: Int32, acc: cute.Tensor) -> None:
        """Writes the warp's sums for 16 of N to shared memory, as a row-major M × N tile."""
        lane = cute.arch.lane_idx()
        address += lane % 4 * 2 * self.acc_pitch + 4 * (lane // 4)
        for i in range(self.tiling.tile_m // 2):
            m, n = i // 4 * 8 + i % 2, i // 2 % 2 * 8
            memory.store_shared(address + m * self.acc_pitch + 4 * n, acc[i])

    def reduce_warps(self, address: Int32) -> cute.Tensor:
        """Returns the sum over the warps, in order, of the vector that the first has there."""
        of_each_warp = [
            memory.load_shared_v4(address + warp * self.warp_bytes, Float32)
            for warp in range(self.warps)
        ]
        sums = cute.make_rmem_tensor(4, Float32)
        for i, terms in enumerate(zip(*of_each_warp, strict=True)):
            sums[i] = sum(terms[1:], terms[0])
        return sums

    @cute.jit
    def init_split_k_barrier(self, partials: Int32) -> None:
        """Puts the barrier in the first CTA's own place in `partials`, which nobody sends to."""
        if cute.arch.thread_idx()[0] == 0:
            cute.arch.mbarrier_init(mbarrier_at(partials), 1)
            cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()

    @cute.jit
    def reduce_split_k(
        self, partials: Int32, vector: Int32, split_index: Int32, split_k: Int32, sums: cute.Tensor
    ) -> None:
        """Sends `sums` to the cluster's first CTA, which adds the others' to its own, in order."""
        barrier, address = mbarrier_at(partials), partials + 16 * vector
        tile_bytes = 16 * self.vectors
        if split_index > 0:
            mine = address + tile_bytes * split_index
            memory.store_cluster_v4(mine, 0, [sums[i] for i in range(4)], barrier)
        else:
            if vector == 0:
                cute.arch.mbarrier_arrive_and_expect_tx(barrier, tile_bytes * (split_k - 1))
            cute.arch.sync_warp()
            spin_wait(barrier, 0)
            for rank in cutlass.range(1, split_k, unroll=1):
                values = memory.load_shared_v4(address + tile_bytes * rank, Float32)
                for i in cutlass.range_constexpr(4):
                    sums[i] += values[i]

    def store(self, args: Arguments, batch: Int32, m: Int32, n: Int32, sums: list[Float32]) -> None:
        """Stores four results from column `n` on: at once if they are an aligned run."""
        address = self.tiling.output_address(args, batch, m, n)
        words = [self.tiling.pack_output(args, *sums[i : i + 2]) for i in (0, 2)]
        if self.tiling.has_aligned_out:
            memory.store_global(address, words, n < args.b.rows, "v2.b32")
            return
        is_vector = (args.stride_on == 1) & (address & 7 == 0) & (n + 4 <= args.b.rows)
        memory.store_global(address, words, is_vector, "v2.b32")
        singles = cutlass.select_(is_vector, 0, args.b.rows - n)
        for i in range(4):
            value = words[i // 2] >> i % 2 * 16
            memory.store_global(address + 2 * i * args.stride_on, [value], i < singles, "u16")
