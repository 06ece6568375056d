"""Choosing few cases that between them show everything, since each may cost a compile."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TypeVar

from attnkit.dispatch.backend import Knobs

T = TypeVar("T")

_FEW_VARIANTS = 12


def cover(candidates: Sequence[T], traits: Callable[[T], Iterable[Hashable]]) -> list[T]:
    """A short list of candidates that has every trait that any candidate has. It is greedy."""
    unseen = [set(traits(candidate)) for candidate in candidates]
    chosen: list[T] = []
    while any(unseen):
        best = max(range(len(unseen)), key=lambda index: len(unseen[index]))
        chosen.append(candidates[best])
        shown = unseen[best].copy()
        for own in unseen:
            own -= shown
    return chosen


def knob_traits(all_knobs: Collection[Knobs]) -> Callable[[Knobs], list[Hashable]]:
    """Each whole variant is a trait if there are few, and otherwise each value of each knob."""
    if len({frozenset(knobs.items()) for knobs in all_knobs}) <= _FEW_VARIANTS:
        return lambda knobs: [frozenset(knobs.items())]
    return lambda knobs: list(knobs.items())
