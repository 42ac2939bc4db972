"""Dequantizes e4m3 in registers, exactly, NaN included. A *word* holds four values."""

from cutlass import Uint32

from precast_kernels.device import ptx


def to_f16_pairs(word: Uint32) -> list[Uint32]:
    """Returns a word's values as two packed pairs of fp16, from its lowest byte on."""
    code = """{
        .reg .b16 low, high;
        mov.b32 {low, high}, $2;
        cvt.rn.f16x2.e4m3x2 $0, low;
        cvt.rn.f16x2.e4m3x2 $1, high;
    }"""
    return ptx.asm(code, [Uint32] * 2, Uint32(word))


def to_bf16_pairs(word: Uint32) -> list[Uint32]:
    """Returns the same in bf16, to which Hopper converts only from fp32."""
    code = """{
        .reg .b16 low, high; .reg .f32 x, y;
        mov.b32 {low, high}, $1;
        cvt.f32.f16 x, low;
        cvt.f32.f16 y, high;
        cvt.rn.bf16x2.f32 $0, y, x;
    }"""
    return [ptx.asm(code, [Uint32], pair)[0] for pair in to_f16_pairs(word)]
