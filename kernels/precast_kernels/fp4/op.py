"""Quantizes, dequantizes and rearranges FP4. On CPU tensors, each runs its reference.

Scales cross the torch operators as bytes, which every part of torch's compiler can handle.
`new_empty` gets its sizes one by one, since torch takes 2 µs longer to parse a tuple.
"""

import math

import torch
from torch import Tensor

import precast
from precast import ArgumentTypeError, ArgumentValueError
from precast_kernels._host.binaries import library
from precast_kernels._host.devices import runs_on_host
from precast_kernels._host.gradients import depending_on
from precast_kernels._host.replay import replayed
from precast_kernels._host.validation import (
    check_dtype,
    check_one_device,
    check_shape,
    dense,
    number_or_tensor,
)
from precast_kernels._host.views import viewed_as
from precast_kernels.fp4 import reference
from precast_kernels.fp4.formats import FORMATS, MXFP4, NVFP4, PACKED_DTYPES, as_bytes, get_format
from precast_kernels.fp4.layouts import Blocked, check_shuffled_shape, shuffled_scales_shape
from precast_kernels.fp4.plan import Conversion

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@replayed
def quantize_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes to MXFP4, in groups of 32 along the last dimension, by the rule of AMD's aiter.

    Values round to the nearest code, ties to even, and saturate at 6 times their scale. A group
    that holds an infinity or a NaN gets a NaN scale and zero codes.

    Args:
        x: bf16, fp16 or fp32 `[..., K]`, with K a multiple of 32, on a GPU or the CPU.

    Returns:
        Packed values, uint8 `[..., K/2]`, and their scales, `float8_e8m0fnu` `[..., K/32]`.

    Raises:
        TypeError: `x` has another dtype.
        ValueError: K is no multiple of 32.
    """
    check_dtype("x", x, FLOATS)
    packed, scales = _quantize(x, MXFP4.name, 1.0, None)
    return packed, depending_on(viewed_as(scales, MXFP4.scale_dtype), x)


@replayed
def quantize_nvfp4(x: Tensor, global_scale: float | Tensor = 1.0) -> tuple[Tensor, Tensor]:
    """Quantizes `x · global_scale` to NVFP4, in groups of 16, in vLLM's order of operations.

    Values round to the nearest code, ties to even, and saturate at 6 times their scale. A group
    that holds a NaN gets a NaN scale and zero codes.

    Args:
        x: bf16, fp16 or fp32 `[..., K]`, with K a multiple of 16, on a GPU or the CPU.
        global_scale: A positive number, or a one-element tensor that the host doesn't wait for.

    Returns:
        Packed values, uint8 `[..., K/2]`, and their scales, `float8_e4m3fn` `[..., K/16]`.

    Raises:
        TypeError: An argument has another dtype.
        ValueError: K is no multiple of 16, or `global_scale` is not one positive, finite number.
    """
    check_dtype("x", x, FLOATS)
    number, tensor = number_or_tensor("global_scale", global_scale)
    if not 0 < number < math.inf:
        raise ArgumentValueError(f"global_scale must be positive and finite, not {number}")
    packed, scales = _quantize(x, NVFP4.name, number, tensor)
    return packed, depending_on(viewed_as(scales, NVFP4.scale_dtype), x)


@replayed
def dequantize_fp4(
    packed: Tensor, scales: Tensor, *, fp4_format: str, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Multiplies each FP4 value by its scale. An NVFP4 global scale is not divided out.

    Args:
        packed: `[..., K/2]` in uint8, int8 or `float4_e2m1fn_x2`, on a GPU or the CPU.
        scales: Plain `[..., K/32]` for MXFP4 or `[..., K/16]` for NVFP4, in that format's scale
            dtype or uint8.
        fp4_format: `"mxfp4"` or `"nvfp4"`.
        dtype: That of the result: bf16, fp16, fp32 or fp64.

    Returns:
        `[..., K]`.

    Raises:
        TypeError: A dtype is wrong.
        ValueError: The format is unknown, or the shapes or devices don't agree.
    """
    check_dtype("packed", packed, PACKED_DTYPES)
    check_dtype("scales", scales, get_format(fp4_format).scale_dtypes)
    if dtype not in FLOATS and dtype != torch.float64:
        raise ArgumentTypeError(f"dtype must be bfloat16, float16, float32 or float64, not {dtype}")
    return depending_on(_dequantize(as_bytes(packed), as_bytes(scales), fp4_format, dtype), scales)


