"""Launches the kernels of a prefill, a part at a time. plan.py says how it works, and why."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from precast_kernels._host.arithmetic import cdiv
from precast_kernels._host.binaries import library
from precast_kernels._host.devices import gpu_of
from precast_kernels.sparse_attn.plan import BY_KEY, BY_QUERY, PARTIAL_BYTES, PrefillPlan
from precast_kernels.sparse_attn.problem import (
    HEAD_DIM,
    KV_DTYPES,
    PAGE,
    AttentionProblem,
    ReverseIndex,
)
from precast_kernels.sparse_index import plan as csr_plan
from precast_kernels.sparse_index.sort import NO_TABLES, sort_by_row

_MASKED_BLOCKS = 2  # the most of a tile's blocks in which some query's keys end


class _Deferred(NamedTuple):
    """The picks of a part that go by key, as impls/route.cu leaves them."""

    rows: Tensor
    row_coords: Tensor
    sort_bounds: Tensor


def launch_prefill(problem: AttentionProblem, plan: PrefillPlan) -> None:
    """Fills the problem's `out`, and its `lse` if it has one."""
    picks, queries = problem.picks, problem.q.shape[0]
    row_coords = None if isinstance(picks, Tensor) else _number_rows(problem, picks)
    for first in range(0, queries, plan.part_queries):
        span = slice(first, min(first + plan.part_queries, queries))
        part = problem
        if plan.part_queries < queries:
            lse = None if problem.lse is None else problem.lse[span]
            part = problem._replace(q=problem.q[span], out=problem.out[span], lse=lse)
        if isinstance(picks, Tensor):
            _launch_part(part, plan, picks[span], first)
        else:
            _launch_part(part, plan, _list_picks(part, picks, row_coords, first), first)


def _number_rows(problem: AttentionProblem, index: ReverseIndex) -> Tensor:
    """Returns the request and the block of each row of the caller's index."""
    batch, rows = problem.cu_seqlens_q.shape[0] - 1, index.row_ptr.shape[1] - 1
    empty = index.row_ptr.new_empty
    row_coords = empty(rows, 2)
    library().kernel("csr_number_rows")(
        cu_seqlens_q=problem.cu_seqlens_q,
        cu_seqlens_k=problem.cu_seqlens_k,
        request_of=empty(1),  # this and the next two serve only the sort
        row_table_spans=empty(batch + 1, 2),
        row_table=empty(1),
        row_coords=row_coords,
        batch=batch,
        kv_block_size=PAGE,
        rows=rows,
    )
    return row_coords


def _list_picks(
    part: AttentionProblem, index: ReverseIndex, row_coords: Tensor | None, first_query: int
) -> Tensor:
    """Returns the part's `topk_indices`, in any order."""
    picks = index.row_ptr.new_full((part.q.shape[0], part.k.shape[1], index.topk + 1), -1)
    library().kernel("sparse_attn_list_picks")(
        row_ptr=index.row_ptr,
        q_indices=index.q_indices,
        row_coords=row_coords,
        cu_seqlens_q=part.cu_seqlens_q,
        picks=picks,
        batch=part.cu_seqlens_q.shape[0] - 1,
        first_query=first_query,
    )
    return picks[..., :-1]


def _launch_part(
    part: AttentionProblem, plan: PrefillPlan, topk_indices: Tensor, first_query: int
) -> None:
    """Takes a problem whose `q`, `out` and `lse` begin at `first_query` of the batch."""
    lib, q, scales = library(), part.q, part.scales
    queries, heads_k, topk = topk_indices.shape
    pages, _, tokens, _ = part.k.shape
    batch, empty = part.cu_seqlens_q.shape[0] - 1, topk_indices.new_empty
    tile_count = queries // plan.tile_queries + batch + 1
    max_blocks = plan.tile_queries * topk // plan.min_sharers + _MASKED_BLOCKS
    tiles, tile_blocks = empty(heads_k, tile_count, 8), empty(heads_k, tile_count, max_blocks, 4)
    deferred, lse = None, part.lse
    if plan.by_key is not None:
        # Rows go by page or by the table, whichever makes the sort's keys shorter.
        table = part.block_table
        rows = cdiv(tokens, PAGE) if table is None else min(pages, table.numel())
        deferred = _Deferred(empty(heads_k, queries, topk), empty(rows, 2), empty(2, 2))
        if lse is None:
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)

    lib.kernel("sparse_attn_route")(
        topk_indices=topk_indices,
        cu_seqlens_q=part.cu_seqlens_q,
        seq_lens=part.seq_lens,
        cu_seqlens_k=part.cu_seqlens_k,
        block_table=part.block_table,
        tiles=tiles,
        tile_blocks=tile_blocks,
        deferred=deferred.rows if deferred else None,
        row_coords=deferred.row_coords if deferred else None,
        sort_bounds=deferred.sort_bounds if deferred else None,
        batch=batch,
        first_query=first_query,
        pages=pages,
        tokens=tokens,
        causal=int(part.causal),
        tile_queries=plan.tile_queries,
        min_sharers=plan.min_sharers,
    )
    lib.kernel(BY_QUERY, config=plan.by_query, kv_dtype=KV_DTYPES[part.k.dtype])(
        q=q,
        k=part.k,
        v=part.v,
        tiles=tiles,
        tile_blocks=tile_blocks,
        out=part.out,
        lse=lse,
        sms=gpu_of(q, "q").sm_count,
        softmax_scale_log2=scales.softmax_scale_log2,
        out_scale=scales.out_scale,
        k_scale=scales.k_scale,
        v_scale=scales.v_scale,
    )
    if deferred and lse is not None:
        _attend_by_key(part, plan, deferred, lse)


