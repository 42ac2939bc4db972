"""How Sol-Attn's producer tells each consumer which stages to attend to, and what they hold.

Each consumer has a queue of *entries*. An entry is a byte: these flags, and above them a stage's
index. That is all that an ordinary block of keys needs. The rest is in the stage's *label*, which
is handed over with its keys.
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, Uint32, cute

from precast_kernels.device import memory
from precast_kernels.device.pipeline import PipelineState, has_completed
from precast_kernels.sol.impls.tma_cute.cta import QUEUE_DEPTH, SharedStorage

PHASE_FLAG = 1  # the phase of the stage's full barriers
SUMMARIES_FLAG = 2  # the stage holds a group of summaries, and not a block of keys
SHORT_FLAG = 4  # the block of keys is short, or this consumer's block of queries is
FIRST_FLAG = 8  # the stage is the first of a work tile
END_FLAG = 16  # there is no stage, and no more work
_STAGE_SHIFT = 5


class Label(NamedTuple):
    """What a stage holds."""

    work_tile: Int32
    block_or_group: Int32


def make_entry(stage: PipelineState, flags: Int32) -> Int32:
    """Returns the entry that names a stage."""
    return stage.index << _STAGE_SHIFT | stage.phase * PHASE_FLAG | flags


def stage_of(entry: Int32) -> PipelineState:
    """Returns the stage that an entry names."""
    return PipelineState(entry >> _STAGE_SHIFT & 7, entry & PHASE_FLAG)


def write_label(shared: SharedStorage, stage: PipelineState, label: Label) -> None:
    """Labels a stage. The thread that then arrives at its keys' full barrier calls this."""
    for word, value in enumerate(label):
        memory.store_shared(shared.labels + 8 * stage.index + 4 * word, Int32(value))


def read_label(shared: SharedStorage, stage: PipelineState) -> Label:
    """Returns the label of a stage whose keys have arrived, and are not yet released."""
    words = memory.load_shared_v2(shared.labels + 8 * stage.index)
    return Label(*(cute.arch.make_warp_uniform(Int32(word)) for word in words))


class Queue(NamedTuple):
    """One end of a consumer's queue. `count` is a register tensor: the entries put, or taken."""

    barriers: cute.Pointer
    entries: Int32
    count: cute.Tensor


def open_queue(shared: SharedStorage, consumer: Int32) -> Queue:
    """Returns either end of a consumer's queue, at its start."""
    count = cute.make_rmem_tensor(1, Int32)
    count.fill(0)
    first = consumer * QUEUE_DEPTH
    return Queue(barriers=shared.queued + first, entries=shared.queues + first, count=count)


@cute.jit
def enqueue(queue: Queue, entry: Int32, is_wanted: Boolean) -> None:
    """Adds an entry to the queue of each lane that has `is_wanted`. A whole warp calls this."""
    if is_wanted:
        memory.store_shared(queue.entries + _position(queue), entry, "u8")
        cute.arch.mbarrier_arrive(queue.barriers + _position(queue))
        advance(queue)
    cute.arch.sync_warp()


def has_entry(queue: Queue) -> Boolean:
    """Returns whether the entry at the front is written."""
    return has_completed(queue.barriers + _position(queue), _phase(queue))


def wait_for_entry(queue: Queue) -> None:
    """Waits until the entry at the front is written."""
    cute.arch.mbarrier_wait(queue.barriers + _position(queue), _phase(queue))


def front(queue: Queue) -> Int32:
    """Returns the entry at the front, which must be written."""
    entry = memory.load_shared(queue.entries + _position(queue), "u8")
    return cute.arch.make_warp_uniform(Int32(entry))


def advance(queue: Queue) -> None:
    """Moves on to the next entry."""
    queue.count[0] += 1


def _position(queue: Queue) -> Int32:
    return queue.count[0] & QUEUE_DEPTH - 1


def _phase(queue: Queue) -> Int32:
    return Int32(Uint32(queue.count[0]) // QUEUE_DEPTH % 2)