@replayed
def to_blocked(scales: Tensor) -> Tensor:
    """Rearranges plain scales into NVIDIA's blocked layout, as `torch._scaled_mm` takes them.

    Args:
        scales: `[rows, groups]` or `[rows, groups, L]` with any strides, in either format's scale
            dtype or uint8, on a GPU or the CPU.

    Returns:
        A flat tensor of that dtype, with each matrix padded with zeros to 128 rows and 4 groups.

    Raises:
        TypeError: `scales` has another dtype.
        ValueError: `scales` has another number of dimensions.
    """
    check_dtype("scales", scales, (NVFP4.scale_dtype, *MXFP4.scale_dtypes))
    if scales.dim() == 2:
        return block_scales(scales.unsqueeze(0)).flatten()
    check_shape("scales", scales, ("rows", "groups", "L"))
    return block_scales(scales.permute(2, 0, 1)).flatten()


def block_scales(scales: Tensor) -> Tensor:
    """Returns `[batch, rows, groups]` scales of any strides as blocked storage, zero-padded."""
    return depending_on(viewed_as(_block_scales(as_bytes(scales)), scales.dtype), scales)


def shuffle_mxfp4_weight(b_q: Tensor) -> Tensor:
    """Rearranges packed weights into AMD's shuffled layout, which `mxfp4_gemm` takes on every GPU.

    Args:
        b_q: Packed `[N, K/2]`, with N a multiple of 16 and K of 64, on a GPU or the CPU.

    Returns:
        A tensor of the same shape and dtype.

    Raises:
        TypeError: `b_q` is not uint8, int8 or `float4_e2m1fn_x2`.
        ValueError: `b_q` has another shape.
    """
    check_dtype("b_q", b_q, PACKED_DTYPES)
    shuffled = _shuffle_weight(as_bytes(b_q))
    return shuffled if b_q.dtype == torch.uint8 else viewed_as(shuffled, b_q.dtype)


def shuffle_mxfp4_scales(b_scale: Tensor) -> Tensor:
    """Rearranges the weights' scales into AMD's shuffled layout, which `mxfp4_gemm` takes.

    Args:
        b_scale: Plain `[N, K/32]` with any strides, on a GPU or the CPU.

    Returns:
        A matrix of the same dtype, padded with zeros to 256 rows and 8 groups.

    Raises:
        TypeError: `b_scale` is not `float8_e8m0fnu` or uint8.
        ValueError: `b_scale` is no matrix.
    """
    check_dtype("b_scale", b_scale, MXFP4.scale_dtypes)
    return depending_on(viewed_as(_shuffle_scales(as_bytes(b_scale)), b_scale.dtype), b_scale)


def launch(problem: Conversion, plan: str | None = None) -> None:
    """Runs `problem` by one of its `candidates`, or else by the default."""
    kernel, axes, arguments = problem
    library().kernel(kernel, config=plan, **axes)(**arguments)


