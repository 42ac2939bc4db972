"""One ragged case on the source of each of Sol-Attn's Triton binaries."""

from tests.support.suites.sol_attn import TestEveryBinary

__all__ = ["TestEveryBinary"]

TARGETS = ["sm100", "gfx950"]  # the other NVIDIA targets have sm100's Triton sources and constants
