"""What the operations ask about the device that holds their tensors."""

import functools

import torch

from precast import Device, drivers
from precast_kernels._host.binaries import library

# The share of the SMs that clusters of three or more CTAs fill, as some of each GPC stay idle.
CLUSTER_SHARE = 0.87


def sm_count(device: torch.device, name: str) -> int:
    """Returns the GPU's number of SMs, a constant under `torch.compile`. Errors call it `name`."""
    return library().device(device, name).sm_count


# What `torch.compiler.assume_constant_result` sets, without the second that importing Dynamo takes.
sm_count._dynamo_marked_constant = True  # type: ignore[attr-defined]


def gpu_of(tensor: torch.Tensor, name: str) -> Device:
    """Returns the GPU that holds a tensor, sooner than the library does. Errors call it `name`."""
    if tensor.is_cuda:
        return _gpu_at(tensor.get_device())
    return library().device(tensor, name)  # a simulated GPU, which may differ from call to call


@functools.cache
def _gpu_at(index: int) -> Device:
    return library().device(torch.device("cuda", index))


def runs_on_host(tensor: torch.Tensor) -> bool:
    """Returns whether a conversion should run its reference: on the CPU, with no simulated GPU."""
    return tensor.is_cpu and not drivers.simulating()
