"""Picks a product's tile and split from its shape, among the configs that were built.

The smaller side of a product is its tokens, and the other its rows of weights. A config's
constants say what the planner needs: a tile's `TOKENS` and `ROWS`, how many tiles are `RESIDENT`
on an SM at once, the `STAGE_NS` that an SM spends on 256 of a tile's K, and the `MAX_SPLIT`. With
`CLUSTERED`, the parts of a split are added within the launch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from precast import Config
from precast_kernels.arithmetic import cdiv

STAGE = 256

_START_NS = 2000  # from a tile's first load to its last store, with nothing between
_WAIT_NS = 250  # in each stage, which another resident tile can use
_CLUSTER_NS, _PART_NS = 600, 60
_LAUNCH_NS = 2500


@dataclass(frozen=True)
class Shape:
    tokens: int
    rows: int
    depth: int
    planes: int


@dataclass(frozen=True)
class Plan:
    config: str
    split: int
    needs_join: bool  # a second launch adds the parts


def choose_plan(shape: Shape, sm_count: int, configs: Sequence[Config]) -> Plan:
    options = [(config, split) for config in configs for split in splits(shape, config)]
    return plan_of(*min(options, key=lambda option: estimate_ns(shape, sm_count, *option)))


def splits(shape: Shape, config: Config) -> range:
    return range(1, min(config.constants["MAX_SPLIT"], cdiv(shape.depth, STAGE)) + 1)


def plan_of(config: Config, split: int) -> Plan:
    return Plan(config.name, split, split > 1 and not config.constants.get("CLUSTERED"))


def estimate_ns(shape: Shape, sm_count: int, config: Config, split: int) -> float:
    tile = config.constants
    tiles = cdiv(shape.tokens, tile["TOKENS"]) * cdiv(shape.rows, tile["ROWS"]) * shape.planes
    on_an_sm = cdiv(tiles * split, sm_count)
    waves = cdiv(on_an_sm, tile["RESIDENT"])
    stage_ns: float = on_an_sm * tile["STAGE_NS"] + waves * _WAIT_NS
    time = waves * _START_NS + cdiv(shape.depth, STAGE * split) * stage_ns
    if split == 1:
        return time
    return time + split * _PART_NS + (waves * _CLUSTER_NS if tile.get("CLUSTERED") else _LAUNCH_NS)
