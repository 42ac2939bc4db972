"""Sparse attention's hardest inputs, on Blackwell's sources and on gfx950's real binaries."""

from tests.support.suites.sparse_attention import TestEveryBinary

__all__ = ["TestEveryBinary"]

TARGETS = ["sm100", "sm120", "gfx950:binaries"]  # sm103 has the sources and constants of sm100
