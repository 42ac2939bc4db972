"""Generates the fast path of a launch: a function of straight-line code for the usual call.

The usual call passes torch tensors on one GPU, and Python numbers, by position or by name. The
generated function either launches, or hands the call on to the full checks in `validation`. So it
has no messages, and must never accept a call that they would refuse.

Its source holds only integers and names made up here, so that no text of a manifest is ever run.
For `axpy(x, n)` it reads:

    def fast_path(*args, **named):
        try:
            [v0, v1] = args  # or from their names
            ...  # each check raises Declined; then the parameters are packed
        except faults:
            return full_checks(*args, **named)
        launch(...)
"""

import contextlib
import functools
import operator
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from precast._format import expressions
from precast._format.dtypes import encode_float
from precast._format.launch_spec import MAX_THREADS, LaunchSpec
from precast._format.signature import INT32_MAX, Arg, Extent
from precast._format.targets import Device, grid_limits, parse_target
from precast._interop.streams import stream_handle, torch_stream_getter
from precast._launch.packing import DirectLaunch, Launch, Layout, ParamBuffer
from precast._launch.validation import shared_limit

FastPath = Callable[..., None]

_TEMPLATE = """
def fast_path(*args, **named):
    try:
        stream = None
        if not named:
            [{values}] = args
        elif not args and len(named) == {count}:
            {values} = by_name(named)
        else:
            [{values}], stream = bind(args, named)
        {body}
        queue = current_stream({index}) if stream is None else handle(stream, kernel)
        {packing}
    except OnOtherGpu:
        return other({values}, stream=stream)
    except faults:
        return full_checks(*args, **named)
    {launching}
"""
_PACKING = """storage, at = buffer.storage_and_address
        pack(storage, 0, {fields})"""
_LAUNCHING = "launch({geometry}, queue, at)"
_DIRECT_PACKING = """storage, start = buffer.storage_and_start
        pack(storage, 0, {fields}, {geometry}, queue)"""
_DIRECT_LAUNCHING = """if (context is not None and current_context()[1] != context) or start():
        launch({geometry}, queue, buffer.storage_and_address[1])"""


class _Declined(Exception):
    """The call is not the usual one."""


class _OnOtherGpu(Exception):
    """The call is for a GPU that has a fast path of its own."""


def make_fast_path(
    kernel: str,
    spec: LaunchSpec,
    device: Device,
    launch: Launch,
    *,
    direct: DirectLaunch | None = None,
    full_checks: Callable[..., None],
    on_other_gpus: Mapping[int, FastPath | None],
) -> FastPath | None:
    """Returns the fast path of one kernel on one GPU, or None if it has no usual call.

    Args:
        kernel: The kernel's name, for errors.
        spec: How the binary is launched.
        device: The GPU that the binary is loaded on.
        launch: Launches that binary with packed parameters.
        direct: The driver's shorter way, if it has one for that binary.
        full_checks: Takes any call that the fast path declines, as the caller made it.
        on_other_gpus: The kernel's fast paths by GPU index. It may grow later.
    """
    current_stream = torch_stream_getter()
    passed = spec.signature.passed
    # Only a tensor that is always there tells which GPU a call is for.
    if current_stream is None or not any(map(_is_required_tensor, passed)):
        return None
    names = [sys.intern(arg.name) for arg in passed]

    layout, writer = Layout(spec.parameters), _Writer(spec, device)
    writer.write_arguments()
    geometry = ", ".join(writer.write_geometry())
    fields = ", ".join(expressions.to_source(value, writer.spell) for value in layout.values)
    source = _TEMPLATE.format(
        count=len(passed),
        values=", ".join(f"v{i}" for i in range(len(passed))),
        body="\n        ".join(writer.lines),
        packing=(_DIRECT_PACKING if direct else _PACKING).format(fields=fields, geometry=geometry),
        launching=(_DIRECT_LAUNCHING if direct else _LAUNCHING).format(geometry=geometry),
        index=device.index,
    )
    scope = {
        **writer.scope,
        "Declined": _Declined,
        "OnOtherGpu": _OnOtherGpu,
        "faults": (_Declined, ArithmeticError, KeyError, RuntimeError, ValueError, struct.error),
        "full_checks": full_checks,
        "by_name": operator.itemgetter(*names),
        "bind": functools.partial(_bind, names),
        "on_other_gpus": on_other_gpus,
        "buffer": ParamBuffer(layout),
        "pack": layout.struct.pack_into,
        "launch": launch,
        "current_stream": current_stream,
        "handle": stream_handle,
        "kernel": kernel,
        **(vars(direct) if direct else {}),
    }
    exec(compile(source, f"<launch of {kernel}>", "exec"), scope)
    fast_path: FastPath = scope["fast_path"]
    return fast_path


