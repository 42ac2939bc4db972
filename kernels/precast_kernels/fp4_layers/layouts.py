"""The orders in which the kernels want a weight. Each build in kernels.yaml names one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from precast import Device, Library, drivers
from precast_kernels._host.binaries import library
from precast_kernels.fp4.formats import get_format
from precast_kernels.fp4_gemm import sm90_layout

_SCALE_PADDING_K = 256  # the longest k-tile of the Triton kernels


class Layout(NamedTuple):
    """How plain codes `[E, N, K/2]` and scales `[E, N, groups]` are stored. All are uint8.

    Attributes:
        pack: Takes those and the format's name. Returns new 4-D codes and 3-D scales.
        unpack: Takes what `pack` gave, N, K and the format's name. Returns the plain tensors.
        view_for_swiglu: Takes packed codes, and returns them as the kernel takes them when their
            first half are gate rows and their second half up rows.
    """

    pack: Callable[[Tensor, Tensor, str], tuple[Tensor, Tensor]]
    unpack: Callable[[Tensor, Tensor, int, int, str], tuple[Tensor, Tensor]]
    view_for_swiglu: Callable[[Tensor], Tensor] = lambda codes: codes


def _pack_row_pairs(codes: Tensor, scales: Tensor, fp4_format: str) -> tuple[Tensor, Tensor]:
    """fp4_gemm/impls/weight_only_triton.py describes this layout."""
    _, n, groups = scales.shape
    pairs = pad(codes, (0, 0, 0, n % 2)).contiguous().unflatten(1, (-1, 2))
    padding = -groups % (_SCALE_PADDING_K // get_format(fp4_format).group)
    words = pad(scales, (0, padding)).unflatten(2, (-1, 4))
    return pairs, words.transpose(1, 2).contiguous().flatten(2)


def _unpack_row_pairs(
    codes: Tensor, scales: Tensor, n: int, k: int, fp4_format: str
) -> tuple[Tensor, Tensor]:
    rows = scales.unflatten(2, (n, 4)).transpose(1, 2).flatten(2)
    return codes.flatten(1, 2)[:, :n], rows[:, :, : k // get_format(fp4_format).group]


def _pair_gate_with_up(codes: Tensor) -> Tensor:
    _, pairs, _, row_bytes = shape = codes.shape
    return codes.as_strided(shape, (2 * pairs * row_bytes, row_bytes, pairs * row_bytes, 1))


LAYOUTS = {
    "row_pairs": Layout(_pack_row_pairs, _unpack_row_pairs, _pair_gate_with_up),
    "sm90_blocks": Layout(sm90_layout.pack, sm90_layout.unpack),
}


def layout_of_gpu(lib: Library, gpu: Device) -> str:
    """Returns the name of the layout that a GPU's kernels take."""
    config = lib.configs("fp4_linear", gpu, fp4_format="mxfp4", dtype="bf16")[0]
    return str(config.hints["layout"])


def layout_for(device: torch.device) -> str:
    """Returns the name of the layout for a weight on `device`. With no GPU, any would do."""
    if device.type == "meta" or (device.type == "cpu" and not drivers.simulating()):
        return "row_pairs"
    return layout_of_gpu(library(), library().device(device, "the weight"))
