"""Opens a driver when it is first needed, and says which one serves a piece of memory."""

import contextlib
import contextvars
import importlib
import sys
import threading
from collections.abc import Iterator

from precast._interop.arrays import MemoryLocation
from precast.drivers.base import Driver
from precast.errors import ArgumentValueError, DriverError

VENDORS = {"nvidia": "precast.drivers.cuda", "amd": "precast.drivers.hip"}

_opened: dict[str, Driver] = {}
_lock = threading.Lock()
_host_driver: contextvars.ContextVar[Driver | None] = contextvars.ContextVar("host", default=None)


def open_driver(vendor: str) -> Driver:
    if vendor not in _opened:
        with _lock:
            if vendor not in _opened:
                _opened[vendor] = importlib.import_module(VENDORS[vendor]).open_driver()
    return _opened[vendor]


def any_driver() -> Driver:
    """Returns the driver in use, or else the first that has a GPU. A ROCm torch means AMD's."""
    if host := simulator():
        return host
    torch = sys.modules.get("torch")
    failures = []
    for vendor in ["amd"] if torch and torch.version.hip else [*(_opened or VENDORS)]:
        try:
            return open_driver(vendor)
        except DriverError as error:
            failures.append(str(error))
    raise DriverError("\n  ".join(["no GPU can be used here:", *failures]))


@contextlib.contextmanager
def serving_host_memory(driver: Driver) -> Iterator[None]:
    """Sends launches on CPU memory, in this thread or task, to `driver`: a simulator."""
    token = _host_driver.set(driver)
    try:
        yield
    finally:
        _host_driver.reset(token)


def simulator() -> Driver | None:
    """Returns the driver that serves CPU memory in this thread or task, if one does."""
    return _host_driver.get()


def simulating() -> bool:
    return _host_driver.get() is not None


def names_a_driver(location: MemoryLocation) -> bool:
    """Returns whether memory there is a known vendor's, or the simulator's."""
    return location.kind in VENDORS or (location.kind == "cpu" and _host_driver.get() is not None)


def locate(location: MemoryLocation, address: int, what: str) -> tuple[Driver, int]:
    """Returns the driver and the device index for some memory. `what` names it in errors."""
    if location.kind in VENDORS:
        driver = open_driver(location.kind)
        return driver, driver.current_device() if location.index is None else location.index
    if location.kind == "gpu":
        driver = any_driver()
        index = driver.device_of(address) if address else driver.current_device()
        if index is None:
            raise ArgumentValueError(f"{what} is at {address:#x}, which is not GPU memory")
        return driver, index
    if location.kind == "cpu" and (host := _host_driver.get()):
        return host, 0
    raise ArgumentValueError(
        f"{what} is on the {location.kind} device, and must be on a GPU"
        + ("; without one, use precast_aot.simulate" if location.kind == "cpu" else "")
    )
