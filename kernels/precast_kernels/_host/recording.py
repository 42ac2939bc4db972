"""Records what a call of an operation allocates and launches, without launching anything.

The call runs on aliases of its tensors, and each tensor that it meets is marked with its *origin*:
the argument or the allocation that it is a view of. A call that does anything else with torch, such
as a copy, has no recording.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from precast.drivers.repeat import Place, Repeat
from precast.kernel import recording_launches
from precast_kernels._host.arithmetic import round_up

_aten = torch.ops.aten
_ALLOCATORS = (
    _aten.empty,
    _aten.empty_like,
    _aten.empty_strided,
    _aten.new_empty,
    _aten.new_empty_strided,
)
_SCRATCH_ALIGNMENT = 512  # that of torch's own allocations
# A recording holds all its scratch at once, where the call itself may free some on its way. One
# that needs more than this keeps the GPU busy for longer than the host in any case.
_MAX_SCRATCH_BYTES = 2**26


class NewResult(NamedTuple):
    """A result that the call allocates."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Recording(NamedTuple):
    """A call's work. Its tensors are numbered: the arguments first, and then the allocations.

    Attributes:
        allocations: Each is a result, or else an offset in the scratch.
        launches: Each takes the addresses of all the tensors.
        gather: Takes all the tensors, with None for scratch, and returns what the call does.
    """

    device: torch.device
    scratch_bytes: int
    allocations: list[NewResult | int]
    launches: list[Repeat]
    gather: Callable[[Sequence[Any]], Any]


class _Origin(NamedTuple):
    number: int
    address: int


class _Unrecordable(Exception):
    """The call does more than to allocate, take views and launch."""


def record(
    function: Callable[..., Any], args: Sequence[Any], named: Mapping[str, Any]
) -> Recording | None:
    """Returns the recording of a call whose tensors are all arguments of their own, or None."""
    tracker = _Tracker()
    args = [tracker.alias(value) for value in args]
    named = {name: tracker.alias(value) for name, value in named.items()}
    try:
        with recording_launches(_place_of) as launches, tracker:
            result = function(*args, **named)
        return tracker.finish(launches, result)
    except _Unrecordable:
        return None


def _mark(tensor: Tensor, origin: _Origin) -> Tensor:
    vars(tensor)["_origin"] = origin
    return tensor


def _origin_of(tensor: Tensor) -> _Origin:
    origin: _Origin | None = vars(tensor).get("_origin")
    if origin is None:
        raise _Unrecordable
    return origin


def _place_of(tensor: Tensor) -> Place:
    number, address = _origin_of(tensor)
    return number, tensor.data_ptr() - address


class _Tracker(TorchDispatchMode):
    """Marks every allocation and view with its origin, and stops the call at anything else."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._arguments: list[Tensor] = []
        self._allocated_bytes: list[int] = []
        self._results: dict[int, NewResult] = {}  # by the allocation's index

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Spares the second that torch would take to import its compiler."""
        return False

    def alias(self, value: Any) -> Any:
        """Returns a tensor's stand-in, so that one which is passed twice has two origins."""
        if not isinstance(value, Tensor):
            return value
        self._arguments.append(value.detach())
        return _mark(self._arguments[-1], _Origin(len(self._arguments) - 1, value.data_ptr()))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), named: Any = None
    ) -> Any:
        named = named or {}
        if operator.namespace == "precast":
            with self:
                return operator._op_dk(
                    torch._C.DispatchKey.CompositeExplicitAutograd, *args, **named
                )
        if operator.overloadpacket in _ALLOCATORS:
            return self._allocated(operator(*args, **named))
        if operator.is_view and isinstance(view := operator(*args, **named), Tensor):
            is_copy = view.untyped_storage().data_ptr() != args[0].untyped_storage().data_ptr()
            if not is_copy:  # as `contiguous` and `reshape` may give
                return _mark(view, _origin_of(args[0]))
        raise _Unrecordable

    def _allocated(self, tensor: Tensor) -> Tensor:
        if tensor.device != self._arguments[0].device:
            raise _Unrecordable
        number = len(self._arguments) + len(self._allocated_bytes)
        self._allocated_bytes.append(tensor.untyped_storage().nbytes())
        return _mark(tensor, _Origin(number, tensor.data_ptr()))

    def finish(self, launches: list[Repeat], result: Any) -> Recording:
        """Returns the recording of a call that has returned `result`."""
        gather, scratch_bytes = self._gatherer(result), 0
        allocations: list[NewResult | int] = []
        for index, size in enumerate(self._allocated_bytes):
            if index in self._results:
                allocations.append(self._results[index])
            else:
                allocations.append(scratch_bytes)
                scratch_bytes += round_up(max(size, 1), _SCRATCH_ALIGNMENT)
        if scratch_bytes > _MAX_SCRATCH_BYTES:
            raise _Unrecordable
        return Recording(self._arguments[0].device, scratch_bytes, allocations, launches, gather)

    def _gatherer(self, result: Any) -> Callable[[Sequence[Any]], Any]:
        """Returns what makes a result, or a part of one, from a replay's tensors."""
        if isinstance(result, Tensor):
            number = self._number_of_result(result)
            return lambda tensors: tensors[number]
        if isinstance(result, tuple):
            parts = [self._gatherer(part) for part in result]
            make = getattr(result, "_make", tuple)  # a named tuple keeps its class
            return lambda tensors: make([part(tensors) for part in parts])
        if result is None or isinstance(result, int):
            return lambda tensors: result
        raise _Unrecordable

    def _number_of_result(self, result: Tensor) -> int:
        """A result must be an argument itself, or else the whole of an allocation."""
        number, address = _origin_of(result)
        index = number - len(self._arguments)
        if index < 0:
            if result is not self._arguments[number]:
                raise _Unrecordable
            return number
        is_whole = result.data_ptr() == address and result.nbytes == self._allocated_bytes[index]
        if index in self._results or not is_whole or 0 in result.stride():
            raise _Unrecordable
        self._results[index] = NewResult(tuple(result.shape), result.stride(), result.dtype)
        return number
