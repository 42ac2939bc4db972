"""How a warp of the Hopper products reads an operand: by octets of rows, 128 values a step.

Lane 4g + t works on row g of an octet, and on chunk t of a step; a chunk is 32 values. One request
brings a stage of `steps` steps. The warp that copies an octet to shared memory also reads it, so
only its own lanes need to agree. What lies past the last row or the end of K is never read, and
comes out as zero.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int64, Uint32, cute

from precast_kernels.hopper import ptx
from precast_kernels.hopper.rounding import round_to_mxfp4
from precast_kernels.hopper.widening import widen_mxfp4, widen_nvfp4_to_f16


class Operand(NamedTuple):
    values: Any
    scales: Any
    count: Any
    chunks: Any  # in a row
    plane_stride: Any
    scale_plane_stride: Any
    scale_row_stride: Any  # of 128 rows, if `blocked`
    scale_group_stride: Any
    blocked: Any


class Cursor(NamedTuple):
    """A warp's first row, and a lane's addresses in its first octet and stage."""

    top: Any
    values: Any
    scales: Any


class Packed:
    """Row-major FP4. Each line that a copy touches costs L1 a cycle, so a stage is a whole one.

    In shared memory, an octet has 128 bytes a row, and then 16 a row for scales.
    """

    steps, octet_bytes = 2, 1024 + 128

    def __init__(self, fp4_format: str, octets: int) -> None:
        assert octets <= 4, "blocked scales are evenly spaced for 32 rows only"
        self.format, self.octets, self.size = fp4_format, octets, octets * self.octet_bytes
        self.groups_per_chunk = 1 if fp4_format == "mxfp4" else 2

    def cursor(self, side: Operand, plane: Any, top: Any) -> Cursor:
        lane = cute.arch.lane_idx()
        values = plane * side.plane_stride + (Int64(top + lane // 8) * side.chunks + lane % 8) * 16
        row = top + lane // 4
        tiled = (row >> 7) * side.scale_row_stride + ((row & 31) * 16 + (row >> 5 & 3) * 4)
        scales = Int64(cutlass.select_(side.blocked != 0, tiled, row * side.scale_row_stride))
        scales += plane * side.scale_plane_stride + lane % 4 * self.word_stride(side)
        return Cursor(top, side.values.toint() + values, side.scales.toint() + scales)

    def word_stride(self, side: Operand) -> Any:
        """From one scale to the fourth after it."""
        return Int64(cutlass.select_(side.blocked != 0, Int64(512), 4 * side.scale_group_stride))

    def place(self, row: Any, chunk: Any) -> Any:
        """Swizzled, so that the lanes that read together hit different banks."""
        return row * 128 + (chunk ^ row % 2 * 4) * 16

    def request(self, side: Operand, cursor: Cursor, stage: Any, to: Any) -> None:
        lane = cute.arch.lane_idx()
        rows = _rows_left(side, cursor.top + lane // 8, 8 * stage + lane % 8 < side.chunks)
        at, start = to + self.place(lane // 8, lane % 8), cursor.values + Int64(stage) * 128
        for row in range(0, 8 * self.octets, 4):
            offset = row // 8 * self.octet_bytes + row % 8 * 128
            ptx.copy_row_async(at + offset, start, row, rows, side.chunks * 16, 16)
        self.request_scales(side, cursor, stage, to + 1024 + 4 * lane)

    @cute.jit
    def request_scales(self, side: Operand, cursor: Cursor, stage: Any, to: Any) -> None:
        """A row's lanes take four of its scales each: as a word, if they make one."""
        lane, per_chunk = cute.arch.lane_idx(), self.groups_per_chunk
        left = cutlass.min(side.chunks - 8 * stage, 8) * per_chunk - lane % 4 * 4
        start = cursor.scales + 2 * stage * per_chunk * self.word_stride(side)
        pitch = Int64(cutlass.select_(side.blocked != 0, Int64(16), side.scale_row_stride))
        strays = side.scales.toint() | side.scale_plane_stride | side.chunks * per_chunk | pitch
        if (side.scale_group_stride - 1) | strays & 3 | pitch >> 31 == 0:
            rows = _rows_left(side, cursor.top + lane // 4, left > 0)
            for i in cutlass.range_constexpr(self.octets):
                ptx.copy_row_async(to + i * self.octet_bytes, start, 8 * i, rows, pitch, 4)
        else:
            for n in cutlass.range(4 * self.octets, unroll=1):
                row, byte = n // 4 * 8, n % 4
                inside = row < _rows_left(side, cursor.top + lane // 4, byte < left)
                value = ptx.load_byte(start + row * pitch + byte * side.scale_group_stride, inside)
                ptx.store_shared(to + n // 4 * self.octet_bytes + byte, value, "u8")

    def read(self, cursor: Cursor, stage: Any, step: int, at: Any, octet: int) -> list[Any]:
        """The sixteen pairs of the lane's chunk, in that step of the stage."""
        row, chunk = cute.arch.lane_idx() // 4, 4 * step + cute.arch.lane_idx() % 4
        at += octet * self.octet_bytes
        words = ptx.load_shared_16_bytes(at + self.place(row, chunk))
        scales = at + 1024 + row * 16 + chunk * self.groups_per_chunk
        if self.format == "nvfp4":
            return widen_nvfp4_to_f16(words, ptx.load_shared(scales, "u16"))
        return widen_mxfp4(words, ptx.load_shared(scales, "u8"))


class Shuffled:
    """MXFP4 in AMD's layout, where one word has a lane's scales for two steps of two rows.

    Eight lanes copy the same chunk of each row, since those lie together. In shared memory, an
    octet has 128 bytes a chunk. After the octets come the words of 16 rows.
    """

    steps = 1

    def __init__(self, octets: int) -> None:
        assert octets in (2, 4), "the words of 16 rows cover 32 rows at most"
        self.octets, self.size = octets, 512 * octets + 256

    def cursor(self, side: Operand, plane: Any, top: Any) -> Cursor:
        lane = cute.arch.lane_idx()
        values = (Int64(top >> 4) * side.chunks + lane // 8) * 256 + lane % 8 * 16
        scales = (top & -32) * side.scale_row_stride + (lane // 8 * 64 + lane % 8 * 8)
        return Cursor(top, side.values.toint() + values, side.scales.toint() + scales)

    def place(self, row: Any, chunk: Any) -> Any:
        """Swizzled, so that the lanes that read together hit different banks."""
        return chunk * 128 + (row ^ 2 * chunk) * 16

    def request(self, side: Operand, cursor: Cursor, stage: Any, to: Any) -> None:
        lane = cute.arch.lane_idx()
        rows = _rows_left(side, cursor.top, 4 * stage + lane // 8 < side.chunks)
        at, start = to + self.place(lane % 8, lane // 8), cursor.values + Int64(stage) * 1024
        for i in range(self.octets):
            origin = start + i % 2 * 128
            ptx.copy_row_async(at + 512 * i, origin, i // 2 * 16, rows, side.chunks * 16, 16)
        scales = cursor.scales + Int64(stage >> 1) * 256
        ptx.copy_row_async(to + 512 * self.octets + 8 * lane, scales, 0, rows, 0, 8)

    def read(self, cursor: Cursor, stage: Any, step: int, at: Any, octet: int) -> list[Any]:
        row, chunk = cute.arch.lane_idx() // 4, cute.arch.lane_idx() % 4
        words = ptx.load_shared_16_bytes(at + 512 * octet + self.place(row, chunk))
        word = at + 512 * self.octets + 64 * chunk + 4 * row + 2 * (stage & 1)
        byte = cursor.top >> 4 & 1 if self.octets == 2 else octet // 2
        return widen_mxfp4(words, ptx.load_shared(word + byte + octet % 2 * 32, "u8"))


class Unquantized:
    """bf16 that comes out as MXFP4 would. A copy takes two rows, of 16 pieces of 16 bytes."""

    steps = 1

    def __init__(self, octets: int) -> None:
        self.octets, self.size = octets, octets * 8 * 256

    def cursor(self, side: Operand, plane: Any, top: Any) -> Cursor:
        row, piece = top + cute.arch.lane_idx() // 16, cute.arch.lane_idx() % 16
        return Cursor(
            top, side.values.toint() + Int64(row) * side.chunks * 64 + piece * 16, Int64(0)
        )

    def place(self, row: Any, piece: Any) -> Any:
        """Swizzled, so that the lanes that read together hit different banks."""
        return row * 256 + (piece ^ piece // 8 ^ row % 2 * 2) * 16

    def request(self, side: Operand, cursor: Cursor, stage: Any, to: Any) -> None:
        lane = cute.arch.lane_idx()
        rows = _rows_left(side, cursor.top + lane // 16, 4 * stage + lane % 16 // 4 < side.chunks)
        at, start = to + self.place(lane // 16, lane % 16), cursor.values + Int64(stage) * 256
        for row in range(0, 8 * self.octets, 2):
            ptx.copy_row_async(at + 256 * row, start, row, rows, side.chunks * 64, 16)

    def read(self, cursor: Cursor, stage: Any, step: int, at: Any, octet: int) -> list[Any]:
        lane, pairs = cute.arch.lane_idx(), cute.make_rmem_tensor(16, Uint32)
        for piece in range(4):
            place = self.place(lane // 4, lane % 4 * 4 + piece)
            words = ptx.load_shared_16_bytes(at + place + octet * 8 * 256)
            for i in range(4):  # into the order of widening.py
                selector = 0x7632 if i % 2 else 0x5410
                pairs[4 * piece + i] = ptx.permute_bytes(words[i // 2], words[i // 2 + 2], selector)
        round_to_mxfp4(pairs)
        return [pairs[i] for i in range(16)]


def _rows_left(side: Operand, row: Any, is_within_k: Any) -> Any:
    return cutlass.select_(is_within_k, side.count - row, 0)
