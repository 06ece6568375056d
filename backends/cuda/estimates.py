"""Chooses a dense call's variant by an estimate of each one's time.

The best tile turns on how the lengths fill the last tile and the last wave, which no threshold
captures. So the call's `Work` is counted, and policies/sm90-timings.csv has the microseconds that
each unit of it took. `python -m attnkit.bench.calibrate` measures that table.
"""

import csv
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from operator import mul
from typing import NamedTuple

from attnkit.backends.cuda.passes import is_fp8
from attnkit.backends.cuda.work import Work, counter
from attnkit.dispatch.backend import Chooser, Knobs
from attnkit.dispatch.problem import Problem

TIMINGS = files("attnkit.policies") / "sm90-timings.csv"
_THRESHOLDS = files("attnkit.policies") / "sm90-thresholds.csv"


class Kernel(NamedTuple):
    """What the table has a row for."""

    kind: str
    """`forward`, `fp8`, `stream_k`, `fused` or `split`. `grouped` has no rows: rules choose it."""
    head_dim: int
    value_dim: int
    block_m: int
    block_n: int


def kernel_of(problem: Problem, knobs: Knobs) -> Kernel:
    kind = "fp8" if is_fp8(problem.dtype) else "forward"
    if knobs["schedule"] in ("stream_k", "grouped"):
        kind = str(knobs["schedule"])
    sizes = problem.head_dim, problem.value_dim, int(knobs["block_m"]), int(knobs["block_n"])
    return Kernel(str(knobs.get("backward", kind)), *sizes)


@cache
def _thresholds() -> dict[str, float]:
    rows = csv.DictReader(_THRESHOLDS.read_text(encoding="utf-8").splitlines())
    return {row["name"]: float(row["value"]) for row in rows}


def is_sensible(problem: Problem, knobs: Knobs) -> bool:
    """Pairs balance causal tiles, and stream-K shares out keys that far outnumber the queries."""
    if knobs["schedule"] == "stream_k":
        return problem.kv_len >= _thresholds()["stream_k_keys_per_query"] * problem.q_len
    return knobs["schedule"] == "tiles" or "causal" in problem.features


def suits_pairs(problem: Problem, knobs: Knobs) -> bool:
    """Whether pairs measure a few percent faster where their estimate ties with single tiles'."""
    if "causal" in problem.features:
        most_keys = _thresholds()["paired_backward_max_keys"]
        return problem.op == "backward" and int(knobs["block_n"]) < problem.kv_len <= most_keys
    # Pairs keep twice as many heads in flight, so long keys would crowd each other out of L2.
    several_tiles = problem.q_len > int(knobs["block_m"])
    return problem.op == "forward" and several_tiles and problem.kv_len <= problem.q_len


@cache
def timings() -> dict[Kernel, Work]:
    _, *rows = csv.reader(TIMINGS.read_text(encoding="utf-8").splitlines())
    return {Kernel(kind, *map(int, row[:4])): Work(*map(float, row[4:])) for kind, *row in rows}


def _prices(kernel: Kernel) -> Work | None:
    """Its row under the smallest measured head dims that hold its own. Slow kernels have none."""
    holding = (
        (row.head_dim, row.value_dim)
        for row in timings()
        if row.kind == kernel.kind
        and row.head_dim >= kernel.head_dim
        and row.value_dim >= kernel.value_dim
    )
    head_dim, value_dim = min(holding, default=(0, 0))
    return timings().get(kernel._replace(head_dim=head_dim, value_dim=value_dim))


def chooser(problem: Problem, variants: Sequence[Knobs]) -> Chooser | None:
    """None if none of the variants is in the table."""
    rivals = {
        index: (prices, counter(problem, knobs))
        for index, knobs in enumerate(variants if problem.op in ("forward", "backward") else ())
        if knobs["prefetch"] == variants[0]["prefetch"]
        and (prices := _prices(kernel_of(problem, knobs)))
    }
    in_pairs = {
        index: variants.index(twin)
        for index in rivals
        if variants[index]["schedule"] == "tiles"
        and (twin := {**variants[index], "schedule": "paired"}) in variants
    }

    def estimate(index: int, call: Problem) -> float:
        prices, count = rivals[index]
        return float(sum(map(mul, prices, count(call))))

    def choose(call: Problem) -> int:
        sensible = [index for index in rivals if is_sensible(call, variants[index])] or rivals
        least, best = min((estimate(index, call), index) for index in sensible)
        if best in in_pairs and suits_pairs(call, variants[best]):
            ties = estimate(in_pairs[best], call) <= _thresholds()["paired_max_cost"] * least
            return in_pairs[best] if ties else best
        return best

    choose.candidates = sorted({*rivals, *in_pairs.values()})  # type: ignore[attr-defined]
    return choose if rivals else None
