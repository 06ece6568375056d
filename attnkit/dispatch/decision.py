"""Chooses a backend and its knobs. `explain` and the dispatcher both ask here."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from attnkit.dispatch import layers, registry
from attnkit.dispatch.backend import Chooser, Knobs, KnobValue
from attnkit.dispatch.candidate import Candidate, weigh
from attnkit.dispatch.facts import describe, facts_of
from attnkit.dispatch.layers import PolicyLike
from attnkit.dispatch.problem import Problem
from attnkit.errors import NoBackendError
from attnkit.policy.cascade import Request
from attnkit.policy.rules import Rule

failures: dict[Hashable, str] = {}
"""Why a kernel failed in this process, by `Candidate.kernel_key`."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Decision:
    """Who runs a call, how, and why. Printing it gives the whole story."""

    problem: Problem
    """With the features that the policy requires."""
    backend: str | None
    """None if no permitted backend can run the call."""
    requested: dict[str, KnobValue]
    """The knobs that the policy asked for."""
    knobs: dict[str, KnobValue]
    """The knobs in effect."""
    rejected: dict[str, list[str]]
    """All the reasons of each backend that cannot run the call."""
    unavailable: dict[str, str]
    """Of those backends, the ones that can run no call at all on the device, and why."""
    sources: dict[str, str]
    """What chose `backend`, each requested knob, and each requirement."""
    alternatives: list[str]
    """The other backends that could run the call, in order."""
    forced: bool
    """Whether `backend=` or `ATTNKIT_BACKEND` permits one backend only."""
    asked_for: bool
    """Whether the user named `backend` as the first choice."""
    passed_over: list[str]
    """The preferred backends that rank above `backend`."""
    chosen: Candidate | None = field(compare=False)
    choosers: tuple[Chooser, ...] = field(compare=False)
    """Lengths on the same side of each limit get the same decision if these answer the same."""
    notes: tuple[str, ...] = ()
    """What else `explain` has to say of the call."""
    tiles: Any = field(default=None, compare=False)
    """From `explain`, for a dense or packed call with a mask: its `ops.tile_map.TileMap`."""

    def choices(self) -> list[tuple[str, str, str]]:
        """What was chosen, its value and its source: the backend, requirements, then knobs."""
        rows = [("backend", self.backend or "none", self.sources["backend"])]
        names = [name for name in self.sources if name in self.problem.features]
        rows += [("require", name, self.sources[name]) for name in names]
        estimated = self.chosen and self.chosen.chooser
        own = "the backend's estimate of the fastest" if estimated else "the backend's own choice"
        for knob in {**self.requested, **self.knobs}:
            value = spell(self.knobs[knob]) if knob in self.knobs else "not honoured"
            source = self.sources.get(knob, own)
            if knob in self.requested and self.knobs.get(knob) != self.requested[knob]:
                how = "not honoured: " if knob in self.knobs else ""
                source = f"{how}{spell(self.requested[knob])} was requested by {source}"
            rows.append((knob, value, source))
        return rows

    def verdicts(self) -> list[tuple[str, str]]:
        """One line for each rejected backend. An unavailable one's other reasons do not matter."""
        return [(n, self.unavailable.get(n) or "; ".join(why)) for n, why in self.rejected.items()]

    def as_dict(self) -> dict[str, Any]:
        """The decision in JSON's types."""
        names = ("backend", "requested", "knobs", "rejected", "sources", "alternatives")
        return {name: getattr(self, name) for name in names}

    def error(self) -> NoBackendError:
        """What a call raises when there is no backend."""
        summary = f"no backend can run {describe(self.problem)}"
        if self.forced:
            summary = f"{self.sources['backend']} cannot run {describe(self.problem)}"
            if self.alternatives:
                summary += f". These could: {', '.join(self.alternatives)}"
        return NoBackendError(summary, self.rejected)

    def __repr__(self) -> str:
        rows = self.choices()
        rows += [("rejected", name, why) for name, why in self.verdicts()]
        rows += [("also able", name, "") for name in self.alternatives]
        left, middle = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"  {what:{left}}  {value:{middle}}  {why}".rstrip() for what, value, why in rows]
        notes = self.notes if self.tiles is None else (self.tiles, *self.notes)
        return "\n".join([describe(self.problem), *lines, *(f"  {note}" for note in notes)])


