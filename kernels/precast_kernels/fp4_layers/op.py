"""`fp4_linear` and `fp4_moe`, and their torch operators."""

import functools
from typing import Any

from torch import Tensor

import precast
from precast import ArgumentTypeError, ArgumentValueError
from precast_kernels._host.replay import replayed
from precast_kernels._host.validation import check_choice, check_dtype
from precast_kernels.fp4_layers.launches import launch_linear, launch_moe
from precast_kernels.fp4_layers.problem import (
    ACTIVATIONS,
    DTYPES,
    LinearProblem,
    MoeProblem,
    Operand,
    in_kernel_dtype,
    linear_spec,
    loadable,
    moe_spec,
)
from precast_kernels.fp4_layers.weight import Fp4Weight


def fp4_linear(
    x: Tensor, weight: Fp4Weight, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Returns `x @ weight.T + bias`, for FP4 weights and an `x` that is not rounded.

    Sums are fp32, and every run gives the same bits.

    Args:
        x: bf16 or fp16 `[..., K]`. It is copied first, unless its rows are contiguous, evenly
            spaced and aligned to 16 bytes.
        weight: `[N, K]`, from `pack_fp4_weight`.
        bias: `[N]`, in bf16, fp16 or fp32.
        out: Where to write: `[..., N]` in the dtype of `x`. A contiguous one saves a copy.

    Returns:
        `out`, or a new tensor like it.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape or device.
    """
    _check_weight("weight", weight, has_experts=False)
    return _linear(
        x,
        weight._codes,
        weight._scales,
        weight._row_scales,
        bias,
        out,
        weight.fp4_format,
        weight._layout,
        weight._k,
        weight._has_global_scale,
    )


def fp4_moe(
    x: Tensor,
    gate_up: Fp4Weight,
    down: Fp4Weight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "swiglu",
    out: Tensor | None = None,
) -> Tensor:
    """Runs a layer of experts with FP4 weights, for tokens whose experts are already chosen.

    A token gets the sum over its experts of
    `weight · (down(activation(gate_up(x) + gate_up_bias)) + down_bias)`. The host never reads the
    routing, so one CUDA graph serves any. Every run gives the same bits.

    Args:
        x: bf16 or fp16 `[T, H]`.
        gate_up: `[E, 2I, H]`, from `pack_fp4_weight`.
        down: `[E, H, I]`, in the same format.
        topk_ids: Each token's experts, int32 or int64 `[T, topk]`. An id outside 0 to E − 1 adds
            nothing, as for an expert that is on another GPU.
        topk_weights: Float `[T, topk]`.
        gate_up_bias: `[E, 2I]`, in bf16, fp16 or fp32.
        down_bias: `[E, H]`, likewise.
        activation: `"swiglu"` is `silu(gate) · up`, where `gate_up` has I rows of gate and then I
            of up. `"swiglu_oai"` is gpt-oss's `(u + 1) · g · sigmoid(1.702 g)`, where g is an even
            row limited to at most 7, and u the next row limited to ±7.
        out: Where to write: `[T, H]` in the dtype of `x`. It may be `x` itself.

    Returns:
        `out`, or a new tensor like it.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape or device, or the activation is unknown.
    """
    _check_weight("gate_up", gate_up, has_experts=True)
    _check_weight("down", down, has_experts=True)
    _check_pair(gate_up, down)
    return _moe(
        x,
        gate_up._codes,
        gate_up._scales,
        gate_up._row_scales,
        gate_up_bias,
        down._codes,
        down._scales,
        down._row_scales,
        down_bias,
        topk_ids,
        topk_weights,
        out,
        gate_up.fp4_format,
        gate_up._layout,
        activation,
    )


def _may_overwrite_x(
    x: Any, codes: Tensor, scales: Tensor, row_scales: Tensor, bias: Any, out: Any, *rest: Any
) -> bool:
    if not (isinstance(out, Tensor) and isinstance(x, Tensor)):
        return False
    written, read = out.untyped_storage(), x.untyped_storage()
    return -written.nbytes() < written.data_ptr() - read.data_ptr() < read.nbytes()


@functools.partial(replayed, unless=_may_overwrite_x)
def _linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    row_scales: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    *details: Any,
) -> Tensor:
    """Takes the operator's arguments, of which `out` may be None."""
    check_dtype("x", x, DTYPES)
    _check_tensors(bias=bias, out=out)
    if out is None:
        out = x.new_empty(*x.shape[:-1], row_scales.shape[1])
    _fp4_linear(x, codes, scales, row_scales, bias, out, *details)
    return out


@replayed
def _moe(
    x: Tensor,
    gate_up_codes: Tensor,
    gate_up_scales: Tensor,
    gate_up_row_scales: Tensor,
    gate_up_bias: Tensor | None,
    down_codes: Tensor,
    down_scales: Tensor,
    down_row_scales: Tensor,
    down_bias: Tensor | None,
    topk_ids: Tensor,
    topk_weights: Tensor,
    out: Tensor | None,
    fp4_format: str,
    layout: str,
    activation: str,
) -> Tensor:
    """Takes the operator's arguments, of which `out` may be None."""
    check_dtype("x", x, DTYPES)
    check_choice("activation", activation, ACTIVATIONS)
    _check_tensors(
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        out=out,
    )
    if out is None:
        out = x.new_empty(x.shape)
    gate_up = gate_up_codes, gate_up_scales, gate_up_row_scales, gate_up_bias
    down = down_codes, down_scales, down_row_scales, down_bias
    _fp4_moe(x, *gate_up, *down, topk_ids, topk_weights, out, fp4_format, layout, activation)
    return out


def _check_weight(name: str, weight: Fp4Weight, has_experts: bool) -> None:
    if not isinstance(weight, Fp4Weight):
        raise ArgumentTypeError(
            f"{name} must be an Fp4Weight from pack_fp4_weight, not {type(weight).__name__}"
        )
    if weight._has_experts != has_experts:
        wanted = "[E, N, K], with experts" if has_experts else "[N, K], with no experts"
        raise ArgumentValueError(f"{name} must have shape {wanted}, not {list(weight.shape)}")


def _check_pair(gate_up: Fp4Weight, down: Fp4Weight) -> None:
    experts, rows = gate_up._row_scales.shape
    if down._row_scales.shape != (experts, gate_up._k) or rows != 2 * down._k:
        raise ArgumentValueError(
            f"gate_up and down must have shapes [E, 2I, H] and [E, H, I], not "
            f"{list(gate_up.shape)} and {list(down.shape)}"
        )
    if gate_up.fp4_format != down.fp4_format or gate_up._layout != down._layout:
        raise ArgumentValueError(
            f"gate_up and down must have one format and one device, and are {gate_up} and {down}"
        )


def _check_tensors(**arguments: Tensor | None) -> None:
    """Raises on what an operator can't be passed. It makes the other checks itself."""
    for name, value in arguments.items():
        if value is not None and not isinstance(value, Tensor):
            raise ArgumentTypeError(f"{name} must be a tensor, not {type(value).__name__}")


def _fake_linear(x: Tensor, codes: Tensor, scales: Tensor, *rest: Any) -> None:
    linear_spec(x, *rest)


@precast.operator("precast::fp4_linear", fake=_fake_linear, mutates=("out",))
def _fp4_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    row_scales: Tensor,
    bias: Tensor | None,
    out: Tensor,
    fp4_format: str,
    layout: str,
    k: int,
    has_global_scale: bool,
) -> None:
    spec = linear_spec(x, row_scales, bias, out, fp4_format, layout, k, has_global_scale)
    m, n, _, _ = spec.shape
    x = loadable(x if x.dim() == 2 else x.reshape(m, k))
    bias = None if bias is None else in_kernel_dtype(bias, spec.dtype)
    weight = Operand(codes, scales, row_scales, bias)
    # One tile would overwrite rows of x that another has yet to read.
    overlaps = -2 * m * n < out.data_ptr() - x.data_ptr() < 2 * m * x.stride(0)
    if out.is_contiguous() and not overlaps:
        launch_linear(LinearProblem(spec, x, weight, out if out.dim() == 2 else out.view(m, n)))
    else:
        out.copy_(launch_linear(LinearProblem(spec, x, weight, x.new_empty(m, n))).view(out.shape))


