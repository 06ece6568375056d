"""The winners as the text of a policy file."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import yaml

from attnkit.bench.tune.search import Outcome
from attnkit.dispatch.facts import describe
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.recording import kind_of, octave
from attnkit.policy.schema import FORMAT_VERSION

_LENGTHS = ("batch", "q_len", "kv_len")
_WIDTH = 84


def scope_of(problem: Problem) -> Hashable:
    """Equal for problems that no rule can tell apart."""
    if "batch_invariant" in problem.features:
        return replace(problem, batch=0, q_len=0, kv_len=0)
    return problem


def policy_text(outcomes: Sequence[Outcome], machine: str, extends: str | None) -> str:
    """One rule for each problem on which the base does not choose the winner already."""
    head = {"version": FORMAT_VERSION, "description": f"Measured by attnkit tune on {machine}."}
    lines = [_dump(head | ({"extends": extends} if extends else {}), flow=False).rstrip(), "rules:"]
    crowd = Counter(kind_of(outcome.problem) for outcome in outcomes)
    for outcome in outcomes:
        problem, best = outcome.problem, outcome.best
        if best == outcome.base == outcome.default:
            lines.append(_comment(f"{describe(problem)}: the default is already the fastest."))
            continue
        rule = {
            "name": describe(problem),
            "when": _conditions(problem, exact=crowd[kind_of(problem)] > 1),
            "prefer": [best.backend],
            **({"set": dict(best.knobs)} if best.knobs else {}),
        }
        lines.append(_comment(_verdict(outcome)))
        lines += ["  " + line for line in _dump([rule], flow=None).splitlines()]
    if all(line.startswith("  #") for line in lines[2:]):
        lines[1] = "rules: []"
    return "\n".join(lines) + "\n"


def _conditions(problem: Problem, exact: bool) -> dict[str, Any]:
    """A rule's conditions. Each length becomes the range between two powers of two.

    With `exact`, which is for tuned problems that would share those ranges, it stays one number.
    """
    names = ("op", "dtype", "kv_dtype", "heads", "kv_heads", "head_dim", "value_dim", "alignment")
    when: dict[str, Any] = {"arch": problem.device.arch}
    when |= {name: getattr(problem, name) for name in names}
    when |= {"page_size": problem.page_size} if problem.page_size else {}
    for name in () if "batch_invariant" in problem.features else _LENGTHS:
        size = getattr(problem, name)
        low, high = octave(size)
        when[name] = size if exact or low == high else {"min": low, "max": high}
    return _Flow(when | {"exactly": sorted(problem.features)})


def _verdict(outcome: Outcome) -> str:
    parts = [f"{outcome.seconds[outcome.best] * 1e6:.1f} us, the best of {outcome.tried}"]
    rivals = {outcome.base: "the base", outcome.default: "the default"}
    for choice, title in rivals.items():
        if choice != outcome.best:
            gain = outcome.speedup(choice)
            parts.append(f"{gain:.2f}x {title} ({choice})" if gain else f"{title} failed")
    return "; ".join(parts) + "."


def _comment(text: str) -> str:
    return "  # " + "".join(letter if letter.isprintable() else " " for letter in text)


class _Flow(dict[str, Any]):
    """A mapping that is written in braces."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(
    _Flow, lambda dumper, data: dumper.represent_mapping("tag:yaml.org,2002:map", data, True)
)


def _dump(data: object, flow: bool | None) -> str:
    return yaml.dump(data, Dumper=_Dumper, default_flow_style=flow, sort_keys=False, width=_WIDTH)
