"""The Hopper GEMM for large M, on TMA and wgmma. It computes the transposed tile, B · Aᵀ.

Producer warps keep a pipeline of each operand's k-tiles full. Dequant warps turn A's into a third
pipeline, which wgmma reads from shared memory. Each consumer warpgroup dequantizes its 64 rows of B
into registers, 64 of K at a time, while the 64 before are being multiplied.

A running wgmma takes about half of an SM's issue slots, so each other instruction adds to the time.
Dequant warps load nothing themselves: they are the slowest link, and have a fence in each step.
"""

from typing import Any

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup
from cutlass.cutlass_dsl.cutlass import KernelLauncher

from precast_kernels.device import memory, ptx, wgmma
from precast_kernels.device.pipeline import (
    MBARRIER_BYTES,
    Pipeline,
    PipelineState,
    lay_out,
    mbarrier_at,
)
from precast_kernels.device.registers import RegisterBudget, Role
from precast_kernels.fp4_gemm.impls.sm90.arguments import Arguments, Tiling
from precast_kernels.fp4_gemm.impls.sm90.fragments import Pairs
from precast_kernels.fp4_gemm.impls.sm90.gemm import HopperGemm
from precast_kernels.fp4_gemm.impls.sm90_wgmma.consumer import dequantize_b, mma_half_step
from precast_kernels.fp4_gemm.impls.sm90_wgmma.epilogue import Epilogue, b_row_of_lane
from precast_kernels.fp4_gemm.impls.sm90_wgmma.operands import (
    STEPS,
    Packed,
    Shuffled,
    TensorMaps,
    Unquantized,
)
from precast_kernels.fp4_gemm.impls.sm90_wgmma.producer import (
    PRODUCER_REGISTERS,
    Producer,
    WorkTile,
)
from precast_kernels.fp4_gemm.impls.sm90_wgmma.scale_copy import PRODUCER_WARPS

ROW_GROUP_BYTES = 8 * 128 * 2  # one step of an 8-row group of A, dequantized


