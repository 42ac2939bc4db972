"""Times work on the GPU, and measures the ceilings that it is held against."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

CALLS_IN_A_GRAPH = 10
_FLUSH_BYTES = 256 * 2**20
_ROTATED_BYTES = 150e6
_FREED_BYTES_PER_SECOND = 50e9  # how long to wait after freeing memory, generously


def _graph_of(work: Callable[[], object], calls: int) -> torch.cuda.CUDAGraph:
    work()
    graph, reserved = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            work()
    # A capture frees torch's unused memory, and kernels are slower for a while after that.
    time.sleep(max(reserved - torch.cuda.memory_reserved(), 0) / _FREED_BYTES_PER_SECOND)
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
    """Returns the median time of a call, as one of ten in a CUDA graph."""
    graph = _graph_of(work, CALLS_IN_A_GRAPH)
    return _median_replay(graph, lambda: None, replays) / CALLS_IN_A_GRAPH


def cold_time_us(work: Callable[[], object], replays: int = 25) -> float:
    """Returns the median time of a graph of one call, replayed after 256 MB have emptied the L2."""
    other = torch.ones(_FLUSH_BYTES // 4, device="cuda")
    return _median_replay(_graph_of(work, 1), other.sum, replays)


def enough_copies(make: Callable[[], Any], bytes_each: float) -> list[Any]:
    """Returns as many results of `make` as a graph must rotate through to find none in L2."""
    return [make() for _ in range(math.ceil(_ROTATED_BYTES / bytes_each))]


def rotating_us(call: Callable[[Any], object], inputs: Sequence[Any], replays: int = 7) -> float:
    """Returns the time of `call`, as it is given each of `inputs` in turn, in a CUDA graph."""

    def rotate() -> None:
        for each in inputs:
            call(each)

    calls = math.ceil(CALLS_IN_A_GRAPH / len(inputs))
    return _median_replay(_graph_of(rotate, calls), lambda: None, replays) / (calls * len(inputs))


def sustained_time_us(work: Callable[[], object], seconds: float = 1.0) -> float:
    """Returns the median time of a call, over that long, once the card has run it for as long.

    Under load a card lowers its clock, which can move a short series by a fifth.
    """
    graph = _graph_of(work, 1)
    replays = math.ceil(1e6 * seconds / _median_replay(graph, lambda: None, 3))
    _median_replay(graph, lambda: None, replays)
    return _median_replay(graph, lambda: None, replays)


def host_times_us(
    ways: Mapping[str, Callable[[], object]], calls: int, rounds: int
) -> dict[str, list[float]]:
    """Returns each way's host time in each round. Keep `calls` too few to fill the GPU's queue."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    chance = random.Random(0)
    for _ in range(rounds):
        # In a changing order, since a way is slower after some others.
        for name, work in chance.sample([*ways.items()], len(ways)):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            times[name].append((time.perf_counter() - start) / calls * 1e6)
    return times


def host_medians_us(
    ways: Mapping[str, Callable[[], object]], calls: int = 500, rounds: int = 101
) -> dict[str, float]:
    """Returns the median of each way's `host_times_us`."""
    times = host_times_us(ways, calls, rounds)
    return {name: statistics.median(found) for name, found in times.items()}


def copy_rate() -> float:
    """Returns the bytes read plus written in a microsecond. `copy_` would be a slower memcpy."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / time_us(lambda: torch.neg(source, out=target))


def matmul_rate() -> float:
    """Returns the FLOPs in a microsecond of the vendor library's bf16 GEMM of 8192³."""
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    return 2 * 8192**3 / time_us(lambda: a @ b.T, replays=3)


def dense_attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False) -> Tensor:
    """Returns attention of `[B, T, H, 128]` tensors, by the vendor's fastest back end."""
    backend = SDPBackend.FLASH_ATTENTION if torch.version.hip else SDPBackend.CUDNN_ATTENTION
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def card() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
