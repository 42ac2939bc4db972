"""Chooses how to run sparse attention, from shapes alone.

A *decode* takes one query and KV head at a time, and cuts its picks into *splits* if that fills
the GPU.

A *prefill* takes *tiles* of neighbouring queries. The host can't see how far their picks agree, so
the GPU decides for each block of keys. A block that `min_sharers` of a tile picked is attended to
*by query*, which wastes the other rows of the MMAs. The other picks go *by key*, which wastes none
but writes a partial result for each. So that those fit the workspace, a prefill goes through its
queries in *parts*, and through each part a few KV heads at a time.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from precast import Config, Device, Library
from precast_kernels._host.arithmetic import cdiv
from precast_kernels._host.binaries import library
from precast_kernels._host.devices import CLUSTER_SHARE, gpu_of
from precast_kernels.sparse_attn.problem import HEAD_DIM, KV_DTYPES, AttentionProblem

DECODE, BY_QUERY, BY_KEY = "sparse_attn_decode", "sparse_attn_by_query", "sparse_attn_by_key"

# What a prefill allocates in proportion to its queries. The rest of 512 MB is for the reverse
# index's rows.
WORKSPACE_BYTES = 448 * 2**20
PARTIAL_BYTES = 2 * HEAD_DIM + 4  # a row of bf16, and its LSE

_INDEX_BYTES = 80  # a bound on what the lists, the sort and its scratch take for each pick
_MAX_TILE_QUERIES = 32  # a block's sharers are the bits of a word
_MAX_DECODE_QUERIES = 16  # of a request, with speculation
_SHARING_QUERIES = 3  # of a request, from which one tile beats a decode of each
_FULL_GPU = 0.75  # the share of its SMs at which a GPU counts as full


class AttentionShape(NamedTuple):
    """All that a plan depends on, apart from the GPU."""

    queries: int
    batch: int
    max_seqlen_q: int
    heads_q: int
    heads_k: int
    topk: int
    kv_dtype: str
    from_reverse_index: bool

    @classmethod
    def of(cls, problem: AttentionProblem) -> "AttentionShape":
        """Returns the shape of a problem."""
        queries, heads_q, _ = problem.q.shape
        picks = problem.picks
        return cls(
            queries=queries,
            batch=problem.cu_seqlens_q.shape[0] - 1,
            max_seqlen_q=min(problem.max_seqlen_q, queries),
            heads_q=heads_q,
            heads_k=problem.k.shape[1],
            topk=picks.shape[2] if isinstance(picks, Tensor) else picks.topk,
            kv_dtype=KV_DTYPES[problem.k.dtype],
            from_reverse_index=not isinstance(picks, Tensor),
        )

    @property
    def group_size(self) -> int:
        """How many query heads share a KV head."""
        return self.heads_q // self.heads_k


@dataclass(frozen=True)
class DecodePlan:
    """A config of `sparse_attn_decode`, and how many CTAs share a query's picks."""

    config: str
    splits: int
    needs_merge: bool

    def __str__(self) -> str:
        return f"decode {self.config}, {self.splits} splits"


@dataclass(frozen=True)
class PrefillPlan:
    """A config of each prefill kernel, and how the work is cut up.

    Attributes:
        by_key: None if every pick goes by query.
        min_sharers: Past `tile_queries`, only the blocks that need a mask go by query.
        item_queries: The most queries that one work item of `by_key` has.
    """

    by_query: str
    by_key: str | None
    tile_queries: int
    min_sharers: int
    item_queries: int
    part_queries: int
    part_heads: int

    def __str__(self) -> str:
        if self.by_key is None:
            return f"by query {self.by_query}"
        return f"by query {self.by_query} from {self.min_sharers} sharers, by key {self.by_key}"


Plan = DecodePlan | PrefillPlan


def choose_plan(problem: AttentionProblem) -> Plan:
    """Returns the plan that is expected to be fastest. The problem must have work to do."""
    return plan_for(library(), gpu_of(problem.q, "q"), AttentionShape.of(problem))


def candidates(problem: AttentionProblem) -> list[Plan]:
    """Returns the plans that are worth timing, that of `choose_plan` first."""
    plans = _plans(library(), gpu_of(problem.q, "q"), AttentionShape.of(problem))
    return list(dict.fromkeys([choose_plan(problem), *plans]))


