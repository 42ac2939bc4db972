"""Times work on the GPU, and measures the two ceilings that it is held against."""

import statistics
from collections.abc import Callable

import torch

CALLS_IN_A_GRAPH = 10
_FLUSH_BYTES = 256 * 2**20


def _graph_of(work: Callable[[], object], calls: int) -> torch.cuda.CUDAGraph:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            work()
    return graph


def _median_replay(graph: torch.cuda.CUDAGraph, before: Callable[[], object], count: int) -> float:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count + 1)]
    for start, end in events:
        before()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in events[1:])


def time_us(work: Callable[[], object], replays: int = 7) -> float:
    """The median time of a call, as one of ten in a CUDA graph."""
    graph = _graph_of(work, CALLS_IN_A_GRAPH)
    return _median_replay(graph, lambda: None, replays) / CALLS_IN_A_GRAPH


def cold_time_us(work: Callable[[], object], replays: int = 25) -> float:
    """The median time of a graph of one call, each replay after reading 256 MB to empty the L2."""
    other = torch.ones(_FLUSH_BYTES // 4, device="cuda")
    return _median_replay(_graph_of(work, 1), other.sum, replays)


def copy_rate() -> float:
    """Bytes read plus written in a microsecond. In a graph, `copy_` would be a slower memcpy."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / time_us(lambda: torch.neg(source, out=target))


def matmul_rate() -> float:
    """FLOPs in a microsecond, of the vendor library's bf16 product of 8192³."""
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    return 2 * 8192**3 / time_us(lambda: a @ b.T, replays=3)


def card() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
