"""The persistent schedule in Triton: from a program's index to its share of the true work.

fp4_indexer/persistent.py defines the schedule, its costs and the fill.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Batch(NamedTuple):
    """What the schedule depends on."""

    cu_seqlens_q: tl.tensor
    seq_lens: tl.tensor
    size: tl.tensor
    max_keys: tl.tensor  # what the block table and the scores have room for
    is_causal: tl.tensor
    tile_queries: tl.tensor
    start_cost: tl.tensor


class Request(NamedTuple):
    """One request, or a vector of them. Query i sees the keys up to i + offset."""

    first_token: tl.tensor
    seqlen_q: tl.tensor
    seqlen_k: tl.tensor
    offset: tl.tensor
    reach: tl.tensor  # how many keys the last query may see
    query_tiles: tl.tensor  # that may see any


@triton.jit
def load_request(batch: Batch, index: tl.tensor) -> Request:
    """Returns request number `index`."""
    first_token = tl.load(batch.cu_seqlens_q + index)
    seqlen_q = tl.load(batch.cu_seqlens_q + index + 1) - first_token
    reach = tl.maximum(tl.load(batch.seq_lens + index), 0)
    offset = tl.where(batch.is_causal, reach - seqlen_q, reach)
    queries = tl.where(batch.is_causal, tl.minimum(seqlen_q, reach), seqlen_q)
    query_tiles = tl.cdiv(tl.maximum(queries, 0), batch.tile_queries)
    seqlen_k = tl.minimum(reach, batch.max_keys)
    return Request(first_token, seqlen_q, seqlen_k, offset, reach, query_tiles)


@triton.jit
def cost_before(batch: Batch, request: Request, query_tile: tl.tensor) -> tl.tensor:
    """Returns the cost of the request's query tiles before that one."""
    tiles = query_tile.to(tl.int64)
    fewer_keys = tl.where(batch.is_causal, batch.tile_queries, 0)  # from each tile to the next
    return tiles * (request.reach + batch.start_cost) - (tiles * (tiles - 1) >> 1) * fewer_keys


@triton.jit
def find_share(batch: Batch, share: tl.tensor, shares: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns a request, how far after its start the share starts, and the share's cost.

    Each lane adds up a run of requests, and the request is the first of the run that holds the
    share's start.
    """
    LANES: tl.constexpr = 64
    run = tl.cdiv(batch.size, LANES)
    costs = tl.zeros([LANES], tl.int64)
    for i in tl.range(run, num_stages=1):
        index = tl.arange(0, LANES) * run + i
        request = load_request(batch, tl.minimum(index, batch.size - 1))
        costs += tl.where(index < batch.size, cost_before(batch, request, request.query_tiles), 0)
    total = tl.sum(costs)
    share_cost = tl.cdiv(total, shares)
    start = share * share_cost
    is_before = tl.cumsum(costs) <= start
    position = start - tl.sum(tl.where(is_before, costs, 0))
    return tl.sum(is_before.to(tl.int32)) * run, position, tl.minimum(share_cost, total - start)


@triton.jit
def find_work_tile(
    batch: Batch, request: Request, position: tl.tensor, cost_left: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Returns the query tile at a position in the request, the share's pages of it, and their cost.

    A page belongs to the share that holds its first key.
    """
    query_tile, above = tl.zeros_like(request.query_tiles), request.query_tiles
    while above - query_tile > 1:
        middle = (query_tile + above) // 2
        started = cost_before(batch, request, middle) <= position
        query_tile, above = tl.where(started, middle, query_tile), tl.where(started, above, middle)
    cost = tl.minimum(cost_before(batch, request, query_tile + 1) - position, cost_left)
    first_key = position - cost_before(batch, request, query_tile) - batch.start_cost
    begin = tl.cdiv(tl.maximum(first_key, 0), 128).to(tl.int32)
    end = tl.cdiv(tl.maximum(first_key + cost, 0), 128).to(tl.int32)
    return query_tile, begin, end, cost


@triton.jit
def _pages_seen(batch: Batch, token: tl.tensor) -> tl.tensor:
    """Returns how many pages each token sees a key of: none, if it is in no request."""
    index, count = tl.zeros_like(token), batch.size
    while count > 1:
        middle = index + count // 2
        index = tl.where(tl.load(batch.cu_seqlens_q + middle) <= token, middle, index)
        count -= count // 2
    request = load_request(batch, index)
    query = token - request.first_token
    keys = tl.maximum(tl.minimum(query + request.offset + 1, request.seqlen_k), 0)
    return tl.where((query >= 0) & (query < request.seqlen_q), tl.cdiv(keys, 128), 0)


@triton.jit
def fill_unseen(
    batch: Batch,
    scores: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    fill_tokens: tl.tensor,
    THREADS: tl.constexpr,
) -> None:
    """Writes this program's part of the −inf for the pages in which a token sees no key."""
    heads, max_pages, total_q = shape
    stride_head, stride_page, stride_token = strides
    thread, pages_at_once = tl.arange(0, THREADS), THREADS // fill_tokens
    groups = tl.cdiv(total_q, fill_tokens)
    slices = tl.maximum(tl.num_programs(0) // groups, 1)
    for item in tl.range(tl.program_id(0), groups * slices, tl.num_programs(0), num_stages=1):
        token = item % groups * fill_tokens + thread % fill_tokens
        first_unseen = tl.where(token < total_q, _pages_seen(batch, token), max_pages)
        # From the last page down, so that neighbouring tokens stay on the same page.
        last = max_pages - 1 - item // groups * pages_at_once
        for done in range(0, last + 1 - tl.min(first_unseen), slices * pages_at_once):
            page = last - done - thread // fill_tokens
            out = scores + token * stride_token + page * stride_page
            for head in range(heads):
                tl.store(out + head * stride_head, -float("inf"), page >= first_unseen)
