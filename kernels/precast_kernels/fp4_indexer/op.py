"""`fp4_indexer_block_scores`: checks its arguments, allocates and launches."""

import torch
from torch import Tensor

import precast
from precast import ArgumentValueError
from precast_kernels._host.arithmetic import cdiv
from precast_kernels._host.binaries import library
from precast_kernels._host.gradients import depending_on
from precast_kernels._host.layout_cache import once_per_layout
from precast_kernels._host.replay import replayed
from precast_kernels._host.validation import (
    INT32_MAX,
    check_choice,
    check_contiguous,
    check_dtype,
    check_offsets,
    check_one_device,
    check_tensor,
    integer,
)
from precast_kernels.fp4.formats import PACKED_DTYPES, Format, as_bytes, get_format
from precast_kernels.fp4.layouts import Blocked
from precast_kernels.fp4_indexer.persistent import PersistentPlan, fill_tokens
from precast_kernels.fp4_indexer.plan import Plan, choose_plan
from precast_kernels.fp4_indexer.problem import HEAD_DIM, PAGE, PRECISIONS, IndexerProblem
from precast_kernels.fp4_indexer.scales import fp4_indexer_reorder_scales_for_mma_cute

_INT32 = (torch.int32,)


@replayed
def fp4_indexer_block_scores(
    q_fp4: Tensor,
    k_fp4: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cu_page_offsets: Tensor,
    *,
    max_seqlen_q: int,
    max_seqlen_k: int,
    kv_indices: Tensor,
    fp4_format: str,
    causal: bool = False,
    qo_offset: Tensor | None = None,
    scale_layout: str = "preordered_mma",
    precision: str = "default",
) -> Tensor:
    """Scores each 128-token page of a KV cache for each query, by its largest dot product.

    Tensors are contiguous, apart from the view of blocked scales. Values and blocked scales start
    at a multiple of 16 bytes. The host never reads the index tensors, so it trusts them.

    Args:
        q_fp4: packed FP4 `[Tq, Hq, 64]`, the queries of all B requests, end to end.
        k_fp4: packed FP4 `[P, Hk, 128, 64]`, the pool of pages. Hk divides Hq.
        q_scale: the queries' scales, in `scale_layout`.
        k_scale: the keys' scales, likewise.
        cu_seqlens_q: int32 `[B + 1]`, the prefix sums of the requests' numbers of queries.
        cu_seqlens_k: the same, of keys.
        cu_page_offsets: the same, of pages.
        max_seqlen_q: at least the largest number of queries in a request.
        max_seqlen_k: at least the largest number of keys in a request.
        kv_indices: int32. Page j of request b is `k_fp4[kv_indices[cu_page_offsets[b] + j]]`.
        fp4_format: `"mxfp4"`, with G = 4 scales a token and head, or `"nvfp4"`, with G = 8.
        causal: whether query i of a request sees only the keys up to i + offset.
        qo_offset: int32 `[B]`, each request's offset, only with `causal`. The default is its number
            of keys less its number of queries.
        scale_layout: `"public"` for `[Tq, Hq, G]` and `[P, Hk, 128, G]`, or `"preordered_mma"` for
            what `fp4_indexer_reorder_scales_for_mma_cute` makes of those.
        precision: `"fp8"` lets an MXFP4 prefill on Hopper use the FP8 tensor cores, whose coarser
            sums may be off by 2e-3 of the largest score, and not 1e-3. Within a query, and within a
            page, the scales of nonzero groups must then be within 2^26 of each other. It changes
            no other call.

    Returns:
        float32 `[Hq, cdiv(max_seqlen_k, 128), Tq]`, with no softmax scale. A score is −inf where
        the query sees no key of the page. Otherwise it is NaN if the query, or a key that it sees
        there, has a NaN scale. Scores are accurate for NVFP4 scales that are not negative, and for
        MXFP4 scales from 2^−126 to 2^125 whose products, query by key, are from 2^−100 to 2^114.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, layout, alignment, device or option is wrong.
        precast.NoArtifact: There is no binary for this GPU.
    """
    causal = bool(causal)
    _check_layouts(
        q_fp4,
        k_fp4,
        q_scale,
        k_scale,
        cu_seqlens_q,
        cu_seqlens_k,
        cu_page_offsets,
        kv_indices,
        qo_offset,
        fp4_format,
        scale_layout,
    )
    check_choice("precision", precision, PRECISIONS)
    if qo_offset is not None and not causal:
        raise ArgumentValueError("qo_offset needs causal=True")
    max_seqlen_q = integer("max_seqlen_q", max_seqlen_q)
    max_seqlen_k = integer("max_seqlen_k", max_seqlen_k, most=INT32_MAX // 2)
    if scale_layout == "public":
        q_scale, k_scale = fp4_indexer_reorder_scales_for_mma_cute(
            q_scale, k_scale, fp4_format=fp4_format
        )
    scores = _block_scores(
        as_bytes(q_fp4),
        as_bytes(k_fp4),
        as_bytes(q_scale),
        as_bytes(k_scale),
        cu_seqlens_q,
        cu_seqlens_k,
        cu_page_offsets,
        kv_indices,
        qo_offset,
        max_seqlen_q,
        max_seqlen_k,
        fp4_format,
        causal,
        precision,
    )
    return depending_on(scores, q_scale, k_scale)


def launch(problem: IndexerProblem, plan: Plan) -> Tensor:
    """Runs one of `candidates(problem)`, and returns the scores."""
    scores = _allocate_scores(problem)
    if isinstance(plan, PersistentPlan):
        axes = {}
        schedule = {
            "causal": int(problem.causal),
            "start_cost": plan.start_cost,
            "fill_tokens": fill_tokens(scores.shape[2]),
            "ctas": plan.ctas,
        }
    else:
        axes = {"causal": problem.causal, "compact_schedule": plan.compact_schedule}
        schedule = {
            "query_tiles": plan.tiling.query_tiles,
            "pages_per_split": plan.pages_per_split,
            "work_tiles": plan.work_tiles,
        }
    kernel = library().kernel(
        plan.kernel, config=plan.config, fp4_format=problem.fp4_format, **axes
    )
    kernel(
        q_fp4=problem.q_fp4,
        k_fp4=problem.k_fp4,
        q_scale=problem.q_scale,
        k_scale=problem.k_scale,
        scores=scores,
        cu_seqlens_q=problem.cu_seqlens_q,
        cu_seqlens_k=problem.cu_seqlens_k,
        cu_page_offsets=problem.cu_page_offsets,
        kv_indices=problem.kv_indices,
        qo_offset=problem.qo_offset,
        batch=problem.cu_seqlens_q.numel() - 1,
        max_seqlen_k=problem.max_seqlen_k,
        tile_queries=plan.tiling.tile_queries,
        tile_heads=plan.tiling.tile_heads,
        **schedule,
    )
    return scores


def _allocate_scores(problem: IndexerProblem) -> Tensor:
    total_q, heads_q, _ = problem.q_fp4.shape
    shape = (heads_q, cdiv(problem.max_seqlen_k, PAGE), total_q)
    return problem.q_fp4.new_empty(shape, dtype=torch.float32)


@precast.operator(
    "precast::fp4_indexer_block_scores", fake=lambda *args: _allocate_scores(IndexerProblem(*args))
)
def _block_scores(
    q_fp4: Tensor,
    k_fp4: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cu_page_offsets: Tensor,
    kv_indices: Tensor,
    qo_offset: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    fp4_format: str,
    causal: bool,
    precision: str = "default",
) -> Tensor:
    problem = IndexerProblem(
        q_fp4,
        k_fp4,
        q_scale,
        k_scale,
        cu_seqlens_q,
        cu_seqlens_k,
        cu_page_offsets,
        kv_indices,
        qo_offset,
        max_seqlen_q,
        max_seqlen_k,
        fp4_format,
        causal,
        precision,
    )
    if q_fp4.numel() and k_fp4.numel() and max_seqlen_k and cu_seqlens_q.numel() > 1:
        return launch(problem, choose_plan(problem))
    library().device(q_fp4, "q_fp4")  # a tensor that is on no GPU is refused all the same
    return _allocate_scores(problem).fill_(-torch.inf)


@once_per_layout
def _check_layouts(
    q_fp4: Tensor,
    k_fp4: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cu_page_offsets: Tensor,
    kv_indices: Tensor,
    qo_offset: Tensor | None,
    fp4_format: str,
    scale_layout: str,
) -> None:
    _check_operands(q_fp4, k_fp4, q_scale, k_scale, get_format(fp4_format), scale_layout)
    batch = check_offsets("cu_seqlens_q", cu_seqlens_q)
    check_contiguous("cu_seqlens_q", cu_seqlens_q)
    check_tensor("cu_seqlens_k", cu_seqlens_k, _INT32, (batch + 1,))
    check_tensor("cu_page_offsets", cu_page_offsets, _INT32, (batch + 1,))
    check_tensor("kv_indices", kv_indices, _INT32, ("pages",))
    if qo_offset is not None:
        check_tensor("qo_offset", qo_offset, _INT32, (batch,))
    check_one_device(
        q_fp4=q_fp4,
        k_fp4=k_fp4,
        q_scale=q_scale,
        k_scale=k_scale,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        cu_page_offsets=cu_page_offsets,
        kv_indices=kv_indices,
        qo_offset=qo_offset,
    )


def _check_operands(
    q_fp4: Tensor, k_fp4: Tensor, q_scale: Tensor, k_scale: Tensor, fmt: Format, scale_layout: str
) -> None:
    check_choice("scale_layout", scale_layout, ("public", "preordered_mma"))
    check_tensor("q_fp4", q_fp4, PACKED_DTYPES, ("Tq", "Hq", HEAD_DIM // 2))
    check_tensor("k_fp4", k_fp4, PACKED_DTYPES, ("P", "Hk", PAGE, HEAD_DIM // 2))
    total_q, heads_q, _ = q_fp4.shape
    pages, heads_k, _, _ = k_fp4.shape
    if heads_k == 0 or heads_q % heads_k:
        raise ArgumentValueError(
            f"the {heads_k} heads of k_fp4 must divide the {heads_q} heads of q_fp4"
        )
    groups = HEAD_DIM // fmt.group
    if scale_layout == "public":
        check_tensor("q_scale", q_scale, fmt.scale_dtypes, (total_q, heads_q, groups))
        check_tensor("k_scale", k_scale, fmt.scale_dtypes, (pages, heads_k, PAGE, groups))
    else:
        check_dtype("q_scale", q_scale, fmt.scale_dtypes)
        check_dtype("k_scale", k_scale, fmt.scale_dtypes)
        Blocked(heads_q, total_q, groups).check("q_scale", q_scale)
        Blocked(pages * heads_k, PAGE, groups).check("k_scale", k_scale)
