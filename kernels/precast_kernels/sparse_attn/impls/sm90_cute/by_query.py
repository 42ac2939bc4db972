"""Prefill by query: a tile of neighbouring queries attends to the blocks on its list.

The CTAs take the tiles in turn. A CTA's consumers have 64 of the TILE_M rows each, and share the
loads of a block, which comes in steps of TILE_N keys. For each step the producer works out every
warp's *duty*, and sends that in the stage's note:

- A consumer skips a step that none of its queries picked.
- Otherwise a warp whose own queries didn't pick it only joins the wgmmas, with no softmax.
- A warp masks a step that some of its queries didn't pick, or don't see the whole of.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute, select_

from precast_kernels.device import memory, ptx, softmax
from precast_kernels.device.pipeline import PipelineState
from precast_kernels.sparse_attn.impls.sm90_cute import row_buffer
from precast_kernels.sparse_attn.impls.sm90_cute.arguments import (
    BLOCK,
    HEAD_DIM,
    Rows,
    Scales,
    log2_group_size,
    rows_of,
)
from precast_kernels.sparse_attn.impls.sm90_cute.prefill import CONSUMER_ROWS, Prefill
from precast_kernels.sparse_attn.impls.sm90_cute.stream import Cache

_RESCALE_THRESHOLD = 8.0
# Up to so many tiles for each SM, every tile gets a CTA of its own. Some tiles are empty, and among
# so few that would not average out.
_FEW_TILES = 4

# A duty's bits. A warp with neither skips the step, and one with only _MASKS masks all of it.
_ATTENDS, _MASKS = 1, 1 << 16


class Params(NamedTuple):
    """The arguments that the device needs. The tiles of all heads are numbered in one run."""

    q: Rows
    out: Rows
    lse: Rows
    tiles: cute.Pointer
    tile_blocks: cute.Pointer
    scales: Scales
    all_tiles: Int32
    tiles_per_head: cute.FastDivmodDivisor
    max_blocks: Int32
    log2_group: Int32


class Tile(NamedTuple):
    """The start of a tile's record, and its KV head."""

    first_query: Int32
    queries: Int32
    blocks: Int32
    head: Int32


class Note(NamedTuple):
    """What the consumers need to know about a step."""

    duties: Int32  # warp w's is shifted left by w
    picked_by: Int32  # a bit for each query
    first_column: Int32  # those before it are zeros, or belong to the step before
    diagonal: Int32  # query i sees the columns up to `diagonal + i`


