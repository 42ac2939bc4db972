"""Scores the cache's pages against bf16 queries, on Blackwell and gfx950.

A program walks its share of the persistent schedule. For each work tile it keeps TILE_M rows of
queries, and for each page dequantizes the keys to bf16, which is exact, does one GEMM with K = 128
and takes the maximum of each row. Pages that every row sees whole run in a loop with no mask.

`codes` and `cache` are the same tensor, of which a build may ask for `codes` as a TMA descriptor.
"""

import triton
import triton.language as tl

from precast_kernels.device.dequantize_triton import dequantize
from precast_kernels.device.fp4_triton import bytes_of_words
from precast_kernels.fp4_indexer.impls.work_tile_triton import (
    masked_row_maxima,
    page_bounds,
    query_rows,
    row_maxima,
)
from precast_kernels.index_cache.impls.scheduler_triton import (
    Batch,
    cost_before,
    fill_unseen,
    find_share,
    find_work_tile,
    load_request,
)


@triton.jit
def _qk_gemm(
    q: tl.tensor,
    codes: tl.tensor,
    cache: tl.tensor,
    pool_page: tl.tensor,
    head_k: tl.tensor,
    stride_cp: tl.tensor,
    stride_ch: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Returns the rows' dot products with one head's keys in a page of the pool."""
    GROUPS: tl.constexpr = 4 if FORMAT == "mxfp4" else 8
    page, key = cache + pool_page * stride_cp + head_k * stride_ch, tl.arange(0, 128)[:, None]
    if isinstance(codes, tl.tensor_descriptor):
        k = codes.load([pool_page, head_k, 0, 0]).reshape(128, 64)
    else:
        k = tl.load(page + key * 64 + tl.arange(0, 64)[None, :])
    words = (page + 128 * 64).to(tl.pointer_type(tl.uint32))
    scales = bytes_of_words(
        tl.load(words + key * (GROUPS // 4) + tl.arange(0, GROUPS // 4)[None, :])
    )
    keys = dequantize(k, scales, FORMAT, tl.bfloat16)
    if q.shape[0] < 64:
        dots = tl.dot(keys, q.T).T
    else:
        dots = tl.dot(q, keys.T)
    return dots


@triton.jit
def block_scores(
    q: tl.tensor,
    codes: tl.tensor,
    cache: tl.tensor,
    scores: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seq_lens: tl.tensor,
    block_table: tl.tensor,
    batch: tl.tensor,
    total_q: tl.tensor,
    heads_q: tl.tensor,
    heads_k: tl.tensor,
    max_pages: tl.tensor,
    table_pages: tl.tensor,
    stride_qt: tl.tensor,
    stride_qh: tl.tensor,
    stride_cp: tl.tensor,
    stride_ch: tl.tensor,
    stride_sh: tl.tensor,
    stride_sp: tl.tensor,
    stride_st: tl.tensor,
    stride_tb: tl.tensor,
    causal: tl.tensor,
    tile_queries: tl.tensor,
    tile_heads: tl.tensor,
    start_cost: tl.tensor,
    fill_tokens: tl.tensor,
    ctas: tl.tensor,
    FORMAT: tl.constexpr,
    TILE_M: tl.constexpr,
) -> None:
    """Writes one share's scores, and its part of the −inf."""
    max_keys = 128 * tl.minimum(max_pages, table_pages)
    requests = Batch(cu_seqlens_q, seq_lens, batch, max_keys, causal != 0, tile_queries, start_cost)
    shape, strides = (heads_q, max_pages, total_q), (stride_sh, stride_sp, stride_st)
    fill_unseen(requests, scores, shape, strides, fill_tokens, 128)

    # Heads vary fastest, so that programs which run together share pages.
    group_size = heads_q // heads_k
    head_tiles = tl.cdiv(group_size, tile_heads)
    head_tile, head_k = tl.program_id(0) % head_tiles, tl.program_id(0) // head_tiles % heads_k
    share, shares = tl.program_id(0) // (head_tiles * heads_k), ctas // (head_tiles * heads_k)
    index, position, cost_left = find_share(requests, share, shares)
    while cost_left > 0:
        request = load_request(requests, index)
        request_cost = cost_before(requests, request, request.query_tiles)
        if position >= request_cost:
            index, position = index + 1, position - request_cost
        else:
            query_tile, begin, end, cost = find_work_tile(requests, request, position, cost_left)
            position, cost_left = position + cost, cost_left - cost
            last_query = request.seqlen_q - 1 - query_tile * tile_queries
            unmasked_end, masked_end = page_bounds(
                last_query, tile_queries, request.offset, request.seqlen_k, begin, end
            )
            if begin < masked_end:
                query, head, is_valid = query_rows(
                    last_query, head_k, head_tile, group_size, tile_queries, tile_heads, TILE_M
                )
                token = request.first_token + query
                q_rows = q + token * stride_qt + head * stride_qh
                q_tile = tl.load(q_rows[:, None] + tl.arange(0, 128)[None, :])
                out = scores + head * stride_sh + token * stride_st
                pages = block_table + index * stride_tb
                for page in range(begin, unmasked_end):
                    pool_page = tl.load(pages + page)
                    dots = _qk_gemm(
                        q_tile, codes, cache, pool_page, head_k, stride_cp, stride_ch, FORMAT
                    )
                    tl.store(out + page * stride_sp, row_maxima(dots), is_valid)
                keys_seen = tl.minimum(query + request.offset + 1, request.seqlen_k)
                for page in tl.range(unmasked_end, masked_end, num_stages=1):
                    pool_page = tl.load(pages + page)
                    dots = _qk_gemm(
                        q_tile, codes, cache, pool_page, head_k, stride_cp, stride_ch, FORMAT
                    )
                    row_max = masked_row_maxima(dots, page, keys_seen)
                    tl.store(out + page * stride_sp, row_max, is_valid)
