"""The warp of a Sol-Attn CTA that claims work tiles, and loads for all its consumers.

A key block that several consumers want is read from L2 once. It goes to any free stage, and each of
those consumers is told so through its own queue. Every consumer gets a round's summaries and then
its exact blocks in ascending order, whatever its neighbours want, so its result doesn't depend on
them.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from precast_kernels.device import memory, ptx, tma
from precast_kernels.device.attention_mma import AttentionMma
from precast_kernels.device.pipeline import Pipeline, PipelineState, spin_wait
from precast_kernels.sol.impls.tma_cute import queues
from precast_kernels.sol.impls.tma_cute.cta import (
    BLOCK,
    HEAD_DIM,
    K_PART,
    QUEUE_DEPTH,
    ROUND,
    V_PART,
    KeyValueMaps,
    Params,
    SharedStorage,
    WorkTile,
    count_groups,
    count_queries,
    first_key_of,
    work_tile_at,
)
from precast_kernels.sol.impls.tma_cute.queues import (
    END_FLAG,
    FIRST_FLAG,
    SHORT_FLAG,
    SUMMARIES_FLAG,
    Label,
    Queue,
)

_SLABS = 2 * HEAD_DIM // tma.SWIZZLE_BYTES
_TILE_BOX = (tma.SWIZZLE_BYTES, BLOCK, _SLABS, 1, 1)


def make_tensor_map(tensor: cute.Tensor) -> tma.TensorMap:
    """Describes a bf16 `[batch, rows, heads, 128]` as bytes `[128, rows, slabs, heads, batch]`.

    One load then brings both slabs of a tile.
    """
    batch, rows, heads, _ = tensor.shape
    batch_stride, row_stride, head_stride = (2 * Int64(tensor.stride[dim]) for dim in range(3))
    shape = (tma.SWIZZLE_BYTES, rows, _SLABS, heads, batch)
    strides = (row_stride, tma.SWIZZLE_BYTES, head_stride, batch_stride)
    return tma.make_tensor_map(tensor.iterator, shape, strides, _TILE_BOX)


class _Progress(NamedTuple):
    """What lasts from one work tile to the next. The phases are register tensors of one word."""

    stage_phases: cute.Tensor  # bit s is the phase in which stage s will next be filled
    routed_phases: cute.Tensor  # bit g is the phase in which a round's group g will next be routed
    queue: Queue  # lane c has that of consumer c


class _Source(NamedTuple):
    """The 64 rows that go into a stage."""

    maps: KeyValueMaps
    batch_index: Int32
    head: Int32
    first_row: Int32


class Producer:
    """The producer warp. Lane c looks after consumer c."""

    def __init__(self, pipeline: Pipeline, mma: AttentionMma, consumers: int) -> None:
        self.pipeline, self.mma, self.consumers = pipeline, mma, consumers

    @cute.jit
    def init_barriers(self, shared: SharedStorage) -> None:
        """Sets up every barrier. The whole CTA calls this."""
        if cute.arch.thread_idx()[0] == 0:
            # The producer is among those that empty a stage: see `load`.
            arrivals = 128 * self.consumers + 1
            self.pipeline.init_barriers(shared.pipeline, producers=1, consumers=arrivals)
            for entry in cutlass.range_constexpr(self.consumers * QUEUE_DEPTH):
                cute.arch.mbarrier_init(shared.queued + entry, 1)
            for group in cutlass.range_constexpr(ROUND):
                cute.arch.mbarrier_init(shared.routed + group, self.consumers)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()

    @cute.jit
    def run(
        self, params: Params, shared: SharedStorage, blocks: KeyValueMaps, summaries: KeyValueMaps
    ) -> None:
        """Loads one work tile after another, until all are claimed."""
        lane, number = cute.arch.lane_idx(), Int32(cute.arch.block_idx()[0])
        progress = _Progress(
            stage_phases=cute.make_rmem_tensor(1, Int32),
            routed_phases=cute.make_rmem_tensor(1, Int32),
            queue=queues.open_queue(shared, lane),
        )
        progress.stage_phases.fill(0)
        progress.routed_phases.fill(0)
        while number < params.work_tiles:
            self.load_work_tile(params, shared, progress, blocks, summaries, number)
            number = _claim_work_tile(params)
        queues.enqueue(progress.queue, Int32(END_FLAG), lane < self.consumers)

    @cute.jit
    def load_work_tile(
        self,
        params: Params,
        shared: SharedStorage,
        progress: _Progress,
        blocks: KeyValueMaps,
        summaries: KeyValueMaps,
        number: Int32,
    ) -> None:
        """Loads each round's summaries, and then the blocks that any consumer routed as exact."""
        tile = work_tile_at(params, self.consumers, number)
        lane, groups = cute.arch.lane_idx(), count_groups(tile.sample.keys)
        head_k = tile.head // (params.heads_q // params.heads_k)
        has_queries, first_short = lane < tile.q_blocks, _first_short_block(tile, lane)
        for first in cutlass.range(0, groups, ROUND, unroll=1):
            count = cutlass.min(groups - first, ROUND)
            for group in cutlass.range(first, first + count, unroll=1):
                label = Label(number, group)
                flags = _flag_if(group == 0, FIRST_FLAG) | SUMMARIES_FLAG
                source = _Source(summaries, tile.batch_index, head_k, first_row=BLOCK * group)
                self.load(shared, progress, source, label, flags, has_queries)
                if (lane < self.consumers) & ~has_queries:  # on behalf of an idle consumer
                    cute.arch.mbarrier_arrive(shared.routed + (group - first))
            for word in cutlass.range(2 * count, unroll=1):
                phase = progress.routed_phases[0] >> (word >> 1) & 1
                cute.arch.mbarrier_wait(shared.routed + (word >> 1), phase)
                own_bits = Uint32(0)
                if has_queries:
                    own_bits = memory.load_shared(shared.exact_bits + 4 * (lane * 2 * ROUND + word))
                wanted = Uint32(cute.arch.warp_redux_sync(own_bits, "or"))
                while wanted != 0:
                    bit = _lowest_bit(wanted)
                    wanted &= wanted - 1
                    block = BLOCK * first + 32 * word + bit
                    is_wanted = own_bits >> Uint32(bit) & 1 != 0
                    label, flags = Label(number, block), _flag_if(block >= first_short, SHORT_FLAG)
                    first_row = first_key_of(params, tile, block)
                    source = _Source(blocks, tile.batch_index, head_k, first_row)
                    self.load(shared, progress, source, label, flags, is_wanted)
            progress.routed_phases[0] ^= (1 << count) - 1

    def load(
        self,
        shared: SharedStorage,
        progress: _Progress,
        source: _Source,
        label: Label,
        flags: Int32,
        is_wanted: Boolean,
    ) -> None:
        """Loads `source` into a stage and labels it, for the consumers that want it."""
        pipeline, smem = self.pipeline, shared.pipeline
        stage = self.acquire_any_stage(smem, progress.stage_phases[0])
        first_row = cute.arch.make_warp_uniform(source.first_row)
        state = PipelineState(stage, progress.stage_phases[0] >> stage & 1)
        progress.stage_phases[0] ^= 1 << stage
        # The producer releases the stage on behalf of the consumers that have no use for it.
        users = cute.arch.popc(cute.arch.vote_ballot_sync(is_wanted))
        arrivals = 128 * (self.consumers - users) + 1
        for part in (K_PART, V_PART):
            # With one stage, the next keys may arrive while the values are still in use. With more,
            # the values' empty barrier serves the whole stage.
            if pipeline.stages == 1:
                pipeline.producer_acquire(smem, state, part)
                cute.arch.sync_warp()  # or a late lane could see the phase after
            if pipeline.stages == 1 or part == V_PART:
                _arrive_many(pipeline.empty_barrier(smem, state, part), arrivals)
            self.expect_tile(shared, state, part, label)
            tma.load_box_at(
                source.maps[part],
                _TILE_BOX,
                corner=(0, first_row, 0, source.head, source.batch_index),
                destination=pipeline.buffer(smem, state) + part * self.mma.tile_bytes,
                barrier=pipeline.full_barrier(smem, state, part),
            )
            if part == K_PART:
                queues.enqueue(progress.queue, queues.make_entry(state, flags), is_wanted)

    def acquire_any_stage(self, smem: Int32, phases: Int32) -> Int32:
        """Returns the stage that is empty first, of several. Each lane watches one."""
        if self.pipeline.stages == 1:
            return Int32(0)

        def empty_barrier(stage: Int32) -> cute.Pointer:
            return self.pipeline.empty_barrier(smem, PipelineState(stage, 0), V_PART)

        watched = cutlass.min(cute.arch.lane_idx(), self.pipeline.stages - 1)
        code = """{
            .reg .pred free;
        again:
            mbarrier.test_wait.parity.shared::cta.b64 free, [$1], $2;
            vote.sync.ballot.b32 $0, free, -1;
            setp.ne.b32 free, $0, 0;
            @!free bra again;
        }"""
        address = Int32(empty_barrier(watched).toint())
        (empty_stages,) = ptx.asm(code, [Uint32], address, ~phases >> watched & 1, pure=False)
        stage = cute.arch.make_warp_uniform(_lowest_bit(empty_stages))
        # Only one lane has seen it empty. This orders the others' writes to the queues after that.
        spin_wait(empty_barrier(stage), ~phases >> stage & 1)
        cute.arch.sync_warp()
        return stage

    @cute.jit
    def expect_tile(
        self, shared: SharedStorage, state: PipelineState, part: int, label: Label
    ) -> None:
        """Tells the part's full barrier how many bytes are on their way. Keys bring the label."""
        with cute.arch.elect_one():
            if cutlass.const_expr(part == K_PART):
                queues.write_label(shared, state, label)
            self.pipeline.producer_expect(shared.pipeline, state, self.mma.tile_bytes, part)


@cute.jit
def _claim_work_tile(params: Params) -> Int32:
    """Returns the number of a tile that no CTA has had. Each had its first without asking."""
    claimed = Int32(0)
    if cute.arch.lane_idx() == 0:
        claimed = cute.arch.atomic_add(params.tiles_claimed, Int32(1), sem="relaxed", scope="gpu")
    return cute.arch.grid_dim()[0] + cute.arch.make_warp_uniform(claimed)


def _first_short_block(tile: WorkTile, consumer: Int32) -> Int32:
    """Returns the first key block whose entry has SHORT_FLAG, in one consumer's queue."""
    is_whole = count_queries(tile, consumer) == BLOCK
    return Int32(cutlass.select_(is_whole, tile.sample.keys >> 6, Int32(0)))


def _flag_if(condition: Boolean, flag: int) -> Int32:
    return Int32(cutlass.select_(condition, Int32(flag), Int32(0)))


@cute.jit
def _arrive_many(barrier: cute.Pointer, arrivals: Int32) -> None:
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(barrier, arrive_count=Int32(arrivals))


def _lowest_bit(word: Uint32) -> Int32:
    return Int32(cute.arch.clz(cute.arch.brev(word)))
