"""The tile scheduler of both Hopper kernels: from a CTA's index to its rows and its pages.

plan.py defines work tiles, splits and the two schedules.
"""

from typing import Any, NamedTuple, TypeAlias

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute

PAGE = 128  # tokens


class Request(NamedTuple):
    """One request of the batch."""

    first_token: Int32
    seqlen_q: Int32
    seqlen_k: Int32  # no more than its listed pages and the result have room for
    offset: Int32  # query i sees the keys up to i + offset
    first_listed: Int32 | Int64  # where its pages start in the list of all requests' pages


class Params(NamedTuple):
    """The kernels' arguments, as build_matrix.yaml has them, and where things lie in them."""

    q_fp4: cute.Pointer
    k_fp4: cute.Pointer
    q_scale: cute.Pointer
    k_scale: cute.Pointer
    scores: cute.Pointer
    cu_seqlens_q: cute.Pointer
    cu_seqlens_k: cute.Pointer
    cu_page_offsets: cute.Pointer
    kv_indices: cute.Pointer
    qo_offset: cute.Pointer
    batch: Int32
    total_q: Int32
    heads_q: Int32
    heads_k: Int32
    max_seqlen_k: Int32
    tile_queries: Int32
    tile_heads: Int32
    query_tiles: Int32 | None = None  # the persistent schedule has neither of these
    pages_per_split: Int32 | None = None

    @property
    def max_pages(self) -> Int32:
        """How many pages the result has."""
        return cdiv(self.max_seqlen_k, PAGE)

    @property
    def score_page_stride(self) -> Int64:
        """The elements from a row's score for one page to that for the next."""
        return Int64(self.total_q)

    def score_index(self, head: Int32, token: Int32) -> Int64:
        """Returns which element of the result is a row's score for page 0."""
        return Int64(head) * Int64(self.max_pages) * Int64(self.total_q) + Int64(token)

    def locate_page(self, entry: Int32, head_k: Int32) -> Int64:
        """Returns where one head of a listed page lies among the pool's `[P · Hk]`."""
        return Int64(load(self.kv_indices, entry)) * Int64(self.heads_k) + Int64(head_k)

    @cute.jit
    def load_request(self, index: Int32, causal: cutlass.Constexpr[bool] = True) -> Request:
        """Returns request number `index`."""
        first_token = load(self.cu_seqlens_q, index)
        first_listed = load(self.cu_page_offsets, index)
        seqlen_q = load(self.cu_seqlens_q, index + 1) - first_token
        seqlen_k = load(self.cu_seqlens_k, index + 1) - load(self.cu_seqlens_k, index)
        max_pages = self.max_pages
        page_count = cutlass.min(load(self.cu_page_offsets, index + 1) - first_listed, max_pages)
        offset = seqlen_k
        qo_offset = self.qo_offset
        if const_expr(causal):
            offset = seqlen_k - seqlen_q
            if qo_offset.toint() != 0:
                offset = cutlass.min(load(qo_offset, index), seqlen_k)
        seqlen_k = cutlass.min(seqlen_k, page_count * PAGE)
        return Request(first_token, seqlen_q, seqlen_k, offset, first_listed)


# `Params`, or the index cache's class with the same methods. The DSL checks an argument against its
# annotation while it traces, and to check a protocol it would run the properties.
AnyParams: TypeAlias = Any


class WorkTile(NamedTuple):
    """A query tile and a split of one request. The last four fields count that request's pages."""

    head_k: Int32
    first_head_in_group: Int32  # among the heads that share `head_k`
    first_token: Int32  # of the request
    first_query: Int32  # of the tile, within the request; negative where the tile overhangs it
    offset: Int32
    seqlen_k: Int32
    first_listed: Int32 | Int64
    keys_seen: Int32  # by its last query
    begin: Int32  # from this page on, all rows see all keys
    unmasked_end: Int32  # from here on, some rows see some keys
    masked_end: Int32  # from here on, no row sees any
    end: Int32


class QueryRow(NamedTuple):
    """One row of a query tile."""

    is_valid: Boolean  # a row that has no query repeats another, and stores nothing
    token: Int32
    head: Int32
    keys_seen: Int32
    score_address: Int64  # of its score for page 0


def cdiv(a: Int32, b: Int32) -> Int32:
    """Returns a / b, rounded up."""
    return (a + b - 1) // b


def load(pointer: cute.Pointer, index: Int32 | Int64) -> cutlass.Numeric:
    """Returns `pointer[index]`."""
    return cute.make_tensor(pointer + index, 1)[0]


