"""The FP4 products on Hopper, which has no FP4 tensor cores and wins by reading fewer bytes.

A block takes ROWS of the weights and TOKENS of the other side. Packed bytes come through a ring of
stages 256 deep. For each half of a stage, weights are widened into registers, as wgmma's A, and
tokens into shared memory, as its B, while the product of the half before runs. The blocks that
split K form a cluster, and add their parts in order through each other's shared memory.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from precast_kernels.fp4_gemm.operand_cute import Cursor, Operand, Packed, Shuffled, Unquantized
from precast_kernels.hopper import ptx, wgmma
from precast_kernels.hopper.widening import F16_GAIN

OCTET_BYTES = 8 * 128 * 2  # half a stage of eight tokens, widened
# Of widened tokens. A warp that fills one knows only that the product three halves back is over.
BUFFERS = 3


class Arguments(NamedTuple):
    x: Operand
    w: Operand
    out: Any
    alpha_tensor: Any
    alpha: Any
    token_stride: Any
    row_stride: Any
    depth: Any
    split: Any


class Tile(NamedTuple):
    plane: Any
    token: Any
    row: Any
    part: Any


class Product:
    def __init__(
        self, FORMAT: str, FUSED: bool, TOKENS: int, ROWS: int, RESIDENT: int, stages: int,
        **planning: Any,
    ) -> None:  # fmt: skip
        self.tokens, self.rows, self.resident, self.stages = TOKENS, ROWS, RESIDENT, stages
        self.warps, self.octets = ROWS // 16, TOKENS // 8
        self.x = Unquantized() if FUSED else Packed(FORMAT)
        self.w = Shuffled(FORMAT) if FUSED else Packed(FORMAT)
        self.dtype, self.gain = ("f16", F16_GAIN**2) if FORMAT == "nvfp4" else ("bf16", 1.0)
        self.x_start = 2 * self.warps * self.w.size
        self.stage_bytes = self.x_start + self.octets * self.x.size
        self.planning = planning
        self.ring_start = BUFFERS * self.octets * OCTET_BYTES
        self.pitch = 4 * (ROWS + 4)  # of a token's sums, padded for the banks
        self.shared = max(self.ring_start + stages * self.stage_bytes, TOKENS * self.pitch)

    @cute.jit
    def __call__(
        self, x: Any, x_scales: Any, w: Any, w_scales: Any, out: Any, partials: Any,
        alpha_tensor: Any, alpha: Any, tokens: Any, rows: Any, depth: Any, planes: Any, split: Any,
        x_plane_stride: Any, xs_plane_stride: Any, xs_row_stride: Any, xs_group_stride: Any,
        xs_blocked: Any, w_plane_stride: Any, ws_plane_stride: Any, ws_row_stride: Any,
        ws_group_stride: Any, ws_blocked: Any, token_stride: Any, row_stride: Any, stream: Any,
    ) -> None:  # fmt: skip
        arguments = Arguments(
            Operand(x, x_scales, tokens, x_plane_stride,
                    xs_plane_stride, xs_row_stride, xs_group_stride, xs_blocked),
            Operand(w, w_scales, rows, w_plane_stride,
                    ws_plane_stride, ws_row_stride, ws_group_stride, ws_blocked),
            out, alpha_tensor, alpha, token_stride, row_stride, depth, split,
        )  # fmt: skip
        tiles = cute.ceil_div(tokens, self.tokens) * cute.ceil_div(rows, self.rows) * planes
        self.kernel(arguments).launch(
            grid=[split * tiles],
            block=[32 * self.warps],
            cluster=[split, 1, 1],
            stream=stream,
            min_blocks_per_mp=self.resident,
            preferred_smem_carveout=100,  # unless this is given, the DSL asks the build machine's GPU
        )

    @cute.kernel
    def kernel(self, a: Arguments) -> None:
        shared = Int32(cutlass.memory.SmemAllocator().allocate(self.shared, 128).toint())
        tile = self.find_tile(a)
        w_rows, x_rows = self.cursors(a, tile)
        stages = (a.depth + 255) // 256
        begin, end = tile.part * stages // a.split, (tile.part + 1) * stages // a.split
        total = cute.make_rmem_tensor(self.tokens // 2, Float32)
        total.fill(0.0)
        alpha = a.alpha * self.gain
        for stage in cutlass.range(begin, begin + self.stages - 1, unroll=1):
            self.request(a, w_rows, x_rows, shared, stage, end)
        if a.alpha_tensor.toint() != 0:
            alpha *= cute.make_tensor(a.alpha_tensor, 1)[0]
        for stage in cutlass.range(begin, end, unroll=1):
            self.request(a, w_rows, x_rows, shared, stage + self.stages - 1, end)
            cute.arch.cp_async_wait_group(self.stages - 1)
            cute.arch.sync_warp()
            for half in cutlass.range_constexpr(2):
                self.multiply_half(a, shared, stage, half, total)
        wgmma.wait()
        wgmma.pin(total)
        cute.arch.sync_threads()  # the sums take the place of the operands
        self.share_sums(shared, total)
        if a.split == 1:
            cute.arch.sync_threads()
        else:
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        self.add_parts(a, tile, shared, alpha)
        if a.split > 1:  # a block's memory must outlive the others' reads
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

    def find_tile(self, a: Arguments) -> Tile:
        """Tiles of the same weights are neighbours, so that they meet in L2."""
        block, split = Uint32(cute.arch.block_idx()[0]), Uint32(a.split)
        token_tiles = Uint32(a.x.count + self.tokens - 1) // self.tokens
        row_tiles = Uint32(a.w.count + self.rows - 1) // self.rows
        row_tile = block // split // token_tiles
        return Tile(
            plane=Int32(row_tile // row_tiles),
            token=Int32(block // split % token_tiles) * self.tokens,
            row=Int32(row_tile % row_tiles) * self.rows,
            part=Int32(block % split),
        )

    def my_octets(self) -> list[Any]:
        """Of the tokens. Where there are too few for every warp, blocks pick different warps."""
        turn = Uint32(cute.arch.thread_idx()[0] // 32 + cute.arch.block_idx()[0]) % self.warps
        return [Int32(turn) + first for first in range(0, self.octets, self.warps)]

    def cursors(self, a: Arguments, tile: Tile) -> tuple[list[Cursor], list[Cursor]]:
        """A row past the end reads the last one, and its result is dropped."""
        warp, g = cute.arch.thread_idx()[0] // 32, cute.arch.lane_idx() // 4
        rows = [cutlass.min(tile.row + 16 * warp + 8 * i + g, a.w.count - 1) for i in range(2)]
        tokens = [cutlass.min(tile.token + 8 * o + g, a.x.count - 1) for o in self.my_octets()]
        return (
            [self.w.cursor(a.w, tile.plane, row, a.depth) for row in rows],
            [self.x.cursor(a.x, tile.plane, token, a.depth) for token in tokens],
        )

    def slot(self, shared: Any, stage: Any) -> Any:
        return shared + self.ring_start + Int32(Uint32(stage) % self.stages) * self.stage_bytes

    @cute.jit
    def request(
        self, a: Arguments, w_rows: list[Cursor], x_rows: list[Cursor], shared: Any, stage: Any,
        end: Any,
    ) -> None:  # fmt: skip
        if stage < end:
            slot, warp = self.slot(shared, stage), cute.arch.thread_idx()[0] // 32
            for i in cutlass.range_constexpr(2):
                to = slot + (2 * warp + i) * self.w.size
                self.w.request(a.w, w_rows[i], stage, a.depth >> 5, to)
            for i in cutlass.range_constexpr(len(x_rows)):
                octet = self.my_octets()[i]
                if octet < self.octets:
                    to = slot + self.x_start + octet * self.x.size
                    self.x.request(a.x, x_rows[i], stage, a.depth >> 5, to)
        cute.arch.cp_async_commit_group()

    def multiply_half(self, a: Arguments, shared: Any, stage: Any, half: int, total: Any) -> None:
        slot, warp = self.slot(shared, stage), cute.arch.thread_idx()[0] // 32
        inside = 8 * stage + 4 * half + cute.arch.lane_idx() % 4 < a.depth >> 5
        widened = shared + Int32(Uint32(2 * stage + half) % BUFFERS) * self.octets * OCTET_BYTES
        for octet in self.my_octets():
            self.widen_tokens(slot, widened, octet, half, inside)
        weights = cute.make_rmem_tensor((2, 16), Uint32)
        for i in range(2):
            for j, pair in enumerate(self.w.read(slot + (2 * warp + i) * self.w.size, half, inside)):
                weights[i, j] = pair
        wgmma.pin(weights)
        if not self.planning.get('nofence'):
          cute.arch.fence_view_async_shared()  # wgmma reads through the async proxy
        cute.arch.sync_threads()
        tokens = wgmma.descriptor(widened, leading=128, stride=OCTET_BYTES)
        wgmma.begin()
        for step in range(8):
            operand = [weights[4 * step + i] for i in range(4)]
            wgmma.multiply(total, operand, tokens + 16 * step, self.dtype)
        wgmma.commit()
        wgmma.wait(1)

    @cute.jit
    def widen_tokens(
        self, slot: Any, widened: Any, octet: Any, half: cutlass.Constexpr, inside: Any
    ) -> None:
        """Pair p of each lane makes 8 × 8 matrix p, which is just where the weights have it."""
        if octet < self.octets:
            pairs = self.x.read(slot + self.x_start + octet * self.x.size, half, inside)
            at = widened + octet * OCTET_BYTES + 16 * cute.arch.lane_idx()
            for p in cutlass.range_constexpr(0, 16, 4):
                ptx.store_matrices(at + 128 * p, pairs[p : p + 4])

    def share_sums(self, shared: Any, total: Any) -> None:
        warp, lane = cute.arch.thread_idx()[0] // 32, cute.arch.lane_idx()
        at = shared + lane % 4 * 2 * self.pitch + 4 * (16 * warp + lane // 4)
        for i in range(self.tokens // 2):
            ptx.store_shared(at + (i // 4 * 8 + i % 2) * self.pitch + i // 2 % 2 * 32, total[i])

    @cute.jit
    def add_parts(self, a: Arguments, tile: Tile, shared: Any, alpha: Any) -> None:
        """The cluster's threads take turns at runs of four rows."""
        threads, runs = 32 * self.warps, self.rows // 4
        count = cutlass.min(a.x.count - tile.token, self.tokens) * runs
        first = tile.part * threads + cute.arch.thread_idx()[0]
        sums = cute.make_rmem_tensor(4, Float32)
        for run in cutlass.range(first, count, a.split * threads, unroll=1):
            token, row = Int32(Uint32(run) // runs), Int32(Uint32(run) % runs * 4)
            sums.fill(0.0)
            for part in cutlass.range(0, a.split, 2, unroll=1):
                self.add_two_parts(a, shared + token * self.pitch + 4 * row, part, sums)
            sums.store(sums.load() * alpha)
            self.store(a, tile.plane, tile.token + token, tile.row + row, sums)

    def add_two_parts(self, a: Arguments, at: Any, part: Any, sums: Any) -> None:
        first = ptx.load_from_cluster(at, part)
        second = ptx.load_from_cluster(at, cutlass.min(part + 1, a.split - 1))
        for i in range(4):
            partial = sums[i] + first[i]
            sums[i] = cutlass.select_(part + 1 < a.split, partial + second[i], partial)

    @cute.jit
    def store(self, a: Arguments, plane: Any, token: Any, row: Any, sums: Any) -> None:
        offset = Int64(plane) * a.x.count * a.w.count + token * a.token_stride + row * a.row_stride
        address = a.out.toint() + 2 * offset
        dtype = "f16" if cutlass.const_expr(a.out.dtype is cutlass.Float16) else "bf16"
        words = [ptx.pack_pair(sums[0], sums[1], dtype), ptx.pack_pair(sums[2], sums[3], dtype)]
        if (a.row_stride == 1) & (address & 7 == 0) & (row + 4 <= a.w.count):
            ptx.asm("st.global.v2.b32 [$0], {$1, $2};", [], address, *words, pure=False)
        else:
            for i in cutlass.range_constexpr(4):
                if row + i < a.w.count:
                    at, value = address + 2 * i * a.row_stride, words[i // 2] >> (i % 2 * 16)
                    ptx.asm("st.global.u16 [$0], $1;", [], at, value, pure=False)
