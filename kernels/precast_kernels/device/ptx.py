"""Inline PTX for the CuTe DSL: arithmetic that the DSL lacks, and ways to steer the compiler.

Look in `cute.arch` and `cute.math` before adding to this file. Where the DSL has something that
looks the same, the docstring here says how the two differ.
"""

from collections.abc import Sequence
from typing import Literal

from cutlass import Float32, Int32, Int64, Numeric, Uint32
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

HalfType = Literal["bf16", "f16"]

_CONSTRAINTS = {Int32: "r", Uint32: "r", Int64: "l", Float32: "f"}


def asm(
    code: str,
    results: Sequence[type[Numeric]],
    *operands: Numeric,
    pure: bool = True,
    in_place: bool = False,
) -> list[Numeric]:
    """Emits `code`, in which `$0`, `$1`... are the results and then the operands.

    Args:
        results: the type of each result.
        pure: whether the compiler may move, merge or drop it. Code that touches memory is not pure.
        in_place: whether each result starts as the operand of the same number, in its register.
    """
    types = [result.mlir_type for result in results]
    constraints = [f"={_CONSTRAINTS[result]}" for result in results]
    constraints += [_CONSTRAINTS[type(operand)] for operand in operands]
    if in_place:
        constraints[len(results) : 2 * len(results)] = map(str, range(len(results)))
    if not pure:
        constraints.append("~{memory}")
    if len(types) > 1:
        output_type = ir.Type.parse(f"!llvm.struct<({', '.join(map(str, types))})>")
    else:
        output_type = types[0] if types else None
    values = [operand.ir_value() for operand in operands]
    output = llvm.inline_asm(
        output_type, values, code, ",".join(constraints), has_side_effects=not pure
    )
    if len(types) > 1:
        return [kind(llvm.extractvalue(types[i], output, [i])) for i, kind in enumerate(results)]
    return [kind(output) for kind in results]


def register_list(first: int, count: int) -> str:
    """Returns `{$first, ...}`, a vector operand of `count` registers for `asm`."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def opaque(value: Numeric) -> Numeric:
    """Returns `value`, which LLVM must now have in a register and can no longer see through."""
    return asm("", [type(value)], value, pure=False, in_place=True)[0]


def keep_in_register(value: Int32) -> Int32:
    """Returns `value`, which ptxas can't recompute in each iteration of a later loop.

    ptxas sees through `opaque`, but not through a shuffle. The whole warp must call this.
    """
    code = "{ .reg .b32 me; mov.b32 me, %laneid; shfl.sync.idx.b32 $0, $1, me, 31, -1; }"
    return asm(code, [Int32], Int32(value), pure=False)[0]


def fresh_thread_index() -> Int32:
    """Returns `threadIdx.x`, read anew.

    What is computed from it is not hoisted above a loop, where it would hold registers throughout.
    """
    return asm("mov.u32 $0, %tid.x;", [Int32], pure=False)[0]


def runtime_one() -> Int32:
    """Returns 1 in a grid of one or two dimensions, without the compiler knowing it.

    A loop of that many iterations keeps a rare `if` a branch. Predicated, its body would take issue
    slots every time.
    """
    return asm("mov.u32 $0, %nctaid.z;", [Int32])[0]


def mad_wide(a: Uint32, b: Uint32, c: Int64) -> Int64:
    """Returns `a · b + c` in 64 bits, as one instruction."""
    return asm("mad.wide.u32 $0, $1, $2, $3;", [Int64], Uint32(a), Uint32(b), Int64(c))[0]


def rotate_right(word: Uint32, bits: int) -> Uint32:
    """Returns a word whose lowest `bits` bits have come round to the top."""
    return asm(f"shf.r.wrap.b32 $0, $1, $1, {bits};", [Uint32], Uint32(word))[0]


def minimum(a: Float32, b: Float32) -> Float32:
    """Returns the lesser float. Like torch's, and unlike `fminf`, it keeps a NaN."""
    return asm("min.NaN.f32 $0, $1, $2;", [Float32], Float32(a), Float32(b))[0]


def maximum(a: Float32, b: Float32) -> Float32:
    """Returns the greater float, or a NaN if either is one."""
    return asm("max.NaN.f32 $0, $1, $2;", [Float32], Float32(a), Float32(b))[0]


def multiply_bf16x2(a: Uint32, b: Uint32) -> Uint32:
    """Returns the products of two packed pairs of bf16."""
    return asm("mul.rn.bf16x2 $0, $1, $2;", [Uint32], Uint32(a), Uint32(b))[0]


def widen(bits: Uint32, dtype: HalfType) -> Float32:
    """Returns the 16-bit float in the lower half of a word."""
    code = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $1; cvt.f32.{dtype} $0, low; }}"
    return asm(code, [Float32], Uint32(bits))[0]


def pack_pair(low: Float32, high: Float32, dtype: HalfType = "bf16") -> Uint32:
    """Returns two floats rounded to 16 bits each, in one register.

    `cute.arch.cvt_f32x2_bf16x2` saturates, which would turn an infinity into a finite number.
    """
    return asm(f"cvt.rn.{dtype}x2.f32 $0, $2, $1;", [Uint32], Float32(low), Float32(high))[0]
