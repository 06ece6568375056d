"""Counts what a dense call takes with one variant, in units whose times have been measured."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from attnkit.backends.cuda import forward
from attnkit.backends.cuda.backward_passes import PassShape, pass_shapes
from attnkit.backends.cuda.loads import (
    Load,
    drift_cost,
    drifts,
    group_shares,
    keeps_in_step,
    load_of,
    overlapped,
)
from attnkit.backends.cuda.passes import GROUP_ROWS, Tiling, is_fp8
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.problem import Problem

_MIB = 2**20
_CACHED_MIB = 24
"""Each half of the L2 cache keeps its own copy of what both halves read."""
_SECTION_MIB = 17
"""The keys and values of the heads that one section of a causal schedule interleaves."""


class Work(NamedTuple):
    """What a call takes, in the order of the timing table's columns."""

    launch: float = 1
    rows: float = 0
    """MiB of queries and outputs."""
    memory: float = 0
    """MiB of all tensors, beyond what the L2 cache holds."""
    scattered: float = 0
    """The same again, if causal tiles are taken by length and not head after head."""
    tiles: float = 0
    """The `Load` of the main pass, less what overlapping passes hide."""
    steps: float = 0
    beside: float = 0
    edges: float = 0
    """Those of its tiles that have a step to mask."""
    dq_steps: float = 0
    extras: float = 0
    """Whether there is a counter to clear, or there are shares to sum."""


def counter(problem: Problem, knobs: Knobs) -> Callable[[Problem], Work]:
    """What counts the work of such problems, whatever their lengths."""
    rows, keys, paired = int(knobs["block_m"]), int(knobs["block_n"]), knobs["schedule"] == "paired"
    if knobs["schedule"] == "stream_k":
        return partial(_streamed_work, rows, keys)
    if problem.op == "forward":
        tiling = forward.tiling_of(problem, rows, keys, bool(knobs["prefetch"]))
        assert tiling
        return partial(_forward_work, tiling, paired)
    return partial(_backward_work, pass_shapes(problem, knobs) or [], paired)


def _mebibytes(p: Problem, heads: int, length: int) -> float:
    return p.batch * heads * length * 2 * (p.head_dim + p.value_dim) / _MIB


def _uncached(p: Problem, copies: int) -> float:
    total = _mebibytes(p, p.heads, p.q_len) + _mebibytes(p, p.kv_heads, p.kv_len)
    return max(total * copies - _CACHED_MIB, 0)


def _work(p: Problem, tiling: Tiling, paired: bool, load: Load, copies: int) -> Work:
    streamed = p.q_len if tiling.owns_keys else p.kv_len
    causal, memory = "causal" in p.features, _uncached(p, copies)
    edges = load.tiles * (causal or streamed % tiling.streamed > 0)
    rows = _mebibytes(p, p.heads, p.q_len)
    scattered = memory * (causal and not paired)
    return Work(1, rows, memory, scattered, load.tiles, load.steps, load.beside, edges)


def _forward_work(tiling: Tiling, paired: bool, p: Problem) -> Work:
    lengths, causal = (p.q_len, p.kv_len), "causal" in p.features
    load = load_of(tiling, p.batch * p.heads, lengths, p.device.units, causal=causal, paired=paired)
    counted = (
        causal
        and not paired
        and _mebibytes(p, p.kv_heads, p.kv_len) > _SECTION_MIB
        and load.tiles > 2
    )
    return _work(p, tiling, paired, load, 1)._replace(extras=counted)


def _streamed_work(rows: int, keys: int, p: Problem) -> Work:
    lines = p.q_len * p.heads // p.kv_heads
    jobs = p.batch * p.kv_heads * math.ceil(lines / rows) / p.device.units
    steps = max(jobs * math.ceil(p.kv_len / keys), 3)
    if is_fp8(p.dtype) and rows >= GROUP_ROWS:
        steps *= 2  # Widening a stage for `wgmma` takes as long as using it.
    return Work(
        rows=_mebibytes(p, p.heads, p.q_len),
        memory=_uncached(p, 1),
        tiles=jobs,
        steps=steps,
        extras=min(lines / rows, 1),
    )


def _backward_work(passes: list[PassShape], paired: bool, p: Problem) -> Work:
    causal, group, units = "causal" in p.features, p.heads // p.kv_heads, p.device.units
    keys = passes[0].tiling
    tiles = math.ceil(p.kv_len / keys.own)
    waves = p.batch * p.kv_heads * tiles / units / keys.blocks_per_unit
    drifting = drifts(p, passes[0].fused, p.q_len, p.kv_len)
    in_step = keeps_in_step(paired, tiles)
    shares = group_shares(group, p.q_len, waves, causal, len(passes), drifting, in_step)
    misses_cache = drifting and not in_step and shares < group and _uncached(p, 2) > _CACHED_MIB
    cost = drift_cost(p.q_len) if misses_cache else 1

    def load(tiling: Tiling) -> Load:
        heads, per_batch = (
            (group / shares, p.kv_heads * shares) if tiling.owns_keys else (1, p.heads)
        )
        all_heads, lengths = p.batch * per_batch, (p.q_len, p.kv_len)
        one = load_of(tiling, all_heads, lengths, units, causal=causal, paired=paired)
        return one._replace(steps=one.steps * heads * cost, beside=one.beside * heads * cost)

    loads = [(load(shape.tiling), shape.tiling.streamed * shape.matmuls) for shape in passes]
    first, last, share = loads[0][0], loads[-1][0], overlapped(loads, units)
    first = first._replace(
        tiles=first.tiles * share, steps=first.steps * share, beside=first.beside * share
    )
    dq_steps = 0 if passes[-1].tiling.owns_keys else last.steps * share
    return _work(p, keys, paired, first, 2)._replace(dq_steps=dq_steps, extras=shares > 1)
