"""Finds the fastest right kernel for one problem."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle

import torch

from attnkit.bench.timing import Method, Pace, Step, Timing, race, synchronize
from attnkit.dispatch import registry
from attnkit.dispatch.backend import Backend, Kernel, Knobs, KnobValue
from attnkit.dispatch.decision import Decision, decide_by, spell
from attnkit.dispatch.notices import describe_error
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.trial import Trial
from attnkit.errors import KernelError
from attnkit.policy.rules import Rule, Source

MARGIN = 1.03
"""A rival must be this much faster than the default's choice, so that noise never wins."""

_SOURCE = Source(name="tune")
_FINALISTS = 3
_BURST_SECONDS = 0.003
# A backend this far behind after its first kernel will not catch up by its knobs.
_HOPELESS = 5
_DECODED_ROWS, _DECODED_LENGTHS = 2, 64
_OPEN_VALUES = {"kv_splits": (0, 1, 2, 4, 8, 16, 32, 64)}


@dataclass(frozen=True)
class Choice:
    """A backend with a value for each of its knobs."""

    backend: str
    knobs: tuple[tuple[str, KnobValue], ...]

    @staticmethod
    def of(backend: str, knobs: Knobs) -> "Choice":
        return Choice(backend, tuple(sorted(knobs.items())))

    def __str__(self) -> str:
        return " ".join([self.backend, *(f"{name}={spell(value)}" for name, value in self.knobs)])


@dataclass(kw_only=True)
class Outcome:
    """What the race for one problem showed."""

    problem: Problem
    best: Choice
    default: Choice
    base: Choice
    """What the policy being improved on chooses."""
    seconds: dict[Choice, float]
    """The times in the final, which `default` and `base` reach unless they failed."""
    tried: int
    failures: dict[Choice, str] = field(default_factory=dict)

    def speedup(self, over: Choice) -> float | None:
        return self.seconds[over] / self.seconds[self.best] if over in self.seconds else None


def tune(
    problem: Problem,
    device: torch.device,
    *,
    default_rules: Sequence[Rule],
    base_rules: Sequence[Rule],
    budget: int,
    report: Callable[[str], None] = lambda text: None,
) -> Outcome:
    """Tries up to `budget` kernels of each backend that `base_rules` permit."""
    base = decide_by(base_rules, problem)
    first = _chosen(base)
    permitted = [first.backend] + ([] if base.forced else base.alternatives)
    # The base's requirements hold for every contestant.
    problem = base.problem
    barred = Rule(source=_SOURCE, avoid=tuple(set(registry.backends()) - set(permitted)))
    usual = decide_by([barred, *default_rules], problem)
    default = _chosen(usual) if usual.backend else first
    contest = _Contest(problem, device, report)
    contest.enter(default)
    contest.enter(first)
    for name in permitted:
        backend = _backend(name)
        if not (backend.last_resort and device.type == "cuda" and contest.seconds):
            forced = Rule(source=_SOURCE, force=name)
            start = _chosen(decide_by([forced, *default_rules], problem))
            contest.explore(start, list(_choices(backend, problem, start)), budget)
    best, seconds = contest.final(default, first)
    return Outcome(
        problem=problem,
        best=best,
        default=default,
        base=first,
        seconds=seconds,
        tried=len(contest.seconds) + len(contest.failures),
        failures=contest.failures,
    )


def _backend(name: str) -> Backend:
    backend = registry.backends()[name]
    assert isinstance(backend, Backend)
    return backend


def _chosen(decision: Decision) -> Choice:
    if decision.backend is None:
        raise decision.error()
    return Choice.of(decision.backend, decision.knobs)


def _choices(backend: Backend, problem: Problem, start: Choice) -> Iterator[Choice]:
    # An open knob that is not tuned here, such as a threshold, keeps the value that the policy gave
    # it.
    given = dict(start.knobs)
    open_knobs = {name: given.get(name, own) for name, own in backend.open_knobs(problem).items()}
    changes = [{name: value} for name in open_knobs for value in _OPEN_VALUES.get(name, ())]
    for variant in backend.variants(problem):
        for change in changes or [{}]:
            yield Choice.of(backend.name, {**variant, **open_knobs, **change})


