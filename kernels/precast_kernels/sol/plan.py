"""Describes a call of Sol-Attn, and chooses the binaries that serve it."""

import functools
import math
from typing import NamedTuple

from torch import Tensor

from precast import Device, Library
from precast_kernels._host.binaries import library
from precast_kernels._host.devices import gpu_of
from precast_kernels._host.layout_cache import once_per_layout

BLOCK = 64  # tokens in a block of queries or keys
GROUP = 64  # key blocks that are routed at once
HEAD_DIM = 128

ALIGNMENTS = (16, 2)  # in bytes: what TMA and vector loads need, and what any bf16 tensor has
LAST_KEYS = -1  # a `sink_start` that, with `kv_lens`, makes the sinks each sample's last keys


class SolProblem(NamedTuple):
    """The arguments of `torch.ops.precast.sol_attn`, in order. See `sol_attn`."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float = HEAD_DIM**-0.5
    tau: float = 1.0
    thresh_type: str = "diag"
    sink_start: int = 0
    sink_tokens: int = 0
    q_offset: int = 0
    return_lse: bool = False
    return_routes: bool = False
    kv_lens: Tensor | None = None


class SolPlan(NamedTuple):
    """The `alignment` axis of Sol-Attn's kernels, and a config of the attention kernel.

    A persistent kernel launches enough CTAs to fill `sms` SMs, or all of them if that is None.
    """

    alignment: int
    config: str
    sms: int | None = None


def candidates(problem: SolProblem) -> tuple[SolPlan, ...]:
    """Returns every plan that can serve the problem on its GPU. The first is the one to use.

    A problem with `kv_lens` must have the greatest alignment.
    """
    q, is_padded = problem.q, problem.kv_lens is not None
    return _plans(library(), gpu_of(q, "q"), alignment_of(q, problem.k, problem.v), is_padded)


def alignment_of(*tensors: Tensor) -> int:
    """Returns the most bytes, up to 16, that divide the address of every token of every head."""
    return math.gcd(_stride_alignment(*tensors), *map(Tensor.data_ptr, tensors))


def kernel_name(step: str, is_padded: bool) -> str:
    """Returns the name of the kernel for one of the four steps."""
    return f"sol_{step}_padded" if is_padded else f"sol_{step}"


@once_per_layout
def _stride_alignment(*tensors: Tensor) -> int:
    """Returns the most bytes, up to 16, that divide every stride that reaches another token."""
    strides = [
        tensor.stride(dim) * tensor.element_size()
        for tensor in tensors
        for dim in range(3)
        if tensor.shape[dim] > 1
    ]
    return math.gcd(max(ALIGNMENTS), *strides)


@functools.lru_cache(maxsize=64)
def _plans(
    lib: Library, device: Device, given_alignment: int, is_padded: bool
) -> tuple[SolPlan, ...]:
    kernel = kernel_name("attention", is_padded)
    return tuple(
        SolPlan(alignment, config.name)
        for alignment in (ALIGNMENTS[:1] if is_padded else ALIGNMENTS)
        if given_alignment % alignment == 0
        for config in lib.configs(kernel, device, alignment=alignment)
    )
