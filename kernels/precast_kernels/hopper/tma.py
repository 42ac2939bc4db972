"""Copies boxes of a three-dimensional tensor of bytes to shared memory.

A box is lines of 128 bytes, and piece p of its line l lands at `place(l, p)`. What lies outside the
tensor comes as zero.
"""

from typing import Any, NamedTuple

from cutlass import AddressSpace, Int64, Uint8, cute
from cutlass.cute.nvgpu import cpasync

Box = tuple[int, int, int]


class Source(NamedTuple):
    atom: Any
    tensor: Any


def describe(pointer: Any, shape: tuple[Any, ...], strides: tuple[Any, Any], box: Box) -> Source:
    """On the host. `strides` are those of the second and third dimensions."""
    layout = cute.make_layout(shape, stride=(1, *(cute.assume(Int64(s), 16) for s in strides)))
    tensor = cute.make_tensor(cute.recast_ptr(pointer, dtype=Uint8), layout)
    load = cpasync.CopyBulkTensorTileG2SOp()
    return Source(*cpasync.make_tiled_tma_atom(load, tensor, _layout(box), box))


def copy(source: Source, box: Box, index: tuple[Any, ...], to: Any, barrier: Any) -> None:
    """Starts the copy of the box with this `index`, which counts its bytes off on `barrier`."""
    layout = _layout(box)
    pointer = cute.make_ptr(Uint8, to, AddressSpace.smem, assumed_align=1024)
    tile = cute.make_tensor(cute.recast_ptr(pointer, layout.inner, Uint8), layout.outer)
    parts = (cute.group_modes(t, 0, 3) for t in (tile, cute.local_tile(source.tensor, box, index)))
    target, origin = cpasync.tma_partition(source.atom, 0, cute.make_layout(1), *parts)
    cute.copy(source.atom, origin, target, tma_bar_ptr=barrier)


def place(line: Any, piece: Any) -> Any:
    """Of 16 bytes."""
    return line * 128 + (piece ^ line & 7) * 16


def _layout(box: Box) -> Any:
    return cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, cute.make_layout(box))
