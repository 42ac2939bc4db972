import triton
import triton.language as tl


@triton.jit
def affine(x, out, bias, gain, rows, row_stride, step, shift, negate):
    column = tl.arange(0, 16)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        value = tl.load(x + row * row_stride + column * step) + shift
        if gain.to(tl.int64) != 0:
            value *= tl.load(gain)
        if bias is not None:
            value += tl.load(bias + column)
        tl.store(out + row * 16 + column, tl.where(negate, -value, value))
