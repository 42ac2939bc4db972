"""The producer warps of the wgmma kernel, which keep one operand's pipeline full."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from precast_kernels.device import ptx, tma
from precast_kernels.device.pipeline import Pipeline, PipelineState
from precast_kernels.fp4_gemm.impls.sm90.arguments import Operand, Tile
from precast_kernels.fp4_gemm.impls.sm90_wgmma.operands import (
    Packed,
    Shuffled,
    TensorMaps,
    Unquantized,
)
from precast_kernels.fp4_gemm.impls.sm90_wgmma.scale_copy import PRODUCER_WARPS

PRODUCER_REGISTERS = 40


class WorkTile(NamedTuple):
    """A CTA's tile, its range of k-tiles, and the start of its shared memory."""

    tile: Tile
    split_index: Int32
    k_begin: Int32
    k_end: Int32
    smem: Int32


class Producer:
    """One warp loads by TMA. Where TMA can't take the scales, all the warps copy those."""

    def __init__(self, layout: Packed | Shuffled | Unquantized, stages: int) -> None:
        self.layout = layout
        self.pipeline = Pipeline(stages, layout.size, spin=True)

    def init_barriers(self, operand: Operand, smem: Int32, consumers: int) -> None:
        """Initializes the pipeline, whose stages `consumers` threads read."""
        producers = cutlass.select_(operand.tma_aligned != 0, 1, 1 + 32 * PRODUCER_WARPS)
        self.pipeline.init_barriers(smem, producers=producers, consumers=consumers)

    @cute.jit
    def run(
        self, operand: Operand, maps: TensorMaps, work: WorkTile, first_row: Int32, thread: Int32
    ) -> None:
        """Loads all the k-tiles. `thread` counts among this operand's producers."""
        is_first_warp = cute.arch.make_warp_uniform(thread // 32) == 0
        for tensor_map in maps:
            tma.prefetch_tensor_map(tensor_map)
        cute.arch.sync_threads()  # the barriers are ready
        if operand.tma_aligned != 0:
            if is_first_warp:
                self.load_all(maps, work, first_row)
        elif cutlass.const_expr(self.layout.scale_copy is not None):
            self.load_and_copy_scales(operand, maps[:1], work, first_row, thread, is_first_warp)

    @cute.jit
    def load_all(self, maps: TensorMaps, work: WorkTile, first_row: Int32) -> None:
        """Loads values and scales by TMA."""
        state = self.pipeline.first_state()
        for k_tile in cutlass.range(work.k_begin, work.k_end, unroll=1):
            self.pipeline.producer_acquire(work.smem, state)
            self.load(maps, work, first_row, k_tile, state)
            state = self.pipeline.advance(state)

    @cute.jit
    def load_and_copy_scales(
        self,
        operand: Operand,
        maps: TensorMaps,
        work: WorkTile,
        first_row: Int32,
        thread: Int32,
        is_first_warp: Boolean,
    ) -> None:
        """Loads values by TMA, and scales thread by thread."""
        assert isinstance(self.layout, Packed)
        cursor = self.layout.scale_copy.cursor(operand, work.tile.batch, first_row, thread)
        state = self.pipeline.first_state()
        for k_tile in cutlass.range(work.k_begin, work.k_end, unroll=1):
            self.pipeline.producer_acquire(work.smem, state)
            if is_first_warp:
                self.load(maps, work, first_row, k_tile, state)
            scales = self.pipeline.buffer(work.smem, state) + self.layout.load_bytes[0]
            full = self.pipeline.full_barrier(work.smem, state)
            box = self.layout.scale_box_index(k_tile)
            self.layout.scale_copy.copy(operand, cursor, thread, box, scales, full)
            state = self.pipeline.advance(state)
        ptx.asm("cp.async.wait_all;", [], pure=False)

    @cute.jit
    def load(
        self,
        maps: TensorMaps,
        work: WorkTile,
        first_row: Int32,
        k_tile: Int32,
        state: PipelineState,
    ) -> None:
        """Starts the TMA loads of one k-tile, one for each of `maps`."""
        stage = self.pipeline.buffer(work.smem, state)
        full = self.pipeline.full_barrier(work.smem, state)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, sum(self.layout.load_bytes[: len(maps)]))
        self.layout.load(maps, work.tile.batch, first_row // self.layout.rows, k_tile, stage, full)
