"""How the Hopper product reads an operand: eight rows at a time, 256 values a stage.

Lane 4g + t of a warp works on row g, and on chunk t of each half of a stage; a chunk is 32
values. The warp that copies eight rows also reads them, so only its own lanes need to agree.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from precast_kernels.hopper import ptx
from precast_kernels.hopper.widening import chunk_factors, widen, widen_nvfp4_to_f16


class Operand(NamedTuple):
    values: Any
    scales: Any
    count: Any
    plane_stride: Any
    scale_plane_stride: Any
    scale_row_stride: Any
    scale_group_stride: Any
    blocked: Any


class Cursor(NamedTuple):
    """A lane's addresses in stage 0."""

    values: Any
    scales: Any


class Packed:
    """Row-major FP4. In shared memory, each half has 16 bytes a lane; then come 4 of scales."""

    size = 2 * 512 + 128
    chunk_stride = 16

    def __init__(self, fp4_format: str) -> None:
        self.format = fp4_format
        self.groups_per_chunk = 1 if fp4_format == "mxfp4" else 2

    def cursor(self, side: Operand, plane: Any, row: Any, depth: Any) -> Cursor:
        values = side.values.toint() + plane * side.plane_stride + Int64(row) * (depth // 2)
        tiled = row // 128 * side.scale_row_stride + (row % 32 * 16 + row % 128 // 32 * 4)
        within = Int64(cutlass.select_(side.blocked != 0, tiled, row * side.scale_row_stride))
        scales = side.scales.toint() + plane * side.scale_plane_stride + within
        return Cursor(values + cute.arch.lane_idx() % 4 * 16, scales)

    def request(self, side: Operand, cursor: Cursor, stage: Any, chunks: Any, to: Any) -> None:
        lane = cute.arch.lane_idx()
        for half in range(2):
            first = 8 * stage + 4 * half
            address = cursor.values + Int64(first) * self.chunk_stride
            ptx.copy_async(to + 512 * half + 16 * lane, address, 16, first + lane % 4 < chunks)
        self.request_scales(side, cursor, stage, chunks, to + 1024 + 4 * lane)

    @cute.jit
    def request_scales(self, side: Operand, cursor: Cursor, stage: Any, chunks: Any, to: Any) -> None:
        """A row's four lanes take four of its scales each."""
        step = side.scale_group_stride
        first = 8 * self.groups_per_chunk * stage + 4 * (cute.arch.lane_idx() % 4)
        end = cutlass.min(chunks, 8 * stage + 8) * self.groups_per_chunk
        strays = side.scales.toint() | side.scale_plane_stride | side.scale_row_stride
        if (step == 1) & ((Int32(strays) | chunks * self.groups_per_chunk) & 3 == 0):
            offset = first * Int32(cutlass.select_(side.blocked != 0, 128, 1))
            ptx.copy_async(to, cursor.scales + offset, 4, first < end)
        else:
            for i in cutlass.range(4, unroll=1):
                byte = Uint32(0)
                if first + i < end:
                    offset = first * Int64(cutlass.select_(side.blocked != 0, Int64(128), step))
                    address = cursor.scales + offset + i * step
                    byte = ptx.asm("ld.global.nc.u8 $0, [$1];", [Uint32], address, pure=False)[0]
                ptx.store_shared(to + i, byte, "u8")

    def read(self, at: Any, half: int, inside: Any) -> list[Any]:
        """The sixteen pairs of the lane's chunk. Past the end of the row, they are zero."""
        lane = cute.arch.lane_idx()
        words = ptx.load_shared_16_bytes(at + 512 * half + 16 * lane)
        scales = at + 1024 + lane // 4 * 16 + (4 * half + lane % 4) * self.groups_per_chunk
        if self.format == "nvfp4":
            return widen_nvfp4_to_f16(words, ptx.load_shared(scales, "u16"))
        return widen(words, chunk_factors("mxfp4", ptx.load_shared(scales, "u8"), 0))


class Shuffled(Packed):
    """MXFP4 in AMD's layout, where one word has a lane's scales for both halves of two rows."""

    chunk_stride = 256

    def cursor(self, side: Operand, plane: Any, row: Any, depth: Any) -> Cursor:
        chunk = cute.arch.lane_idx() % 4
        values = side.values.toint() + Int64(row // 16) * depth * 8 + (row % 16 * 16 + chunk * 256)
        scales = side.scales.toint() + row // 32 * 32 * side.scale_row_stride
        return Cursor(values, scales + (row % 16 * 4 + chunk * 64))

    def request_scales(self, side: Operand, cursor: Cursor, stage: Any, chunks: Any, to: Any) -> None:
        ptx.copy_async(to, cursor.scales + Int64(stage) * 256, 4, stage >= 0)

    def read(self, at: Any, half: int, inside: Any) -> list[Any]:
        lane, warp = cute.arch.lane_idx(), cute.arch.thread_idx()[0] // 32
        words = ptx.load_shared_16_bytes(at + 512 * half + 16 * lane)
        scale = ptx.load_shared(at + 1024 + 4 * lane + 2 * half + warp % 2, "u8")
        scale = Uint32(cutlass.select_(inside, scale, Uint32(0)))  # padding may be NaN
        return widen(words, chunk_factors("mxfp4", scale, 0))


class Unquantized:
    """bf16 that comes out as MXFP4 would. A lane's four pieces of 16 bytes lie PITCH apart."""

    PITCH = 512 + 16  # the lanes that copy one chunk then hit different banks
    size = 8 * PITCH

    def cursor(self, side: Operand, plane: Any, row: Any, depth: Any) -> Cursor:
        row_start = side.values.toint() + Int64(row) * depth * 2
        return Cursor(row_start + cute.arch.lane_idx() % 4 * 16, Int64(0))

    def request(self, side: Operand, cursor: Cursor, stage: Any, chunks: Any, to: Any) -> None:
        lane = cute.arch.lane_idx()
        to += lane % 4 * self.PITCH + lane // 4 * 64
        for i in range(8):
            at = to + i // 4 * 4 * self.PITCH + i % 4 * 16
            ptx.copy_async(at, cursor.values + Int64(stage) * 512 + 64 * i, 16, 8 * stage + i < chunks)

    def read(self, at: Any, half: int, inside: Any) -> list[Any]:
        pairs = cute.make_rmem_tensor(16, Uint32)
        for piece in range(4):
            address = at + (4 * half + piece) * self.PITCH + 16 * cute.arch.lane_idx()
            words = ptx.load_shared_16_bytes(address)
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
