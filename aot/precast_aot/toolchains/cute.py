"""Compiles a CuTe DSL kernel class: its cubin, and its host code as a launcher for each CPU."""

import inspect
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from precast.contract import Parameter
from precast.dtypes import DTYPES
from precast.packing import Layout
from precast.signature import Arg, Extent, Signature, is_static
from precast_aot import extras
from precast_aot.binaries.launcher import signature_text
from precast_aot.errors import BuildError
from precast_aot.matrix.plan import Job
from precast_aot.toolchains import zig
from precast_aot.toolchains.base import Compiled, Toolchain
from precast_aot.toolchains.python_source import import_entry, tracking_imports

_TYPES = {
    **{f"i{bits}": f"Int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"Uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"Float{bits}" for bits in (16, 32, 64)},
    "bool": "Boolean",
    "bf16": "BFloat16",
    "f8e4m3": "Float8E4M3FN",
    "f8e5m2": "Float8E5M2",
    "f8e8m0": "Float8E8M0FNU",
    "byte": "Uint8",
}
# Left to itself, the DSL would use every feature of the build machine's CPU.
_HOSTS = {
    "x86_64": "llvm -mtriple=x86_64-unknown-linux-gnu -mcpu=x86-64",
    "aarch64": "linux-aarch64",
}
# The address of `shared` in a launch configuration, in the host code's LLVM dialect.
_SHARED_FIELD = re.compile(r"(%\w+) = llvm.getelementptr %\w+\[0, 2\] .*x i32>, i64, ptr, ptr, i32")


def _compile(job: Job, scratch: Path) -> Compiled:
    from cutlass import cute

    os.chdir(scratch)
    args = _passed(job.signature)
    parameters = [
        {"arg": arg.name, **({} if arg.shape is None else {"kind": "tensor"})}
        for arg in args
        if arg.present
    ]
    layout = Layout(
        [Parameter.of(p.get("kind", "value"), job.signature.by_name[p["arg"]]) for p in parameters]
    )
    with tracking_imports(job.source) as inputs:
        compiled = cute.compile(
            _instantiate(job, args),
            *_stand_ins(args, job.signature),
            cute.runtime.make_fake_stream(),
            options=f"--gpu-arch {job.target.arch} --host-target '{_HOSTS['x86_64']}' "
            f"--keep-cubin --dump-dir . --opt-level {int(job.options.get('opt_level', 3))}",
        )
    if not compiled.kernel_info:
        raise BuildError(f"{job.source.entry}.__call__ launches no kernel")
    return Compiled(
        binary=compiled.__cubin__,
        entry=next(iter(compiled.kernel_info)),
        parameters=parameters,
        launch={},
        inputs=inputs,
        dynamic_shared=_dynamic_shared(compiled),
        launchers={cpu: _link(compiled, cpu, layout, scratch) for cpu in _HOSTS},
    )


def _passed(signature: Signature) -> list[Arg]:
    """What `__call__` takes. A size that is `host` stays inside its tensor."""
    return [arg for arg in signature.args if not arg.host]


def _instantiate(job: Job, args: list[Arg]) -> Any:
    kernel_class = import_entry(job.source)
    if not inspect.isclass(kernel_class):
        raise BuildError(f"{job.source.text} is not a class")
    constants = {name: _constant(value) for name, value in job.constants.items()}
    try:
        inspect.signature(kernel_class).bind(**constants)
    except TypeError as error:
        raise BuildError(f"`constants` don't fit {job.source.entry}(): {error}") from None
    kernel: Any = kernel_class(**constants)
    taken = inspect.signature(kernel.__call__).parameters
    required = [name for name, p in taken.items() if p.default is inspect.Parameter.empty]
    if not len(required) <= len(args) + 1 <= len(taken):
        raise BuildError(
            f"{job.source.entry}.__call__ takes ({', '.join(taken)}), and the matrix passes "
            f"({', '.join(arg.name for arg in args)}) and then the stream"
        )
    for arg, (name, parameter) in zip(args, taken.items(), strict=False):
        _check_parameter(arg, name, parameter.annotation, taken)
    return kernel


