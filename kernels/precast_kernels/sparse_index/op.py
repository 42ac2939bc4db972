"""`build_k2q_csr`: checks its input, allocates, and launches its kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

import precast
from precast import ArgumentValueError
from precast_kernels._host.binaries import library
from precast_kernels._host.devices import sm_count
from precast_kernels._host.layout_cache import once_per_layout
from precast_kernels._host.replay import replayed
from precast_kernels._host.validation import (
    INT32_MAX,
    check_contiguous,
    check_dtype,
    check_offsets,
    check_one_device,
    check_shape,
    check_tensor,
    integer,
)
from precast_kernels.sparse_index.plan import CsrProblem, SortPlan, choose_plan, work_sizes
from precast_kernels.sparse_index.sort import NO_TABLES, RowTables, sort_by_row

_INT32 = (torch.int32,)
_MAX_COUNT = INT32_MAX - 2**16  # a kernel's 32-bit index may run a chunk past the end


class Schedule(NamedTuple):
    """The rows of a reverse index, cut into work items for an attention kernel.

    Attributes:
        enabled: Always true.
        target_q_per_cta: The most queries in a work item.
        work_capacity: The most work items that there can be.
        scheduler_metadata: `[work_capacity, 6]`. An item is a head, a row, a start within the row,
            a count of queries, a request and a KV block. Items go by head, row and start.
        work_count: `[1]`, how many of the items are valid.
        qsplit_indices: As `q_indices`, of `query + (slot << 24)`. The slot is how many valid
            indices the query has before this one.
        split_counts: `[Tq, H]`, each query's number of valid indices.
    """

    enabled: bool
    target_q_per_cta: int
    work_capacity: int
    scheduler_metadata: Tensor
    work_count: Tensor
    qsplit_indices: Tensor
    split_counts: Tensor


@replayed
def build_k2q_csr(
    q2k_indices: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    kv_block_size: int,
    *,
    total_k: int | None = None,
    max_seqlen_k: int | None = None,
    max_seqlen_q: int | None = None,
    total_rows: int | None = None,
    qhead_per_kv: int = 1,
    return_schedule: bool = False,
) -> tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Schedule]:
    """Returns, for each block of keys, the queries that selected it, as a CSR matrix.

    A row is one KV block of one request. Rows go by block number and then by request. The result
    is the same on every run, and the host never waits for the GPU.

    Args:
        q2k_indices: int32 `[H, Tq, topK]`, of block numbers within each query's own request. A
            negative one, or one past the request's last block, is dropped, and a repeat is kept.
            It is copied first if it is not contiguous.
        cu_seqlens_q: int32 `[B + 1]`, where each request's queries start.
        cu_seqlens_k: int32 `[B + 1]`, where each request's keys start.
        kv_block_size: The keys in a block.
        total_k: The number of keys in all requests, or more. It is required, but may be 0 if
            `total_rows` is at least the true number of rows.
        max_seqlen_k: Accepted, and not needed.
        max_seqlen_q: The most queries in a request. Only a schedule of over 2²⁴ queries needs it.
        total_rows: R, the number of rows. Later rows are dropped. By default it is the bound
            `(total_k + B * (kv_block_size - 1)) // kv_block_size`.
        qhead_per_kv: The query heads for each KV head, from 1 to 128, which sizes a work item.
        return_schedule: Whether to cut the rows into work items too. It needs `topK <= 128`.

    Returns:
        `row_ptr`, int32 `[H, R + 1]`; `q_indices`, int32 `[H, Tq * topK]`, with each row's queries
        counted within their request and ascending, and then -1; and the `Schedule` if asked for.

    Raises:
        ArgumentTypeError: An argument has the wrong type or dtype.
        ArgumentValueError: An argument has the wrong shape, device or value.
        NoArtifact: No installed binaries serve the GPU.
    """
    batch = _check_layouts(q2k_indices, cu_seqlens_q, cu_seqlens_k)
    if total_k is None:
        raise ArgumentValueError("total_k is required, since the host never reads cu_seqlens_k")
    total_k, kv_block_size = integer("total_k", total_k), integer("kv_block_size", kv_block_size, 1)
    if total_rows is None:
        rows = (total_k + batch * (kv_block_size - 1)) // kv_block_size
    else:
        rows = integer("total_rows", total_rows)
    item_queries = capacity = 0
    if return_schedule:
        _check_schedule_limits(q2k_indices, max_seqlen_q)
        group_size = integer("qhead_per_kv", qhead_per_kv, 1, 128)
        sms = sm_count(q2k_indices.device, "q2k_indices")
        item_queries, capacity = work_sizes(q2k_indices.shape, rows, kv_block_size, group_size, sms)
    row_ptr, q_indices, *schedule = _build(
        q2k_indices,
        cu_seqlens_q,
        cu_seqlens_k,
        kv_block_size,
        total_k,
        rows,
        item_queries,
        capacity,
    )
    if return_schedule:
        return row_ptr, q_indices, Schedule(True, item_queries, capacity, *schedule)
    return row_ptr, q_indices


def launch(problem: CsrProblem, plan: SortPlan) -> list[Tensor]:
    """Runs one of `candidates(problem)`, which must have an index, a request and a row.

    Returns:
        `row_ptr` and `q_indices`, and then the tensors of a `Schedule` if the problem has one.
    """
    results = row_ptr, q_indices, *schedule = _allocate(problem)
    tables = _number_rows(problem)
    if not schedule:
        sort_by_row(problem, plan, tables, row_ptr=row_ptr, q_indices=q_indices)
        return results
    metadata, work_count, qsplit_indices, split_counts = schedule
    sort_by_row(
        problem,
        plan,
        tables,
        row_ptr=row_ptr,
        q_indices=q_indices,
        qsplit_indices=qsplit_indices,
        split_counts=split_counts,
    )
    library().kernel("csr_list_work")(
        row_ptr=row_ptr,
        row_coords=tables.row_coords,
        metadata=metadata,
        work_count=work_count,
        heads=row_ptr.shape[0],
        rows=problem.rows,
        item_queries=problem.item_queries,
    )
    return results


@once_per_layout
def _check_layouts(q2k_indices: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> int:
    """Returns the number of requests."""
    check_dtype("q2k_indices", q2k_indices, _INT32)
    check_shape("q2k_indices", q2k_indices, ("H", "Tq", "topK"))
    batch = check_offsets("cu_seqlens_q", cu_seqlens_q)
    check_contiguous("cu_seqlens_q", cu_seqlens_q)
    check_tensor("cu_seqlens_k", cu_seqlens_k, _INT32, cu_seqlens_q.shape)
    check_one_device(q2k_indices=q2k_indices, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    return batch


def _check_schedule_limits(q2k_indices: Tensor, max_seqlen_q: int | None) -> None:
    """Raises unless a query and its slot fit one entry of `qsplit_indices`."""
    _, longest, topk = q2k_indices.shape
    if max_seqlen_q is not None:
        longest = min(longest, integer("max_seqlen_q", max_seqlen_q))
    if topk > 128 or longest > 2**24:
        raise ArgumentValueError(
            "a schedule takes at most 128 indices a query and 2^24 queries a request, and "
            f"q2k_indices has shape {list(q2k_indices.shape)}; if no request is that long, say so "
            "with max_seqlen_q"
        )


def _allocate(problem: CsrProblem) -> list[Tensor]:
    """Returns the unwritten results, in the order of `launch`."""
    heads, queries, topk = problem.q2k_indices.shape
    empty = problem.q2k_indices.new_empty
    results = [empty(heads, problem.rows + 1), empty(heads, queries * topk)]
    if problem.item_queries > 0:
        metadata, work_count = empty(problem.work_capacity, 6), empty(1)
        results += [metadata, work_count, empty(heads, queries * topk), empty(queries, heads)]
    return results


def _empty_index(problem: CsrProblem) -> list[Tensor]:
    """Returns the results of a problem in which no query has a row."""
    results = _allocate(problem)
    # The values of row_ptr and q_indices, and then of the schedule's tensors.
    for result, value in zip(results, (0, -1, 0, 0, -1, 0), strict=False):
        result.fill_(value)
    return results


def _number_rows(problem: CsrProblem) -> RowTables:
    """Launches the kernel that fills the tables from an index to its row, and returns them."""
    batch = problem.cu_seqlens_q.shape[0] - 1
    if batch == 1:
        return NO_TABLES
    # Either count bounds the whole blocks. A caller who gives `total_rows` may not know the keys.
    table_size = max(problem.total_k // problem.kv_block_size, problem.rows) + batch
    empty = problem.q2k_indices.new_empty
    tables = RowTables(
        request_of=empty(problem.q2k_indices.shape[1]),
        row_table_spans=empty(batch + 1, 2),
        row_table=empty(table_size),
        row_coords=empty(problem.rows, 2) if problem.item_queries else None,
    )
    library().kernel("csr_number_rows")(
        cu_seqlens_q=problem.cu_seqlens_q,
        cu_seqlens_k=problem.cu_seqlens_k,
        request_of=tables.request_of,
        row_table_spans=tables.row_table_spans,
        row_table=tables.row_table,
        row_coords=tables.row_coords,
        batch=batch,
        kv_block_size=problem.kv_block_size,
        rows=problem.rows,
    )
    return tables


@precast.operator("precast::build_k2q_csr", fake=lambda *args: _allocate(CsrProblem(*args)))
def _build(
    picks: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    block_size: int,
    total_k: int,
    rows: int,
    target: int,
    capacity: int,
) -> list[Tensor]:
    """Takes the fields of `CsrProblem`, under the names that exported programs know them by."""
    problem = CsrProblem(
        picks, cu_seqlens_q, cu_seqlens_k, block_size, total_k, rows, target, capacity
    )
    heads, queries, topk = picks.shape
    integer("the number of a head's indices in q2k_indices", queries * topk, most=_MAX_COUNT)
    integer("the number of rows over all heads", heads * (rows + 1), most=_MAX_COUNT)
    if heads * queries * topk * rows == 0 or cu_seqlens_q.shape[0] == 1:
        library().device(picks, "q2k_indices")  # a tensor on the CPU is refused all the same
        return _empty_index(problem)
    return launch(problem, choose_plan(problem))
