"""Repeats a launch that has passed its checks, on tensors that differ only in their addresses."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from precast._format.expressions import evaluate
from precast._interop.streams import torch_stream_getter
from precast.drivers.base import Call, Function, PackedFunction

# Where a tensor lies: which of the addresses that a `Repeat` is given, and how many bytes after it.
Place = tuple[int, int]
# Takes those addresses, checks nothing, and launches on torch's current stream.
Repeat = Callable[[Sequence[int]], None]


def make_repeat(function: Function, index: int, call: Call, places: Mapping[str, Place]) -> Repeat:
    """Returns what repeats a call on GPU `index`. `places` has each pointer that isn't null."""
    # A repeat must not keep the call's tensors alive.
    pointers = {name: replace(pointer, owner=None) for name, pointer in call.pointers.items()}
    current_stream = torch_stream_getter()
    if isinstance(function, PackedFunction) and current_stream:
        return _packed_repeat(function, call, places, functools.partial(current_stream, index))
    return functools.partial(_run_moved, function, replace(call, pointers=pointers), places)


def _packed_repeat(
    function: PackedFunction,
    call: Call,
    places: Mapping[str, Place],
    current_stream: Callable[[], int],
) -> Repeat:
    layout, buffer, direct = function.layout, function.buffer, function.direct
    launch: Callable[..., None] = function.launch
    geometry, pack = call.geometry, layout.struct.pack_into
    first_fields = [evaluate(value, call.values) for value in layout.values]
    moving = [
        (position, *places[value])
        for position, value in enumerate(layout.values)
        if isinstance(value, str) and value in places
    ]

    def repeat(addresses: Sequence[int]) -> None:
        fields = first_fields.copy()  # since another thread may be repeating it too
        for position, base, offset in moving:
            fields[position] = addresses[base] + offset
        if direct and (direct.context is None or direct.current_context()[1] == direct.context):
            storage, start = direct.buffer.storage_and_start
            direct.pack(storage, 0, *fields, *geometry, current_stream())
            if not start():
                return
        storage, address = buffer.storage_and_address
        pack(storage, 0, *fields)
        launch(*geometry, current_stream(), address)

    return repeat


def _run_moved(
    function: Function, call: Call, places: Mapping[str, Place], addresses: Sequence[int]
) -> None:
    """Repeats a launch for a simulator, which checks every access against the call's pointers."""
    moved = {name: addresses[base] + offset for name, (base, offset) in places.items()}
    pointers = {name: replace(call.pointers[name], address=at) for name, at in moved.items()}
    function.run(
        replace(call, values={**call.values, **moved}, pointers={**call.pointers, **pointers})
    )
