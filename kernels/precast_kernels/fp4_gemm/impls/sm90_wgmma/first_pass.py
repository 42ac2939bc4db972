"""The first launch of a two-pass GEMM: dequantizes A to 16 bits, in the order that wgmma reads it.

The result is `[batch, slices, 8-row groups, 8 matrices of 8 × 8]`. A *slice* is 64 of K, and a
k-tile has four, so any run of rows of one slice is a single copy. K is permuted within a k-tile as
the consumers' registers have it of B. Past the last row and the end of K come zeros.

A warp has two slices of an 8-row group, of which lane 4g + t has one fragment of row g.
"""

from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, cute

from precast_kernels.device import memory
from precast_kernels.device.dequantize import f16_factors
from precast_kernels.device.rounding import round_to_mxfp4
from precast_kernels.fp4_gemm.impls.sm90.arguments import Operand
from precast_kernels.fp4_gemm.impls.sm90.fragments import (
    GROUPS_PER_FRAGMENT,
    Fragment,
    Pairs,
    bf16_pairs,
    dequantize_fragments,
)
from precast_kernels.fp4_gemm.impls.sm90.gemm import make_operand
from precast_kernels.fp4_gemm.impls.sm90_wgmma.operands import STEPS

SLICES = 2 * STEPS  # in a k-tile
ROW_GROUP_BYTES = 8 * 64 * 2  # of one slice


class FirstPass:
    """The kernel. `A_FORMAT` is an FP4 format, or `unquantized`, which goes with a shuffled B."""

    def __init__(self, A_FORMAT: str, WARPS: int) -> None:
        self.a_format, self.warps = A_FORMAT, WARPS
        self.fragment_bytes = 64 if A_FORMAT == "unquantized" else 16

    @cute.jit
    def __call__(
        self,
        a: cute.Tensor,
        a_scales: cute.Tensor,
        out: cute.Pointer,
        a_blocked: Int32,
        stream: CUstream,
    ) -> None:
        """Launches a warp for each step of each 8-row group. Neighbours go along K."""
        batch, m = Int32(a.shape[0]), Int32(a.shape[1])
        operand = make_operand(a, a_scales, m, Int32(a.shape[2] // self.fragment_bytes), a_blocked)
        steps = STEPS * cute.ceil_div(operand.fragments, 8)
        row_groups, ctas_along_k = cute.ceil_div(m, 8), cute.ceil_div(steps, self.warps)
        divisors = cute.FastDivmodDivisor(ctas_along_k), cute.FastDivmodDivisor(row_groups)
        self.kernel(operand, out, steps, row_groups, *divisors).launch(
            grid=[ctas_along_k * row_groups * batch], block=[32 * self.warps], stream=stream
        )

    @cute.kernel
    def kernel(
        self,
        a: Operand,
        out: cute.Pointer,
        steps: Int32,
        row_groups: Int32,
        by_ctas_along_k: cute.FastDivmodDivisor,
        by_row_groups: cute.FastDivmodDivisor,
    ) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        rest, along_k = divmod(cute.arch.block_idx()[0], by_ctas_along_k)
        batch, row_group = divmod(rest, by_row_groups)
        step = along_k * self.warps + cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
        lane = cute.arch.lane_idx()
        pairs = self.dequantize(a, batch, 8 * row_group + lane // 4, self.fragment(step, lane % 4))
        slice_bytes = Int64(row_groups) * ROW_GROUP_BYTES
        start = out.toint() + 2 * (Int64(batch) * steps + step) * slice_bytes
        start += Int64(row_group) * ROW_GROUP_BYTES + 4 * lane
        self.store(pairs, start, slice_bytes, step < steps)

    def fragment(self, step: Int32, t: Int32) -> Int32:
        """Returns which of a row's fragments lane t has in a step, as operands.py reads B."""
        if self.a_format == "unquantized":
            return 4 * step + t
        return 8 * (step >> 1) + 2 * t + (step & 1)

    def dequantize(self, a: Operand, batch: Int32, row: Int32, fragment: Int32) -> Pairs:
        """Returns a fragment's values, as the dequant warps of the one-pass kernel make them."""
        exists = (row < a.rows) & (fragment < a.fragments)
        start = a.values.toint() + batch * a.batch_stride
        start += (Int64(row) * a.fragments + fragment) * self.fragment_bytes
        vectors = [
            memory.load_global_v4_or_zeros(start + offset, exists)
            for offset in range(0, self.fragment_bytes, 16)
        ]
        if self.a_format == "unquantized":
            return round_to_mxfp4([bf16_pairs(vectors)])[0]
        group = fragment * GROUPS_PER_FRAGMENT[self.a_format]
        address = a.scale_address(batch, row, group >> 2) + (group & 3) * a.scale_group_stride
        scale = memory.load_global_byte(address, exists)
        if self.a_format == "nvfp4":
            second = memory.load_global_byte(address + a.scale_group_stride, exists)
            scale = f16_factors(scale | second << 8)
        return dequantize_fragments(self.a_format, [Fragment(vectors[0], scale)])[0]

    def store(self, pairs: Pairs, start: Int64, slice_bytes: Int64, exists: Boolean) -> None:
        """Stores pair p of every lane as 8 × 8 matrix p, which is one line of 128 bytes."""
        for p, pair in enumerate(pairs):
            memory.store_global(start + p // 8 * slice_bytes + p % 8 * 128, [pair], exists, "b32")
