"""Turns a decision into a kernel, moving on to the next backend when one cannot be built."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from attnkit.dispatch import registry
from attnkit.dispatch.backend import Backend, Kernel, Knobs
from attnkit.dispatch.candidate import Candidate
from attnkit.dispatch.decision import Decision, decide_by, failures, spell
from attnkit.dispatch.facts import describe
from attnkit.dispatch.notices import describe_error, inform_once, warn_once
from attnkit.dispatch.problem import Problem
from attnkit.errors import CompileError, InputError
from attnkit.policy.environment import settings
from attnkit.policy.rules import Rule

# Running out of memory says nothing about a kernel, and the next backend would need no less.
_NOT_THE_KERNELS_FAULT = (torch.OutOfMemoryError, MemoryError, InputError)


class Plan:
    """A backend's name, its knobs and its kernel. Call `plan.kernel(call)`."""

    __slots__ = ("_problem", "_rules", "_waived", "backend", "features", "kernel", "knobs")

    backend: str
    knobs: Knobs
    kernel: Kernel
    features: frozenset[str]
    """The problem's, and those that the policy requires."""

    def __init__(self, rules: Sequence[Rule], problem: Problem, waived: Collection[str]) -> None:
        self._rules, self._problem, self._waived = rules, problem, waived
        self._choose()

    def _choose(self) -> None:
        while True:
            decision = decide_by(self._rules, self._problem, self._waived)
            chosen = decision.chosen
            if chosen is None:
                raise decision.error()
            backend = registry.backends()[chosen.name]
            assert isinstance(backend, Backend)
            try:
                kernel = backend.kernel(chosen.problem, chosen.knobs)
                break
            except Exception as error:
                _give_up(decision, chosen, error)
        self.backend, self.knobs, self.features = chosen.name, chosen.knobs, chosen.problem.features
        self.kernel = self._on_probation(kernel, decision, chosen)
        _report(decision, chosen)

    def _on_probation(self, kernel: Kernel, decision: Decision, chosen: Candidate) -> Kernel:
        """Some backends compile at the first launch. After that the plan holds the bare kernel."""

        def first_launch(call: Any) -> Any:
            try:
                result = kernel(call)
            except (CompileError, ImportError) as error:
                _give_up(decision, chosen, error)
                self._choose()
                return self.kernel(call)
            self.kernel = kernel
            return result

        return first_launch


def _give_up(decision: Decision, chosen: Candidate, error: Exception) -> None:
    """Rules this kernel out for the process, or raises `error` if no other may take its place."""
    if decision.forced or not decision.alternatives or isinstance(error, _NOT_THE_KERNELS_FAULT):
        raise error
    reason = f"its kernel failed: {describe_error(error)}"
    failures[chosen.kernel_key] = reason
    warn_once(
        ("failed", chosen.name, type(error)),
        f"attnkit is falling back from {chosen.name} to {decision.alternatives[0]} for "
        f"{describe(chosen.problem)}, because {reason}",
    )


def _report(decision: Decision, chosen: Candidate) -> None:
    if settings().log:
        inform_once(f"attnkit: {decision}")
    for wish in chosen.unmet:
        instead = chosen.knobs.get(wish.knob)
        outcome = "has no such knob" if instead is None else f"uses {spell(instead)}"
        warn_once(
            ("unmet", chosen.name, wish.knob, wish.value),
            f"attnkit cannot honour {wish.knob}={spell(wish.value)} from {wish.rule.source}: "
            f"{chosen.name} {outcome} for {describe(chosen.problem)}",
        )
