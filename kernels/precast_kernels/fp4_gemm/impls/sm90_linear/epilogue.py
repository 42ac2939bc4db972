"""Scales a lane's sums, adds the bias, applies the activation, and stores the results.

Nothing passes through shared memory, where the next tile is already arriving. For each token, the
eight lanes that have it write one run of the result.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute, select_

from precast_kernels.device import memory, ptx
from precast_kernels.fp4_gemm.impls.sm90.split_k import sums_of
from precast_kernels.fp4_gemm.impls.sm90_linear.scheduler import (
    NO_ACTIVATION,
    SWIGLU_OAI,
    Arguments,
    WorkTile,
)

_OAI_LIMIT, _OAI_SLOPE = 7.0, 1.702


class RowTerms(NamedTuple):
    """What turns the sums of one of the weights' rows into values, as it was loaded.

    Any arithmetic on it would wait for the loads, so that is left until after the main loop.
    """

    scale: Uint32
    bias: Uint32
    bias_f32: Uint32


class Token(NamedTuple):
    """One of a lane's tokens: its two values, and where its first result goes."""

    values: list[Float32]
    address: Int64
    exists: Boolean


class Epilogue:
    """The stores of one tile size. The sums are `gain` times too small."""

    def __init__(self, tile_m: int, dtype: ptx.HalfType, gain: float) -> None:
        self.row_groups, self.dtype, self.gain = tile_m // 8, dtype, gain

    def load_terms(self, args: Arguments, work: WorkTile, pair: Int32) -> list[RowTerms]:
        """Starts loading what `store` needs of the lane's rows. `pair` counts within the tile."""
        pair += work.first_pair
        terms = []
        for i in range(2):
            row = select_(args.has_gates_first(), pair + i * (args.n >> 1), 2 * pair + i)
            index = Int64(work.expert) * args.n + cutlass.min(row, args.n - 1)
            tensors = args.row_scales, args.bias, args.bias_f32
            terms.append(RowTerms(*(_bits_or_zero(tensor, index) for tensor in tensors)))
        return terms

    @cute.jit
    def store(
        self,
        args: Arguments,
        work: WorkTile,
        pair: Int32,
        split_index: Int32,
        terms: list[RowTerms],
        acc: cute.Tensor,
    ) -> None:
        """Stores the CTA's 8-row groups of the tile, which `acc` has from its start."""
        pair += work.first_pair
        self.apply_terms(terms, acc)
        if 2 * pair < args.n:
            if args.activation != NO_ACTIVATION:
                self.store_activated(
                    args, self.tokens(args, work, split_index, acc, pair, args.n >> 1)
                )
            elif (args.out.toint() >> 1 | args.n) & 1 == 0:
                self.store_pairs(self.tokens(args, work, split_index, acc, 2 * pair, args.n))
            else:
                has_second = 2 * pair + 1 < args.n
                self.store_elements(
                    self.tokens(args, work, split_index, acc, 2 * pair, args.n), has_second
                )

    def apply_terms(self, terms: list[RowTerms], acc: cute.Tensor) -> None:
        """Turns the sums into values."""
        for row, loaded in enumerate(terms):
            scale, bias, bias_f32 = map(ptx.opaque, loaded)
            scale = scale.bitcast(Float32) * self.gain
            bias = ptx.widen(bias, self.dtype) + bias_f32.bitcast(Float32)
            for token in range(2 * self.row_groups):
                i = token // 2 * 4 + 2 * row + token % 2
                acc[i] = acc[i] * scale + bias

    def tokens(
        self,
        args: Arguments,
        work: WorkTile,
        split_index: Int32,
        acc: cute.Tensor,
        column: Int32,
        columns: Int32,
    ) -> Iterator[Token]:
        """Yields the lane's tokens. Its results start at `column`, in rows of `columns`."""
        first = 8 * split_index + cute.arch.lane_idx() % 4 * 2
        left = work.rows - first
        address = args.out.toint() + 2 * (Int64(work.first_row + first) * columns + column)
        for group in range(self.row_groups):
            sums = sums_of(acc, group)
            yield Token(sums[0::2], address, left > 0)
            yield Token(sums[1::2], ptx.mad_wide(columns, 2, address), left > 1)
            # Step by step: a multiple for each group would be kept in a register through all tiles.
            address = ptx.mad_wide(columns, 16 * args.split_k, address)
            left = ptx.opaque(left - 8 * args.split_k)

    def store_pairs(self, tokens: Iterator[Token]) -> None:
        """Stores both results of a token as one aligned word."""
        for (first, second), address, exists in tokens:
            memory.store_global(address, [ptx.pack_pair(first, second, self.dtype)], exists, "b32")

    def store_elements(self, tokens: Iterator[Token], has_second: Boolean) -> None:
        """Stores one result at a time, for an odd N or an odd start."""
        for (first, second), address, exists in tokens:
            both = ptx.pack_pair(first, second, self.dtype)
            memory.store_global(address, [both], exists, "u16")
            memory.store_global(address + 2, [both >> 16], exists & has_second, "u16")

    def store_activated(self, args: Arguments, tokens: Iterator[Token]) -> None:
        """Stores `(up + offset) · gate · sigmoid(slope · gate)`, of values held within a limit."""
        is_oai = args.activation == SWIGLU_OAI
        limit = Float32(select_(is_oai, Float32(_OAI_LIMIT), Float32(math.inf)))
        offset = Float32(select_(is_oai, Float32(1), Float32(0)))
        slope = Float32(select_(is_oai, Float32(_OAI_SLOPE), Float32(1))) * -math.log2(math.e)
        for (gate, up), address, exists in tokens:
            gate, up = ptx.minimum(gate, limit), ptx.maximum(ptx.minimum(up, limit), -limit)
            sigmoid = cute.arch.rcp_approx(1 + cute.math.exp2(slope * gate, fastmath=True))
            result = ptx.pack_pair(gate * sigmoid * (up + offset), 0.0, self.dtype)
            memory.store_global(address, [result], exists, "u16")


def _bits_or_zero(tensor: cute.Pointer, index: Int64) -> Uint32:
    """Returns an element's bits, or zero if the tensor is null."""
    start, bits = tensor.toint(), tensor.dtype.width
    return memory.load_global_bits(start + index * (bits // 8), start != 0, bits)
