"""Adds up a decode's partial results in a fixed order: within each CTA, then across its cluster.

A partial *row* is one head's 128 unnormalized sums, and then its `row_max` and `row_sum`. A warp
combines whole rows, with four of the sums in each lane. The CTAs of a cluster own the heads in
turn, and each sends its rows to their owners' *inboxes*.
"""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Uint32, cute

from precast_kernels.device import memory, ptx, softmax
from precast_kernels.device.attention_mma import AttentionMma
from precast_kernels.device.pipeline import MBARRIER_BYTES, mbarrier_at, spin_wait
from precast_kernels.sparse_attn.impls.sm90_cute.arguments import HEAD_DIM, Rows

MAX_SPLITS = 16

_ROWS = 16
_SUMS_BYTES = 4 * HEAD_DIM
_ROW_BYTES = _SUMS_BYTES + 16
_SCRATCH_PITCH = _SUMS_BYTES + 64  # two rows, which a quarter of a warp writes, share no bank
_INBOX_ROWS = max(-(-_ROWS // splits) * splits for splits in range(1, MAX_SPLITS + 1))


class Work(NamedTuple):
    """What a CTA attends for: a query's group of heads, and one of the splits of its picks."""

    query: Int32
    head: Int32  # of K and V
    group_size: Int32
    split: Int32
    splits: Int32

    def query_head(self, row: Int32) -> Int32:
        """Returns the head of Q that a row stands for."""
        return self.head * self.group_size + row


class Results(NamedTuple):
    """Where the results go. `lse` may be null."""

    out: Rows
    lse: Rows


class _Share(NamedTuple):
    """A lane's share of a partial row."""

    sums: list[Float32]
    row_max: Float32
    row_sum: Float32


class SplitReduce:
    """The reduction for a CTA's first `warps` warps, which may overwrite `scratch_bytes`."""

    def __init__(self, mma: AttentionMma, warps: int, *, scratch_bytes: int) -> None:
        if warps * _ROWS * _SCRATCH_PITCH > scratch_bytes:
            raise ValueError(f"the rows of {warps} warps don't fit in {scratch_bytes} bytes")
        self.mma, self.warps = mma, warps
        self.barrier_offset = _INBOX_ROWS * _ROW_BYTES
        self.inbox_bytes = self.barrier_offset + MBARRIER_BYTES

    def init_barrier(self, inbox: Int32) -> None:
        """Sets up the inbox's barrier. One thread calls this, before the cluster's sync."""
        cute.arch.mbarrier_init(mbarrier_at(inbox + self.barrier_offset), 1)

    @cute.jit
    def run(
        self,
        results: Results,
        work: Work,
        scratch: Int32,
        inbox: Int32,
        warp: Int32,
        state: softmax.SoftmaxState,
        out_scale: Float32,
    ) -> None:
        """Stores the query's results, from each warp's `state`."""
        lane, barrier = cute.arch.lane_idx(), mbarrier_at(inbox + self.barrier_offset)
        owned = Int32(Uint32(work.group_size - work.split + work.splits - 1) // Uint32(work.splits))
        if (work.splits > 1) & (cute.arch.thread_idx()[0] == 0):
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, owned * work.splits * _ROW_BYTES)
        self.sync()  # the scratch is the stages, which other warps read until now
        _write_rows(scratch + warp * _ROWS * _SCRATCH_PITCH, state)
        self.sync()
        for row in cutlass.range(warp, work.group_size, self.warps, unroll=1):
            share = _combine(scratch + row * _SCRATCH_PITCH, _ROWS * _SCRATCH_PITCH, self.warps)
            if work.splits == 1:
                self.store(results, work, row, share, out_scale)
            else:
                owner = Int32(Uint32(row) % Uint32(work.splits))
                address = inbox + (row - owner + work.split) * _ROW_BYTES
                memory.store_cluster_v4(address + 16 * lane, owner, share.sums, barrier)
                if lane == 0:
                    memory.store_cluster_v4(address + _SUMS_BYTES, owner, _tail(share), barrier)
        if work.splits > 1:
            for number in cutlass.range(warp, owned, self.warps, unroll=1):
                spin_wait(barrier, 0)
                first = number * work.splits
                share = _combine(inbox + first * _ROW_BYTES, _ROW_BYTES, work.splits)
                self.store(results, work, first + work.split, share, out_scale)

    def sync(self) -> None:
        """Waits for the CTA's other consumer warps."""
        cute.arch.barrier(barrier_id=1, number_of_threads=32 * self.warps)

    def store(
        self, results: Results, work: Work, row: Int32, share: _Share, out_scale: Float32
    ) -> None:
        """Normalizes and stores a whole row."""
        lane, head = cute.arch.lane_idx(), work.query_head(row)
        factor = softmax.normalizer(share.row_sum, out_scale)
        start = results.out.address(work.query, head)
        for pair in range(2):
            dimension = lane // 4 * 16 + self.mma.dimension_of(lane % 4, pair)
            word = ptx.pack_pair(share.sums[2 * pair] * factor, share.sums[2 * pair + 1] * factor)
            memory.store_global(start + 2 * dimension, [word], cutlass.Boolean(True), "b32")
        lse = softmax.log_sum_exp(share.row_max, share.row_sum)
        is_stored = (results.lse.start != 0) & (lane == 0)
        memory.store_global(results.lse.address(work.query, head), [lse], is_stored, "f32")


def _tail(share: _Share) -> list[Float32]:
    """Returns the 16 bytes that end a row."""
    return [share.row_max, share.row_sum, Float32(0), Float32(0)]


@cute.jit
def _write_rows(start: Int32, state: softmax.SoftmaxState) -> None:
    """Writes a warp's rows. A 16-byte vector has one lane's two pairs of 16 dimensions."""
    lane = cute.arch.lane_idx()
    for row in cutlass.range_constexpr(2):
        address = start + (lane // 4 + 8 * row) * _SCRATCH_PITCH
        sums = [state.acc_o[element] for element in softmax.row_elements(state.acc_o, row)]
        for i in cutlass.range_constexpr(HEAD_DIM // 16):
            memory.store_shared_v4(address + lane % 4 * 16 + 64 * i, sums[4 * i : 4 * i + 4])
        tail = _tail(_Share([], state.row_max[row], softmax.whole_row_sum(state, row)))
        if lane % 4 == 0:
            memory.store_shared_v4(address + _SUMS_BYTES, tail)


@cute.jit
def _combine(first: Int32, pitch: cutlass.Constexpr[int], count: Int32) -> _Share:
    """Returns the lane's share of the sum of `count` partial rows, which lie `pitch` apart."""
    lane = cute.arch.lane_idx()
    # Lane i reads row i's tail, and works out its weight.
    own_tail = first + cutlass.min(lane, count - 1) * pitch + _SUMS_BYTES
    own_max, own_sum, _, _ = memory.load_shared_v4(own_tail, Float32)
    row_max = cute.arch.warp_reduction(own_max, cute.arch.fmax)
    own_weight = cute.math.exp2(own_max - row_max, fastmath=True)
    totals = cute.make_rmem_tensor(5, Float32)
    totals.fill(0.0)
    for i in cutlass.range(count, unroll=4):
        terms = memory.load_shared_v4(first + i * pitch + 16 * lane, Float32)
        terms.append(cute.arch.shuffle_sync(own_sum, i))
        weight = cute.arch.shuffle_sync(own_weight, i)
        for j in cutlass.range_constexpr(5):
            totals[j] += weight * terms[j]
    return _Share([totals[j] for j in range(4)], row_max, totals[4])
