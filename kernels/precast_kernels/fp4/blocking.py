"""Puts scales into the blocked layout, on the GPU."""

import torch
from torch import Tensor

from precast_kernels.binaries import library
from precast_kernels.fp4.layouts import Blocked


def block_scales(scales: Tensor) -> Tensor:
    """`[planes, rows, groups]` of any strides, to blocked storage with zero padding."""
    planes, rows, groups = scales.shape
    shape = Blocked(planes, rows, groups).storage_shape
    storage = torch.empty(shape, dtype=scales.dtype, device=scales.device)
    library().kernel("fp4_block_scales")(scales, storage)
    return storage
