"""Both drivers' real code, against the recording fakes."""

import struct
from types import SimpleNamespace

import pytest
import torch

import precast
from precast._format.record import File
from tests.support.demo import axpy
from tests.support.fake_arrays import TORCH_STREAM, GpuArray, on_gpu
from tests.support.fake_driver import (
    CLUSTER_DIMENSION,
    COOPERATIVE,
    GREEN_CONTEXT,
    PRIMARY_CONTEXT,
    gpu_address,
)
from tests.support.files import edit_records

NULL = bytes(8)


def address(value):
    return struct.pack("Q", value)


def test_the_driver_gets_the_geometry_and_the_parameters(lib, driver):
    x, y = on_gpu(torch.zeros(1000)), on_gpu(torch.zeros(1000))
    axpy(lib)(x, y, 2.0, 1000)
    axpy(lib)(x, n=1000, alpha=2, y=y)  # by the fast path
    first, second = driver.launches
    assert first == second
    wave = 64 if first.arch == "gfx950" else 32
    assert (first.entry, first.grid, first.block) == ("axpy", (8, 1, 1), (4 * wave, 1, 1))
    assert first.stream == TORCH_STREAM
    scalars = [struct.pack("f", 2), struct.pack("q", 1000)]
    assert first.parameters == [address(x.data_ptr()), address(y.data_ptr()), *scalars, NULL, NULL]
    assert sum("LoadData" in call for call in driver.calls) == 1


def test_a_config_has_its_own_binary_and_grid(lib, driver):
    axpy(lib, config="large")(GpuArray((9,)), GpuArray((9,)), 2.0, 3000)
    assert driver.launches[0].grid == (3, 1, 1)


def test_sizes_come_from_tensors_and_compile_time_arguments_are_left_out(lib, driver):
    x, out = GpuArray((900, 16), strides=(128, 4)), GpuArray((900, 16), offset=4096)
    lib.kernel("affine", has_bias=False)(x, out, None, None, 1.5, True, 2)
    (launch,) = driver.launches
    assert launch.grid == (2 * lib.device(x).sm_count, 1, 1)
    scalars = [struct.pack("i", 900), struct.pack("q", 32), b"\xc0\x3f", b"\x01"]
    assert launch.parameters == [
        address(x.address),
        address(out.address),
        NULL,
        *scalars,
        NULL,
        NULL,
    ]


def test_an_empty_grid_launches_nothing(lib, driver):
    x = on_gpu(torch.zeros(4))
    for n in (0, 4, 0):
        axpy(lib)(x, x, 2.0, n)
    assert len(driver.launches) == 1


def test_each_way_to_name_a_stream(lib, driver):
    class Protocol:
        def __cuda_stream__(self):
            return 0, 77

    x, array = on_gpu(torch.zeros(4)), GpuArray((4,), stream=55)
    for stream in (66, 0, Protocol(), type("CuPy", (), {"ptr": 88})):
        axpy(lib)(x, x, 2.0, 4, stream=stream)
    axpy(lib)(array, array, 2.0, 4)
    assert [launch.stream for launch in driver.launches] == [66, 0, 77, 88, 55]
    with pytest.raises(TypeError, match="'stream' must be a stream"):
        axpy(lib)(x, x, 2.0, 4, stream="default")


def test_a_bare_address_is_launched_on_its_own_device(lib, driver):
    axpy(lib)(gpu_address(1), gpu_address(1, 64), 2.0, 4)
    assert driver.launches[0].device == 1


def test_each_gpu_gets_its_own_build_and_the_current_device_stays(lib, cuda):
    cuda.contexts.append(0xC001)
    for index in (0, 1, 0, 1):
        x = on_gpu(torch.zeros(4), index)
        axpy(lib)(x, x, 2.0, 4)
    assert [(launch.device, launch.arch, launch.stream) for launch in cuda.launches] == 2 * [
        (0, "sm_90a", TORCH_STREAM),
        (1, "sm_100f", TORCH_STREAM + 1),
    ]
    assert cuda.contexts == [0xC001]


def test_hip_leaves_the_current_device_as_it_was(lib, hip):
    axpy(lib)(GpuArray((4,), device=1), GpuArray((4,), device=1), 2.0, 4)
    assert (hip.launches[0].device, hip.current) == (1, 0)


def test_a_cute_cell_launches_through_its_own_host_code(lib, cuda):
    x, y = on_gpu(torch.zeros(300, 5)), on_gpu(torch.zeros(300))
    for n in (300, 0, 300):
        lib.kernel("scale")(x, y, 1.5, n)
    first, second = cuda.launches
    assert first == second
    assert (first.grid, first.block, first.shared) == ((3, 1, 1), (128, 1, 1), 65536)
    assert first.stream == TORCH_STREAM
    tensor = struct.pack("Qiiq", x.data_ptr(), 300, 5, 5)
    assert first.parameters == [tensor, address(y.data_ptr()), b"\xc0\x3f", struct.pack("q", 300)]


