"""What the indexer's two Hopper kernels share: their host code, their loads and their stores.

Hopper has no FP4 tensor cores, so both dequantize to bf16, which is exact. dequantize.py defines
words, pairs and fragments.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute
from cutlass.cutlass_dsl.cutlass import KernelLauncher

from precast_kernels.device import memory, scale_layouts
from precast_kernels.fp4_indexer.impls.sm90_scheduler import (
    PAGE,
    AnyParams,
    Params,
    QueryRow,
    TileScheduler,
    WorkTile,
    cdiv,
    load,
    query_row,
)

HEAD_DIM = 128
ROW_BYTES = HEAD_DIM // 2
PAGE_BYTES = PAGE * ROW_BYTES


class KeyOffsets(NamedTuple):
    """A thread's share of a page: one fragment of each of keys k, k + 32, k + 64 and k + 96.

    The blocked layout keeps those keys' scales together, as four words.
    """

    values: list[Int32]
    scales: Int32


class Sm90Indexer:
    """The part of a kernel that doesn't depend on its MMA. A subclass adds the two attributes."""

    threads: int
    kernel: Callable[..., KernelLauncher]

    def __init__(
        self, FORMAT: str, CAUSAL: bool, COMPACT: bool, DECODE: bool, TILE_M: int, CTAS_PER_SM: int
    ) -> None:
        self.format, self.tile_m, self.ctas_per_sm = FORMAT, TILE_M, CTAS_PER_SM
        self.scheduler = TileScheduler(causal=CAUSAL, compact=COMPACT, decode=DECODE)
        self.groups = 4 if FORMAT == "mxfp4" else 8  # scales in a row
        self.page_scale_bytes = PAGE * self.groups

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
        query_tiles: Int32,
        pages_per_split: Int32,
        work_tiles: Int32,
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
            query_tiles=query_tiles,
            pages_per_split=pages_per_split,
        )
        self.launch(self.kernel(params), work_tiles, stream)

    def launch(self, kernel: KernelLauncher, ctas: Int32, stream: CUstream) -> None:
        """Launches a kernel that has its arguments."""
        kernel.launch(
            grid=[ctas],
            block=[self.threads],
            stream=stream,
            min_blocks_per_mp=self.ctas_per_sm,
            # Unless this is given, the DSL asks the build machine's GPU.
            preferred_smem_carveout=100,
        )

    def load_query_fragment(
        self, params: Params, row: QueryRow, fragment: Int32
    ) -> tuple[list[Uint32], Uint32]:
        """Returns the words of one of a query's four fragments, and the word with its scales."""
        words = cute.make_tensor((self.query_words(params, row) + fragment * 4).align(16), 4).load()
        return [words[i] for i in range(4)], self.load_query_scales(params, row, fragment)

    def query_words(self, params: Params, row: QueryRow) -> cute.Pointer:
        """Returns a pointer to a query's sixteen words."""
        index = Int64(row.token) * Int64(params.heads_q) + Int64(row.head)
        return cute.recast_ptr(params.q_fp4, dtype=Uint32) + index * 16

    def load_query_scales(self, params: Params, row: QueryRow, fragment: Int32) -> Uint32:
        """Returns the word that holds the scales of one of a query's fragments."""
        row_tile_bytes = Int64(self.page_scale_bytes)
        head_offset = Int64(row.head) * Int64(cdiv(params.total_q, 128)) * row_tile_bytes
        group = self.first_group_in_word(fragment)
        offset = head_offset + scale_layouts.blocked_scale_offset(row.token, group, row_tile_bytes)
        return load(cute.recast_ptr(params.q_scale + offset, dtype=Uint32).align(4), 0)

    def first_group_in_word(self, fragment: Int32) -> Int32:
        """Returns the first of the four groups whose scales share a word with the fragment's."""
        return fragment * self.groups // 16 * 4

    def page_addresses(self, params: AnyParams, pool_index: Int64) -> tuple[Int64, Int64]:
        """Returns the addresses of a page's values and of its scales."""
        values = params.k_fp4.toint() + pool_index * PAGE_BYTES
        return values, params.k_scale.toint() + pool_index * self.page_scale_bytes

    def key_offsets(self, key: Int32, fragment: Int32) -> KeyOffsets:
        """Returns the byte offsets, in a page's values and scales, for a `key` below 32."""
        values = [(key + 32 * quarter) * ROW_BYTES + fragment * 16 for quarter in range(4)]
        tile = self.first_group_in_word(fragment) // 4
        return KeyOffsets(values, tile * scale_layouts.TILE_BYTES + key * scale_layouts.ROW_BYTES)

    def load_key_scales(self, address: Int64) -> list[Uint32]:
        """Returns the four words of scales at `KeyOffsets.scales`, from global memory."""
        return memory.load_global_v4(address)

    def load_staged_key_scales(self, address: Int32) -> list[Uint32]:
        """Returns the same from shared memory."""
        return memory.load_shared_v4(address)

    @cute.jit
    def fill_unseen(self, params: Params, tile: WorkTile, thread: Int32) -> None:
        """Writes −inf, with 128 threads: to the tile's unseen pages, and after the last request."""
        rows_at_once = min(self.tile_m, 128)
        for first_row in cutlass.range(0, self.tile_m, rows_at_once, unroll=1):
            row = query_row(params, tile, first_row + thread % rows_at_once)
            first_page = tile.masked_end + thread // rows_at_once
            if row.is_valid:
                for page in cutlass.range(first_page, tile.end, 128 // rows_at_once, unroll=1):
                    store_score(params, row.score_address, page, -Float32.inf)
        used_q = load(params.cu_seqlens_q, params.batch)
        if used_q < params.total_q:  # those tokens are in no work tile, so all the CTAs share them
            score_row = Int64(cute.arch.block_idx()[0])
            while score_row < Int64(params.heads_q) * Int64(params.max_pages):
                for token in cutlass.range(used_q + thread, params.total_q, 128, unroll=1):
                    address = params.scores.toint() + 4 * Int64(token)
                    store_score(params, address, score_row, -Float32.inf)
                score_row += cute.arch.grid_dim()[0]


def maximum(a: Float32, b: Float32) -> Float32:
    """Returns the larger of two dot products, or NaN if either is."""
    return cute.arch.fmax(a, b, nan=True)


@cute.jit
def store_row_maxima(
    params: AnyParams, rows: Sequence[QueryRow], page: Int32, max_0: Float32, max_1: Float32
) -> None:
    """Stores two rows' scores, of which each of four lanes has a part. Two of them store."""
    lane = cute.arch.lane_idx()
    own, other, is_valid, address = max_0, max_1, rows[0].is_valid, rows[0].score_address
    if lane % 2 == 1:
        own, other, is_valid, address = max_1, max_0, rows[1].is_valid, rows[1].score_address
    own = maximum(own, cute.arch.shuffle_sync_bfly(other, 1))
    own = maximum(own, cute.arch.shuffle_sync_bfly(own, 2))
    # Under an `if`, the compiler works out the address in a branch, between two pages' MMAs.
    should_store = is_valid & (lane % 4 < 2)
    memory.store_global(_on_page(params, address, page), [own], should_store, "f32")


def store_score(
    params: AnyParams, score_address: Int64, page: Int32 | Int64, score: Float32
) -> None:
    """Stores a row's score for a page, given the address of that for its first page."""
    address = _on_page(params, score_address, page)
    cute.make_tensor(cute.make_ptr(Float32, address, cutlass.AddressSpace.gmem), 1)[0] = score


def _on_page(params: AnyParams, score_address: Int64, page: Int32 | Int64) -> Int64:
    """Returns the address of a row's score for a page, given that for its first page."""
    return score_address + Int64(page) * params.score_page_stride * 4
