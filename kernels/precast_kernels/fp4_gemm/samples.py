"""Random arguments of the products, for tests and benchmarks."""

import torch
from torch import Tensor

from precast_kernels.fp4 import reference
from precast_kernels.fp4.samples import random_fp4

Device = torch.device | str


def prequant_arguments(m: int, n: int, k: int, device: Device) -> tuple[Tensor, ...]:
    generator = torch.Generator(device).manual_seed(m + n + k)
    return *random_fp4((m, k), "mxfp4", generator), *random_fp4((n, k), "mxfp4", generator)


def fused_arguments(m: int, n: int, k: int, device: Device) -> tuple[Tensor, ...]:
    """The padding of the scales is NaN."""
    generator = torch.Generator(device).manual_seed(m + n + k)
    a = torch.randn(m, k, generator=generator, device=device).bfloat16()
    b_q, b_scale = random_fp4((n, k), "mxfp4", generator)
    scales = reference.shuffle_mxfp4_scales(b_scale).view(torch.uint8)
    scales = scales.masked_fill(scales == 0, 255).view(b_scale.dtype)
    return a, reference.shuffle_mxfp4_weight(b_q), scales


def nvfp4_arguments(m: int, n: int, k: int, planes: int, device: Device) -> tuple[Tensor, ...]:
    generator = torch.Generator(device).manual_seed(m + n + k)
    (a, sfa), (b, sfb) = (random_fp4((planes, rows, k), "nvfp4", generator) for rows in (m, n))
    return tuple(tensor.permute(1, 2, 0) for tensor in (a, b, sfa, sfb))
