"""Times every variant of a problem in a tenth of a second, which `race` cannot."""

import statistics
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from attnkit.backends.cuda import backend
from attnkit.backends.cuda.estimates import is_sensible, suits_pairs
from attnkit.bench.timing import record_graph
from attnkit.dispatch.backend import Kernel, Knobs
from attnkit.dispatch.calls import BackwardCall
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.samples import Sampler, forward_call

_GRAPH_MICROSECONDS, _MOST_CALLS, _ROUNDS = 300, 12, 5
_CONTENDING = 1.3
"""A variant this many times slower than the fastest is timed only once."""


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    calls: int


_kernels: dict[Hashable, Kernel] = {}


def kernels_of(problem: Problem) -> list[tuple[Knobs, Kernel]]:
    """The variants that are worth timing, compiled."""
    found = []
    for knobs in backend.variants(problem):
        may_pair = knobs["schedule"] == "paired" and suits_pairs(problem, knobs)
        if knobs["prefetch"] and (may_pair or is_sensible(problem, knobs)):
            group = problem.heads // problem.kv_heads if knobs["schedule"] == "stream_k" else 1
            shape = replace(problem, batch=0, heads=group, kv_heads=1, q_len=0, kv_len=0)
            if (key := (shape, *knobs.values())) not in _kernels:
                _kernels[key] = backend.kernel(problem, knobs)
            found.append((knobs, _kernels[key]))
    return found


class Stopwatch:
    """Its graphs share their memory, so it runs them on one stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[_Graph] = []

    def measure(self, problem: Problem) -> list[tuple[Knobs, float]]:
        """Each variant's microseconds."""
        variants, kernels = zip(*kernels_of(problem), strict=True)
        with torch.cuda.stream(self._stream):
            times = self.race(kernels, self.sample(problem))
        return list(zip(variants, times, strict=True))

    def sample(self, problem: Problem) -> object:
        call = forward_call(Sampler(problem, self._device))
        if problem.op == "forward":
            return call
        forward = replace(problem, op="forward")
        out, lse = kernels_of(forward)[0][1](call)
        return BackwardCall(forward=call, out=out, lse=lse, d_out=torch.randn_like(out))

    def race(self, kernels: Sequence[Kernel], call: object) -> list[float]:
        (once,) = _replayed([self._capture(kernels[0], call, 1)])
        calls = min(max(int(_GRAPH_MICROSECONDS / once), 1), _MOST_CALLS)
        # The pool lives as long as one of its graphs does.
        self._graphs = graphs = [self._capture(kernel, call, calls) for kernel in kernels]
        _replayed(graphs)
        first = _replayed(graphs)
        rounds: dict[int, list[float]] = {
            index: [] for index, taken in enumerate(first) if taken < _CONTENDING * min(first)
        }
        for turn in range(_ROUNDS):
            time.sleep(min(once * 1e-5, 0.005))  # Long kernels would heat the chip.
            order = list(rounds)[:: -1 if turn % 2 else 1]
            for index, taken in zip(order, _replayed([graphs[i] for i in order]), strict=True):
                rounds[index].append(taken)
        return [statistics.median(rounds.get(index, [taken])) for index, taken in enumerate(first)]

    def _capture(self, kernel: Kernel, call: object, calls: int) -> _Graph:
        kernel(call)
        graph = record_graph(lambda: kernel(call), calls, self._pool)
        self._graphs.append(_Graph(graph, calls))
        return self._graphs[-1]


def _replayed(graphs: Sequence[_Graph]) -> list[float]:
    """The microseconds of each one's call. The first is replayed twice, to wake the GPU."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)]
    for (graph, _), event in zip((graphs[0], *graphs), events, strict=True):
        graph.replay()
        event.record()
    events[-1].synchronize()
    return [
        start.elapsed_time(stop) * 1e3 / calls
        for (_, calls), start, stop in zip(graphs, events, events[1:], strict=False)
    ]
