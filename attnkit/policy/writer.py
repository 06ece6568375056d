"""From rules back to the data of a policy file."""

import math
from typing import Any

from attnkit.policy.conditions import AnyOf, Condition, Featured, Named, Versioned
from attnkit.policy.rules import Rule
from attnkit.policy.values import Json


def rule_as_data(rule: Rule) -> Json:
    """The YAML data from which the reader would build this rule."""
    fields = {
        "name": rule.source.name,
        "when": _conditions(rule.when),
        "prefer": list(rule.prefer),
        "avoid": list(rule.avoid),
        "require": list(rule.require),
        "set": dict(rule.knobs),
    }
    return {key: value for key, value in fields.items() if value}


def _conditions(conditions: tuple[Condition, ...]) -> Json:
    data: Json = {}
    for test in conditions:
        values: list[Any]
        if isinstance(test, AnyOf):
            data["any"] = [_conditions(alternative) for alternative in test.alternatives]
            continue
        if isinstance(test, Featured):
            data[test.fact] = sorted(test.features)
            continue
        if isinstance(test, Named):
            values = list(test.patterns)
        elif isinstance(test, Versioned):
            values = [str(specifiers) for specifiers in test.specifiers]
        else:
            values = [_span(*span) for span in test.spans]
        data[test.fact] = values[0] if len(values) == 1 else values
    return data


def _span(low: float, high: float) -> float | Json:
    if isinstance(low, int) and high == low + 1:
        return low
    bounds: Json = {"min": low} if low > -math.inf else {}
    if high < math.inf:
        bounds |= {"max": high - 1} if isinstance(high, int) and high else {"below": high}
    return bounds
