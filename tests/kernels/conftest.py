import pytest
import torch

from precast_aot import simulate


# sm90's CuTe kernels can't be simulated.
@pytest.fixture(params=["sm100", "sm103", "sm120", "gfx950"])
def device(request):
    """Where a test puts its tensors. tests/gpu runs the same tests with a GPU here."""
    with simulate(request.param):
        yield torch.device("cpu")


@pytest.fixture
def any_device():
    """For what doesn't depend on the target."""
    with simulate("sm100"):
        yield torch.device("cpu")
