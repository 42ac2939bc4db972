"""Sol-Attn beside dense attention. `--plot FILE` draws speed and error as `tau` varies."""

import argparse
import functools
from pathlib import Path

import torch
from plot import Panel, draw
from timing import card, dense_attention, sustained_time_us
from torch import Tensor

from precast_kernels import sol_attn
from precast_kernels.sol.reference import unpack_routes
from precast_kernels.sol.samples import gaussian, video

HEADS = 32
PADDING = 184  # tokens, as when a prompt fills 72 of HunyuanVideo's 256
TAUS = (-1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0)


def compare(name: str, tensors: list[Tensor], taus: tuple[float, ...]) -> list[tuple[float, float]]:
    """Prints a row for each `tau`, and returns its speedup and relative error against dense."""
    dense = functools.partial(dense_attention, *tensors)
    dense_us, expected = sustained_time_us(dense), dense().float()
    tokens, points = expected.shape[1], []
    for tau in taus:
        us = sustained_time_us(functools.partial(sol_attn, *tensors, tau=tau))
        out, routes = sol_attn(*tensors, tau=tau, return_routes=True)
        share = unpack_routes(routes, tokens // 64).float().mean().item()
        error = ((out - expected).norm() / expected.norm()).item()
        print(
            f"{name} | {tokens} | {tau} | {share:.3f} | {us / 1000:.2f} | {dense_us / 1000:.1f} | "
            f"{dense_us / us:.2f} | {error:.3f}"
        )
        points.append((dense_us / us, error))
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="an SVG file to write")
    plot = parser.parse_args().plot
    print(card())
    print("\ninputs | T | tau | exact | ms | dense ms | × faster | relative error")
    for tokens in (16384, 32768, 65536):
        compare("Gaussian", gaussian(tokens, (HEADS, HEADS), "cuda"), (1.0,))
    tensors = gaussian(32768, (HEADS, HEADS), "cuda")
    kv_lens = torch.tensor([32768 - PADDING], dtype=torch.int32, device="cuda")
    padded_us = sustained_time_us(functools.partial(sol_attn, *tensors, kv_lens=kv_lens))
    print(f"Gaussian, with kv_lens | 32768 | 1.0 | | {padded_us / 1000:.2f} | | |")
    curves = {
        "smooth video": compare("video", video((16, 32, 64), HEADS, "cuda"), TAUS),
        "Gaussian": compare("Gaussian", tensors, TAUS),
    }
    if plot:
        speedups = {name: [speedup for speedup, _ in curve] for name, curve in curves.items()}
        errors = {name: [error for _, error in curve] for name, curve in curves.items()}
        panels = [
            Panel("times faster than dense", speedups),
            Panel("relative L2 error against dense", errors),
        ]
        plot.write_text(draw("tau", TAUS, panels))


if __name__ == "__main__":
    main()
