"""What a stack of rules, strongest first, asks for one call."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from attnkit.policy.conditions import Facts, Within, live_tests
from attnkit.policy.rules import Rule
from attnkit.policy.schema import LENGTHS, REQUIREMENTS
from attnkit.policy.values import KnobValue


@dataclass(frozen=True)
class Wish:
    """A value that a rule gives a knob."""

    knob: str
    value: KnobValue
    rule: Rule


class Request:
    """The effects of the rules that match. With a `backend` fact, those for that backend."""

    def __init__(self, rules: Sequence[Rule], facts: Facts, waived: Collection[str] = ()) -> None:
        self.required: dict[str, Rule] = {}
        # A requirement acts as the argument does, so other rules see it among the features.
        while True:
            self.matching = [rule for rule in rules if rule.matches(_steady(facts))]
            added = {
                name: rule
                for rule in reversed(self.matching)
                for name in rule.require
                if facts["op"] in REQUIREMENTS[name] and name not in {*facts["features"], *waived}
            }
            if not added:
                break
            self.required |= added
            facts = {**facts, "features": facts["features"].union(added)}

    @property
    def order(self) -> Rule | None:
        """The rule that decides which backend is tried first."""
        avoided: set[str] = set()
        for rule in self.matching:
            if rule.prefer or (rule.force and rule.force not in avoided):
                return rule
            avoided.update(rule.avoid)
        return None

    @property
    def preferred(self) -> dict[str, Rule]:
        """Every preferred backend in order: the first rule's, then those that weaker ones add."""
        ranking: dict[str, Rule] = {}
        for rule in self.matching:
            for name in rule.prefer:
                ranking.setdefault(name, rule)
        return ranking

    def avoider(self, backend: str) -> Rule | None:
        """What rules `backend` out, unless it is forced or preferred by a stronger policy."""
        if self.order and self.order.force == backend:
            return None
        preferring = None
        for rule in self.matching:
            if backend in rule.avoid and preferring in (None, rule.policy):
                return rule
            if backend in rule.prefer and preferring is None:
                preferring = rule.policy
        return None

    @property
    def wishes(self) -> list[Wish]:
        """Every value given to a knob, strongest first. The first for each knob is the request."""
        return [Wish(knob, value, rule) for rule in self.matching for knob, value in rule.knobs]


def _steady(facts: Facts) -> Facts:
    """Hides the batch's sizes from the rules if the call asks for batch invariance.

    Otherwise a rule could choose different kernels for different batches.
    """
    if "batch_invariant" not in facts["features"]:
        return facts
    return {name: value for name, value in facts.items() if name not in LENGTHS}


def possible(rules: Sequence[Rule], facts: Facts) -> list[Rule]:
    """The rules that could match at some lengths, for some backend, and with more features."""
    fixed = facts.keys() - {*LENGTHS, "features"}
    return [
        rule
        for rule in rules
        if all(test.holds(facts) for test in rule.when if getattr(test, "fact", None) in fixed)
    ]


def thresholds(rules: Sequence[Rule], facts: Facts) -> dict[str, set[float]]:
    """For each of `LENGTHS`, the values from which on some rule may answer differently."""
    fixed = {name: value for name, value in facts.items() if name not in LENGTHS}
    edges: dict[str, set[float]] = {name: set() for name in LENGTHS}
    for rule in rules:
        for test in live_tests(rule.when, fixed):
            if isinstance(test, Within) and test.fact in edges:
                edges[test.fact].update(end for span in test.spans for end in span)
    return {name: values - {-math.inf, math.inf} for name, values in edges.items()}
