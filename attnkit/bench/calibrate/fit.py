"""Fits the price of each unit of work to measured times."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from attnkit.backends.cuda.estimates import Kernel, kernel_of
from attnkit.backends.cuda.work import Work, counter
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.problem import Problem

Race = tuple[Problem, Sequence[tuple[Knobs, float]]]
"""A problem, and each variant's microseconds."""

_CLEAR_LEAD = 1.01
_LEAST_SAMPLES = 8


def fit(races: Sequence[Race]) -> dict[Kernel, Work]:
    """The prices of the kernels that are worth their compile."""
    samples = defaultdict(list)
    for problem, times in races:
        best = min(taken for _, taken in times)
        for knobs, taken in times:
            # Errors count relative to the time, and most where a variant is in the running.
            weight = (best / taken) ** 2
            work = [weight * amount / taken for amount in counter(problem, knobs)(problem)]
            samples[kernel_of(problem, knobs)].append((*work, weight))
    return {
        kernel: _non_negative_fit(torch.tensor(samples[kernel], dtype=torch.float64))
        for kernel in sorted(_needed(races))
        if len(samples[kernel]) >= _LEAST_SAMPLES
    }


def _needed(races: Sequence[Race]) -> set[Kernel]:
    """Few kernels, among which each problem has one that is near the best of each kind."""
    choices = []
    for problem, times in races:
        kinds = defaultdict(list)
        for knobs, taken in times:
            kernel = kernel_of(problem, knobs)
            kinds[kernel.kind].append((taken, kernel))
        # A deterministic backward pass must be split, so that kind needs its own best.
        for rivals in ([rival for kind in kinds.values() for rival in kind], kinds["split"]):
            if rivals:
                bound = _CLEAR_LEAD * min(rivals)[0]
                choices.append({kernel for taken, kernel in rivals if taken <= bound})
    needed = set()
    while choices:
        kernels = sorted(set().union(*choices))
        needed.add(best := max(kernels, key=lambda k: sum(k in near for near in choices)))
        choices = [near for near in choices if best not in near]
    return needed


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
