"""A k-tile of the weights in shared memory: how it gets there, and how a lane dequantizes it.

fp4_gemm/sm90_layout.py describes the layout, of which a stage holds whole blocks. When the gates
come first, the first half of those blocks are gates, and the second half their ups.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from precast_kernels.device import memory, ptx, tma
from precast_kernels.fp4_gemm.impls.sm90.fragments import GROUPS_PER_FRAGMENT, Pairs
from precast_kernels.fp4_gemm.impls.sm90_linear.dequantize import (
    times_factor,
    tiny_pairs,
    two_factors,
)
from precast_kernels.fp4_gemm.impls.sm90_linear.scheduler import Arguments, WorkTile

BLOCK_ROWS, TILE_K = 32, 128

_ROW_BYTES = TILE_K // 2


class Source(NamedTuple):
    """Where a tile's blocks of the first k-tile are."""

    address: Int64
    size: Int32  # of all of them


class Row(NamedTuple):
    """A lane's share of one row's k-tile: four words of codes, and a word or two of scales."""

    words: list[Uint32]
    scales: list[Uint32]


class Weights:
    """The weights' part of a stage, which takes `size` bytes."""

    def __init__(self, fp4_format: str, dtype: ptx.HalfType, tile_n: int) -> None:
        if tile_n % (2 * BLOCK_ROWS):
            raise ValueError(f"TILE_N must be a multiple of {2 * BLOCK_ROWS}, not {tile_n}")
        self.fp4_format, self.dtype, self.tile_pairs = fp4_format, dtype, tile_n // 2
        self.groups_per_word = GROUPS_PER_FRAGMENT[fp4_format]
        self.scale_bytes = 4 * self.groups_per_word  # of a row
        self.bytes_per_row = _ROW_BYTES + self.scale_bytes
        self.size = tile_n * self.bytes_per_row

    def stored_pairs(self, args: Arguments, work: WorkTile) -> Int32:
        """Returns how many of the tile's pairs the layout has, its padding included."""
        padded_pairs = (args.n + BLOCK_ROWS - 1 & -BLOCK_ROWS) >> 1
        return cutlass.min(padded_pairs - work.first_pair, self.tile_pairs)

    def source(self, args: Arguments, work: WorkTile) -> Source:
        """Returns what the producer copies for a tile."""
        first_row = cutlass.select_(args.has_gates_first(), work.first_pair, 2 * work.first_pair)
        offset = work.expert * args.expert_stride + Int64(first_row) * self.bytes_per_row
        size = self.stored_pairs(args, work) * (2 * self.bytes_per_row)
        return Source(args.codes.toint() + offset, size)

    @cute.jit
    def load(
        self, args: Arguments, source: Source, k_tile: Int32, stage: Int32, full: cute.Pointer
    ) -> None:
        """Starts loading a k-tile, `source.size` bytes in all. One thread calls this."""
        address = source.address + k_tile * args.k_tile_stride
        if args.has_gates_first():
            ups = address + (args.k_tile_stride >> 1)
            tma.load_bulk(stage, address, source.size >> 1, full)
            tma.load_bulk(stage + self.size // 2, ups, source.size >> 1, full)
        else:
            tma.load_bulk(stage, address, source.size, full)

    def thread_offsets(self, args: Arguments, work: WorkTile, pair: Int32) -> list[list[Int32]]:
        """Returns the offsets in a stage of the codes and the scales of each row of a lane's pair.

        A lane whose pair is past the last reads the last again, since nothing was loaded for it.
        """
        pair = cutlass.min(pair, self.stored_pairs(args, work) - 1)
        offsets = []
        for i in range(2):
            row = cutlass.select_(args.has_gates_first(), pair + i * self.tile_pairs, 2 * pair + i)
            block, within = (row & -BLOCK_ROWS) * self.bytes_per_row, row & BLOCK_ROWS - 1
            codes = (within ^ within >> 1 & 1) * _ROW_BYTES + cute.arch.lane_idx() % 4 * 16
            scales = BLOCK_ROWS * _ROW_BYTES + within * self.scale_bytes
            offsets.append([ptx.keep_in_register(block + at) for at in (codes, scales)])
        return offsets

    def read_row(self, stage: Int32, offsets: list[Int32]) -> Row:
        """Reads one row, by its `thread_offsets`."""
        words = memory.load_shared_v4(stage + offsets[0])
        if self.fp4_format == "nvfp4":
            return Row(words, memory.load_shared_v2(stage + offsets[1]))
        return Row(words, [memory.load_shared(stage + offsets[1])])

    def dequantize(self, row: Row, word: int) -> Pairs:
        """Returns the lane's four pairs of values from 32 · `word` of K on."""
        pairs = []
        for i, tiny in enumerate(tiny_pairs(row.words[word], self.dtype)):
            group = (4 * word + i) * self.groups_per_word // 4
            scales = row.scales[group // 4]
            factors = two_factors(self.fp4_format, self.dtype, scales, group // 2 % 2)
            pairs.append(times_factor(tiny, factors, group % 2, self.dtype))
        return pairs
