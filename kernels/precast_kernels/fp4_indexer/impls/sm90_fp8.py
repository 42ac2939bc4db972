"""The MXFP4 indexer on Hopper's FP8 wgmma, which is twice as fast as bf16 and accumulates coarsely.

An E2M1 value times a power of two is an e5m2, but e5m2 has a narrow range. So each query, and each
*key set* of a page, is rescaled to put its largest scale at 2^13, and its *factor* undoes that. A
scale more than 2^26 below the largest is taken as 2^26 below it. A key set is the 32 keys that one
producer warp converts. Consumers take a maximum for each set, and then apply the two factors.

The pipeline is that of sm90_wgmma.py. A stage has a row of 128 bytes for each key, under the
128-byte swizzle, and then the four key sets' factors.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute, select_
from cutlass.cute.nvgpu import warpgroup

from precast_kernels.device import memory, ptx, softmax, tma, wgmma
from precast_kernels.device.pipeline import Pipeline, PipelineState
from precast_kernels.fp4_indexer.impls.sm90_base import HEAD_DIM, maximum, store_row_maxima
from precast_kernels.fp4_indexer.impls.sm90_persistent import PersistentWgmma
from precast_kernels.fp4_indexer.impls.sm90_scheduler import PAGE, Params, QueryRow
from precast_kernels.fp4_indexer.impls.sm90_wgmma import seen_dots

_KEY_BYTES = PAGE * HEAD_DIM
_KEY_SETS = 4
_TOP = 13  # 6 · 2^13 is the most that e5m2 holds
_RANGE = 26  # 0.5 · 2^(13 - 26) is its least normal number
_NAN_SCALE = 255
_MAGNITUDES = 0x77777777  # a word without its signs
_LEAST_FLOAT = 2.0**-149


class Queries(NamedTuple):
    """A lane's part of one M tile: wgmma's A operand, and its two rows' factors."""

    operand: cute.Tensor
    factors: list[Float32]