@functools.lru_cache(maxsize=4096)
def plan_for(lib: Library, device: Device, shape: AttentionShape) -> Plan:
    """Returns what `choose_plan` would on that device, which need not be at hand."""
    if tuned := lib.tuned("sparse_attention", device, shape._asdict(), _plans(lib, device, shape)):
        return tuned
    by_query = _configs(lib, device, BY_QUERY, shape.kv_dtype)[0]
    by_key = _configs(lib, device, BY_KEY, shape.kv_dtype)[0]
    is_short = shape.max_seqlen_q <= _MAX_DECODE_QUERIES
    if is_short and shape.queries >= _SHARING_QUERIES * shape.batch:
        plan = _prefill_plan(shape, by_query, by_key, min_sharers=1)
        tiles = max(shape.batch, shape.queries // plan.tile_queries) * shape.heads_k
        if tiles >= _FULL_GPU * device.sm_count:
            return plan
    ctas = shape.queries * shape.heads_k
    # A decode sums in the order of the picks, which a reverse index doesn't keep.
    if (is_short or ctas <= 2 * device.sm_count) and not shape.from_reverse_index:
        decode = _configs(lib, device, DECODE, shape.kv_dtype)[0]
        return _decode_plans(shape, decode, device.sm_count)[-1]
    return _prefill_plan(shape, by_query, by_key, _min_sharers(shape, by_query))


def _plans(lib: Library, device: Device, shape: AttentionShape) -> Iterator[Plan]:
    if not shape.from_reverse_index:
        for config in _configs(lib, device, DECODE, shape.kv_dtype):
            yield from _decode_plans(shape, config, 4 * device.sm_count)
    by_keys = _configs(lib, device, BY_KEY, shape.kv_dtype)
    for by_query in _configs(lib, device, BY_QUERY, shape.kv_dtype):
        usual, never = _min_sharers(shape, by_query), _tile_queries(shape, by_query) + 1
        for min_sharers in sorted({1, cdiv(usual, 2), usual, (usual + never) // 2, never}):
            yield _prefill_plan(shape, by_query, by_keys[0], min_sharers)
        for by_key in by_keys[1:]:
            yield _prefill_plan(shape, by_query, by_key, usual)


@functools.lru_cache(maxsize=64)
def _configs(lib: Library, device: Device, kernel: str, kv_dtype: str) -> list[Config]:
    return list(lib.configs(kernel, device, kv_dtype=kv_dtype))


def _decode_plans(shape: AttentionShape, config: Config, sm_count: int) -> list[DecodePlan]:
    """Returns a plan for 1, 2, 4, … splits, up to the most whose CTAs all fit on so many SMs."""
    merges_splits = config.hints.get("merges_splits", False)
    fitting = sm_count / (shape.queries * shape.heads_k)
    if not merges_splits:
        fitting *= config.blocks_per_sm or 1
    elif fitting > 2:  # one such CTA keeps an SM's loads in flight, so a second would add nothing
        fitting = max(CLUSTER_SHARE * fitting, 2)
    most = max(min(int(fitting), shape.topk, config.hints.get("max_splits", shape.topk)), 1)
    return [
        DecodePlan(config.name, 2**power, needs_merge=power > 0 and not merges_splits)
        for power in range(most.bit_length())
    ]


def _tile_queries(shape: AttentionShape, by_query: Config) -> int:
    return min(int(by_query.constants["TILE_M"]) // shape.group_size, _MAX_TILE_QUERIES)


def _min_sharers(shape: AttentionShape, by_query: Config) -> int:
    """Returns the fewest queries for which a block is cheaper by query than by key."""
    rows = by_query.hints.get("min_share", 0.5) * by_query.constants["TILE_M"]
    return min(math.ceil(float(rows) / shape.group_size), _tile_queries(shape, by_query) + 1)


def _prefill_plan(
    shape: AttentionShape, by_query: Config, by_key: Config, min_sharers: int
) -> PrefillPlan:
    """Goes by heads before it goes by queries, since each part of the queries reads K and V."""
    index_bytes = shape.heads_k * shape.topk * _INDEX_BYTES + 4 * shape.heads_q
    head_bytes = shape.topk * shape.group_size * PARTIAL_BYTES if min_sharers > 1 else 0
    max_queries = max(WORKSPACE_BYTES // (index_bytes + head_bytes), 1)
    part_queries = cdiv(shape.queries, cdiv(shape.queries, max_queries))
    max_heads = max((WORKSPACE_BYTES // part_queries - index_bytes) // max(head_bytes, 1), 1)
    item_rows = by_key.hints.get("item_tiles", 8) * by_key.constants["TILE_M"]
    return PrefillPlan(
        by_query=by_query.name,
        by_key=by_key.name if min_sharers > 1 else None,
        tile_queries=_tile_queries(shape, by_query),
        min_sharers=min_sharers,
        item_queries=item_rows // shape.group_size,
        part_queries=part_queries,
        part_heads=cdiv(shape.heads_k, cdiv(shape.heads_k, max_heads)),
    )
