"""What Sol-Attn needs before it attends: the summaries, their moments, and the thresholds.

A key block's *summaries* are the mean of its keys and the sum of its values. A head's *moments* are
the mean and the variance of its key means, by dimension. A query block's *threshold* is the score
above which a key block is exact. kernels.yaml has their shapes.

In a padded batch, each sample's *bounds* say how much of it counts. The kernels for other batches
are compiled with `bounds` as None.
"""

import triton
import triton.language as tl

# The columns of `bounds`: how many keys and queries a sample has, and its range of sink blocks.
KEYS, QUERIES, SINK_BEGIN, SINK_END = map(tl.constexpr, range(4))


@triton.jit
def find_bounds(
    kv_lens: tl.tensor,
    bounds: tl.tensor,
    stride_lens: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    q_offset: tl.tensor,
    sink_start: tl.tensor,
    sink_tokens: tl.tensor,
) -> None:
    """Writes the bounds of one sample. A negative `sink_start` means its last keys."""
    keys = tl.minimum(tl.maximum(tl.load(kv_lens + tl.program_id(0) * stride_lens), 0), seqlen_k)
    sink_start = tl.where(sink_start < 0, tl.maximum(keys - sink_tokens, 0), sink_start)
    sink_end = tl.minimum(sink_start + sink_tokens, keys)
    bounds += 4 * tl.program_id(0)
    tl.store(bounds + KEYS, keys)
    tl.store(bounds + QUERIES, tl.minimum(tl.maximum(keys - q_offset, 0), seqlen_q))
    tl.store(bounds + SINK_BEGIN, sink_start // 64)
    tl.store(bounds + SINK_END, tl.where(sink_start < sink_end, tl.cdiv(sink_end, 64), 0))


@triton.jit
def bound_of(
    bounds: tl.tensor, batch_index: tl.tensor, COLUMN: tl.constexpr, unpadded: tl.tensor
) -> tl.tensor:
    """Returns one of a sample's bounds, or `unpadded` if the batch has none."""
    return unpadded if bounds is None else tl.load(bounds + 4 * batch_index + COLUMN)


@triton.jit
def _blocks_with_keys(bounds: tl.tensor, batch_index: tl.tensor, k_blocks: tl.tensor) -> tl.tensor:
    """Returns how many of a sample's summaries count. An empty sample has one, of zeros."""
    if bounds is not None:
        k_blocks = tl.maximum(tl.cdiv(tl.load(bounds + 4 * batch_index + KEYS), 64), 1)
    return k_blocks


@triton.jit
def head_start(
    tensor: tl.tensor,
    batch_index: tl.tensor,
    batch_stride: tl.tensor,
    head: tl.tensor,
    head_stride: tl.tensor,
) -> tl.tensor:
    """Returns the pointer to a head's first token."""
    return tensor + batch_index * batch_stride + head * head_stride


@triton.jit
def load_block(
    start: tl.tensor, block: tl.tensor, stride: tl.tensor, seqlen: tl.tensor
) -> tl.tensor:
    """Returns a block of one head's tokens, `[64, 128]`, with zeros past the end."""
    token = block * 64 + tl.arange(0, 64)[:, None]
    return tl.load(start + token * stride + tl.arange(0, 128)[None, :], token < seqlen, 0)


@triton.jit
def load_summaries(
    summaries: tl.tensor,
    batch_index: tl.tensor,
    head: tl.tensor,
    group: tl.tensor,
    k_blocks: tl.tensor,
    heads_k: tl.tensor,
) -> tl.tensor:
    """Returns a group of one head's summaries, `[64, 128]`, with zeros past the end."""
    start = summaries + (batch_index.to(tl.int64) * k_blocks * heads_k + head) * 128
    return load_block(start, group, heads_k.to(tl.int64) * 128, k_blocks)


@triton.jit
def summarize(
    k: tl.tensor,
    v: tl.tensor,
    key_means: tl.tensor,
    value_sums: tl.tensor,
    seqlen_k: tl.tensor,
    heads_k: tl.tensor,
    stride_kb: tl.tensor,
    stride_ks: tl.tensor,
    stride_kh: tl.tensor,
    stride_vb: tl.tensor,
    stride_vs: tl.tensor,
    stride_vh: tl.tensor,
    bounds: tl.tensor = None,
) -> None:
    """Writes the summaries. A program takes one block of one head."""
    program, k_blocks = tl.program_id(0), tl.cdiv(seqlen_k, 64)
    batch_index = program // heads_k // k_blocks
    block, head = program // heads_k % k_blocks, program % heads_k
    seqlen_k = bound_of(bounds, batch_index, KEYS, seqlen_k)
    k = head_start(k, batch_index, stride_kb, head, stride_kh)
    keys = load_block(k, block, stride_ks, seqlen_k)
    v = head_start(v, batch_index, stride_vb, head, stride_vh)
    values = load_block(v, block, stride_vs, seqlen_k)
    tokens = tl.minimum(seqlen_k - 64 * block, 64).to(tl.float32)
    if bounds is not None:
        tokens = tl.maximum(tokens, 1.0)  # so a block of padding has summaries of zero
    offsets = program.to(tl.int64) * 128 + tl.arange(0, 128)
    mean = tl.div_rn(tl.sum(keys.to(tl.float32), 0), tl.full((128,), tokens, tl.float32))
    tl.store(key_means + offsets, mean.to(tl.bfloat16))
    tl.store(value_sums + offsets, tl.sum(values.to(tl.float32), 0).to(tl.bfloat16))


@triton.jit
def find_moments(
    key_means: tl.tensor,
    moments: tl.tensor,
    tiles_claimed: tl.tensor,
    k_blocks: tl.tensor,
    heads_k: tl.tensor,
    bounds: tl.tensor = None,
) -> None:
    """Writes the moments, in one pass. A program takes one head.

    The sums are of distances from the first block's mean, so that the squares don't cancel. Zeroing
    the attention kernel's counter here saves a launch.
    """
    tl.store(tiles_claimed, 0, tl.program_id(0) == 0)
    batch_index, head = tl.program_id(0) // heads_k, tl.program_id(0) % heads_k
    start = key_means + (batch_index.to(tl.int64) * k_blocks * heads_k + head) * 128
    origin = tl.load(start + tl.arange(0, 128)).to(tl.float32)
    sums, squares = tl.zeros((64, 128), tl.float32), tl.zeros((64, 128), tl.float32)
    count = _blocks_with_keys(bounds, batch_index, k_blocks)
    for group in tl.range(tl.cdiv(count, 64), num_stages=4):
        means = load_summaries(key_means, batch_index, head, group, k_blocks, heads_k)
        in_range = (group * 64 + tl.arange(0, 64) < count)[:, None]
        distances = tl.where(in_range, means.to(tl.float32) - origin[None, :], 0)
        sums += distances
        squares += distances * distances
    mean = tl.sum(sums, 0) / count
    pointers = moments + tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 128)
    tl.store(pointers, origin + mean)
    tl.store(pointers + 128, tl.maximum(tl.sum(squares, 0) / count - mean * mean, 0))


