"""Hopper's warpgroup MMA, with A in registers and B in shared memory.

Each warp has 16 of the 64 rows, and holds A and every 8 columns of the accumulator as in mma.py.
Put a batch of `mma` calls between the DSL's `warpgroup.fence()` and `warpgroup.commit_group()`, and
call `fence_operand` on the accumulator after `warpgroup.wait_group()`.

`cute.gemm` wants A as a partitioned tensor and B as one of the DSL's layouts. This takes A as the
registers that dequantizing leaves, and B by any descriptor.
"""

from collections.abc import Sequence
from typing import Literal

from cutlass import Float32, Int32, Int64, Uint32, cute

from precast_kernels.device.ptx import HalfType, asm, opaque, register_list


def smem_descriptor(
    address: Int32, *, leading_bytes: int, stride_bytes: int, swizzled: bool = False
) -> Int64:
    """Returns the descriptor of a B operand. Adding n to it moves it by 16·n bytes.

    Args:
        leading_bytes: the PTX manual's "leading dimension byte offset".
        stride_bytes: its "stride dimension byte offset", from one 8-row group to the next.
        swizzled: whether the operand has the 128-byte swizzle, or none.
    """
    fields = leading_bytes // 16 << 16 | stride_bytes // 16 << 32 | swizzled << 62
    return Int64(Int32(address) >> 4 & 0x3FFF) | Int64(fields)


def moved_descriptor(descriptor: Int64, vectors: Int32) -> Int64:
    """Returns a descriptor moved by that many 16-byte vectors, with one add and no carry."""
    code = """{
        .reg .b32 low, high;
        mov.b64 {low, high}, $1;
        add.s32 low, low, $2;
        mov.b64 $0, {low, high};
    }"""
    return asm(code, [Int64], descriptor, Int32(vectors))[0]


def mma(
    acc: cute.Tensor,
    a: Sequence[Uint32],
    b: Int64,
    dtype: HalfType | Literal["e5m2"] = "bf16",
    *,
    accumulate: bool = True,
    transpose_b: bool = False,
) -> None:
    """Starts `acc += a · b` for 32 bytes of K, or `acc = a · b` if not `accumulate`.

    N is twice the size of `acc`. B is K-major unless `transpose_b`, which FP8 doesn't allow.
    """
    count = cute.size(acc)
    before = [acc[i] for i in range(count)] if accumulate else []
    first_of_a = count + len(before)
    k, layout = (32, "") if dtype == "e5m2" else (16, f", {int(transpose_b)}")
    code = (
        f"{{ .reg .pred add; setp.ne.b32 add, {int(accumulate)}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{k}.f32.{dtype}.{dtype} "
        f"{register_list(0, count)}, {register_list(first_of_a, 4)}, ${first_of_a + 4}, "
        f"add, 1, 1{layout}; }}"
    )
    after = asm(code, [Float32] * count, *before, *a, b, pure=False, in_place=accumulate)
    for i, value in enumerate(after):
        acc[i] = value


def fence_operand(registers: cute.Tensor) -> None:
    """Keeps the compiler from moving work on a register tensor across this point."""
    for i in range(cute.size(registers)):
        registers[i] = opaque(registers[i])
