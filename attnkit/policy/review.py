"""Finds rules that are valid and yet can never do anything."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice, product

from attnkit.policy.conditions import AnyOf, Condition, Featured, Named, Test, Within
from attnkit.policy.rules import Rule, Source
from attnkit.policy.schema import LENGTHS, REQUIREMENTS, Vocabulary
from attnkit.policy.values import Word

_MOST_CASES = 256
_MOST_EARLIER_RULES = 500
_VENDOR_PREFIXES = {"gfx": "amd", "sm": "nvidia"}

Case = tuple[Test, ...]
"""One way for a rule to match: tests that must all hold."""


@dataclass(frozen=True)
class Finding:
    source: Source
    text: str


def review(rules: Sequence[Rule], vocabulary: Vocabulary) -> list[Finding]:
    """A finding for each rule that is sure to be idle. Some idle rules are too subtle for it."""
    domains = {
        name: tuple(fact.type.choices)
        for name, fact in vocabulary.facts.items()
        if isinstance(fact.type, Word)
    }
    findings = []
    earlier: list[tuple[Rule, list[Case]]] = []
    for rule in rules:
        cases = list(islice(_cases(rule.when), _MOST_CASES + 1))
        if len(cases) > _MOST_CASES:
            continue
        flaws = [next(_contradictions(case, domains), None) for case in cases]
        possible = [case for case, flaw in zip(cases, flaws, strict=True) if flaw is None]
        if not possible:
            findings.append(Finding(rule.source, f"can never match: {flaws[0]}"))
        elif idle := _idle_requirement(rule, possible) or _overruled(rule, possible, earlier):
            findings.append(Finding(rule.source, idle))
        if len(earlier) < _MOST_EARLIER_RULES:
            earlier.append((rule, possible))
    return findings


def _cases(conditions: tuple[Condition, ...]) -> Iterator[Case]:
    choices = [
        [
            case
            for option in condition.alternatives
            for case in islice(_cases(option), _MOST_CASES + 1)
        ]
        if isinstance(condition, AnyOf)
        else [(condition,)]
        for condition in conditions
    ]
    return (sum(parts, ()) for parts in product(*choices))


def _allows(case: Case, fact: str, value: object) -> bool:
    return all(test.holds({fact: value}) for test in case if test.fact == fact)


def _features(case: Case, *facts: str) -> set[str]:
    tests = (test for test in case if isinstance(test, Featured) and test.fact in facts)
    return {name for test in tests for name in test.features}


def _contradictions(case: Case, domains: dict[str, tuple[str, ...]]) -> Iterator[str]:
    present = _features(case, "has", "exactly")
    if both := present & _features(case, "lacks"):
        yield f"a call cannot both have and lack {min(both)}"
    for test in case:
        if isinstance(test, Within):
            # If spans share a value, they share the low end of one of them.
            spans = (other.spans for other in case if isinstance(other, Within))
            values = [max(low, 0) for some in spans for low, _ in some]
            if not any(_allows(case, test.fact, value) for value in values):
                yield f"no {test.fact} is in the range"
            if test.fact in LENGTHS and "batch_invariant" in present:
                yield f"a batch-invariant call hides its {test.fact} from every rule"
        elif isinstance(test, Featured) and test.fact == "exactly" and present - test.features:
            yield f"`exactly` leaves out {min(present - test.features)}"
        elif isinstance(test, Named) and test.fact in domains:
            if not any(_allows(case, test.fact, name) for name in domains[test.fact]):
                yield f"no {test.fact} meets all its conditions"
        elif isinstance(test, Named) and not any(_may_exist(case, name) for name in test.patterns):
            yield "no chip meets its conditions on arch and vendor"


def _may_exist(case: Case, arch: str) -> bool:
    glob = not arch.isalnum()
    vendors = [name for start, name in _VENDOR_PREFIXES.items() if arch.startswith(start)]
    if glob and not vendors:
        return True
    return _allows(case, "vendor", [*vendors, arch][0]) and (glob or _allows(case, "arch", arch))


def _idle_requirement(rule: Rule, cases: list[Case]) -> str | None:
    for name in rule.require:
        if not any(_allows(case, "op", op) for case in cases for op in REQUIREMENTS[name]):
            return f"requires {name} in vain: only {' and '.join(REQUIREMENTS[name])} take it"
    return None


def _overruled(rule: Rule, cases: list[Case], earlier: list[tuple[Rule, list[Case]]]) -> str | None:
    open_effects = _effects(rule)
    for other, wider in earlier:
        if open_effects & _effects(other) and all(
            any(all(_implied(test, case) for test in wide) for wide in wider) for case in cases
        ):
            open_effects -= _effects(other)
            if not open_effects:
                return f"can never match first: {other.source} matches whenever it does, and wins"
    return None


def _effects(rule: Rule) -> set[tuple[str, str]]:
    return {
        *(("rank", name) for name in (*rule.prefer, *rule.avoid)),
        *(("avoid", name) for name in rule.avoid),
        *(("require", name) for name in rule.require),
        *(("set", name) for name, _ in rule.knobs),
    }


def _implied(wide: Test, case: Case) -> bool:
    if isinstance(wide, Featured) and wide.fact != "exactly":
        facts = ("has", "exactly") if wide.fact == "has" else ("lacks",)
        return wide.features <= _features(case, *facts)
    return any(_narrows(test, wide) for test in case if test.fact == wide.fact)


def _narrows(test: Test, wide: Test) -> bool:
    if isinstance(test, Within) and isinstance(wide, Within):
        return all(any(a <= low and high <= b for a, b in wide.spans) for low, high in test.spans)
    if isinstance(test, Named) and isinstance(wide, Named):
        stars = [glob for glob in wide.patterns if "?" not in glob and "[" not in glob]
        return all(any(fnmatchcase(name, glob) for glob in stars) for name in test.patterns)
    return test == wide
