"""The indexer's two Hopper kernels on the persistent schedule, where causality is an argument.

Each scores a work tile as its parent does. Its pipelines run on from one work tile to the next, so
the wgmma kernel's producer starts on the next while the consumers finish the last.
"""

import functools

from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from precast_kernels.fp4_indexer.impls.sm90_mma import WARPS, MmaIndexer
from precast_kernels.fp4_indexer.impls.sm90_scheduler import AnyParams, Params, WorkTile
from precast_kernels.fp4_indexer.impls.sm90_shares import (
    Schedule,
    fill_unseen,
    find_share,
    for_each_work_tile,
)
from precast_kernels.fp4_indexer.impls.sm90_wgmma import WgmmaIndexer

_NO_TILE_SCHEDULER = {"CAUSAL": False, "COMPACT": False, "DECODE": False}


class PersistentMma(MmaIndexer):
    """Each warp has a share of its own. A subclass adds `__call__`."""

    page_step = 1

    def __init__(self, FORMAT: str, TILE_M: int, CTAS_PER_SM: int, STAGES: int) -> None:
        super().__init__(
            FORMAT, TILE_M=TILE_M, CTAS_PER_SM=CTAS_PER_SM, STAGES=STAGES, **_NO_TILE_SCHEDULER
        )

    @cute.kernel
    def kernel(self, params: AnyParams, schedule: Schedule) -> None:
        thread = cute.arch.thread_idx()[0]
        warp = cute.arch.make_warp_uniform(thread // 32)
        smem = self.start_pipeline(thread, warp)
        share = find_share(params, schedule, warp, WARPS)
        for_each_work_tile(params, schedule, share, functools.partial(self.score, params, smem))
        fill_unseen(params, schedule, thread)

    def score(self, params: AnyParams, smem: Int32, tile: WorkTile, pages_done: Int32) -> None:
        """Scores all of a work tile's pages."""
        self.score_pages(params, tile, tile.begin, smem, pages_done)


class PersistentWgmma(WgmmaIndexer):
    """The CTA has one share, which each of its warpgroups walks."""

    def __init__(
        self,
        FORMAT: str,
        TILE_M: int,
        CTAS_PER_SM: int,
        CONSUMERS: int,
        STAGES: int,
        PRODUCER_REGISTERS: int,
    ) -> None:
        super().__init__(
            FORMAT,
            TILE_M=TILE_M,
            CTAS_PER_SM=CTAS_PER_SM,
            CONSUMERS=CONSUMERS,
            STAGES=STAGES,
            PRODUCER_REGISTERS=PRODUCER_REGISTERS,
            **_NO_TILE_SCHEDULER,
        )

    @cute.jit
    def __call__(
        self,
        q_fp4: cute.Tensor,
        k_fp4: cute.Tensor,
        q_scale: cute.Pointer,
        k_scale: cute.Pointer,
        scores: cute.Tensor,
        cu_seqlens_q: cute.Pointer,
        cu_seqlens_k: cute.Pointer,
        cu_page_offsets: cute.Pointer,
        kv_indices: cute.Pointer,
        qo_offset: cute.Pointer,
        batch: Int32,
        max_seqlen_k: Int32,
        tile_queries: Int32,
        tile_heads: Int32,
        causal: Int32,
        start_cost: Int32,
        fill_tokens: Int32,
        ctas: Int32,
        stream: CUstream,
    ) -> None:
        params = Params(
            q_fp4=q_fp4.iterator,
            k_fp4=k_fp4.iterator,
            q_scale=q_scale,
            k_scale=k_scale,
            scores=scores.iterator,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            cu_page_offsets=cu_page_offsets,
            kv_indices=kv_indices,
            qo_offset=qo_offset,
            batch=batch,
            total_q=q_fp4.shape[0],
            heads_q=q_fp4.shape[1],
            heads_k=k_fp4.shape[1],
            max_seqlen_k=max_seqlen_k,
            tile_queries=tile_queries,
            tile_heads=tile_heads,
        )
        self.launch(self.kernel(params, Schedule(causal, start_cost, fill_tokens)), ctas, stream)

    @cute.kernel
    def kernel(self, params: AnyParams, schedule: Schedule) -> None:
        thread = cute.arch.thread_idx()[0]
        smem = self.start_pipeline(thread)
        share = find_share(params, schedule, 0, 1)
        cute.arch.sync_threads()
        warpgroup = cute.arch.make_warp_uniform(thread // 128)
        if warpgroup == 0:
            self.budget.set_max_registers("producer")
            produce = functools.partial(self.produce, params, smem=smem)
            for_each_work_tile(params, schedule, share, produce)
            fill_unseen(params, schedule, thread)
        else:
            self.budget.set_max_registers("consumer")
            consume = functools.partial(self.consume, params, smem=smem, consumer=warpgroup - 1)
            for_each_work_tile(params, schedule, share, consume)
