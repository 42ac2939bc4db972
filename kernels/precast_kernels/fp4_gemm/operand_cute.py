"""How a warp of the Hopper products reads an operand: by octets of rows, 128 values a step.

Lane 4g + t works on row g of an octet, and on chunk t of a step; a chunk is 32 values. One request
brings a stage of `steps` steps. The warp that copies an octet to shared memory also reads it, so
only its own lanes need to agree. What lies past the last row or the end of K is never read, and
comes out as zero.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from precast_kernels.hopper import ptx
from precast_kernels.hopper.widening import widen_mxfp4, widen_nvfp4_to_f16


class Operand(NamedTuple):
    values: Any
    scales: Any
    count: Any
    chunks: Any  # in a row
    plane_stride: Any
    scale_plane_stride: Any
    scale_row_stride: Any
    scale_group_stride: Any
    blocked: Any


class Cursor(NamedTuple):
    """An octet's first row, and a lane's addresses in stage 0."""

    top: Any
    values: Any
    scales: Any


class Packed:
    """Row-major FP4. Each line that a copy touches costs L1 a cycle, so a stage is a whole one.

    In shared memory, an octet has 128 bytes a row, and then 16 a row for scales.
    """

    steps, size = 2, 1024 + 128

    def __init__(self, fp4_format: str) -> None:
        self.format = fp4_format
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

    def request(self, side: Operand, cursors: list[Cursor], stage: Any, to: Any) -> None:
        lane = cute.arch.lane_idx()
        inside = 8 * stage + lane % 8 < side.chunks
        for i, cursor in enumerate(cursors):
            for row in (0, 4):
                at = to + self.place(lane // 8, lane % 8) + i * self.size + 128 * row
                address = cursor.values + Int64(stage) * 128 + Int64(side.chunks) * (16 * row)
                ptx.copy_async(at, address, 16, inside & (cursor.top + row + lane // 8 < side.count))
        self.request_scales(side, cursors, stage, to + 1024 + 4 * lane)

    @cute.jit
    def request_scales(self, side: Operand, cursors: list[Cursor], stage: Any, to: Any) -> None:
        """A row's lanes take four of its scales each: as a word, if they make one."""
        lane, per_chunk = cute.arch.lane_idx(), self.groups_per_chunk
        left = cutlass.min(side.chunks - 8 * stage, 8) * per_chunk - lane % 4 * 4
        offset, end = 2 * stage * per_chunk * self.word_stride(side), side.count - lane // 4
        strays = Int32(side.scales.toint() | side.scale_plane_stride | side.scale_row_stride)
        if (side.scale_group_stride == 1) & ((strays | side.chunks * per_chunk) & 3 == 0):
            for i in cutlass.range_constexpr(len(cursors)):
                inside = (cursors[i].top < end) & (left > 0)
                ptx.copy_async(to + i * self.size, cursors[i].scales + offset, 4, inside)
        else:
            for byte in cutlass.range(4, unroll=1):
                for i in cutlass.range_constexpr(len(cursors)):
                    address = cursors[i].scales + offset + byte * side.scale_group_stride
                    value = ptx.load_byte(address, (cursors[i].top < end) & (byte < left))
                    ptx.store_shared(to + i * self.size + byte, value, "u8")

    def read(self, cursor: Cursor, stage: Any, step: int, at: Any) -> list[Any]:
        """The sixteen pairs of the lane's chunk, in that step of the stage."""
        row, chunk = cute.arch.lane_idx() // 4, 4 * step + cute.arch.lane_idx() % 4
        words = ptx.load_shared_16_bytes(at + self.place(row, chunk))
        scales = at + 1024 + row * 16 + chunk * self.groups_per_chunk
        if self.format == "nvfp4":
            return widen_nvfp4_to_f16(words, ptx.load_shared(scales, "u16"))
        return widen_mxfp4(words, ptx.load_shared(scales, "u8"))


