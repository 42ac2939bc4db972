"""Sol-Attn in Triton: for any GPU, and for inputs that are too oddly aligned for vector loads.

A program takes one block of 64 queries of one head. For each group of 64 summaries it routes by the
mean of each column of scores, folds the other summaries into the online softmax, and then walks the
group's exact blocks.

With PEEL_LAST_BLOCK that inner loop has no mask, because a short last block is left until the end.
Oddly aligned inputs are loaded an element at a time, which leaves no registers for that.

The inputs are pointers, or TMA descriptors in a build that asks for them. With `bounds`, a sample
ends before its tensors do, and what follows may be NaN.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from precast_kernels.device.softmax_triton import LN_2, softmax_start, softmax_step
from precast_kernels.sol.impls.prepare_triton import (
    KEYS,
    QUERIES,
    SINK_BEGIN,
    SINK_END,
    bound_of,
    head_start,
    load_block,
)


class Head(NamedTuple):
    """One head of a tensor `[batch, rows, heads, 128]`, which is a pointer or a TMA descriptor."""

    tensor: tl.tensor
    rows: tl.tensor
    strides: tl.tuple
    batch_index: tl.tensor
    head: tl.tensor


@triton.jit
def _load_tile(source: Head, block: tl.tensor, MAY_BE_SHORT: tl.constexpr) -> tl.tensor:
    """Returns 64 rows. One past the end is zero or a copy of the last, for the caller to mask."""
    tensor, rows, strides, batch_index, head = source
    if isinstance(tensor, tl.tensor_descriptor):
        tile = tensor.load([batch_index, 64 * block, head, 0]).reshape(64, 128)
    else:
        batch_stride, row_stride, head_stride = strides
        start = head_start(tensor, batch_index, batch_stride, head, head_stride)
        row, dim = tl.arange(0, 64)[:, None], tl.arange(0, 128)[None, :]
        if MAY_BE_SHORT:  # a masked load would cost registers, and branches on AMD
            tile = tl.load(start + tl.minimum(64 * block + row, rows - 1) * row_stride + dim)
        else:  # only a scalar varies from block to block
            tile = tl.load(start + 64 * block * row_stride + (row * row_stride + dim))
    return tile


@triton.jit
def _attend_block(
    state: tl.tuple,
    queries: tl.tensor,
    k: Head,
    v: Head,
    k_block: tl.tensor,
    softmax_scale_log2: tl.tensor,
    MAY_BE_SHORT: tl.constexpr,
    IS_PADDED: tl.constexpr,
) -> tl.tuple:
    """Returns the online softmax's state after one exact block."""
    scores = tl.dot(queries, _load_tile(k, k_block, MAY_BE_SHORT).T) * softmax_scale_log2
    if MAY_BE_SHORT:
        is_key = 64 * k_block + tl.arange(0, 64) < k.rows
        scores = tl.where(is_key[None, :], scores, -float("inf"))
    values = _load_tile(v, k_block, MAY_BE_SHORT)
    if MAY_BE_SHORT and IS_PADDED:
        values = tl.where(is_key[:, None], values, 0.0)  # a weight of zero would leave a NaN
    return softmax_step(state, scores, values)


