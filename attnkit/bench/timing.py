"""Timing several functions fairly: interleaved, in short bursts, with a rest between them."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch

Step = Callable[[], object]
Method = Literal["graph", "events", "wall", "host"]
"""CUDA-graph replays, eager calls between CUDA events, or the host's clock, which for `host` stops
before the GPU has finished."""

# A graph this long makes the gap between two replays negligible.
_GRAPH_SECONDS = 1e-3
_MAX_CALLS_PER_GRAPH = 100
_SETTLED = 0.01
"""The standard error of a median, as a share of it, under which no more rounds are added."""
_MOST_ROUNDS_PER_ROUND = 10
_MOST_RESTS = 10


@dataclass(frozen=True)
class Pace:
    """In seconds: a burst, the rest after it, and how long to add rounds for."""

    burst: float = 0.008
    rest: float = 0.008
    patience: float = 3


STEADY, BRISK = Pace(), Pace(0.004, 0.002, 0.3)


@dataclass(frozen=True, slots=True)
class Timing:
    """How long one call takes."""

    seconds: float
    """The median over the bursts."""
    spread: float
    """The slowest burst less the fastest, as a fraction of the median."""
    method: Method
    """What was used: `events` stands in for `graph` if the function cannot be captured."""


def synchronize(device: torch.device) -> None:
    """Wait for the device. After a kernel has faulted, this raises for the rest of the process."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def race(
    steps: Mapping[str, Step],
    device: torch.device,
    *,
    method: Method = "graph",
    rounds: int = 5,
    pace: Pace = STEADY,
    on_turn: Callable[[str], None] = lambda name: None,
) -> dict[str, Timing | Exception]:
    """Each step's timing, or the exception that it raised. A GPU must be the current one.

    Given four `rounds` or more, it adds some for all steps while any step's median is uncertain.
    """
    method = method if device.type == "cuda" else "wall"
    failures: dict[str, Exception] = {}
    runners: dict[str, _Runner] = {}
    graphs = _Graphs()

    @contextmanager
    def turn(name: str) -> Iterator[None]:
        on_turn(name)
        try:
            yield
        except Exception as error:
            synchronize(device)
            failures[name] = error
            runners.pop(name, None)

    for name, step in steps.items():
        with turn(name):
            runners[name] = _Runner(step, device, method, pace.burst, graphs)
    time.sleep(pace.rest)
    deadline = time.perf_counter() + pace.patience
    for index in range(rounds * _MOST_ROUNDS_PER_ROUND):
        if index >= rounds and (
            time.perf_counter() > deadline or not any(r.uncertain() for r in runners.values())
        ):
            break
        for name in list(runners)[:: -1 if index % 2 else 1]:
            with turn(name):
                runners[name].burst()
                # A step that outlasts a burst would leave the next one a card at its power limit.
                overrun = min(runners[name].samples[-1] / pace.burst, _MOST_RESTS)
                time.sleep(pace.rest * (max(overrun, 1) if device.type == "cuda" else 1))
    return {name: failures[name] if name in failures else runners[name].timing() for name in steps}


def record_graph(step: Step, calls: int, pool: Any) -> torch.cuda.CUDAGraph:
    """A graph of `calls` steps, captured on the current stream into the memory of `pool`."""
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would empty the allocator's cache, which costs more than a race.
    graph.capture_begin(pool=pool)
    try:
        for _ in range(calls):
            step()
    finally:
        graph.capture_end()
    return graph


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Graphs:
    """The graphs of one race.

    They share one memory pool, because the addresses of its buffers affect a short call's time.
    """

    def __init__(self) -> None:
        self._latest: torch.cuda.CUDAGraph | None = None

    def capture(self, step: Step, calls: int) -> Step:
        # A pool lives as long as one of its graphs does, and a failed capture may spoil it.
        earlier, self._latest = self._latest, None
        torch.cuda.synchronize()
        with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
            # Libraries set up a workspace on their first call on a stream.
            step()
            torch.cuda.synchronize()
            graph = record_graph(step, calls, earlier.pool() if earlier else None)
        self._latest = graph
        return graph.replay


class _Runner:
    def __init__(
        self,
        step: Step,
        device: torch.device,
        method: Method,
        burst_seconds: float,
        graphs: _Graphs,
    ) -> None:
        self.run, self.device, self.method = step, device, method
        self.calls_per_run = 1
        self.samples: list[float] = []
        step()
        if method == "graph":
            try:
                self._capture(step, graphs)
            except RuntimeError:
                self.run, self.method = step, "events"
            self.run()
        self.runs = max(1, round(burst_seconds / self._time(1)))

    def _capture(self, step: Step, graphs: _Graphs) -> None:
        # A graph of one call is timed first. Sizing the graph from the eager time would give a step
        # that is slow to launch too few calls.
        self.run = graphs.capture(step, 1)
        self.run()
        if (calls := min(_MAX_CALLS_PER_GRAPH, int(_GRAPH_SECONDS / self._time(1)))) > 1:
            self.run, self.calls_per_run = graphs.capture(step, calls), calls

    def burst(self) -> None:
        self.samples.append(self._time(self.runs) / self.calls_per_run)

    def uncertain(self) -> bool:
        if len(self.samples) < 4:
            return False
        low, median, high = statistics.quantiles(self.samples)
        # For normal noise the standard error of a median is about this.
        return (high - low) / math.sqrt(len(self.samples)) > _SETTLED * median

    def timing(self) -> Timing:
        median = statistics.median(self.samples)
        return Timing(median, (max(self.samples) - min(self.samples)) / median, self.method)

    def _time(self, runs: int) -> float:
        synchronize(self.device)
        if runs > 1:
            # One untimed run, so that the clock does not start on an idle GPU or on cold host
            # caches.
            self.run()
        if self.method in ("wall", "host"):
            synchronize(self.device)
            began = time.perf_counter()
            for _ in range(runs):
                self.run()
            if self.method == "wall":
                synchronize(self.device)
            return (time.perf_counter() - began) / runs
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(runs):
            self.run()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1e-3 / runs
