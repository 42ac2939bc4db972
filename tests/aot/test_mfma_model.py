"""The simulator's model of gfx950's scaled MFMA, against a plain matrix product."""

from pathlib import Path

import pytest
import torch

import precast
from precast_aot import simulate
from precast_kernels.fp4.samples import random_fp4
from precast_kernels.fp4_gemm.reference import mxfp4_gemm_prequant

MATRIX = """
library: mfma
targets: gfx950
kernels:
  mfma:
    args: {{a: i32*, b: i32*, scales: i32*, total: f32*}}
    builds: {{toolchain: hip, source: "{}:mfma<{}>", grid: 1, block: 64}}
"""


@pytest.mark.parametrize("side", [16, 32])
def test_each_lane_holds_what_the_instruction_says(side, precast_command, tmp_path):
    (tmp_path / "m.yaml").write_text(MATRIX.format(Path(__file__).with_name("mfma.hip"), side))
    precast_command("build", "m.yaml", "-o", "out")
    generator = torch.Generator().manual_seed(side)
    (a, a_scale), (b, b_scale) = (
        random_fp4((side, 2048 // side), "mxfp4", generator) for _ in "ab"
    )
    lane = torch.arange(64)
    row, group = lane % side, lane // side
    # The upper half of an operand and the other two bytes of the scales must be ignored.
    operands, scales = torch.full((2, 64, 32), 255).byte(), torch.full((64, 4), 255).byte()
    for i, (values, scale) in enumerate(((a, a_scale), (b, b_scale))):
        operands[i, :, :16] = values.view(side, -1, 16)[row, group]
        scales[:, 2 * i + 1] = scale.view(torch.uint8)[row, group]
    total = torch.ones(64, side * side // 64)
    with simulate("gfx950", matrix="m.yaml"):
        precast.load(tmp_path / "out").kernel("mfma")(
            *operands.view(torch.int32), scales.view(torch.int32), total
        )
    v = torch.arange(total.shape[1])
    result_row = 8 * (v // 4) + 4 * group[:, None] + v % 4
    expected = 1 + mxfp4_gemm_prequant(a, a_scale, b, b_scale)[result_row, row[:, None]]
    assert torch.equal(total, expected.float())
