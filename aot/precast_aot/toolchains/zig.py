"""Runs the clang and lld that the ziglang package holds, so that no system compiler is needed."""

import importlib.util
import os
import subprocess
from pathlib import Path

from precast_aot.errors import BuildError


def home() -> Path:
    spec = importlib.util.find_spec("ziglang")
    assert spec and spec.origin
    return Path(spec.origin).parent


def run(*arguments: str | Path, folder: Path) -> str:
    """Runs in `folder`, which also takes zig's caches, and returns the standard output."""
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder / "zig"))
    result = subprocess.run(
        [home() / "zig", *arguments],
        cwd=folder,
        env={**os.environ, **caches},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode:
        raise BuildError(result.stderr.strip() or f"zig ended with status {result.returncode}")
    return result.stdout
