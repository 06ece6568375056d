"""Turns a decision into a kernel, moving on to the next backend when one proves unfit."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch

from attnkit.dispatch import ahead, first_use, registry
from attnkit.dispatch.backend import Backend, Chooser, Kernel, Knobs
from attnkit.dispatch.candidate import Candidate
from attnkit.dispatch.decision import Decision, decide_by, failures, spell
from attnkit.dispatch.facts import describe
from attnkit.dispatch.guard import guarded
from attnkit.dispatch.notices import describe_error, inform_once, warn_once
from attnkit.dispatch.problem import Problem
from attnkit.errors import CompileError, InputError
from attnkit.policy.environment import settings
from attnkit.policy.rules import Rule

# Running out of memory says nothing about a kernel, and the next backend would need no less.
_NOT_THE_KERNELS_FAULT = (torch.OutOfMemoryError, MemoryError, InputError)


class Plan:
    """A backend's name, its knobs and its kernel. Call `plan.kernel(call)`."""

    __slots__ = (
        "_problem",
        "_rules",
        "_variants",
        "_waived",
        "backend",
        "choosers",
        "features",
        "gives_lse",
        "kernel",
        "knobs",
        "kv_lens",
        "own_dropout",
    )

    backend: str
    knobs: Knobs
    kernel: Kernel
    features: frozenset[str]
    """The problem's, and those that the policy requires."""
    gives_lse: bool
    own_dropout: bool
    choosers: tuple[Chooser, ...]
    kv_lens: range
    """Numbers of keys that are known to get this plan too, with the other sizes as they are."""

    def __init__(
        self,
        rules: Sequence[Rule],
        problem: Problem,
        waived: Collection[str],
        variants: dict[Hashable, Any] | None = None,
    ) -> None:
        self._rules, self._problem, self._waived = rules, problem, waived
        self._variants, self.kv_lens = variants, range(0)
        self._choose(fell_back=False)

    def _choose(self, fell_back: bool) -> None:
        decision = decide_by(self._rules, self._problem, self._waived, self._variants)
        chosen = decision.chosen
        if chosen is None:
            raise decision.error()
        backend = registry.backends()[chosen.name]
        assert isinstance(backend, Backend)
        try:
            kernel = ahead.kernels.get(chosen.kernel_key)
            kernel = kernel or backend.kernel(chosen.problem, chosen.knobs)
            unproven = backend.needs_first_use_check(chosen.problem.device)
        except Exception as error:
            self._move_on(decision, chosen, error)
            return
        packed = "varlen" in chosen.problem.features
        safe = kernel if backend.checks_indices else guarded(kernel, chosen.problem.op, packed)

        def first_launch(call: Any) -> Any:
            """Runs the kernel for the first time, which is when some backends compile it.

            After that has succeeded, the plan calls the kernel directly.
            """
            nonlocal unproven
            checking = unproven and first_use.can_check_now(chosen.problem.device)
            try:
                if checking:
                    first_use.check(backend, chosen.problem, chosen.knobs, kernel)
                    checking = unproven = False
                result = safe(call)
            except Exception as error:
                if not (checking or isinstance(error, CompileError | ImportError)):
                    raise
                self._move_on(decision, chosen, error)
                return self.kernel(call)
            if not unproven:
                self.kernel = safe
            return result

        self.backend, self.knobs, self.features = chosen.name, chosen.knobs, chosen.problem.features
        self.kernel, self.choosers = first_launch, decision.choosers
        self.gives_lse = getattr(kernel, "gives_lse", True)
        self.own_dropout = backend.own_dropout and "dropout" in self.features
        _report(decision, chosen, fell_back)

    def _move_on(self, decision: Decision, chosen: Candidate, error: Exception) -> None:
        """Rules this kernel out for the process, or raises if no other may take its place."""
        if (
            decision.forced
            or not decision.alternatives
            or isinstance(error, _NOT_THE_KERNELS_FAULT)
        ):
            raise error
        reason = f"its kernel failed: {describe_error(error)}"
        failures[chosen.kernel_key] = reason
        warn_once(
            ("failed", chosen.name, type(error).__name__),
            f"attnkit is falling back from {chosen.name} to {decision.alternatives[0]} for "
            f"{describe(chosen.problem)}, because {reason}",
        )
        self._choose(fell_back=True)


def _what_to_install(backend: Backend, problem: Problem) -> str | None:
    """For a backend that would take the problem on this GPU, but for a missing package."""
    capability, device = backend.capabilities.get(problem.op), problem.device
    if device.vendor == "cpu" or device.emulated or not capability or capability.refusals(problem):
        return None
    reason = registry.why_unavailable(backend, device)
    return reason if reason and "install" in reason else None


def _report(decision: Decision, chosen: Candidate, fell_back: bool) -> None:
    problem = chosen.problem
    if settings().log:
        inform_once(f"attnkit: {decision}")
    for wish in chosen.unmet:
        instead = chosen.knobs.get(wish.knob)
        outcome = "has no such knob" if instead is None else f"uses {spell(instead)}"
        warn_once(
            ("unmet", chosen.name, wish.knob, wish.value),
            f"attnkit cannot honour {wish.knob}={spell(wish.value)} from {wish.rule.source}: "
            f"{chosen.name} {outcome} for {describe(problem)}",
        )
    if decision.asked_for:
        return
    for name in decision.passed_over:
        if isinstance(passed := registry.backends().get(name), registry.Broken):
            warn_once(name, f"attnkit is falling back from {name}, which {passed.reason}")
        elif passed and not chosen.last_resort and (advice := _what_to_install(passed, problem)):
            warn_once(name, f"attnkit is using {chosen.name} in place of {name}: {advice}")
    if chosen.last_resort and problem.device.vendor not in ("cpu", "meta") and not fell_back:
        reasons = [f"{name}: {'; '.join(why)}" for name, why in decision.rejected.items()]
        warn_once(
            ("last resort", *reasons),
            f"attnkit is falling back to {chosen.name}, which is slow, for {describe(problem)}. "
            + ". ".join(reasons),
        )
