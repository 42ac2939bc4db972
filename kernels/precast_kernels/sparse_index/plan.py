"""How the reverse index is sorted and cut into work, from sizes alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from precast import Config
from precast_kernels.arithmetic import cdiv, round_up


@dataclass(frozen=True)
class Pass:
    """Sorts by `row >> shift & mask`, which is below `digits`."""

    shift: int
    mask: int
    digits: int


@dataclass(frozen=True)
class Plan:
    config: str
    span: int  # entries in a chunk
    passes: tuple[Pass, ...]


def choose_plan(rows: int, topk: int, whole_queries: bool, configs: Sequence[Config]) -> Plan:
    """The fewest passes, in the config with the fewest `DIGITS` that needs no more."""
    config = min(configs, key=lambda c: (len(_passes(rows, c)), c.constants["DIGITS"]))
    return plan_with(config, rows, topk, whole_queries)


def plan_with(config: Config, rows: int, topk: int, whole_queries: bool) -> Plan:
    span = config.constants["THREADS"] * config.constants["ITEMS"]
    return Plan(config.name, span - span % topk * whole_queries, _passes(rows, config))


def _passes(rows: int, config: Config) -> tuple[Pass, ...]:
    most: int = config.constants["DIGITS"]
    if rows <= most:
        return (Pass(0, -1, rows),)
    bits = (rows - 1).bit_length()
    step = cdiv(bits, cdiv(bits, most.bit_length() - 1))
    return tuple(
        Pass(shift, 2**step - 1, min(2**step, ((rows - 1) >> shift) + 1))
        for shift in range(0, bits, step)
    )


def work_sizes(
    shape: Sequence[int], rows: int, block_size: int, qhead_per_kv: int, sm_count: int
) -> tuple[int, int]:
    """The most queries in a work item, and the most items, for picks of `shape`."""
    heads, queries, topk = shape
    unit, entries = 128 // qhead_per_kv, max(1, queries * topk * heads)
    balanced = unit * min(max(cdiv(cdiv(entries, unit), 2 * sm_count), 1), 512)
    target = round_up(min(balanced, max(unit, 2 * block_size * topk)), unit)
    return target, rows * heads + cdiv(entries, target)
