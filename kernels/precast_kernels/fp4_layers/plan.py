"""Picks how to run a linear or an expert layer, by the other GEMMs' costs and estimate."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import torch

from precast import ArgumentValueError, Device, Library
from precast_kernels._host.arithmetic import cdiv
from precast_kernels._host.binaries import library
from precast_kernels._host.devices import gpu_of
from precast_kernels.fp4_gemm.plan import GemmConfig, Plan, estimate_ns, plans
from precast_kernels.fp4_gemm.problem import GemmShape
from precast_kernels.fp4_layers.layouts import layout_of_gpu
from precast_kernels.fp4_layers.problem import (
    LinearProblem,
    LinearSpec,
    MoeProblem,
    MoeShape,
    MoeSpec,
)

_MAX_SCRATCH_BYTES = 2**29
_TILE = 128  # the side of the tile that a `DequantizePlan`'s costs are for


@dataclass(frozen=True)
class DequantizePlan:
    """Dequantizes the weights into scratch memory, for torch's bf16 GEMM.

    Attributes:
        start_ns: What the two launches take whatever the shape is.
        dequantize_ns: What an SM spends on 128 × 128 weights.
        step_ns: What an SM spends on 128 × 128 × 128 of torch's GEMM.
    """

    start_ns: float
    dequantize_ns: float
    step_ns: float

    def estimate_ns(self, shape: GemmShape, sm_count: int) -> float:
        """Returns how long it should take."""
        if shape.m * shape.n < 2 * _TILE**2 * sm_count:
            return math.inf  # to fill the GPU, torch might split K and add the parts in bf16
        tile_ns = self.dequantize_ns + cdiv(shape.m, _TILE) * self.step_ns
        return self.start_ns + shape.n * shape.k / _TILE**2 * tile_ns / sm_count

    def __str__(self) -> str:
        return "dequantize, then torch"


LinearPlan = Plan | DequantizePlan


class MoePlan(NamedTuple):
    """The plans of an expert layer's two GEMMs. They share a table of tiles, and so a TILE_M."""

    gate_up: Plan
    down: Plan

    def __str__(self) -> str:
        return f"{self.gate_up}; {self.down}"


def linear_candidates(problem: LinearProblem) -> list[LinearPlan]:
    """Returns every plan that can run a linear layer on its GPU."""
    return list(_linear_plans(library(), gpu_of(problem.out, "x"), problem.spec))


def moe_candidates(problem: MoeProblem) -> list[MoePlan]:
    """Returns each plan of either GEMM, beside the plan of the other that should be best."""
    return list(_moe_estimates(library(), gpu_of(problem.out, "x"), problem.spec))


@functools.lru_cache(maxsize=4096)
def best_linear_plan(lib: Library, device: Device, spec: LinearSpec) -> LinearPlan:
    """Returns the candidate that was measured fastest, or else the one that should be."""

    def estimate(plan: LinearPlan) -> float:
        if isinstance(plan, DequantizePlan):
            return plan.estimate_ns(spec.shape, device.sm_count)
        return estimate_ns(spec.shape, device.sm_count, plan)

    found = list(_linear_plans(lib, device, spec))
    return lib.tuned("fp4_linear", device, tuning_shape(spec), found) or min(found, key=estimate)


@functools.lru_cache(maxsize=4096)
def best_moe_plan(lib: Library, device: Device, spec: MoeSpec) -> MoePlan:
    """Returns the candidate that was measured fastest, or else the one that should be."""
    estimates = _moe_estimates(lib, device, spec)
    tuned = lib.tuned("fp4_moe", device, tuning_shape(spec), estimates)
    return tuned or min(estimates, key=estimates.__getitem__)


def tuning_shape(spec: LinearSpec | MoeSpec) -> dict[str, object]:
    """Returns what a tuning table knows a layer by."""
    sizes = {name: size for name, size in spec.shape._asdict().items() if name != "batch"}
    return {**sizes, "fp4_format": spec.fp4_format, "dtype": str(spec.dtype).removeprefix("torch.")}


