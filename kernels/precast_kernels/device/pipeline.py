"""A producer-consumer pipeline: stages in shared memory, each with a full and an empty mbarrier.

The calls are those of `cutlass.pipeline`. Ours differs in what these kernels need: a stage may be
handed over in parts, one barrier may count both TMA bytes and `cp.async` threads, a wait may spin,
and barriers are initialized by whichever thread the kernel picks, with no sync of their own.

Every thread arrives for itself. Electing a lane is no faster, and racecheck can't follow it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import AddressSpace, Boolean, Int32, Int64, Uint32, cute, select_

from precast_kernels.device.ptx import asm

MBARRIER_BYTES = 8


def mbarrier_at(address: Int32) -> cute.Pointer:
    """Returns a pointer to the mbarrier at an address in shared memory."""
    return cute.make_ptr(Int64, address, AddressSpace.smem, assumed_align=MBARRIER_BYTES)


def spin_wait(barrier: cute.Pointer, phase: Int32) -> None:
    """Waits for a phase of `barrier` to complete.

    `cute.arch.mbarrier_wait` lets the thread sleep. This never does, and so resumes sooner.
    """
    code = """{
        .reg .pred done;
    again:
        mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
        @!done bra again;
    }"""
    asm(code, [], Int32(barrier.toint()), Int32(phase), pure=False)


def has_completed(barrier: cute.Pointer, phase: Int32) -> Boolean:
    """Returns whether a phase of `barrier` is complete, without waiting. A whole warp asks."""
    return cute.arch.vote_all_sync(cute.arch.mbarrier_test_wait(barrier, phase))


class PipelineState(NamedTuple):
    """A producer's or a consumer's position: a stage, and the phase of its full barrier."""

    index: Int32
    phase: Int32


class Pipeline:
    """A pipeline's layout, known at compile time. Its methods take `smem`, where that starts.

    The stages come first and the barriers after them, `size` bytes in all, unless `lay_out` has
    placed the pipeline among others.

    Args:
        parts: how many parts of a stage are handed over separately, each with its own barriers.
        spin: whether to wait with `spin_wait`, rather than let the thread sleep.
    """

    def __init__(
        self, stages: int, stage_bytes: int, *, parts: int = 1, spin: bool = False
    ) -> None:
        self.stages, self.stage_bytes, self.parts = stages, stage_bytes, parts
        self.wait = spin_wait if spin else cute.arch.mbarrier_wait
        self.buffer_bytes = stages * stage_bytes
        self.barrier_bytes = 2 * MBARRIER_BYTES * stages * parts
        self.size = self.buffer_bytes + self.barrier_bytes
        self.buffer_offset, self.barrier_offset = 0, self.buffer_bytes

    def init_barriers(self, smem: Int32, *, producers: Int32, consumers: Int32) -> None:
        """Sets how many arrivals fill and empty a stage. One thread calls this, before a sync."""
        for index in range(self.stages):
            for part in range(self.parts):
                state = PipelineState(index, 0)
                cute.arch.mbarrier_init(self.full_barrier(smem, state, part), producers)
                cute.arch.mbarrier_init(self.empty_barrier(smem, state, part), consumers)

    def first_state(self) -> PipelineState:
        """Returns where producers and consumers both start."""
        return PipelineState(Int32(0), Int32(0))

    def advance(self, state: PipelineState) -> PipelineState:
        """Returns the state after `state`."""
        if self.stages <= 2:
            index = state.index ^ self.stages - 1
            return PipelineState(index, state.phase ^ index ^ 1)
        wraps = state.index == self.stages - 1
        phase = select_(wraps, state.phase ^ 1, state.phase)
        return PipelineState(Int32(select_(wraps, 0, state.index + 1)), Int32(phase))

    def state_at(self, count: Int32) -> PipelineState:
        """Returns the state after `count` advances, for a loop that carries only its counter."""
        count = Uint32(count)
        return PipelineState(Int32(count % self.stages), Int32(count // self.stages % 2))

    def buffer(self, smem: Int32, state: PipelineState) -> Int32:
        """Returns the address of the stage's data."""
        return smem + self.buffer_offset + state.index * self.stage_bytes

    def full_barrier(self, smem: Int32, state: PipelineState, part: int = 0) -> cute.Pointer:
        """Returns the barrier that producers, and their copies, arrive at."""
        pair = state.index * self.parts + part
        return mbarrier_at(smem + self.barrier_offset + 2 * MBARRIER_BYTES * pair)

    def empty_barrier(self, smem: Int32, state: PipelineState, part: int = 0) -> cute.Pointer:
        """Returns the barrier that consumers arrive at."""
        return self.full_barrier(smem, state, part) + 1

    def producer_acquire(self, smem: Int32, state: PipelineState, part: int = 0) -> None:
        """Waits until the stage is empty, as each is at first."""
        self.wait(self.empty_barrier(smem, state, part), state.phase ^ 1)

    def producer_commit(self, smem: Int32, state: PipelineState, part: int = 0) -> None:
        """Arrives for this thread's own writes to the stage."""
        cute.arch.mbarrier_arrive(self.full_barrier(smem, state, part))

    def producer_expect(self, smem: Int32, state: PipelineState, size: int, part: int = 0) -> None:
        """Arrives for `size` bytes that TMA is about to load. One thread calls this."""
        cute.arch.mbarrier_arrive_and_expect_tx(self.full_barrier(smem, state, part), size)

    def consumer_wait(self, smem: Int32, state: PipelineState, part: int = 0) -> None:
        """Waits until the stage is full."""
        self.wait(self.full_barrier(smem, state, part), state.phase)

    def consumer_release(self, smem: Int32, state: PipelineState, part: int = 0) -> None:
        """Arrives for this thread, which has finished reading the stage."""
        cute.arch.mbarrier_arrive(self.empty_barrier(smem, state, part))


def lay_out(pipelines: Sequence[Pipeline], reused_bytes: int = 0) -> int:
    """Places several pipelines behind one `smem`, stages first, and returns their size.

    The barriers stay clear of the first `reused_bytes`, which an epilogue may then overwrite.
    """
    end = 0
    for pipeline in pipelines:
        pipeline.buffer_offset = end
        end += pipeline.buffer_bytes
    end = max(end, reused_bytes)
    for pipeline in pipelines:
        pipeline.barrier_offset = end
        end += pipeline.barrier_bytes
    return end
