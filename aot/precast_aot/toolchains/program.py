"""Runs a compiler that is a program of its own."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from precast_aot.errors import BuildError


def run_compiler(
    program: str | Path, *arguments: str | Path, folder: Path | None, variables: Mapping[str, str]
) -> str:
    """Returns its standard output, or raises its message."""
    result = subprocess.run(
        [program, *arguments],
        cwd=folder,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode:
        status = f"{Path(program).name} ended with status {result.returncode}"
        raise BuildError(result.stderr.strip() or status)
    return result.stdout
