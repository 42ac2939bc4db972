"""A k-tile of x in shared memory, and how it gets there.

It lies as wgmma reads it: in *slabs* of 64 of K, each with a row of 128 bytes for every token. TMA
is slow to fill the rows past a tensor's end with zeros, and an expert has no use for the next one's
rows. So a partial tile is loaded in *strips* of 16 rows, and the rest of its stage stays as it was.
That reaches only sums that are never stored.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from precast_kernels.device import tma, wgmma
from precast_kernels.fp4_gemm.impls.sm90_linear.scheduler import WorkTile
from precast_kernels.fp4_gemm.impls.sm90_linear.weights import TILE_K

_SLAB_K = tma.SWIZZLE_BYTES // 2
_SLABS = TILE_K // _SLAB_K
_STRIP_ROWS = 16
_STRIP_BOX = (tma.SWIZZLE_BYTES, _STRIP_ROWS)


class TensorMaps(NamedTuple):
    """The two ways to load x."""

    tile: tma.TensorMap
    strip: Any  # a TensorMap, or None if a tile is one strip


class Activations:
    """The part of a stage that holds x, which is its first `size` bytes."""

    def __init__(self, tile_m: int) -> None:
        self.tile_m, self.tile_box = tile_m, (tma.SWIZZLE_BYTES, tile_m)
        self.slab_bytes = tile_m * tma.SWIZZLE_BYTES
        self.size = _SLABS * self.slab_bytes
        self.has_strips = tile_m > _STRIP_ROWS

    def make_tensor_maps(self, x: cute.Tensor) -> TensorMaps:
        """Describes x, in host code."""
        shape, strides = (2 * x.shape[1], x.shape[0]), (2 * x.stride[0],)
        tile = tma.make_tensor_map(x.iterator, shape, strides, self.tile_box)
        if not self.has_strips:
            return TensorMaps(tile, strip=None)
        return TensorMaps(tile, tma.make_tensor_map(x.iterator, shape, strides, _STRIP_BOX))

    def loaded_rows(self, work: WorkTile) -> Int32:
        """Returns how many rows `load` brings."""
        if not self.has_strips:
            return Int32(self.tile_m)
        return work.rows + _STRIP_ROWS - 1 & -_STRIP_ROWS

    def loaded_bytes(self, work: WorkTile) -> Int32:
        """Returns how many bytes `load` brings."""
        return self.loaded_rows(work) * (2 * TILE_K)

    @cute.jit
    def load(
        self, maps: TensorMaps, work: WorkTile, k_tile: Int32, stage: Int32, full: cute.Pointer
    ) -> None:
        """Starts loading a k-tile. A whole warp calls this."""
        rows = self.loaded_rows(work)
        if rows == self.tile_m:
            self._load_slabs(maps.tile, self.tile_box, work.first_row, k_tile, stage, full)
        elif cutlass.const_expr(self.has_strips):
            for row in cutlass.range(0, rows, _STRIP_ROWS, unroll=1):
                strip = stage + row * tma.SWIZZLE_BYTES
                self._load_slabs(maps.strip, _STRIP_BOX, work.first_row + row, k_tile, strip, full)

    def descriptor(self, stage: Int32) -> Int64:
        """Returns wgmma's descriptor of the k-tile's start."""
        return wgmma.smem_descriptor(
            stage, leading_bytes=16, stride_bytes=8 * tma.SWIZZLE_BYTES, swizzled=True
        )

    def descriptor_step(self, k: int) -> int:
        """Returns what moves that descriptor to `k`."""
        slab, within = divmod(k, _SLAB_K)
        return (slab * self.slab_bytes + 2 * within) // 16

    def _load_slabs(
        self,
        tensor_map: tma.TensorMap,
        box: tma.Box,
        first_row: Int32,
        k_tile: Int32,
        destination: Int32,
        full: cute.Pointer,
    ) -> None:
        for slab in range(_SLABS):
            corner = (_SLABS * k_tile + slab) * tma.SWIZZLE_BYTES, first_row
            tma.load_box_at(tensor_map, box, corner, destination + slab * self.slab_bytes, full)
