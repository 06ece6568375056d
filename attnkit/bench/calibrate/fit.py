"""Fits the price of each unit of work to measured times."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

import torch

from attnkit.backends.cuda.estimates import Kernel, kernel_of
from attnkit.backends.cuda.work import Work, counter
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.problem import Problem

Race = tuple[Problem, Sequence[tuple[Knobs, float]]]
"""A problem, and each variant's microseconds."""

_LEAST_GAIN = 0.005
"""The share of time that a kernel must save, averaged over the problems with its head dims, to be
kept. Each kernel has a cost, since a first call compiles all of them.
"""
_LEAST_SAMPLES = 8


def fit(races: Sequence[Race]) -> dict[Kernel, Work]:
    """The prices of the kernels that are worth their compile."""
    samples = defaultdict(list)
    for problem, times in races:
        best = min(taken for _, taken in times)
        for knobs, taken in times:
            # Errors are relative to the measured time, and weigh most for the variants that are
            # nearly the fastest.
            weight = (best / taken) ** 2
            work = [weight * amount / taken for amount in counter(problem, knobs)(problem)]
            samples[kernel_of(problem, knobs)].append((*work, weight))
    return {
        kernel: _non_negative_fit(torch.tensor(samples[kernel], dtype=torch.float64))
        for kernel in sorted(needed(races))
        if len(samples[kernel]) >= _LEAST_SAMPLES
    }


def needed(races: Sequence[Race]) -> set[Kernel]:
    """A small set of kernels, in which most problems find one that is nearly their fastest."""
    groups: defaultdict[object, list[dict[Kernel, float]]] = defaultdict(list)
    for problem, times in races:
        logs: dict[Kernel, float] = {}
        for knobs, taken in sorted(times, key=lambda timed: -timed[1]):
            logs[kernel_of(problem, knobs)] = math.log(taken)
        group = problem.op, problem.dtype, problem.head_dim, problem.value_dim
        groups[group].append(logs)
        # A deterministic backward pass must be split, so that kind needs its own best.
        if split := {kernel: log for kernel, log in logs.items() if kernel.kind == "split"}:
            key = (*group, "split")
            groups[key].append(split)
    return set().union(*map(_worth_having, groups.values()))


def _worth_having(problems: list[dict[Kernel, float]]) -> set[Kernel]:
    """Drops the least useful kernel until each that is left has a clear use."""

    def mean_log_time(kernels: set[Kernel]) -> float:
        # Hopeless kernels were not timed, so they count as twice as slow as the slowest that was.
        return statistics.fmean(
            min((logs[k] for k in kernels if k in logs), default=max(logs.values()) + math.log(2))
            for logs in problems
        )

    kept = set[Kernel]().union(*problems)
    while len(kept) > 1:
        time, least = min((mean_log_time(kept - {kernel}), kernel) for kernel in kept)
        if time - mean_log_time(kept) >= _LEAST_GAIN:
            break
        kept.remove(least)
    return kept


def _non_negative_fit(samples: torch.Tensor) -> Work:
    """Least squares for the last column, leaving out the terms that would come out negative."""
    terms, target = samples[:, :-1], samples[:, -1:]
    kept = [index for index in range(terms.shape[1]) if terms[:, index].any()]
    while (prices := torch.linalg.lstsq(terms[:, kept], target, driver="gelsd").solution).min() < 0:
        del kept[int(prices.argmin())]
    found = dict(zip(kept, prices.flatten().tolist(), strict=True))
    return Work(*(found.get(index, 0) for index in range(terms.shape[1])))


def as_csv(prices: dict[Kernel, Work]) -> str:
    rows = [(*kernel, *(f"{price:.4g}" for price in work)) for kernel, work in prices.items()]
    return "".join(",".join(map(str, row)) + "\n" for row in [Kernel._fields + Work._fields, *rows])
