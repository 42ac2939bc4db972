"""Random calls of the indexer, the agreement that it owes its reference, and its selftest."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from precast_kernels._host.arithmetic import cdiv
from precast_kernels._host.cases import Cases
from precast_kernels._host.poison import poisoned
from precast_kernels.fp4.formats import FORMATS
from precast_kernels.fp4.reference import block_scales
from precast_kernels.fp4.samples import random_fp4
from precast_kernels.fp4_indexer import reference
from precast_kernels.fp4_indexer.op import fp4_indexer_block_scores, launch
from precast_kernels.fp4_indexer.persistent import PersistentPlan
from precast_kernels.fp4_indexer.plan import DECODE, FP8, PREFILL, IndexerPlan, Plan, candidates
from precast_kernels.fp4_indexer.problem import HEAD_DIM, PAGE, IndexerProblem

TOLERANCE = 1e-3  # of the largest finite score's magnitude
FP8_TOLERANCE = 2e-3


def sample_call(
    lengths: Sequence[tuple[int, int]],
    *,
    heads: tuple[int, int] = (4, 1),
    fp4_format: str = "mxfp4",
    causal: bool = False,
    device: torch.device | str = "cpu",
    spare_pages: int = 0,
    seed: int = 0,
) -> dict[str, Any]:
    """Returns the keyword arguments for requests of these (queries, keys), with public scales.

    Pages lie in the pool in random order, and each request lists `spare_pages` that it doesn't use.
    """
    generator = torch.Generator(device).manual_seed(seed)
    queries, keys = [q for q, _ in lengths], [k for _, k in lengths]
    pages = [cdiv(count, PAGE) + spare_pages for count in keys]
    q_fp4, q_scale = random_fp4((sum(queries), heads[0], HEAD_DIM), fp4_format, generator)
    k_fp4, k_scale = random_fp4((sum(pages), heads[1], PAGE, HEAD_DIM), fp4_format, generator)

    def prefix_sums(counts: list[int]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)

    return {
        "q_fp4": q_fp4,
        "k_fp4": k_fp4,
        "q_scale": q_scale,
        "k_scale": k_scale,
        "cu_seqlens_q": prefix_sums(queries),
        "cu_seqlens_k": prefix_sums(keys),
        "cu_page_offsets": prefix_sums(pages),
        "max_seqlen_q": max(queries, default=0),
        "max_seqlen_k": max(keys, default=0),
        "kv_indices": torch.randperm(sum(pages), generator=generator, device=device).int(),
        "fp4_format": fp4_format,
        "causal": causal,
        "scale_layout": "public",
    }


def with_blocked_scales(call: dict[str, Any]) -> dict[str, Any]:
    """Returns a call that has public scales as one with blocked scales, in their storage form."""
    return call | {
        "q_scale": block_scales(call["q_scale"].transpose(0, 1)),
        "k_scale": block_scales(call["k_scale"].flatten(0, 1)),
        "scale_layout": "preordered_mma",
    }


def problem_of(call: dict[str, Any]) -> IndexerProblem:
    """Returns a call that has public scales as a problem, for `candidates` and `launch`."""
    arguments: dict[str, Any] = {
        "qo_offset": None,
        "precision": "default",
        **with_blocked_scales(call),
    }
    return IndexerProblem(*(arguments[name] for name in IndexerProblem._fields))


def assert_agrees(scores: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> None:
    """Raises `AssertionError` unless −inf and NaN are in the same places, and the rest close."""
    largest = float(expected.nan_to_num(neginf=0).abs().max()) if expected.numel() else 0.0
    torch.testing.assert_close(scores, expected, rtol=0, atol=tolerance * largest, equal_nan=True)


def check_plan(problem: IndexerProblem, plan: Plan, expected: Tensor) -> Tensor:
    """Returns a plan's scores, or raises `AssertionError` unless each is written and agrees."""
    with poisoned():
        scores = launch(problem, plan)
    assert_agrees(scores, expected, FP8_TOLERANCE if plan.kernel == FP8 else TOLERANCE)
    return scores


# For each kernel, ragged (queries, keys) of requests, and a split long enough to refill each stage.
_SELFTEST_BATCHES = {
    PREFILL: ([(100, 800), (3, 129)], 5),
    DECODE: ([(5, 1400), (0, 200), (2, 0), (4, 3)], 9),
}


def selftest_cases(device: str) -> Cases:
    """Yields a case for each binary, and one for each format through the public function."""
    for fp4_format, causal in itertools.product(FORMATS, (False, True)):
        name = f"indexer, {fp4_format}, {'causal' if causal else 'not causal'}"
        for kernel, (lengths, pages_per_split) in _SELFTEST_BATCHES.items():
            call = sample_call(lengths, fp4_format=fp4_format, causal=causal, device=device)
            problem, expected = problem_of(call), reference.fp4_indexer_block_scores(**call)
            for plan in candidates(problem, pages_per_split):
                if isinstance(plan, IndexerPlan) and plan.kernel == kernel:
                    schedule = "compact" if plan.compact_schedule else "full"
                    check = functools.partial(check_plan, problem, plan, expected)
                    yield f"{name}, {kernel} {plan.config}, {schedule} schedule", check
        if causal:
            yield f"{name}, with offsets", functools.partial(_check_offsets, fp4_format, device)
            yield from _persistent_cases(name, fp4_format, device)


def _persistent_cases(name: str, fp4_format: str, device: str) -> Cases:
    """With two CTAs, a share has several work tiles and refills each stage."""
    call = sample_call([(100, 1100), (3, 129)], fp4_format=fp4_format, causal=True, device=device)
    problem = problem_of(call | {"precision": "fp8"})
    expected = reference.fp4_indexer_block_scores(**call)
    plans = [plan for plan in candidates(problem) if isinstance(plan, PersistentPlan)]
    for plan in dict.fromkeys(plan.with_shares(2) for plan in plans):
        yield f"{name}, {plan}", functools.partial(check_plan, problem, plan, expected)


def _check_offsets(fp4_format: str, device: str) -> None:
    call = sample_call([(7, 300), (2, 40)], fp4_format=fp4_format, causal=True, device=device)
    call["qo_offset"] = call["cu_seqlens_k"].diff() // 2
    assert_agrees(fp4_indexer_block_scores(**call), reference.fp4_indexer_block_scores(**call))