def test_large_shared_memory_is_asked_for_first(copy, cuda):
    edit_records(copy / "sm90", launch={"grid": "1", "block": "128", "shared": "100 * n"})
    axpy(precast.load(copy))(GpuArray((4,)), GpuArray((4,)), 2.0, 1000)
    assert cuda.launches[0].shared == 100_000


def test_launch_attributes_reach_the_driver(copy, cuda):
    launch = {"grid": "3", "block": "128", "cluster": 2, "dependent_launch": True}
    edit_records(copy / "sm90", launch=launch)
    axpy(precast.load(copy))(GpuArray((4,)), GpuArray((4,)), 2.0, 4)
    (seen,) = cuda.launches
    assert (seen.grid, seen.attributes[4], seen.attributes[6][0]) == ((6, 1, 1), (2, 1, 1), 1)


@pytest.mark.parametrize("failing", ["LoadData", "LaunchKernel"])
def test_a_drivers_refusal_names_the_cell_and_the_next_call_works(lib, driver, failing):
    driver.failing = {name: 2 for name in dir(driver) if failing in name}
    x = GpuArray((4,))
    with pytest.raises(precast.DriverError, match=r"axpy\(dtype=f32, clamp=false\).*failed with"):
        axpy(lib)(x, x, 2.0, 4)
    driver.failing = {}
    axpy(lib)(x, x, 2.0, 4)
    assert len(driver.launches) == 1


def test_a_refusal_on_the_fast_path_names_the_cell_too(lib, driver):
    x = on_gpu(torch.zeros(4))
    axpy(lib)(x, x, 2.0, 4)
    driver.failing = {name: 2 for name in dir(driver) if "LaunchKernel" in name}
    with pytest.raises(precast.DriverError, match=r"axpy\(dtype=f32, clamp=false\).*failed with"):
        axpy(lib)(x, x, 2.0, 4)


def test_with_no_gpu_each_driver_says_why(lib, machine):
    with pytest.raises(precast.DriverError, match=r"(?s)CUDA_ERROR_NO_DEVICE.*hipInit"):
        axpy(lib)(gpu_address(0), gpu_address(0), 2.0, 4)


def test_a_driver_too_old_is_a_miss_with_the_remedy(lib, cuda):
    cuda.version = 12080
    with pytest.raises(precast.NoArtifact, match=r"CUDA 13.0 \(580 or later\).*12.8; upgrade"):
        axpy(lib)(GpuArray((4,)), GpuArray((4,)), 2.0, 4)


@pytest.mark.parametrize("pattern", ["scale-*.cubin", "scale-*.x86_64.so", "axpy-f32-small-*"])
@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_a_damaged_file_never_reaches_the_driver(copy, cuda, pattern, damage):
    (path,) = (copy / "sm90").glob(pattern.replace("x86_64", precast.Device.describe("sm90").cpu))
    content = path.read_bytes()
    path.unlink()
    if damage != "delete":
        path.write_bytes(content[:-1] + (b"\xff" if damage == "flip" else b""))
    lib, x = precast.load(copy), GpuArray((4, 2))
    with pytest.raises(precast.CorruptArtifact, match=f"{path.name}.*reinstall"):
        (lib.kernel("scale") if "scale" in pattern else axpy(lib))(x, x, 2.0, 4)
    assert not [call for call in cuda.calls if "LoadData" in call]


def test_scratch_memory_is_taken_for_each_block_and_given_back(feature_artifacts, cuda):
    lib, (x, y) = (
        precast.load(feature_artifacts),
        (GpuArray(s, "<f2") for s in ((40, 96), (96, 40))),
    )
    lib.kernel("kernel_descriptors")(x, y)
    size = (
        lib.select("kernel_descriptors", "sm90")
        .require()
        .launch_part.data["parameters"][-2]["bytes"]
    )
    assert cuda.launches[0].parameters[-2] == address(gpu_address(0, 2 * 3 * size))
    assert cuda.calls.count("cuMemFreeAsync") == 1


def test_a_tensor_map_is_encoded_from_the_inside_out(feature_artifacts, cuda):
    x, y = GpuArray((40, 50), "<f2", strides=(128, 2)), GpuArray((50, 40), "<f2", offset=8192)
    precast.load(feature_artifacts).kernel("host_descriptors")(x, y)
    tensor_map, *numbers = cuda.launches[0].parameters[:5]
    assert struct.unpack_from("4Q2I", tensor_map, 32) == (x.address, 50, 40, 128, 32, 32)
    assert [int.from_bytes(number, "little") for number in numbers] == [40, 50, 64, 1]


def test_a_cute_function_with_no_stream_launches_on_the_callers(feature_artifacts, cuda):
    precast.load(feature_artifacts).kernel("cute_function")(GpuArray((5, 32)), stream=77)
    assert (cuda.launches[0].grid, cuda.launches[0].stream) == ((5, 1, 1), 77)


