"""A kernel with its axes chosen: the object that callers launch."""

import contextlib
import contextvars
import inspect
import logging
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from precast import drivers
from precast._format.identity import Axes, cell_name
from precast._format.launch_spec import FEATURES, LaunchSpec
from precast._format.manifest import Manifest
from precast._format.record import Record
from precast._format.signature import Signature
from precast._format.targets import Device
from precast._interop.arrays import MemoryLocation, Pointer, is_array, read_pointer
from precast._interop.operators import kernel_operator
from precast._interop.streams import stream_handle, torch_stream_getter
from precast._launch import validation
from precast._launch.fast_path import FastPath, make_fast_path
from precast._resolve.selection import select
from precast.drivers.base import Call, Driver, Function, PackedFunction
from precast.drivers.loading import Binaries
from precast.drivers.repeat import Place, Repeat, make_repeat
from precast.errors import ArgumentValueError

logger = logging.getLogger("precast")

_watchers: list[Callable[[Record], None]] = []
# What takes this thread's checked launches in place of the driver.
_recorder: contextvars.ContextVar[Callable[[Function, int, Call], None] | None] = (
    contextvars.ContextVar("recorder", default=None)
)
_one_recording = threading.RLock()


@contextlib.contextmanager
def watching_launches(watcher: Callable[[Record], None]) -> Iterator[None]:
    """Tells `watcher` of each launch of a kernel that was not launched before the block."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.pop()


@contextlib.contextmanager
def recording_launches(place_of: Callable[[Any], Place]) -> Iterator[list[Repeat]]:
    """Checks this thread's launches, and lists what would repeat each, without launching any.

    Args:
        place_of: Takes a tensor of a launch, and returns where it will lie in a repeat.
    """
    repeats: list[Repeat] = []

    def add(function: Function, index: int, call: Call) -> None:
        places = {name: place_of(at.owner) for name, at in call.pointers.items() if at.address}
        repeats.append(make_repeat(function, index, call, places))

    # A fast path has no time to ask whether it is being recorded, so all are set aside meanwhile.
    with _one_recording:
        usual, token = vars(Kernel)["__call__"], _recorder.set(add)
        Kernel.__call__ = Kernel._check_and_launch  # type: ignore[method-assign]
        try:
            yield repeats
        finally:
            Kernel.__call__ = usual  # type: ignore[method-assign]
            _recorder.reset(token)


class Kernel:
    """A kernel of a library, with its axes chosen. `Library.kernel` returns one.

    Call it with the matrix's arguments, by position or by name, and optionally with `stream=`. It
    launches on the GPU that holds the tensors, and returns None without waiting. The first call on
    a GPU selects and loads the binary.

    A call raises `ArgumentTypeError` or `ArgumentValueError` if an argument breaks a promise of the
    matrix, `NoArtifact` if no binary serves that GPU, `CorruptArtifact` if the binary is damaged,
    and `DriverError` if the driver refuses.

    Attributes:
        name: The kernel's name in the matrix.
        axes: The value of each axis.
        config: The config that was asked for, or None for each target's default.
    """

    def __init__(
        self,
        manifests: Sequence[Manifest],
        binaries: Binaries,
        name: str,
        axes: Axes,
        config: str | None,
    ) -> None:
        self.name, self.axes, self.config = name, axes, config
        self._manifests, self._binaries = manifests, binaries
        self._signature: Signature | None = None
        self._loaded: dict[tuple[Driver, int], tuple[Record, Function]] = {}
        self._fast_paths: dict[int, FastPath | None] = {}  # by GPU index
        self._call: Callable[..., None] = self._check_and_launch

    def __repr__(self) -> str:
        config = f" [{self.config}]" if self.config else ""
        return f"<precast.Kernel {cell_name(self.name, self.axes)}{config}>"

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, stream: Any = None, **named: Any) -> None: ...

    else:
        # A call goes straight to the fast path. A method between would copy its arguments twice.
        __call__ = property(operator.attrgetter("_call"))

        @property
        def __signature__(self) -> inspect.Signature:
            """What `inspect.signature` gives, since it can't see through that property."""
            return inspect.signature(self._check_and_launch)

    @property
    def signature(self) -> Signature:
        """The arguments, which are the same on every target."""
        if self._signature is None:
            records = (r for m in self._manifests for r in m.records(self.name, self.axes))
            record = next((r for r in records if FEATURES.issuperset(r.requires)), None)
            if record is None:  # any device gets the reason
                device = Device.describe(self._manifests[0].target.name)
                record = select(self._manifests, device, self.name, self.axes).require()
            self._signature = LaunchSpec.of(record).signature
        return self._signature

    def as_operator(self, name: str) -> Callable[..., None]:
        """Registers the kernel as a torch operator, so that `torch.compile` can trace its calls.

        Args:
            name: The operator's name, as `namespace::name`.

        Returns:
            A function to call in the kernel's place. It mutates the arguments marked `output`.

        Raises:
            ArgumentValueError: The name is malformed or taken, or no argument is an `output`.
        """
        return kernel_operator(name, self, self.signature)

    def _load(self, driver: Driver, index: int) -> tuple[Record, Function]:
        if (driver, index) not in self._loaded:
            device = driver.device(index)
            selection = select(self._manifests, device, self.name, self.axes, self.config)
            record = selection.require()
            function = self._binaries.load(record, driver, index)
            self._signature = function.spec.signature
            self._loaded[driver, index] = record, function
            logger.info(
                "%s (GPU %d): chose %s, the nearest build that runs there, from %s%s",
                selection.request,
                index,
                record,
                record.binary.path,
                "".join(f"; passed over {reason}" for reason in selection.reasons),
            )
        return self._loaded[driver, index]

    def _check_and_launch(self, /, *args: Any, stream: Any = None, **named: Any) -> None:
        """Launches with the full checks, which take any kind of array and word every error."""
        if self._signature is None:
            self._load_for_first_array([*args, *named.values()])
        signature = self.signature
        args = validation.bind(self.name, signature, args, named)
        handle = None if stream is None else stream_handle(stream, self.name)
        values, pointers = validation.check_arguments(self.name, signature, args, handle)
        driver, index = self._locate(pointers)
        record, function = self._load(driver, index)
        device = driver.device(index)
        validation.check_offsets(self.name, function.spec, values)
        geometry = validation.check_geometry(self.name, function.spec, values, device)
        if geometry is None:
            return
        if handle is None:
            handle = self._default_stream(function, index, pointers)
            if handle and any(pointer.exported for pointer in pointers.values()):
                # Only now is it known which stream a DLPack producer must make its data ready on.
                values, pointers = validation.check_arguments(self.name, signature, args, handle)
        call = Call(geometry, handle, values, pointers)
        if recorder := _recorder.get():
            recorder(function, index, call)
            return
        if _watchers:
            _watchers[-1](record)
        function.run(call)
        # Until torch's CUDA is up, there is no usual call to be fast for.
        is_new = index not in self._fast_paths and torch_stream_getter() is not None
        if is_new and not _watchers and isinstance(function, PackedFunction):
            self._add_fast_path(function, device)

    def _add_fast_path(self, function: PackedFunction, device: Device) -> None:
        fast_path = self._fast_paths[device.index] = make_fast_path(
            self.name,
            function.spec,
            device,
            function.launch,
            direct=function.direct,
            full_checks=self._check_and_launch,
            on_other_gpus=self._fast_paths,
        )
        self._call = fast_path or self._call

    def _load_for_first_array(self, values: Sequence[Any]) -> None:
        """Learns the signature from the manifest that the launch needs, sparing the others."""
        for value in filter(is_array, values):
            pointer = read_pointer(value, f"{self.name}: an argument")
            if drivers.names_a_driver(pointer.location):
                self._load(*drivers.locate(pointer.location, pointer.address, self.name))
            return

    def _locate(self, pointers: Mapping[str, Pointer]) -> tuple[Driver, int]:
        """Returns the one device that all the pointers are on."""
        located = {
            name: drivers.locate(
                pointer.location, pointer.address, f"{self.name}: argument {name!r}"
            )
            for name, pointer in pointers.items()
            if pointer.address or pointer.location.kind != "gpu"
        }
        if not located:
            return drivers.locate(MemoryLocation("gpu"), 0, self.name)
        first = next(iter(located))
        for name, found in located.items():
            if found != located[first]:
                raise ArgumentValueError(
                    f"{self.name}: argument {name!r} is on GPU {found[1]}, and argument {first!r} "
                    f"is on GPU {located[first][1]}; a launch takes one device"
                )
        return located[first]

    @staticmethod
    def _default_stream(function: Function, index: int, pointers: Mapping[str, Pointer]) -> int:
        """Returns the first array's stream if all name one, and otherwise torch's current one."""
        if not isinstance(function, PackedFunction):
            return 0
        streams = [pointer.stream for pointer in pointers.values()]
        if streams and all(stream is not None for stream in streams):
            return streams[0] or 0
        current_stream = torch_stream_getter()
        return current_stream(index) if current_stream else 0