def _bind(
    names: Sequence[str], args: Sequence[Any], named: Mapping[str, Any]
) -> tuple[list[Any], Any]:
    """Returns the arguments of a call that mixes positions and names, in order, and its stream."""
    if len(args) + len(named) - ("stream" in named) != len(names):
        raise _Declined
    return [*args, *[named[name] for name in names[len(args) :]]], named.get("stream")


def _is_required_tensor(arg: Arg) -> bool:
    return arg.is_pointer and arg.present and not arg.optional


class _Writer:
    """Writes the body of a fast path. Argument i is `v{i}`, and a size or a stride is `e{j}`."""

    def __init__(self, spec: LaunchSpec, device: Device) -> None:
        self.spec, self.device = spec, device
        self.torch = sys.modules["torch"]
        self.scope: dict[str, Any] = {"Tensor": self.torch.Tensor}
        self.lines: list[str] = []
        self.constants = {**spec.constants, "sm_count": device.sm_count}
        self.variables = {
            **{arg.name: f"v{i}" for i, arg in enumerate(spec.signature.passed)},
            **{name: f"e{j}" for j, name in enumerate(spec.signature.extent_names)},
        }
        self._indent = ""
        self._surely_read: set[str] = set()  # extents that a line so far has set in every call
        self._perhaps_read: set[str] = set()  # extents that are None until a tensor gives them

    def spell(self, name: str) -> str:
        return self.variables.get(name) or f"({self.constants[name]})"

    def write(self, line: str) -> None:
        self.lines.append(self._indent + line)

    def decline_if(self, condition: str) -> None:
        self.write(f"if {condition}: raise Declined")

    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.write(opening)
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]

    def write_arguments(self) -> None:
        signature = self.spec.signature
        # Tensors that are always there come first, so that the others only compare their sizes.
        for arg in sorted(signature.passed, key=lambda arg: not _is_required_tensor(arg)):
            self._argument(arg, self.variables[arg.name])
        for name in signature.extent_names:
            if name not in self._surely_read:  # of a tensor that is None, or a stride never used
                declared, variable = signature.by_name.get(name), self.variables[name]
                default = (declared and declared.equals) or 0
                self.write(f"if {variable} is None: {variable} = {default}")
        unset = [
            name
            for name in signature.extent_names
            if name in self._perhaps_read or name not in self._surely_read
        ]
        self.lines[:0] = [f"{self.variables[name]} = None" for name in unset]
        for arg in signature.args:
            if arg.present and not arg.is_pointer and arg.dtype.is_integer:
                self._promises(arg, self.variables[arg.name])
        for _, value in self.spec.int32_values:
            if not isinstance(value, str):  # packing checks the range of a size
                self.decline_if(f"{expressions.to_source(value, self.spell)} > {INT32_MAX}")

    def _argument(self, arg: Arg, v: str) -> None:
        if not arg.present:
            self.decline_if(f"{v} is not None")
            self.write(f"{v} = 0")
        elif arg.is_pointer and arg.optional:
            self.write(f"if {v} is None: {v} = 0")
            with self.block("else:"):
                self._tensor(arg, v)
        elif arg.is_pointer:
            self._tensor(arg, v)
        elif arg.dtype.kind == "float":
            self.decline_if(f"type({v}) is not float and type({v}) is not int")
            if arg.dtype.code not in "efd":
                self.scope[f"{v}_encode"] = functools.partial(encode_float, arg.dtype)
                self.write(f"{v} = {v}_encode(float({v}))")
        else:
            self.decline_if(f"type({v}) is not {'bool' if arg.dtype.kind == 'bool' else 'int'}")

    def _tensor(self, arg: Arg, v: str) -> None:
        self.scope[f"{v}_dtype"] = getattr(self.torch, arg.dtype.long_name, None)
        wrong_dtype = f"{v}.dtype is not {v}_dtype"
        if arg.dtype.kind == "byte":
            wrong_dtype = f"{v}.element_size() != 1"
        self.decline_if(f"not isinstance({v}, Tensor) or {wrong_dtype} or not {v}.is_cuda")
        passed = self.spec.signature.passed
        with self.block(f"if {v}.get_device() != {self.device.index}:"):
            if arg is next(filter(_is_required_tensor, passed)):  # nothing is converted yet
                self.write(f"other = on_other_gpus.get({v}.get_device())")
                self.write("if other is not None: raise OnOtherGpu")
            self.write("raise Declined")
        if arg.shape is not None:
            self._layout(arg, arg.shape, v)
        if arg.pointer_range:  # a view with gaps into a larger storage gets the exact check
            size = f"{v}.nbytes if {v}.is_contiguous() else {v}.untyped_storage().nbytes()"
            self.decline_if(f"({size}) > {INT32_MAX}")
        self.write(f"{v} = {v}.data_ptr()")
        if arg.alignment > 1:
            self.decline_if(f"{v} & {arg.alignment - 1}")

    def _layout(self, arg: Arg, shape: tuple[Extent, ...], v: str) -> None:
        dimensions = range(len(shape))
        self.write(f"[{', '.join(f'size{i}' for i in dimensions)}] = {v}.shape")
        for i, extent in enumerate(shape):
            self._extent(extent, f"size{i}")
        if arg.strides is None:
            self.decline_if(f"not {v}.is_contiguous()")
        if arg.strides is None and not arg.descriptor:
            return
        self.write(f"[{', '.join(f'stride{i}' for i in dimensions)}] = {v}.stride()")
        for i in dimensions:
            must_be_aligned = arg.descriptor and i < len(shape) - 1
            if arg.strides is None and not must_be_aligned:
                continue
            # Nothing steps by the stride of a dimension of size 1, so it may be anything.
            with self.block(f"if size{i} > 1:"):
                if arg.strides is not None:
                    self._extent(arg.strides[i], f"stride{i}")
                if must_be_aligned:
                    self.decline_if(f"stride{i} * {arg.dtype.size} & 15")

    def _extent(self, extent: Extent, found: str) -> None:
        """Gives a name the first value that a tensor has for it, and holds later ones to that."""
        if isinstance(extent, int):
            self.decline_if(f"{found} != {extent}")
            return
        variable = self.variables[extent]
        if extent in self._surely_read:
            self.decline_if(f"{found} != {variable}")
        elif extent in self._perhaps_read:
            self.write(f"if {variable} is None: {variable} = {found}")
            self.write(f"elif {variable} != {found}: raise Declined")
        else:
            self.write(f"{variable} = {found}")
        (self._perhaps_read if self._indent else self._surely_read).add(extent)

    def _promises(self, arg: Arg, v: str) -> None:
        if arg.equals is not None:
            self.decline_if(f"{v} != {arg.equals}")
        if arg.multiple_of:
            self.decline_if(f"{v} % {arg.multiple_of}")
        # Packing checks the range of every argument that is a parameter of its own.
        if not any(p.fields == ((arg.name, arg.dtype.code),) for p in self.spec.parameters):
            low, high = arg.dtype.bounds
            self.decline_if(f"not {low} <= {v} <= {high}")

    def write_geometry(self) -> list[str]:
        """Returns the source of the grid, block and shared memory, having written their checks."""
        vendor = parse_target(self.device.target).vendor
        # The widest block gives the lowest limit; a grid past that gets the exact check.
        ranges = [(1, limit) for limit in grid_limits(vendor, (MAX_THREADS,))]
        ranges += [(1, MAX_THREADS)] * 3
        ranges.append((0, shared_limit(self.spec, self.device)))
        geometry = []
        for i, (part, (low, high)) in enumerate(zip(self.spec.geometry, ranges, strict=True)):
            if expressions.names(part) & self.variables.keys():
                self.write(f"g{i} = {expressions.to_source(part, self.spell)}")
                self.decline_if(f"not {low} <= g{i} <= {high}")
                geometry.append(f"g{i}")
            else:
                geometry.append(str(value := int(expressions.evaluate(part, self.constants))))
                if not low <= value <= high:
                    self.write("raise Declined")
        block = geometry[3:6]
        if block[1:] != ["1", "1"]:
            self.decline_if(f"{' * '.join(block)} > {MAX_THREADS}")
        return geometry
