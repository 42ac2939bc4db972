"""The arguments that the three kernels share, in the form in which the device uses them."""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from precast_kernels.device import ptx

HEAD_DIM = 128
BLOCK = 128  # keys in a block


class Rows(NamedTuple):
    """A tensor with a row for each query and head. Its address and strides are in bytes."""

    start: Int64
    query_stride: Int64
    head_stride: Int64

    def address(self, query: Int32, head: Int32) -> Int64:
        """Returns where a row starts."""
        return self.start + Int64(query) * self.query_stride + Int64(head) * self.head_stride


class Scales(NamedTuple):
    """The factors of the logits and of the result. A null pointer counts as 1."""

    softmax_scale_log2: Float32
    out_scale: Float32
    k_scale: cute.Pointer
    v_scale: cute.Pointer

    def of_logits(self) -> Float32:
        """Returns what turns q·k into a logit in base 2. It may have either sign."""
        return _multiply(self.softmax_scale_log2, self.k_scale)

    def of_result(self) -> Float32:
        """Returns what multiplies the normalized result."""
        return _multiply(self.out_scale, self.v_scale)


def rows_of(tensor: cute.Tensor) -> Rows:
    """Describes a tensor whose first dimensions are queries and heads, in host code."""
    size = tensor.element_type.width // 8
    query_stride, head_stride = (size * Int64(stride) for stride in tensor.stride[:2])
    return Rows(Int64(tensor.iterator.toint()), query_stride, head_stride)


def log2_group_size(q: cute.Tensor, k: cute.Tensor) -> Int32:
    """Returns log2 of how many query heads share a KV head, in host code."""
    group_size = q.shape[1] // k.shape[1]
    return sum((Int32(group_size > size) for size in (1, 2, 4, 8)), Int32(0))


@cute.jit
def apply_sign(q: cute.Tensor, logit_scale: Float32) -> None:
    """Negates the queries' bf16 pairs for a negative scale, which the softmax can't take."""
    if logit_scale < 0:
        for _ in cutlass.range(ptx.runtime_one(), unroll=1):
            for i in cutlass.range_constexpr(cute.size(q)):
                q[i] = ptx.opaque(q[i]) ^ cutlass.Uint32(0x80008000)


@cute.jit
def _multiply(number: Float32, factor: cute.Pointer) -> Float32:
    if factor.toint() != 0:
        number *= cute.make_tensor(factor, 1)[0]
    return number
