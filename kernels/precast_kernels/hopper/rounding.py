"""Rounds bf16 to the values that MXFP4 would hold, in registers, without ever packing them."""

from typing import Any

import cutlass
from cutlass import Int32, Uint32, cute

from precast_kernels.hopper import ptx


@cute.jit
def round_to_mxfp4(pairs: Any) -> None:
    """In place, on a register tensor of one group's sixteen pairs."""
    largest = _largest_size(pairs)
    scale = cutlass.max(((largest + 0x20) & 0xFF80) - 0x100, 0x40)  # a bf16's bits
    is_huge = largest >= 0x7C00  # where `_round` would overflow
    if is_huge:
        _multiply(pairs, 0x3B80)  # 2^-8
        scale -= 8 << 7
    _round(pairs, Uint32(scale) * 0x10001)
    if is_huge:
        _multiply(pairs, cutlass.select_(largest >= 0x7F80, 0x7FC0, 0x4380))  # NaN, or 2^8


def _largest_size(pairs: Any) -> Any:
    code = "max.NaN.xorsign.abs.bf16x2 $0, $1, $2;"
    level = [pairs[i] for i in range(16)]
    while len(level) > 1:
        level = [ptx.asm(code, [Uint32], *level[i : i + 2])[0] for i in range(0, len(level), 2)]
    return Int32(ptx.asm(code, [Uint32], level[0], level[0] >> 16)[0] & 0x7FFF)


def _multiply(pairs: Any, factor: Any) -> None:
    for i in range(16):
        pairs[i] = ptx.multiply_bf16x2(pairs[i], Uint32(factor) * 0x10001)


def _round(pairs: Any, scale: Any) -> None:
    """FP4's step is half of p, the value's power of two or the scale if that is larger.

    So is the last place of 96·p in bf16: adding and subtracting it rounds, ties to even. The choice
    of scale keeps values below 7, so none needs saturating.
    """
    code = """{
        .reg .b32 p, sum;
        and.b32 p, $1, 0x7F807F80;
        max.bf16x2 p, p, $2;
        fma.rn.bf16x2 sum, p, $3, $1;
        fma.rn.bf16x2 $0, p, $4, sum;
    }"""
    for i in range(16):
        pairs[i] = ptx.asm(code, [Uint32], pairs[i], scale, Uint32(0x42C042C0), Uint32(0xC2C0C2C0))[
            0
        ]
