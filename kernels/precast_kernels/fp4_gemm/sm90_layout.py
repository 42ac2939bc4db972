"""Packs FP4 weights in the order that Hopper's weight-only GEMM reads them, and unpacks them.

A matrix becomes `[k-tiles, row blocks, bytes]`, so any run of rows of one k-tile is a single copy.
A block is 32 rows by 128 of K: 64 bytes of codes for each row, and then each row's scales. N and K
are padded with zeros. impls/sm90_linear/weights.py reads this layout.

- A row's 64 bytes are 16 for each of the four lanes that hold it in a wgmma. Word j of lane t has
  the four pairs that start at k = 32j + 8i + 2t, with the bits where `_BIT_POSITIONS` puts them.
- Rows 2 and 3 of every four change places, so that lanes that read together hit different banks.
- An NVFP4 scale becomes an unsigned E5M3, the upper bits of an fp16, and so is never subnormal.
  Its sign goes to the codes.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from precast_kernels._host.arithmetic import cdiv
from precast_kernels.fp4.formats import NVFP4, get_format

BLOCK_ROWS, TILE_K = 32, 128

_CODE_BYTES = BLOCK_ROWS * TILE_K // 2  # in a block
_ROW_ORDER = [0, 1, 3, 2]

# For each pair, where a word has the four bits of its even value, from the lowest to the sign. The
# odd value's are 16 further round. A rotation takes each of the first three pairs to the sign and
# the lowest magnitude bits of two bf16s, and one multiply gathers the last from the gaps.
_BIT_POSITIONS = [(6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (3, 4, 0, 1)]


def pack(codes: Tensor, scales: Tensor, fp4_format: str) -> tuple[Tensor, Tensor]:
    """Returns the `codes` and `scales` that the kernel takes. The first holds the scales too.

    Args:
        codes: uint8 `[E, N, K/2]`.
        scales: Plain uint8 `[E, N, K/group]`, with no NaN. MXFP4's are at most 128.
        fp4_format: `"mxfp4"` or `"nvfp4"`.
    """
    experts, n, k_bytes = codes.shape
    block_bytes = _CODE_BYTES + BLOCK_ROWS * TILE_K // get_format(fp4_format).group
    blocks = codes.new_empty(experts, cdiv(2 * k_bytes, TILE_K), cdiv(n, BLOCK_ROWS), block_bytes)
    for expert in range(experts if blocks.numel() else 0):  # one at a time, to spare memory
        blocks[expert] = _pack_matrix(codes[expert], scales[expert], fp4_format)
    return blocks, codes.new_zeros(experts, 1, 16)


def unpack(codes: Tensor, scales: Tensor, n: int, k: int, fp4_format: str) -> tuple[Tensor, Tensor]:
    """Returns plain codes and scales that have the values of those that `pack` was given."""
    group = get_format(fp4_format).group
    plain_codes = codes.new_empty(len(codes), n, k // 2)
    plain_scales = codes.new_empty(len(codes), n, k // group)
    for expert, blocks in enumerate(codes if codes.numel() else []):
        words = _swap_rows(_from_blocks(blocks[..., :_CODE_BYTES])).view(torch.int32)
        plain_codes[expert] = _from_words(words)[:n, : k // 2]
        plain_scales[expert] = _from_blocks(blocks[..., _CODE_BYTES:])[:n, : k // group]
    if fp4_format == NVFP4.name:
        halves = (plain_scales.short() << 7).view(torch.float16)
        plain_scales = halves.to(NVFP4.scale_dtype).view(torch.uint8)
    return plain_codes, plain_scales


def _pack_matrix(codes: Tensor, scales: Tensor, fp4_format: str) -> Tensor:
    if fp4_format == NVFP4.name:
        codes, scales = _with_e5m3_scales(codes, scales)
    groups = TILE_K // get_format(fp4_format).group
    words = _to_words(_padded(codes, TILE_K // 2))
    code_blocks = _to_blocks(_swap_rows(words.view(torch.uint8)), TILE_K // 2)
    return torch.cat([code_blocks, _to_blocks(_padded(scales, groups), groups)], dim=2)


def _with_e5m3_scales(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Also clears the codes of a zero scale, which the kernel's bf16 factor can't express."""
    magnitudes = scales & 0x7F
    groups = codes.unflatten(1, (-1, NVFP4.group // 2)) ^ (scales >> 7)[..., None] * 0x88
    groups = groups.masked_fill((magnitudes == 0)[..., None], 0)
    halves = magnitudes.view(NVFP4.scale_dtype).half()
    return groups.flatten(1), (halves.view(torch.int16) >> 7).byte()


def _padded(matrix: Tensor, columns: int) -> Tensor:
    """Pads to whole blocks, which are `columns` wide."""
    return pad(matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % BLOCK_ROWS))


def _to_blocks(matrix: Tensor, columns: int) -> Tensor:
    k_tiles = matrix.unflatten(1, (-1, columns)).transpose(0, 1)
    return torch.unflatten(k_tiles, 1, (-1, BLOCK_ROWS)).flatten(2)


def _from_blocks(blocks: Tensor) -> Tensor:
    return torch.unflatten(blocks, 2, (BLOCK_ROWS, -1)).flatten(1, 2).transpose(0, 1).flatten(1)


def _swap_rows(matrix: Tensor) -> Tensor:
    """Applies `_ROW_ORDER`, which is its own inverse."""
    return torch.unflatten(matrix, 0, (-1, 4))[:, _ROW_ORDER].flatten(0, 1).contiguous()


def _byte_bit_positions(pair: int) -> list[int]:
    """Returns where a word has each bit of the byte that holds a pair."""
    return [(position + half) % 32 for half in (0, 16) for position in _BIT_POSITIONS[pair]]


def _to_words(codes: Tensor) -> Tensor:
    """Returns the int32 words of rows of whole k-tiles."""
    pairs = codes.unflatten(1, (-1, 4, 4, 4)).permute(3, 0, 1, 4, 2)  # pair, row, k-tile, t, j
    words = codes.new_zeros(pairs.shape[1:], dtype=torch.int32)
    every_byte = torch.arange(256, dtype=torch.int32, device=codes.device)
    for pair, its_bytes in enumerate(pairs):
        placed = torch.zeros_like(every_byte)
        for bit, position in enumerate(_byte_bit_positions(pair)):
            placed |= (every_byte >> bit & 1) << position
        words |= placed[its_bytes.int()]
    return words.flatten(1)


def _from_words(words: Tensor) -> Tensor:
    """Returns the codes that `_to_words` was given."""
    words = words.unflatten(1, (-1, 4, 4))
    pairs = words.new_zeros(4, *words.shape, dtype=torch.uint8)
    for pair, its_bytes in enumerate(pairs):
        for bit, position in enumerate(_byte_bit_positions(pair)):
            its_bytes |= (words >> position & 1).byte() << bit
    return pairs.permute(1, 2, 4, 0, 3).flatten(1)
