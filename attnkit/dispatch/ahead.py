"""Compiles, side by side, every kernel that any lengths could choose for a kind of call.

A kind is a problem less its batch and lengths, with both passes if it trains. Nothing here changes
a decision: a plan merely finds its kernel built. One that failed is left to the plan that needs it.
"""

import math
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from itertools import product

from attnkit.dispatch import registry
from attnkit.dispatch.backend import Backend, Kernel
from attnkit.dispatch.candidate import Candidate
from attnkit.dispatch.cells import Cells
from attnkit.dispatch.decision import decide_by
from attnkit.dispatch.facts import facts_of
from attnkit.dispatch.problem import POSITIONAL_FEATURES, Problem
from attnkit.policy.cascade import thresholds
from attnkit.policy.environment import settings
from attnkit.policy.rules import Rule

Progress = Callable[[int, int, Candidate], None]
"""Takes how many kernels are done, how many there are, and the one that just ended."""

_DENSE_OPS = ("forward", "backward")
# Larger limits only keep indices from overflowing. No real call exceeds them.
_MOST_SEQUENCES, _MOST_TOKENS = 2**15, 2**24

kernels: dict[Hashable, Kernel] = {}
"""What has been built, by `Candidate.kernel_key`."""
_met: set[Hashable] = set()


def forget() -> None:
    kernels.clear()
    _met.clear()


def on_first_call(rules: Sequence[Rule], problem: Problem, waived: Collection[str]) -> None:
    """Builds the kernels of the problem's kind, if it is new and runs on a real GPU."""
    device = problem.device
    on_gpu = device.vendor in ("amd", "nvidia") and device.present and not device.emulated
    if on_gpu and settings().compile_ahead and kind_of(rules, problem, waived) not in _met:
        # The call itself will meet whatever is wrong, and say so.
        with suppress(Exception):
            build(choices(rules, problem, waived))


def choices(
    rules: Sequence[Rule], problem: Problem, waived: Collection[str] = ()
) -> list[Candidate]:
    """Each backend and knobs that the problem's kind can choose."""
    _met.add(kind_of(rules, problem, waived))
    trains = problem.op in _DENSE_OPS and "grad" in problem.features
    found: dict[Hashable, Candidate] = {}
    for op in _DENSE_OPS if trains else (problem.op,):
        own = replace(problem, op=op)
        for chosen in _chosen(Cells(rules, own), own, waived):
            for knobs in (chosen.knobs, *chosen.rivals):
                rival = replace(chosen, knobs=dict(knobs))
                found.setdefault(rival.kernel_key, rival)
    return list(found.values())


def _chosen(cells: Cells, problem: Problem, waived: Collection[str]) -> Iterator[Candidate]:
    """Many cells match the same rules, and one decision serves all of those."""
    backends, seen = registry.backends(), set()
    able = [b.capabilities.get(problem.op) for b in backends.values() if isinstance(b, Backend)]
    by_lengths = [
        rule for rule in cells.rules if any(thresholds([rule], facts_of(problem)).values())
    ]
    for each in (problem, *_other_lengths(cells, problem)):
        facts = facts_of(each)
        views = [{**facts, "backend": name} for name in backends]
        answers = (
            each.features,
            *(rule.matches(view) for rule in by_lengths for view in views),
            *(bool(capability.refusals(each)) for capability in able if capability),
        )
        if answers not in seen:
            seen.add(answers)
            if chosen := decide_by(cells.rules, each, waived, cells.variants).chosen:
                yield chosen


def build(candidates: Iterable[Candidate], progress: Progress | None = None) -> list[Exception]:
    """Builds those whose backends compile, on all cores. Returns the errors."""
    backends = registry.backends()
    wanted = {
        candidate.kernel_key: (backend, candidate)
        for candidate in candidates
        if isinstance(backend := backends[candidate.name], Backend) and backend.compiles
    }
    errors: list[Exception] = []
    # Half of the jobs may only wait for a program that another is compiling.
    pool = ThreadPoolExecutor(2 * cores(), "attnkit-compile")
    try:
        jobs = {pool.submit(_build, *pair): pair[1] for pair in wanted.values()}
        for done, job in enumerate(as_completed(jobs), 1):
            if isinstance(error := job.exception(), Exception):
                errors.append(error)
            if progress is not None:
                progress(done, len(jobs), jobs[job])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return errors


def cores() -> int:
    """How many this process may use."""
    found = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return found or 1


def _build(backend: Backend, candidate: Candidate) -> None:
    if candidate.kernel_key not in kernels:
        kernel = backend.kernel(candidate.problem, candidate.knobs)
        if hasattr(kernel, "compile_ahead"):
            kernel.compile_ahead()
        kernels[candidate.kernel_key] = kernel


def kind_of(rules: Sequence[Rule], problem: Problem, waived: Collection[str]) -> Hashable:
    op = "forward" if problem.op == "backward" else problem.op
    features = problem.features - {"q_offset"}
    bare = replace(problem, op=op, batch=0, q_len=0, kv_len=0, features=features)
    return tuple(rules), tuple(waived), bare, _is_self_attention(problem)


def _is_self_attention(problem: Problem) -> bool:
    """Whether this is a training call with as many keys as queries.

    Such a model keeps equal lengths, so its first call need not compile the decoding kernels.
    """
    return "grad" in problem.features and problem.q_len == problem.kv_len


def _other_lengths(cells: Cells, problem: Problem) -> Iterator[Problem]:
    """One problem for each cell that lengths can reach."""
    seen = set()
    square = _is_self_attention(problem) or problem.op in ("append", "mla_preprocess", "merge")
    # With the default diagonal, the lengths decide whether the problem has `q_offset`.
    follows_lengths = (
        problem.op in _DENSE_OPS
        and not problem.features.isdisjoint(POSITIONAL_FEATURES)
        and "varlen" not in problem.features
        and ("q_offset" in problem.features) == (problem.q_len != problem.kv_len)
    )
    # `tiles_per_unit` grows by this with each sequence, and with each 64 queries of one.
    step = problem.heads / problem.device.units
    tiles = [math.ceil(edge / step) for edge in cells.tiles_per_unit]
    q_edges = [*cells.q_len, *(64 * count - 63 for count in tiles), *cells.kv_len * square]
    for q_len in _beside(q_edges, _MOST_TOKENS):
        batch_edges = [*cells.batch, *(count / -(-q_len // 64) for count in tiles)]
        all_keys = [q_len] + ([] if square else _beside([*cells.kv_len, q_len + 1], _MOST_TOKENS))
        for batch, kv_len in product(_beside(batch_edges, _MOST_SEQUENCES), all_keys):
            shifted = follows_lengths and q_len != kv_len
            cell = *cells.of(batch, q_len, kv_len, batch * -(-q_len // 64) * step), shifted
            if cell not in seen:
                seen.add(cell)
                features = problem.features
                if follows_lengths:
                    features = features | {"q_offset"} if shifted else features - {"q_offset"}
                yield replace(problem, batch=batch, q_len=q_len, kv_len=kv_len, features=features)


def _beside(edges: Iterable[float], most: int) -> list[int]:
    """The sizes worth trying: 1, and the two on either side of each threshold."""
    sizes = {math.ceil(edge) + shift for edge in edges if edge <= most for shift in (-1, 0, 1)}
    return sorted({1} | {size for size in sizes if size > 0})
