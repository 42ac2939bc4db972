"""The Hopper product for a few tokens, where reading the weights and starting up take the time.

Each warp of a block has the whole tile, and takes every so many stages of K through a ring of its
own, so no warp waits for another. Both sides are widened in registers and feed warp MMAs. At the
end, the warps' sums are added in order.
"""

from typing import Any

import cutlass
from cutlass import Float32, Int32, Uint32, cute

from precast_kernels.fp4_gemm.operand_cute import Cursor
from precast_kernels.fp4_gemm.tile_cute import Arguments, Tiling
from precast_kernels.hopper import ptx


class NarrowKernel:
    def __init__(self, tiling: Tiling, warps: int, stages: int) -> None:
        self.tiling, self.warps, self.stages = tiling, warps, stages
        self.threads = 32 * warps
        self.x, self.w = tiling.readers(tiling.tokens, tiling.rows)
        self.stage_bytes = self.w.size + self.x.size
        self.warp_bytes = max(stages * self.stage_bytes, tiling.sums_bytes)

    @cute.kernel
    def kernel(self, a: Arguments) -> None:
        memory = cutlass.memory.SmemAllocator().allocate(self.warps * self.warp_bytes, 128)
        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
        ring = Int32(memory.toint()) + warp * self.warp_bytes
        tile = self.tiling.find(a, cute.arch.block_idx()[0])
        w = self.w.cursor(a.w, tile.plane, tile.row)
        x = self.x.cursor(a.x, tile.plane, tile.token)
        total = cute.make_rmem_tensor((self.tiling.tokens // 2, self.tiling.rows // 16), Float32)
        total.fill(0.0)
        end, ahead = cute.ceil_div(a.w.chunks, 4 * self.w.steps), (self.stages - 1) * self.warps
        alpha = self.tiling.alpha(a)
        # The first turns only request. One loop for both keeps the code short, and it runs cold.
        for stage in cutlass.range(warp - ahead, end, self.warps, unroll=1):
            if stage + ahead < end:
                slot = self.slot(ring, stage + ahead)
                self.w.request(a.w, w, stage + ahead, slot)
                self.x.request(a.x, x, stage + ahead, slot + self.w.size)
            cute.arch.cp_async_commit_group()
            if stage >= 0:
                cute.arch.cp_async_wait_group(self.stages - 1)
                cute.arch.sync_warp()
                for step in cutlass.range_constexpr(self.w.steps):
                    self.multiply(w, x, stage, step, self.slot(ring, stage), total)
                cute.arch.sync_warp()
        for i in cutlass.range_constexpr(self.tiling.rows // 16):
            self.tiling.share(ring, 16 * i, total[None, i])
        cute.arch.sync_threads()
        thread, runs = cute.arch.thread_idx()[0], self.tiling.count_runs(a, tile)
        for run in cutlass.range(thread, runs, self.threads, unroll=1):
            sums = self.add_warps(Int32(memory.toint()) + self.tiling.run_offset(run), alpha)
            self.tiling.store(a, tile, run, sums)

    def slot(self, ring: Any, stage: Any) -> Any:
        return ring + Int32(Uint32(stage) // self.warps % self.stages) * self.stage_bytes

    def multiply(self, w: Cursor, x: Cursor, stage: Any, step: int, slot: Any, total: Any) -> None:
        """A lane's chunk of a row meets the same chunk of a token, so neither has to move."""
        tokens = [self.x.read(x, stage, step, slot + self.w.size, i) for i in range(self.x.octets)]
        for m in range(self.w.octets // 2):
            upper, lower = (self.w.read(w, stage, step, slot, i) for i in (2 * m, 2 * m + 1))
            for n, pairs in enumerate(tokens):
                sums = [total[4 * n + i, m] for i in range(4)]
                for p in range(0, 16, 2):
                    operand = upper[p], lower[p], upper[p + 1], lower[p + 1]
                    sums = ptx.mma_16x8x16(operand, pairs[p : p + 2], sums, self.tiling.dtype)
                for i in range(4):
                    total[4 * n + i, m] = sums[i]

    def add_warps(self, at: Any, alpha: Any) -> list[Any]:
        parts = [
            ptx.load_shared_16_bytes(at + warp * self.warp_bytes, Float32)
            for warp in range(self.warps)
        ]
        return [sum(column[1:], column[0]) * alpha for column in zip(*parts, strict=True)]
