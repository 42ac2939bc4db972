"""The Hopper product for many tokens, on wgmma.

Producer warps widen the tokens into a ring in shared memory, as wgmma's B. Each consumer warpgroup
widens its 64 rows of weights into registers, as A, while its product of the step before runs. Every
warp brings in its own packed bytes, some steps ahead. The blocks that split K form a cluster, and
add their parts in order through each other's shared memory.
"""

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from precast_kernels.fp4_gemm.operand_cute import Cursor, Operand
from precast_kernels.fp4_gemm.tile_cute import Arguments, Tile, Tiling
from precast_kernels.hopper import ptx, wgmma

OCTET_BYTES = 8 * 128 * 2  # a step of eight tokens, widened
RUNS_AT_ONCE = 4  # so that the reads from other blocks overlap


class Feed:
    """One warp's ring of packed octets."""

    def __init__(self, reader: Any, stages: int) -> None:
        self.reader, self.stages, self.size = reader, stages, stages * reader.size

    def slot(self, ring: Any, stage: Any) -> Any:
        return ring + Int32(Uint32(stage) % self.stages) * self.reader.size

    @cute.jit
    def advance(self, side: Operand, cursor: Cursor, ring: Any, stage: Any, end: Any) -> None:
        """Requests a later stage, and waits for this one."""
        cute.arch.sync_warp()
        coming = stage + self.stages - 1
        if coming < end:
            self.reader.request(side, cursor, coming, self.slot(ring, coming))
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(self.stages - 1)
        cute.arch.sync_warp()

    def read(self, cursor: Cursor, ring: Any, stage: Any, step: int) -> list[list[Any]]:
        slot = self.slot(ring, stage)
        return [self.reader.read(cursor, stage, step, slot, i) for i in range(self.reader.octets)]