@triton.jit
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    key_means: tl.tensor,
    value_sums: tl.tensor,
    thresholds: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    routes: tl.tensor,
    tiles_claimed: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    heads_q: tl.tensor,
    heads_k: tl.tensor,
    stride_qb: tl.tensor,
    stride_qs: tl.tensor,
    stride_qh: tl.tensor,
    stride_kb: tl.tensor,
    stride_ks: tl.tensor,
    stride_kh: tl.tensor,
    stride_vb: tl.tensor,
    stride_vs: tl.tensor,
    stride_vh: tl.tensor,
    softmax_scale_log2: tl.tensor,
    q_block_offset: tl.tensor,
    sink_block_begin: tl.tensor,
    sink_block_end: tl.tensor,
    sms: tl.tensor,
    PEEL_LAST_BLOCK: tl.constexpr,
    bounds: tl.tensor = None,
) -> None:
    """Writes `out`, and `lse` and `routes` unless they are null.

    `tiles_claimed` and `sms` are for the persistent kernels that share these arguments.
    """
    q_blocks, k_blocks = tl.cdiv(seqlen_q, 64), tl.cdiv(seqlen_k, 64)
    q_block, batch_and_head = tl.program_id(0) % q_blocks, tl.program_id(0) // q_blocks
    batch_index, head = batch_and_head // heads_q, batch_and_head % heads_q
    head_k, groups = head // (heads_q // heads_k), tl.cdiv(k_blocks, 64)
    IS_PADDED: tl.constexpr = bounds is not None
    key_count = bound_of(bounds, batch_index, KEYS, seqlen_k)
    query_count = bound_of(bounds, batch_index, QUERIES, seqlen_q)
    sink_block_begin = bound_of(bounds, batch_index, SINK_BEGIN, sink_block_begin)
    sink_block_end = bound_of(bounds, batch_index, SINK_END, sink_block_end)
    k = Head(k, key_count, (stride_kb, stride_ks, stride_kh), batch_index, head_k)
    v = Head(v, key_count, (stride_vb, stride_vs, stride_vh), batch_index, head_k)
    summary_stride = heads_k.to(tl.int64) * 128
    summary_strides = (k_blocks * summary_stride, summary_stride, 128)
    key_means = Head(key_means, k_blocks, summary_strides, batch_index, head_k)
    value_sums = Head(value_sums, k_blocks, summary_strides, batch_index, head_k)

    if isinstance(q, tl.tensor_descriptor):
        queries = q.load([batch_index, 64 * q_block, head, 0]).reshape(64, 128)
        if IS_PADDED:
            is_query = 64 * q_block + tl.arange(0, 64) < query_count
            queries = tl.where(is_query[:, None], queries, 0.0)
    else:
        q = head_start(q, batch_index, stride_qb, head, stride_qh)
        queries = load_block(q, q_block, stride_qs, query_count)
    tile_index = (batch_index.to(tl.int64) * q_blocks + q_block) * heads_q + head
    # It is compared with the sum of a column of scores, and queries past the end score zero.
    threshold = tl.load(thresholds + tile_index) * tl.minimum(query_count - 64 * q_block, 64)

    column = tl.arange(0, 64)
    if IS_PADDED:  # a block of queries that is all padding has no keys, and only writes its zeros
        key_count = tl.where(64 * q_block < query_count, key_count, 0)
        k_blocks = tl.cdiv(key_count, 64)
    blocks_in_loop = key_count // 64 if PEEL_LAST_BLOCK else k_blocks
    state = softmax_start(64)
    exact_bits = tl.zeros((), tl.uint64)
    used_groups = tl.cdiv(k_blocks, 64)
    for group in tl.range(used_groups, num_stages=1):
        block = 64 * group + column
        means = _load_tile(key_means, group, MAY_BE_SHORT=True)
        scores = tl.dot(queries, means.T)
        is_near = tl.abs(block - q_block_offset - q_block) <= 1
        is_sink = (sink_block_begin <= block) & (block < sink_block_end)
        # Summed before it is scaled: a fused multiply-add could make two lanes route differently.
        is_high = tl.sum(scores, 0) * softmax_scale_log2 > threshold
        is_exact = (is_high | is_near | is_sink) & (block < k_blocks)
        exact_bits = tl.sum(is_exact.to(tl.uint64) << column.to(tl.uint64))
        if routes.to(tl.int64) != 0:
            words = (exact_bits >> (32 * tl.arange(0, 2)).to(tl.uint64)).to(tl.int32)
            tl.store(routes + (tile_index * groups + group) * 2 + tl.arange(0, 2), words)

        is_summarized = (~is_exact & (block < k_blocks))[None, :]
        scores = tl.where(is_summarized, scores * softmax_scale_log2, -float("inf"))
        sums = _load_tile(value_sums, group, MAY_BE_SHORT=True)
        block_sizes = tl.minimum(key_count - 64 * block, 64).to(tl.float32)[None, :]
        state = softmax_step(state, scores, sums, block_sizes)

        for _ in range(tl.sum((is_exact & (block < blocks_in_loop)).to(tl.int32))):
            lowest = exact_bits ^ (exact_bits & (exact_bits - 1))
            exact_bits ^= lowest
            # The position of that bit is the exponent of its value as a float.
            k_block = 64 * group + (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            state = _attend_block(
                state,
                queries,
                k,
                v,
                k_block,
                softmax_scale_log2,
                MAY_BE_SHORT=not PEEL_LAST_BLOCK,
                IS_PADDED=IS_PADDED,
            )

    if PEEL_LAST_BLOCK:
        if exact_bits != 0:  # only a short last block can be left
            state = _attend_block(
                state,
                queries,
                k,
                v,
                k_blocks - 1,
                softmax_scale_log2,
                MAY_BE_SHORT=True,
                IS_PADDED=IS_PADDED,
            )

    row_max, row_sum, acc_o = state
    token = 64 * q_block + column
    if IS_PADDED:
        is_query = token < query_count
        row_max, row_sum = (
            tl.where(is_query, row_max, -float("inf")),
            tl.where(is_query, row_sum, 1.0),
        )
        acc_o = tl.where(is_query[:, None], acc_o, 0.0)
        if routes.to(tl.int64) != 0:
            for word in range(2 * used_groups, 2 * groups):
                tl.store(routes + tile_index * groups * 2 + word, 0)
    row = (batch_index.to(tl.int64) * seqlen_q + token) * heads_q + head
    pointers = out + row[:, None] * 128 + tl.arange(0, 128)[None, :]
    tl.store(pointers, (acc_o / row_sum[:, None]).to(tl.bfloat16), (token < seqlen_q)[:, None])
    if lse.to(tl.int64) != 0:
        tl.store(lse + row, (row_max + tl.log2(row_sum)) * LN_2, token < seqlen_q)
