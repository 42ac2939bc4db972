"""The persistent schedule on Hopper: from a share's number to its work tiles, and the fill.

persistent.py defines the schedule, its costs and the fill.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute, select_

from precast_kernels.fp4_indexer.impls.sm90_base import store_score
from precast_kernels.fp4_indexer.impls.sm90_scheduler import (
    PAGE,
    AnyParams,
    Request,
    cdiv,
    clamp,
    head_tiles_per_group,
    load,
    make_work_tile,
)


class Schedule(NamedTuple):
    """The arguments that only a persistent kernel has."""

    causal: Int32
    start_cost: Int32
    fill_tokens: Int32


class Share(NamedTuple):
    """It starts `position` after the start of `request`, which may be in a later request."""

    request: Int32
    position: Int64
    cost: Int64


class Costs(NamedTuple):
    """The costs of a request's query tiles, which fall by the same from each to the next."""

    query_tiles: Int32  # that may see a key
    first: Int32
    fall: Int32

    def before(self, query_tile: Int32) -> Int64:
        """Returns the cost of all the query tiles before that one."""
        pairs = Int64(query_tile) * Int64(query_tile - 1) >> 1
        return Int64(query_tile) * Int64(self.first) - pairs * Int64(self.fall)

    @property
    def total(self) -> Int64:
        """The cost of the whole request."""
        return self.before(self.query_tiles)


@cute.jit
def find_share(params: AnyParams, schedule: Schedule, worker: Int32, workers: Int32) -> Share:
    """Returns the share of one of this CTA's `workers`. Whole warps call this.

    Each lane adds up a run of requests, and the share is counted from the run that it starts in.
    """
    lane, run = cute.arch.lane_idx(), cdiv(params.batch, 32)
    own = Int64(0)
    for index in cutlass.range(lane * run, cutlass.min(lane * run + run, params.batch), unroll=1):
        own += _costs(params, schedule, _load_request(params, schedule, index)).total
    through = own
    for step in cutlass.range_constexpr(5):
        lower = cute.arch.shuffle_sync_up(through, 1 << step, mask_and_clamp=0)
        through += Int64(select_(lane >= 1 << step, lower, Int64(0)))
    total = cute.arch.shuffle_sync(through, 31)

    head_tiles = head_tiles_per_group(params) * params.heads_k
    shares = Int32(cute.arch.grid_dim()[0]) // head_tiles * workers
    cost = cdiv(total, Int64(shares))
    start = Int64(Int32(cute.arch.block_idx()[0]) // head_tiles * workers + worker) * cost
    runs_before = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(through <= start)))
    position = start - cute.arch.shuffle_sync(through - own, runs_before % 32)
    return Share(runs_before * run, position, cutlass.min(cost, total - start))


@cute.jit
def for_each_work_tile(
    params: AnyParams,
    schedule: Schedule,
    share: Share,
    work: cutlass.Constexpr[Callable[..., None]],
) -> None:
    """Calls `work(tile=, pages_done=)` on each of the share's work tiles that has pages to read."""
    index, position, cost_left = share
    pages_done = Int32(0)
    while cost_left > 0:
        request = _load_request(params, schedule, index)
        costs = _costs(params, schedule, request)
        if position >= costs.total:
            index, position = index + 1, position - costs.total
        else:
            query_tile = _query_tile_at(costs, position)
            cost = cutlass.min(costs.before(query_tile + 1) - position, cost_left)
            first_key = Int32(position - costs.before(query_tile)) - schedule.start_cost
            begin = cdiv(cutlass.max(first_key, 0), PAGE)
            end = cdiv(cutlass.max(first_key + Int32(cost), 0), PAGE)
            position, cost_left = position + cost, cost_left - cost
            last_query = request.seqlen_q - 1 - query_tile * params.tile_queries
            tile = make_work_tile(params, request, last_query, begin, end)
            if tile.begin < tile.masked_end:
                work(tile=tile, pages_done=pages_done)
                pages_done += tile.masked_end - tile.begin


@cute.jit
def fill_unseen(params: AnyParams, schedule: Schedule, thread: Int32) -> None:
    """Writes this CTA's part of the −inf, with 128 threads."""
    cta, ctas = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.grid_dim()[0])
    groups, pages_at_once = cdiv(params.total_q, schedule.fill_tokens), 128 // schedule.fill_tokens
    slices = cutlass.max(ctas // groups, 1)
    for item in cutlass.range(cta, groups * slices, ctas, unroll=1):
        token = item % groups * schedule.fill_tokens + thread % schedule.fill_tokens
        if token < params.total_q:
            first_unseen = _pages_seen(params, schedule, token)
            # From the last page down, so that neighbouring tokens stay on the same page.
            from_last = item // groups * pages_at_once + thread // schedule.fill_tokens
            for head in cutlass.range(params.heads_q, unroll=1):
                address = params.scores.toint() + 4 * params.score_index(head, token)
                page = params.max_pages - 1 - from_last
                while page >= first_unseen:
                    store_score(params, address, page, -Float32.inf)
                    page -= slices * pages_at_once


def _load_request(params: AnyParams, schedule: Schedule, index: Int32) -> Request:
    request: Request = params.load_request(index)
    offset = select_(schedule.causal != 0, request.offset, request.seqlen_k)
    return request._replace(offset=Int32(offset))


def _costs(params: AnyParams, schedule: Schedule, request: Request) -> Costs:
    is_causal = schedule.causal != 0
    # With a large offset this is past the last key, which only makes the shares less even.
    reach = Int32(select_(is_causal, request.seqlen_q + request.offset, request.seqlen_k))
    queries = Int32(select_(is_causal, cutlass.min(request.seqlen_q, reach), request.seqlen_q))
    return Costs(
        query_tiles=cdiv(cutlass.max(queries, 0), params.tile_queries),
        first=cutlass.max(reach, 0) + schedule.start_cost,
        fall=Int32(select_(is_causal, params.tile_queries, 0)),
    )


@cute.jit
def _query_tile_at(costs: Costs, position: Int64) -> Int32:
    query_tile, count = Int32(0), costs.query_tiles
    while count > 1:
        middle = query_tile + (count >> 1)
        query_tile = Int32(select_(costs.before(middle) <= position, middle, query_tile))
        count -= count >> 1
    return query_tile


@cute.jit
def _pages_seen(params: AnyParams, schedule: Schedule, token: Int32) -> Int32:
    """Returns how many pages a token sees a key of: none, if it is in no request."""
    index, count = Int32(0), params.batch
    while count > 1:
        middle = index + (count >> 1)
        index = Int32(select_(load(params.cu_seqlens_q, middle) <= token, middle, index))
        count -= count >> 1
    request = _load_request(params, schedule, index)
    query = token - request.first_token
    keys = clamp(query + request.offset + 1, 0, request.seqlen_k)
    return Int32(select_((query >= 0) & (query < request.seqlen_q), cdiv(keys, PAGE), 0))
