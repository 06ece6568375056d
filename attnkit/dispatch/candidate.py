"""One backend weighed for one problem: why it cannot run it, or with which knobs it would."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from attnkit.dispatch.backend import Backend, Chooser, Knobs, KnobValue
from attnkit.dispatch.notices import describe_error
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.registry import Broken, why_unavailable
from attnkit.policy.cascade import Request, Wish
from attnkit.policy.rules import Rule


@dataclass(kw_only=True)
class Candidate:
    name: str
    problem: Problem
    """With the features that the policy requires."""
    required: dict[str, Rule]
    wishes: dict[str, Wish]
    """For each knob, the value that the highest-ranking rule asks for."""
    reasons: list[str] = field(default_factory=list)
    unavailable: str | None = None
    """Why the backend can run no call at all on this device, if that is so."""
    knobs: dict[str, KnobValue] = field(default_factory=dict)
    last_resort: bool = False
    chooser: Chooser | None = None
    """The backend's estimate, which picked among the remaining variants by the exact lengths."""
    rivals: list[Knobs] = field(default_factory=list)
    """The knobs that the chooser's `candidates` would give for other lengths."""

    @property
    def unmet(self) -> list[Wish]:
        """The user's wishes that the knobs in effect do not honour."""
        wishes = self.wishes.values()
        return [w for w in wishes if w.rule.by_user and self.knobs.get(w.knob) != w.value]

    def honours(self, knob: str) -> bool:
        wish = self.wishes.get(knob)
        return wish is not None and wish.rule.by_user and self.knobs.get(knob) == wish.value

    @property
    def kernel_key(self) -> Hashable:
        """Equal for candidates that run the same kernel."""
        shape = replace(self.problem, batch=0, q_len=0, kv_len=0)
        return self.name, shape, frozenset(self.knobs.items())


def weigh(
    name: str,
    backend: Backend | Broken,
    problem: Problem,
    request: Request,
    known: dict[Hashable, Any] | None = None,
) -> Candidate:
    """`known` keeps the variants of problems that differ only in their lengths."""
    problem = replace(problem, features=problem.features.union(request.required))
    wishes = request.wishes
    candidate = Candidate(name=name, problem=problem, required=request.required, wishes={})
    for wish in wishes:
        candidate.wishes.setdefault(wish.knob, wish)
    if avoider := request.avoider(name):
        candidate.reasons.append(f"avoided by {avoider.source}")
    if reason := why_unavailable(backend, problem.device):
        candidate.reasons.append(reason)
        candidate.unavailable = reason
    if isinstance(backend, Broken):
        return candidate
    candidate.last_resort = backend.last_resort
    capability = backend.capabilities.get(problem.op)
    try:
        candidate.reasons += (
            capability.refusals(problem) if capability else [f"has no {problem.op}"]
        )
        if not candidate.reasons:
            known, key = {} if known is None else known, (name, problem.features)
            if key not in known:
                known[key] = backend.variants(problem)
            # Overruled wishes come last: they decide only what the others leave open.
            _configure(candidate, backend, known[key], [*candidate.wishes.values(), *wishes])
    except Exception as error:
        candidate.reasons.append(f"failed to describe its kernels: {describe_error(error)}")
    return candidate


def _configure(
    candidate: Candidate, backend: Backend, variants: Sequence[Knobs], wishes: Sequence[Wish]
) -> None:
    if not variants:
        candidate.reasons.append(f"has no kernel that fits {candidate.problem.device.arch}")
        return
    for wish in wishes:
        variants = _nearest(variants, wish)
    if len(variants) > 1:
        candidate.chooser = backend.chooser(candidate.problem, variants)
    index = candidate.chooser(candidate.problem) if candidate.chooser else 0
    opened = {}
    for knob, default in backend.open_knobs(candidate.problem).items():
        wanted = candidate.wishes.get(knob)
        opened[knob] = wanted.value if wanted else default
    candidate.knobs = {**variants[index], **opened}
    rivals = getattr(candidate.chooser, "candidates", ())
    candidate.rivals = [{**variants[rival], **opened} for rival in rivals]
    # A training call has one set of knobs, so one meant for the other pass is not reported.
    others = "kv_splits" if candidate.problem.op == "backward" else "backward"
    if others not in candidate.knobs:
        candidate.wishes.pop(others, None)


def _nearest(variants: Sequence[Knobs], wish: Wish) -> Sequence[Knobs]:
    distances = [_distance(variant.get(wish.knob), wish.value) for variant in variants]
    least = min(distances)
    return [v for v, distance in zip(variants, distances, strict=True) if distance == least]


def _distance(value: KnobValue | None, wanted: KnobValue) -> float:
    if isinstance(value, int) and isinstance(wanted, int):
        return abs(value - wanted)
    return 0 if value == wanted else float("inf")