class ByQuery(Prefill[Params]):
    """`sparse_attn_by_query` for sm90."""

    def __init__(
        self, KV_DTYPE: type[cutlass.Numeric], TILE_M: int, TILE_N: int, STAGES: int
    ) -> None:
        consumers = TILE_M // CONSUMER_ROWS
        super().__init__(kv_dtype=KV_DTYPE, consumers=consumers, tile_n=TILE_N, stages=STAGES)

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        tiles: cute.Tensor,
        tile_blocks: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        sms: Int32,
        softmax_scale_log2: Float32,
        out_scale: Float32,
        k_scale: cute.Pointer,
        v_scale: cute.Pointer,
        stream: CUstream,
    ) -> None:
        heads_k, tile_count, max_blocks, _ = tile_blocks.shape
        params = Params(
            q=rows_of(q),
            out=rows_of(out),
            lse=rows_of(lse),
            tiles=tiles.iterator,
            tile_blocks=tile_blocks.iterator,
            scales=Scales(softmax_scale_log2, out_scale, k_scale, v_scale),
            all_tiles=heads_k * tile_count,
            tiles_per_head=cute.FastDivmodDivisor(tile_count),
            max_blocks=max_blocks,
            log2_group=log2_group_size(q, k),
        )
        ctas = Int32(select_(params.all_tiles <= _FEW_TILES * sms, params.all_tiles, sms))
        self.launch(params, self.stream.describe(k, v), ctas, stream)

    @cute.jit
    def produce(self, params: Params, cache: Cache, smem: Int32) -> None:
        state = self.stream.tiles.first_state()
        first, ctas = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        for index in cutlass.range(first, params.all_tiles, ctas, unroll=1):
            tile = _read_tile(params, index)
            position, keys, _, _ = _read_vector(params.tiles, 2 * Int64(index) + 1)
            for block in cutlass.range(tile.blocks, unroll=1):
                page, first_token, first_key, picked_by = _read_vector(
                    params.tile_blocks, Int64(index) * params.max_blocks + block
                )
                for key in cutlass.range(0, BLOCK, self.mma.tile_n, unroll=1):
                    moved = self.stream.moved_back(key, keys - first_key)
                    diagonal = position - (first_key + key - moved)
                    note = self.write_note(params, tile, picked_by, moved, diagonal)
                    corner = key - moved, tile.head, page + first_token
                    self.stream.load(smem, state, cache, corner, list(note))
                    state = self.stream.tiles.advance(state)
        self.stream.end(smem, state)

    def write_note(
        self, params: Params, tile: Tile, picked_by: Int32, first_column: Int32, diagonal: Int32
    ) -> Note:
        """Returns a step's note. Lane w answers for consumer warp w."""
        lane, last_column = cute.arch.lane_idx(), self.mma.tile_n - 1
        of_consumer = _query_bits(params, tile, lane // 4 * CONSUMER_ROWS, CONSUMER_ROWS)
        of_warp = _query_bits(params, tile, 16 * lane, 16)
        is_seen = first_column <= cutlass.min(diagonal + tile.queries - 1, last_column)
        takes_part = is_seen & (picked_by & of_consumer != 0)
        is_cut = (first_column > 0) | (diagonal < last_column)
        attends = takes_part & (picked_by & of_warp != 0)
        masks = takes_part & (~attends | is_cut | (~picked_by & of_warp != 0))
        attending, masking = (Int32(cute.arch.vote_ballot_sync(bit)) for bit in (attends, masks))
        return Note(attending * _ATTENDS | masking * _MASKS, picked_by, first_column, diagonal)

    @cute.jit
    def consume(self, params: Params, smem: Int32, warp: Int32, buffer: Int32) -> None:
        first, ctas = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        q, logit_scale = cute.make_rmem_tensor(HEAD_DIM // 4, Uint32), params.scales.of_logits()
        first_tiles = [_read_tile(params, first + i * ctas) for i in range(2)]
        row_buffer.fetch_queries(buffer, self.row_address(params, params.q, first_tiles[0]))
        row_buffer.take_queries(buffer, q, logit_scale)
        row_buffer.fetch_queries(buffer, self.row_address(params, params.q, first_tiles[1]))
        stage = self.stream.tiles.first_state()
        for index in cutlass.range(first, params.all_tiles, ctas, unroll=1):
            tile, state = _read_tile(params, index), softmax.initial_state(HEAD_DIM)
            # With lazy rescaling, a row's largest probability isn't 1, and so is rounded. It takes
            # many rows to average that out.
            is_large = tile.queries << params.log2_group >= CONSUMER_ROWS
            threshold = Float32(select_(is_large, Float32(_RESCALE_THRESHOLD), Float32(0)))
            for _ in cutlass.range(tile.blocks * (BLOCK // self.mma.tile_n), unroll=1):
                duty = self.stream.wait(smem, stage) >> warp & (_ATTENDS | _MASKS)
                if duty != 0:
                    self.attend(params, smem, stage, duty, q, logit_scale, threshold, state)
                stage = self.stream.release(smem, stage)
            self.finish_tile(params, index, buffer, q, logit_scale, state)
        cute.arch.cp_async_wait_group(0)

    @cute.jit
    def attend(
        self,
        params: Params,
        smem: Int32,
        stage: PipelineState,
        duty: Int32,
        q: cute.Tensor,
        logit_scale: Float32,
        rescale_threshold: Float32,
        state: softmax.SoftmaxState,
    ) -> None:
        """Adds one step to `state`. A consumer's four warps call this together."""
        k_tile, v_tile = self.stream.addresses(smem, stage)
        scores = self.mma.qk_gemm(q, k_tile)
        p = cute.make_rmem_tensor(self.mma.tile_n // 4, Uint32)
        if duty & _ATTENDS != 0:
            if duty & _MASKS != 0:
                self.mask(params, smem, stage, scores)
            scale = softmax.positive_scale(logit_scale)
            softmax.update(state, scores, scale, rescale_threshold, Float32(1))
            _assign(p, softmax.pack_probabilities(scores))
        else:
            # The compiler would set plain zeros before the branch, and spill.
            _assign(p, [ptx.opaque(Uint32(0)) for _ in range(cute.size(p))])
        self.mma.pv_gemm(p, v_tile, state.acc_o)

    def mask(self, params: Params, smem: Int32, stage: PipelineState, scores: cute.Tensor) -> None:
        """Sets to −inf what each of the lane's two rows doesn't see."""
        note, thread = Note(*self.stream.note(smem, stage)), ptx.fresh_thread_index()
        ends = []
        for row in range(2):
            query = (thread >> 5) * 16 + 8 * row + (thread >> 2 & 7) >> params.log2_group
            has_picked = note.picked_by >> (query & 31) & 1 != 0
            ends.append(Int32(select_(has_picked, note.diagonal + query + 1, 0)))
        softmax.mask_outside(scores, note.first_column, ends)

    def finish_tile(
        self,
        params: Params,
        index: Int32,
        buffer: Int32,
        q: cute.Tensor,
        logit_scale: Float32,
        state: softmax.SoftmaxState,
    ) -> None:
        """Stores a tile's results, and leaves the queries of the CTA's next tile in `q`."""
        tile = _read_tile(params, index)
        after_next = _read_tile(params, index + 2 * cute.arch.grid_dim()[0])
        out_scale = params.scales.of_result()
        row_buffer.take_queries(buffer, q, logit_scale)
        out, lse = (self.row_address(params, rows, tile) for rows in (params.out, params.lse))
        row_buffer.store(buffer, state, out_scale, out, lse)
        row_buffer.fetch_queries(buffer, self.row_address(params, params.q, after_next))

    def row_address(self, params: Params, rows: Rows, tile: Tile) -> Int64:
        """Returns the address that this lane names to row_buffer.py: 0 if `rows` is null."""
        row = row_buffer.row_of_lane(self.consumer_warps)
        query = row >> params.log2_group
        head = (tile.head - query << params.log2_group) + row
        exists = (query < tile.queries) & (rows.start != 0)
        return Int64(select_(exists, rows.address(tile.first_query + query, head), Int64(0)))


def _assign(registers: cute.Tensor, words: cute.Tensor | list[Uint32]) -> None:
    for i in range(cute.size(registers)):
        registers[i] = words[i]


def _read_vector(words: cute.Pointer, index: Int64) -> list[Int32]:
    return memory.load_global_cached(words.toint() + 16 * index, 4)


def _read_tile(params: Params, index: Int32) -> Tile:
    """Returns a tile, which has no queries if it is past the last."""
    clamped = cutlass.min(index, params.all_tiles - 1)
    first_query, queries, blocks, _ = _read_vector(params.tiles, 2 * Int64(clamped))
    exists: Boolean = (index < params.all_tiles) & (queries > 0)
    return Tile(
        first_query=first_query,
        queries=Int32(select_(exists, queries, 0)),
        blocks=Int32(select_(exists, blocks, 0)),
        head=clamped // params.tiles_per_head,
    )


def _query_bits(params: Params, tile: Tile, first_row: Int32, rows: int) -> Int32:
    """Returns a bit for each of the tile's queries that has some of these rows."""
    begin, end = (
        cutlass.min(row >> params.log2_group, tile.queries) for row in (first_row, first_row + rows)
    )
    return Int32((Int64(1) << Int64(end)) - (Int64(1) << Int64(begin)))
