"""Dequantizes the words of fp4_gemm/sm90_layout.py, whose bits were placed to make that short.

A *tiny* pair has each value's sign and three bits of magnitude in a 16-bit float, at the two lowest
bits of the exponent and the highest of the mantissa. That is the value times 2^-126 in bf16, and
times 2^-14 in fp16. One multiply then applies the scale. A word takes 12 instructions in bf16 and
18 in fp16, with no branch.
"""

from cutlass import Uint32, cute

from precast_kernels.device import ptx
from precast_kernels.device.dequantize import F16_GAIN

# How much too small the values come out.
GAINS = {"mxfp4": 1.0, "nvfp4": F16_GAIN}

# A factor's bits are `(scale byte + add) << shift`. MXFP4's bytes are at most 128.
_ADD_AND_SHIFT = {
    ("mxfp4", "bf16"): (126, 7),
    ("mxfp4", "f16"): (-98, 10),
    ("nvfp4", "bf16"): (224 << 3, 4),
    ("nvfp4", "f16"): (0, 7),
}
_BOTH_HALVES = 0x10001


def tiny_pairs(word: Uint32, dtype: ptx.HalfType) -> list[Uint32]:
    """Returns the four tiny pairs of a word."""
    # Of the multiply's three copies of the last pair's bits, no two overlap, so nothing carries.
    last = (word & 0x001B001B) * Uint32(0x4108)
    in_place = [word, ptx.rotate_right(word, 3), ptx.rotate_right(word, 6), last]
    if dtype == "bf16":
        return [bits & Uint32(0x81C081C0) for bits in in_place]
    # An fp16 has its magnitude three bits higher, which is where the rotation before left it.
    higher = [word << 3, in_place[0], in_place[1], last << 3]
    return [
        Uint32(cute.arch.lop3(signs, magnitudes, Uint32(0x80008000), 0xE4)) & Uint32(0x8E008E00)
        for signs, magnitudes in zip(in_place, higher, strict=True)
    ]


def two_factors(fp4_format: str, dtype: ptx.HalfType, scales: Uint32, half: int) -> Uint32:
    """Returns the 16-bit factors of the two scale bytes in one half of a word."""
    add, shift = _ADD_AND_SHIFT[fp4_format, dtype]
    both = Uint32(cute.arch.prmt(scales, 0, 0x4342 if half else 0x4140))
    if add < 0:  # a scale that small leaves nothing of a value in fp16, and gets a factor of 0
        both = ptx.asm("max.u16x2 $0, $1, $2;", [Uint32], both, Uint32(-add * _BOTH_HALVES))[0]
    return both * Uint32(1 << shift) + Uint32((add * _BOTH_HALVES << shift) % 2**32)


def times_factor(tiny: Uint32, factors: Uint32, half: int, dtype: ptx.HalfType) -> Uint32:
    """Returns a pair times one of `two_factors`. The multiply itself picks that half."""
    code = f"""{{
        .reg .b16 half0, half1; .reg .b32 twice;
        mov.b32 {{half0, half1}}, $2;
        mov.b32 twice, {{half{half}, half{half}}};
        mul.rn.{dtype}x2 $0, $1, twice;
    }}"""
    return ptx.asm(code, [Uint32], tiny, factors)[0]