class Shuffled:
    """MXFP4 in AMD's layout, where one word has a lane's scales for two steps of two rows.

    Eight lanes copy the same chunk of each row, since those lie together.
    """

    steps, size = 1, 512 + 128

    def cursor(self, side: Operand, plane: Any, top: Any) -> Cursor:
        lane = cute.arch.lane_idx()
        values = (Int64(top >> 4) * side.chunks + lane // 8) * 256 + ((top & 8) + lane % 8) * 16
        scales = (top & -32) * side.scale_row_stride + ((top & 8) + lane // 4) * 4 + lane % 4 * 64
        return Cursor(top, side.values.toint() + values, side.scales.toint() + scales)

    def place(self, row: Any, chunk: Any) -> Any:
        """Swizzled, so that the lanes that read together hit different banks."""
        return chunk * 128 + (row ^ 2 * chunk) * 16

    def request(self, side: Operand, cursors: list[Cursor], stage: Any, to: Any) -> None:
        lane, left = cute.arch.lane_idx(), side.chunks - 4 * stage
        for i, cursor in enumerate(cursors):
            at, inside = to + i * self.size, cursor.top < side.count
            values, scales = cursor.values + Int64(stage) * 1024, cursor.scales + (stage >> 1) * 256
            ptx.copy_async(at + self.place(lane % 8, lane // 8), values, 16, inside & (lane // 8 < left))
            ptx.copy_async(at + 512 + 4 * lane, scales, 4, inside & (lane % 4 < left))

    def read(self, cursor: Cursor, stage: Any, step: int, at: Any) -> list[Any]:
        lane = cute.arch.lane_idx()
        words = ptx.load_shared_16_bytes(at + self.place(lane // 4, lane % 4))
        scale = ptx.load_shared(at + 512 + 4 * lane + 2 * (stage & 1) + (cursor.top >> 4 & 1), "u8")
        return widen_mxfp4(words, scale)


class Unquantized:
    """bf16 that comes out as MXFP4 would. A copy takes two rows, of 16 pieces of 16 bytes."""

    steps, size = 1, 8 * 256

    def cursor(self, side: Operand, plane: Any, top: Any) -> Cursor:
        row, piece = top + cute.arch.lane_idx() // 16, cute.arch.lane_idx() % 16
        return Cursor(top, side.values.toint() + Int64(row) * side.chunks * 64 + piece * 16, Int64(0))

    def place(self, row: Any, piece: Any) -> Any:
        """Swizzled, so that the lanes that read together hit different banks."""
        return row * 256 + (piece ^ piece // 8 ^ row % 2 * 2) * 16

    def request(self, side: Operand, cursors: list[Cursor], stage: Any, to: Any) -> None:
        lane = cute.arch.lane_idx()
        to += self.place(lane // 16, lane % 16)
        inside = 4 * stage + lane % 16 // 4 < side.chunks
        for i, cursor in enumerate(cursors):
            for row in range(0, 8, 2):
                address = cursor.values + Int64(stage) * 256 + Int64(side.chunks) * (64 * row)
                wanted = inside & (cursor.top + row + lane // 16 < side.count)
                ptx.copy_async(to + i * self.size + row * 256, address, 16, wanted)

    def read(self, cursor: Cursor, stage: Any, step: int, at: Any) -> list[Any]:
        lane, pairs = cute.arch.lane_idx(), cute.make_rmem_tensor(16, Uint32)
        for piece in range(4):
            words = ptx.load_shared_16_bytes(at + self.place(lane // 4, lane % 4 * 4 + piece))
            for i in range(4):  # into the order of widening.py
                selector = 0x7632 if i % 2 else 0x5410
                pairs[4 * piece + i] = ptx.permute_bytes(words[i // 2], words[i // 2 + 2], selector)
        self.round_group(pairs)
        return [pairs[i] for i in range(16)]

    @cute.jit
    def round_group(self, pairs: Any) -> None:
        largest = _largest_size(pairs)
        scale = cutlass.max(((largest + 0x20) & 0xFF80) - 0x100, 0x40)  # a bf16's bits
        is_huge = largest >= 0x7C00  # where `_round` would overflow
        if is_huge:
            _multiply(pairs, 0x3B80)  # 2^-8
            scale -= 8 << 7
        _round(pairs, Uint32(scale) * 0x10001)
        if is_huge:
            _multiply(pairs, cutlass.select_(largest >= 0x7F80, 0x7FC0, 0x4380))  # NaN, or 2^8


def _largest_size(pairs: Any) -> Any:
    code = "max.NaN.xorsign.abs.bf16x2 $0, $1, $2;"
    level = [pairs[i] for i in range(16)]
    while len(level) > 1:
        level = [ptx.asm(code, [Uint32], *level[i : i + 2])[0] for i in range(0, len(level), 2)]
    return Int32(ptx.asm(code, [Uint32], level[0], level[0] >> 16)[0] & 0x7FFF)


def _multiply(pairs: Any, factor: Any) -> None:
    for i in range(16):
        pairs[i] = ptx.multiply_bf16x2(pairs[i], Uint32(factor) * 0x10001)


def _round(pairs: Any, scale: Any) -> None:
    """FP4's step is half of p, the value's power of two or the scale if that is larger.

    So is the last place of 96·p in bf16: adding and subtracting it rounds, ties to even. The choice
    of scale keeps values below 7, so none needs saturating.
    """
    code = """{
        .reg .b32 p, sum;
        and.b32 p, $1, 0x7F807F80;
        max.bf16x2 p, p, $2;
        fma.rn.bf16x2 sum, p, $3, $1;
        fma.rn.bf16x2 $0, p, $4, sum;
    }"""
    for i in range(16):
        pairs[i] = ptx.asm(code, [Uint32], pairs[i], scale, Uint32(0x42C042C0), Uint32(0xC2C0C2C0))[0]
