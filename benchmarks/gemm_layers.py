"""Each FP4 GEMM as a layer of fixed weights, to be timed at many M with the weights out of L2."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from timing import enough_copies, rotating_us

from precast_kernels.fp4_gemm import op, plan, problem, samples
from precast_kernels.fp4_layers import launches as layer_launches
from precast_kernels.fp4_layers import plan as layer_plan
from precast_kernels.fp4_layers import samples as layer_samples

DEVICE = "cuda"


class Layer(NamedTuple):
    """`problems` takes M, and returns a problem for each copy of the weights."""

    problems: Callable[[int], list[Any]]
    launch: Callable[..., object] = op.launch
    candidates: Callable[[Any], list[Any]] = plan.candidates

    def time_us(self, problems: list[Any], plan: Any = None) -> float:
        """Returns the time of a plan, or of the planner's choice."""
        return rotating_us(partial(self.launch, plan=plan), problems, replays=3)


def copies(weight: Any, n: int, k: int) -> list[Any]:
    return enough_copies(partial(copy.deepcopy, weight), n * k / 2)


def bf16(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def mxfp4_gemm(n: int, k: int) -> Layer:
    weights = copies(samples.fused_arguments(1, n, k, DEVICE)[1:], n, k)

    def problems(m: int) -> list[Any]:
        a = bf16(m, k)
        return [problem.fused_problem(a, *weight) for weight in weights]

    return Layer(problems)


def mxfp4_gemm_prequant(n: int, k: int) -> Layer:
    weights = copies(samples.prequant_arguments(1, n, k, DEVICE)[2:], n, k)

    def problems(m: int) -> list[Any]:
        a = samples.prequant_arguments(m, 1, k, DEVICE)[:2]
        return [problem.prequant_problem(*a, *weight) for weight in weights]

    return Layer(problems)


def nvfp4_gemm(n: int, k: int) -> Layer:
    weights = copies(samples.nvfp4_arguments(1, n, k, 1, DEVICE)[1::2], n, k)

    def problems(m: int) -> list[Any]:
        (a, sfa), out = samples.nvfp4_arguments(m, 1, k, 1, DEVICE)[::2], bf16(m, n, 1)
        return [problem.nvfp4_problem(a, b, sfa, sfb, out) for b, sfb in weights]

    return Layer(problems)


def fp4_linear(n: int, k: int, fp4_format: str = "mxfp4") -> Layer:
    sample = layer_samples.linear_sample(1, n, k, DEVICE, fp4_format)
    weights = copies(sample.arguments["weight"], n, k)

    def problems(m: int) -> list[Any]:
        x = bf16(m, k)
        return [layer_samples.linear_problem(x, weight) for weight in weights]

    return Layer(problems, layer_launches.launch_linear, layer_plan.linear_candidates)


LAYERS: dict[str, Callable[[int, int], Layer]] = {
    "mxfp4_gemm": mxfp4_gemm,
    "mxfp4_gemm_prequant": mxfp4_gemm_prequant,
    "nvfp4_gemm": nvfp4_gemm,
    "fp4_linear": fp4_linear,
}
