"""The online softmax of a warp's 16 query rows, on scores as an MMA leaves them in registers.

A lane holds parts of two rows, `lane // 4` and 8 below it, which are its rows 0 and 1. Element
4j + 2r + i of an accumulator is the lane's row r, at column 8j + 2·(lane % 4) + i. A tile may have
any multiple of 16 columns: each function reads that from the size of the tensor that it is given.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from precast_kernels.device import ptx

Combine = Callable[[Float32, Float32], Float32]

_LARGEST_LANE_SUM = 2.0**16  # of one tile's probabilities, before the maxima are raised


class SoftmaxState(NamedTuple):
    """Register tensors. `row_max` is scaled, and `row_sum` is only this lane's share."""

    row_max: cute.Tensor
    row_sum: cute.Tensor
    acc_o: cute.Tensor


def initial_state(head_dim: int) -> SoftmaxState:
    """Returns the state before the first tile."""
    state = _empty_state(head_dim)
    state.row_max.fill(-3e38)  # finite, since all of a tile may be masked
    state.row_sum.fill(0.0)
    state.acc_o.fill(0.0)
    return state


def positive_scale(scale: Float32) -> Float32:
    """Returns the size of a softmax's scale, whose sign the queries must carry.

    It is never zero, since zero times a masked −inf is NaN.
    """
    return cute.arch.fmax(cute.arch.fmax(scale, -scale), Float32(1e-30))


def row_of(element: int) -> int:
    """Returns which of a lane's two rows an accumulator's element is in."""
    return element // 2 % 2


def column_of(element: int) -> int:
    """Returns an element's column, counted from the lane's first, which is 2·(lane % 4)."""
    return element // 4 * 8 + element % 2


def row_elements(acc: cute.Tensor, row: int) -> list[int]:
    """Returns the indices of the lane's elements of one row, by rising column."""
    return [element for element in range(cute.size(acc)) if row_of(element) == row]


def reduce_tree(values: Sequence[Float32], combine: Combine) -> Float32:
    """Returns the values combined in pairs, level by level, so that few steps wait on another."""
    while len(values) > 1:
        pairs = [combine(x, y) for x, y in zip(values[::2], values[1::2], strict=False)]
        values = [*pairs, *values[2 * len(pairs) :]]
    return values[0]


def mask_columns(scores: cute.Tensor, masked: Int64) -> None:
    """Sets to −inf each column whose bit is set in `masked`. The tile has at most 64 columns."""
    from_first_column = masked >> (cute.arch.lane_idx() % 4 * 2)
    words = Int32(from_first_column), Int32(from_first_column >> 32)
    for element in range(cute.size(scores)):
        word, bit = divmod(column_of(element), 32)
        is_masked = words[word] & (1 << bit) != 0
        scores[element] = cutlass.select_(is_masked, Float32(-Float32.inf), scores[element])


def mask_outside(scores: cute.Tensor, begin: Int32, ends: Sequence[Int32] | None = None) -> None:
    """Sets to −inf the columns before `begin`, and those of the lane's row r from `ends[r]` on."""
    first_column = (ptx.fresh_thread_index() & 3) * 2
    for element in range(cute.size(scores)):
        is_seen = column_of(element) >= begin - first_column
        if ends is not None:
            is_seen &= column_of(element) < ends[row_of(element)] - first_column
        scores[element] = cutlass.select_(is_seen, scores[element], Float32(-Float32.inf))


def first_state(scores: cute.Tensor, softmax_scale_log2: Float32, head_dim: int) -> SoftmaxState:
    """Does what `update` does, for a first tile in which every row sees a key.

    It leaves `acc_o` unset, for a `pv_gemm` that doesn't accumulate.
    """
    state = _empty_state(head_dim)
    for row in range(2):
        row_max = _reduce_quad(_reduce_row(scores, row, cute.arch.fmax), cute.arch.fmax)
        state.row_max[row] = row_max * softmax_scale_log2
    _exponentiate(state, scores, softmax_scale_log2)
    for row in range(2):
        state.row_sum[row] = _reduce_row(scores, row, operator.add)
    return state


@cute.jit
def update(
    state: SoftmaxState,
    scores: cute.Tensor,
    softmax_scale_log2: Float32,
    rescale_threshold: Float32,
    keys_per_column: Float32,
) -> None:
    """Turns a tile's scores into unnormalized probabilities, in place, and adds up their rows.

    Args:
        softmax_scale_log2: the softmax's scale times log2(e), which must be positive.
        rescale_threshold: `row_max` and `acc_o` stay as they are until some probability would pass
            2 to this power.
        keys_per_column: how many keys a column counts as in `row_sum`.
    """
    _raise_maxima(state, scores, softmax_scale_log2, rescale_threshold)
    _exponentiate(state, scores, softmax_scale_log2)
    _add_row_sums(state, scores, keys_per_column)


