"""What a consumer warp of the wgmma kernels does with each 64 of K."""

from cutlass import Int64, cute
from cutlass.cute.nvgpu import warpgroup

from precast_kernels.device import ptx, wgmma
from precast_kernels.fp4_gemm.impls.sm90.arguments import Tiling
from precast_kernels.fp4_gemm.impls.sm90.fragments import Fragment, Pairs, dequantize_fragments

_MAX_MMA_ROWS = 256  # of A. A taller tile takes two wgmmas, which share their B.
_ROW_BYTES = 128  # of 64 of K


def dequantize_b(tiling: Tiling, fragments: list[Fragment], half: int) -> Pairs:
    """Returns half a step of the lane's two rows, as the register operands of four wgmmas."""
    upper, lower = dequantize_fragments(tiling.fp4_format, fragments, [half])
    return [ptx.opaque(pair) for both in zip(upper, lower, strict=True) for pair in both]


def mma_half_step(tiling: Tiling, b_pairs: Pairs, a: Int64, acc: cute.Tensor) -> None:
    """Starts multiplying 64 of K, and waits for the 64 before."""
    parts = cute.ceil_div(tiling.tile_m, _MAX_MMA_ROWS)
    rows = tiling.tile_m // parts
    warpgroup.fence()
    for k in range(4):
        for part in range(parts):
            own = cute.make_tensor(acc.iterator + part * rows // 2, rows // 2)
            start = a + 16 * k + part * rows * _ROW_BYTES // 16
            wgmma.mma(own, b_pairs[4 * k : 4 * k + 4], start, tiling.mma_dtype)
    warpgroup.commit_group()
    warpgroup.wait_group(1)
