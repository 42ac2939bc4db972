"""Reads a lane's fragment, 32 values of one row, from shared memory, and dequantizes it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cutlass import Int32, Uint32, cute

from precast_kernels.device import memory
from precast_kernels.device.dequantize import (
    dequantize_mxfp4,
    dequantize_nvfp4_to_f16,
    f16_factors,
)

Pairs = list[Uint32]  # of 16-bit values, in the order of device/dequantize.py

GROUPS_PER_FRAGMENT = {"mxfp4": 1, "nvfp4": 2}


class Fragment(NamedTuple):
    """Four words of packed FP4, with MXFP4's scale byte or NVFP4's two factors."""

    words: list[Uint32]
    scale: Uint32 | list[Uint32]


def read_fragment(fp4_format: str, values: Int32, scales: Int32) -> Fragment:
    """Returns the fragment at these addresses."""
    words = memory.load_shared_v4(values)
    if fp4_format == "nvfp4":
        return Fragment(words, f16_factors(memory.load_shared(scales, "u16")))
    return Fragment(words, memory.load_shared(scales, "u8"))


def dequantize_fragments(
    fp4_format: str, fragments: Sequence[Fragment], halves: Sequence[int] = (0, 1)
) -> list[Pairs]:
    """Returns these halves of each fragment: MXFP4 in bf16, and NVFP4 in fp16."""
    if fp4_format == "mxfp4":
        wanted = slice(2 * halves[0], 2 * halves[-1] + 2)
        return dequantize_mxfp4([(words[wanted], scale) for words, scale in fragments])
    return [
        [
            pair
            for half in halves
            for pair in dequantize_nvfp4_to_f16(words[2 * half : 2 * half + 2], factors[half])
        ]
        for words, factors in fragments
    ]


def read_bf16_fragment(vectors: Sequence[Int32]) -> Pairs:
    """Returns a fragment of bf16 from the addresses of its four 16-byte vectors."""
    return bf16_pairs(map(memory.load_shared_v4, vectors))


def bf16_pairs(vectors: Iterable[list[Uint32]]) -> Pairs:
    """Returns a fragment of bf16 from its four 16-byte vectors."""
    return [
        cute.arch.prmt(words[i // 2], words[i // 2 + 2], 0x7632 if i % 2 else 0x5410)
        for words in vectors
        for i in range(4)
    ]
