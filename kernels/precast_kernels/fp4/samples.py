"""Random FP4 operands, for tests and benchmarks."""

import torch
from torch import Tensor

from precast_kernels.fp4.formats import get_format


def random_fp4(
    shape: tuple[int, ...], fp4_format: str, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Packed values and plain scales for `shape` elements: any codes, at scales from 1/8 to 4."""
    fmt = get_format(fp4_format)

    def random_bytes(low: int, high: int, per_byte: int) -> Tensor:
        size = (*shape[:-1], shape[-1] // per_byte)
        return torch.randint(
            low, high, size, dtype=torch.uint8, generator=generator, device=generator.device
        )

    low, high = (124, 130) if fmt.name == "mxfp4" else (0x20, 0x49)
    return random_bytes(0, 256, 2), random_bytes(low, high, fmt.group).view(fmt.scale_dtype)
