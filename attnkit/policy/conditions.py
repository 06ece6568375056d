"""The tests that a rule makes of a call's facts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from packaging.specifiers import SpecifierSet

Facts = Mapping[str, Any]
"""Fact names to values, and `features` to a set. No test of an absent fact holds."""


@dataclass(frozen=True)
class Named:
    """A fact is one of some names or globs."""

    fact: str
    patterns: tuple[str, ...]

    def holds(self, facts: Facts) -> bool:
        name = facts.get(self.fact)
        return name is not None and any(fnmatchcase(name, glob) for glob in self.patterns)


@dataclass(frozen=True)
class Within:
    """A number lies in one of some spans, each with its low end and without its high end."""

    fact: str
    spans: tuple[tuple[float, float], ...]

    def holds(self, facts: Facts) -> bool:
        value = facts.get(self.fact)
        return value is not None and any(low <= value < high for low, high in self.spans)


@dataclass(frozen=True)
class Versioned:
    """A library's version meets one of some specifiers."""

    fact: str
    specifiers: tuple[SpecifierSet, ...]

    def holds(self, facts: Facts) -> bool:
        version = facts.get(self.fact)
        return version is not None and any(version in wanted for wanted in self.specifiers)


@dataclass(frozen=True)
class Featured:
    """The call has all of some features (`has`), none of them (`lacks`), or just those."""

    fact: str
    features: frozenset[str]

    def holds(self, facts: Facts) -> bool:
        if self.fact == "has":
            return self.features.issubset(facts["features"])
        if self.fact == "lacks":
            return self.features.isdisjoint(facts["features"])
        return self.features == frozenset(facts["features"])


@dataclass(frozen=True)
class AnyOf:
    """All the conditions of at least one alternative hold."""

    alternatives: tuple[tuple["Condition", ...], ...]

    def holds(self, facts: Facts) -> bool:
        return any(all_hold(conditions, facts) for conditions in self.alternatives)


Test = Named | Within | Versioned | Featured
Condition = Test | AnyOf


def all_hold(conditions: tuple[Condition, ...], facts: Facts) -> bool:
    return all(condition.holds(facts) for condition in conditions)


def live_tests(conditions: tuple[Condition, ...], known: Facts) -> Iterator[Test]:
    """The tests that can still decide the outcome when only some facts are `known`."""
    tests = [test for test in conditions if not isinstance(test, AnyOf)]
    if all(test.holds(known) for test in tests if test.fact in known):
        yield from tests
        for condition in conditions:
            if isinstance(condition, AnyOf):
                for alternative in condition.alternatives:
                    yield from live_tests(alternative, known)
