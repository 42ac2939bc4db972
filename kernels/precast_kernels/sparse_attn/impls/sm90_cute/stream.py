"""The pipeline that brings keys and values from the cache to shared memory, by TMA.

A stage holds `tile_n` keys, their values, and a *note* of four words that tells the consumers what
to do with them. The stream ends with a stage that has only a note, whose first word is END.

No load reads past the last key that it is allowed, where there may be NaN. The box is moved back to
end at that key instead, and what then lies before the block's start arrives as zeros.

For wgmma, an e4m3 tile lands where the second half of its bf16 form belongs. *Dequant warps* widen
it in place, row by row, and only then is the stage full.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from precast_kernels.device import e4m3, memory, ptx, tma
from precast_kernels.device.attention_mma import AttentionMma
from precast_kernels.device.pipeline import Pipeline, PipelineState, lay_out
from precast_kernels.sparse_attn.impls.sm90_cute.arguments import BLOCK, HEAD_DIM

END = -1
DEQUANT_WARPS = 3  # those of the producer's warpgroup, apart from the producer
_NOTE_BYTES = 16


class Cache(NamedTuple):
    """K and V as bytes `[channel, token, head, block]`. A block is a page plus a first token."""

    k: tma.TensorMap
    v: tma.TensorMap


class KeyValueStream:
    """A stream's layout, known at compile time. Its methods take `smem`, where that starts.

    Args:
        mma: what reads the tiles, and so says how they must lie.
        element_bytes: of the cache.
        evict_first: whether the tiles are read just once, and so should push little out of L2.
    """

    def __init__(
        self, mma: AttentionMma, *, stages: int, element_bytes: int, evict_first: bool = False
    ) -> None:
        self.mma, self.element_bytes, self.evict_first = mma, element_bytes, evict_first
        self.tile_n = mma.slab_bytes // tma.SWIZZLE_BYTES
        self.box = (tma.SWIZZLE_BYTES, self.tile_n, 1, 1)
        self.dequantizes = element_bytes < mma.element_bytes
        self.tiles = Pipeline(stages, 2 * mma.tile_bytes)
        self.notes = Pipeline(stages, _NOTE_BYTES)
        self.landing = self.notes if self.dequantizes else self.tiles  # whose barriers TMA fills
        self.size = lay_out([self.tiles, self.notes])

    def describe(self, k: cute.Tensor, v: cute.Tensor) -> Cache:
        """Makes the tensor maps, in host code."""
        return Cache(self._make_tensor_map(k), self._make_tensor_map(v))

    def init_barriers(self, smem: Int32, *, consumer_threads: int) -> None:
        """Sets up the barriers. One thread calls this, before a sync."""
        producers = 1 + 32 * DEQUANT_WARPS if self.dequantizes else 1
        self.tiles.init_barriers(smem, producers=producers, consumers=consumer_threads)
        if self.dequantizes:
            self.notes.init_barriers(smem, producers=1, consumers=1)

    def moved_back(self, first_key: Int32, keys: Int32) -> Int32:
        """Returns by how much a tile must move back, to end within a block's first `keys`."""
        return cutlass.max(first_key + self.tile_n - keys, 0)

    def load(
        self,
        smem: Int32,
        state: PipelineState,
        cache: Cache,
        corner: tuple[Int32, Int32, Int32],
        note: Sequence[Int32],
    ) -> None:
        """Fills a stage from the `corner` (token, head, block) on. The producer warp calls this."""
        self._start_stage(smem, state, note, 2 * self.tile_n * HEAD_DIM * self.element_bytes)
        barrier = self.landing.full_barrier(smem, state)
        first_slab = self.mma.slabs - self.element_bytes
        for tensor_map, tile in zip(cache, self.addresses(smem, state), strict=True):
            for slab in range(self.element_bytes):
                destination = tile + (first_slab + slab) * self.mma.slab_bytes
                channel = slab * tma.SWIZZLE_BYTES
                tma.load_box_at(
                    tensor_map,
                    self.box,
                    (channel, *corner),
                    destination,
                    barrier,
                    evict_first=self.evict_first,
                )

    def end(self, smem: Int32, state: PipelineState) -> None:
        """Sends the last stage. The producer warp calls this."""
        self._start_stage(smem, state, [END], 0)

    def wait(self, smem: Int32, state: PipelineState) -> Int32:
        """Waits until a stage is full, and returns its note's first word."""
        self.tiles.consumer_wait(smem, state)
        return self._first_word(smem, state)

    def note(self, smem: Int32, state: PipelineState) -> list[Int32]:
        """Returns a full stage's whole note."""
        return memory.load_shared_v4(self.notes.buffer(smem, state), Int32)

    def addresses(self, smem: Int32, state: PipelineState) -> tuple[Int32, Int32]:
        """Returns where a stage's keys and values are."""
        keys = self.tiles.buffer(smem, state)
        return keys, keys + self.mma.tile_bytes

    def release(self, smem: Int32, state: PipelineState) -> PipelineState:
        """Gives a stage back, and returns the next. Every consumer thread calls this."""
        self.tiles.consumer_release(smem, state)
        return self.tiles.advance(state)

    @cute.jit
    def dequantize(self, smem: Int32, dequant_warp: Int32) -> None:
        """Widens this warp's share of each stage, until the stream ends."""
        groups, state = self.tile_n // 8, self.tiles.first_state()
        self.landing.consumer_wait(smem, state)
        while self._first_word(smem, state) != END:
            for group in cutlass.range(dequant_warp, 2 * groups, DEQUANT_WARPS, unroll=1):
                tile, group_in_tile = Uint32(group) // groups, Uint32(group) % groups
                offset = tile * self.mma.tile_bytes + group_in_tile * 8 * tma.SWIZZLE_BYTES
                self._widen_8_rows(self.tiles.buffer(smem, state) + Int32(offset))
            cute.arch.fence_view_async_shared()  # wgmma reads through the async proxy
            self.tiles.producer_commit(smem, state)
            state = self.tiles.advance(state)
            self.landing.consumer_wait(smem, state)
        self.tiles.producer_commit(smem, state)

    def _widen_8_rows(self, first_slab: Int32) -> None:
        """Eight lanes take a row. Half a warp has rows 4 apart, which share no bank."""
        lane, slab_bytes = cute.arch.lane_idx(), self.mma.slab_bytes
        first_row, vector = lane // 8 % 2 * 4 + lane // 16, lane % 8
        words = {}
        for row in (0, 2):
            for slab in range(2):
                offset = tma.swizzled_offset(first_row + row, 4 * slab + vector // 2)
                address = first_slab + slab_bytes + offset + vector % 2 * 8
                code = "ld.shared.v2.b32 {$0, $1}, [$2];"
                words[row, slab] = ptx.asm(code, [Uint32] * 2, address, pure=False)
        cute.arch.sync_warp()  # the stores overwrite what other lanes read
        for (row, slab), (low, high) in words.items():
            address = first_slab + slab * slab_bytes + tma.swizzled_offset(first_row + row, vector)
            memory.store_shared_v4(address, e4m3.to_bf16_pairs(low) + e4m3.to_bf16_pairs(high))

    def _first_word(self, smem: Int32, state: PipelineState) -> Int32:
        word = Int32(memory.load_shared(self.notes.buffer(smem, state)))
        return cute.arch.make_warp_uniform(word)

    @cute.jit
    def _start_stage(
        self, smem: Int32, state: PipelineState, note: list[Int32], size: cutlass.Constexpr[int]
    ) -> None:
        """Waits until the stage is empty, writes its note, and expects `size` bytes."""
        words = [Int32(word) for word in note] + [Int32(0)] * (4 - len(note))
        self.tiles.producer_acquire(smem, state)
        cute.arch.sync_warp()  # or a late lane could see the phase after
        with cute.arch.elect_one():
            memory.store_shared_v4(self.notes.buffer(smem, state), words)
            self.landing.producer_expect(smem, state, size)
            if cutlass.const_expr(self.dequantizes):
                self.tiles.producer_commit(smem, state)

    def _make_tensor_map(self, tensor: cute.Tensor) -> tma.TensorMap:
        """A flat cache, which has one page, is described as blocks that start at every token."""
        pages, heads, tokens, _ = tensor.shape
        page_stride, head_stride, token_stride = (
            self.element_bytes * Int64(stride) for stride in tensor.stride[:3]
        )
        blocks = Int32(cutlass.select_(pages == 1, tokens, pages))
        block_stride = Int64(cutlass.select_(pages == 1, token_stride, page_stride))
        shape = (HEAD_DIM * self.element_bytes, BLOCK, heads, blocks)
        strides = (token_stride, head_stride, block_stride)
        return tma.make_tensor_map(tensor.iterator, shape, strides, self.box)
