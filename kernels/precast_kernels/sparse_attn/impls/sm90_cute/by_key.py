"""Prefill by key: a block stays in shared memory, and the queries that picked it pass through.

A work item is one tile of at most 64 rows. Each CTA takes an equal range of the items, and its
consumers take those in turn. A *run* of neighbouring items has one block, which the producer loads
once, with the run's end as the note. A tile sees all 128 keys at once and unmasked, so its softmax
isn't online. Its result is a partial one, for the merge.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute, select_

from precast_kernels.device import memory, softmax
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
from precast_kernels.sparse_attn.impls.sm90_cute.stream import END, Cache

_SLOT_SHIFT = 24  # in an entry
_ITEM_BYTES = 24
_HEAD_AND_ROW, _START_AND_COUNT, _PAGE_AND_TOKEN = range(3)  # the pairs of words in a work item


class Params(NamedTuple):
    """The arguments that the device needs."""

    q: Rows
    row_ptr: cute.Pointer
    entries: cute.Pointer
    work_items: cute.Pointer
    work_count: cute.Pointer
    partial_out: cute.Pointer
    partial_lse: cute.Pointer
    scales: Scales
    row_bounds: Int32
    max_entries: Int32
    slots: Int32
    heads_q: Int32
    log2_group: Int32


class Item(NamedTuple):
    """A work item's first four words, and its number."""

    head: Int32
    row: Int32
    start: Int32
    entry_count: Int32
    number: Int32


class Lookahead(NamedTuple):
    """A consumer's next three items, on their way through three loads that each need the last.

    A load's result is first used one tile later. Within a tile, ptxas would put the three loads
    side by side, and wait for them between two wgmmas.
    """

    first: Item
    first_entry: Int32  # that of the lane's row
    second: Item
    second_row_start: Int32
    third: Item