@triton.jit
def find_thresholds(
    q: tl.tensor,
    key_means: tl.tensor,
    moments: tl.tensor,
    thresholds: tl.tensor,
    seqlen_q: tl.tensor,
    k_blocks: tl.tensor,
    heads_q: tl.tensor,
    heads_k: tl.tensor,
    stride_qb: tl.tensor,
    stride_qs: tl.tensor,
    stride_qh: tl.tensor,
    softmax_scale_log2: tl.tensor,
    tau: tl.tensor,
    THRESH_TYPE: tl.constexpr,
    Q_BLOCKS: tl.constexpr,
    bounds: tl.tensor = None,
) -> None:
    """Writes the thresholds. A program takes Q_BLOCKS query blocks of one head."""
    q_blocks = tl.cdiv(seqlen_q, 64)
    program, tiles = tl.program_id(0), tl.cdiv(q_blocks, Q_BLOCKS)
    batch_index = program // heads_q // tiles
    first_block, head = program // heads_q % tiles * Q_BLOCKS, program % heads_q
    block, head_k = first_block + tl.arange(0, Q_BLOCKS), head // (heads_q // heads_k)
    seqlen_q = bound_of(bounds, batch_index, QUERIES, seqlen_q)

    q_means = tl.zeros((Q_BLOCKS, 128), tl.float32)
    for i in range(Q_BLOCKS):
        start = head_start(q, batch_index, stride_qb, head, stride_qh)
        queries = load_block(start, first_block + i, stride_qs, seqlen_q)
        is_this_block = (block == first_block + i)[:, None]
        q_means = tl.where(is_this_block, tl.sum(queries.to(tl.float32), 0)[None, :], q_means)
    q_means /= tl.maximum(tl.minimum(seqlen_q - 64 * block, 64), 1)[:, None]

    moments += (batch_index.to(tl.int64) * heads_k + head_k) * 256
    moment_pointers = moments + tl.arange(0, 128)[None, :]
    k_mean = tl.load(moment_pointers)
    if THRESH_TYPE == "diag":
        variance = tl.sum(q_means * q_means * tl.load(moment_pointers + 128), 1)
    else:
        squares = tl.zeros((Q_BLOCKS, 64), tl.float32)
        # Two bf16 hold a query block's mean closely enough. The key means are bf16 already.
        high = q_means.to(tl.bfloat16)
        low = (q_means - high.to(tl.float32)).to(tl.bfloat16)
        mean_score = tl.sum((high.to(tl.float32) + low.to(tl.float32)) * k_mean, 1)[:, None]
        count = _blocks_with_keys(bounds, batch_index, k_blocks)
        for group in tl.range(tl.cdiv(count, 64), num_stages=1):
            means = load_summaries(key_means, batch_index, head_k, group, k_blocks, heads_k)
            distances = tl.dot(high, means.T, tl.dot(low, means.T)) - mean_score
            in_range = (group * 64 + tl.arange(0, 64) < count)[None, :]
            squares += tl.where(in_range, distances * distances, 0)
        variance = tl.sum(squares, 1) / count

    deviation = tl.sqrt(softmax_scale_log2 * softmax_scale_log2 * variance + 1e-6)
    pointers = thresholds + (batch_index.to(tl.int64) * q_blocks + block) * heads_q + head
    threshold = softmax_scale_log2 * tl.sum(q_means * k_mean, 1) + tau * deviation
    tl.store(pointers, threshold, block < q_blocks)
