import cutlass
from cutlass import cute


@cute.kernel
def add_to_row(x: cute.Tensor, by: cutlass.Constexpr):
    x[cute.arch.block_idx()[0], cute.arch.thread_idx()[0]] += by


@cute.jit
def increment(x: cute.Tensor, by: cutlass.Constexpr = 1):
    add_to_row(x, by).launch(grid=[x.shape[0]], block=[32])
