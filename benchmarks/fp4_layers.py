"""Times `fp4_linear` beside cuBLAS and its peers, and `fp4_moe` beside torch's grouped GEMM.

A time is one call in a CUDA graph whose calls rotate through at least 150 MB of weights, so that
none is found in L2. The goals are those for an H100.
"""

import argparse
import copy
from collections.abc import Callable, Iterable
from functools import partial
from statistics import geometric_mean
from typing import Any

import fp4_peers
import torch
from timing import card, enough_copies, rotating_us

import precast_kernels as pk
from precast_kernels.fp4_layers import launches, plan, samples

DEVICE = "cuda"
SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (5760, 2880), (28672, 8192)]  # N, K
# By M, the least that MXFP4 should gain over cuBLAS. NVFP4 may gain 5% less.
LINEAR_GOALS = {
    1: 2.35,
    8: 2.35,
    16: 2.35,
    32: 2,
    64: 1.7,
    128: 1.35,
    256: 0.95,
    1024: 0.85,
    4096: 0.9,
}
GPT_OSS_20B = {"topk": 4, "experts": 32, "hidden": 2880, "intermediate": 2880}
MOE_GOALS = {1: 2.8, 16: 3.5, 128: 3.5, 2048: 1.1}  # by tokens


def print_row(name: str, values: Iterable[float], digits: int = 2) -> None:
    print(" | ".join([name, *(f"{value:.{digits}f}" for value in values)]))


def print_candidates(
    title: str, launch: Callable[..., object], problems: list[Any], plans: list[Any], us: float
) -> None:
    """Prints every plan's time, the fastest first, beside the `us` of the planner's choice."""
    times = {each: rotating_us(partial(launch, plan=each), problems) for each in plans}
    print(f"{title}: as planned {us:.1f} µs, {us / min(times.values()):.2f} × the best")
    for each in sorted(times, key=times.__getitem__):
        print(f"    {times[each]:8.1f}  {each}")


def bf16(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def time_fp4_linear(n: int, k: int, fp4_format: str, with_candidates: bool) -> list[float]:
    """Returns our time at each M."""
    weight = samples.linear_sample(1, n, k, DEVICE, fp4_format).arguments["weight"]
    weights, times = enough_copies(partial(copy.deepcopy, weight), weight.nbytes), []
    for m in LINEAR_GOALS:
        x = bf16(m, k)
        times.append(rotating_us(partial(pk.fp4_linear, x), weights))
        if with_candidates:
            problems = [samples.linear_problem(x, each) for each in weights]
            plans, title = plan.linear_candidates(problems[0]), f"{fp4_format} at {(m, n, k)}"
            print_candidates(title, launches.launch_linear, problems, plans, times[-1])
    return times


def time_layers(make: Callable[[], fp4_peers.Layer], bytes_each: float, k: int) -> list[float]:
    """Returns the time at each M of the layers that `make` returns."""
    layers, inputs = enough_copies(make, bytes_each), [bf16(m, k) for m in LINEAR_GOALS]
    return [rotating_us(lambda layer, x=x: layer(x), layers) for x in inputs]


def cublas(n: int, k: int) -> fp4_peers.Layer:
    return partial(torch.nn.functional.linear, weight=bf16(n, k))


def linear_table(with_candidates: bool) -> None:
    """Prints each layer's time, and its gain over cuBLAS, as geometric means over the shapes."""
    times = {"cuBLAS bf16": [time_layers(partial(cublas, n, k), 2 * n * k, k) for n, k in SHAPES]}
    for name in ("mxfp4", "nvfp4"):
        times[f"fp4_linear, {name}"] = [time_fp4_linear(*s, name, with_candidates) for s in SHAPES]
    for name, make in fp4_peers.installed().items():
        try:
            times[name] = [time_layers(partial(make, n, k), n * k / 2, k) for n, k in SHAPES]
        except Exception as error:  # their interfaces change, and ours is still worth timing
            print(f"{name} is left out: {error!r}")
    means = {name: [*map(geometric_mean, zip(*rows, strict=True))] for name, rows in times.items()}
    print_row("\nµs at M =", LINEAR_GOALS, digits=0)
    for name, rows in times.items():
        for shape, row in zip(SHAPES, rows, strict=True):
            print_row(f"  {name} at {shape}", row, digits=1)
        print_row(name, means[name], digits=1)
    print_row("\n× cuBLAS at M =", LINEAR_GOALS, digits=0)
    print_row("goal for mxfp4", LINEAR_GOALS.values())
    baseline = means.pop("cuBLAS bf16")
    for name, row in means.items():
        print_row(name, (theirs / ours for theirs, ours in zip(baseline, row, strict=True)))


def grouped_gemms_us(topk_ids: torch.Tensor) -> float:
    """Returns the time of torch's two GEMMs alone, for rows that are sorted already."""
    _, experts, hidden, intermediate = GPT_OSS_20B.values()
    rows = topk_ids.flatten().bincount(minlength=experts)
    ends = rows.cumsum(0).int()
    x, activated = bf16(topk_ids.numel(), hidden), bf16(topk_ids.numel(), intermediate)

    def make() -> list[torch.Tensor]:
        return [bf16(experts, 2 * intermediate, hidden).mT, bf16(experts, hidden, intermediate).mT]

    def both(weights: list[torch.Tensor]) -> None:
        for inputs, weight in zip((x, activated), weights, strict=True):
            torch._grouped_mm(inputs, weight, ends)

    return rotating_us(both, enough_copies(make, 6 * hidden * intermediate * rows.count_nonzero()))


def moe_table(with_candidates: bool) -> None:
    """Prints the time of a whole gpt-oss-20b expert layer, with uniform routing."""
    ours, theirs = [], []
    for tokens in MOE_GOALS:
        call = samples.moe_sample(tokens, **GPT_OSS_20B, device=DEVICE).arguments
        share = len(call["topk_ids"].unique()) / GPT_OSS_20B["experts"]
        bytes_read = share * (call["gate_up"].nbytes + call["down"].nbytes)
        calls = enough_copies(partial(copy.deepcopy, call), bytes_read)
        ours.append(rotating_us(lambda arguments: pk.fp4_moe(**arguments), calls))
        theirs.append(grouped_gemms_us(call["topk_ids"]))
        if with_candidates:
            problems = [samples.moe_problem(**each) for each in calls]
            plans = plan.moe_candidates(problems[0])
            print_candidates(f"{tokens} tokens", launches.launch_moe, problems, plans, ours[-1])
    print_row("\ngpt-oss-20b, tokens =", MOE_GOALS, digits=0)
    print_row("torch's two grouped GEMMs, µs", theirs, digits=1)
    print_row("fp4_moe, µs", ours, digits=1)
    print_row("× torch", (slow / fast for slow, fast in zip(theirs, ours, strict=True)))
    print_row("goal", MOE_GOALS.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["linear", "moe"], help="print one of the two tables")
    parser.add_argument("--candidates", action="store_true", help="also time every plan")
    options = parser.parse_args()
    print(card())
    with torch.no_grad():
        if options.only != "moe":
            linear_table(options.candidates)
        if options.only != "linear":
            moe_table(options.candidates)


if __name__ == "__main__":
    main()
