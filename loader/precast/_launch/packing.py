"""Lays out a kernel's parameters in memory, as the drivers take them."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from precast._format.fields import Fields
from precast._format.launch_spec import Parameter, StructLayout
from precast._format.signature import Signature

# Launches a loaded binary. It takes the grid (3), the block (3), the bytes of dynamic shared
# memory, the stream, and the address of the parameters' addresses.
Launch = Callable[[int, int, int, int, int, int, int, int, int], None]

_STRUCT_ALIGNMENT = 16  # the most that a CPU needs to read one; a driver copies it to its place


class Layout:
    """Parameters end to end, each aligned as a C struct of its fields would be."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.values = [value for parameter in parameters for value, _ in parameter.fields]
        self.spans: list[tuple[int, int]] = []  # each parameter's offset and size
        codes, end = "=", 0
        for parameter in parameters:
            placed = parameter.struct or _naturally_placed(parameter)
            alignment = _STRUCT_ALIGNMENT if parameter.struct else _natural_alignment(parameter)
            start = end + -end % alignment
            codes, end = codes + f"{start - end}x", start
            for (_, code), offset in zip(parameter.fields, placed.offsets, strict=True):
                codes += f"{start + offset - end}x{code}"
                end = start + offset + struct.calcsize(code)
            codes, end = codes + f"{start + placed.size - end}x", start + placed.size
            self.spans.append((start, placed.size))
        self.struct = struct.Struct(codes)

    @classmethod
    def of(cls, parameters: Sequence[object], signature: Signature) -> "Layout":
        """Returns the layout of parameters as a record lists them."""
        return cls([Parameter.parse(Fields(p, "a parameter"), signature) for p in parameters])


def _natural_alignment(parameter: Parameter) -> int:
    return max(struct.calcsize(code) for _, code in parameter.fields)


def _naturally_placed(parameter: Parameter) -> StructLayout:
    offsets, end = [], 0
    for _, code in parameter.fields:
        size = struct.calcsize(code)
        offsets.append(end + -end % size)
        end = offsets[-1] + size
    return StructLayout(tuple(offsets), end + -end % _natural_alignment(parameter))


class ParamBuffer(threading.local):
    """Holds packed parameters. Each thread has its own, as a driver reads it without the GIL."""

    def __init__(self, layout: Layout, spare_bytes: int = 0) -> None:
        storage = (ctypes.c_uint64 * ((layout.struct.size + spare_bytes) // 8 + 1))()
        base = ctypes.addressof(storage)
        self._pointers = (ctypes.c_void_p * (len(layout.spans) + 1))(
            *(base + offset for offset, _ in layout.spans)
        )
        # One attribute, since each read of a thread-local costs a dictionary look-up.
        self.storage_and_address = memoryview(storage).cast("B"), ctypes.addressof(self._pointers)


@dataclass(frozen=True)
class DirectLaunch:
    """Lets a fast path call the driver itself, which spares it a Python call and a second packing.

    A launch that fails is tried again by the `Launch`, which lends a context or words the error.

    Attributes:
        pack: A `pack_into` that takes the parameters, and then what a `Launch` takes but its last.
        buffer: Its `storage_and_start` is where to pack, and what then launches and gives a status.
        current_context: Returns a status and the thread's context.
        context: The one context in which that launch is right, or None if it is right
            wherever the driver accepts it.
    """

    pack: Callable[..., None]
    buffer: ParamBuffer
    current_context: Callable[[], tuple[Any, Any]]
    context: Any
