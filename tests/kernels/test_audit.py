"""What the shipped binaries hold: the instructions they exist for, lean loops, and no spills."""

import re
from dataclasses import dataclass, field

import pytest

import precast
from precast._format.occupancy import blocks_per_sm
from precast_aot.inspection.disassembly import disassemble
from precast_aot.inspection.hostcall import needing_hostcall
from precast_aot.inspection.loops import main_loop, mma_loops
from precast_aot.matrix.reader import read_matrix
from precast_aot.release.verify import manifest_problems
from precast_kernels._host.binaries import library
from tests.support.paths import ROOT

TARGETS = ["sm90", "sm100", "sm103", "sm120", "gfx950"]
NATIVE_FP4 = {"sm100": "UTCOMMA", "sm103": "UTCOMMA", "sm120": r"OMMA\.SF\S*E2M1"}


@dataclass
class LoopLimit:
    """The most instructions that one config's main loop may have, as `inspect --loops` counts.

    With `per_k`, the count is for that much of K, and the config's TILE_K is one turn of the loop.
    `banned` matches opcodes that the loop must not hold, and `needed` some that it must.
    """

    target: str
    kernel: str
    config: str | None
    at_most: int
    axes: dict = field(default_factory=dict)
    per_k: int | None = None
    min_blocks_per_sm: int = 1
    needed: tuple[str, ...] = ()
    banned: str | None = None

    def __str__(self):
        return "-".join(map(str, [self.target, self.kernel, self.config, *self.axes.values()]))


BYTEWISE_LOAD = r"LDG\S*\.[US]8|(global|buffer)_load_[us]byte"
BF16 = {"dtype": "bf16"}

# Values come by TMA, and scales as words. On sm100 they reach tensor memory without registers.
BLACKWELL_GEMM = {"axes": BF16, "per_k": 256, "banned": BYTEWISE_LOAD}
SM100_PACKED_GEMM = {**BLACKWELL_GEMM, "needed": ("UTMALDG", "UTCCP")}
BLACKWELL_FUSED_GEMM = {**BLACKWELL_GEMM, "needed": ("UTMALDG", r"F2FP\S*E2M1")}
GFX950_GEMM = {"axes": BF16, "banned": BYTEWISE_LOAD}

GEMM_LOOP_LIMITS = [
    LoopLimit("sm100", "nvfp4_gemm", "128x128", at_most=200, **SM100_PACKED_GEMM),
    LoopLimit("sm103", "nvfp4_gemm", "128x128", at_most=200, **SM100_PACKED_GEMM),
    LoopLimit("sm120", "nvfp4_gemm", "128x128", at_most=200, needed=("UTMALDG",), **BLACKWELL_GEMM),
    LoopLimit("sm100", "mxfp4_gemm_prequant", "128x128", at_most=200, **SM100_PACKED_GEMM),
    LoopLimit("sm100", "mxfp4_gemm", "64x128", at_most=700, **BLACKWELL_FUSED_GEMM),
    LoopLimit("sm120", "mxfp4_gemm", "64x128", at_most=700, **BLACKWELL_FUSED_GEMM),
    LoopLimit(
        "gfx950",
        "mxfp4_gemm",
        "32x128",
        at_most=250,
        needed=("v_cvt_scalef32_pk_fp4",),
        **GFX950_GEMM,
    ),
    LoopLimit(
        "gfx950",
        "nvfp4_gemm",
        "128x128",
        at_most=280,
        needed=("v_cvt_scalef32_pk_f16_fp4",),
        **GFX950_GEMM,
    ),
]

ALIGNED = {"alignment": 16}
ATTENTION_LOOP_LIMITS = [
    LoopLimit("sm100", "sol_attention", None, 350, ALIGNED, needed=("UTMALDG",), banned="LDG"),
    LoopLimit("sm103", "sol_attention", None, 350, ALIGNED, needed=("UTMALDG",), banned="LDG"),
    # A block is four waves, so two blocks are two waves on each SIMD.
    LoopLimit("gfx950", "sol_attention", None, 300, ALIGNED, min_blocks_per_sm=2),
]


def manifest(target):
    return next(m for m in library().manifests if m.target.name == target)


def records(target, *prefixes):
    """Returns the records of the kernels whose names start so, all disassembled in one go."""
    found = [record for record in manifest(target).records() if record.kernel.startswith(prefixes)]
    assert found
    disassemble(found)
    return found


def listing(record):
    """Returns a record's code as text, an instruction a line. An hsaco's has only mnemonics."""
    (code,) = disassemble([record])
    return "\n".join(f"{instruction.opcode} {instruction.operands}" for instruction in code)


