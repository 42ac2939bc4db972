"""Adds the wgmma accumulators of a split-K, whose CTAs form a cluster.

They own the tile's 8-row groups of M in turn. A thread sends its four sums of each group to the
same thread of the owner, which adds them in order of split index. A warp waits only for the bytes
that are sent to it.
"""

import cutlass
from cutlass import Float32, Int32, Uint32, cute

from precast_kernels.device import memory
from precast_kernels.device.pipeline import spin_wait


class SplitK:
    """The reduce of one tile size. It reuses the first `smem_bytes` of the stages."""

    def __init__(self, tile_m: int, tile_n: int, max_cluster_size: int) -> None:
        self.row_groups = tile_m // 8
        self.partial_bytes = 8 * tile_n * 4  # of one 8-row group from one CTA
        self.smem_bytes = (self.row_groups + max_cluster_size - 1) * self.partial_bytes

    @cute.jit
    def reduce(
        self,
        split_k: Int32,
        split_index: Int32,
        mine: Int32,
        barrier: cute.Pointer,
        acc: cute.Tensor,
    ) -> None:
        """Leaves the totals of this CTA's 8-row groups at the start of `acc`.

        Every consumer warp calls this once. `mine` is the start of shared memory plus 16 bytes for
        each thread before this one, and `barrier` is the warp's own, which counts one arrival.
        """
        # The partial sums overwrite stages that other warps, of any of the CTAs, read until now.
        cute.arch.cluster_arrive_relaxed()
        owned = Int32(Uint32(self.row_groups - split_index + split_k - 1) // Uint32(split_k))
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, owned * (split_k - 1) * 512)
        cute.arch.cluster_wait()
        owner, address = Int32(0), mine + split_index * self.partial_bytes
        for i in cutlass.range_constexpr(self.row_groups):
            if owner == split_index:
                memory.store_shared_v4(address, sums_of(acc, i))
            else:
                memory.store_cluster_v4(address, owner, sums_of(acc, i), barrier)
            owner += 1
            if owner == split_k:
                owner, address = Int32(0), address + split_k * self.partial_bytes
        spin_wait(barrier, 0)
        acc.fill(0.0)
        for rank in cutlass.range(split_k, unroll=1):
            for i in cutlass.range_constexpr((self.row_groups + 1) // 2):
                if i < owned:
                    partial = mine + (i * split_k + rank) * self.partial_bytes
                    values = memory.load_shared_v4(partial, Float32)
                    for j in cutlass.range_constexpr(4):
                        acc[4 * i + j] += values[j]


def sums_of(acc: cute.Tensor, row_group: int) -> list[Float32]:
    """Returns the thread's four sums of an 8-row group."""
    return [acc[4 * row_group + i] for i in range(4)]
