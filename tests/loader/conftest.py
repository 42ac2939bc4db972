import ctypes
import json
import os
import shutil

import pytest
import torch

import precast
from precast import drivers
from tests.loader.fake_driver import FakeCuda, FakeHip

TORCH_STREAM = 0x5000  # plus the device's index


def _installed(fake, tmp_path_factory):
    try:
        ctypes.CDLL(fake.soname, os.RTLD_NOLOAD)
    except OSError:
        return fake.install(tmp_path_factory.mktemp("driver"))
    pytest.skip(f"this process has the real {fake.soname}; run tests/loader on its own")


@pytest.fixture(scope="session")
def fakes(tmp_path_factory):
    return _installed(FakeCuda(), tmp_path_factory), _installed(FakeHip(), tmp_path_factory)


@pytest.fixture
def machine(fakes, monkeypatch):
    """No GPU yet, no driver opened, and a torch that believes it has streams."""
    monkeypatch.setattr(drivers, "_opened", {})
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda i: TORCH_STREAM + i, raising=False
    )
    for fake in fakes:
        fake.reset()
    yield fakes
    assert not [fault for fake in fakes for fault in fake.faults]


@pytest.fixture
def cuda(machine):
    machine[0].reset((9, 0), (10, 3))
    return machine[0]


@pytest.fixture
def hip(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    machine[1].reset("gfx950:sramecc+:xnack-", "gfx950")
    return machine[1]


@pytest.fixture(params=["cuda", "hip"])
def driver(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def lib(demo_artifacts):
    return precast.load(demo_artifacts)


@pytest.fixture
def copy(demo_artifacts, tmp_path):
    """The demo's artifacts, free to be damaged."""
    return shutil.copytree(demo_artifacts, tmp_path / "copy")


def edit_manifest(folder, change):
    path = folder / "manifest.json"
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document, indent=1))


def edit_records(folder, **changes):
    edit_manifest(folder, lambda m: [record.update(changes) for record in m["artifacts"]])