@cute.jit
def try_update(state: SoftmaxState, scores: cute.Tensor, softmax_scale_log2: Float32) -> Boolean:
    """Does what `update` does for a later tile of keys, without looking for the rows' maxima.

    A probability is as exact when it is far above 1, so the maxima so far usually serve. If the
    sums show that they don't, this returns False to the whole warp. The state is then as it was,
    but the scores are lost.
    """
    _exponentiate(state, scores, softmax_scale_log2)
    # Without `opaque`, the compiler keeps the scores too, and adds up the rows twice.
    for element in cutlass.range_constexpr(cute.size(scores)):
        scores[element] = ptx.opaque(scores[element])
    sums = [ptx.opaque(_reduce_row(scores, row, operator.add)) for row in range(2)]
    has_served = ~cute.arch.vote_any_sync(sums[0] + sums[1] > _LARGEST_LANE_SUM)
    if has_served:
        state.row_sum[0] += sums[0]
        state.row_sum[1] += sums[1]
    return has_served


def pack_probabilities(p: cute.Tensor, dtype: ptx.HalfType = "bf16") -> cute.Tensor:
    """Returns the A operand of `pv_gemm`: 16-bit pairs, in four registers for each 16 keys."""
    packed = cute.make_rmem_tensor(cute.size(p) // 2, Uint32)
    for pair in range(cute.size(packed)):
        packed[pair] = ptx.pack_pair(p[2 * pair], p[2 * pair + 1], dtype)
    return packed


def whole_row_sum(state: SoftmaxState, row: int) -> Float32:
    """Returns the sum of a row's probabilities, over the four lanes that share it."""
    return _reduce_quad(state.row_sum[row], operator.add)


def normalizer(row_sum: Float32, out_scale: Float32) -> Float32:
    """Returns the factor that turns a row of `acc_o` into the result: 0 if the row saw no key."""
    factor = out_scale * cute.arch.rcp_approx(row_sum)
    return Float32(cutlass.select_(row_sum == 0, Float32(0), factor))


def log_sum_exp(row_max: Float32, row_sum: Float32) -> Float32:
    """Returns a row's natural log-sum-exp: −inf if it saw no key."""
    return (row_max + cute.math.log2(row_sum, fastmath=True)) * math.log(2)


def finalize(
    state: SoftmaxState, row: int, out_scale: Float32 | None = None
) -> tuple[list[Uint32], Float32]:
    """Returns the lane's bf16 pairs of one row of the output, and the row's natural log-sum-exp.

    Without an `out_scale`, the row must have seen a key.
    """
    row_sum = whole_row_sum(state, row)
    inverse = cute.arch.rcp_approx(row_sum) if out_scale is None else normalizer(row_sum, out_scale)
    pairs = [
        ptx.pack_pair(state.acc_o[element] * inverse, state.acc_o[element + 1] * inverse)
        for element in row_elements(state.acc_o, row)[::2]
    ]
    return pairs, log_sum_exp(state.row_max[row], row_sum)


def _empty_state(head_dim: int) -> SoftmaxState:
    return SoftmaxState(
        row_max=cute.make_rmem_tensor(2, Float32),
        row_sum=cute.make_rmem_tensor(2, Float32),
        acc_o=cute.make_rmem_tensor(head_dim // 2, Float32),
    )


@cute.jit
def _raise_maxima(
    state: SoftmaxState, scores: cute.Tensor, softmax_scale_log2: Float32, threshold: Float32
) -> None:
    max_0 = _reduce_row(scores, 0, cute.arch.fmax)
    max_1 = _reduce_row(scores, 1, cute.arch.fmax)
    excess = cute.arch.fmax(
        max_0 * softmax_scale_log2 - state.row_max[0], max_1 * softmax_scale_log2 - state.row_max[1]
    )
    if cute.arch.vote_any_sync(excess > threshold):
        _rescale(state, 0, max_0 * softmax_scale_log2)
        _rescale(state, 1, max_1 * softmax_scale_log2)


def _exponentiate(state: SoftmaxState, scores: cute.Tensor, softmax_scale_log2: Float32) -> None:
    for element in range(cute.size(scores)):
        exponent = scores[element] * softmax_scale_log2 - state.row_max[row_of(element)]
        scores[element] = cute.math.exp2(exponent, fastmath=True)


def _add_row_sums(state: SoftmaxState, p: cute.Tensor, keys_per_column: Float32) -> None:
    for row in range(2):
        state.row_sum[row] += keys_per_column * _reduce_row(p, row, operator.add)


def _reduce_row(acc: cute.Tensor, row: int, combine: Combine) -> Float32:
    return reduce_tree([acc[element] for element in row_elements(acc, row)], combine)


def _reduce_quad(value: Float32, combine: Combine) -> Float32:
    """Returns the values of the four lanes that share a row, combined."""
    for distance in (1, 2):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def _rescale(state: SoftmaxState, row: int, lane_max: Float32) -> None:
    row_max = cute.arch.fmax(state.row_max[row], _reduce_quad(lane_max, cute.arch.fmax))
    correction = cute.math.exp2(state.row_max[row] - row_max, fastmath=True)
    state.row_max[row] = row_max
    state.row_sum[row] *= correction
    for element in row_elements(state.acc_o, row):
        state.acc_o[element] *= correction