def most_tiles(shape: MoeShape, tile_m: int) -> int:
    """Returns the most tiles along M that any routing needs: all but an expert's last are full."""
    pairs = shape.tokens * shape.topk
    experts = min(shape.experts, pairs)
    return experts + (pairs - experts) // tile_m


def expected_tiles(shape: MoeShape, tile_m: int) -> tuple[float, float]:
    """Returns how many experts should have rows, and how many tiles, if the routing is uniform."""
    share = min(shape.topk / shape.experts, 1)
    busy_experts = shape.experts * (1 - (1 - share) ** shape.tokens)
    mean = shape.tokens * shape.topk / shape.experts
    rows = NormalDist(mean, max(math.sqrt(mean * (1 - share)), 0.1))
    # An expert has one more tile for each multiple of TILE_M that its rows pass.
    multiples = range(tile_m, math.ceil(mean + 4 * rows.stdev), tile_m)
    more = sum(1 - rows.cdf(multiple + 0.5) for multiple in multiples)
    return busy_experts, busy_experts + shape.experts * more


@functools.lru_cache(maxsize=64)
def built_configs(
    lib: Library, device: Device, fp4_format: str, dtype: torch.dtype, layout: str
) -> tuple[GemmConfig, ...]:
    """Returns the configs that `device` has, and raises unless they take weights in `layout`."""
    if layout != layout_of_gpu(lib, device):
        raise ArgumentValueError(
            f"the weights were packed for another kind of GPU than this {device.target}; "
            "move them with Fp4Weight.to, which packs them again"
        )
    configs = lib.configs("fp4_linear", device, fp4_format=fp4_format, dtype=dtype)
    return tuple(GemmConfig.of("fp4_linear", config) for config in configs)


def _linear_plans(lib: Library, device: Device, spec: LinearSpec) -> Iterator[LinearPlan]:
    yield from plans(
        spec.shape, built_configs(lib, device, spec.fp4_format, spec.dtype, spec.layout)
    )
    fits = spec.is_exact_in_bf16 and 2 * spec.shape.n * spec.shape.k <= _MAX_SCRATCH_BYTES
    if fits and lib.select("fp4_linear_dequantize", device).record:
        yield DequantizePlan(**lib.configs("fp4_linear_dequantize", device)[0].hints)


def _moe_estimates(lib: Library, device: Device, spec: MoeSpec) -> dict[MoePlan, float]:
    """Returns the candidates, each with how long its GEMMs should take."""
    configs = built_configs(lib, device, spec.fp4_format, spec.dtype, spec.layout)
    hidden, intermediate = spec.shape.hidden, spec.shape.intermediate
    estimates: dict[MoePlan, float] = {}
    for tile_m in dict.fromkeys(config.tile_m for config in configs):
        alike = [config for config in configs if config.tile_m == tile_m]
        busy_experts, tiles = expected_tiles(spec.shape, tile_m)
        each = round(tiles / busy_experts)
        m, batch = each * tile_m, max(round(tiles / each), 1)
        first = _grouped_estimates(GemmShape(m, 2 * intermediate, hidden, batch), device, alike)
        second = _grouped_estimates(GemmShape(m, hidden, intermediate, batch), device, alike)
        best = MoePlan(min(first, key=first.__getitem__), min(second, key=second.__getitem__))
        varied = [best._replace(gate_up=plan) for plan in first]
        varied += [best._replace(down=plan) for plan in second]
        estimates |= {plan: first[plan.gate_up] + second[plan.down] for plan in varied}
    return estimates


def _grouped_estimates(
    shape: GemmShape, device: Device, configs: Sequence[GemmConfig]
) -> dict[Plan, float]:
    """The launch that adds a split-K's parts knows neither experts nor activations."""
    return {
        plan: estimate_ns(shape, device.sm_count, plan)
        for plan in plans(shape, configs)
        if not plan.needs_reduce_launch
    }