class _Contest:
    def __init__(
        self, problem: Problem, device: torch.device, report: Callable[[str], None]
    ) -> None:
        self.problem, self.device, self.report = problem, device, report
        self.trial = Trial(problem, device)
        self.kernels: dict[Choice, Kernel] = {}
        self.seconds: dict[Choice, float] = {}
        self.failures: dict[Choice, str] = {}

    def enter(self, choice: Choice) -> None:
        """Builds, checks and roughly times one kernel."""
        if choice in self.seconds or choice in self.failures:
            return
        self.report(str(choice))
        backend = _backend(choice.backend)
        try:
            kernel = backend.kernel(self.problem, dict(choice.knobs))
            self.trial.verify(kernel)
        except Exception as error:
            # After a fault on the GPU this raises, and nothing more could be measured.
            synchronize(self.device)
            self.failures[choice] = describe_error(error)
            return
        self.kernels[choice] = kernel
        self.seconds |= self._race([choice], "graph", rounds=2)

    def explore(self, start: Choice, choices: list[Choice], budget: int) -> None:
        """Walks from `start`, always to the untried kernel nearest to this backend's best."""
        self.enter(start)
        for _ in range(budget - 1):
            times = {c: t for c, t in self.seconds.items() if c.backend == start.backend}
            untried = [c for c in choices if c not in self.seconds and c not in self.failures]
            if not untried or (
                times and min(times.values()) > _HOPELESS * min(self.seconds.values())
            ):
                return
            leader = min(times, key=times.__getitem__, default=start)
            self.enter(min(untried, key=partial(_remoteness, leader, list(times))))

    def final(self, default: Choice, base: Choice) -> tuple[Choice, dict[Choice, float]]:
        """The winner, from a longer race in which all contestants take turns."""
        fastest = sorted(self.seconds, key=self.seconds.__getitem__)[:_FINALISTS]
        finalists = [c for c in dict.fromkeys([default, base, *fastest]) if c in self.seconds]
        self.report("the final")
        seconds = self._race(finalists, "graph", rounds=9)
        if not seconds:
            raise KernelError("; ".join(f"{c} failed: {why}" for c, why in self.failures.items()))
        ranked = sorted(seconds, key=seconds.__getitem__)
        if default not in seconds:
            return ranked[0], seconds
        rivals = [choice for choice in ranked if seconds[choice] * MARGIN < seconds[default]]
        if rivals:
            # Called eagerly, a kernel's launch may cost more than the kernel gains.
            eager = self._race([default, *rivals], "events", rounds=5)
            limit = MARGIN * eager.get(default, math.inf)
            rivals = [choice for choice in rivals if choice in eager and eager[choice] <= limit]
        return next(iter(rivals), default), seconds

    def _step(self, choice: Choice, method: Method) -> Step:
        """Eager decoding has a new length at each step, for which cuDNN builds a new plan."""
        p, kernel, call = self.problem, self.kernels[choice], self.trial.call
        decodes = p.op == "forward" and p.q_len <= _DECODED_ROWS < p.kv_len
        if method == "graph" or not decodes or p.features & {"mask", "varlen"}:
            return partial(kernel, call)
        capability = _backend(choice.backend).capabilities[p.op]
        calls = cycle(
            [
                replace(call, k=call.k[:, :, :length], v=call.v[:, :, :length])
                for length in range(p.kv_len, p.kv_len // 2, -1)[:_DECODED_LENGTHS]
                if not capability.refusals(replace(p, kv_len=length))
            ]
        )
        return lambda: kernel(next(calls))

    def _race(self, choices: list[Choice], method: Method, rounds: int) -> dict[Choice, float]:
        with torch.no_grad():
            steps = {str(choice): self._step(choice, method) for choice in choices}
            timings = race(
                steps,
                self.device,
                method=method,
                rounds=rounds,
                pace=Pace(_BURST_SECONDS, _BURST_SECONDS),
            )
        seconds = {}
        for choice, timing in zip(choices, timings.values(), strict=True):
            if isinstance(timing, Timing):
                seconds[choice] = timing.seconds
            else:
                self.failures[choice] = describe_error(timing)
        return seconds


def _remoteness(leader: Choice, tried: list[Choice], choice: Choice) -> tuple[int, int, float]:
    """A sort key for which kernel to try next.

    It prefers the fewest knobs changed from the leader, then the knob that has been varied least,
    then the smallest change.
    """
    old = dict(leader.knobs)
    changed = {name: value for name, value in choice.knobs if old.get(name) != value}
    varied = sum(len({dict(other.knobs).get(name) for other in tried}) for name in changed)
    steps = (
        abs(value - was) / (value + was)
        for name, value in changed.items()
        if isinstance(value, int) and isinstance(was := old.get(name), int)
    )
    return len(changed), varied, sum(steps)
