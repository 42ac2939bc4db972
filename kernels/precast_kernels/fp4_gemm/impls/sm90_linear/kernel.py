"""The Hopper GEMM of FP4 weights with 16-bit activations. It computes the transposed tile, W · xᵀ.

It is sm90_wgmma's kernel without the dequant warps. One producer warp fills one pipeline, with 128
of K in a stage: x by TMA, as wgmma reads it, and the weights by a bulk copy. Each consumer
warpgroup dequantizes its 64 rows of the weights into registers, a batch of wgmmas at a time, while
the batch before is being multiplied. Tokens are wgmma's N, which may be as small as 8, so the same
kernel serves every M.

It may start while the kernel before it ends, and waits for that before it reads global memory.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup

from precast_kernels._host.arithmetic import round_up
from precast_kernels.device import memory, ptx, tma, wgmma
from precast_kernels.device.pipeline import (
    MBARRIER_BYTES,
    Pipeline,
    PipelineState,
    lay_out,
    mbarrier_at,
)
from precast_kernels.device.registers import RegisterBudget, Role
from precast_kernels.fp4_gemm.impls.sm90.gemm import check_cluster_size
from precast_kernels.fp4_gemm.impls.sm90.split_k import SplitK
from precast_kernels.fp4_gemm.impls.sm90_linear.activations import Activations, TensorMaps
from precast_kernels.fp4_gemm.impls.sm90_linear.dequantize import GAINS
from precast_kernels.fp4_gemm.impls.sm90_linear.epilogue import Epilogue
from precast_kernels.fp4_gemm.impls.sm90_linear.scheduler import Arguments, Schedule, TileScheduler
from precast_kernels.fp4_gemm.impls.sm90_linear.weights import TILE_K, Weights

_MMA_K = 16


class LinearGemm:
    """The kernel. fp4_layers/kernels.yaml explains its constants and its arguments."""

    def __init__(
        self,
        FP4_FORMAT: str,
        DTYPE: type[cutlass.Numeric],
        TILE_M: int,
        TILE_N: int,
        CTAS_PER_SM: int,
        STAGES: int,
        MAX_CLUSTER_SIZE: int,
        BATCH_K: int,
        PRODUCER_REGISTERS: int | None = None,
    ) -> None:
        check_cluster_size(MAX_CLUSTER_SIZE)
        if BATCH_K not in (32, 64):
            raise ValueError(f"BATCH_K must be 32 or 64, not {BATCH_K}")
        self.dtype: ptx.HalfType = "f16" if DTYPE is cutlass.Float16 else "bf16"
        self.tile_m, self.batch_k, self.ctas_per_sm = TILE_M, BATCH_K, CTAS_PER_SM
        self.consumer_warps = TILE_N // 16
        # Only a whole warpgroup can give up registers. Its other three warps do nothing else.
        self.moves_registers = PRODUCER_REGISTERS is not None
        self.registers = RegisterBudget(
            ctas_per_sm=CTAS_PER_SM,
            consumer=Role(self.consumer_warps),
            producer=Role(4 if self.moves_registers else 1, PRODUCER_REGISTERS),
        )
        self.scheduler = TileScheduler(TILE_M, TILE_N)
        self.weights = Weights(FP4_FORMAT, self.dtype, TILE_N)
        self.split_k = SplitK(TILE_M, TILE_N, MAX_CLUSTER_SIZE)
        self.epilogue = Epilogue(TILE_M, self.dtype, GAINS[FP4_FORMAT])
        self.x = Activations(TILE_M)
        self.pipeline = Pipeline(STAGES, round_up(self.x.size + self.weights.size, 1024), spin=True)
        # After the pipeline comes a barrier for each consumer warp's split-K reduce.
        self.reduce_barriers = lay_out([self.pipeline], reused_bytes=self.split_k.smem_bytes)
        self.smem_bytes = self.reduce_barriers + MBARRIER_BYTES * self.consumer_warps

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        codes: cute.Tensor,
        scales: cute.Tensor,
        row_scales: cute.Tensor,
        bias: cute.Pointer,
        bias_f32: cute.Pointer,
        tiles: cute.Pointer,
        out: cute.Tensor,
        partials: cute.Pointer,
        m_tiles: Int32,
        activation: Int32,
        split_k: Int32,
        sms: Int32,
        stream: CUstream,
    ) -> None:
        """Launches the GEMM. `codes` holds the scales, and a cluster needs no `partials`."""
        args = Arguments(
            codes=codes.iterator,
            row_scales=row_scales.iterator,
            bias=bias,
            bias_f32=bias_f32,
            tiles=tiles,
            out=out.iterator,
            expert_stride=Int64(codes.stride[0]),
            k_tile_stride=Int64(codes.shape[2]) * codes.shape[3],
            m=Int32(x.shape[0]),
            n=Int32(row_scales.shape[1]),
            activation=activation,
            split_k=split_k,
        )
        k_tiles = cute.ceil_div(Int32(x.shape[1]), TILE_K)
        schedule = self.scheduler.schedule(args, m_tiles, k_tiles, sms * self.ctas_per_sm)
        self.kernel(args, schedule, self.x.make_tensor_maps(x)).launch(
            grid=[schedule.clusters * split_k],
            block=[self.registers.threads],
            cluster=[split_k, 1, 1],
            stream=stream,
            min_blocks_per_mp=self.ctas_per_sm,
            # Unless this is given, the DSL asks the build machine's GPU.
            preferred_smem_carveout=100,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, args: Arguments, schedule: Schedule, x_maps: TensorMaps) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
        smem = Int32(cutlass.memory.SmemAllocator().allocate(self.smem_bytes, 1024).toint())
        # Each role finds its first tile and only then waits for the barriers, to start sooner.
        if warp >= self.consumer_warps:
            self.set_max_registers("producer")
            self.produce(args, schedule, x_maps, smem, warp == self.consumer_warps)
        else:
            self.set_max_registers("consumer")
            self.consume(args, schedule, smem, warp)

    def set_max_registers(self, role: str) -> None:
        """Moves registers between the roles, in a config whose consumers need that."""
        if self.moves_registers:
            self.registers.set_max_registers(role)

    @cute.jit
    def produce(
        self,
        args: Arguments,
        schedule: Schedule,
        x_maps: TensorMaps,
        smem: Int32,
        is_first_warp: cutlass.Boolean,
    ) -> None:
        """Loads every k-tile of each of the CTA's tiles."""
        tma.prefetch_tensor_map(x_maps.tile)
        k_begin, k_tiles = schedule.k_range(cute.arch.block_idx_in_cluster())
        cute.arch.griddepcontrol_wait()
        work, state = self.scheduler.first_tile(args, schedule), self.pipeline.first_state()
        cute.arch.sync_threads()  # the barriers are ready
        while is_first_warp & (work.rows > 0):
            source = self.weights.source(args, work)
            size = source.size + self.x.loaded_bytes(work)
            for k_tile in cutlass.range(k_begin, k_begin + k_tiles, unroll=1):
                self.pipeline.producer_acquire(smem, state)
                stage = self.pipeline.buffer(smem, state)
                full = self.pipeline.full_barrier(smem, state)
                with cute.arch.elect_one():
                    self.pipeline.producer_expect(smem, state, size)
                    self.weights.load(args, source, k_tile, stage + self.x.size, full)
                self.x.load(x_maps, work, k_tile, stage, full)
                state = self.pipeline.advance(state)
            work = self.scheduler.next_tile(args, schedule, work)

    @cute.jit
    def consume(self, args: Arguments, schedule: Schedule, smem: Int32, warp: Int32) -> None:
        """Runs a consumer warp, which has 8 pairs of the weights' rows in each tile."""
        reduce_barrier = mbarrier_at(smem + self.reduce_barriers + MBARRIER_BYTES * warp)
        with cute.arch.elect_one():
            if warp == 0:
                self.pipeline.init_barriers(smem, producers=1, consumers=32 * self.consumer_warps)
            cute.arch.mbarrier_init(reduce_barrier, 1)
            cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        split_index = cute.arch.block_idx_in_cluster()
        _, k_tiles = schedule.k_range(split_index)
        k_tiles = ptx.keep_in_register(k_tiles)
        cute.arch.griddepcontrol_wait()
        work, state = self.scheduler.first_tile(args, schedule), self.pipeline.first_state()
        acc = cute.make_rmem_tensor(self.tile_m // 2, Float32)
        while work.rows > 0:
            pair = ptx.fresh_thread_index() >> 2
            terms = self.epilogue.load_terms(args, work, pair)
            offsets = self.weights.thread_offsets(args, work, pair)
            acc.fill(0.0)
            in_flight = Int32(0)
            for _ in cutlass.range(k_tiles, unroll=1):
                self.mma_k_tile(smem, offsets, state, in_flight, acc)
                in_flight = Int32(self.pipeline.empty_barrier(smem, state).toint())
                state = self.pipeline.advance(state)
            warpgroup.wait_group(0)
            wgmma.fence_operand(acc)
            memory.arrive_unless_null(in_flight)
            thread = ptx.fresh_thread_index()
            if args.split_k > 1:
                mine = smem + 16 * thread
                self.split_k.reduce(args.split_k, split_index, mine, reduce_barrier, acc)
            self.epilogue.store(args, work, thread >> 2, split_index, terms, acc)
            work = self.scheduler.next_tile(args, schedule, work)

    def mma_k_tile(
        self,
        smem: Int32,
        offsets: list[list[Int32]],
        state: PipelineState,
        in_flight: Int32,
        acc: cute.Tensor,
    ) -> None:
        """Multiplies a k-tile. `in_flight` is the empty barrier of the x that wgmma still reads."""
        self.pipeline.consumer_wait(smem, state)
        stage = self.pipeline.buffer(smem, state)
        rows = [self.weights.read_row(stage + self.x.size, mine) for mine in offsets]
        x = self.x.descriptor(stage)
        for first_k in range(0, TILE_K, self.batch_k):
            operands = []
            for word in range(first_k // 32, (first_k + self.batch_k) // 32):
                upper, lower = (self.weights.dequantize(row, word) for row in rows)
                operands += [
                    ptx.opaque(pair) for both in zip(upper, lower, strict=True) for pair in both
                ]
            warpgroup.fence()
            for i in range(self.batch_k // _MMA_K):
                x_step = x + self.x.descriptor_step(first_k + i * _MMA_K)
                wgmma.mma(acc, operands[4 * i : 4 * i + 4], x_step, self.dtype)
            warpgroup.commit_group()
            warpgroup.wait_group(1)
            if first_k == 0:
                memory.arrive_unless_null(in_flight)
