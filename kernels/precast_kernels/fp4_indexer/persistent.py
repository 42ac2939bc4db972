"""The persistent schedule, whose time follows the requests' true lengths and not their maxima.

The host launches as many CTAs as the GPU holds at once, and the GPU divides the work among them,
as stream-K does. Lay all query tiles end to end, request by request, and each request's from its
last query back. A tile *costs* `start_cost` plus the keys that its last query sees. Cut that line
into equal *shares*, one for each CTA, or for each warp where warps work alone. A share may begin
and end within a tile. A *work tile* is what it has of one tile: the pages whose first key it holds.
No score is split, so there is nothing to merge. Each head tile has its own CTAs.

A work tile writes only pages that some row sees. The *fill* writes −inf to all the others, and
does so along the result's memory, with `fill_tokens` neighbouring threads on neighbouring tokens.
All CTAs have a part in it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from precast_kernels.fp4_indexer.problem import PAGE, IndexerShape
from precast_kernels.fp4_indexer.tiling import TileConfig, Tiling, choose_tiling

_FULL_GPU = 0.9  # the share of its CTA slots at which a GPU counts as full


@dataclass(frozen=True)
class PersistentPlan:
    """A binary, and how many CTAs share the work."""

    kernel: str
    config: str
    tiling: Tiling
    start_cost: int  # in keys
    ctas: int

    def __str__(self) -> str:
        return f"{self.kernel} {self.config}, {self.ctas} CTAs"

    def with_shares(self, count: int) -> "PersistentPlan":
        """Returns the plan with so many CTAs for each head tile. Any number gives the same bits."""
        return replace(self, ctas=count * self.tiling.head_tiles)


def persistent_plan(
    shape: IndexerShape, config: TileConfig, sm_count: int, oversubscription: int = 1
) -> PersistentPlan:
    """Returns the config's plan that just fills the GPU, or has so many times as many CTAs."""
    tiling = choose_tiling(shape, config.tile_m)
    wave = sm_count * config.ctas_per_sm
    waves = 1
    while waves * wave % tiling.head_tiles > (1 - _FULL_GPU) * waves * wave:
        waves += 1
    most_pages = tiling.most_query_tiles(shape) * (shape.max_pages + round(config.start_cost))
    shares = min(waves * wave // tiling.head_tiles * oversubscription, most_pages)
    start_cost = round(config.start_cost * PAGE)
    return PersistentPlan(
        config.kernel, config.name, tiling, start_cost, shares * tiling.head_tiles
    )


def persistent_plans(
    shape: IndexerShape, configs: Iterable[TileConfig], sm_count: int
) -> Iterator[PersistentPlan]:
    """Yields each config's plan, and one of twice the CTAs, which lets fast SMs take more."""
    for config in configs:
        yield from dict.fromkeys(persistent_plan(shape, config, sm_count, n) for n in (1, 2))


def fill_tokens(total_q: int, *, is_by_page: bool = False) -> int:
    """Returns the power of two that makes a warp's −inf whole sectors of the result.

    `is_by_page` says that a token's pages are closer in memory than a page's tokens.
    """
    return min(1 << (total_q - 1).bit_length(), 4 if is_by_page else 32)
