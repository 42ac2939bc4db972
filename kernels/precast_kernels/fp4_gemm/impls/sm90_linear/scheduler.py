"""What the weight-only GEMM is passed, and which tiles a CTA works on.

Without a split-K, the grid is as many CTAs as the GPU holds, and each takes every so many tiles. So
the producer loads the next tile while the consumers store this one. With a split-K, each tile has
a cluster of its own, since the reduce overwrites the stages.

A lane has a *pair* of the weights' rows: the gate and the up of one result if there is an
activation, and otherwise two neighbours. Tiles along N are counted in such pairs.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from precast_kernels.device import memory

NO_ACTIVATION, SWIGLU, SWIGLU_OAI = range(3)

# A band's tiles share their weights in L2. More of them would add more of x than they save.
_MOST_M_TILES_IN_A_BAND = 8


class Arguments(NamedTuple):
    """One launch. fp4_layers/kernels.yaml explains the tensors. Strides are in bytes."""

    codes: cute.Pointer
    row_scales: cute.Pointer
    bias: cute.Pointer
    bias_f32: cute.Pointer
    tiles: cute.Pointer
    out: cute.Pointer
    expert_stride: Int64
    k_tile_stride: Int64
    m: Int32
    n: Int32
    activation: Int32
    split_k: Int32

    def has_gates_first(self) -> Boolean:
        """Returns whether a pair's rows are N/2 apart, rather than neighbours."""
        return self.activation == SWIGLU


class Schedule(NamedTuple):
    """The order of the tiles: along a *band* of M first, then along N, then band by band."""

    tiles: Int32
    clusters: Int32
    band: cute.FastDivmodDivisor
    band_tiles: Int32
    n_tiles: cute.FastDivmodDivisor
    k_share: Int32  # the k-tiles of each CTA of a split
    k_extra: Int32  # how many of those CTAs have one more

    def k_range(self, split_index: Int32) -> tuple[Int32, Int32]:
        """Returns a CTA's first k-tile, and how many it has."""
        begin = split_index * self.k_share + cutlass.min(split_index, self.k_extra)
        return begin, self.k_share + cutlass.select_(split_index < self.k_extra, 1, 0)


class WorkTile(NamedTuple):
    """One tile of the result. `rows` is 0 when a CTA has no more of them."""

    number: Int32
    expert: Int32
    first_row: Int32
    rows: Int32
    first_pair: Int32


class TileScheduler:
    """Makes the `Schedule` on the host, and finds its tiles on the GPU."""

    def __init__(self, tile_m: int, tile_n: int) -> None:
        self.tile_m, self.tile_n = tile_m, tile_n

    def schedule(self, args: Arguments, m_tiles: Int32, k_tiles: Int32, ctas: Int32) -> Schedule:
        """Returns the schedule for a GPU that holds `ctas` CTAs at once.

        Tiles of the same weights are neighbours, so that they meet in L2. Grouped tiles go along N
        first, which keeps an expert's together and leaves the unused ones for last.
        """
        n_tiles = cute.ceil_div(args.n, self.tile_n)
        tiles = m_tiles * n_tiles
        band_tiles = Int32(1)
        for size in range(2, _MOST_M_TILES_IN_A_BAND + 1):
            fits = (args.tiles.toint() == 0) & (m_tiles % size == 0)
            band_tiles = Int32(cutlass.select_(fits, size, band_tiles))
        return Schedule(
            tiles=tiles,
            clusters=Int32(cutlass.select_(args.split_k > 1, tiles, cutlass.min(tiles, ctas))),
            band=cute.FastDivmodDivisor(band_tiles),
            band_tiles=band_tiles,
            n_tiles=cute.FastDivmodDivisor(n_tiles),
            k_share=k_tiles // args.split_k,
            k_extra=k_tiles % args.split_k,
        )

    def first_tile(self, args: Arguments, schedule: Schedule) -> WorkTile:
        """Returns the CTA's first tile. A whole warp calls this, and `next_tile`."""
        work: WorkTile = self.find_tile(args, schedule, cute.arch.cluster_idx()[0])
        return work

    def next_tile(self, args: Arguments, schedule: Schedule, work: WorkTile) -> WorkTile:
        """Returns the tile that follows `work` in this CTA."""
        work = self.find_tile(args, schedule, work.number + schedule.clusters)
        return work

    @cute.jit
    def find_tile(self, args: Arguments, schedule: Schedule, number: Int32) -> WorkTile:
        """Returns tile `number`, from the routing's table if there is one."""
        rest, in_band = divmod(number, schedule.band)
        band, n_tile = divmod(rest, schedule.n_tiles)
        m_tile = band * schedule.band_tiles + in_band
        expert, first_row = Int32(0), m_tile * self.tile_m
        rows = cutlass.min(args.m - first_row, self.tile_m)
        if number >= schedule.tiles:
            rows = Int32(0)
        elif args.tiles.toint() != 0:
            entry = memory.load_global_v4(args.tiles.toint() + 16 * Int64(m_tile))
            expert = cute.arch.make_warp_uniform(Int32(entry[0]))
            first_row = cute.arch.make_warp_uniform(Int32(entry[1]))
            rows = cute.arch.make_warp_uniform(Int32(entry[2]))
        return WorkTile(number, expert, first_row, rows, n_tile * (self.tile_n // 2))
