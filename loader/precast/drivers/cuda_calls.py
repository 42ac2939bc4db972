"""Calls into the CUDA driver, with its refusals as our errors."""

from collections.abc import Callable
from typing import Any

from precast.errors import DriverError

try:
    from cuda.bindings import driver as cu
except (ImportError, OSError) as error:
    raise DriverError(f"CUDA launches need the package cuda-bindings: {error}") from None

__all__ = ["call", "cu", "failure"]

_ADVICE = {
    3: "if this process was forked, its parent had already used CUDA: fork before the first launch",
    100: "no NVIDIA GPU is visible; see CUDA_VISIBLE_DEVICES",
    200: "the driver may be too old for this binary",
}


def failure(status: int, doing: str) -> DriverError:
    try:
        name = cu.CUresult(status).name
    except ValueError:
        name = f"CUDA error {status}"
    advice = f"; {_ADVICE[status]}" if status in _ADVICE else ""
    return DriverError(f"{doing} failed with {name}{advice}")


def call(function: Callable[..., Any], *args: Any) -> Any:
    status, *results = function(*args)
    if status:
        raise failure(int(status), function.__name__)
    return results[0] if results else None