class WideKernel:
    def __init__(self, tiling: Tiling, producers: int, stages: int, buffers: int) -> None:
        self.tiling, self.buffers = tiling, buffers
        self.consumers, self.producers = tiling.rows // 16, producers  # warps
        self.threads = 32 * (self.consumers + producers)
        self.x, self.w = (Feed(r, stages) for r in tiling.readers(tiling.tokens // producers, 16))
        self.steps = self.w.reader.steps
        self.buffer_bytes = tiling.tokens // 8 * OCTET_BYTES
        self.w_start = buffers * self.buffer_bytes
        self.x_start = self.w_start + self.consumers * self.w.size
        self.shared = max(self.x_start + producers * self.x.size, tiling.sums_bytes)

    @cute.kernel
    def kernel(self, a: Arguments) -> None:
        thread, memory = cute.arch.thread_idx()[0], cutlass.memory.SmemAllocator()
        shared = Int32(memory.allocate(self.shared, 128).toint())
        full = memory.allocate_array(Int64, 2 * self.buffers)  # and then as many for `empty`
        if thread < self.buffers:
            cute.arch.mbarrier_init(full + thread, 32 * self.producers)
            cute.arch.mbarrier_init(full + self.buffers + thread, 32 * self.consumers)
        number = Int32(Uint32(cute.arch.block_idx()[0]) // Uint32(a.split))
        tile, part = self.tiling.find(a, number), cute.arch.block_idx()[0] - number * a.split
        turns = Uint32(a.w.chunks + 7) >> 3
        begin = 2 // self.steps * Int32(Uint32(part) * turns // Uint32(a.split))
        end = 2 // self.steps * Int32(Uint32(part + 1) * turns // Uint32(a.split))
        begin, end = cute.arch.make_warp_uniform(begin), cute.arch.make_warp_uniform(end)
        alpha = self.tiling.alpha(a)
        cute.arch.sync_threads()
        warp = cute.arch.make_warp_uniform(thread // 32)
        if warp < self.consumers:
            self.consume(a, tile, warp, shared, full, begin, end)
        else:
            self.produce(a, tile, warp - self.consumers, shared, full, begin, end)
        cute.arch.sync_threads()
        if a.split > 1:
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        self.add_parts(a, tile, part, shared, alpha)
        if a.split > 1:  # a block's memory must outlive the others' reads
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

    @cute.jit
    def produce(
        self, a: Arguments, tile: Tile, warp: Any, shared: Any, full: Any, begin: Any, end: Any
    ) -> None:
        ring, first = shared + self.x_start + warp * self.x.size, warp * self.x.reader.octets
        cursor = self.x.reader.cursor(a.x, tile.plane, tile.token + 8 * first)
        for stage in cutlass.range(begin + 1 - self.x.stages, end, unroll=1):
            self.x.advance(a.x, cursor, ring, stage, end)
            if stage >= begin:
                for step in cutlass.range_constexpr(self.steps):
                    octets = self.x.read(cursor, ring, stage, step)
                    count = (stage - begin) * self.steps + step
                    buffer, phase = ptx.ring_position(count, self.buffers)
                    ptx.wait(full + self.buffers + buffer, phase ^ 1)
                    self.store_tokens(
                        octets, shared + buffer * self.buffer_bytes + first * OCTET_BYTES
                    )
                    cute.arch.fence_view_async_shared()  # wgmma reads through the async proxy
                    cute.arch.mbarrier_arrive(full + buffer)

    def store_tokens(self, octets: list[list[Any]], to: Any) -> None:
        """Pair p of each lane makes 8 × 8 matrix p, which is just where the weights have it."""
        for i, pairs in enumerate(octets):
            for p in range(0, 16, 4):
                at = to + i * OCTET_BYTES + 128 * p + 16 * cute.arch.lane_idx()
                ptx.store_matrices(at, pairs[p : p + 4])

    @cute.jit
    def consume(
        self, a: Arguments, tile: Tile, warp: Any, shared: Any, full: Any, begin: Any, end: Any
    ) -> None:
        ring = shared + self.w_start + warp * self.w.size
        cursor = self.w.reader.cursor(a.w, tile.plane, tile.row + 16 * warp)
        total = cute.make_rmem_tensor(self.tiling.tokens // 2, Float32)
        total.fill(0.0)
        for stage in cutlass.range(begin + 1 - self.w.stages, begin, unroll=1):
            self.w.advance(a.w, cursor, ring, stage, end)
        # Two steps a turn, so that one's registers are filled while the other's are being read.
        for first in cutlass.range(begin, end, 2 // self.steps, unroll=1):
            for i in cutlass.range_constexpr(2):
                stage, count = first + i // self.steps, (first - begin) * self.steps + i
                if cutlass.const_expr(i % self.steps == 0):
                    self.w.advance(a.w, cursor, ring, stage, end)
                octets = self.w.read(cursor, ring, stage, i % self.steps)
                self.multiply(octets, shared, full, count, total)
                wgmma.wait(1)
                if count > 0:
                    before = ptx.ring_position(count - 1, self.buffers)[0]
                    cute.arch.mbarrier_arrive(full + self.buffers + before)
        wgmma.wait()
        wgmma.pin(total)
        # The sums take the place of what another warpgroup may still be reading.
        cute.arch.barrier(barrier_id=1, number_of_threads=32 * self.consumers)
        self.tiling.share(shared, 16 * warp, total)

    def multiply(
        self, octets: list[list[Any]], shared: Any, full: Any, count: Any, total: Any
    ) -> None:
        weights = cute.make_rmem_tensor((2, 16), Uint32)
        for i, pairs in enumerate(octets):
            for p, pair in enumerate(pairs):
                weights[i, p] = pair
        wgmma.pin(weights)
        buffer, phase = ptx.ring_position(count, self.buffers)
        ptx.wait(full + buffer, phase)
        at = shared + buffer * self.buffer_bytes
        tokens = wgmma.descriptor(at, leading=128, stride=OCTET_BYTES)
        wgmma.begin()
        for k in range(8):
            operand = [weights[4 * k + i] for i in range(4)]
            wgmma.multiply(total, operand, tokens + 16 * k, self.tiling.dtype)
        wgmma.commit()

    @cute.jit
    def add_parts(self, a: Arguments, tile: Tile, part: Any, shared: Any, alpha: Any) -> None:
        """The cluster's threads take turns at the runs."""
        runs, turn = self.tiling.count_runs(a, tile), a.split * self.threads
        mine = cute.arch.thread_idx()[0] // 32 * 32 * a.split + part * 32 + cute.arch.lane_idx()
        sums = cute.make_rmem_tensor((4, RUNS_AT_ONCE), Float32)
        for first in cutlass.range(mine, runs, RUNS_AT_ONCE * turn, unroll=1):
            sums.fill(0.0)
            for rank in cutlass.range(a.split, unroll=1):
                if rank == part:
                    self.add_part(shared, first, turn, runs, None, sums)
                else:
                    self.add_part(shared, first, turn, runs, rank, sums)
            sums.store(sums.load() * alpha)
            for i in cutlass.range_constexpr(RUNS_AT_ONCE):
                if first + i * turn < runs:
                    self.tiling.store(a, tile, first + i * turn, sums[None, i])

    def add_part(self, shared: Any, first: Any, turn: Any, runs: Any, rank: Any, sums: Any) -> None:
        """With no `rank`, it is this block's own."""
        for i in range(RUNS_AT_ONCE):
            at = shared + self.tiling.run_offset(cutlass.min(first + i * turn, runs - 1))
            own = rank is None
            run = ptx.load_shared_16_bytes(at, Float32) if own else ptx.load_from_cluster(at, rank)
            for j, value in enumerate(run):
                sums[j, i] += value