def has_fp4_mfma(record):
    """`v_mfma_scale` is a `v_mfma_ld_scale` word pair, then an f8f6f4 MFMA with format 4 twice."""
    content = record.binary.read()
    words = memoryview(content)[: len(content) // 4 * 4].cast("I")
    return any(
        words[i] >> 16 == 0xD3AC
        and words[i + 2] >> 16 in (0xD3AD, 0xD3AE)
        and (words[i + 2] >> 8 & 7, words[i + 3] >> 29) == (4, 4)
        for i in range(len(words) - 3)
    )


@pytest.mark.parametrize("target", TARGETS)
def test_every_cell_is_there_and_sound_and_none_spills(target):
    assert manifest(target).header.missing == ()
    assert [*manifest_problems(manifest(target))] == []
    assert [str(r) for r in manifest(target).records() if r.resources.spills] == []


def test_the_matrix_has_the_distributions_version():
    assert read_matrix(ROOT / "build_matrix.yaml").version == precast.__version__


@pytest.mark.parametrize("target", NATIVE_FP4)
def test_the_indexer_uses_blackwells_fp4_tensor_cores(target):
    for record in records(target, "fp4_indexer"):
        code = listing(record)
        assert re.search(NATIVE_FP4[target], code), record
        assert bool(re.search(r"LDTM\.STAT\S*MAX", code)) == (target == "sm103"), record


@pytest.mark.parametrize("target", ["sm100", "sm103", "sm120", "gfx950"])
def test_the_indexers_loop_over_whole_pages_loads_in_bulk(target):
    for record in records(target, "fp4_indexer"):
        (code,) = disassemble([record])
        unmasked_loop = min(mma_loops(code), key=lambda loop: len(loop.instructions))
        opcodes = [instruction.opcode for instruction in unmasked_loop.instructions]
        assert not any(re.match(BYTEWISE_LOAD, opcode) for opcode in opcodes), record
        uses_tma = any(opcode.startswith("UTMALDG") for opcode in opcodes)
        assert uses_tma == (target in ("sm100", "sm103")), record


def test_two_blocks_of_the_indexer_fit_an_sm120():
    assert [str(r) for r in records("sm120", "fp4_indexer") if blocks_per_sm(r) < 2] == []


@pytest.mark.parametrize("target", ["sm90", "sm120"])
def test_attentions_cute_kernels_fit_as_many_blocks_as_they_are_compiled_for(target):
    found = [r for r in records(target, "fp4_indexer", "index_", "sol_") if r.toolchain == "cute"]
    assert found
    assert [str(r) for r in found if blocks_per_sm(r) < r.constants["CTAS_PER_SM"]] == []


def test_no_hsaco_needs_a_hostcall_buffer():
    assert needing_hostcall(list(manifest("gfx950").records())) == []


def test_the_indexer_uses_the_scaled_mfma_for_mxfp4_and_hardware_conversion_for_nvfp4():
    for record in records("gfx950", "fp4_indexer"):
        is_mxfp4 = record.axes["fp4_format"] == "mxfp4"
        assert has_fp4_mfma(record) == is_mxfp4, record
        assert ("v_cvt_scalef32_pk_f16_fp4" in listing(record)) != is_mxfp4, record


def test_the_indexer_uses_hoppers_tensor_cores():
    for record in records("sm90", "fp4_indexer_prefill", "fp4_indexer_decode"):
        assert ("HGMMA" if record.constants["TILE_M"] >= 64 else "HMMA") in listing(record), record


def test_the_fp8_indexer_uses_hoppers_fp8_tensor_cores():
    for record in records("sm90", "fp4_indexer_fp8"):
        assert re.search(r"QGMMA\S*E5M2", listing(record)), record


@pytest.mark.parametrize("target", TARGETS)
def test_attention_on_a_paged_or_padded_input_has_mmas_and_loads_in_bulk(target):
    found = records(target, "sparse_attn_decode", "sparse_attn_by_query", "sol_attention_padded")
    for record, code in zip(found, disassemble(found), strict=True):
        loops = [[i.opcode for i in loop.instructions] for loop in mma_loops(code)]
        assert loops, record
        uses_tma = target != "gfx950"
        for opcodes in loops:
            assert not any(re.match(BYTEWISE_LOAD, opcode) for opcode in opcodes), record
            if record.toolchain == "cute":  # a warp of its own loads, outside that loop
                assert "UTMALDG" in listing(record), record
            else:
                assert any("UTMALDG" in opcode for opcode in opcodes) == uses_tma, record


@pytest.mark.parametrize(("target", "mma"), [("sm90", "HG?MMA"), *NATIVE_FP4.items()])
def test_the_gemms_use_the_tensor_cores(target, mma):
    for record in records(target, "mxfp4_gemm", "nvfp4_gemm"):
        assert re.search(mma, listing(record)), record


@pytest.mark.parametrize("target", [*NATIVE_FP4, "gfx950"])
def test_only_a_gemm_for_oddly_strided_scales_loads_bytes(target):
    gemms = records(target, "mxfp4_gemm", "nvfp4_gemm")
    for record, code in zip(gemms, disassemble(gemms), strict=True):
        opcodes = [instruction.opcode for instruction in main_loop(code).instructions]
        loads_bytes = any(re.match(BYTEWISE_LOAD, opcode) for opcode in opcodes)
        assert loads_bytes == record.config.endswith("_bytes"), record
        assert target == "gfx950" or any("UTMALDG" in opcode for opcode in opcodes), record


@pytest.mark.parametrize(
    ("target", "needed"),
    [
        ("sm100", ("UTCHMMA", "UTMALDG", r"F2FP\S*E2M1")),
        ("sm103", ("UTCHMMA", "UTMALDG", r"F2FP\S*E2M1")),
        ("sm120", ("HMMA", "UTMALDG", r"F2FP\S*E2M1")),
        ("gfx950", ("v_mfma", r"v_cvt_scalef32_pk_b?f16_fp4")),
    ],
)
def test_fp4_linear_converts_in_hardware_and_loads_no_bytes(target, needed):
    gemms = [record for record in manifest(target).records() if record.kernel == "fp4_linear"]
    assert gemms
    for record, code in zip(gemms, disassemble(gemms), strict=True):
        opcodes = "\n".join(instruction.opcode for instruction in main_loop(code).instructions)
        assert [pattern for pattern in needed if not re.search(pattern, opcodes)] == [], record
        assert not re.search(BYTEWISE_LOAD, opcodes), record


def test_hoppers_wgmmas_run_side_by_side():
    """Short of registers, ptxas makes each wait for the one before, and says so only in a note."""
    found = [record for record in records("sm90", "") if record.toolchain == "cute"]
    codes = {record: code for record in found if "GMMA" in (code := listing(record))}
    assert {"mxfp4_gemm", "fp4_linear", "sparse_attn_by_key"} <= {r.kernel for r in codes}
    for record, code in codes.items():
        assert code.count("GMMA") >= 4 * len(re.findall(r"GMMA.*gsb0", code)), record


def test_hoppers_wgmma_gemms_load_by_tma():
    gemms = records("sm90", "mxfp4_gemm", "nvfp4_gemm", "fp4_linear")
    codes = {record: code for record in gemms if "HGMMA" in (code := listing(record))}
    assert codes
    assert [str(record) for record, code in codes.items() if "UTMALDG" not in code] == []


def test_a_kernel_that_starts_early_reads_no_global_memory_before_it_waits():
    for record in records("sm90", "fp4_linear", "sparse_attn_decode"):
        before, wait, _ = listing(record).partition("ACQBULK")
        assert wait and not re.search(r"^(LDG|UTMALDG|UBLKCP)", before, re.M), record


@pytest.mark.parametrize("target", ["sm90", *NATIVE_FP4])
def test_the_gemv_has_dp4a_and_16_byte_loads(target):
    found = records(target, "nvfp4_gemv")
    assert len(found) == 2
    for record in found:
        assert re.search(r"LDG\S*\.128.*IDP\.4A", listing(record), re.S), record


def test_the_hip_gemm_has_the_scaled_mfma_and_16_byte_loads():
    for record in records("gfx950", "mxfp4_gemm"):
        assert record.toolchain == "hip"
        assert has_fp4_mfma(record), record
        assert "global_load_dwordx4" in listing(record), record


@pytest.mark.parametrize(("target", "mma"), [("sm90", "HGMMA"), ("sm120", "HMMA.16816")])
def test_sol_attn_loads_by_tma(target, mma):
    code = listing(library().select("sol_attention", target, alignment=16).require())
    assert "UTMALDG" in code
    assert mma in code


@pytest.mark.parametrize("kernel", ["sol_attention", "sol_attention_padded"])
def test_sol_attns_producer_finds_its_blocks_in_uniform_registers(kernel):
    """Small edits to the consumers make ptxas use vector registers, which costs 2% on Hopper."""
    assert "UFLO" in listing(library().select(kernel, "sm90", alignment=16).require())


@pytest.mark.parametrize("limit", GEMM_LOOP_LIMITS + ATTENTION_LOOP_LIMITS, ids=str)
def test_a_main_loop_stays_within_its_limit(limit):
    selection = library().select(limit.kernel, limit.target, config=limit.config, **limit.axes)
    record = selection.require()
    (code,) = disassemble([record])
    opcodes = [instruction.opcode for instruction in main_loop(code).instructions]
    turns = limit.per_k / record.constants["TILE_K"] if limit.per_k else 1
    assert len(opcodes) * turns <= limit.at_most
    assert blocks_per_sm(record) >= limit.min_blocks_per_sm
    for pattern in limit.needed:
        assert any(re.match(pattern, opcode) for opcode in opcodes), pattern
    assert [opcode for opcode in opcodes if limit.banned and re.match(limit.banned, opcode)] == []
