"""The operations as a service uses them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from precast_kernels._host.binaries import library
from precast_kernels._host.replay import CALLS_BEFORE_RECORDING
from tests.support.paths import ROOT
from tests.support.suites.operators import OPERATIONS, TestOperators
from tests.support.suites.replay import TestReplay

__all__ = ["TestOperators", "TestReplay"]


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(("function", "arguments"), OPERATIONS.values(), ids=OPERATIONS)
def test_a_first_call_may_be_inside_a_capture(any_device, function, arguments):
    args = arguments(5, any_device)
    library.cache_clear()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = function(*args)
    graph.replay()
    assert_close(captured, function(*args), rtol=0, atol=0)


def test_a_replay_may_be_inside_a_capture_and_follows_the_stream(any_device):
    function, arguments = OPERATIONS["sol"]
    args = arguments(5, any_device)
    library.cache_clear()
    expected = function(*args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = [function(*args) for _ in range(CALLS_BEFORE_RECORDING + 2)]
    graph.replay()
    assert_close(captured, [expected] * len(captured), rtol=0, atol=0)


def test_new_threads_on_side_streams(any_device):
    calls = [(function, arguments(7, any_device)) for function, arguments in OPERATIONS.values()]
    expected = [function(*args) for function, args in calls]
    library.cache_clear()
    torch.cuda.synchronize()

    def work(_):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [[function(*args) for function, args in calls] for _ in range(10)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(work, range(8))), [[expected] * 10] * 8, rtol=0, atol=0)


def test_the_selftest_passes_and_check_agrees(device):
    folder = os.environ.get("PRECAST_PATH", ROOT / "artifacts")
    count = len(library().preload())
    assert f"served by {count} " in python("-m", "precast_aot", "check", folder)
    if library().manifests[0].stands_in_for != "gfx950":  # its HIP products have no stand-in
        assert f"{count} of {count} binaries passed" in python(
            "-m", "precast_aot", "selftest", folder
        )


FORK = """
import ctypes, os, sys
import precast
axpy = precast.load(sys.argv[1]).kernel("axpy", dtype="f32", clamp=False)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
from cuda.bindings import driver
driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
memory, result = int(driver.cuMemAlloc(4)[1]), ctypes.c_float()
driver.cuMemsetD32(memory, 0x3F800000, 1)
axpy(memory, memory, 2.0, 1)
driver.cuMemcpyDtoH(ctypes.addressof(result), memory, 4)
print(result.value, "torch" in sys.modules)
"""


def test_a_forked_child_launches_without_torch(demo_artifacts):
    if torch.version.hip:
        pytest.skip("allocates through cuda-bindings")
    assert python("-c", FORK, demo_artifacts) == "3.0 False\n"
