"""`sparse_attention`: checks its arguments, allocates and launches."""

import math

import torch
from torch import Tensor

import precast
from precast_kernels._host.binaries import library
from precast_kernels._host.layout_cache import once_per_layout
from precast_kernels._host.replay import replayed
from precast_kernels._host.validation import (
    check_aligned,
    check_offsets,
    check_one_device,
    integer,
    number_or_tensor,
    real,
)
from precast_kernels.sparse_attn.plan import DECODE, DecodePlan, Plan, choose_plan
from precast_kernels.sparse_attn.prefill import launch_prefill
from precast_kernels.sparse_attn.problem import (
    HEAD_DIM,
    KV_DTYPES,
    AttentionProblem,
    Scales,
    check_cache,
    check_finite,
    check_int32,
    check_queries,
    check_topk,
    has_vector_strides,
)


@replayed
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    topk_indices: Tensor,
    *,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    max_seqlen_q: int,
    causal: bool = True,
    softmax_scale: float | None = None,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes attention over the pages that each query picked, for prefill, decode or a mix.

    Query i of a request with Lq queries and Lk keys sees key p if it picked page `p // 128`,
    `p < Lk` and, if causal, `p <= i + Lk - Lq`. A query that sees nothing gets 0, and an LSE of
    -inf, as do the rows past `cu_seqlens_q[-1]`. Every run gives the same bits, the host never
    waits for the GPU, and there is no backward pass.

    Args:
        q: bf16 `[Tq, Hq, 128]`, the requests end to end. Hq is 1, 2, 4, 8 or 16 times Hkv.
        k: bf16 or e4m3 `[P, Hkv, 128, 128]`: page, head, token and channel. Its strides are any
            multiples of 16 bytes, and then 1. A last page's unused tail may hold anything.
        v: Like `k`.
        topk_indices: int32 `[Tq, Hkv, topk]`, with any strides and `topk` up to 32. They are page
            numbers within the request, in any order and with no repeats, or -1.
        cu_seqlens_q: int32 `[B + 1]`, where each request's queries start.
        seq_lens: int32 `[B]`, each request's keys, with its new tokens.
        block_table: int32 `[B, max_pages]`, each request's pages in `k` and `v`. Its unused entries
            may hold anything.
        max_seqlen_q: The most queries in a request. It only chooses the kernels.
        causal: Whether a query sees only the keys up to its own position.
        softmax_scale: Multiplies the logits. The default is 128^−½.
        k_scale: Multiplies `k`: a number, or a tensor of one element.
        v_scale: Multiplies `v`, likewise.
        return_lse: Whether to return the natural log-sum-exp too, float32 `[Tq, Hq]`.
        out: Where to write the result.

    Returns:
        `out`, bf16 with the shape of `q`, or `(out, lse)`.

    Raises:
        ArgumentTypeError: An argument has the wrong type or dtype.
        ArgumentValueError: An argument has the wrong shape, strides, device or value.
        NoArtifact: No installed binaries serve the GPU.
    """
    _check_layouts(q, k, v, topk_indices, cu_seqlens_q, seq_lens, block_table, out)
    max_seqlen_q = integer("max_seqlen_q", max_seqlen_q)
    scale = HEAD_DIM**-0.5 if softmax_scale is None else real("softmax_scale", softmax_scale)
    k_number, k_tensor = number_or_tensor("k_scale", k_scale)
    v_number, v_tensor = number_or_tensor("v_scale", v_scale)
    if out is None:
        out = q.new_empty(q.shape)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    _sparse_attention(
        q,
        k,
        v,
        topk_indices,
        cu_seqlens_q,
        seq_lens,
        block_table,
        out,
        lse,
        max_seqlen_q,
        bool(causal),
        scale * k_number,
        v_number,
        k_tensor,
        v_tensor,
    )
    return out if lse is None else (out, lse)


def launch(problem: AttentionProblem, plan: Plan) -> None:
    """Runs one of `candidates(problem)`, which fills the problem's `out` and `lse`."""
    if isinstance(plan, DecodePlan):
        _launch_decode(problem, plan)
    else:
        launch_prefill(problem, plan)


