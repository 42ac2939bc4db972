"""Picks a GEMM's tile and split-K from its shape, among the configs that were built.

The planner estimates each candidate's time from the costs that kernels.yaml gives as `hints`.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from precast import Config, Device, Library
from precast_kernels._host.arithmetic import cdiv, round_up
from precast_kernels._host.binaries import library
from precast_kernels._host.devices import CLUSTER_SHARE, gpu_of
from precast_kernels.fp4_gemm.problem import GemmProblem, GemmShape, GemmSpec

SPLIT_K_GRANULE = 256  # K is split at multiples of this

_STEP_K = 128  # the K that `step_ns` is for
_PARTIAL_NS = 150  # for each split index, to write and read its sums
_LAUNCH_NS = 2500  # of a separate split-K reduce
_FIRST_PASS_NS = 1000  # whatever the size of A is
_FIRST_PASS_BYTES_PER_NS = 20  # that an SM reads and writes in it
_MOST_SCRATCH_BYTES = 2**29  # of a first pass, unless A itself is as large
_SMALL_N = 64  # any more columns fill a tile as well as they would as rows


@dataclass(frozen=True)
class GemmConfig:
    """What the planner knows of one binary.

    Attributes:
        ctas_per_sm: How many tiles an SM works on at once.
        start_ns: What a wave of tiles takes whatever K is.
        step_ns: What an SM spends on 128 of one tile's K.
        lone_step_ns: The least that a step takes a CTA, even with an SM to itself.
        byte_scales_ns: What a step takes more if the problem lacks `has_scale_words`.
        load_ns: What that much of B takes to arrive, while every SM is loading.
        next_tile_ns: What each wave after the first takes, if that is less than `start_ns`.
        first_pass: The format of A, if a launch before this one dequantizes it.
        reduces_in_cluster: Whether a split-K is reduced within the launch, in `reduce_ns` a wave.
        k_granule: K takes as long as the next multiple of this.
        needs_scale_words: Whether it takes only a problem that `has_scale_words`.
    """

    kernel: str
    name: str
    tile_m: int
    tile_n: int
    ctas_per_sm: int
    start_ns: float
    step_ns: float
    max_split_k: int = 1
    reduces_in_cluster: bool = False
    reduce_ns: float = 0
    k_granule: int = SPLIT_K_GRANULE
    needs_scale_words: bool = False
    lone_step_ns: float = 0
    byte_scales_ns: float = 0
    load_ns: float = 0
    next_tile_ns: float | None = None
    first_pass: str | None = None

    @classmethod
    def of(cls, kernel: str, config: Config) -> "GemmConfig":
        """Reads a config of the manifest."""
        constants, hints = config.constants, config.hints
        first_pass = None
        if "A_STAGES" in constants:
            is_packed = constants["A_FORMAT"] == "packed"
            first_pass = constants["FP4_FORMAT" if is_packed else "A_FORMAT"]
        max_cluster_size = constants.get("MAX_CLUSTER_SIZE", 1)
        # A kernel that is tuned for a number of CTAs names it. For others, it is as many as fit.
        ctas_per_sm = constants.get("CTAS_PER_SM") or config.blocks_per_sm or 1
        return cls(
            kernel=kernel,
            name=config.name,
            tile_m=constants["TILE_M"],
            tile_n=constants["TILE_N"],
            ctas_per_sm=ctas_per_sm,
            start_ns=hints["start_ns"],
            step_ns=hints["step_ns"],
            max_split_k=hints.get("max_split_k", max_cluster_size),
            reduces_in_cluster=max_cluster_size > 1,
            reduce_ns=hints.get("reduce_ns", 0),
            k_granule=constants.get("K_GRANULE", SPLIT_K_GRANULE),
            needs_scale_words=constants.get("SCALE_LOAD_BYTES") == 4,
            lone_step_ns=hints.get("lone_step_ns", 0),
            byte_scales_ns=hints.get("byte_scales_ns", 0),
            load_ns=hints.get("load_ns", 0),
            next_tile_ns=hints.get("next_tile_ns"),
            first_pass=first_pass,
        )


@dataclass(frozen=True)
class Plan:
    """One way to run a GEMM."""

    config: GemmConfig
    split_k: int

    @property
    def needs_reduce_launch(self) -> bool:
        """Whether a second launch adds the partial sums."""
        return self.split_k > 1 and not self.config.reduces_in_cluster

    def __str__(self) -> str:
        return f"{self.config.name}, split-K {self.split_k}"


def candidates(problem: GemmProblem) -> list[Plan]:
    """Returns every plan that can run `problem` on its GPU."""
    spec, device = problem.spec, gpu_of(problem.out, "the operands")
    configs = built_configs(library(), device, spec.kernels, spec.out_dtype, spec.has_scale_words)
    return list(plans(spec.shape, configs))


@functools.lru_cache(maxsize=4096)
def best_plan(lib: Library, device: Device, spec: GemmSpec) -> Plan:
    """Returns the candidate that was measured fastest, or else the one that should be."""
    configs = built_configs(lib, device, spec.kernels, spec.out_dtype, spec.has_scale_words)
    tuned = lib.tuned(spec.kernels[0], device, tuning_shape(spec), plans(spec.shape, configs))
    return tuned or choose_plan(spec.shape, device.sm_count, configs, spec.has_scale_words)


def tuning_shape(spec: GemmSpec) -> dict[str, object]:
    """Returns what a tuning table knows a GEMM by: all that its candidates depend on."""
    dtype = str(spec.out_dtype).removeprefix("torch.")
    return {**spec.shape._asdict(), "dtype": dtype, "has_scale_words": spec.has_scale_words}


def with_small_side_as_m(problem: GemmProblem) -> GemmProblem:
    """Swaps A and B if only N is small, since tiles are narrow in M. Swapped, stores are slower."""
    m, n, _, _ = problem.spec.shape
    if n < m and n <= _SMALL_N:
        return problem.swap_ab()
    return problem


def choose_plan(
    shape: GemmShape, sm_count: int, configs: Sequence[GemmConfig], has_scale_words: bool = True
) -> Plan:
    """Returns the plan with the least estimate, and of equal ones the first."""
    estimate = functools.partial(estimate_ns, shape, sm_count, has_scale_words=has_scale_words)
    return min(plans(shape, configs), key=estimate)


def estimate_ns(shape: GemmShape, sm_count: int, plan: Plan, has_scale_words: bool = True) -> float:
    """Returns how long the busiest SM should take."""
    config, split_k = plan.config, plan.split_k
    b_tiles = cdiv(shape.n, config.tile_n) * shape.batch
    usable_sms = sm_count
    if config.reduces_in_cluster and split_k > 2:
        usable_sms = max(int(sm_count * CLUSTER_SHARE), 1)
    ctas = cdiv(cdiv(shape.m, config.tile_m) * b_tiles * split_k, usable_sms)
    waves = cdiv(ctas, config.ctas_per_sm)
    steps = config.k_granule // _STEP_K * cdiv(shape.k, config.k_granule * split_k)
    loading_ns = b_tiles * cdiv(shape.k, _STEP_K) * config.load_ns / sm_count
    extra_ns = 0 if has_scale_words else config.byte_scales_ns
    step_ns = max(ctas * (config.step_ns + extra_ns), waves * (config.lone_step_ns + extra_ns))
    time = config.start_ns + max(steps * step_ns, loading_ns)
    if config.first_pass:
        moved = first_pass_bytes(shape) * (2 if config.first_pass == "unquantized" else 1.3)
        time += _FIRST_PASS_NS + moved / (_FIRST_PASS_BYTES_PER_NS * sm_count)
    if split_k == 1:
        between_ns = config.start_ns if config.next_tile_ns is None else config.next_tile_ns
        return time + (waves - 1) * between_ns
    reduce_ns = _LAUNCH_NS if plan.needs_reduce_launch else waves * config.reduce_ns
    return time + (waves - 1) * config.start_ns + reduce_ns + split_k * _PARTIAL_NS


def first_pass_bytes(shape: GemmShape) -> int:
    """Returns the size of A as impls/sm90_wgmma/first_pass.py lays it out."""
    return 2 * shape.batch * round_up(shape.m, 8) * round_up(shape.k, SPLIT_K_GRANULE)


@functools.lru_cache(maxsize=64)
def built_configs(
    lib: Library,
    device: Device | str,
    kernels: tuple[str, ...],
    dtype: torch.dtype,
    has_scale_words: bool,
) -> tuple[GemmConfig, ...]:
    """Returns the configs of these kernels that `device` has, and that can take such scales."""
    required, *optional = kernels
    present = [name for name in optional if lib.select(name, device, dtype=dtype).record]
    configs = [
        GemmConfig.of(name, config)
        for name in (required, *present)
        for config in lib.configs(name, device, dtype=dtype)
    ]
    return tuple(config for config in configs if has_scale_words or not config.needs_scale_words)


def plans(shape: GemmShape, configs: Sequence[GemmConfig]) -> Iterator[Plan]:
    """Yields each config with each split-K that it can make of this shape."""
    is_scratch_small = first_pass_bytes(shape) <= _MOST_SCRATCH_BYTES
    for config in configs:
        if config.first_pass not in (None, "unquantized") and not is_scratch_small:
            continue
        for split_k in range(1, min(config.max_split_k, cdiv(shape.k, SPLIT_K_GRANULE)) + 1):
            yield Plan(config, split_k)
