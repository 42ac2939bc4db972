import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DEMO = ROOT / "tests/demo/build_matrix.yaml"
FEATURES = ROOT / "tests/features/build_matrix.yaml"

# Tests run side by side, one a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure():
    try:
        import hypothesis
    except ImportError:  # a GPU machine needs only pytest and torch
        return
    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    hypothesis.settings.load_profile("seeded")


def built(matrix):
    output = ROOT / "build" / matrix.parent.name
    command = [sys.executable, "-m", "precast_aot", "build", matrix, "-o", output]
    subprocess.run(command, cwd=ROOT, check=True)
    return output


@pytest.fixture(scope="session")
def demo_artifacts():
    """The demo library, built. Treat it as read-only."""
    return built(DEMO)


@pytest.fixture(scope="session")
def feature_artifacts():
    return built(FEATURES)


def program(*names):
    """A program that `.ci/run` installs. Without it, the test is skipped."""
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip(f"needs {names[0]} on PATH")
    return found
