"""Decode in one launch: a cluster of CTAs attends for one query and KV head.

The CTAs of a cluster take the query's picks in turn. In each, a producer warp looks the pages up
and streams them, TILE_N keys to a stage. Each of WARPS consumer warps has the query's heads as its
16 rows, and takes its share of every stage's keys, by warp MMA and with a softmax of its own.
split_reduce.py adds up the warps' results, and then the CTAs'.

Memory bounds it, so the MMAs may waste the rows that a group of fewer than 16 heads leaves empty.
It may start while the kernel before it ends, and waits for that before it reads global memory.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Uint32, cute

from precast_kernels.device import memory, ptx, softmax, tma
from precast_kernels.device.attention_mma import E4m3WarpMmaAttention, WarpMmaAttention
from precast_kernels.sparse_attn.impls.sm90_cute.arguments import (
    BLOCK,
    HEAD_DIM,
    Rows,
    Scales,
    apply_sign,
    rows_of,
)
from precast_kernels.sparse_attn.impls.sm90_cute.split_reduce import Results, SplitReduce, Work
from precast_kernels.sparse_attn.impls.sm90_cute.stream import END, Cache, KeyValueStream

_PREFETCHED_ENTRIES = 16  # of the block table, by one thread: the 64 bytes of a DRAM access
_MAX_PREFETCHED_PAGES = 1024
_F16_TOP = 14  # the exponent of a row's largest query in fp16


class Params(NamedTuple):
    """The arguments that the device needs."""

    q: Rows
    results: Results
    topk_indices: cute.Tensor
    cu_seqlens_q: cute.Pointer
    seq_lens: cute.Tensor
    block_table: cute.Tensor
    scales: Scales
    pages: Int32
    heads_k: cute.FastDivmodDivisor
    group_size: Int32
    splits: Int32
    causal: Int32


class Decode:
    """`sparse_attn_decode` for sm90. It merges its splits itself, and so takes no partials."""

    def __init__(
        self,
        KV_DTYPE: type[cutlass.Numeric],
        WARPS: int,
        TILE_N: int,
        STAGES: int,
        CTAS_PER_SM: int,
    ) -> None:
        self.warps, self.ctas_per_sm = WARPS, CTAS_PER_SM
        mma_class = E4m3WarpMmaAttention if KV_DTYPE.width == 8 else WarpMmaAttention
        self.mma = mma_class(tile_n=TILE_N // WARPS, head_dim=HEAD_DIM, slab_tokens=TILE_N)
        self.stream = KeyValueStream(
            self.mma, stages=STAGES, element_bytes=KV_DTYPE.width // 8, evict_first=True
        )
        self.reduce = SplitReduce(self.mma, WARPS, scratch_bytes=self.stream.tiles.buffer_bytes)

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        topk_indices: cute.Tensor,
        cu_seqlens_q: cute.Pointer,
        seq_lens: cute.Tensor,
        block_table: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        partial_out: cute.Pointer,
        partial_lse: cute.Pointer,
        slots: Int32,
        causal: Int32,
        softmax_scale_log2: Float32,
        out_scale: Float32,
        k_scale: cute.Pointer,
        v_scale: cute.Pointer,
        stream: CUstream,
    ) -> None:
        queries, heads_q, _ = q.shape
        pages, heads_k, _, _ = k.shape
        params = Params(
            q=rows_of(q),
            results=Results(out=rows_of(out), lse=rows_of(lse)),
            topk_indices=topk_indices,
            cu_seqlens_q=cu_seqlens_q,
            seq_lens=seq_lens,
            block_table=block_table,
            scales=Scales(softmax_scale_log2, out_scale, k_scale, v_scale),
            pages=pages,
            heads_k=cute.FastDivmodDivisor(heads_k),
            group_size=heads_q // heads_k,
            splits=slots,
            causal=causal,
        )
        self.kernel(params, self.stream.describe(k, v)).launch(
            grid=[queries * heads_k * slots],
            block=[32 * (self.warps + 1)],
            cluster=[slots, 1, 1],
            stream=stream,
            min_blocks_per_mp=self.ctas_per_sm,
            # Unless this is given, the DSL asks the build machine's GPU.
            preferred_smem_carveout=100,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, params: Params, cache: Cache) -> None:
        allocator = cutlass.memory.SmemAllocator()
        smem = Int32(allocator.allocate(self.stream.size, 1024).toint())
        inbox = Int32(allocator.allocate(self.reduce.inbox_bytes, 16).toint())
        query, head = divmod(cute.arch.cluster_idx()[0], params.heads_k)
        work = Work(query, head, params.group_size, cute.arch.block_idx_in_cluster(), params.splits)
        _prefetch_request(params, work)
        if cute.arch.thread_idx()[0] == 0:
            tma.prefetch_tensor_map(cache.k)
            tma.prefetch_tensor_map(cache.v)
            self.stream.init_barriers(smem, consumer_threads=32 * self.warps)
            self.reduce.init_barrier(inbox)
        cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()
        cute.arch.sync_threads()
        cute.arch.griddepcontrol_wait()

        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
        if warp == self.warps:
            self.produce(params, cache, smem, work)
            cute.arch.cluster_wait()
        else:
            out_scale = params.scales.of_result()
            state = self.consume(params, smem, work, warp)
            cute.arch.cluster_wait()  # every CTA's inbox is ready
            self.reduce.run(params.results, work, smem, inbox, warp, state, out_scale)

    @cute.jit
    def produce(self, params: Params, cache: Cache, smem: Int32, work: Work) -> None:
        """Loads the keys that the query sees. A note says how many columns to mask at the start."""
        lane_page, lane_keys = _look_up_pick(params, work)
        state = self.stream.tiles.first_state()
        waiting = Uint32(cute.arch.vote_ballot_sync(lane_keys > 0))
        while waiting != 0:
            lane = Int32(cute.arch.clz(cute.arch.brev(waiting)))
            waiting &= waiting - 1
            page = cute.arch.shuffle_sync(lane_page, lane)
            keys = cute.arch.shuffle_sync(lane_keys, lane)
            for key in cutlass.range(0, keys, self.stream.tile_n, unroll=1):
                moved = self.stream.moved_back(key, keys)
                self.stream.load(smem, state, cache, (key - moved, work.head, page), [moved])
                state = self.stream.tiles.advance(state)
        self.stream.end(smem, state)

    @cute.jit
    def consume(self, params: Params, smem: Int32, work: Work, warp: Int32) -> softmax.SoftmaxState:
        """Attends to this warp's keys of every stage."""
        q, logit_scale = self.load_queries(params, work), params.scales.of_logits()
        apply_sign(q, logit_scale)
        gains = _convert_to_f16(q) if cutlass.const_expr(self.mma.dtype == "f16") else []
        state, stage = softmax.initial_state(HEAD_DIM), self.stream.tiles.first_state()
        first_column = warp * self.mma.tile_n
        masked = self.stream.wait(smem, stage)
        while masked != END:
            k_tile, v_tile = self.stream.addresses(smem + first_column * tma.SWIZZLE_BYTES, stage)
            scores = self.mma.qk_gemm(q, k_tile)
            if cutlass.const_expr(self.mma.dtype == "f16"):
                for element in cutlass.range_constexpr(cute.size(scores)):
                    scores[element] *= gains[softmax.row_of(element)]
            softmax.mask_outside(scores, masked - first_column)
            scale = softmax.positive_scale(logit_scale)
            softmax.update(state, scores, scale, Float32(0), Float32(1))
            p = softmax.pack_probabilities(scores, self.mma.dtype)
            self.mma.pv_gemm(p, v_tile, state.acc_o)
            stage = self.stream.release(smem, stage)
            masked = self.stream.wait(smem, stage)
        return state

    def load_queries(self, params: Params, work: Work) -> cute.Tensor:
        """Returns the A operand of `qk_gemm`. Rows past the group repeat its last."""
        q, lane = cute.make_rmem_tensor((2, 2, HEAD_DIM // 16), Uint32), cute.arch.lane_idx()
        for row in range(2):
            head = work.query_head(cutlass.min(lane // 4 + 8 * row, work.group_size - 1))
            start = params.q.address(work.query, head)
            for k in range(HEAD_DIM // 16):
                for pair in range(2):
                    address = start + 2 * self.mma.dimension_of(lane % 4, pair) + 32 * k
                    q[row, pair, k] = memory.load_global_cached(address, 1, Uint32)[0]
        return q


def _convert_to_f16(q: cute.Tensor) -> list[Float32]:
    """Turns the queries from bf16 into fp16, and returns what each row's scores must be scaled by.

    A row is scaled by a power of two that brings its largest value just under 2^15. Only a value
    below 2^-31 of that loses any bits.
    """
    gains = []
    for row in range(2):
        registers = range(row, cute.size(q), 2)
        exponent = Int32(_F16_TOP + 1)  # the least that leaves both factors normal
        for i in registers:
            for shift in (7, 23):
                exponent = cutlass.max(exponent, Int32(q[i] >> shift & 255))
        for distance in (1, 2):
            exponent = cutlass.max(exponent, cute.arch.shuffle_sync_bfly(exponent, distance))
        factor = (254 + _F16_TOP - exponent << 23).bitcast(Float32)
        for i in registers:
            low, high = (bits.bitcast(Float32) for bits in (q[i] << 16, q[i] >> 16 << 16))
            q[i] = ptx.pack_pair(low * factor, high * factor, "f16")
        gains.append((exponent - _F16_TOP << 23).bitcast(Float32))
    return gains


@cute.jit
def _prefetch_request(params: Params, work: Work) -> None:
    """Brings what `_look_up_pick` reads into L2, if every request has one query.

    That spares it two waits for DRAM, one after the other. A prefetch can't go stale, so this need
    not wait for the kernel before.
    """
    thread = cute.arch.thread_idx()[0]
    first_entry = thread * _PREFETCHED_ENTRIES
    batch, max_pages = params.block_table.shape
    if (work.query < batch) & (first_entry < cutlass.min(max_pages, _MAX_PREFETCHED_PAGES)):
        stride_bb, stride_bp = params.block_table.stride
        entry = params.block_table.iterator + (work.query * stride_bb + first_entry * stride_bp)
        cute.arch.prefetch(entry, cache_level="L2")
        if thread == 0:
            picks = params.topk_indices[work.query, work.head, None]
            cute.arch.prefetch(picks.iterator, cache_level="L2")
            cute.arch.prefetch(params.seq_lens.iterator + work.query, cache_level="L2")
            cute.arch.prefetch(params.cu_seqlens_q + work.query, cache_level="L2")


@cute.jit
def _look_up_pick(params: Params, work: Work) -> tuple[Int32, Int32]:
    """Returns the page of this lane's pick, and how many of its keys the query sees, if any.

    It waits for memory only twice: for the pick and the request, and then for what they lead to.
    """
    lane, batch = cute.arch.lane_idx(), params.seq_lens.shape[0]
    slot, pick = work.split + lane * work.splits, Int32(-1)
    if slot < params.topk_indices.shape[2]:
        pick = params.topk_indices[work.query, work.head, slot]
    request_ends, earlier = cute.make_tensor(params.cu_seqlens_q + 1, batch), Int32(0)
    for first in cutlass.range(0, batch, 128, unroll=1):
        others = [first + 32 * i + lane for i in range(4)]
        ends = [request_ends[cutlass.min(other, batch - 1)] for other in others]
        for i in cutlass.range_constexpr(4):
            earlier += Int32((others[i] < batch) & (ends[i] <= work.query))
    request = Int32(cute.arch.warp_redux_sync(earlier, "add"))

    page, keys = Int32(0), Int32(0)
    if (request < batch) & (pick >= 0) & (pick < params.block_table.shape[1]):
        page = params.block_table[request, pick]
        later_queries = request_ends[request] - 1 - work.query
        seen = params.seq_lens[request] - Int32(params.causal != 0) * later_queries
        is_in_cache = (page >= 0) & (page < params.pages)
        keys = Int32(cutlass.select_(is_in_cache, cutlass.min(seen - BLOCK * pick, BLOCK), 0))
    return page, keys
