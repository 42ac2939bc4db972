"""Scores the cache's pages against bf16 queries on Hopper, with the indexer's persistent kernels.

Only the operands differ: pages come from a block table and hold their own plain scales, the queries
need no dequantizing, and the result has strides. dequantize.py defines words, pairs and fragments.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint32, cute, select_

from precast_kernels.device import memory
from precast_kernels.fp4_indexer.impls.sm90_base import (
    HEAD_DIM,
    PAGE_BYTES,
    ROW_BYTES,
    KeyOffsets,
    Sm90Indexer,
)
from precast_kernels.fp4_indexer.impls.sm90_persistent import PersistentMma, PersistentWgmma
from precast_kernels.fp4_indexer.impls.sm90_scheduler import PAGE, QueryRow, Request, clamp, load
from precast_kernels.fp4_indexer.impls.sm90_shares import Schedule


class CacheParams(NamedTuple):
    """The kernels' arguments, with the methods of the indexer's `Params`."""

    q: cute.Pointer
    cache: cute.Pointer
    scores: cute.Pointer
    cu_seqlens_q: cute.Pointer
    seq_lens: cute.Pointer
    block_table: cute.Pointer
    batch: Int32
    total_q: Int32
    heads_q: Int32
    heads_k: Int32
    max_pages: Int32
    max_keys: Int32  # what the block table and the result have room for
    q_token_stride: Int64
    q_head_stride: Int64
    cache_page_stride: Int64
    cache_head_stride: Int64
    score_head_stride: Int64
    score_page_stride: Int64
    score_token_stride: Int64
    table_stride: Int64
    tile_queries: Int32
    tile_heads: Int32

    def score_index(self, head: Int32, token: Int32) -> Int64:
        """Returns which element of the result is a row's score for page 0."""
        return Int64(head) * self.score_head_stride + Int64(token) * self.score_token_stride

    def locate_page(self, entry: Int64, head_k: Int32) -> Int64:
        """Returns the byte offset in the cache of one head of a page of the block table."""
        page = Int64(load(self.block_table, entry))
        return page * self.cache_page_stride + Int64(head_k) * self.cache_head_stride

    def load_request(self, index: Int32) -> Request:
        """Returns request number `index`, with its causal offset."""
        first_token = load(self.cu_seqlens_q, index)
        seqlen_q = load(self.cu_seqlens_q, index + 1) - first_token
        seqlen_k = load(self.seq_lens, index)
        return Request(
            first_token=first_token,
            seqlen_q=seqlen_q,
            seqlen_k=clamp(seqlen_k, 0, self.max_keys),
            offset=seqlen_k - seqlen_q,
            first_listed=Int64(index) * self.table_stride,
        )


class CacheIndexer(Sm90Indexer):
    """What both kernels change: their host code, and where keys and scales lie."""

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        codes: cute.Tensor,
        cache: cute.Pointer,
        scores: cute.Tensor,
        cu_seqlens_q: cute.Pointer,
        seq_lens: cute.Tensor,
        block_table: cute.Tensor,
        causal: Int32,
        tile_queries: Int32,
        tile_heads: Int32,
        start_cost: Int32,
        fill_tokens: Int32,
        ctas: Int32,
        stream: CUstream,
    ) -> None:
        params = CacheParams(
            q=q.iterator,
            cache=cache,
            scores=scores.iterator,
            cu_seqlens_q=cu_seqlens_q,
            seq_lens=seq_lens.iterator,
            block_table=block_table.iterator,
            batch=seq_lens.shape[0],
            total_q=q.shape[0],
            heads_q=q.shape[1],
            heads_k=codes.shape[1],
            max_pages=scores.shape[1],
            max_keys=PAGE * cutlass.min(scores.shape[1], block_table.shape[1]),
            q_token_stride=q.stride[0],
            q_head_stride=q.stride[1],
            cache_page_stride=codes.stride[0],
            cache_head_stride=codes.stride[1],
            score_head_stride=scores.stride[0],
            score_page_stride=scores.stride[1],
            score_token_stride=scores.stride[2],
            table_stride=block_table.stride[0],
            tile_queries=tile_queries,
            tile_heads=tile_heads,
        )
        self.launch(self.kernel(params, Schedule(causal, start_cost, fill_tokens)), ctas, stream)

    def page_addresses(self, params: CacheParams, pool_index: Int64) -> tuple[Int64, Int64]:
        values = params.cache.toint() + pool_index
        return values, values + PAGE_BYTES

    def key_offsets(self, key: Int32, fragment: Int32) -> KeyOffsets:
        values = [(key + 32 * quarter) * ROW_BYTES + fragment * 16 for quarter in range(4)]
        return KeyOffsets(values, key * self.groups + self.first_group_in_word(fragment))

    def load_key_scales(self, address: Int64) -> list[Uint32]:
        words = cute.make_ptr(Uint32, address, cutlass.AddressSpace.gmem, assumed_align=4)
        return [load(words, 8 * self.groups * quarter) for quarter in range(4)]

    def load_staged_key_scales(self, address: Int32) -> list[Uint32]:
        return [memory.load_shared(address + 32 * self.groups * quarter) for quarter in range(4)]


class MmaCacheIndexer(CacheIndexer, PersistentMma):
    """For fewer than 64 rows."""

    def load_query(self, params: CacheParams, row: QueryRow) -> list[Uint32]:
        first_word = cute.arch.lane_idx() % 4 * 4
        return [pair for i in range(4) for pair in _load_pairs(params, row, first_word + i)]


class WgmmaCacheIndexer(CacheIndexer, PersistentWgmma):
    """For 64 rows and more."""

    def load_queries(self, params: CacheParams, rows: Sequence[QueryRow]) -> cute.Tensor:
        """Lane t of a row's four reads word t of each fragment, and trades it for each pair t."""
        q = cute.make_rmem_tensor(HEAD_DIM // 4, Uint32)
        for i, row in enumerate(rows):
            for fragment in range(4):
                pairs = _load_pairs(params, row, 4 * fragment + cute.arch.lane_idx() % 4)
                for word, pair in enumerate(_transposed_in_quad(pairs)):
                    q[self.operand_register(i, fragment, word)] = pair
        return q


def _load_pairs(params: CacheParams, row: QueryRow, word: Int32) -> list[Uint32]:
    """Returns the query's eight values that meet one word of a key, as that word's four pairs."""
    first = Int64(row.token) * params.q_token_stride + Int64(row.head) * params.q_head_stride
    address = params.q.toint() + 2 * first + 16 * word
    pointer = cute.make_ptr(Uint32, address, cutlass.AddressSpace.gmem, assumed_align=16)
    in_order = cute.make_tensor(pointer, 4).load()
    return [
        Uint32(cute.arch.prmt(in_order[i // 2], in_order[2 + i // 2], 0x7632 if i % 2 else 0x5410))
        for i in range(4)
    ]


def _transposed_in_quad(values: Sequence[Uint32]) -> list[Uint32]:
    """Returns, to lane t of each four, value t of each of those lanes."""
    values = list(values)
    for bit in (1, 2):
        is_upper = cute.arch.lane_idx() & bit != 0
        for low in (i for i in range(4) if not i & bit):
            sent = Uint32(select_(is_upper, values[low], values[low + bit]))
            received = Uint32(cute.arch.shuffle_sync_bfly(sent, bit))
            values[low] = Uint32(select_(is_upper, received, values[low]))
            values[low + bit] = Uint32(select_(is_upper, values[low + bit], received))
    return values
