"""Runs kernels' sources on the CPU, through the real manifests, selection and checks."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from precast import Device, drivers


@contextlib.contextmanager
def simulate(
    target: str, *, matrix: str | os.PathLike[str] | None = None, sm_count: int | None = None
) -> Iterator[Device]:
    """Makes `precast` see a GPU of `target`, and take CPU tensors, in this thread.

    The artifacts for that target must be built. Sources are found through `matrix`: by default,
    the `build_matrix.yaml` of the package that is named as the library.
    """
    from precast_aot.simulation.driver import simulator

    device = Device.describe(target)
    device = dataclasses.replace(device, sm_count=sm_count or device.sm_count, name="simulated")
    with drivers.serving_host_memory(simulator(device, Path(matrix).resolve() if matrix else None)):
        yield device
