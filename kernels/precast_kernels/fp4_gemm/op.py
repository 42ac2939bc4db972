"""The three FP4 GEMMs, their torch operators, and the launch that they share."""

import torch
from torch import Tensor

import precast
from precast_kernels._host.binaries import library
from precast_kernels._host.devices import gpu_of
from precast_kernels._host.gradients import depending_on
from precast_kernels._host.replay import replayed
from precast_kernels._host.validation import check_dtype, check_shape, number_or_tensor
from precast_kernels.fp4.formats import MXFP4, NVFP4, PACKED_DTYPES, as_bytes
from precast_kernels.fp4_gemm.plan import Plan, best_plan, first_pass_bytes, with_small_side_as_m
from precast_kernels.fp4_gemm.problem import (
    GemmProblem,
    fused_problem,
    fused_spec,
    nvfp4_problem,
    prequant_problem,
    prequant_spec,
)


@replayed
def mxfp4_gemm(a: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor) -> Tensor:
    """Quantizes `a` to MXFP4, and multiplies it by the transpose of shuffled MXFP4 weights.

    It stands in for aiter's sequence of quantizing, shuffling and `gemm_a4w4`, on every GPU. Sums
    are fp32, and every run gives the same bits. Each tensor must be contiguous, and start at a
    multiple of 16 bytes.

    Args:
        a: bf16 `[M, K]`, with K a multiple of 64. It is quantized as `quantize_mxfp4` would.
        b_shuffle: `[N, K/2]` from `shuffle_mxfp4_weight`, with N a multiple of 16.
        b_scale_sh: The weights' scales, from `shuffle_mxfp4_scales`.

    Returns:
        bf16 `[M, N]`.

    Raises:
        TypeError: An argument has the wrong dtype.
        ValueError: An argument has the wrong shape, strides, alignment or device.
    """
    check_dtype("a", a, (torch.bfloat16,))
    check_dtype("b_shuffle", b_shuffle, PACKED_DTYPES)
    check_dtype("b_scale_sh", b_scale_sh, MXFP4.scale_dtypes)
    return depending_on(_mxfp4_gemm(a, as_bytes(b_shuffle), as_bytes(b_scale_sh)), b_scale_sh)


@replayed
def mxfp4_gemm_prequant(a_q: Tensor, a_scale: Tensor, b_q: Tensor, b_scale: Tensor) -> Tensor:
    """Multiplies one MXFP4 matrix by the transpose of another, both as `quantize_mxfp4` gives them.

    Sums are fp32, and every run gives the same bits.

    Args:
        a_q: Packed `[M, K/2]`, with K a multiple of 64. Like `b_q`, it must be contiguous, and
            start at a multiple of 16 bytes.
        a_scale: `[M, K/32]`, with any strides.
        b_q: Packed `[N, K/2]`.
        b_scale: `[N, K/32]`, with any strides.

    Returns:
        bf16 `[M, N]`.

    Raises:
        TypeError: An argument has the wrong dtype.
        ValueError: An argument has the wrong shape, strides, alignment or device.
    """
    check_dtype("a_q", a_q, PACKED_DTYPES)
    check_dtype("a_scale", a_scale, MXFP4.scale_dtypes)
    check_dtype("b_q", b_q, PACKED_DTYPES)
    check_dtype("b_scale", b_scale, MXFP4.scale_dtypes)
    out = _mxfp4_gemm_prequant(as_bytes(a_q), as_bytes(a_scale), as_bytes(b_q), as_bytes(b_scale))
    return depending_on(out, a_scale, b_scale)


@replayed
def nvfp4_gemm(
    a: Tensor,
    b: Tensor,
    sfa: Tensor,
    sfb: Tensor,
    out: Tensor | None = None,
    *,
    alpha: float | Tensor = 1.0,
) -> Tensor:
    """Multiplies NVFP4 matrices, or a batch of L: `out[:, :, l] = alpha · A_l · B_lᵀ`.

    Sums are fp32, and every run gives the same bits.

    Args:
        a: Packed `[M, K/2]`, or `[M, K/2, L]` with strides `(K/2, 1, M·K/2)`. K is a multiple of
            64. Like `b`, it must start at a multiple of 16 bytes.
        b: Packed `[N, K/2]` or `[N, K/2, L]`, laid out as `a` is.
        sfa: The scales of `a`. Either plain, `[M, K/16]` or `[M, K/16, L]` with any strides, or
            blocked: flat from `to_blocked`, or in one of the two six-dimensional forms.
        sfb: The scales of `b`, plain or blocked.
        out: Where to write: fp16 or bf16 `[M, N]`, or `[M, N, L]` with strides `(N, 1, M·N)`. It
            then decides N, and `b` and `sfb` may have more rows.
        alpha: A number, or a tensor of one element, which the host doesn't wait for.

    Returns:
        `out`, or a new fp16 tensor of that layout.

    Raises:
        TypeError: An argument has the wrong dtype.
        ValueError: An argument has the wrong shape, strides, alignment or device.
    """
    check_dtype("a", a, PACKED_DTYPES)
    check_dtype("b", b, PACKED_DTYPES)
    check_dtype("sfa", sfa, NVFP4.scale_dtypes)
    check_dtype("sfb", sfb, NVFP4.scale_dtypes)
    if a.dim() not in (2, 3) or b.dim() != a.dim():
        dimensions = ("rows", "K/2") if a.dim() == 2 else ("rows", "K/2", "L")
        check_shape("a", a, dimensions)
        check_shape("b", b, dimensions)
    if out is None:
        m, _, *batch = a.shape
        out = a.new_empty(*batch, m, b.shape[0], dtype=torch.float16)
        if batch:
            out = out.permute(1, 2, 0)
    check_dtype("out", out, (torch.float16, torch.bfloat16))
    number, tensor = number_or_tensor("alpha", alpha)
    _nvfp4_gemm(as_bytes(a), as_bytes(b), as_bytes(sfa), as_bytes(sfb), out, number, tensor)
    return depending_on(out, sfa, sfb)


