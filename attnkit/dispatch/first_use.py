"""The first-use check: a kernel that no test has run on this chip proves itself once."""

import os
import sys
from contextlib import suppress
from dataclasses import replace

import torch
from torch.utils._python_dispatch import _disable_current_modes

from attnkit.dispatch.backend import Backend, Kernel, Knobs
from attnkit.dispatch.device import Device
from attnkit.dispatch.disk_cache import cached
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.sample_functions import with_sample_program
from attnkit.dispatch.trial import Mismatch, Trial

# Ragged, and more than one tile each way.
_SMALL = {"batch": 2, "q_len": 139, "kv_len": 203}
_SERVING_ROWS = {"paged": 67, "mla_decode": 2, "append": 19, "mla_preprocess": 19}
# A cache without pages is one page for each sequence, and a trial of those would take gigabytes.
_MOST_WRITTEN_PAGE = 256


def can_check_now(device: Device) -> bool:
    """A check waits for the GPU, which a graph capture forbids."""
    return _torch_device(device).type != "cuda" or not torch.cuda.is_current_stream_capturing()


def check(backend: Backend, problem: Problem, knobs: Knobs, kernel: Kernel) -> None:
    """Raises `Mismatch` if the kernel is wrong. A pass is remembered on disk, a failure is not.

    A user's functions need the user's own tensors and lengths, so the sample functions take their
    place. That checks the kernel round them, once for all programs.
    """
    small = _small(backend, problem)
    if backend.own_dropout:
        # `reference` cannot know which weights torch's own dropout would drop.
        small = replace(small, features=small.features - {"dropout"})

    def passes() -> bytes:
        try:
            # Selective checkpointing would hand the check's results to the caller's recomputation.
            with _disable_current_modes():
                sample = with_sample_program(small)
                alike = problem.program is None and small.page_size == problem.page_size
                tried = kernel if alike else backend.kernel(sample, knobs)
                Trial(sample, _torch_device(problem.device)).verify(tried)
        except Mismatch as error:
            raise Mismatch(f"{backend.name} failed its first-use check: {error}") from None
        return b"passed"

    shape = replace(small, batch=0, q_len=0, kv_len=0, features=frozenset(), program=None)
    kernel_key = (backend.name, shape, sorted(problem.features), sorted(knobs.items()))
    releases = map(_installed, (__name__, type(backend).__module__))
    builders = (torch.__version__, backend.note(problem.device), *releases)
    cached("first-use", map(str, (*kernel_key, *builders)), passes)


def _small(backend: Backend, problem: Problem) -> Problem:
    sizes = dict(_SMALL)
    if problem.op in _SERVING_ROWS:
        # A kernel for decoding need not take a prefill's rows.
        sizes["q_len"] = min(problem.q_len, _SERVING_ROWS[problem.op])
    if problem.op in ("append", "mla_preprocess"):
        sizes["page_size"] = min(problem.page_size, _MOST_WRITTEN_PAGE)
    for name, size in sizes.items():
        smaller = replace(problem, **{name: size})  # type: ignore[arg-type]
        if not backend.capabilities[problem.op].refusals(smaller):
            problem = smaller
    return problem


def _torch_device(device: Device) -> torch.device:
    if device.emulated:
        return torch.device("cpu")
    return torch.device("cuda" if device.vendor in ("amd", "nvidia") else device.vendor)


def _installed(module: str) -> str:
    """Where and when a module was written, so that each new release is checked anew."""
    with suppress(OSError, KeyError, AttributeError):
        path = sys.modules[module].__file__ or ""
        return f"{path} {os.stat(path).st_mtime_ns}"
    return module