def _attend_by_key(
    part: AttentionProblem, plan: PrefillPlan, deferred: _Deferred, lse: Tensor
) -> None:
    """Sorts the deferred picks by block, attends to them, and merges that into `out` and `lse`."""
    lib, scales, empty = library(), part.scales, deferred.rows.new_empty
    heads_k, queries, topk = deferred.rows.shape
    rows, picks = deferred.row_coords.shape[0], queries * topk
    group_size = part.q.shape[1] // heads_k
    cu_queries, cu_rows = deferred.sort_bounds
    sort = csr_plan.CsrProblem(
        q2k_indices=deferred.rows,
        cu_seqlens_q=cu_queries,
        cu_seqlens_k=cu_rows,
        kv_block_size=1,
        total_k=rows,
        rows=rows,
        item_queries=plan.item_queries,
    )
    row_ptr, entries = empty(heads_k, rows + 1), empty(heads_k, picks)
    counts = empty(queries, heads_k)
    sort_by_row(
        sort,
        csr_plan.choose_plan(sort),
        NO_TABLES,
        row_ptr=row_ptr,
        q_indices=empty(heads_k, picks),
        qsplit_indices=entries,
        split_counts=counts,
    )

    work_items = empty(plan.part_heads * (min(rows, picks) + picks // plan.item_queries), 6)
    work_count, workspace = empty(1), part.workspace
    if workspace is None:
        size = queries * topk * plan.part_heads * group_size * PARTIAL_BYTES
        workspace = empty(size, dtype=torch.uint8)
    for first in range(0, heads_k, plan.part_heads):
        count = min(plan.part_heads, heads_k - first)
        of_k = slice(first, first + count)
        of_q = slice(first * group_size, (first + count) * group_size)
        partial_out, partial_lse = _partials_in(workspace, (queries, topk, count * group_size))
        heads_row_ptr = row_ptr[of_k]
        lib.kernel("csr_list_work")(
            row_ptr=heads_row_ptr,
            row_coords=deferred.row_coords,
            metadata=work_items,
            work_count=work_count,
            heads=count,
            rows=rows,
            item_queries=plan.item_queries,
        )
        lib.kernel(BY_KEY, config=plan.by_key, kv_dtype=KV_DTYPES[part.k.dtype])(
            q=part.q[:, of_q],
            k=part.k[:, of_k],
            v=part.v[:, of_k],
            row_ptr=heads_row_ptr,
            entries=entries[of_k],
            work_items=work_items,
            work_count=work_count,
            partial_out=partial_out,
            partial_lse=partial_lse,
            sms=gpu_of(part.q, "q").sm_count,
            softmax_scale_log2=scales.softmax_scale_log2,
            out_scale=scales.out_scale,
            k_scale=scales.k_scale,
            v_scale=scales.v_scale,
        )
        lib.kernel("sparse_attn_merge")(
            partial_out=partial_out,
            partial_lse=partial_lse,
            counts=counts[:, of_k],
            out=part.out[:, of_q],
            lse=lse[:, of_q],
            group_size=group_size,
        )


def _partials_in(workspace: Tensor, shape: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
    """Returns the start of the bytes as partial results and their LSEs, of that shape."""
    rows = math.prod(shape)
    out_bytes = rows * 2 * HEAD_DIM
    partial_out = workspace[:out_bytes].view(torch.bfloat16).view(*shape, HEAD_DIM)
    return partial_out, workspace[out_bytes : rows * PARTIAL_BYTES].view(torch.float32).view(shape)
