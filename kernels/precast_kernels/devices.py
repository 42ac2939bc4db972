"""What the operations ask about a GPU while they are being traced."""

import torch

from precast_kernels.binaries import library


def sm_count(device: torch.device, name: str) -> int:
    """A constant of the graph under `torch.compile`. Errors call the device `name`."""
    return library().device(device, name).sm_count


# What `torch.compiler.assume_constant_result` sets, without the second that importing Dynamo takes.
sm_count._dynamo_marked_constant = True  # type: ignore[attr-defined]
