import shutil
from dataclasses import dataclass

import pytest

from precast_aot.cli import main
from tests.conftest import DEMO


@dataclass
class Ran:
    status: int
    out: str
    err: str


@pytest.fixture
def precast_command(capfd, tmp_path, monkeypatch):
    """Runs the command in this process, from the test's own folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        try:
            found = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            found = stop.code
        ran = Ran(found, *capfd.readouterr())
        assert ran.status == status, ran.err
        return ran

    return run


@pytest.fixture
def project(tmp_path):
    """The demo's matrix and sources, free to be edited, in a folder with an awkward name."""
    folder = tmp_path / "my $HOME's café; x"
    return shutil.copytree(DEMO.parent, folder, ignore=shutil.ignore_patterns("__pycache__"))


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """Spares tests that aren't about compiling from doing it again."""
    return tmp_path_factory.mktemp("cache")


def replace(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def snapshot(folder):
    return {p.relative_to(folder): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()}