def _fake_moe(
    x: Tensor,
    gate_up_codes: Tensor,
    gate_up_scales: Tensor,
    gate_up_row_scales: Tensor,
    gate_up_bias: Tensor | None,
    down_codes: Tensor,
    down_scales: Tensor,
    *rest: Any,
) -> None:
    moe_spec(x, gate_up_row_scales, gate_up_bias, *rest)


@precast.operator("precast::fp4_moe", fake=_fake_moe, mutates=("out",))
def _fp4_moe(
    x: Tensor,
    gate_up_codes: Tensor,
    gate_up_scales: Tensor,
    gate_up_row_scales: Tensor,
    gate_up_bias: Tensor | None,
    down_codes: Tensor,
    down_scales: Tensor,
    down_row_scales: Tensor,
    down_bias: Tensor | None,
    topk_ids: Tensor,
    topk_weights: Tensor,
    out: Tensor,
    fp4_format: str,
    layout: str,
    activation: str,
) -> None:
    spec = moe_spec(
        x,
        gate_up_row_scales,
        gate_up_bias,
        down_row_scales,
        down_bias,
        topk_ids,
        topk_weights,
        out,
        fp4_format,
        layout,
        activation,
    )
    gate_up_bias = None if gate_up_bias is None else in_kernel_dtype(gate_up_bias, spec.dtype)
    down_bias = None if down_bias is None else in_kernel_dtype(down_bias, spec.dtype)
    is_dense = out.is_contiguous() and out.data_ptr() % 16 == 0
    problem = MoeProblem(
        spec,
        loadable(x),
        Operand(gate_up_codes, gate_up_scales, gate_up_row_scales, gate_up_bias),
        Operand(down_codes, down_scales, down_row_scales, down_bias),
        topk_ids.contiguous(),
        in_kernel_dtype(topk_weights, spec.dtype),
        out if is_dense else x.new_empty(x.shape),
    )
    launch_moe(problem)
    if not is_dense:
        out.copy_(problem.out)
