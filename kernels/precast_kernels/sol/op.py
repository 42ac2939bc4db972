"""`sol_attn`: checks its arguments, allocates and launches."""

import math
from typing import Any

import torch
from torch import Tensor

import precast
from precast import ArgumentValueError
from precast_kernels._host.arithmetic import cdiv
from precast_kernels._host.binaries import library
from precast_kernels._host.devices import gpu_of
from precast_kernels._host.layout_cache import once_per_layout
from precast_kernels._host.replay import replayed
from precast_kernels._host.validation import (
    INT32_MAX,
    check_choice,
    check_dtype,
    check_one_device,
    check_shape,
    integer,
    real,
)
from precast_kernels.sol.plan import (
    ALIGNMENTS,
    BLOCK,
    GROUP,
    HEAD_DIM,
    LAST_KEYS,
    SolPlan,
    SolProblem,
    alignment_of,
    candidates,
    kernel_name,
)

_LOG2_E = math.log2(math.e)


@replayed
def sol_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    tau: float = 1.0,
    thresh_type: str = "diag",
    kv_splits: int = 1,
    sink_tokens: int = 0,
    sink_start: int | None = None,
    q_offset: int | None = None,
    return_lse: bool = False,
    return_routes: bool = False,
    kv_lens: Tensor | None = None,
    compile_bucket_size: int | None = None,
) -> Any:
    """Computes sparse attention, which is not causal and has no backward pass.

    Each block of 64 queries attends exactly to the blocks of 64 keys that score high for it, and
    to a one-vector summary of every other block.

    Args:
        q: bf16 `[B, Tq, H, 128]`. Any view whose last dimension is contiguous is read in place.
        k: bf16 `[B, T, Hk, 128]`, likewise. Hk divides H, and T is at least Tq.
        v: like `k`.
        scale: multiplies the logits. The default is 128^−½.
        tau: a key block is exact when its score is more than this many standard deviations above
            the mean. `-inf` gives dense attention.
        thresh_type: `"diag"` estimates that deviation as if the keys' dimensions were independent,
            and `"exact"` computes it.
        kv_splits: is accepted, as NVIDIA's function has it, and changes nothing.
        sink_tokens: how many sink tokens there are. A block that holds one is always exact.
        sink_start: the position of the first of them. By default they are the last keys.
        q_offset: the position of the first query among the keys, a multiple of 64. It is required
            when Tq differs from T.
        return_lse: whether to return the log-sum-exp too, float32 `[B, Tq, H]`.
        return_routes: whether to return which key blocks were exact too, as int32
            `[B, cdiv(Tq, 64), H, cdiv(T, 4096), 2]`. Block j is bit `j % 32` of word `j // 32` of
            the last two dimensions.
        kv_lens: int32 `[B]`, for a padded batch. Each sample's result is that of its first so many
            tokens alone, and the others may hold anything. Their rows are 0, with an `lse` of -inf.
            A length outside 0 to T counts as the nearer of those.
        compile_bucket_size: is accepted, as NVIDIA's function has it, and changes nothing.

    Returns:
        `out`, contiguous and with the shape and dtype of `q`. If either of the others is asked
        for, a tuple in the order `(out, lse, routes)`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, stride, device, option or range is wrong.
        precast.NoArtifact: There is no binary for this GPU.
    """
    seqlen_q, seqlen_k = _check_tensors(q, k, v, kv_lens)
    check_choice("thresh_type", thresh_type, ("diag", "exact"))
    integer("kv_splits", kv_splits, least=1)
    scale = HEAD_DIM**-0.5 if scale is None else real("scale", scale)
    tau = real("tau", tau)
    sink_tokens = integer("sink_tokens", sink_tokens, most=seqlen_k)
    if sink_start is None:
        sink_start = seqlen_k - sink_tokens if kv_lens is None else LAST_KEYS
    else:
        sink_start = integer("sink_start", sink_start, most=seqlen_k - sink_tokens)
    q_offset = _check_q_offset(q_offset, seqlen_q, seqlen_k)
    results = _sol_attn(
        q,
        k,
        v,
        scale,
        tau,
        thresh_type,
        sink_start,
        sink_tokens,
        q_offset,
        bool(return_lse),
        bool(return_routes),
        kv_lens,
    )
    return tuple(results) if return_lse or return_routes else results[0]


def launch(problem: SolProblem, plan: SolPlan) -> list[Tensor]:
    """Runs one of `candidates(problem)`. Returns `out`, then `lse` and `routes` if asked for."""
    q, k, v = problem.q, problem.k, problem.v
    batch, seqlen_q, heads_q, _ = q.shape
    _, seqlen_k, heads_k, _ = k.shape
    lib, alignment = library(), plan.alignment
    softmax_scale_log2 = problem.scale * _LOG2_E
    is_padded = problem.kv_lens is not None
    padding = {"bounds": _find_bounds(problem)} if is_padded else {}

    key_means = q.new_empty((batch, cdiv(seqlen_k, BLOCK), heads_k, HEAD_DIM))
    value_sums = torch.empty_like(key_means)
    summarize = lib.kernel(kernel_name("summaries", is_padded), alignment=alignment)
    summarize(k=k, v=v, key_means=key_means, value_sums=value_sums, **padding)

    moments = q.new_empty((batch, heads_k, 2, HEAD_DIM), dtype=torch.float32)
    tiles_claimed = q.new_empty(1, dtype=torch.int32)
    find_moments = lib.kernel(kernel_name("moments", is_padded))
    find_moments(key_means=key_means, moments=moments, tiles_claimed=tiles_claimed, **padding)

    thresholds = moments.new_empty((batch, cdiv(seqlen_q, BLOCK), heads_q))
    find_thresholds = lib.kernel(
        kernel_name("thresholds", is_padded), alignment=alignment, thresh_type=problem.thresh_type
    )
    find_thresholds(
        q=q,
        key_means=key_means,
        moments=moments,
        thresholds=thresholds,
        softmax_scale_log2=softmax_scale_log2,
        tau=problem.tau,
        **padding,
    )

    results = _allocate_results(problem)
    sink_end = problem.sink_start + problem.sink_tokens if problem.sink_tokens else 0
    lib.kernel(kernel_name("attention", is_padded), config=plan.config, alignment=alignment)(
        q=q,
        k=k,
        v=v,
        key_means=key_means,
        value_sums=value_sums,
        thresholds=thresholds,
        out=results[0],
        lse=results[1] if problem.return_lse else None,
        routes=results[-1] if problem.return_routes else None,
        tiles_claimed=tiles_claimed,
        softmax_scale_log2=softmax_scale_log2,
        q_block_offset=problem.q_offset // BLOCK,
        sink_block_begin=problem.sink_start // BLOCK,
        sink_block_end=cdiv(sink_end, BLOCK),
        sms=plan.sms or gpu_of(q, "q").sm_count,
        **padding,
    )
    return results


