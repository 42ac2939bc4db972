"""What the two Hopper products share: a block's tile, and the way its sums reach the result."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from precast_kernels.fp4_gemm.operand_cute import Operand, Packed, Shuffled, Unquantized
from precast_kernels.hopper import ptx
from precast_kernels.hopper.widening import F16_GAIN


class Arguments(NamedTuple):
    x: Operand
    w: Operand
    out: Any
    alpha_tensor: Any
    alpha: Any
    token_stride: Any
    row_stride: Any
    split: Any


class Tile(NamedTuple):
    plane: Any
    token: Any
    row: Any


class Tiling:
    def __init__(self, fp4_format: str, fused: bool, tokens: int, rows: int) -> None:
        self.format, self.fused, self.tokens, self.rows = fp4_format, fused, tokens, rows
        self.dtype, self.gain = ("f16", F16_GAIN**2) if fp4_format == "nvfp4" else ("bf16", 1.0)
        self.pitch = 4 * (rows + 4)  # of a token's sums in shared memory, padded for the banks
        self.sums_bytes = tokens * self.pitch

    def readers(self, tokens: int, rows: int) -> tuple[Any, Any]:
        """For warps that each read so many of the tokens, or of the weights."""
        if self.fused:
            return Unquantized(tokens // 8), Shuffled(rows // 8)
        return Packed(self.format, tokens // 8), Packed(self.format, rows // 8)

    def find(self, a: Arguments, number: Any) -> Tile:
        """Tiles of the same weights are neighbours, so that they meet in L2."""
        token_tiles = Uint32(a.x.count + self.tokens - 1) // self.tokens
        row_tiles = Uint32(a.w.count + self.rows - 1) // self.rows
        row_tile = Uint32(number) // token_tiles
        plane = row_tile // row_tiles
        token = Int32(Uint32(number) - row_tile * token_tiles) * self.tokens
        return Tile(Int32(plane), token, Int32(row_tile - plane * row_tiles) * self.rows)

    @cute.jit
    def alpha(self, a: Arguments) -> Any:
        alpha = a.alpha * self.gain
        if a.alpha_tensor.toint() != 0:
            alpha *= cute.make_tensor(a.alpha_tensor, 1)[0]
        return alpha

    def share(self, at: Any, row: Any, total: Any) -> None:
        """Writes a warp's sums of 16 rows, as an MMA leaves them, to shared memory."""
        lane = cute.arch.lane_idx()
        at += lane % 4 * 2 * self.pitch + 4 * (row + lane // 4)
        for i in range(self.tokens // 2):
            ptx.store_shared(at + (i // 4 * 8 + i % 2) * self.pitch + i // 2 % 2 * 32, total[i])

    def count_runs(self, a: Arguments, tile: Tile) -> Any:
        """A run is the sums of one token with four rows."""
        return cutlass.min(a.x.count - tile.token, self.tokens) * (self.rows // 4)

    def run_place(self, run: Any) -> tuple[Any, Any]:
        return Int32(Uint32(run) // (self.rows // 4)), Int32(Uint32(run) % (self.rows // 4) * 4)

    def run_offset(self, run: Any) -> Any:
        token, row = self.run_place(run)
        return token * self.pitch + 4 * row

    @cute.jit
    def store(self, a: Arguments, tile: Tile, run: Any, sums: Any) -> None:
        token, row = self.run_place(run)
        token, row = tile.token + token, tile.row + row
        offset = Int64(tile.plane) * a.x.count * a.w.count
        address = a.out.toint() + 2 * (offset + token * a.token_stride + row * a.row_stride)
        dtype = "f16" if cutlass.const_expr(a.out.dtype is cutlass.Float16) else "bf16"
        words = [ptx.pack_pair(sums[0], sums[1], dtype), ptx.pack_pair(sums[2], sums[3], dtype)]
        if (a.row_stride == 1) & (address & 7 == 0) & (row + 4 <= a.w.count):
            ptx.asm("st.global.v2.b32 [$0], {$1, $2};", [], address, *words, pure=False)
        else:
            for i in cutlass.range(cutlass.min(a.w.count - row, 4), unroll=1):
                value = ptx.permute_bytes(words[0], words[1], 0x10 + 0x22 * i)
                at = address + 2 * i * a.row_stride
                ptx.asm("st.global.u16 [$0], $1;", [], at, value, pure=False)