class WgmmaGemm(HopperGemm):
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
        DEQUANT_WARPS: int,
        DEQUANT_STAGES: int,
        CONSUMER_REGISTERS: int | None = None,
    ) -> None:
        self.consumer_warps, self.dequant_warps = TILE_N // 16, DEQUANT_WARPS
        self.moves_registers = CONSUMER_REGISTERS is not None
        self.registers = RegisterBudget(
            ctas_per_sm=CTAS_PER_SM,
            consumer=Role(self.consumer_warps, CONSUMER_REGISTERS),
            dequant=Role(DEQUANT_WARPS),
            producer=Role(2 * PRODUCER_WARPS, PRODUCER_REGISTERS),
        )
        super().__init__(
            Tiling(FP4_FORMAT, a_format=A_FORMAT, b_layout=B_LAYOUT, tile_m=TILE_M, tile_n=TILE_N),
            threads=self.registers.threads,
            ctas_per_sm=CTAS_PER_SM,
            max_cluster_size=MAX_CLUSTER_SIZE,
        )
        self.a = Unquantized(TILE_M) if A_FORMAT == "unquantized" else Packed(FP4_FORMAT, TILE_M)
        self.b = Shuffled(TILE_N) if B_LAYOUT == "shuffled" else Packed(FP4_FORMAT, TILE_N)
        self.a_producer, self.b_producer = Producer(self.a, STAGES), Producer(self.b, STAGES)
        self.a_pipeline, self.b_pipeline = self.a_producer.pipeline, self.b_producer.pipeline
        self.step_bytes = TILE_M // 8 * ROW_GROUP_BYTES
        self.dequant_pipeline = Pipeline(
            DEQUANT_STAGES, STEPS * self.step_bytes, parts=STEPS, spin=True
        )
        self.epilogue = Epilogue(self.tiling, MAX_CLUSTER_SIZE)
        # After the pipelines come a barrier for each consumer warp's split-K reduce, and a spare.
        pipelines = [self.a_pipeline, self.b_pipeline, self.dequant_pipeline]
        self.reduce_barriers = lay_out(pipelines, reused_bytes=self.epilogue.smem_bytes)
        self.smem_bytes = self.reduce_barriers + MBARRIER_BYTES * (self.consumer_warps + 1)

    def bind(self, args: Arguments, scratch: cute.Pointer) -> KernelLauncher:
        a_maps = self.a.make_tensor_maps(args.a, args.batch)
        b_maps = self.b.make_tensor_maps(args.b, args.batch)
        k_tiles = cute.ceil_div(args.b.fragments, 8)
        return self.kernel(args, k_tiles // args.split_k, k_tiles % args.split_k, a_maps, b_maps)

    @cute.kernel
    def kernel(
        self, args: Arguments, share: Int32, extra: Int32, a_maps: TensorMaps, b_maps: TensorMaps
    ) -> None:
        """Each CTA of a split has `share` k-tiles, and the first `extra` of them have one more."""
        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
        smem = cutlass.memory.SmemAllocator().allocate(self.smem_bytes, 1024)
        split_index = cute.arch.block_idx_in_cluster()
        k_begin = split_index * share + cutlass.min(split_index, extra)
        k_end = (split_index + 1) * share + cutlass.min(split_index + 1, extra)
        tile = self.tiling.find_tile(args, cute.arch.cluster_idx()[0])
        work = WorkTile(tile, split_index, k_begin, k_end, Int32(smem.toint()))
        first_producer = self.consumer_warps + self.dequant_warps
        # Each role finds its addresses and only then waits for the barriers, to start sooner.
        if warp >= first_producer:
            self.set_max_registers("producer")
            thread = cute.arch.thread_idx()[0] % (32 * PRODUCER_WARPS)
            if warp >= first_producer + PRODUCER_WARPS:
                self.b_producer.run(args.b, b_maps, work, tile.n, thread)
            else:
                self.a_producer.run(args.a, a_maps, work, tile.m, thread)
        elif warp >= self.consumer_warps:
            self.set_max_registers("dequant")
            self.dequantize_a(args, work, warp - self.consumer_warps)
        else:
            self.set_max_registers("consumer")
            self.consume(args, work, warp)

    def set_max_registers(self, role: str) -> None:
        """Moves registers between the roles, in a config whose consumers need that."""
        if self.moves_registers:
            self.registers.set_max_registers(role)

    def reduce_barrier(self, smem: Int32, warp: Int32) -> Int32:
        """Returns the address of a consumer warp's barrier. The spare one follows the last."""
        return smem + self.reduce_barriers + MBARRIER_BYTES * warp

    @cute.jit
    def init_barriers(self, args: Arguments, smem: Int32, warp: Int32) -> None:
        """Shares the work among the consumer warps, all of which call this."""
        dequantizers, consumers = 32 * self.dequant_warps, 32 * self.consumer_warps
        with cute.arch.elect_one():
            if warp == 0:
                self.a_producer.init_barriers(args.a, smem, dequantizers)
            elif warp == 1:
                self.b_producer.init_barriers(args.b, smem, consumers)
            elif warp == 2:
                self.dequant_pipeline.init_barriers(
                    smem, producers=dequantizers, consumers=consumers
                )
            elif warp == 3:
                spare = self.reduce_barrier(smem, self.consumer_warps)
                cute.arch.mbarrier_init(mbarrier_at(spare), consumers)
            cute.arch.mbarrier_init(mbarrier_at(self.reduce_barrier(smem, warp)), 1)
            cute.arch.mbarrier_init_fence()

    @cute.jit
    def dequantize_a(self, args: Arguments, work: WorkTile, warp: Int32) -> None:
        """Runs a dequant warp, which has its own 8-row groups of A."""
        smem, row_groups = work.smem, self.tiling.tile_m // 8 // self.dequant_warps
        row = 8 * warp * row_groups + cute.arch.lane_idx() // 4
        offsets = [ptx.keep_in_register(offset) for offset in self.a.thread_offsets(row)]
        mine = ptx.keep_in_register(warp * row_groups * ROW_GROUP_BYTES + 16 * cute.arch.lane_idx())
        a_state, dequant_state = self.a_pipeline.first_state(), self.dequant_pipeline.first_state()
        cute.arch.sync_threads()  # the barriers are ready
        for k_tile in cutlass.range(work.k_begin, work.k_end, unroll=1):
            self.a_pipeline.consumer_wait(smem, a_state)
            stage = self.a_pipeline.buffer(smem, a_state)
            # Only the class of `self.a` knows what these are.
            steps: list[Any] = self.a.read_row_groups(args.a, stage, offsets, k_tile, row_groups)
            for step in cutlass.range_constexpr(STEPS):
                self.dequant_pipeline.producer_acquire(smem, dequant_state, step)
                buffer = self.dequant_pipeline.buffer(smem, dequant_state)
                destination = buffer + step * self.step_bytes + mine
                self.store_dequantized(self.a.dequantize(steps[step]), destination)
                cute.arch.fence_view_async_shared()  # wgmma reads through the async proxy
                self.dequant_pipeline.producer_commit(smem, dequant_state, step)
            self.a_pipeline.consumer_release(smem, a_state)
            a_state = self.a_pipeline.advance(a_state)
            dequant_state = self.dequant_pipeline.advance(dequant_state)

    def store_dequantized(self, row_groups: list[Pairs], destination: Int32) -> None:
        """Stores pair p of every lane as 8 × 8 matrix p, which is where B's registers have it."""
        for i, pairs in enumerate(row_groups):
            for p in range(0, 16, 4):
                memory.stmatrix_x4(destination + i * ROW_GROUP_BYTES + 128 * p, pairs[p : p + 4])

    @cute.jit
    def consume(self, args: Arguments, work: WorkTile, warp: Int32) -> None:
        """Runs a consumer warp, which has 16 rows of B."""
        smem = work.smem
        self.init_barriers(args, smem, warp)
        cute.arch.sync_threads()
        acc = cute.make_rmem_tensor(self.tiling.tile_m // 2, Float32)
        alpha = self.tiling.output_scale(args)
        acc.fill(0.0)
        b_state, dequant_state = self.b_pipeline.first_state(), self.dequant_pipeline.first_state()
        # No wgmma runs before the first k-tile, so that one releases the spare barrier.
        in_flight = self.reduce_barrier(smem, self.consumer_warps)
        offsets = [
            [ptx.keep_in_register(at) for at in self.b.thread_offsets(b_row_of_lane(warp, half))]
            for half in range(2)
        ]
        for k_tile in cutlass.range(work.k_begin, work.k_end, unroll=1):
            self.mma_k_tile(args, smem, offsets, k_tile, b_state, dequant_state, in_flight, acc)
            in_flight = Int32(self.dequant_pipeline.empty_barrier(smem, dequant_state, 1).toint())
            b_state = self.b_pipeline.advance(b_state)
            dequant_state = self.dequant_pipeline.advance(dequant_state)
        warpgroup.wait_group(0)
        wgmma.fence_operand(acc)
        self.epilogue.run(args, work, mbarrier_at(self.reduce_barrier(smem, warp)), acc, alpha)

    def mma_k_tile(
        self,
        args: Arguments,
        smem: Int32,
        offsets: list[list[Int32]],
        k_tile: Int32,
        b_state: PipelineState,
        dequant_state: PipelineState,
        in_flight: Int32,
        acc: cute.Tensor,
    ) -> None:
        """Multiplies a k-tile. `in_flight` is the empty barrier of the A that wgmma still reads."""
        self.b_pipeline.consumer_wait(smem, b_state)
        stage = self.b_pipeline.buffer(smem, b_state)
        upper, lower = (self.b.read_row(args.b, stage, mine, k_tile) for mine in offsets)
        # Made anew each time: adding a product to a descriptor compiles to one with no upper word.
        a_tile = wgmma.smem_descriptor(
            self.dequant_pipeline.buffer(smem, dequant_state),
            leading_bytes=128,
            stride_bytes=ROW_GROUP_BYTES,
        )
        for step in range(STEPS):
            fragments, a_step = [upper[step], lower[step]], a_tile + step * self.step_bytes // 16
            b_pairs = dequantize_b(self.tiling, fragments, 0)
            self.dequant_pipeline.consumer_wait(smem, dequant_state, step)
            mma_half_step(self.tiling, b_pairs, a_step, acc)
            if step == 0:
                cute.arch.mbarrier_arrive(mbarrier_at(in_flight))
            else:
                self.dequant_pipeline.consumer_release(smem, dequant_state, 0)
                # No earlier: all that was read of B has now been used, so it has arrived.
                self.b_pipeline.consumer_release(smem, b_state)
            mma_half_step(self.tiling, dequantize_b(self.tiling, fragments, 1), a_step + 64, acc)
