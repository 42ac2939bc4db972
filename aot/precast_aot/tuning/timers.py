"""Times a call: on a GPU in a CUDA graph, or in the simulator by the clock."""

import statistics
import time
from collections.abc import Callable
from typing import Protocol

_REPLAYS = 15
_FLUSH_BYTES = 512 * 2**20  # twice the largest cache of any target, which is gfx950's
_FREED_BYTES_PER_SECOND = 50e9  # how long to wait after freeing memory, generously


class Timer(Protocol):
    def time_us(self, work: Callable[[], object]) -> float:
        """Returns how many microseconds one call of `work` takes."""

    def can_go_on(self) -> bool:
        """Returns whether the device still runs kernels, which it doesn't after a stray access."""


class GpuTimer:
    """Takes the median over replays of a graph of one call, each with cold caches.

    A graph leaves the host's time out. Caches are cold since a model reads each weight once a step.
    """

    def __init__(self) -> None:
        import torch

        self._cuda = torch.cuda
        self._other_data = torch.ones(_FLUSH_BYTES // 4, device="cuda")

    def time_us(self, work: Callable[[], object]) -> float:
        cuda = self._cuda
        work()
        reserved = cuda.memory_reserved()
        with cuda.graph(graph := cuda.CUDAGraph()):
            work()
        # A capture frees torch's unused memory, and kernels are slower for a while after that.
        time.sleep(max(reserved - cuda.memory_reserved(), 0) / _FREED_BYTES_PER_SECOND)
        graph.replay()  # the first replay uploads the graph
        events = [
            (cuda.Event(enable_timing=True), cuda.Event(enable_timing=True))
            for _ in range(_REPLAYS)
        ]
        for start, end in events:
            self._other_data.sum()
            start.record()
            graph.replay()
            end.record()
        cuda.synchronize()
        return float(1000 * statistics.median(start.elapsed_time(end) for start, end in events))

    def can_go_on(self) -> bool:
        try:
            self._cuda.synchronize()
        except RuntimeError:
            return False
        return True


class ClockTimer:
    """Times the simulator. That tries out a library's hook, and says nothing of any GPU."""

    def time_us(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return 1e6 * (time.perf_counter() - start)

    def can_go_on(self) -> bool:
        return True