def _empty_quantized(
    x: Tensor, fp4_format: str, global_scale: float, global_scale_tensor: Tensor | None
) -> tuple[Tensor, Tensor]:
    group = get_format(fp4_format).group
    *outer, k = x.shape or (1,)  # a scalar is no whole group
    if k % group:
        raise ArgumentValueError(
            f"x must have shape [..., K] with K a multiple of {group}, not {list(x.shape)}"
        )
    if global_scale_tensor is not None:
        check_one_device(x=x, global_scale=global_scale_tensor)
    packed = x.new_empty(*outer, k // 2, dtype=torch.uint8)
    return packed, packed.new_empty(*outer, k // group)


@precast.operator("precast::quantize_fp4", fake=_empty_quantized)
def _quantize(
    x: Tensor, fp4_format: str, global_scale: float, global_scale_tensor: Tensor | None
) -> tuple[Tensor, Tensor]:
    packed, scales = _empty_quantized(x, fp4_format, global_scale, global_scale_tensor)
    if runs_on_host(x):
        if fp4_format == MXFP4.name:
            packed, scales = reference.quantize_mxfp4(x)
        else:
            given = global_scale if global_scale_tensor is None else global_scale_tensor
            packed, scales = reference.quantize_nvfp4(x, given)
        return packed.contiguous(), scales.view(torch.uint8).contiguous()
    arguments = {
        "x": dense(x),
        "packed": packed,
        "scales": scales,
        "global_scale_tensor": global_scale_tensor,
        "global_scale": global_scale,
        "groups": scales.numel(),
    }
    launch(Conversion("fp4_quantize", {"fp4_format": fp4_format, "dtype": x.dtype}, arguments))
    return packed, scales


def _empty_dequantized(
    packed: Tensor, scales: Tensor, fp4_format: str, dtype: torch.dtype
) -> Tensor:
    group = get_format(fp4_format).group
    *outer, k_bytes = packed.shape or (1,)  # a scalar is no whole group
    if 2 * k_bytes % group:
        raise ArgumentValueError(
            f"packed must have shape [..., K/2] with K a multiple of {group}, "
            f"not {list(packed.shape)}"
        )
    # Comparing first spares the usual call the slower checks that word the errors.
    scales_shape = (*outer, 2 * k_bytes // group)
    if scales.shape != scales_shape or scales.device != packed.device:
        check_shape("scales", scales, scales_shape)
        check_one_device(packed=packed, scales=scales)
    return packed.new_empty(*outer, 2 * k_bytes, dtype=dtype)


@precast.operator("precast::dequantize_fp4", fake=_empty_dequantized)
def _dequantize(packed: Tensor, scales: Tensor, fp4_format: str, dtype: torch.dtype) -> Tensor:
    out = _empty_dequantized(packed, scales, fp4_format, dtype)
    if runs_on_host(packed):
        values = reference.dequantize_fp4(packed, scales, fp4_format=fp4_format, dtype=dtype)
        return out.copy_(values)
    arguments = {
        "packed": dense(packed),
        "scales": scales.contiguous(),
        "out": out,
        "words": out.numel() // 8,
        "group": FORMATS[fp4_format].group,
    }
    launch(Conversion("fp4_dequantize", {"dtype": dtype}, arguments))
    return out


def _empty_blocked(scales: Tensor) -> Tensor:
    return scales.new_empty(*Blocked(*scales.shape).storage_shape)


@precast.operator("precast::block_scales", fake=_empty_blocked)
def _block_scales(scales: Tensor) -> Tensor:
    if runs_on_host(scales):
        return reference.block_scales(scales)
    blocked = _empty_blocked(scales)
    launch(Conversion("fp4_block_scales", {}, {"scales": scales, "blocked": blocked}))
    return blocked


def _empty_shuffled_weight(b_q: Tensor) -> Tensor:
    check_shuffled_shape("b_q", b_q)
    return b_q.new_empty(*b_q.shape)


@precast.operator("precast::shuffle_mxfp4_weight", fake=_empty_shuffled_weight)
def _shuffle_weight(b_q: Tensor) -> Tensor:
    shuffled = _empty_shuffled_weight(b_q)
    if runs_on_host(b_q):
        return shuffled.copy_(reference.shuffle_mxfp4_weight(b_q))
    launch(Conversion("mxfp4_shuffle_weights", {}, {"packed": dense(b_q), "shuffled": shuffled}))
    return shuffled


def _empty_shuffled_scales(b_scale: Tensor) -> Tensor:
    shape = b_scale.shape
    if len(shape) != 2:
        raise ArgumentValueError(f"b_scale must have shape [N, K/32], not {list(shape)}")
    return b_scale.new_empty(*shuffled_scales_shape(*shape))


@precast.operator("precast::shuffle_mxfp4_scales", fake=_empty_shuffled_scales)
def _shuffle_scales(b_scale: Tensor) -> Tensor:
    shuffled = _empty_shuffled_scales(b_scale)
    if runs_on_host(b_scale):
        return shuffled.copy_(reference.shuffle_mxfp4_scales(b_scale))
    launch(Conversion("mxfp4_shuffle_scales", {}, {"scales": b_scale, "shuffled": shuffled}))
    return shuffled