class Fp8Indexer(PersistentWgmma):
    """The kernel. Each of a row's four fragments is one wgmma's K."""

    def __init__(
        self,
        FORMAT: str,
        TILE_M: int,
        CTAS_PER_SM: int,
        CONSUMERS: int,
        STAGES: int,
        PRODUCER_REGISTERS: int,
    ) -> None:
        super().__init__(FORMAT, TILE_M, CTAS_PER_SM, CONSUMERS, STAGES, PRODUCER_REGISTERS)
        self.pipeline = Pipeline(STAGES, _KEY_BYTES + 1024)  # the swizzle needs that alignment

    def store_keys(self, registers: cute.Tensor, stage: Int32, keys_seen: Int32) -> None:
        """Converts what `load_keys` loaded into a stage.

        Fragment f has the first halves of its words in vector 2f, and the second in the next. Keys
        that no row sees may have any scale, as may zeros, and so have no say in the factor.
        """
        thread = cute.arch.thread_idx()[0]
        key, fragment = thread // 4, thread % 4
        scales = [_scale_of(registers[quarter, 4], fragment) for quarter in range(4)]
        counts = [
            (key + 32 * quarter < keys_seen) & _is_nonzero(registers[i, quarter] for i in range(4))
            for quarter in range(4)
        ]
        own = _largest(scales, counts)
        largest = Int32(cute.arch.warp_redux_sync(own, "max"))
        for quarter, scale in enumerate(scales):
            table = _e5m2_table(scale, largest)
            halves = [_to_e5m2(registers[word, quarter], table) for word in range(4)]
            for half, vector in enumerate(zip(*halves, strict=True)):
                address = stage + tma.swizzled_offset(key, 2 * fragment + half)
                memory.store_shared_v4(address + quarter * 32 * tma.SWIZZLE_BYTES, vector)
        _store_factor(stage + _KEY_BYTES + 4 * (thread // 32), _factor(largest))

    def load_queries(self, params: Params, rows: Sequence[QueryRow]) -> Queries:
        """Returns the rows as e5m2. Lane t of a row's four holds word t of each fragment."""
        operand, factors = cute.make_rmem_tensor(HEAD_DIM // 8, Uint32), []
        for i, row in enumerate(rows):
            words = cute.make_tensor(self.query_words(params, row) + cute.arch.lane_idx() % 4, 16)
            scale_word = self.load_query_scales(params, row, 0)
            scales = [_scale_of(scale_word, fragment) for fragment in range(4)]
            own_words = [words[4 * fragment] for fragment in range(4)]
            largest = _largest(scales, [_is_nonzero([word]) for word in own_words])
            for distance in (1, 2):
                largest = cutlass.max(largest, cute.arch.shuffle_sync_bfly(largest, distance))
            for fragment, scale in enumerate(scales):
                first, second = _to_e5m2(own_words[fragment], _e5m2_table(scale, largest))
                operand[4 * fragment + i], operand[4 * fragment + 2 + i] = first, second
            factors.append(_factor(largest))
        return Queries(operand, factors)

    def score_page(
        self,
        params: Params,
        page: Int32,
        smem: Int32,
        state: PipelineState,
        rows: Sequence[Sequence[QueryRow]],
        queries: Sequence[Queries],
        *,
        is_masked: bool,
    ) -> None:
        self.pipeline.consumer_wait(smem, state)
        stage = self.pipeline.buffer(smem, state)
        key_factors = memory.load_shared_v4(stage + _KEY_BYTES, Float32)
        for m_tile in range(self.m_tiles):
            dots = _qk_gemm(queries[m_tile].operand, stage)
            if m_tile == self.m_tiles - 1:
                self.pipeline.consumer_release(smem, state)
            max_0, max_1 = (
                _lane_maximum(seen_dots(dots, i, row, page, is_masked), factor, key_factors)
                for i, (row, factor) in enumerate(
                    zip(rows[m_tile], queries[m_tile].factors, strict=True)
                )
            )
            store_row_maxima(params, rows[m_tile], page, max_0, max_1)


def _qk_gemm(q: cute.Tensor, stage: Int32) -> cute.Tensor:
    dots = cute.make_rmem_tensor(PAGE // 2, Float32)
    descriptor = wgmma.smem_descriptor(
        stage, leading_bytes=16, stride_bytes=8 * tma.SWIZZLE_BYTES, swizzled=True
    )
    warpgroup.fence()
    for k in range(4):
        fragment = [q[4 * k + i] for i in range(4)]
        wgmma.mma(dots, fragment, descriptor + 2 * k, "e5m2", accumulate=k > 0)
    warpgroup.commit_group()
    warpgroup.wait_group(0)
    wgmma.fence_operand(dots)
    return dots


def _lane_maximum(
    dots: Sequence[Float32], query_factor: Float32, key_factors: Sequence[Float32]
) -> Float32:
    """Returns the largest of a lane's part of a row, whose pairs of keys take the sets in turn."""
    maxima = []
    for key_set, key_factor in enumerate(key_factors):
        members = [dot for i, dot in enumerate(dots) if i // 2 % _KEY_SETS == key_set]
        # The product must not underflow to zero, which would turn a masked −inf into NaN.
        code = "fma.rn.f32 $0, $1, $2, $3;"
        (factor,) = ptx.asm(code, [Float32], query_factor, key_factor, Float32(_LEAST_FLOAT))
        maxima.append(softmax.reduce_tree(members, maximum) * factor)
    return softmax.reduce_tree(maxima, maximum)


def _scale_of(scales: Uint32, fragment: int | Int32) -> Int32:
    return Int32(cute.arch.prmt(scales, 0, 0x4440 + fragment))


def _is_nonzero(words: Iterable[Uint32]) -> Boolean:
    return functools.reduce(operator.or_, words) & _MAGNITUDES != 0


def _largest(scales: Sequence[Int32], counts: Sequence[Boolean]) -> Int32:
    """Returns the largest of the scale bytes that count and are not NaN, or else 0."""
    candidates = [
        Int32(select_((scale != _NAN_SCALE) & is_counted, scale, 0))
        for scale, is_counted in zip(scales, counts, strict=True)
    ]
    return functools.reduce(cutlass.max, candidates)


def _factor(largest: Int32) -> Float32:
    """Returns what undoes the rescaling. It may be subnormal, and is 0 for the scale byte 0."""
    return (largest << 23).bitcast(Float32) * 2.0**-_TOP


@cute.jit
def _store_factor(address: Int32, factor: Float32) -> None:
    if cute.arch.lane_idx() == 0:
        memory.store_shared(address, factor, "f32")


def _e5m2_table(scale: Int32, largest: Int32) -> tuple[Uint32, Uint32]:
    """Returns the e5m2 bytes of the eight E2M1 magnitudes under a scale: all NaN if that is."""
    exponent = Uint32(cutlass.max(scale - largest, -_RANGE) + _TOP + 14)  # of 0.5, with its bias
    halves = exponent * 0x04040400 + 0x06040000, exponent * 0x04040404 + 0x0E0C0A08
    low, high = (Uint32(select_(scale == _NAN_SCALE, Uint32(0x7F7F7F7F), half)) for half in halves)
    return low, high


def _to_e5m2(word: Uint32, table: tuple[Uint32, Uint32]) -> tuple[Uint32, Uint32]:
    """Returns a word's first four values, and its last four."""
    magnitudes = word & _MAGNITUDES
    first, second = (
        # A selector of 8 or more makes `prmt` fill a byte with the sign of the byte that it names.
        Uint32(cute.arch.prmt(*table, magnitudes >> shift))
        | Uint32(cute.arch.prmt(word << 4, word, signs)) & Uint32(0x80808080)
        for shift, signs in ((0, 0xD9C8), (16, 0xFBEA))
    )
    return first, second
