"""The CUDA driver, through cuda-bindings.

A launch runs in the caller's context if that is on the tensors' GPU, so a green context keeps its
share of the SMs. Otherwise it runs in that GPU's primary context, as torch's kernels do.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from precast._format.launch_spec import LaunchSpec, Symbol
from precast._format.record import Record
from precast._format.targets import Device, parse_target
from precast._launch.packing import DirectLaunch
from precast.drivers import cuda_launch
from precast.drivers.base import PackedFunction
from precast.drivers.cuda_calls import call, cu, failure
from precast.drivers.cuda_parameters import ScratchPool, with_scratch, with_tensor_maps
from precast.drivers.launcher import Launchers
from precast.drivers.symbols import with_symbols
from precast.errors import DriverError

_DEFAULT_SHARED_LIMIT = 48 * 1024
# What the driver answers to a launch in no context, or in one that doesn't suit it.
_WRONG_CONTEXT = (cu.CUresult.CUDA_ERROR_INVALID_CONTEXT, cu.CUresult.CUDA_ERROR_INVALID_HANDLE)


def open_driver() -> "CudaDriver":
    try:
        (status,) = cu.cuInit(0)
    except (OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise DriverError(f"the NVIDIA driver (libcuda.so.1) can't be loaded: {reason}") from None
    if status:
        raise failure(int(status), "cuInit")
    return CudaDriver()


class CudaDriver:
    def __init__(self) -> None:
        self._launchers = Launchers()
        self.device = functools.cache(self._describe)
        self._scratch_pool = functools.cache(ScratchPool)
        self._primary_context = functools.cache(
            lambda index: call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, index))
        )

    def device_count(self) -> int:
        return int(call(cu.cuDeviceGetCount))

    def _has_one_gpu(self) -> bool:
        """With one, any context is on the right GPU, so a launch need not ask which is current.

        The driver refuses a launch that doesn't suit the context, and it is then made again.
        """
        return self.device_count() == 1

    def _describe(self, index: int) -> Device:
        handle = call(cu.cuDeviceGet, index)
        major = _attribute(handle, "COMPUTE_CAPABILITY_MAJOR")
        minor = _attribute(handle, "COMPUTE_CAPABILITY_MINOR")
        version = call(cu.cuDriverGetVersion)
        return Device(
            target=f"sm{major}{minor}",
            sm_count=_attribute(handle, "MULTIPROCESSOR_COUNT"),
            driver=(version // 1000, version % 1000 // 10),
            index=index,
            name=call(cu.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode(),
        )

    def current_device(self) -> int:
        # compute-sanitizer counts it as an error to ask for the device of no context.
        return int(call(cu.cuCtxGetDevice)) if _has_context() else 0

    def device_of(self, address: int) -> int | None:
        ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, index = cu.cuPointerGetAttribute(ordinal, address)
        return None if status else int(index)

    @contextlib.contextmanager
    def _in_primary_context(self, index: int) -> Iterator[None]:
        call(cu.cuCtxPushCurrent, self._primary_context(index))
        try:
            yield
        finally:
            call(cu.cuCtxPopCurrent)

    def _on_device(self, index: int) -> contextlib.AbstractContextManager[None]:
        """Keeps the caller's context if it is on that GPU, and otherwise lends the primary one."""
        if _has_context() and self.current_device() == index:
            return contextlib.nullcontext()
        return self._in_primary_context(index)

    def load(self, record: Record, spec: LaunchSpec, index: int) -> PackedFunction:
        try:
            with self._in_primary_context(index):
                if record.launchers:
                    return self._load_launcher(record, spec, index)
                return self._load_cubin(record, spec, index)
        except DriverError as error:
            raise DriverError(f"loading {record}: {error}") from None

    def _load_cubin(self, record: Record, spec: LaunchSpec, index: int) -> PackedFunction:
        library = call(cu.cuLibraryLoadData, record.binary.read(), [], [], 0, [], [], 0)
        # A kernel runs in any context. Its function in the primary one spares the driver a look-up.
        kernel = call(cu.cuLibraryGetKernel, library, spec.entry.encode())
        self._raise_limits(kernel, spec, index)
        function = cuda_launch.pointer(int(call(cu.cuKernelGetFunction, kernel)))
        start = plain_start = cuda_launch.launch_kernel_ex()
        if any(parameter.scratch for parameter in spec.parameters):
            start = with_scratch(start, spec, self._scratch_pool(index))
        if any(parameter.tensor_map for parameter in spec.parameters):
            start = with_tensor_maps(start, spec, self.device(index))
        is_plain, cluster = start is plain_start, spec.cluster
        buffer = cuda_launch.ConfigBuffer(spec)
        refusal = functools.partial(failure, doing=f"launching {record}")
        primary, current_context = self._primary_context(index), cu.cuCtxGetCurrent
        pack_geometry, pointer = cuda_launch.GEOMETRY.pack_into, cuda_launch.pointer
        launch_kernel_ex = cuda_launch.driver_function("cuLaunchKernelEx")

        def launch(
            gx: int, gy: int, gz: int, bx: int, by: int, bz: int, shared: int, stream: int, at: int
        ) -> None:
            config, config_pointer = buffer.config_and_pointer
            # The record's grid counts clusters, and the driver's counts blocks.
            pack_geometry(config, 0, gx * cluster, gy, gz, bx, by, bz, shared, stream)
            is_in_primary = current_context()[1] == primary
            if is_in_primary and is_plain:
                status = launch_kernel_ex(config_pointer, function, pointer(at), None)
            elif is_in_primary:
                status = start(ctypes.addressof(config), int(kernel), at, None)
            else:
                with self._on_device(index):
                    status = start(ctypes.addressof(config), int(kernel), at, None)
            if status:
                raise refusal(status)

        copy = functools.partial(self._copy_to_symbol, index, library)
        order_streams = functools.partial(self._order_streams, index)
        packed = PackedFunction(spec, with_symbols(launch, spec, copy), order_streams)
        if is_plain and cluster == 1 and packed.launch is launch:
            both = cuda_launch.DirectBuffer(packed.layout, spec, function)
            context = None if self._has_one_gpu() else primary
            packed.direct = DirectLaunch(both.struct.pack_into, both, current_context, context)
        return packed

    def _copy_to_symbol(
        self, index: int, library: Any, symbol: Symbol, source: int, stream: int
    ) -> None:
        with self._on_device(index):  # each context has a copy of the variable
            address = call(cu.cuLibraryGetGlobal, library, symbol.name.encode())
            call(cu.cuMemcpyDtoDAsync, address, source, symbol.size, stream)

    def _raise_limits(self, kernel: Any, spec: LaunchSpec, index: int) -> None:
        """Allows what a kernel must ask for: over 48 KiB of shared memory, and clusters over 8."""
        device, attributes = call(cu.cuDeviceGet, index), cu.CUfunction_attribute
        shared = spec.shared
        if not isinstance(shared, int):  # known only at the launch, so allow the most
            shared = _attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - spec.static_shared
        if shared + spec.static_shared > _DEFAULT_SHARED_LIMIT:
            attribute = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cu.cuKernelSetAttribute, attribute, shared, kernel, device)
        # Whatever the record says, since a C++ kernel may have its cluster's size compiled in.
        if parse_target(self.device(index).target).capability >= (9, 0):
            attribute = attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            call(cu.cuKernelSetAttribute, attribute, 1, kernel, device)

    def _load_launcher(self, record: Record, spec: LaunchSpec, index: int) -> PackedFunction:
        record.binary.read()  # the launcher holds a copy, but damage to either is reported
        launcher = self._launchers.load(record.launchers[self.device(index).cpu], index)
        start, has_one_gpu = launcher.precast_launch, self._has_one_gpu()
        primary, current_context = self._primary_context(index), cu.cuCtxGetCurrent

        def launch(
            gx: int, gy: int, gz: int, bx: int, by: int, bz: int, shared: int, stream: int, at: int
        ) -> None:
            """Ignores the geometry, which the launcher works out itself."""
            is_tried = has_one_gpu or current_context()[1] == primary
            status = start(at, stream) if is_tried else 0
            if not is_tried or (status and status in _WRONG_CONTEXT):
                with self._on_device(index):
                    status = start(at, stream)
            if status:
                raise failure(status, f"launching {record}")

        function = PackedFunction(spec, launch, functools.partial(self._order_streams, index))
        function.launcher = launcher
        return function

    def _order_streams(self, index: int, first: int, then: int) -> None:
        with self._on_device(index):
            event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            try:
                call(cu.cuEventRecord, event, first)
                call(cu.cuStreamWaitEvent, then, event, 0)
            finally:
                call(cu.cuEventDestroy, event)  # the driver keeps it until the wait is over


def _has_context() -> bool:
    status, context = cu.cuCtxGetCurrent()
    return not status and bool(int(context))


def _attribute(device: Any, name: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(cu.cuDeviceGetAttribute, attribute, device))