def _find_bounds(problem: SolProblem) -> Tensor:
    """Returns each sample's lengths and sink blocks, which the kernels read instead."""
    bounds = problem.q.new_empty((problem.q.shape[0], 4), dtype=torch.int32)
    library().kernel("sol_bounds")(
        kv_lens=problem.kv_lens,
        bounds=bounds,
        seqlen_q=problem.q.shape[1],
        seqlen_k=problem.k.shape[1],
        q_offset=problem.q_offset,
        sink_start=problem.sink_start,
        sink_tokens=problem.sink_tokens,
    )
    return bounds


def _allocate_results(problem: SolProblem) -> list[Tensor]:
    q = problem.q
    batch, seqlen_q, heads_q, _ = q.shape
    results = [q.new_empty((batch, seqlen_q, heads_q, HEAD_DIM))]
    if problem.return_lse:
        results.append(q.new_empty((batch, seqlen_q, heads_q), dtype=torch.float32))
    if problem.return_routes:
        groups = cdiv(problem.k.shape[1], GROUP * BLOCK)
        shape = (batch, cdiv(seqlen_q, BLOCK), heads_q, groups, 2)
        results.append(q.new_empty(shape, dtype=torch.int32))
    return results


@precast.operator("precast::sol_attn", fake=lambda *args: _allocate_results(SolProblem(*args)))
def _sol_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    tau: float,
    thresh_type: str,
    sink_start: int,
    sink_tokens: int,
    q_offset: int,
    return_lse: bool,
    return_routes: bool,
    kv_lens: Tensor | None = None,
) -> list[Tensor]:
    # These checks are here because, under `torch.compile`, they would add guards to the graph.
    if not math.isfinite(scale) or math.isnan(tau):
        raise ArgumentValueError(f"scale must be finite and tau a number, not {scale} and {tau}")
    integer("the number of tokens in k", k.shape[1], most=INT32_MAX // 2)
    if kv_lens is not None and alignment_of(q, k, v) < max(ALIGNMENTS):
        q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    problem = SolProblem(
        q=q,
        k=k,
        v=v,
        scale=scale,
        tau=tau,
        thresh_type=thresh_type,
        sink_start=sink_start,
        sink_tokens=sink_tokens,
        q_offset=q_offset,
        return_lse=return_lse,
        return_routes=return_routes,
        kv_lens=kv_lens,
    )
    plan = candidates(problem)[0]
    return launch(problem, plan) if q.numel() else _allocate_results(problem)


@once_per_layout
def _check_tensors(q: Tensor, k: Tensor, v: Tensor, kv_lens: Tensor | None) -> tuple[int, int]:
    """Returns how many queries and keys there are in a batch item."""
    tensors = {"q": q, "k": k, "v": v}
    for name, tensor in tensors.items():
        check_dtype(name, tensor, (torch.bfloat16,))
    check_shape("q", q, ("B", "Tq", "H", HEAD_DIM))
    check_shape("k", k, (q.shape[0], "T", "Hk", HEAD_DIM))
    check_shape("v", v, k.shape)
    for name, tensor in tensors.items():
        if tensor.stride(3) != 1 and tensor.numel():
            raise ArgumentValueError(
                f"{name} must be contiguous in its last dimension; its strides: {tensor.stride()}"
            )
    _, seqlen_q, heads_q, _ = q.shape
    _, seqlen_k, heads_k, _ = k.shape
    if heads_k == 0 or heads_q % heads_k:
        raise ArgumentValueError(f"the {heads_k} heads of k must divide the {heads_q} of q")
    if seqlen_q > seqlen_k:
        raise ArgumentValueError(f"q has {seqlen_q} tokens, more than the {seqlen_k} of k")
    if kv_lens is not None:
        check_dtype("kv_lens", kv_lens, (torch.int32,))
        check_shape("kv_lens", kv_lens, (q.shape[0],))
    check_one_device(q=q, k=k, v=v, kv_lens=kv_lens)
    return seqlen_q, seqlen_k


def _check_q_offset(q_offset: int | None, seqlen_q: int, seqlen_k: int) -> int:
    if q_offset is None:
        if seqlen_q != seqlen_k:
            raise ArgumentValueError(
                f"q_offset is required: q has {seqlen_q} tokens, and k has {seqlen_k}"
            )
        return 0
    q_offset = integer("q_offset", q_offset, most=seqlen_k - seqlen_q)
    if q_offset % BLOCK:
        raise ArgumentValueError(f"q_offset must be a multiple of {BLOCK}, not {q_offset}")
    return q_offset
