"""Times the GEMMs' candidates, and prints the `hints` with which the planner's estimates fit best.

It needs SciPy. Copy the hints into the configs of kernels.yaml.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from fp4_layers import SHAPES
from gemm_layers import LAYERS
from scipy.optimize import least_squares
from timing import card

from precast_kernels.fp4_gemm.plan import GemmConfig, Plan, estimate_ns
from precast_kernels.fp4_gemm.problem import GemmShape

WEIGHTS = [*SHAPES, (2112, 7168), (7168, 2048), (2880, 512)]  # N, K
TOKENS = (1, 2, 4, 8, 16, 17, 32, 33, 48, 64, 65, 88, 128, 136, 192, 193, 256, 272, 384, 513, 1024)
MOST_PLANS = 16  # at each shape, of those that the present hints find best
COSTS = ("start_ns", "step_ns", "lone_step_ns", "byte_scales_ns", "load_ns", "next_tile_ns")
COSTS += ("reduce_ns",)
PULL = 0.03  # towards the present hints, which settles a cost that no time depends on


class Timing(NamedTuple):
    shape: GemmShape
    has_scale_words: bool
    plan: Plan
    ns: float

    def estimate_ns(self, config: GemmConfig, sm_count: int) -> float:
        plan = replace(self.plan, config=config)
        return estimate_ns(self.shape, sm_count, plan, self.has_scale_words)


def measure(name: str, sm_count: int) -> Iterator[Timing]:
    """Yields the time of each plan that stands a chance, at each shape."""
    for n, k in WEIGHTS:
        layer = LAYERS[name](n, k)
        for m in TOKENS:
            problems = layer.problems(m)[:40]
            spec = problems[0].spec
            untimed = [
                Timing(spec.shape, getattr(spec, "has_scale_words", True), plan, math.nan)
                for plan in layer.candidates(problems[0])
                if isinstance(plan, Plan)
            ]
            estimates = {each: each.estimate_ns(each.plan.config, sm_count) for each in untimed}
            for each in sorted(untimed, key=estimates.get)[:MOST_PLANS]:
                if estimates[each] <= 1.6 * min(estimates.values()):
                    yield each._replace(ns=1000 * layer.time_us(problems, each.plan))


def fit(config: GemmConfig, timings: list[Timing], sm_count: int) -> GemmConfig:
    """Returns the config with the costs that make the least relative errors."""
    unset = {"lone_step_ns": config.step_ns, "next_tile_ns": config.start_ns}
    first = [getattr(config, cost) or unset.get(cost, 1) for cost in COSTS]
    sizes = [max(value, config.step_ns) for value in first]

    def with_costs(costs: list[float]) -> GemmConfig:
        return replace(config, **dict(zip(COSTS, costs, strict=True)))

    def errors(costs: list[float]) -> list[float]:
        trial = with_costs(costs)
        pulls = [PULL * (a - b) / size for a, b, size in zip(costs, first, sizes, strict=True)]
        return [math.log(each.estimate_ns(trial, sm_count) / each.ns) for each in timings] + pulls

    found = least_squares(
        errors, first, bounds=(0, math.inf), x_scale=sizes, loss="soft_l1", f_scale=0.05
    )
    return with_costs([round(cost) for cost in found.x])


def report(name: str, timings: list[Timing], sm_count: int) -> None:
    """Prints each config's hints, and how far from the best plan they would lead."""
    by_config, by_shape = defaultdict(list), defaultdict(list)
    for each in timings:
        by_config[each.plan.config].append(each)
        by_shape[each.shape].append(each)
    fitted = {config: fit(config, own, sm_count) for config, own in by_config.items()}
    print(f"\n{name}")
    for config in fitted.values():
        hints = ", ".join(f"{cost}: {getattr(config, cost)}" for cost in COSTS)
        print(f"  {config.name}: {{{hints}}}")
    ratios = [
        min(rivals, key=lambda each: each.estimate_ns(fitted[each.plan.config], sm_count)).ns
        / min(each.ns for each in rivals)
        for rivals in by_shape.values()
    ]
    print(f"  × the best: on average {sum(ratios) / len(ratios):.3f}, at worst {max(ratios):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=LAYERS, help="fit one GEMM")
    only, sm_count = (
        parser.parse_args().only,
        torch.cuda.get_device_properties().multi_processor_count,
    )
    print(card())
    for name in [only] if only else LAYERS:
        report(name, list(measure(name, sm_count)), sm_count)


if __name__ == "__main__":
    main()
