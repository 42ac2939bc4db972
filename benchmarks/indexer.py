"""The FP4 indexer beside the ceilings and, if it is installed, vLLM's kernel on a bf16 cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from timing import card, copy_rate, matmul_rate, time_us

from precast_kernels import fp4_indexer_block_scores
from precast_kernels.fp4_indexer.samples import sample_call, with_blocked_scales

try:
    from vllm.models.minimax_m3.common.ops import index_topk as vllm
except ImportError:
    vllm = None

FORMATS = ("mxfp4", "nvfp4")
PREFILL = [(8192, 8192, (4, 1)), (8192, 65536, (4, 1)), (8192, 65536, (64, 4))]
DECODE = [(30, 1, 67584, (4, 1)), (30, 4, 67584, (4, 1)), (30, 8, 67584, (64, 4))]


def make_call(batch: int, queries: int, keys: int, heads: tuple[int, int], fmt: str) -> Any:
    lengths = [(queries, keys)] * batch
    return with_blocked_scales(
        sample_call(lengths, heads=heads, fp4_format=fmt, causal=True, device="cuda")
    )


def vllm_call(batch: int, queries: int, keys: int, heads: int) -> Callable[[], object]:
    """It has one key head."""
    pages = keys // 128
    q = torch.randn(batch * queries, heads, 128, device="cuda", dtype=torch.bfloat16)
    k = torch.randn(batch * pages, 128, 128, device="cuda", dtype=torch.bfloat16)
    table = torch.randperm(batch * pages, device="cuda").int().view(batch, pages)
    lengths = torch.full((batch,), keys, dtype=torch.int32, device="cuda")
    if queries <= 8:
        rest = (keys, 0, 0, heads, queries, queries)
        return functools.partial(vllm.minimax_m3_index_decode_score, q, k, table, lengths, *rest)
    starts = torch.arange(batch + 1, dtype=torch.int32, device="cuda") * queries
    rest = (starts, lengths, lengths - queries, queries, keys, heads)
    return functools.partial(vllm.minimax_m3_index_score, q, k, table, *rest)


def against_vllm(us: float, batch: int, queries: int, keys: int, heads: tuple[int, int]) -> str:
    if vllm is None or heads[1] != 1:
        return "-"
    theirs = time_us(vllm_call(batch, queries, keys, heads[0]))
    return f"{theirs:.0f} µs, {theirs / us:.2f} × ours"


def prefill() -> None:
    flop_rate = matmul_rate()
    print(f"\nbf16 {flop_rate / 1e6:.0f} TFLOP/s")
    print("causal prefill | heads | format | µs | TFLOP/s | × the bf16 rate | vLLM")
    for queries, keys, heads in PREFILL:
        pairs = queries * (keys - queries) + queries * (queries + 1) // 2
        for fmt in FORMATS:
            call = make_call(1, queries, keys, heads, fmt)
            us = time_us(functools.partial(fp4_indexer_block_scores, **call), replays=3)
            rate = 2 * 128 * heads[0] * pairs / us
            peer = against_vllm(us, 1, queries, keys, heads)
            print(
                f"{queries} × {keys} | {heads[0]}/{heads[1]} | {fmt} | {us:.1f} | "
                f"{rate / 1e6:.0f} | {rate / flop_rate:.2f} | {peer}"
            )


def decode() -> None:
    byte_rate = copy_rate()
    print(f"\ncopy {byte_rate / 1e6:.2f} TB/s")
    print("decode | heads | format | µs | × its bytes at the copy rate | vLLM")
    for batch, queries, keys, heads in DECODE:
        for fmt in FORMATS:
            call = make_call(batch, queries, keys, heads, fmt)
            us = time_us(functools.partial(fp4_indexer_block_scores, **call))
            floor = (call["k_fp4"].nbytes + call["k_scale"].nbytes) / byte_rate
            print(
                f"{batch} × {queries} × {keys} | {heads[0]}/{heads[1]} | {fmt} | {us:.1f} | "
                f"{us / floor:.2f} | {against_vllm(us, batch, queries, keys, heads)}"
            )


if __name__ == "__main__":
    print(card())
    decode()  # first, since prefill heats the card and lowers its clock
    prefill()
