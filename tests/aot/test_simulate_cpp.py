"""What the simulator of C++ kernels models, and the faults that it catches."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import precast
from precast_aot import SimulationError, simulate

SOURCE = Path(__file__).with_name("probes.cu")
CASES = re.findall(r"\w+", re.search(r"enum What \{(.*?)\}", SOURCE.read_text(), re.S)[1])
MATRIX = f"""
library: probes
targets: [sm90, gfx950]
kernels:
  probe:
    args: {{x: f32*, out: i32*, what: i32, count: {{type: i32, host: true}}}}
    builds: {{toolchain: cuda, source: "{SOURCE}:probe", grid: count, block: 64, shared: 256}}
"""
WAVES = {"sm90": 32, "gfx950": 64}
LANE = torch.arange(64)


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probes")
    (folder / "m.yaml").write_text(MATRIX)
    command = [sys.executable, "-m", "precast_aot", "build", "m.yaml", "-o", "out"]
    subprocess.run(command, cwd=folder, check=True)
    kernel = precast.load(folder / "out").kernel("probe")

    def run(target, case, x=None, blocks=1):
        out = torch.zeros(8, 64, dtype=torch.int32)
        with simulate(target, matrix=folder / "m.yaml"):
            kernel(torch.ones(128) if x is None else x, out, CASES.index(case), blocks)
        return out.long()

    return run


def test_a_kernel_that_assumes_32_lanes_is_wrong_on_amd(probe):
    x = (LANE >= 40).float()
    assert probe("sm90", "assumes_32_lanes", x)[0, 0] == 24
    assert probe("gfx950", "assumes_32_lanes", x)[0, 0] == 0


@pytest.mark.parametrize("target", WAVES)
@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("stray_write", r"\(63, 0, 0\): out-of-bounds write at byte 2048 of argument 'out'"),
        ("stray_static", "write at byte 256 of a shared array, which has 256"),
        ("stray_dynamic", "write at byte 256 of dynamic shared memory, which has 256"),
        ("misaligned", "a misaligned access"),
        ("divides", "division by zero"),
        ("asserts", r"thread \(5, 0, 0\): a trap"),
    ],
)
def test_a_fault_is_named_and_the_next_launch_works(probe, target, case, message):
    with pytest.raises(SimulationError, match=message):
        probe(target, case)
    assert probe(target, "atomics")[0, :4].tolist() == [63, 4, 0x5400, 7]


def test_a_missing_barrier_shows(probe):
    assert probe("sm90", "no_barrier")[0].sum() == 32


@pytest.mark.parametrize(("target", "wave"), WAVES.items())
def test_a_kernel_that_counts_on_the_order_of_lanes_shows(probe, target, wave):
    first, second = probe(target, "queues", blocks=2)[:2]
    assert torch.equal(first, LANE % wave)
    assert torch.equal(second, wave - 1 - LANE % wave)


def test_dot_products_are_signed_or_not_as_their_arguments_are(probe):
    assert probe("gfx950", "dots")[0, :4].tolist() == [-126, 1922, 2, 197122]


def test_lanes_that_never_come_are_a_fault(probe):
    with pytest.raises(SimulationError, match="waits for ever on the lanes"):
        probe("sm90", "stuck")


@pytest.mark.parametrize(("target", "wave"), WAVES.items())
def test_wave_operations_have_the_targets_width(probe, target, wave):
    up, down, fifth, total, peers, count = probe(target, "waves")[:6]
    assert torch.equal(up, torch.where(LANE % wave < 3, LANE, LANE - 3))
    assert torch.equal(down, torch.where(LANE % 16 > 12, LANE, LANE + 3))
    assert torch.equal(fifth, LANE // wave * wave + 5)
    assert torch.equal(total, LANE.view(-1, wave).sum(1).repeat_interleave(wave))
    assert (peers.tolist(), count.tolist()) == ([8] * 64, [22] * 64)


@pytest.mark.parametrize(("target", "wave"), WAVES.items())
def test_a_wave_comes_together_after_a_loop(probe, target, wave):
    inside, after, swapped = probe(target, "diverges")[:3]
    assert inside.tolist() == [n * wave // 4 for n in (0, 3, 5, 6)] * 16
    assert after.tolist() == [wave] * 64
    assert swapped.tolist() == [0] * 4 + (inside[:4] + 7).tolist() + [0] * 56


@pytest.mark.parametrize("target", WAVES)
def test_narrow_floats_round_as_torch_does(probe, target):
    x = torch.randn(128, generator=torch.Generator().manual_seed(0)) * torch.logspace(-9, 6, 128)
    x[:6] = torch.tensor([65519.9, 65520, -0.0, 1 + 2**-11, 1 + 3 * 2**-8, 3 * 2**-25])
    half, bfloat, widened = probe(target, "narrows", x).view(4, 128)[:3]
    assert torch.equal(half, x.half().view(torch.uint16).long())
    assert torch.equal(bfloat, x.bfloat16().view(torch.uint16).long())
    assert torch.equal(widened, x.half().float().view(torch.int32).long())


def test_a_target_runs_with_its_own_arguments_while_another_is_out_of_date(tmp_path):
    def build(parameters, args, *options):
        (tmp_path / "k.cu").write_text(
            f'extern "C" __global__ void k({parameters}) {{ *out = n; }}'
        )
        how = "{toolchain: cuda, source: 'k.cu:k', grid: 1, block: 1}"
        kernels = f"kernels: {{k: {{args: {{{args}}}, builds: {how}}}}}"
        (tmp_path / "m.yaml").write_text(f"library: stale\ntargets: [sm90, gfx950]\n{kernels}")
        command = [sys.executable, "-m", "precast_aot", "build", "m.yaml", "-o", "out", *options]
        subprocess.run(command, cwd=tmp_path, check=True)

    build("int n, int* out", "n: i32, out: i32*")
    build("int* out, int n", "out: i32*, n: i32", "--target", "sm90")
    out = torch.zeros(1, dtype=torch.int32)
    with simulate("sm90", matrix=tmp_path / "m.yaml"):
        precast.load(tmp_path / "out").kernel("k")(out, 5)
    assert out.item() == 5
