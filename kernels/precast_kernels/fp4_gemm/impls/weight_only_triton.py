"""The GEMM of 16-bit activations and FP4 weights in Triton, dense or grouped by expert.

As in dot_scaled_triton.py, a program computes a transposed tile over its share of K. It dequantizes
the weights in registers, for the 16-bit MMA. Values come by TMA where the matrix makes them
descriptors, and otherwise through pointers. fp4_layers/kernels.yaml explains the arguments.

`codes` is `[experts, pairs of rows, 2, bytes]`. With an activation, its strides make each pair a
gate row and its up row, wherever the checkpoint has them. `scales` is `[experts, words, 4 · rows]`:
each word has four neighbouring scales of a row, so a k-tile's words are read in whole cache lines.
"""

import triton
import triton.language as tl

from precast_kernels.device.dequantize_triton import dequantize
from precast_kernels.device.fp4_triton import bytes_of_words, has_amd_fp4_cvt
from precast_kernels.fp4_gemm.impls.dot_scaled_triton import k_tiles_of_split

SWIGLU = tl.constexpr(1)  # the numbers of `activation`. 0 is none.
SWIGLU_OAI = tl.constexpr(2)

_BAND_TILES = tl.constexpr(8)


@triton.jit
def gemm(
    x: tl.tensor_descriptor | tl.tensor,
    codes: tl.tensor_descriptor | tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    bias_f32: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    m_tiles: tl.tensor,
    activation: tl.tensor,
    split_k: tl.tensor,
    sms: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    scale_rows: tl.tensor,
    stride_xm: tl.tensor,
    stride_c0: tl.tensor,
    stride_c1: tl.tensor,
    stride_c2: tl.tensor,
    FP4_FORMAT: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """Only a dense GEMM with no activation may split K, since `reduce_split_k` just adds."""
    m_tile, n_tile, split_index = _find_tile(m_tiles, tl.cdiv(n, TILE_N), split_k)
    expert, first_m, end_m = _rows_of_tile(tiles, m_tile, m, TILE_M)
    if first_m == end_m:
        return
    first_n = n_tile * TILE_N
    # A row past the end reads the last one, and its result is dropped.
    tile_row = tl.minimum(first_n + tl.arange(0, TILE_N), n - 1)
    row = tl.where(activation == SWIGLU, tile_row // 2 + tile_row % 2 * (n // 2), tile_row)
    scale_words = scales.to(tl.pointer_type(tl.uint32)) + expert.to(tl.int64) * scale_rows * n
    code_offsets = expert * stride_c0 + tile_row // 2 * stride_c1 + tile_row % 2 * stride_c2

    acc = tl.zeros((TILE_N, TILE_M), tl.float32)
    k_begin, k_end = k_tiles_of_split(k, split_index, split_k, TILE_K)
    for k_tile in range(k_begin, k_end):
        if isinstance(x, tl.tensor):
            x_tile = _load_x(x, first_m, end_m, k_tile, k, stride_xm, TILE_M, TILE_K)
            code_tile = _load_codes(codes, code_offsets, k_tile, k, TILE_K)
        else:
            x_tile = x.load([first_m, k_tile * TILE_K])
            code_tile = codes.load([expert, first_n // 2, 0, k_tile * (TILE_K // 2)])
            code_tile = code_tile.reshape(TILE_N, TILE_K // 2)
        scale_tile = _load_scales(scale_words, row, n, k_tile, FP4_FORMAT, TILE_K)
        acc = _dot(code_tile, scale_tile, x_tile, acc, FP4_FORMAT)

    at = expert.to(tl.int64) * n + row
    row_bias = _optional(bias, at, split_index == 0) + _optional(bias_f32, at, split_index == 0)
    result = acc * tl.load(row_scales + at)[:, None] + row_bias[:, None]
    if activation != 0:
        _store(out, _activated(result, activation), first_m, end_m, first_n // 2, n // 2)
    elif split_k == 1:
        _store(out, result, first_m, end_m, first_n, n)
    else:
        _store(partials + split_index.to(tl.int64) * m * n, result, first_m, end_m, first_n, n)


@triton.jit
def dequantize_weight(
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """Writes one MXFP4 matrix in bf16."""
    k_tiles = tl.cdiv(k, TILE_K)
    first_n, k_tile = tl.program_id(0) // k_tiles * TILE_N, tl.program_id(0) % k_tiles
    row = tl.minimum(first_n + tl.arange(0, TILE_N), n - 1)  # the last is written more than once
    code_tile = _load_codes(codes, row.to(tl.int64) * (k // 2), k_tile, k, TILE_K)
    scale_words = scales.to(tl.pointer_type(tl.uint32))
    scale_tile = _load_scales(scale_words, row, n, k_tile, "mxfp4", TILE_K)
    values = dequantize(code_tile, scale_tile, "mxfp4", tl.bfloat16)
    values = values.to(tl.float32) * tl.load(row_scales + row)[:, None]
    column = k_tile * TILE_K + tl.arange(0, TILE_K)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * k + column, values.to(tl.bfloat16), column < k)


@triton.jit
def _find_tile(m_tiles: tl.tensor, n_tiles: tl.tensor, split_k: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the program's tile along M and along N, and its split index.

    Programs go through bands of a few tiles along M, so that what they share stays in L2.
    """
    tile, split_index = tl.program_id(0) // split_k, tl.program_id(0) % split_k
    band_start = tile // (_BAND_TILES * n_tiles) * _BAND_TILES
    band_tiles, in_band = tl.minimum(m_tiles - band_start, _BAND_TILES), tile - band_start * n_tiles
    return band_start + in_band % band_tiles, in_band // band_tiles, split_index


@triton.jit
def _rows_of_tile(
    tiles: tl.tensor, m_tile: tl.tensor, m: tl.tensor, TILE_M: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns a tile's expert, its first row of `x`, and the row after its last."""
    is_grouped, entry = tiles.to(tl.int64) != 0, tiles + 4 * m_tile
    first_m = tl.load(entry + 1, is_grouped, other=m_tile * TILE_M)
    rows = tl.load(entry + 2, is_grouped, other=tl.minimum(m - m_tile * TILE_M, TILE_M))
    return tl.load(entry, is_grouped, other=0), first_m, first_m + rows


@triton.jit
def _load_x(
    x: tl.tensor,
    first_m: tl.tensor,
    end_m: tl.tensor,
    k_tile: tl.tensor,
    k: tl.tensor,
    stride_xm: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """Returns a tile with zeros past the end of K."""
    row = tl.minimum(first_m + tl.arange(0, TILE_M), end_m - 1)[:, None]
    column = k_tile * TILE_K + tl.arange(0, TILE_K)[None, :]
    return tl.load(x + row * stride_xm + column, column < k, other=0.0)


@triton.jit
def _load_codes(
    codes: tl.tensor, row_offsets: tl.tensor, k_tile: tl.tensor, k: tl.tensor, TILE_K: tl.constexpr
) -> tl.tensor:
    """Returns a tile of words, with zeros past the end of K. The offsets are in bytes."""
    rows = (codes + row_offsets[:, None]).to(tl.pointer_type(tl.uint32))
    word = k_tile * (TILE_K // 8) + tl.arange(0, TILE_K // 8)[None, :]
    return tl.load(rows + word, word < k // 8, other=0)


@triton.jit
def _load_scales(
    words: tl.tensor,
    row: tl.tensor,
    n: tl.tensor,
    k_tile: tl.tensor,
    FP4_FORMAT: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """Returns a k-tile's scale bytes of these rows. Their padding covers the last k-tile."""
    WORDS: tl.constexpr = TILE_K // (128 if FP4_FORMAT == "mxfp4" else 64)
    word = k_tile * WORDS + tl.arange(0, WORDS)[None, :]
    return bytes_of_words(tl.load(words + row[:, None] + word * n))


@triton.jit
def _dot(
    codes: tl.tensor, scales: tl.tensor, x: tl.tensor, acc: tl.tensor, FP4_FORMAT: tl.constexpr
) -> tl.tensor:
    """Returns `acc + weights · xᵀ`."""
    if has_amd_fp4_cvt() and FP4_FORMAT == "mxfp4":
        # Triton's conversion moves the codes through LDS, and ours the four times larger values.
        X_FORMAT: tl.constexpr = "bf16" if x.dtype == tl.bfloat16 else "fp16"
        packed = bytes_of_words(codes)
        result = tl.dot_scaled(packed, scales, "e2m1", x.T, None, X_FORMAT, acc, fast_math=True)
    else:
        result = tl.dot(dequantize(codes, scales, FP4_FORMAT, x.dtype), x.T, acc)
    return result


@triton.jit
def _optional(values: tl.tensor, at: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    """Returns these values in fp32, or zeros if the pointer is null."""
    return tl.load(values + at, is_wanted & (values.to(tl.int64) != 0), other=0.0).to(tl.float32)


@triton.jit
def _activated(tile: tl.tensor, activation: tl.tensor) -> tl.tensor:
    """Returns one row for each pair of a gate row and an up row."""
    gate, up = tile.reshape(tile.shape[0] // 2, 2, tile.shape[1]).permute(0, 2, 1).split()
    is_oai = activation == SWIGLU_OAI
    # By comparisons, which keep a NaN.
    gate = tl.where(is_oai & (gate > 7), 7.0, gate)
    up = tl.where(is_oai, tl.where(up > 7, 7.0, tl.where(up < -7, -7.0, up)) + 1, up)
    return up * gate * tl.sigmoid(gate * tl.where(is_oai, 1.702, 1.0))


@triton.jit
def _store(
    out: tl.tensor,
    tile: tl.tensor,
    first_m: tl.tensor,
    end_m: tl.tensor,
    first_n: tl.tensor,
    n: tl.tensor,
) -> None:
    """Stores a transposed tile in a row-major matrix of `n` columns."""
    row, column = tl.arange(0, tile.shape[1])[None, :], tl.arange(0, tile.shape[0])[:, None]
    start = out + first_m.to(tl.int64) * n + first_n
    inside = (row < end_m - first_m) & (column < n - first_n)
    tl.store(start + (row * n + column), tile.to(out.dtype.element_ty), inside)
