"""TMA loads from global to shared memory: boxes of a tensor of any rank, and plain runs of bytes.

A tensor is described in bytes, innermost dimension first, whatever its dtype. A box whose innermost
size is 128 bytes lands with the 128-byte swizzle, as `swizzled_offset` says, at an address that is
a multiple of 1,024. Any other box lands dense, at a multiple of 128. What lies outside the tensor
arrives as zeros. Every load counts its bytes off on an mbarrier.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import AddressSpace, Int32, Int64, Uint8, cute
from cutlass.cute.nvgpu import cpasync

from precast_kernels.device.ptx import asm

Box = tuple[int, ...]

SWIZZLE_BYTES = 128

_EVICT_FIRST = 0x12F0000000000000  # the L2 policy that `createpolicy` makes of that name


class TensorMap(NamedTuple):
    """A TMA descriptor, made on the host and passed to a kernel."""

    atom: cute.CopyAtom
    tensor: cute.Tensor


def make_tensor_map(
    pointer: cute.Pointer, shape: Sequence[Int32], strides: Sequence[Int64], box: Box
) -> TensorMap:
    """Describes a tensor, in host code. `strides` are those of all dimensions but the innermost.

    Loads are right only if the pointer and the strides are multiples of 16. With others the map can
    still be passed and prefetched, so a kernel may choose at run time between TMA and `cp.async`.
    """
    aligned_strides = [cute.assume(Int64(stride) & -16, 16) for stride in strides]
    layout = cute.make_layout(tuple(shape), stride=(1, *aligned_strides))
    start = cute.make_ptr(Uint8, pointer.toint() & -16, AddressSpace.gmem, assumed_align=16)
    tensor = cute.make_tensor(start, layout)
    operation = cpasync.CopyBulkTensorTileG2SOp()
    return TensorMap(*cpasync.make_tiled_tma_atom(operation, tensor, _smem_layout(box), box))


def prefetch_tensor_map(tensor_map: TensorMap) -> None:
    """Brings the descriptor into its cache, ahead of the first load."""
    cpasync.prefetch_descriptor(tensor_map.atom)


def load_box(
    tensor_map: TensorMap,
    box: Box,
    index: Sequence[Int32],
    destination: Int32,
    barrier: cute.Pointer,
    *,
    evict_first: bool = False,
) -> None:
    """Starts loading one box. `index` counts boxes, not bytes. A whole warp calls this."""
    layout = _smem_layout(box)
    alignment = 1024 if box[0] == SWIZZLE_BYTES else 128
    pointer = cute.make_ptr(Uint8, destination, AddressSpace.smem, assumed_align=alignment)
    smem_tile = cute.make_tensor(cute.recast_ptr(pointer, layout.inner, Uint8), layout.outer)
    gmem_tile = cute.local_tile(tensor_map.tensor, box, tuple(index))
    smem_part, gmem_part = cpasync.tma_partition(
        tensor_map.atom,
        0,
        cute.make_layout(1),
        cute.group_modes(smem_tile, 0, len(box)),
        cute.group_modes(gmem_tile, 0, len(box)),
    )
    policy = {"cache_policy": Int64(_EVICT_FIRST)} if evict_first else {}
    cute.copy(tensor_map.atom, gmem_part, smem_part, tma_bar_ptr=barrier, **policy)


def load_box_at(
    tensor_map: TensorMap,
    box: Box,
    corner: Sequence[Int32],
    destination: Int32,
    barrier: cute.Pointer,
    *,
    evict_first: bool = False,
) -> None:
    """Starts loading the box whose first byte is at `corner`, which may lie before the tensor."""
    moved = TensorMap(tensor_map.atom, cute.domain_offset(tuple(corner), tensor_map.tensor))
    load_box(moved, box, (0,) * len(box), destination, barrier, evict_first=evict_first)


def load_bulk(destination: Int32, source: Int64, size: Int32, barrier: cute.Pointer) -> None:
    """Starts loading `size` contiguous bytes, a multiple of 16. One thread calls this."""
    code = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
    operands = Int32(destination), Int64(source), Int32(size), Int32(barrier.toint())
    asm(code, [], *operands, pure=False)


def prefetch_bulk(source: Int64, size: int) -> None:
    """Starts bringing `size` contiguous bytes into L2. One thread calls this."""
    asm(f"cp.async.bulk.prefetch.L2.global [$0], {size};", [], Int64(source), pure=False)


def swizzled_offset(row: Int32, vector: Int32) -> Int32:
    """Returns the byte offset of a 128-byte row's 16-byte vector under the 128-byte swizzle."""
    return row * SWIZZLE_BYTES + (vector ^ row & 7) * 16


def _smem_layout(box: Box) -> cute.ComposedLayout:
    swizzle = cute.make_swizzle(3 if box[0] == SWIZZLE_BYTES else 0, 4, 3)
    return cute.make_composed_layout(swizzle, 0, cute.make_layout(box))
