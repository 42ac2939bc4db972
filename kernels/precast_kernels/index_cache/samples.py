"""Random calls on an index cache, and its selftest."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from precast_kernels._host.arithmetic import cdiv
from precast_kernels._host.cases import Cases
from precast_kernels.fp4.formats import FORMATS
from precast_kernels.fp4.samples import random_fp4
from precast_kernels.fp4_indexer.persistent import PersistentPlan
from precast_kernels.fp4_indexer.problem import HEAD_DIM, PAGE
from precast_kernels.fp4_indexer.samples import assert_agrees
from precast_kernels.index_cache import reference
from precast_kernels.index_cache.layout import ROW_BYTES, CacheLayout
from precast_kernels.index_cache.op import index_cache_append, launch
from precast_kernels.index_cache.plan import ScoresProblem, candidates

UNUSED_ENTRY = 2**30  # of a block table: a kernel that reads its page faults


def random_cache(pages: int, heads: int, fp4_format: str, generator: torch.Generator) -> Tensor:
    """Returns a cache `[pages, heads, 128, 64 + S]` of random keys, on the generator's device."""
    codes, scales = random_fp4((pages, heads, PAGE, HEAD_DIM), fp4_format, generator)
    cache = codes.new_empty(pages, heads, PAGE, ROW_BYTES + scales.shape[-1], dtype=torch.uint8)
    layout = CacheLayout.of(cache, fp4_format)
    layout.codes(cache).copy_(codes.view(torch.uint8))
    layout.scales(cache).copy_(scales.view(torch.uint8))
    return cache


def sample_call(
    lengths: Sequence[tuple[int, int]],
    *,
    heads: tuple[int, int] = (4, 1),
    fp4_format: str = "mxfp4",
    causal: bool = True,
    max_seqlen_k: int | None = None,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> dict[str, Any]:
    """Returns the arguments of `index_block_scores` for requests of these (queries, keys).

    Pages lie in the pool in random order. `max_seqlen_k` is the true one unless it is given.
    """
    generator = torch.Generator(device).manual_seed(seed)
    queries, keys = [q for q, _ in lengths], [k for _, k in lengths]
    if max_seqlen_k is None:
        max_seqlen_k = max(keys, default=0)
    seq_lens = torch.tensor(keys, dtype=torch.int32, device=device)
    pages = sum(cdiv(count, PAGE) for count in keys)
    is_used = torch.arange(0, max_seqlen_k, PAGE, device=device) < seq_lens[:, None]
    block_table = torch.full(is_used.shape, UNUSED_ENTRY, dtype=torch.int32, device=device)
    block_table[is_used] = torch.randperm(pages, generator=generator, device=device).int()
    q = torch.randn(sum(queries), heads[0], HEAD_DIM, generator=generator, device=device)
    return {
        "q": q.bfloat16(),
        "cache": random_cache(pages, heads[1], fp4_format, generator),
        "cu_seqlens_q": seq_lens.new_tensor([0, *itertools.accumulate(queries)]),
        "seq_lens": seq_lens,
        "block_table": block_table,
        "max_seqlen_q": max(queries, default=0),
        "max_seqlen_k": max_seqlen_k,
        "fp4_format": fp4_format,
        "causal": causal,
    }


def problem_of(call: dict[str, Any]) -> ScoresProblem:
    """Returns a call as a problem with an `out` of its own, for `candidates` and `launch`."""
    total_q, heads_q, _ = call["q"].shape
    shape = (heads_q, cdiv(call["max_seqlen_k"], PAGE), total_q)
    arguments = {"out": call["q"].new_empty(shape, dtype=torch.float32), **call}
    return ScoresProblem(*(arguments[name] for name in ScoresProblem._fields))


def check_plan(problem: ScoresProblem, plan: PersistentPlan, expected: Tensor) -> None:
    """Raises `AssertionError` unless the plan writes every score, and each agrees."""
    problem.out.fill_(torch.inf)
    assert_agrees(launch(problem, plan), expected)


def check_append(k: Tensor, cache: Tensor, slot_mapping: Tensor, fp4_format: str) -> None:
    """Appends to the cache, and raises `AssertionError` unless each of its bytes is then right."""
    expected = cache.clone(memory_format=torch.contiguous_format)
    reference.index_cache_append(k, expected, slot_mapping, fp4_format=fp4_format)
    index_cache_append(k, cache, slot_mapping, fp4_format=fp4_format)
    torch.testing.assert_close(cache, expected)


# Ragged (queries, keys). With two CTAs, a share has several work tiles and refills each stage.
_SELFTEST_BATCH = [(5, 1100), (0, 200), (2, 0), (34, 140)]
_SELFTEST_SHARES = 2


def selftest_cases(device: str) -> Cases:
    """Yields a case for each binary."""
    for fp4_format in FORMATS:
        yield f"index cache, {fp4_format}, append", functools.partial(_append, fp4_format, device)
        call = sample_call(_SELFTEST_BATCH, fp4_format=fp4_format, max_seqlen_k=1500, device=device)
        problem, expected = problem_of(call), reference.index_block_scores(**call)
        for config, plan in {plan.config: plan for plan in candidates(problem)}.items():
            check = functools.partial(
                check_plan, problem, plan.with_shares(_SELFTEST_SHARES), expected
            )
            yield f"index cache, {fp4_format}, scores by {config}", check


def _append(fp4_format: str, device: str) -> None:
    cache = random_cache(3, 2, fp4_format, torch.Generator(device).manual_seed(0))
    k = torch.randn(5, 2, HEAD_DIM, device=device).bfloat16()
    check_append(k, cache, torch.tensor([383, 0, -1, 127, 128], device=device), fp4_format)
