"""The FP4 formats and layouts in plain torch, for any device."""

import torch
from torch import Tensor

from precast_kernels.fp4.formats import get_format
from precast_kernels.fp4.layouts import Blocked

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dequantize_fp4(
    packed: Tensor, scales: Tensor, *, fp4_format: str, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    fmt = get_format(fp4_format)
    exact = torch.float64 if dtype == torch.float64 else torch.float32
    table = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=exact, device=packed.device)
    data = packed.view(torch.uint8).int()
    values = table[torch.stack([data & 15, data >> 4], dim=-1)]
    factors = scales.view(fmt.scale_dtype).float().to(exact)
    return (values.reshape(*scales.shape, fmt.group) * factors[..., None]).flatten(-2).to(dtype)


def block_scales(scales: Tensor) -> Tensor:
    """`[planes, rows, groups]` to blocked storage."""
    planes, rows, groups = scales.shape
    _, row_tiles, group_tiles, *_ = Blocked(planes, rows, groups).storage_shape
    padded = scales.new_zeros((planes, row_tiles * 128, group_tiles * 4), dtype=torch.uint8)
    padded[:, :rows, :groups] = scales.view(torch.uint8)
    tiles = padded.view(planes, row_tiles, 4, 32, group_tiles, 4)
    return tiles.permute(0, 1, 4, 3, 2, 5).contiguous().view(scales.dtype)


def unblock_scales(blocked: Tensor, layout: Blocked) -> Tensor:
    """Either blocked form to `[planes, rows, groups]`."""
    storage = blocked.view(torch.uint8).as_strided(layout.storage_shape, layout.storage_stride)
    padded = storage.permute(0, 1, 4, 3, 2, 5).flatten(4).flatten(1, 3)
    return padded[:, : layout.rows, : layout.groups].view(blocked.dtype)