def spell(value: KnobValue) -> str:
    """A knob's value as a policy file has it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def decide(
    problem: Problem,
    backend: str | None = None,
    policy: PolicyLike | None = None,
    knobs: Knobs | None = None,
    waived: Collection[str] = (),
) -> Decision:
    """The decision for `problem` under the call's arguments. Nothing is compiled or run.

    `waived` names requirements that the call turns down, as `deterministic=False` does.
    """
    return decide_by(layers.stack(backend, policy, knobs), problem, waived)


def decide_by(
    rules: Sequence[Rule],
    problem: Problem,
    waived: Collection[str] = (),
    variants: dict[Hashable, Any] | None = None,
) -> Decision:
    """The decision under exactly these rules, strongest first.

    Decisions that differ only in their lengths may share `variants`, which saves most of the time.
    """
    facts = facts_of(problem)
    request = Request(rules, facts, waived)
    order, preferred = request.order, request.preferred
    forced = order.force if order else None
    candidates = [
        weigh(name, backend, problem, Request(rules, {**facts, "backend": name}, waived), variants)
        for name, backend in registry.backends().items()
    ]
    ranks = {name: rank for rank, name in enumerate(preferred)}
    candidates.sort(key=lambda c: (c.name != forced, ranks.get(c.name, len(ranks)), c.last_resort))
    for candidate in candidates:
        if candidate.name != forced and (failure := failures.get(candidate.kernel_key)):
            candidate.reasons.append(failure)
    able = [candidate for candidate in candidates if not candidate.reasons]
    chosen = able[0] if able and forced in (None, able[0].name) else None

    if order and forced:
        why = str(order.source)
    elif chosen is None:
        why = "every backend declined"
    elif not (order and order.by_user) and (better := _more_obliging(able)) is not chosen:
        wish = next(wish for wish in chosen.unmet if better.honours(wish.knob))
        why = f"ahead of {chosen.name}, which cannot honour {wish.knob} from {wish.rule.source}"
        chosen = better
    elif chosen.name in preferred:
        why = str(preferred[chosen.name].source)
    else:
        why = "the last resort" if chosen.last_resort else "the first that can run the call"

    asked = chosen or (candidates[0] if forced else weigh("", _NOBODY, problem, request))
    ahead = candidates[: candidates.index(chosen) + 1] if chosen else []
    return Decision(
        problem=asked.problem,
        backend=chosen.name if chosen else None,
        requested={knob: wish.value for knob, wish in asked.wishes.items()},
        knobs=dict(asked.knobs),
        rejected={c.name: c.reasons for c in candidates if c.reasons},
        unavailable={c.name: c.unavailable for c in candidates if c.unavailable},
        sources={
            "backend": why,
            **{name: str(rule.source) for name, rule in asked.required.items()},
            **{knob: str(wish.rule.source) for knob, wish in asked.wishes.items()},
        },
        alternatives=[candidate.name for candidate in able if candidate is not chosen],
        forced=forced is not None,
        asked_for=bool(order and order.by_user and asked.name in (forced, *order.prefer[:1])),
        passed_over=[name for name in preferred if ranks[name] < ranks.get(asked.name, len(ranks))],
        chosen=chosen,
        # A backend ahead may have failed with this variant only.
        choosers=tuple(c.chooser for c in ahead if c.chooser),
    )


_NOBODY = registry.Broken("stands for no backend")


def _more_obliging(able: Sequence[Candidate]) -> Candidate:
    """The first candidate that best honours the knobs which the user set for the top backend.

    Knobs from higher-ranking rules count first.
    """
    leader = able[0]
    knobs = [knob for knob, wish in leader.wishes.items() if wish.rule.by_user]
    rivals = [leader, *(candidate for candidate in able[1:] if not candidate.last_resort)]
    return min(rivals, key=lambda candidate: [not candidate.honours(knob) for knob in knobs])