def _check_parameter(arg: Arg, name: str, annotation: Any, taken: Mapping[str, Any]) -> None:
    """The DSL goes by position and by annotation, and would quietly pass other bytes."""
    import cutlass

    if name != arg.name and arg.name in taken:
        raise BuildError(f"argument {arg.name!r} stands where __call__ takes {name!r}")
    is_number = inspect.isclass(annotation) and issubclass(annotation, cutlass.Numeric)
    if is_number and arg.present and (arg.is_pointer or annotation is not _type(arg.dtype.name)):
        raise BuildError(f"argument {arg.name!r} is {arg.type}, and __call__ takes {annotation}")
    if cutlass.Constexpr in (annotation, getattr(annotation, "__origin__", None)):
        raise BuildError(f"argument {arg.name!r} is a Constexpr in __call__, so it can't be passed")


def _type(name: str) -> Any:
    import cutlass

    return getattr(cutlass, _TYPES[name])


def _constant(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_constant, value))
    if isinstance(value, Mapping):
        return value["text"]
    return _type(value) if isinstance(value, str) and value in DTYPES else value


def _stand_ins(args: list[Arg], signature: Signature) -> list[Any]:
    """Values of the right types, for the DSL to trace with."""
    import cutlass
    from cutlass import cute

    def divisor(factor: Extent) -> int:
        if isinstance(factor, int):
            return factor
        declared = signature.by_name.get(factor)
        return (declared and declared.multiple_of) or 1

    def product(factors: tuple[Extent, ...], symbol: Any) -> Any:
        known = math.prod(map(divisor, factors))
        return known if is_static(factors) else symbol(divisibility=known)

    def stand_in(arg: Arg) -> Any:
        element = _type(arg.dtype.name)
        if not arg.present:
            return None
        if not arg.is_pointer:
            return element(0)
        if arg.shape is None:
            return cute.runtime.make_ptr(element, 0, cutlass.AddressSpace.gmem, arg.alignment)
        return cute.runtime.make_fake_tensor(
            element,
            tuple(product((size,), cute.sym_int) for size in arg.shape),
            tuple(product(step, cute.sym_int64) for step in arg.stride_factors),
            assumed_align=arg.alignment,
        )

    return [stand_in(arg) for arg in args]


def _dynamic_shared(compiled: Any) -> int | None:
    """The most that any launch in the host code asks for, if each asks for a constant."""
    sizes = []
    for function in str(compiled.ir_module).split("llvm.func ")[1:]:
        for field in _SHARED_FIELD.findall(function):
            stored = re.search(rf"llvm.store (%\w+), {field} ", function)
            size = stored and re.search(rf"{stored[1]} = llvm.mlir.constant\((\d+) ", function)
            if not size:
                return None
            sizes.append(int(size[1]))
    return max(sizes, default=None)


def _link(compiled: Any, cpu: str, layout: Layout, scratch: Path) -> bytes:
    from cutlass.base_dsl.compiler import HostTarget

    # The host code is still LLVM's portable form, so one compile serves every CPU.
    compiled.host_target = HostTarget(_HOSTS[cpu])
    (scratch / "host.o").write_bytes(compiled.dump_to_object("precast"))
    zig.run(
        *("cc", "-target", f"{cpu}-linux-gnu.2.28", "-shared", "-nostdlib", "-O2", "-s"),
        *("-fno-stack-protector", "-Wl,-z,defs", "-Wl,-Bsymbolic"),
        f'-DENTRY_SYMBOL="_mlir_precast__mlir_ciface_{compiled.function_name}"',
        f"-DPARAMETERS={len(layout.spans)}",
        f'-DSIGNATURE="{signature_text(layout)}"',
        *(Path(__file__).with_name("launcher.c"), "host.o", "-o", "launcher.so"),
        folder=scratch,
    )
    return (scratch / "launcher.so").read_bytes()


TOOLCHAIN = Toolchain(
    name="cute",
    vendors=("nvidia",),
    suffixes=(".py",),
    geometry=(),
    options=("opt_level",),
    files=("cute.py", "launcher.c", "python_source.py", "zig.py"),
    modules=("cutlass", "cutlass.cute", "cutlass.cute.export", "cuda.bindings.driver"),
    version=lambda _: ", ".join(
        extras.version_of(name, "cute") for name in ("nvidia-cutlass-dsl", "ziglang")
    ),
    compile=_compile,
    simulator=None,
)
