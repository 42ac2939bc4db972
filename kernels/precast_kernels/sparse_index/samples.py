"""Random calls of the reverse index, and the check of one against the reference."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.testing import assert_close

from precast_kernels.arithmetic import cdiv
from precast_kernels.sparse_index import reference
from precast_kernels.sparse_index.csr import build_k2q_csr


def sample_call(
    lengths: Sequence[tuple[int, int]],
    *,
    heads: int = 2,
    topk: int = 4,
    block_size: int = 16,
    strays: bool = True,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> dict[str, Any]:
    """For requests of these (queries, keys). `strays` adds holes and picks past the last block."""
    generator = torch.Generator(device).manual_seed(seed)
    picks = [torch.empty((heads, 0, topk), dtype=torch.int32, device=device)]
    for queries, keys in lengths:
        blocks = cdiv(keys, block_size)
        spare = blocks // 8 + 1 if strays else 0
        picks.append(picks[0].new_empty(heads, queries, topk))
        picks[-1].random_(-spare, blocks + spare, generator=generator)
    sums = [[0, *itertools.accumulate(length[side] for length in lengths)] for side in (0, 1)]
    return {
        "q2k_indices": torch.cat(picks, 1),
        "cu_seqlens_q": picks[0].new_tensor(sums[0]),
        "cu_seqlens_k": picks[0].new_tensor(sums[1]),
        "kv_block_size": block_size,
        "total_k": sums[1][-1],
    }


def check_call(call: dict[str, Any]) -> None:
    """With the schedule and without, every element must be the reference's."""
    inputs = [call[k] for k in ("q2k_indices", "cu_seqlens_q", "cu_seqlens_k", "kv_block_size")]
    rows, query, names = reference.rows_of_picks(*inputs)
    plain: Any = build_k2q_csr(**call)
    row_count = plain[0].shape[1] - 1
    expected = reference.sort_by_row(rows, query[:, None], row_count)
    assert_close(plain, expected)
    if rows.shape[2] <= 128:
        full: Any = build_k2q_csr(**call, return_schedule=True)
        assert_close(full[:2], expected)
        schedule = full[2]
        items = schedule.scheduler_metadata[: int(schedule.work_count)]
        assert_close(
            (items, schedule.qsplit_indices, schedule.split_counts),
            reference.build_schedule(rows, query, names, row_count, schedule.target_q_per_cta),
        )
