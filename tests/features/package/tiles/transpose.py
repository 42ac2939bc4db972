import triton
import triton.language as tl

from ..corner import corner


@triton.jit
def from_descriptors(x, y, SIDE: tl.constexpr):
    row, column = corner(SIDE)
    y.store([column, row], x.load([row, column]).T)


@triton.jit
def from_pointers(x, y, rows, columns, pitch, SIDE: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [rows, columns], [pitch, 1], [SIDE, SIDE])
    target = tl.make_tensor_descriptor(y, [columns, rows], [rows, 1], [SIDE, SIDE])
    from_descriptors(source, target, SIDE)