class TileScheduler:
    """Maps a CTA to its work tile, by the full schedule or by its kernel's compact one."""

    def __init__(self, *, causal: bool, compact: bool, decode: bool) -> None:
        self.causal, self.compact, self.decode = causal, compact, decode

    @cute.jit
    def work_tile(self, params: Params) -> WorkTile:
        """Returns this CTA's work tile. Whole warps call this."""
        # Heads vary fastest, so that CTAs which run together share pages.
        head_tiles = head_tiles_per_group(params)
        cta = Int32(cute.arch.block_idx()[0])
        index = cta // (head_tiles * params.heads_k)
        request, is_used, is_last = index % params.batch, Boolean(True), Boolean(False)
        query_tile = index // params.batch % params.query_tiles
        split = index // params.batch // params.query_tiles
        if const_expr(self.compact and self.decode):
            query_tile = index % params.query_tiles
            request, split, is_last, is_used = _in_page_list(params, index // params.query_tiles)
        elif const_expr(self.compact):
            query_tile, split, is_last = _in_triangle(params, index // params.batch)

        lengths = params.load_request(request, self.causal)
        last_query = lengths.seqlen_q - 1 - query_tile * params.tile_queries
        begin = split * params.pages_per_split
        end = clamp(params.max_pages, begin, begin + params.pages_per_split)
        if is_last:
            end = cutlass.max(params.max_pages, begin)
        if last_query < 0 or not is_used:
            end = begin
        return make_work_tile(params, lengths, last_query, begin, end)


def head_tiles_per_group(params: AnyParams) -> Int32:
    """Returns how many query tiles it takes to cover the heads that share a key head."""
    return cdiv(params.heads_q // params.heads_k, params.tile_heads)


def make_work_tile(
    params: AnyParams, request: Request, last_query: Int32, begin: Int32, end: Int32
) -> WorkTile:
    """Returns the work tile of this CTA's heads, for the query tile that ends at `last_query`."""
    cta, head_tiles = Int32(cute.arch.block_idx()[0]), head_tiles_per_group(params)
    first_query = last_query + 1 - params.tile_queries
    min_seen = clamp(cutlass.max(first_query, 0) + request.offset + 1, 0, request.seqlen_k)
    max_seen = clamp(cutlass.max(last_query, 0) + request.offset + 1, 0, request.seqlen_k)
    return WorkTile(
        head_k=cta // head_tiles % params.heads_k,
        first_head_in_group=cta % head_tiles * params.tile_heads,
        first_token=request.first_token,
        first_query=first_query,
        offset=request.offset,
        seqlen_k=request.seqlen_k,
        first_listed=request.first_listed,
        keys_seen=max_seen,
        begin=begin,
        unmasked_end=clamp(min_seen // PAGE, begin, end),
        masked_end=clamp(cdiv(max_seen, PAGE), begin, end),
        end=end,
    )


def query_row(params: AnyParams, tile: WorkTile, row: Int32) -> QueryRow:
    """Returns row number `row` of the query tile, in which queries vary faster than heads."""
    group_size, head_in_tile = params.heads_q // params.heads_k, row // params.tile_queries
    query = tile.first_query + row % params.tile_queries
    head_in_group = tile.first_head_in_group + head_in_tile
    is_valid = (query >= 0) & (head_in_tile < params.tile_heads) & (head_in_group < group_size)
    query = cutlass.max(query, 0)
    token = tile.first_token + query
    head = tile.head_k * group_size + cutlass.min(head_in_group, group_size - 1)
    score_index = params.score_index(head, token)
    keys_seen = clamp(query + tile.offset + 1, 0, tile.seqlen_k)
    return QueryRow(is_valid, token, head, keys_seen, params.scores.toint() + 4 * score_index)


def pool_index(params: AnyParams, tile: WorkTile, page: Int32) -> Int64:
    """Returns `params.locate_page` of one of the request's pages.

    A page past the last that the tile reads gives that last one, so it is safe to read ahead.
    """
    entry = tile.first_listed + cutlass.min(page, tile.masked_end - 1)
    return params.locate_page(entry, tile.head_k)


@cute.jit
def _in_triangle(params: Params, index: Int32) -> tuple[Int32, Int32, Boolean]:
    """Returns a compact prefill's query tile, its split, and whether that is the tile's last.

    The first split has every query tile, and each later one the tiles that may reach it.
    """
    split, tiles, split_keys = Int32(0), params.query_tiles, Int32(params.pages_per_split) * PAGE
    keys_left = params.max_seqlen_k - split_keys
    while index >= tiles:
        index, split = index - tiles, split + 1
        tiles = cutlass.min(cdiv(keys_left, params.tile_queries), params.query_tiles)
        keys_left -= split_keys
    return index, split, index * params.tile_queries >= keys_left


@cute.jit
def _in_page_list(params: Params, index: Int32) -> tuple[Int32, Int32, Boolean, Boolean]:
    """Returns a compact decode's request, its split, and whether that is the last and is used.

    Request b has the indices from cu_page_offsets[b] // pages_per_split + b on. Each step of the
    search asks about one request in each lane, so two steps find one among 1,024.
    """
    request, count = Int32(0), params.batch
    while count > 1:
        step = cdiv(count, 32)
        asked = cutlass.min(request + cute.arch.lane_idx() * step, params.batch - 1)
        started = _splits_before(params, asked) + asked <= index
        ahead = cutlass.max(Int32(cute.arch.popc(cute.arch.vote_ballot_sync(started))) - 1, 0)
        request, count = cutlass.min(request + ahead * step, params.batch - 1), step
    split = index - _splits_before(params, request) - request
    past_last = index - _splits_before(params, request + 1) - request
    return request, split, past_last == 0, (past_last <= 0) & (split >= 0)


def _splits_before(params: Params, request: Int32) -> Int32:
    return load(params.cu_page_offsets, request) // params.pages_per_split


def clamp(value: Int32, low: Int32, high: Int32) -> Int32:
    """Returns the nearest to `value` from `low` to `high`, or `low` if that is the larger."""
    return cutlass.max(cutlass.min(value, high), low)
