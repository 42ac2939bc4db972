"""Sparse attention with 64/4 heads: decode beside the copy rate, and prefill beside dense.

If FlashInfer is installed, its Hopper kernels in CUDA C++ are timed too. They take an e4m3 cache.
"""

import functools
from typing import Any

import torch
from timing import card, copy_rate, dense_attention, enough_copies, rotating_us, time_us

from precast_kernels import sparse_attention
from precast_kernels.sparse_attn.problem import HEAD_DIM, KV_DTYPES, PAGE
from precast_kernels.sparse_attn.samples import PICKS, sample_call

try:
    from flashinfer.msa_ops import cake_hopper_sm90 as flashinfer
except ImportError:
    flashinfer = None

HEADS_Q, HEADS_KV, TOPK = 64, 4, 16
DECODE_KEYS = 8192
DECODE_BATCHES = ((1, 1), (32, 1), (128, 1), (32, 4))  # requests, and the queries of each
PREFILL_QUERIES, PREFILL_KEYS = 8192, (8192, 131072)

Call = dict[str, Any]


def make_call(lengths: list[tuple[int, int]], **options: Any) -> Call:
    """Returns the arguments of `sparse_attention`."""
    return sample_call(lengths, heads=(HEADS_Q, HEADS_KV), topk=TOPK, device="cuda", **options)


def for_flashinfer(call: Call) -> functools.partial[torch.Tensor]:
    """Returns FlashInfer's call for the same attention. It takes the picks head by head, sorted."""
    picks = call["topk_indices"].transpose(0, 1)
    picks = picks.where(picks >= 0, 2**30).sort().values
    tensors = call["q"], call["k"], call["v"], picks.where(picks < 2**30, -1).contiguous()
    named = {
        "page_table": call["block_table"],
        "seqused_k": call["seq_lens"],
        "softmax_scale": None,
        "out": torch.empty_like(call["q"]),
    }
    if call["max_seqlen_q"] == PREFILL_QUERIES:
        prefill = flashinfer.hopper_msa_sparse_attention
        return functools.partial(prefill, *tensors, call["cu_seqlens_q"], **named)
    decode = flashinfer.hopper_msa_sparse_decode_attention
    return functools.partial(decode, *tensors, seqlen_q=call["max_seqlen_q"], **named)


def flashinfer_cell(calls: list[Call]) -> str:
    """Returns a table's cell with FlashInfer's time, or a dash where it can't run."""
    if flashinfer is None or calls[0]["k"].dtype != torch.float8_e4m3fn:
        return "-"
    theirs = [for_flashinfer(call) for call in calls]
    ours = sparse_attention(**calls[0]).float()
    difference = (theirs[0]() - ours).norm() / ours.norm()
    return f"{rotating_us(lambda work: work(), theirs, replays=3):.1f} µs, {difference:.0e} away"


def decode() -> None:
    """Prints decode's rate on the pages that one query of each request picks.

    A graph's calls rotate through several caches, as a model's layers do, so none is found in L2.
    """
    byte_rate = copy_rate()
    print(f"\ncopy {byte_rate / 1e6:.2f} TB/s")
    print("requests | queries | cache | µs | × the copy rate | FlashInfer")
    for requests, queries in DECODE_BATCHES:
        for dtype, name in KV_DTYPES.items():
            picked_bytes = requests * HEADS_KV * TOPK * 2 * PAGE * HEAD_DIM * dtype.itemsize
            make = functools.partial(make_call, [(queries, DECODE_KEYS)] * requests, dtype=dtype)
            calls = enough_copies(make, picked_bytes)
            us = rotating_us(lambda call: sparse_attention(**call), calls)
            share, peer = picked_bytes / us / byte_rate, flashinfer_cell(calls)
            print(f"{requests} | {queries} | {name} | {us:.1f} | {share:.3f} | {peer}")


def prefill() -> None:
    """Prints a causal prefill's time. Dense attention is causal only where it is square."""
    print("\nqueries | keys | picks | cache | µs | dense µs | × faster | FlashInfer")
    for keys in PREFILL_KEYS:
        q = torch.randn(1, PREFILL_QUERIES, HEADS_Q, HEAD_DIM, device="cuda").bfloat16()
        k, v = torch.randn(2, 1, keys, HEADS_KV, HEAD_DIM, device="cuda").bfloat16()
        dense = functools.partial(dense_attention, q, k, v, causal=keys == PREFILL_QUERIES)
        dense_us = time_us(dense, replays=1)
        for dtype, name in KV_DTYPES.items():
            for picks in PICKS:
                call = make_call([(PREFILL_QUERIES, keys)], picks=picks, dtype=dtype)
                us = time_us(functools.partial(sparse_attention, **call), replays=3)
                print(
                    f"{PREFILL_QUERIES} | {keys} | {picks} | {name} | {us:.0f} | {dense_us:.0f} | "
                    f"{dense_us / us:.2f} | {flashinfer_cell([call])}"
                )


if __name__ == "__main__":
    print(card())
    decode()
    prefill()  # last, since it heats the card and lowers its clock
