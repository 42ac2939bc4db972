"""An operand's stage in the wide product: 256 values of each of a tile's rows, and their scales.

TMA brings the values. Warps copy the scales, which may have any strides. A stage is two steps. In
each, lane 4g + t reads one chunk of a row; which one is the same on both sides of a product, and is
chosen so that lanes that read together hit different banks. Past the end of K, all reads as zero.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int64, Uint32, cute

from precast_kernels.arithmetic import round_up
from precast_kernels.fp4_gemm.chunk_cute import Chunk, read_bf16, widen
from precast_kernels.fp4_gemm.operand_cute import Operand
from precast_kernels.hopper import ptx, tma
from precast_kernels.hopper.rounding import round_to_mxfp4
from precast_kernels.hopper.widening import f16_factors

LOADERS = 2  # warps


class Cursor(NamedTuple):
    """Where a loader's thread finds the scales of its rows, and how many of either are left."""

    starts: list[Any]
    count: Any
    has_words: Any = 0


class Packed:
    """Row-major FP4. In shared memory, a row has a line of values and 16 bytes for scales."""

    def __init__(self, fp4_format: str, rows: int) -> None:
        assert rows in (32, 64, 128), "blocked scales are evenly spaced within 128 rows only"
        self.format, self.rows, self.box = fp4_format, rows, (128, rows, 1)
        self.value_bytes, self.size = 128 * rows, round_up(144 * rows, 1024)
        self.groups_per_chunk = 1 if fp4_format == "mxfp4" else 2

    def describe(self, side: Operand, planes: Any) -> tma.Source:
        width = side.chunks * 16
        strides = width, cutlass.max(side.plane_stride, Int64(16))
        return tma.describe(side.values, (width, side.count, planes), strides, self.box)

    def request_values(
        self, source: tma.Source, plane: Any, top: Any, stage: Any, to: Any, barrier: Any
    ) -> None:
        tma.copy(source, self.box, (stage, top // self.rows, plane), to, barrier)

    def find_scales(self, side: Operand, plane: Any, top: Any, thread: Any) -> Cursor:
        """A thread has one word in every 16 rows. Past the last row, it takes the first's again."""
        row, word = top + thread // 4, thread % 4
        first, spare = side.scale_address(plane, row, word), side.scale_address(plane, top, word)
        pitch = Int64(cutlass.select_(side.blocked != 0, Int64(4), 32 * side.scale_row_stride))
        starts = [
            first + i // 2 * pitch + i % 2 * 16 * side.scale_pitch() for i in range(self.rows // 16)
        ]
        return Cursor(
            [
                Int64(cutlass.select_(16 * i < side.count - row, s, spare))
                for i, s in enumerate(starts)
            ],
            ptx.kept(side.chunks * self.groups_per_chunk - 4 * word),
            ptx.kept(cutlass.select_(side.has_words(self.groups_per_chunk), 1, 0)),
        )

    @cute.jit
    def request_scales(
        self, side: Operand, cursor: Cursor, thread: Any, stage: Any, to: Any
    ) -> None:
        at, words = to + self.value_bytes + 4 * thread, 2 * self.groups_per_chunk
        left = cursor.count - 4 * words * stage
        if thread % 4 < words:
            if cursor.has_words != 0:
                stride = Uint32(cutlass.select_(side.blocked != 0, 512 * words, 4 * words))
                for i in cutlass.range_constexpr(len(cursor.starts)):
                    address = ptx.multiply_add_wide(stage, stride, cursor.starts[i])
                    ptx.copy_row_async(at + 256 * i, address, 0, left, 0, 4)
            else:
                for byte in cutlass.range(4, unroll=1):
                    offset = stage * words * side.word_stride() + byte * side.scale_group_stride
                    for i in cutlass.range_constexpr(len(cursor.starts)):
                        value = ptx.load_byte(cursor.starts[i] + offset, byte < left)
                        ptx.store_shared(at + 256 * i + byte, value, "u8")

    def find(self, row: Any) -> list[Any]:
        """The lane's offsets within a stage, for `read`."""
        first = cute.arch.lane_idx() % 4 * 2
        scales = self.value_bytes + row * 16 + first * self.groups_per_chunk
        return [tma.place(row, first), tma.place(row, first + 1), scales]

    def read(self, side: Operand, at: Any, offsets: list[Any], stage: Any) -> list[Chunk]:
        """The lane's chunk of each step."""
        words = [ptx.load_shared_16_bytes(at + offset) for offset in offsets[:2]]
        if self.format == "nvfp4":
            both = ptx.load_shared(at + offsets[2])
            return [Chunk(words[step], f16_factors(both, step)) for step in range(2)]
        return [Chunk(words[s], ptx.load_shared(at + offsets[2] + s, "u8")) for s in range(2)]

    def read_tokens(self, side: Operand, at: Any, offsets: list[Any], octets: int) -> list[Any]:
        """For each step, what `widen_tokens` needs of these octets, from the first's offsets on."""
        first, second, scales = offsets
        rows = [[first + 1024 * i, second + 1024 * i, scales + 128 * i] for i in range(octets)]
        return list(zip(*(self.read(side, at, row, 0) for row in rows), strict=True))

    def widen_tokens(self, chunks: list[Chunk]) -> list[list[Any]]:
        return widen(self.format, chunks)


class Shuffled:
    """MXFP4 in AMD's layout: 256 bytes a chunk of 16 rows, and 256 of scales a stage of 32."""

    def __init__(self, rows: int) -> None:
        self.rows, self.box = rows, (128, 16, rows // 16)
        self.value_bytes, self.size = 128 * rows, round_up(136 * rows, 1024)

    def describe(self, side: Operand, planes: Any) -> tma.Source:
        shape = 128, 2 * side.chunks, side.count // 16
        return tma.describe(side.values, shape, (128, Int64(side.chunks) * 256), self.box)

    def request_values(
        self, source: tma.Source, plane: Any, top: Any, stage: Any, to: Any, barrier: Any
    ) -> None:
        tma.copy(source, self.box, (0, stage, top // self.rows), to, barrier)

    def find_scales(self, side: Operand, plane: Any, top: Any, thread: Any) -> Cursor:
        row = top + thread // 16 * 32
        start = side.scales.toint() + row * side.scale_row_stride + thread % 16 * 16
        return Cursor([start], cutlass.min(side.count, top + self.rows) - row)

    def request_scales(
        self, side: Operand, cursor: Cursor, thread: Any, stage: Any, to: Any
    ) -> None:
        start, at = cursor.starts[0] + Int64(stage) * 256, to + self.value_bytes + 16 * thread
        for row in range(0, self.rows, 128):
            ptx.copy_row_async(at + 8 * row, start, row, cursor.count, side.scale_row_stride, 16)

    def find(self, row: Any) -> list[Any]:
        lane = cute.arch.lane_idx() % 4
        scales = self.value_bytes + (row >> 5) * 256 + 64 * lane + 4 * (row & 15) + (row >> 4 & 1)
        return [tma.place((row >> 4) * 16 + 2 * lane + (row >> 3 & 1), row & 7), scales]

    def read(self, side: Operand, at: Any, offsets: list[Any], stage: Any) -> list[Chunk]:
        lane, values, scales = cute.arch.lane_idx() % 4, at + offsets[0], at + offsets[1]
        chunks = []
        for step in range(2):
            words = ptx.load_shared_16_bytes(values + 1024 * step)
            is_within_k = lane < side.chunks - 8 * stage - 4 * step  # the padding may hold NaN
            scale = cutlass.select_(
                is_within_k, ptx.load_shared(scales + 2 * step, "u8"), Uint32(0)
            )
            chunks.append(Chunk(words, Uint32(scale)))
        return chunks


class Unquantized:
    """bf16 that comes out as MXFP4 would. Each step is a box, with two lines a row."""

    def __init__(self, rows: int) -> None:
        self.rows, self.box = rows, (128, 2, rows)
        self.value_bytes = self.size = 512 * rows

    def describe(self, side: Operand, planes: Any) -> tma.Source:
        shape = 128, side.chunks // 2, side.count
        return tma.describe(side.values, shape, (128, Int64(side.chunks) * 64), self.box)

    def request_values(
        self, source: tma.Source, plane: Any, top: Any, stage: Any, to: Any, barrier: Any
    ) -> None:
        for step in range(2):
            index = 0, 2 * stage + step, top // self.rows
            tma.copy(source, self.box, index, to + 256 * self.rows * step, barrier)

    def find_scales(self, side: Operand, plane: Any, top: Any, thread: Any) -> Cursor:
        return Cursor([], 0)

    def request_scales(
        self, side: Operand, cursor: Cursor, thread: Any, stage: Any, to: Any
    ) -> None:
        """It has none."""

    def find(self, row: Any) -> list[Any]:
        lane = cute.arch.lane_idx() % 4
        return [tma.place(2 * row + lane // 2, lane % 2 * 4 + i) for i in range(4)]

    def read_tokens(self, side: Operand, at: Any, offsets: list[Any], octets: int) -> list[Any]:
        """Only the places of each step's pieces: both steps would be too much for the registers."""
        boxes = [at + 256 * self.rows * step for step in range(2)]
        return [[[box + 2048 * i + o for o in offsets] for i in range(octets)] for box in boxes]

    def widen_tokens(self, places: list[list[Any]]) -> list[list[Any]]:
        return round_to_mxfp4([read_bf16(pieces) for pieces in places])
