"""Where the examples run."""

import contextlib
from collections.abc import Iterator

import torch

from precast_aot import simulate


@contextlib.contextmanager
def gpu_or_simulator() -> Iterator[str]:
    """Yields the torch device to use."""
    if torch.cuda.is_available():
        yield "cuda"
        return
    print("There is no GPU, so the sm100 kernels are simulated on the CPU.")
    with simulate("sm100"):
        yield "cpu"
