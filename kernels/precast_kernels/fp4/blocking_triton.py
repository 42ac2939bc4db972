"""Plain scales to blocked ones. A program writes TILES whole tiles, padding included."""

import triton
import triton.language as tl


@triton.jit
def blocked_offset(
    plane: tl.tensor, row: tl.tensor, group: tl.tensor, row_tiles: tl.tensor,
    group_tiles: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Where a scale lies in the blocked layout."""
    tile = (plane.to(tl.int64) * row_tiles + row // 128) * group_tiles + group // 4
    return tile * 512 + (row % 32 * 16 + row % 128 // 32 * 4 + group % 4)


@triton.jit
def block_scales(
    scales: tl.tensor, blocked: tl.tensor, planes: tl.tensor, rows: tl.tensor, groups: tl.tensor,
    plane_stride: tl.tensor, row_stride: tl.tensor, group_stride: tl.tensor, TILES: tl.constexpr,
) -> None:  # fmt: skip
    row_tiles, group_tiles = tl.cdiv(rows, 128), tl.cdiv(groups, 4)
    tile = tl.program_id(0) * TILES + tl.arange(0, TILES)[:, None]
    byte = tl.arange(0, 512)[None, :]
    plane = tile // group_tiles // row_tiles
    row = tile // group_tiles % row_tiles * 128 + byte % 16 // 4 * 32 + byte // 16
    group = tile % group_tiles * 4 + byte % 4
    source = scales + plane * plane_stride + row * row_stride + group * group_stride
    value = tl.load(source, (plane < planes) & (row < rows) & (group < groups), other=0)
    tl.store(blocked + tile.to(tl.int64) * 512 + byte, value, plane < planes)
