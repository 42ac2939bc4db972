import triton
import triton.language as tl
from activation import clamp


@triton.jit
def axpy(x, y, alpha, n, BLOCK: tl.constexpr, CLAMP: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    result = alpha * tl.load(x + i, i < n) + tl.load(y + i, i < n)
    if CLAMP:
        result = clamp(result)
    tl.store(y + i, result, i < n)