class ByKey(Prefill[Params]):
    """`sparse_attn_by_key` for sm90."""

    def __init__(
        self, KV_DTYPE: type[cutlass.Numeric], TILE_M: int, CONSUMERS: int, STAGES: int
    ) -> None:
        if TILE_M != CONSUMER_ROWS:
            raise ValueError(f"TILE_M is a warpgroup's {CONSUMER_ROWS} rows, not {TILE_M}")
        super().__init__(kv_dtype=KV_DTYPE, consumers=CONSUMERS, tile_n=BLOCK, stages=STAGES)

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        row_ptr: cute.Tensor,
        entries: cute.Tensor,
        work_items: cute.Tensor,
        work_count: cute.Pointer,
        partial_out: cute.Tensor,
        partial_lse: cute.Tensor,
        sms: Int32,
        softmax_scale_log2: Float32,
        out_scale: Float32,
        k_scale: cute.Pointer,
        v_scale: cute.Pointer,
        stream: CUstream,
    ) -> None:
        params = Params(
            q=rows_of(q),
            row_ptr=row_ptr.iterator,
            entries=entries.iterator,
            work_items=work_items.iterator,
            work_count=work_count,
            partial_out=partial_out.iterator,
            partial_lse=partial_lse.iterator,
            scales=Scales(softmax_scale_log2, out_scale, k_scale, v_scale),
            row_bounds=row_ptr.shape[1],
            max_entries=entries.shape[1],
            slots=partial_out.shape[1],
            heads_q=q.shape[1],
            log2_group=log2_group_size(q, k),
        )
        self.launch(params, self.stream.describe(k, v), sms, stream)

    @cute.jit
    def produce(self, params: Params, cache: Cache, smem: Int32) -> None:
        state = self.stream.tiles.first_state()
        index, end = _range_of_cta(params)
        while index < end:
            head, row = _read_pair(params, index, _HEAD_AND_ROW)
            page, first_token = _read_pair(params, index, _PAGE_AND_TOKEN)
            index = _end_of_run(params, index, end, head, row)
            self.stream.load(smem, state, cache, (0, head, page + first_token), [index])
            state = self.stream.tiles.advance(state)
        self.stream.end(smem, state)

    @cute.jit
    def consume(self, params: Params, smem: Int32, warp: Int32, buffer: Int32) -> None:
        begin, end = _range_of_cta(params)
        if begin < end:
            self.consume_range(params, smem, buffer, begin + (warp >> 2), end)

    @cute.jit
    def consume_range(
        self, params: Params, smem: Int32, buffer: Int32, index: Int32, end: Int32
    ) -> None:
        """Attends for every CONSUMERS-th item from `index` on."""
        q = cute.make_rmem_tensor(HEAD_DIM // 4, Uint32)
        logit_scale, out_scale = params.scales.of_logits(), params.scales.of_result()
        ahead = _start_lookahead(params, index, self.consumers, end)
        partial, ahead = self.fetch_queries(params, buffer, ahead, end)
        row_buffer.take_queries(buffer, q, logit_scale)
        next_partial, ahead = self.fetch_queries(params, buffer, ahead, end)

        stage = self.stream.tiles.first_state()
        run_end = self.stream.wait(smem, stage)
        while run_end != END:
            k_tile, v_tile = self.stream.addresses(smem, stage)
            while index < run_end:
                scores = self.mma.qk_gemm(q, k_tile)
                scale = softmax.positive_scale(logit_scale)
                state = softmax.first_state(scores, scale, HEAD_DIM)
                p = softmax.pack_probabilities(scores)
                self.mma.pv_gemm(p, v_tile, state.acc_o, accumulate=False)

                row_buffer.take_queries(buffer, q, logit_scale)
                out = _row_address(params.partial_out, partial, 2 * HEAD_DIM)
                lse = _row_address(params.partial_lse, partial, 4)
                # Nothing reads the partial results soon, and Q should stay in L2.
                row_buffer.store(buffer, state, out_scale, out, lse, streaming=True)
                partial = next_partial
                next_partial, ahead = self.fetch_queries(params, buffer, ahead, end)
                index += self.consumers
            stage = self.stream.release(smem, stage)
            run_end = self.stream.wait(smem, stage)
        cute.arch.cp_async_wait_group(0)

    def fetch_queries(
        self, params: Params, buffer: Int32, ahead: Lookahead, end: Int32
    ) -> tuple[Int32, Lookahead]:
        """Fetches the queries of `ahead.first`, and moves the lookahead on by one item.

        Returns:
            Which row of the partial results this lane's row becomes, or −1, and the new lookahead.
        """
        item, row = ahead.first, row_buffer.row_of_lane(4)
        entry_number = row >> params.log2_group
        head = (item.head - entry_number << params.log2_group) + row
        query, slot = ahead.first_entry & (1 << _SLOT_SHIFT) - 1, ahead.first_entry >> _SLOT_SHIFT
        exists = (item.number < end) & (entry_number < item.entry_count)
        address = select_(exists, params.q.address(query, head), Int64(0))
        partial = select_(exists, (query * params.slots + slot) * params.heads_q + head, -1)
        row_buffer.fetch_queries(buffer, Int64(address))
        return Int32(partial), Lookahead(
            first=ahead.second,
            first_entry=_read_entry(params, ahead.second, ahead.second_row_start),
            second=ahead.third,
            second_row_start=_read_row_start(params, ahead.third),
            third=_read_item(params, ahead.third.number + self.consumers, end),
        )


def _range_of_cta(params: Params) -> tuple[Int32, Int32]:
    count, ctas = cute.make_tensor(params.work_count, 1)[0], cute.arch.grid_dim()[0]
    share = Int32(Uint32(count + ctas - 1) // Uint32(ctas))
    begin = share * cute.arch.block_idx()[0]
    return begin, cutlass.min(begin + share, count)


def _read_pair(params: Params, index: Int32, pair: int) -> list[Int32]:
    address = params.work_items.toint() + _ITEM_BYTES * Int64(index) + 8 * pair
    return memory.load_global_cached(address, 2)


@cute.jit
def _end_of_run(params: Params, index: Int32, end: Int32, head: Int32, row: Int32) -> Int32:
    """Returns the first item from `index` on that has another block. Each lane looks at one."""
    matches = Int32(32)
    while matches == 32:
        own = index + cute.arch.lane_idx()
        own_head, own_row = _read_pair(params, cutlass.min(own, end - 1), _HEAD_AND_ROW)
        is_same = (own < end) & (own_head == head) & (own_row == row)
        matches = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(is_same)))
        index += matches
    return index


def _start_lookahead(params: Params, index: Int32, stride: int, end: Int32) -> Lookahead:
    first, second, third = (_read_item(params, index + i * stride, end) for i in range(3))
    first_start, second_start = _read_row_start(params, first), _read_row_start(params, second)
    return Lookahead(first, _read_entry(params, first, first_start), second, second_start, third)


def _read_item(params: Params, index: Int32, end: Int32) -> Item:
    """Returns an item. One past the range has the words of the range's last."""
    clamped = cutlass.min(index, end - 1)
    head, row = _read_pair(params, clamped, _HEAD_AND_ROW)
    start, entry_count = _read_pair(params, clamped, _START_AND_COUNT)
    return Item(head, row, start, entry_count, index)


def _read_row_start(params: Params, item: Item) -> Int32:
    return cute.make_tensor(params.row_ptr + (item.head * params.row_bounds + item.row), 1)[0]


def _read_entry(params: Params, item: Item, row_start: Int32) -> Int32:
    """Returns the entry of this lane's row, or the item's last if it is past that."""
    number = cutlass.min(row_buffer.row_of_lane(4) >> params.log2_group, item.entry_count - 1)
    offset = item.head * params.max_entries + row_start + item.start + number
    return cute.make_tensor(params.entries + offset, 1)[0]


def _row_address(start: cute.Pointer, row: Int32, row_bytes: int) -> Int64:
    return Int64(select_(row >= 0, start.toint() + Int64(row) * row_bytes, Int64(0)))
