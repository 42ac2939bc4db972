"""The demo library on the real driver."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import precast
from tests.support.paths import prebuilt
from tests.support.suites.demo_kernels import TestDemoKernels
from tests.support.suites.features import TestFeatures

__all__ = ["TestDemoKernels", "TestFeatures"]


@pytest.fixture
def lib(demo_artifacts):
    return precast.load(demo_artifacts)


def test_a_cute_kernel_takes_a_tensor_a_bf16_and_an_empty_grid(lib):
    if lib.device(x := torch.randn(300, 5, device="cuda")).target != "sm90":
        pytest.skip("the demo's CuTe kernel is built for sm90")
    y = torch.full((300,), torch.nan, device="cuda")
    lib.kernel("scale")(x, y, 1.5, 0)
    assert y.isnan().all()
    for _ in range(2):  # the second call takes the fast path
        lib.kernel("scale")(x, y.zero_(), 1.5, 300)
        assert torch.equal(y, 1.5 * x[:, 1])


def test_a_launch_follows_torchs_current_stream(lib):
    axpy = lib.kernel("axpy", dtype="f32", clamp=False)
    x, y = torch.zeros(1000, device="cuda"), torch.zeros(1000, device="cuda")
    axpy(x, y, 1.0, 1000)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        axpy(x.fill_(1), y, 2.0, 1000)
    side.synchronize()
    assert y.tolist() == [2.0] * 1000


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class OnlyInterface:
    def __init__(self, tensor):
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__


@pytest.mark.parametrize("wrap", [OnlyDLPack, OnlyInterface, torch.Tensor.data_ptr])
def test_each_kind_of_pointer(lib, wrap):
    x, y = torch.randn(1000, device="cuda"), torch.zeros(1000, device="cuda")
    lib.kernel("axpy", dtype="f32", clamp=False)(wrap(x), wrap(y), 2.0, 1000)
    assert torch.equal(y, 2 * x)


def test_cupy_arrays_on_cupys_stream(lib):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x, y = cupy.arange(1000, dtype="f4"), cupy.ones(1000, dtype="f4")
        lib.kernel("axpy", dtype="f32", clamp=False)(x, y, 2.0, 1000)
        assert y.get().tolist() == list(range(1, 2000, 2))


def test_a_host_address_is_refused(lib):
    x = torch.zeros(16)
    with pytest.raises(ValueError, match=r"argument 'x' is at 0x\w+, which is not GPU memory"):
        lib.kernel("axpy", dtype="f32", clamp=False)(x.data_ptr(), x.cuda(), 2.0, 16)


def test_clusters_and_a_cute_function(feature_artifacts):
    lib, (a, b) = precast.load(feature_artifacts), torch.randint(3, (2, 128, 128), device="cuda")
    if lib.device(a).target != "sm90":
        pytest.skip("these are built for sm90")
    lib.kernel("clustered")(a.half(), b.half(), c := torch.empty(128, 128, device="cuda"))
    lib.kernel("cute_function")(c[:, :32])
    assert torch.equal(c, a.float() @ b.float() + 3 * (torch.arange(128, device="cuda") < 32))


@pytest.mark.parametrize("name", ["host_descriptors", "kernel_descriptors"])
def test_descriptors_are_first_used_inside_a_capture(feature_artifacts, name):
    x, y = torch.zeros(2, 64, 64, device="cuda").half()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        precast.load(feature_artifacts).kernel(name)(x, y)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(y, x.T)


def test_a_stream_of_torchs_accelerator_interface(lib):
    x, y = torch.zeros(2, 1000, device="cuda")
    torch.cuda.synchronize()
    with torch.Stream(device="cuda") as side:
        torch.cuda._sleep(50_000_000)
        x.fill_(1)
    lib.kernel("axpy", dtype="f32", clamp=False)(x, y, 2.0, 1000, stream=side)
    side.synchronize()
    assert y.tolist() == [2.0] * 1000


def test_a_launch_waits_for_the_stream_that_an_array_names(lib):
    axpy, (x, y) = lib.kernel("axpy", dtype="f32", clamp=False), torch.zeros(2, 1000, device="cuda")
    axpy(x, y, 2.0, 1000)
    torch.cuda.synchronize()
    with torch.cuda.stream(producer := torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        array = OnlyInterface(x.fill_(1))
    array.__cuda_array_interface__ |= {"version": 3, "stream": producer.cuda_stream}
    axpy(array, y, 2.0, 1000)
    assert y.tolist() == [2.0] * 1000


@pytest.fixture
def probe():
    """Launches blocks that each write the number of their SM, and the size of their cluster."""
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the probes are built for sm90")
    lib = precast.load(prebuilt("probes", "gpu-inputs"))

    def launch(name, blocks, **options):
        seen = torch.full((blocks, 2), -1, dtype=torch.int32, device="cuda")
        torch.cuda.synchronize()
        lib.kernel(name)(seen, **options)
        return seen

    return launch


def test_a_cluster_of_16(probe):
    assert probe("in_clusters_of_16", 32)[:, 1].tolist() == [16] * 32


@pytest.mark.parametrize("earlier_launches", [0, 2], ids=["a first launch", "the fast path"])
def test_a_green_context_keeps_its_share_of_the_sms(probe, earlier_launches):
    from precast.drivers.cuda_calls import call, cu

    for _ in range(earlier_launches):
        assert len(probe("where", 4096)[:, 0].unique()) > 16
    sms = call(cu.cuDeviceGetDevResource, 0, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    (share,) = call(cu.cuDevSmResourceSplitByCount, 1, sms, 0, 16)
    flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = call(cu.cuGreenCtxCreate, call(cu.cuDevResourceGenerateDesc, [share], 1), 0, flags)
    call(cu.cuCtxPushCurrent, call(cu.cuCtxFromGreenCtx, green))
    try:
        seen = probe("where", 4096)
        call(cu.cuCtxSynchronize)
    finally:
        call(cu.cuCtxPopCurrent)
    assert seen.min() >= 0
    assert len(seen[:, 0].unique()) == 16


@pytest.mark.parametrize("name", ["axpy", "scale"])
@pytest.mark.parametrize("context", ["none", "the caller's own"])
def test_a_fast_path_launches_from_a_thread_with_another_context(lib, name, context):
    x, y = torch.ones(300, 5, device="cuda"), torch.zeros(300, device="cuda")
    if lib.device(x).target != "sm90":
        pytest.skip("the demo's CuTe kernel is built for sm90")
    from precast.drivers.cuda_calls import call, cu

    kernel = lib.kernel(name, **{"dtype": "f32", "clamp": False} if name == "axpy" else {})
    for _ in range(2):
        kernel(x, y, 0.0, 300)
    torch.cuda.synchronize()

    def launch():
        own = None if context == "none" else call(cu.cuCtxCreate, None, 0, 0)
        before = int(call(cu.cuCtxGetCurrent))
        kernel(x, y, 2.0, 300)
        assert int(call(cu.cuCtxGetCurrent)) == before
        if own:
            call(cu.cuCtxSynchronize)
            call(cu.cuCtxDestroy, own)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch).result()
    assert y.tolist() == [2.0] * 300
