import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DEMO = ROOT / "tests/demo/build_matrix.yaml"

# Tests run side by side, one a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure():
    try:
        import hypothesis
    except ImportError:  # a GPU machine needs only pytest and torch
        return
    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def demo_artifacts():
    """The demo library, built. Treat it as read-only."""
    output = ROOT / "build/demo"
    command = [sys.executable, "-m", "precast_aot", "build", DEMO, "-o", output]
    subprocess.run(command, cwd=ROOT, check=True)
    return output
