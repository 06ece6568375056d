"""Finds rules that are valid and yet can never do anything."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

from attnkit.policy.case_index import Case, CaseIndex, features_of, size_of
from attnkit.policy.conditions import AnyOf, Condition, Featured, Named, Within, live_tests
from attnkit.policy.rules import Rule, Source
from attnkit.policy.schema import LENGTHS, REQUIREMENTS, Vocabulary
from attnkit.policy.values import Word

_MOST_CASES = 256
_MOST_PAIRS_PER_VALUE = 256
_VENDOR_PREFIXES = {"gfx": "amd", "sm": "nvidia"}


@dataclass(frozen=True)
class Finding:
    source: Source
    text: str


def review(rules: Sequence[Rule], vocabulary: Vocabulary) -> list[Finding]:
    """Reports each rule that can never have an effect. It may miss some subtle ones."""
    domains = {
        name: tuple(fact.type.choices)
        for name, fact in vocabulary.facts.items()
        if isinstance(fact.type, Word)
    }
    findings = []
    live: list[tuple[Rule, list[Case]]] = []
    flawed: dict[int, str | None] = {}
    for number, rule in enumerate(rules):
        cases = _affordable_cases(rule)
        flaws = [next(_contradictions(case, domains), None) for case in cases]
        live.append((rule, [case for case, flaw in zip(cases, flaws, strict=True) if not flaw]))
        if flaws and all(flaws):
            flawed[number] = flaws[0]
    index = CaseIndex(live)
    for number, (rule, cases) in enumerate(live):
        if number in flawed:
            findings.append(Finding(rule.source, f"can never match: {flawed[number]}"))
        elif cases and (idle := _idle_requirement(rule, cases) or _overruled(rule, cases, index)):
            findings.append(Finding(rule.source, idle))
        index.admit(len(cases))
    return findings


def _affordable_cases(rule: Rule) -> list[Case]:
    """The rule's cases, or none if comparing its values in pairs would take too long."""
    cases = list(islice(_cases(rule.when), _MOST_CASES + 1))
    pairs = sum(size_of(case) ** 2 for case in cases)
    values = size_of(tuple(live_tests(rule.when, {})))
    return cases if len(cases) <= _MOST_CASES and pairs <= _MOST_PAIRS_PER_VALUE * values else []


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


def _contradictions(case: Case, domains: dict[str, tuple[str, ...]]) -> Iterator[str]:
    present = features_of(case, "has", "exactly")
    if both := present & features_of(case, "lacks"):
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
    for name in dict.fromkeys(rule.require):
        if not any(_allows(case, "op", op) for case in cases for op in REQUIREMENTS[name]):
            return f"requires {name} in vain: only {' and '.join(REQUIREMENTS[name])} take it"
    return None


def _overruled(rule: Rule, cases: list[Case], index: CaseIndex) -> str | None:
    winners: dict[str, None] = {}
    for case in cases:
        earlier = index.winners(rule, case)
        if earlier is None:
            return None
        winners |= dict.fromkeys(f"{other.source.file}:{other.source.line}" for other in earlier)
    named = " or ".join([*winners][:3] + ["another"] * (len(winners) > 3))
    return f"can never match first: {named} matches whenever it does, and wins"
