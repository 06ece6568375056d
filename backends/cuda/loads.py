"""How much of a persistent launch falls to its busiest block, which is when the launch ends."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from attnkit.backends.common.sizes import ceil_div
from attnkit.backends.cuda.passes import GROUP_ROWS, Tiling, on_hopper
from attnkit.dispatch.problem import Problem

_DEALT_WAVES = 6
"""Over more waves than this, uneven tiles even out."""
_TILE_STEPS, _SUM_STEPS = 2, 4
"""What it costs to start and store a tile, or to read it back; and to launch the shares' sums."""
_MOST_DRIFTING_HEADS, _LEAST_DRIFTING_ROWS = 5, 1024
"""Causal tiles differ in length, so with each query head their blocks drift further apart. Beyond
these limits they no longer find each other's Q, dO and sums of dQ in the L2 cache."""
_DRIFTING_TAIL = 0.2
"""The share of its longest tile by which such a pass outlasts an even split."""
_LEAST_DRIFT_COST, _DRIFT_ROWS = 1.04, 200
"""On an H100, drifting made a pass take `1.04 + 200 / rows` times as long, from 1,024 rows on."""
_OVERLAP_TILE_COST = 1024
"""A tile's start and end, where a step costs its rows times its matmuls."""
_LOST_GAPS = 0.7
"""Blocks that must queue for a compute unit fill only some of its idle time."""


class Load(NamedTuple):
    tiles: float
    steps: float
    beside: float
    """The steps of the other block on its compute unit."""
    filled: float
    """The share of its time for which the average place of a block is in use."""
    blocks: int


def load_of(
    tiling: Tiling, heads: int, lengths: tuple[int, int], units: int, *, causal: bool, paired: bool
) -> Load:
    """`lengths` is of the queries and the keys. Causal rows end on the last key."""
    own, streamed = lengths[::-1] if tiling.owns_keys else lengths
    tiles = math.ceil(own / tiling.own)

    def steps(rank: int) -> int:
        """Rank 0 is the longest tile."""
        hidden = 0
        if causal and tiling.owns_keys:
            hidden = max(rank * tiling.own + streamed - own, 0)
        elif causal:
            hidden = max(own - (tiles - rank) * tiling.own, 0)
        return max(math.ceil((streamed - hidden) / tiling.streamed), 0)

    middle = (steps((tiles - 1) // 2) + steps(tiles // 2)) / 2
    mean = (steps(0) + 4 * middle + steps(tiles - 1)) / 6  # Simpson's rule
    together = 2 if paired and tiles > 1 else 1
    items = heads * math.ceil(tiles / together)

    def busiest(blocks: int) -> tuple[float, float]:
        waves = math.ceil(items / blocks)
        if paired or not causal:
            return waves * together, waves * together * mean
        if waves > _DEALT_WAVES:
            return items / blocks, items / blocks * mean + steps(tiles - 1) / 2
        # Tiles are dealt back and forth. The first block has the longest, and another the last.
        last = (items - 1) % blocks
        hands = (
            [index for index in _dealt(block, blocks, waves) if index < items]
            for block in (0, last if waves % 2 else blocks - 1 - last)
        )
        return waves, max(sum(steps(index // heads) for index in hand) for hand in hands)

    count, own_steps = busiest(units * tiling.blocks_per_unit)
    beside = max(busiest(units)[1] - own_steps, 0) if tiling.blocks_per_unit > 1 else 0
    even = heads * tiles * (mean + 1) / (units * tiling.blocks_per_unit)
    return Load(count, own_steps, beside, even / max(own_steps + count, even, 1), items)


def overlapped(passes: Sequence[tuple[Load, float]], units: int) -> float:
    """The share of their summed times that overlapping passes take. Each has its step's cost."""
    times = [load.steps * cost + load.tiles * _OVERLAP_TILE_COST for load, cost in passes]
    packed = sum(time * load.filled for time, (load, _) in zip(times, passes, strict=True))
    if sum(load.blocks for load, _ in passes) > units:
        packed += _LOST_GAPS * (sum(times) - packed)
    return max(*times, packed) / sum(times) if any(times) else 1


def _dealt(block: int, blocks: int, waves: int) -> list[int]:
    return [wave * blocks + (blocks - 1 - block if wave % 2 else block) for wave in range(waves)]


def drifts(problem: Problem, fused: bool, q_len: int, kv_len: int) -> bool:
    """Whether `_MOST_DRIFTING_HEADS` applies, which was measured on a Hopper."""
    is_triangular = "causal" in problem.features and "window" not in problem.features
    is_triangular &= kv_len <= q_len
    return fused and is_triangular and problem.head_dim > 64 and on_hopper(problem)


def keeps_in_step(paired: bool, key_tiles: int) -> bool:
    """Whether causal blocks do not drift after all. A tile without a partner would end early."""
    return paired and key_tiles % 2 == 0


def drift_cost(rows: int) -> float:
    """How many times as long a pass takes whose blocks drift apart."""
    return _LEAST_DRIFT_COST + _DRIFT_ROWS / max(rows, _LEAST_DRIFTING_ROWS)


def group_shares(
    group: int,
    rows: float,
    waves: float,
    uneven: bool,
    passes: int = 1,
    drifting: bool = False,
    in_step: bool = False,
) -> int:
    """Into how many shares to cut each group of query heads, so that the backward ends soonest.

    Uncut, its tiles of keys would make `waves` waves, and each would see up to `rows` rows a head.
    That many `passes` overlap, and fill each other's gaps.
    """
    if drifting and in_step:
        # Blocks then take pairs of tiles, which are all equally long.
        waves, uneven, drifting = waves / 2, False, False
    is_limited = drifting and rows >= _LEAST_DRIFTING_ROWS
    least = ceil_div(group, _MOST_DRIFTING_HEADS) if is_limited else 1
    head_steps = math.ceil(rows / GROUP_ROWS)

    def steps(shares: int) -> float:
        longest = ceil_div(group, shares) * head_steps + _TILE_STEPS
        # Uneven tiles leave no gaps, and average just over half of the longest.
        rounds = waves * shares * passes * (0.6 if uneven else 1)
        if least > 1:
            mean = group / shares * head_steps + _TILE_STEPS
            busy = max(mean * rounds, longest) + _DRIFTING_TAIL * longest
        else:
            busy = longest * (max(rounds, 1) if uneven or passes > 1 else math.ceil(rounds))
        return busy + (shares > 1) * (_SUM_STEPS + _TILE_STEPS * waves * shares)

    divisors = (shares for shares in range(least, group + 1) if group % shares == 0)
    return min((least, *divisors), key=steps)
