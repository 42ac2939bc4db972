"""The kernel that the host-time benchmarks launch, both prebuilt and through Triton's JIT."""

import triton
import triton.language as tl


@triton.jit
def axpy(x: tl.tensor, y: tl.tensor, alpha: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, alpha * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)