def attend(problem: AttentionProblem) -> None:
    """Fills the results of any checked problem, by the planner's choice if there is work to do."""
    q, k, out, table = problem.q, problem.k, problem.out, problem.block_table
    if not (q.numel() and k.numel()) or (table is not None and not table.numel()):
        return attend_to_nothing(problem)
    check_aligned(k=k, v=problem.v)
    if not (_have_vector_strides(q, out) and (q.data_ptr() | out.data_ptr()) % 16 == 0):
        copy = q.clone(memory_format=torch.contiguous_format)
        problem = problem._replace(q=copy, out=torch.empty_like(copy))
    launch(problem, choose_plan(problem))
    if problem.out is not out:
        out.copy_(problem.out)


def attend_to_nothing(problem: AttentionProblem) -> None:
    """Fills the results of a problem in which no query has a key."""
    library().device(problem.q, "q")  # a tensor on the CPU is refused all the same
    problem.out.zero_()
    if problem.lse is not None:
        problem.lse.fill_(-math.inf)


def scale_beside(q: Tensor, name: str, scale: Tensor | None) -> Tensor | None:
    """Returns a scale where a kernel can read it. Only a traced call leaves one on the CPU."""
    if scale is None:
        return None
    if scale.is_cpu:
        return scale.to(q.device)
    check_one_device(**{"q": q, name: scale})
    return scale


def _launch_decode(problem: AttentionProblem, plan: DecodePlan) -> None:
    lib, q, scales = library(), problem.q, problem.scales
    queries, heads_q, _ = q.shape
    partial_out = partial_lse = None
    if plan.needs_merge:
        partial_out = q.new_empty((queries, plan.splits, heads_q, HEAD_DIM))
        partial_lse = q.new_empty((queries, plan.splits, heads_q), dtype=torch.float32)
    lib.kernel(DECODE, config=plan.config, kv_dtype=KV_DTYPES[problem.k.dtype])(
        q=q,
        k=problem.k,
        v=problem.v,
        topk_indices=problem.picks,
        cu_seqlens_q=problem.cu_seqlens_q,
        seq_lens=problem.seq_lens,
        block_table=problem.block_table,
        out=problem.out,
        lse=problem.lse,
        partial_out=partial_out,
        partial_lse=partial_lse,
        slots=plan.splits,
        causal=int(problem.causal),
        softmax_scale_log2=scales.softmax_scale_log2,
        out_scale=scales.out_scale,
        k_scale=scales.k_scale,
        v_scale=scales.v_scale,
    )
    if plan.needs_merge:
        lib.kernel("sparse_attn_merge")(
            partial_out=partial_out,
            partial_lse=partial_lse,
            counts=None,
            out=problem.out,
            lse=problem.lse,
            group_size=heads_q // problem.k.shape[1],
        )


@once_per_layout
def _have_vector_strides(q: Tensor, out: Tensor) -> bool:
    return has_vector_strides(q) and has_vector_strides(out)


@once_per_layout
def _check_layouts(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    topk_indices: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    out: Tensor | None,
) -> None:
    check_queries(q, out)
    check_cache(q, k, v, is_paged=True)
    check_int32("topk_indices", topk_indices, (q.shape[0], k.shape[1], "topk"))
    check_topk("the last size of topk_indices", topk_indices.shape[2])
    batch = check_offsets("cu_seqlens_q", cu_seqlens_q)
    check_int32("seq_lens", seq_lens, (batch,))
    check_int32("block_table", block_table, (batch, "max_pages"))
    check_one_device(
        q=q,
        k=k,
        v=v,
        topk_indices=topk_indices,
        cu_seqlens_q=cu_seqlens_q,
        seq_lens=seq_lens,
        block_table=block_table,
        out=out,
    )


@precast.operator("precast::sparse_attention", mutates=("out", "lse"))
def _sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    topk_indices: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    out: Tensor,
    lse: Tensor | None,
    max_seqlen_q: int,
    causal: bool,
    softmax_scale: float,
    out_scale: float,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    # These checks are here because, under `torch.compile`, they would add guards to the graph.
    check_finite("softmax_scale times k_scale", softmax_scale)
    check_finite("v_scale", out_scale)
    k_scale, v_scale = scale_beside(q, "k_scale", k_scale), scale_beside(q, "v_scale", v_scale)
    attend(
        AttentionProblem(
            q=q,
            k=k,
            v=v,
            picks=topk_indices,
            cu_seqlens_q=cu_seqlens_q.contiguous(),
            seq_lens=seq_lens.contiguous(),
            block_table=block_table,
            out=out,
            lse=lse,
            max_seqlen_q=max_seqlen_q,
            causal=causal,
            scales=Scales(softmax_scale, out_scale, k_scale, v_scale),
        )
    )