def launch(problem: GemmProblem, plan: Plan | None = None) -> Tensor:
    """Runs `problem` by one of its `candidates`, or else by the best, and returns its `out`."""
    spec, a, a_scales, b, b_scales, out, alpha, alpha_tensor = problem
    lib, device = library(), gpu_of(out, "the operands")
    if 0 in spec.shape:
        return out.zero_()
    plan = plan or best_plan(lib, device, spec)
    partials = None
    if plan.config.first_pass:
        partials = _first_pass(problem, plan.config.first_pass)
    elif plan.needs_reduce_launch:
        partials = out.new_empty(plan.split_k, out.numel(), dtype=torch.float32)
    gemm = lib.kernel(plan.config.kernel, config=plan.config.name, dtype=spec.out_dtype)
    gemm(
        a=a,
        a_scales=a_scales,
        b=b,
        b_scales=b_scales,
        out=out,
        partials=partials,
        alpha_tensor=alpha_tensor,
        alpha=alpha,
        split_k=plan.split_k,
        a_blocked=spec.a_blocked,
        b_blocked=spec.b_blocked,
    )
    if plan.needs_reduce_launch:
        reduce = lib.kernel("fp4_split_k_reduce", dtype=spec.out_dtype)
        reduce(partials=partials, out=out, alpha_tensor=alpha_tensor, alpha=alpha)
    return out


def _first_pass(problem: GemmProblem, a_format: str) -> Tensor:
    """Returns A in 16 bits, as a two-pass config takes it in place of partial sums."""
    spec, a, a_scales = problem.spec, problem.a, problem.a_scales
    if a_scales is None:
        a = a_scales = a.view(torch.uint8)
    if a.dim() == 2:
        a, a_scales = a[None], a_scales[None]
    scratch = a.new_empty(first_pass_bytes(spec.shape) // 4, dtype=torch.float32)
    first_pass = library().kernel("fp4_gemm_first_pass", a_format=a_format)
    first_pass(a=a, a_scales=a_scales, out=scratch, a_blocked=spec.a_blocked)
    return scratch


def _fake_mxfp4_gemm(a: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor) -> Tensor:
    shape = fused_spec(a, b_shuffle, b_scale_sh).shape
    return a.new_empty(shape.m, shape.n)


@precast.operator("precast::mxfp4_gemm", fake=_fake_mxfp4_gemm)
def _mxfp4_gemm(a: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor) -> Tensor:
    return launch(fused_problem(a, b_shuffle, b_scale_sh))


def _fake_mxfp4_gemm_prequant(a_q: Tensor, a_scale: Tensor, b_q: Tensor, b_scale: Tensor) -> Tensor:
    shape = prequant_spec(a_q, a_scale, b_q, b_scale).shape
    return a_q.new_empty(shape.m, shape.n, dtype=torch.bfloat16)


@precast.operator("precast::mxfp4_gemm_prequant", fake=_fake_mxfp4_gemm_prequant)
def _mxfp4_gemm_prequant(a_q: Tensor, a_scale: Tensor, b_q: Tensor, b_scale: Tensor) -> Tensor:
    problem = prequant_problem(a_q, a_scale, b_q, b_scale)
    launch(with_small_side_as_m(problem))
    return problem.out


@precast.operator("precast::nvfp4_gemm", mutates=("out",))
def _nvfp4_gemm(
    a: Tensor,
    b: Tensor,
    sfa: Tensor,
    sfb: Tensor,
    out: Tensor,
    alpha: float,
    alpha_tensor: Tensor | None,
) -> None:
    launch(with_small_side_as_m(nvfp4_problem(a, b, sfa, sfb, out, alpha, alpha_tensor)))
