"""Sol-Attn's attention kernel on TMA: its host code, and the roles of a CTA's warps.

A CTA has CONSUMERS consumer warpgroups, each with 64 queries of one head, and one producer warp
that loads for them all through a pipeline of STAGES stages. A consumer scores each group of 64
summaries, routes, folds the summaries of the other blocks into its online softmax, and then does
the same with the exact blocks that it asked for.

CTAs are persistent, so the next work tile's loads overlap the end of this one. They claim tiles
from a counter in global memory, since routing makes some tiles longer than others.

With `bounds`, the batch is padded, and each tile reads the lengths and sinks of its own sample.
"""

from typing import ClassVar

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from precast_kernels.device.pipeline import Pipeline
from precast_kernels.device.registers import RegisterBudget, Role
from precast_kernels.sol.impls.tma_cute.consumer import Consumer, WarpMmaConsumer, WgmmaConsumer
from precast_kernels.sol.impls.tma_cute.cta import (
    KeyValueMaps,
    Params,
    allocate_shared,
    count_tiles_per_head,
)
from precast_kernels.sol.impls.tma_cute.producer import Producer, make_tensor_map


class _SolAttention:
    consumer_class: ClassVar[type[Consumer]]

    def __init__(self, CONSUMERS: int, STAGES: int, CTAS_PER_SM: int) -> None:
        self.consumers, self.ctas_per_sm = CONSUMERS, CTAS_PER_SM
        mma = self.consumer_class.mma
        self.pipeline = Pipeline(STAGES, 2 * mma.tile_bytes, parts=2)
        self.producer = Producer(self.pipeline, mma, CONSUMERS)
        self.consumer = self.consumer_class(self.pipeline, CONSUMERS)
        self.budget = RegisterBudget(
            ctas_per_sm=CTAS_PER_SM,
            # Three of these idle, but only a whole warpgroup can give its registers to the others.
            producer=Role(warps=4, registers=32),
            consumer=Role(warps=4 * CONSUMERS),
        )

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        key_means: cute.Tensor,
        value_sums: cute.Tensor,
        thresholds: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        routes: cute.Tensor,
        tiles_claimed: cute.Tensor,
        softmax_scale_log2: Float32,
        q_block_offset: Int32,
        sink_block_begin: Int32,
        sink_block_end: Int32,
        sms: Int32,
        stream: CUstream,
        bounds: cute.Tensor | None = None,
    ) -> None:
        batch, seqlen_q, heads_q, _ = q.shape
        _, seqlen_k, heads_k, _ = k.shape
        work_tiles = Int32(count_tiles_per_head(seqlen_q, self.consumers)) * heads_q * batch
        params = Params(
            q=q.iterator,
            thresholds=thresholds.iterator,
            out=out.iterator,
            lse=lse.iterator,
            routes=routes.iterator,
            tiles_claimed=tiles_claimed.iterator,
            work_tiles=work_tiles,
            seqlen_q=seqlen_q,
            seqlen_k=seqlen_k,
            heads_q=heads_q,
            heads_k=heads_k,
            stride_qb=2 * Int64(q.stride[0]),
            stride_qs=2 * Int64(q.stride[1]),
            stride_qh=2 * Int64(q.stride[2]),
            softmax_scale_log2=softmax_scale_log2,
            q_block_offset=q_block_offset,
            sink_block_begin=sink_block_begin,
            sink_block_end=sink_block_end,
            bounds=None if bounds is None else bounds.iterator,
        )
        blocks = KeyValueMaps(make_tensor_map(k), make_tensor_map(v))
        summaries = KeyValueMaps(make_tensor_map(key_means), make_tensor_map(value_sums))
        self.kernel(params, blocks, summaries).launch(
            grid=[cutlass.min(work_tiles, sms * self.ctas_per_sm)],
            block=[self.budget.threads],
            stream=stream,
            min_blocks_per_mp=self.ctas_per_sm,
            # Unless this is given, the DSL asks the build machine's GPU.
            preferred_smem_carveout=100,
        )

    @cute.kernel
    def kernel(self, params: Params, blocks: KeyValueMaps, summaries: KeyValueMaps) -> None:
        shared = allocate_shared(self.pipeline, self.consumers)
        self.producer.init_barriers(shared)
        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
        if warp >= 4 * self.consumers:
            self.budget.set_max_registers("producer")
            if warp == 4 * self.consumers:
                self.producer.run(params, shared, blocks, summaries)
        else:
            self.budget.set_max_registers("consumer")
            self.consumer.run(params, shared, warp >> 2)


class WgmmaSolAttention(_SolAttention):
    """The kernel for sm90."""

    consumer_class = WgmmaConsumer


class WarpMmaSolAttention(_SolAttention):
    """The kernel for sm120. It needs nothing that sm90 lacks, so it runs there as a stand-in."""

    consumer_class = WarpMmaConsumer
