"""The index cache's hardest inputs, on NVIDIA's sources and on gfx950's real binaries."""

from tests.support.suites.index_cache import TestAppend, TestEveryBinary

__all__ = ["TestAppend", "TestEveryBinary"]

TARGETS = ["sm100", "gfx950:binaries"]  # sm103 has the sources and constants of sm100
