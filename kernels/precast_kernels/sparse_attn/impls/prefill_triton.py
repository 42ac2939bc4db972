"""The two kernels of a sparse prefill, in Triton. kernels.yaml describes their lists of work.

`by_query` holds a tile of queries and streams their blocks of keys, through an online softmax.
`by_key` holds a block of keys and streams its queries, each of which gets a partial result.
"""

import triton
import triton.language as tl

from precast_kernels.device.softmax_triton import softmax_start, softmax_step
from precast_kernels.sparse_attn.impls.blocks_triton import (
    CacheHead,
    attend_masked,
    load_keys,
    scaled_by,
    store_rows,
)


@triton.jit
def by_query(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    tiles: tl.tensor,
    tile_blocks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    softmax_scale_log2: tl.tensor,
    out_scale: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    heads_q: tl.tensor,
    heads_k: tl.tensor,
    tokens: tl.tensor,
    stride_qt: tl.tensor,
    stride_qh: tl.tensor,
    stride_kp: tl.tensor,
    stride_kh: tl.tensor,
    stride_kt: tl.tensor,
    stride_vp: tl.tensor,
    stride_vh: tl.tensor,
    stride_vt: tl.tensor,
    stride_ot: tl.tensor,
    stride_oh: tl.tensor,
    stride_lt: tl.tensor,
    tile_count: tl.tensor,
    max_blocks: tl.tensor,
    sms: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    """Writes one tile's rows of `out`, and of `lse` unless it is null."""
    tile, head_k = tl.program_id(0).to(tl.int64), tl.program_id(0) // tile_count
    tiles += 8 * tile
    tile_blocks += 4 * max_blocks * tile
    first_query, query_count = tl.load(tiles), tl.load(tiles + 1)
    blocks, whole_blocks = tl.load(tiles + 2), tl.load(tiles + 3)
    if query_count == 0:
        return
    k = CacheHead(k, tokens, (stride_kp, stride_kh, stride_kt), head_k)
    v = CacheHead(v, tokens, (stride_vp, stride_vh, stride_vt), head_k)
    group_size, row = heads_q // heads_k, tl.arange(0, TILE_M)
    in_tile = tl.minimum(row // group_size, query_count - 1)
    query, head_q = first_query + in_tile, head_k * group_size + row % group_size
    q_offsets = query * stride_qt + head_q * stride_qh
    queries = tl.load(q + q_offsets[:, None] + tl.arange(0, 128)[None, :])
    softmax_scale_log2 = scaled_by(softmax_scale_log2, k_scale)

    STEPS: tl.constexpr = 128 // TILE_N
    state = softmax_start(TILE_M)
    for step in range(whole_blocks * STEPS):
        block = tile_blocks + step // STEPS * 4
        page, token = tl.load(block), tl.load(block + 1) + step % STEPS * TILE_N
        # As a bias, the mask of the rows rides on the multiply-add that scales the scores.
        bias = tl.where(tl.load(block + 3) >> in_tile & 1 != 0, 0.0, -float("inf"))
        scores = tl.dot(queries, load_keys(k, page, token, TILE_N).T)
        values = load_keys(v, page, token, TILE_N)
        state = softmax_step(state, scores * softmax_scale_log2 + bias[:, None], values)

    position, keys = tl.load(tiles + 4), tl.load(tiles + 5)
    seen_keys = tl.minimum(position + in_tile + 1, keys)
    for step in tl.range(whole_blocks * STEPS, blocks * STEPS, num_stages=1):
        block, skipped = tile_blocks + step // STEPS * 4, step % STEPS * TILE_N
        page, token = tl.load(block), tl.load(block + 1) + skipped
        first_key = tl.load(block + 2) + skipped
        row_keys = tl.where(tl.load(block + 3) >> in_tile & 1 != 0, seen_keys - first_key, 0)
        valid_keys = keys - first_key
        state = attend_masked(
            state, queries, k, v, page, token, row_keys, valid_keys, softmax_scale_log2, TILE_N
        )

    out_scale, is_row = scaled_by(out_scale, v_scale), row < query_count * group_size
    offsets = query * stride_ot + head_q * stride_oh
    store_rows(state, out_scale, out, offsets, lse, query * stride_lt + head_q, is_row)


@triton.jit
def by_key(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    row_ptr: tl.tensor,
    entries: tl.tensor,
    work_items: tl.tensor,
    work_count: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    softmax_scale_log2: tl.tensor,
    out_scale: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    heads_q: tl.tensor,
    heads_k: tl.tensor,
    tokens: tl.tensor,
    stride_qt: tl.tensor,
    stride_qh: tl.tensor,
    stride_kp: tl.tensor,
    stride_kh: tl.tensor,
    stride_kt: tl.tensor,
    stride_vp: tl.tensor,
    stride_vh: tl.tensor,
    stride_vt: tl.tensor,
    row_bounds: tl.tensor,
    max_entries: tl.tensor,
    slots: tl.tensor,
    sms: tl.tensor,
    TILE_M: tl.constexpr,
) -> None:
    """Writes a partial result for each entry of this program's work items."""
    softmax_scale_log2 = scaled_by(softmax_scale_log2, k_scale)
    out_scale = scaled_by(out_scale, v_scale)
    group_size, row = heads_q // heads_k, tl.arange(0, TILE_M)
    in_tile, in_group = row // group_size, row % group_size
    for number in tl.range(tl.program_id(0), tl.load(work_count), tl.num_programs(0), num_stages=1):
        item = work_items + 6 * number
        head_k, count = tl.load(item), tl.load(item + 3)
        page, token = tl.load(item + 4), tl.load(item + 5)
        start = tl.load(row_ptr + head_k * row_bounds + tl.load(item + 1)) + tl.load(item + 2)
        item_entries = entries + head_k * max_entries + start
        head_q = head_k * group_size + in_group
        k_head = CacheHead(k, tokens, (stride_kp, stride_kh, stride_kt), head_k)
        v_head = CacheHead(v, tokens, (stride_vp, stride_vh, stride_vt), head_k)
        keys, values = load_keys(k_head, page, token, 128), load_keys(v_head, page, token, 128)

        for first in range(0, count, TILE_M // group_size):
            entry = tl.load(item_entries + tl.minimum(first + in_tile, count - 1))
            query, slot = entry & 0xFFFFFF, entry >> 24
            q_offsets = query * stride_qt + head_q * stride_qh
            queries = tl.load(q + q_offsets[:, None] + tl.arange(0, 128)[None, :])
            scores = tl.dot(queries, keys.T) * softmax_scale_log2
            row_max = tl.max(scores, 1)
            p = tl.exp2(scores - row_max[:, None])
            state = (row_max, tl.sum(p, 1), tl.dot(p.to(tl.bfloat16), values))
            index = ((query * slots + slot) * heads_q + head_q).to(tl.int64)
            is_row = first + in_tile < count
            store_rows(state, out_scale, partial_out, index * 128, partial_lse, index, is_row)
