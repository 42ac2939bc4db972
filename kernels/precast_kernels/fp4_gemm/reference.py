"""The FP4 products in plain torch, for any device. Each is the float64 product, unrounded."""

import torch
from torch import Tensor

from precast_kernels.fp4 import reference as fp4
from precast_kernels.fp4.layouts import Blocked


def _widen(packed: Tensor, scales: Tensor, fp4_format: str) -> Tensor:
    return fp4.dequantize_fp4(packed, scales, fp4_format=fp4_format, dtype=torch.float64)


def mxfp4_gemm(a: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor) -> Tensor:
    return mxfp4_gemm_prequant(*fp4.quantize_mxfp4(a), *fp4.unshuffle_mxfp4(b_shuffle, b_scale_sh))


def mxfp4_gemm_prequant(a_q: Tensor, a_scale: Tensor, b_q: Tensor, b_scale: Tensor) -> Tensor:
    return _widen(a_q, a_scale, "mxfp4") @ _widen(b_q, b_scale, "mxfp4").T


def nvfp4_gemm(
    a: Tensor,
    b: Tensor,
    sfa: Tensor,
    sfb: Tensor,
    out: Tensor | None = None,
    *,
    alpha: float | Tensor = 1.0,
) -> Tensor:
    """`out` only says how many rows of `b` count."""
    columns = b.shape[0] if out is None else out.shape[1]
    product = alpha * (_planes(a, sfa, a.shape[0]) @ _planes(b, sfb, columns).mT)
    return product[0] if a.dim() == 2 else product.permute(1, 2, 0)


def _planes(packed: Tensor, scales: Tensor, rows: int) -> Tensor:
    """`[L, rows, K]`."""
    packed = torch.atleast_3d(packed.view(torch.uint8)).permute(2, 0, 1)
    planes, _, width = packed.shape
    if scales.dim() in (2, 3):
        scales = torch.atleast_3d(scales).permute(2, 0, 1)
    else:
        padded_rows = scales.numel() // (planes * width // 8)
        scales = fp4.unblock_scales(scales, Blocked(planes, padded_rows, width // 8))
    return _widen(packed[:, :rows], scales[:, :rows], "nvfp4")


def assert_agrees(result: Tensor, exact: Tensor) -> None:
    """Each element is within the result type's precision, plus 1e-4 of the largest."""
    largest = exact.nan_to_num(0).abs().max().item() if exact.numel() else 0
    rtol = 2**-10 if result.dtype == torch.float16 else 2**-7
    torch.testing.assert_close(
        result.double(), exact, rtol=rtol, atol=1e-4 * largest, equal_nan=True
    )
