"""The second launch of a two-pass GEMM: the wgmma kernel, on an A that is dequantized already.

The one-pass kernel dequantizes A again for each tile along N. Here a producer warp only copies the
slices that first_pass.py made, so there are no dequant warps, and their registers and shared memory
leave room for tiles of up to 272 rows. B and the epilogue are the one-pass kernel's.

It may start while the first pass runs, and only the warp that loads A waits for that. All else that
it reads was there before the first pass began, and it writes nothing until it has had its A.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup
from cutlass.cutlass_dsl.cutlass import KernelLauncher

from precast_kernels.device import memory, ptx, tma, wgmma
from precast_kernels.device.pipeline import (
    MBARRIER_BYTES,
    Pipeline,
    PipelineState,
    lay_out,
    mbarrier_at,
)
from precast_kernels.device.registers import RegisterBudget, Role
from precast_kernels.fp4_gemm.impls.sm90.arguments import Arguments, Tile, Tiling
from precast_kernels.fp4_gemm.impls.sm90.gemm import HopperGemm
from precast_kernels.fp4_gemm.impls.sm90_wgmma.consumer import dequantize_b, mma_half_step
from precast_kernels.fp4_gemm.impls.sm90_wgmma.epilogue import TallEpilogue, b_row_of_lane
from precast_kernels.fp4_gemm.impls.sm90_wgmma.first_pass import ROW_GROUP_BYTES, SLICES
from precast_kernels.fp4_gemm.impls.sm90_wgmma.operands import Packed, Shuffled, TensorMaps
from precast_kernels.fp4_gemm.impls.sm90_wgmma.producer import (
    PRODUCER_REGISTERS,
    Producer,
    WorkTile,
)
from precast_kernels.fp4_gemm.impls.sm90_wgmma.scale_copy import PRODUCER_WARPS


class SecondPass(HopperGemm):
    """The kernel. kernels.yaml explains its constants."""

    def __init__(
        self,
        FP4_FORMAT: str,
        A_FORMAT: str,
        B_LAYOUT: str,
        TILE_M: int,
        TILE_N: int,
        CTAS_PER_SM: int,
        MAX_CLUSTER_SIZE: int,
        STAGES: int,
        A_STAGES: int,
    ) -> None:
        self.consumer_warps = TILE_N // 16
        # A shuffled B's scales always come by TMA, so its producer keeps no addresses.
        producer_registers = 32 if B_LAYOUT == "shuffled" else PRODUCER_REGISTERS
        self.registers = RegisterBudget(
            ctas_per_sm=CTAS_PER_SM,
            consumer=Role(self.consumer_warps),
            producer=Role(2 * PRODUCER_WARPS, producer_registers),
        )
        super().__init__(
            Tiling(FP4_FORMAT, a_format=A_FORMAT, b_layout=B_LAYOUT, tile_m=TILE_M, tile_n=TILE_N),
            threads=self.registers.threads,
            ctas_per_sm=CTAS_PER_SM,
            max_cluster_size=MAX_CLUSTER_SIZE,
        )
        # CTAs that start early pair up on the SMs that the first pass leaves free, if two fit.
        self.starts_early = CTAS_PER_SM == 1
        self.b = Shuffled(TILE_N) if B_LAYOUT == "shuffled" else Packed(FP4_FORMAT, TILE_N)
        self.b_producer = Producer(self.b, STAGES)
        self.a_pipeline = Pipeline(A_STAGES, TILE_M // 8 * ROW_GROUP_BYTES, spin=True)
        self.b_pipeline = self.b_producer.pipeline
        self.epilogue = TallEpilogue(self.tiling, MAX_CLUSTER_SIZE)
        # After the pipelines comes a barrier for each consumer warp's split-K reduce.
        pipelines = [self.a_pipeline, self.b_pipeline]
        self.reduce_barriers = lay_out(pipelines, reused_bytes=self.epilogue.smem_bytes)
        self.smem_bytes = self.reduce_barriers + MBARRIER_BYTES * self.consumer_warps

    def bind(self, args: Arguments, scratch: cute.Pointer) -> KernelLauncher:
        k_tiles = cute.ceil_div(args.b.fragments, 8)
        b_maps = self.b.make_tensor_maps(args.b, args.batch)
        return self.kernel(args, scratch, k_tiles // args.split_k, k_tiles % args.split_k, b_maps)

    @cute.kernel
    def kernel(
        self, args: Arguments, slices: cute.Pointer, share: Int32, extra: Int32, b_maps: TensorMaps
    ) -> None:
        """Each CTA of a split has `share` k-tiles, and the first `extra` of them have one more."""
        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
        smem = Int32(cutlass.memory.SmemAllocator().allocate(self.smem_bytes, 1024).toint())
        rank, tile = cute.arch.block_idx_in_cluster(), self.find_tile(args)
        k_begin, k_end = [i * share + cutlass.min(i, extra) for i in (rank, rank + 1)]
        work = WorkTile(tile, rank, k_begin, k_end, smem)
        if warp >= self.consumer_warps:
            self.registers.set_max_registers("producer")
            if warp >= self.consumer_warps + PRODUCER_WARPS:
                thread = cute.arch.thread_idx()[0] % (32 * PRODUCER_WARPS)
                self.b_producer.run(args.b, b_maps, work, tile.n, thread)
            else:
                self.load_a(args, slices, work, warp == self.consumer_warps)
        else:
            self.registers.set_max_registers("consumer")
            self.consume(args, work, warp)

    def find_tile(self, args: Arguments) -> Tile:
        """Returns the CTA's tile. Those of the same A are neighbours, as it has the more bytes."""
        rest, n_tile = divmod(cute.arch.cluster_idx()[0], args.n_tiles)
        batch, m_tile = divmod(rest, args.m_tiles)
        return Tile(batch, m_tile * self.tiling.tile_m, n_tile * self.tiling.tile_n)

    @cute.jit
    def load_a(
        self, args: Arguments, slices: cute.Pointer, work: WorkTile, is_first_warp: cutlass.Boolean
    ) -> None:
        """Copies the tile's rows of each slice. Sums of the rows past M are never stored."""
        smem, tile, row_groups = work.smem, work.tile, args.a.rows + 7 >> 3
        slice_bytes = Int64(row_groups) * ROW_GROUP_BYTES
        k_tile = Int64(tile.batch) * (args.b.fragments + 7 >> 3) + work.k_begin
        source = slices.toint() + SLICES * k_tile * slice_bytes
        source += Int64(tile.m >> 3) * ROW_GROUP_BYTES
        size = cutlass.min(row_groups - (tile.m >> 3), self.tiling.tile_m // 8) * ROW_GROUP_BYTES
        state = self.a_pipeline.first_state()
        cute.arch.sync_threads()  # the barriers are ready
        if is_first_warp:
            cute.arch.griddepcontrol_wait()
            for _ in cutlass.range(SLICES * (work.k_end - work.k_begin), unroll=1):
                self.a_pipeline.producer_acquire(smem, state)
                with cute.arch.elect_one():
                    self.a_pipeline.producer_expect(smem, state, size)
                    full = self.a_pipeline.full_barrier(smem, state)
                    tma.load_bulk(self.a_pipeline.buffer(smem, state), source, size, full)
                source += slice_bytes
                state = self.a_pipeline.advance(state)

    @cute.jit
    def consume(self, args: Arguments, work: WorkTile, warp: Int32) -> None:
        """Runs a consumer warp, which has 16 rows of B."""
        smem, consumers = work.smem, 32 * self.consumer_warps
        reduce_barrier = mbarrier_at(smem + self.reduce_barriers + MBARRIER_BYTES * warp)
        with cute.arch.elect_one():
            if warp == 0:
                self.a_pipeline.init_barriers(smem, producers=1, consumers=consumers)
            elif warp == 1:
                self.b_producer.init_barriers(args.b, smem, consumers)
            cute.arch.mbarrier_init(reduce_barrier, 1)
            cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        alpha = self.tiling.output_scale(args)
        rows = [b_row_of_lane(warp, half) for half in (0, 1)]
        offsets = [[ptx.keep_in_register(at) for at in self.b.thread_offsets(row)] for row in rows]
        acc = cute.make_rmem_tensor(self.tiling.tile_m // 2, Float32)
        acc.fill(0.0)
        a_state, b_state = self.a_pipeline.first_state(), self.b_pipeline.first_state()
        in_flight = Int32(0)
        for k_tile in cutlass.range(work.k_begin, work.k_end, unroll=1):
            a_state, in_flight = self.mma_k_tile(
                args, smem, offsets, k_tile, a_state, b_state, in_flight, acc
            )
            b_state = self.b_pipeline.advance(b_state)
        warpgroup.wait_group(0)
        wgmma.fence_operand(acc)
        self.epilogue.run(args, work, reduce_barrier, acc, alpha)

    def mma_k_tile(
        self,
        args: Arguments,
        smem: Int32,
        offsets: list[list[Int32]],
        k_tile: Int32,
        a_state: PipelineState,
        b_state: PipelineState,
        in_flight: Int32,
        acc: cute.Tensor,
    ) -> tuple[PipelineState, Int32]:
        """Multiplies a k-tile, and returns the next `a_state` and `in_flight`.

        `in_flight` is the empty barrier of the slice that wgmma still reads, or at first 0.
        """
        self.b_pipeline.consumer_wait(smem, b_state)
        stage = self.b_pipeline.buffer(smem, b_state)
        upper, lower = (self.b.read_row(args.b, stage, mine, k_tile) for mine in offsets)
        for i in range(SLICES):
            b_pairs = dequantize_b(self.tiling, [upper[i // 2], lower[i // 2]], half=i % 2)
            self.a_pipeline.consumer_wait(smem, a_state)
            a_slice = wgmma.smem_descriptor(
                self.a_pipeline.buffer(smem, a_state),
                leading_bytes=128,
                stride_bytes=ROW_GROUP_BYTES,
            )
            mma_half_step(self.tiling, b_pairs, a_slice, acc)
            memory.arrive_unless_null(in_flight)
            if i == SLICES // 2:
                # No earlier: all that was read of B has now been used, so it has arrived.
                self.b_pipeline.consumer_release(smem, b_state)
            in_flight = Int32(self.a_pipeline.empty_barrier(smem, a_state).toint())
            a_state = self.a_pipeline.advance(a_state)
        return a_state, in_flight
