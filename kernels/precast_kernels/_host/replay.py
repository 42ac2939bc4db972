"""Spares an operation its checks and its planning when a call is like many before it.

Two calls are *alike* if their other arguments are equal, and their tensors agree in dtype, shape,
strides, device, alignment and need of a gradient. An operation's checks, its plan, its allocations
and its launches depend on nothing else, so one such call is recorded, and the later ones *replay*
that: they only allocate, and launch with their own addresses.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from precast import drivers
from precast_kernels._host.binaries import library
from precast_kernels._host.recording import Recording, record

Function = TypeVar("Function", bound=Callable[..., Any])
Picker = Callable[[Sequence[Any]], Sequence[Any]]

# Recording takes about as long as this many replays save.
CALLS_BEFORE_RECORDING = 16

_MAX_KEYS = 1024
_MAX_LAYOUTS = 16  # with one key, which are tried in turn
_ALIGNMENT = 16  # the most that any of our kernels or plans asks of an address
_PLAIN_TENSORS = frozenset((Tensor, torch.nn.Parameter))
_PLAIN_VALUES = frozenset((int, float, bool, str, type(None), torch.dtype))

# What the code of `torch.compile` checks a tensor's layout with, and allocates with. Each takes a
# microsecond less than the public way.
_compiled_code: Any = torch._C._dynamo.guards
_Guard, _empty_on_current_gpu = _compiled_code.TensorGuards, _compiled_code._empty_strided_cuda


def _guard_of(*tensors: Tensor) -> Any:
    return _Guard(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


class _Layouts:
    """The calls of one key whose tensors pass `guard`, or else each of `guards`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        # One guard of them all is faster, but refuses a tensor that is passed twice.
        self.guard = _guard_of(*tensors)
        self.guards = [_guard_of(tensor) for tensor in tensors]
        self.calls = 0
        self.recording: Recording | None = None


class _Form(NamedTuple):
    """The calls whose arguments have the same types and names, and how to take those apart."""

    tensors_of: Picker
    others_of: Picker
    layouts: dict[tuple[Any, ...], list[_Layouts]]


def replayed(function: Function, *, unless: Callable[..., bool] | None = None) -> Function:
    """Returns an operation that replays its calls, but for those that torch must see.

    Args:
        function: It must ask no more of an address than its alignment.
        unless: Takes a call's arguments, and returns whether their addresses rule a replay out.
    """
    forms: dict[tuple[Any, ...], _Form] = {}
    is_compiling = torch.compiler.is_dynamo_compiling  # every other tracer has a mode active
    active_modes = torch._C._len_torch_dispatch_stack
    is_transformed = torch._C._are_functorch_transforms_active
    is_grad_enabled, any_requires_grad = torch.is_grad_enabled, torch._C._any_requires_grad
    forward_mode, passes, address_of = torch.autograd.forward_ad, _Guard.check, Tensor.data_ptr

    def call(*args: Any, **named: Any) -> Any:
        if is_compiling() or active_modes() or is_transformed() or forward_mode._current_level >= 0:
            return function(*args, **named)
        values = (*args, *named.values())
        types_and_names = (*map(type, values), *named)
        form = forms.get(types_and_names) or _add_form(forms, types_and_names, values)
        if form is None:
            return function(*args, **named)
        tensors = form.tensors_of(values)
        try:
            addresses = [*map(address_of, tensors)]
        except RuntimeError:  # a sparse tensor has no address, and the operation will refuse it
            return function(*args, **named)
        gpu = tensors[0].is_cuda or drivers.simulator()
        if not gpu or (unless and unless(*args, **named)):
            return function(*args, **named)
        key = (library(), gpu, is_grad_enabled(), tensors[0].numel(), *form.others_of(values))
        if math.gcd(_ALIGNMENT, *addresses) < _ALIGNMENT:
            key += tuple(address % _ALIGNMENT for address in addresses)

        for layouts in form.layouts.get(key, ()):
            if passes(layouts.guard, *tensors) or all(map(passes, layouts.guards, tensors)):
                break
        else:
            result = function(*args, **named)  # first, so that a call which raises never counts
            # Guards compare `requires_grad` too, so a call that autograd must see never finds any.
            if not (is_grad_enabled() and any_requires_grad(*tensors)):
                _add_layouts(form, key, tensors)
            return result
        if layouts.recording is None:
            layouts.calls += 1
            if layouts.calls == CALLS_BEFORE_RECORDING:
                layouts.recording = record(function, args, named)
        if layouts.recording is None:
            return function(*args, **named)
        return _replay(layouts.recording, [*tensors], addresses)

    # Dynamo keeps its graphs with a function's code, and only so many with each.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))


def _add_form(
    forms: dict[tuple[Any, ...], _Form], key: tuple[Any, ...], values: Sequence[Any]
) -> _Form | None:
    """Returns a call's form, or None if only the operation can tell what an argument means."""
    tensors = [i for i, value in enumerate(values) if type(value) in _PLAIN_TENSORS]
    others = [i for i, value in enumerate(values) if type(value) in _PLAIN_VALUES]
    if not tensors or len(tensors) + len(others) < len(values):
        return None
    if len(forms) >= _MAX_KEYS:
        forms.clear()
    return forms.setdefault(key, _Form(_picker(tensors), _picker(others), {}))


def _picker(positions: Sequence[int]) -> Picker:
    """Returns what takes those items as a tuple, which `itemgetter` does only for two or more."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _add_layouts(form: _Form, key: tuple[Any, ...], tensors: Sequence[Tensor]) -> None:
    if len(form.layouts) >= _MAX_KEYS:
        form.layouts.clear()
    form.layouts[key] = [_Layouts(tensors), *form.layouts.get(key, [])[: _MAX_LAYOUTS - 1]]


def _replay(recording: Recording, tensors: list[Tensor | None], addresses: list[int]) -> Any:
    """Takes the arguments' tensors and addresses, and adds those of the allocations."""
    device, scratch_bytes, allocations, launches, gather = recording
    if device.index is not None and device.index == torch._C._cuda_getDevice():
        empty = _empty_on_current_gpu
    else:
        empty = functools.partial(_empty_on, device)
    if scratch_bytes:
        scratch = empty((scratch_bytes,), (1,), torch.uint8)
        scratch_address = scratch.data_ptr()
    for allocation in allocations:
        if isinstance(allocation, int):
            tensors.append(None)
            addresses.append(scratch_address + allocation)
        else:
            result = empty(*allocation)
            tensors.append(result)
            addresses.append(result.data_ptr())
    for launch in launches:
        launch(addresses)
    return gather(tensors)


def _empty_on(
    device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
