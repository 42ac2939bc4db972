"""How smoothly each GEMM's time follows M, and what fusing the quantizer costs `mxfp4_gemm`."""

from functools import partial
from itertools import combinations

from fp4_layers import SHAPES
from gemm_layers import LAYERS, bf16
from timing import card, rotating_us

import precast_kernels as pk

# Every M at which a tile is full, up to the largest tile and then sparsely, and the M after each.
FULL_TILES = (1, 2, 4, *range(8, 290, 8), 384, 512, 768, 1024)
TOKENS = sorted({m + more for m in FULL_TILES for more in (0, 1)})


def times_us(name: str, n: int, k: int) -> dict[int, float]:
    """Returns the time of the planner's choice at each M."""
    layer = LAYERS[name](n, k)
    return {m: layer.time_us(layer.problems(m)) for m in TOKENS}


def unfused_us(n: int, k: int) -> dict[int, float]:
    """Returns the time of the quantizer and then `mxfp4_gemm_prequant`, at each M."""
    problems = LAYERS["mxfp4_gemm_prequant"](n, k).problems(1)

    def both(a: object, problem: object) -> None:
        pk.mxfp4_gemm_prequant(*pk.quantize_mxfp4(a), problem.b, problem.b_scales)

    return {m: rotating_us(partial(both, bf16(m, k)), problems, replays=3) for m in TOKENS}


def main() -> None:
    print(f"{card()}\nGEMM | N, K | one more token, to be at most 1.35 | fewer, at most 1.1")
    fused = {}
    for name in LAYERS:
        for shape in SHAPES:
            us = times_us(name, *shape)
            step, m = max((us[m + 1] / us[m], m) for m in FULL_TILES)
            excess, few, many = max((us[a] / us[b], a, b) for a, b in combinations(TOKENS, 2))
            print(f"{name} | {shape} | {step:.2f} after {m} | {excess:.2f}, {few} against {many}")
            if name == "mxfp4_gemm":
                fused[shape] = us
    print("\nN, K | mxfp4_gemm over the quantizer and mxfp4_gemm_prequant, to be at most 1.05")
    for shape, us in fused.items():
        ratio, m = max((us[m] / apart, m) for m, apart in unfused_us(*shape).items())
        print(f"{shape} | {ratio:.2f} at {m}")


if __name__ == "__main__":
    main()