def test_a_cluster_of_16_is_allowed_first(copy, cuda):
    edit_records(copy / "sm90", launch={"grid": "1", "block": "128", "cluster": 16})
    axpy(precast.load(copy))(GpuArray((4,)), GpuArray((4,)), 2.0, 4)
    assert cuda.launches[0].attributes == {CLUSTER_DIMENSION: (16, 1, 1)}


def test_a_cooperative_launch_reaches_each_driver(copy, driver):
    for target in ("sm90", "gfx950"):
        edit_records(copy / target, launch={"grid": "2", "block": "128", "cooperative": True})
    x, kernel = on_gpu(torch.zeros(4)), axpy(precast.load(copy))
    for _ in range(2):
        kernel(x, x, 2.0, 4)
    assert [launch.attributes for launch in driver.launches] == 2 * [{COOPERATIVE: (1,)}]


def test_hip_refuses_clusters(copy, hip):
    edit_records(copy / "gfx950", launch={"grid": "2", "block": "128", "cluster": 2})
    with pytest.raises(precast.DriverError, match="asks for clusters"):
        axpy(precast.load(copy))(GpuArray((4,)), GpuArray((4,)), 2.0, 4)
    assert hip.launches == []


@pytest.mark.parametrize(
    ("current", "used"),
    [(GREEN_CONTEXT, GREEN_CONTEXT), (GREEN_CONTEXT + 1, PRIMARY_CONTEXT)],
    ids=["on the tensors' GPU", "on another GPU"],
)
def test_a_green_context_is_kept_on_its_own_gpu(lib, cuda, current, used):
    cuda.contexts.append(current)
    x = on_gpu(torch.zeros(4, 2))
    for kernel in 2 * [axpy(lib), lib.kernel("scale")]:
        kernel(x, x, 2.0, 4)
    assert [launch.context for launch in cuda.launches] == 4 * [used]
    assert cuda.contexts == [current]


@pytest.mark.parametrize("context", [PRIMARY_CONTEXT, GREEN_CONTEXT])
def test_the_fast_path_gives_the_same_launch_in_any_context(copy, cuda, context):
    launch = {"grid": "cdiv(n, 2)", "block": "128", "shared": "n", "dependent_launch": True}
    edit_records(copy / "sm90", launch=launch)
    cuda.contexts.append(context)
    x, kernel = on_gpu(torch.zeros(8)), axpy(precast.load(copy))
    for n in (7, 3, 7):
        kernel(x, x, 2.0, n, stream=n)
    by_the_full_checks, other, by_the_fast_path = cuda.launches
    assert by_the_fast_path == by_the_full_checks
    assert (other.grid, other.shared, other.stream, other.context) == ((2, 1, 1), 3, 3, context)


@pytest.mark.parametrize("contexts", [[], [GREEN_CONTEXT]], ids=["no context", "a green one"])
def test_with_one_gpu_a_launch_is_tried_before_the_context_is_asked_for(lib, cuda, contexts):
    cuda.reset((9, 0))
    cuda.contexts.extend(contexts)
    x = on_gpu(torch.zeros(4, 2))
    for kernel in 2 * [axpy(lib), lib.kernel("scale")]:
        kernel(x, x, 2.0, 4)
    assert [launch.context for launch in cuda.launches] == 4 * (contexts or [PRIMARY_CONTEXT])
    assert cuda.contexts == contexts


def test_an_arrays_stream_is_waited_for_and_then_waits(lib, driver):
    x, y, on_default = (GpuArray((4,), stream=stream) for stream in (55, 66, 1))
    axpy(lib)(x, x, 2.0, 4)
    axpy(lib)(on_default, on_default, 2.0, 4, stream=0)
    assert driver.waits == []
    axpy(lib)(x, y, 2.0, 4)
    axpy(lib)(x, on_gpu(torch.zeros(4)), 2.0, 4)
    assert driver.waits == [(2, 66, 55), (3, 55, 66), (3, 55, TORCH_STREAM), (4, TORCH_STREAM, 55)]


def test_a_torch_stream_of_any_accelerator_is_taken(lib, driver, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "Stream", lambda stream_id, **_: SimpleNamespace(cuda_stream=900 + stream_id)
    )
    x = on_gpu(torch.zeros(4))
    axpy(lib)(x, x, 2.0, 4, stream=torch.Stream(stream_id=3, device_index=0, device_type=1))
    assert driver.launches[0].stream == 903
    with pytest.raises(TypeError, match="'stream' must be a stream"):
        axpy(lib)(x, x, 2.0, 4, stream=torch.Stream(device="cpu"))


def test_under_a_rocm_torch_the_gpu_is_amds(lib, cuda, hip):
    assert {record.target for record in lib.preload()} == {"gfx950"}


def test_a_launcher_runs_the_bytes_that_were_checked(copy, cuda, monkeypatch):
    read = File.read

    def read_and_then_swap(file):
        content = read(file)
        file.path.write_bytes(b"swapped after the check")
        return content

    monkeypatch.setattr(File, "read", read_and_then_swap)
    precast.load(copy).kernel("scale")(GpuArray((4, 2)), GpuArray((4, 2)), 2.0, 4)
    assert len(cuda.launches) == 1
