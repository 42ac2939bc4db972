"""Runs the clang and lld that the ziglang package holds, so that no system compiler is needed."""

import importlib.util
from pathlib import Path

from precast_aot.toolchains.program import run_compiler


def home() -> Path:
    spec = importlib.util.find_spec("ziglang")
    assert spec and spec.origin
    return Path(spec.origin).parent


def run(*arguments: str | Path, folder: Path) -> str:
    """Runs in `folder`, which also takes zig's caches, and returns the standard output."""
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder / "zig"))
    return run_compiler(home() / "zig", *arguments, folder=folder, variables=caches)
