import triton
import triton.language as tl


@triton.jit
def corner(SIDE: tl.constexpr):
    return tl.program_id(0) * SIDE, tl.program_id(1) * SIDE
