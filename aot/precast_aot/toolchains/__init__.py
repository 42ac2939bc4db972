"""The compilers. Each is a module here that defines `TOOLCHAIN`, and imports its compiler late."""

import importlib

from precast_aot.toolchains.base import Toolchain

NAMES = ("triton", "cute", "cuda", "hip")


def get(name: str) -> Toolchain:
    toolchain: Toolchain = importlib.import_module(f"{__name__}.{name}").TOOLCHAIN
    return toolchain
