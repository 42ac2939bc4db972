"""The reverse index beside `torch.sort`, and top-k beside `torch.topk`."""

import functools

import torch
from timing import card, time_us

from precast_kernels import build_k2q_csr, sparse_topk_select
from precast_kernels.sparse_index.samples import sample_call

SIZES = [(4, 8192), (4, 65536), (1, 393216)]


def reverse_index(
    heads: int, queries: int, picks: str = "random", requests: int = 1, keys: int | None = None
) -> None:
    lengths = [(queries // requests, (keys or queries) // requests)] * requests
    call = sample_call(lengths, heads=heads, topk=16, block_size=128, strays=False, device="cuda")
    chosen = call["q2k_indices"]
    chosen[..., : {"one sink": 1, "all one block": 16}.get(picks, 0)] = 0
    if picks == "neighbours alike":
        chosen[:, 1::2, :10] = chosen[:, ::2, :10]
    sort = time_us(lambda: call["q2k_indices"].flatten(1).sort(stable=True), replays=3)
    plain, full = (
        time_us(functools.partial(build_k2q_csr, **call, return_schedule=schedule))
        for schedule in (False, True)
    )
    print(
        f"{heads} × {queries} | {keys or queries} | {requests} | {picks} | {sort:.0f} | "
        f"{plain:.1f} | {sort / plain:.2f} | {full:.1f} | {sort / full:.2f}"
    )


def top_k(heads: int, pages: int, queries: int) -> None:
    scores = torch.randn(heads, pages, queries, device="cuda")
    theirs = time_us(lambda: scores.permute(2, 0, 1).topk(16).indices.sort())
    ours = time_us(lambda: sparse_topk_select(scores, 16))
    print(f"{heads} × {pages} × {queries} | {theirs:.0f} | {ours:.1f} | {theirs / ours:.1f}")


def main() -> None:
    print(card())
    print("\nH × Tq | keys | requests | picks | sort µs | µs | × faster | scheduled | × faster")
    for heads, queries in SIZES:
        reverse_index(heads, queries)
        reverse_index(heads, 10 * queries, keys=queries)
        reverse_index(heads, 10 * queries)
    for picks in ("one sink", "all one block", "neighbours alike"):
        reverse_index(*SIZES[1], picks)
    reverse_index(*SIZES[2], "neighbours alike")
    reverse_index(*SIZES[1], requests=16)
    print("\ntop 16 of H × pages × Tq | torch.topk and sort µs | µs | × faster")
    for shape in [(4, 512, 8192), (4, 528, 120)]:
        top_k(*shape)


if __name__ == "__main__":
    main()
