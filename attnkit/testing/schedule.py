"""Orders test cases so that a run which is cut short has still seen a little of everything."""

import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, ProcessPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, zip_longest
from threading import Thread

from attnkit.dispatch import ahead
from attnkit.dispatch.decision import decide
from attnkit.dispatch.device import Device
from attnkit.dispatch.problem import FUNCTION_FEATURES
from attnkit.testing.cases import Case

_MOST_COMPILERS = 8
"""Each one loads torch, which takes a few hundred MiB."""


@contextmanager
def compilers() -> Iterator[Executor]:
    """Processes that generate and compile cases. Kernels reach this one through the disk cache.

    Threads would not do: Triton's compiler holds the GIL, and the checks would hardly advance.
    """
    others = set(multiprocessing.active_children())
    # One core stays free for the checks.
    count = min(max(ahead.cores() - 1, 1), _MOST_COMPILERS)
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _follow_parent) as pool:
        try:
            yield pool
        finally:
            for process in set(multiprocessing.active_children()) - others:
                process.terminate()


def _follow_parent() -> None:
    """Leaves the CPU and Ctrl-C to the parent, and ends if that is killed or crashes."""
    if hasattr(os, "nice"):
        os.nice(10)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent

    def follow() -> None:
        parent.join()
        os._exit(1)

    Thread(target=follow, daemon=True).start()


def compile_case(case: Case, device: Device) -> None:
    """Builds the kernels of a case. One with functions compiles its own program when it runs."""
    if not case.features.isdisjoint(FUNCTION_FEATURES):
        return
    ops = ("forward", "backward") if case.op == "backward" else (case.op,)
    decisions = (
        decide(replace(case.problem(device, shape), op=op), case.backend, knobs=case.knobs or None)
        for shape in case.shapes
        for op in ops
    )
    ahead.build(decision.chosen for decision in decisions if decision.chosen)


def when_ready(
    groups: Sequence[Sequence[Case]],
    prepare: Callable[[Case], None],
    pool: Executor,
    seconds: float = math.inf,
) -> Iterator[Case]:
    """The groups' cases in turn, each once `prepare` has seen it in the pool.

    After `seconds` only a group that has had no case yet gets one. An error in `prepare` is
    dropped, since the case will meet it again.
    """
    deadline = time.monotonic() + seconds
    turns = list(zip_longest(*(sorted(group, key=_slow_to_compile) for group in groups)))
    cases = [case for case in chain.from_iterable(turns) if case is not None]
    pending = {pool.submit(prepare, case): case for case in cases}
    firsts = list(pending)[: sum(map(bool, groups))]
    while pending:
        left = deadline - time.monotonic()
        wanted = [job for job in pending if left > 0 or job in firsts]
        if not wanted:
            return
        done, _ = wait(wanted, left if 0 < left < math.inf else None, FIRST_COMPLETED)
        if done:
            yield pending.pop(next(job for job in wanted if job in done))


def _slow_to_compile(case: Case) -> tuple[bool, bool, bool]:
    has_functions = not case.features.isdisjoint(FUNCTION_FEATURES)
    return max(case.head_dim, case.value_dim) > 256, has_functions, case.dtype == "float32"
