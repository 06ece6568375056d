"""`ATTNKIT_RECORD`: the distinct problems of a run, one JSON object on each line."""

import json
import os
from collections.abc import Hashable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from attnkit.dispatch.device import Device
from attnkit.dispatch.notices import warn_once
from attnkit.dispatch.problem import OPS, SIZES, Problem
from attnkit.errors import InputError, PolicyError
from attnkit.policy.environment import settings

FORMAT_VERSION = 1

_LONGEST_LINE = 100_000
_OPENING = json.dumps({"version": FORMAT_VERSION, "op": ""})[:-2]


def octave(size: int) -> tuple[int, int]:
    """The least and the greatest size that round up to the same power of two as `size`."""
    high = 1 << max(size - 1, 0).bit_length()
    return high // 2 + 1, high


def kind_of(problem: Problem) -> Hashable:
    """Equal for problems whose lengths share their octaves, so that a decode loop is few lines."""
    batch, q_len, kv_len = (octave(n)[1] for n in (problem.batch, problem.q_len, problem.kv_len))
    return replace(problem, batch=batch, q_len=q_len, kv_len=kv_len)


class Recorder:
    """Adds problems to a file. Several processes may share one."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._append(b"")
            recorded = read_problems(path) if os.path.isfile(path) else []
            if os.path.isfile(path) and Path(path).read_bytes()[-1:] not in (b"", b"\n"):
                self._append(b"\n")
        except (OSError, InputError) as error:
            raise PolicyError(f"ATTNKIT_RECORD: cannot add to {path!r}: {error}") from None
        self._seen = {kind_of(problem) for problem in recorded}

    def add(self, problem: Problem) -> None:
        kind = kind_of(problem)
        if kind in self._seen:
            return
        self._seen.add(kind)
        fields = asdict(problem) | {"features": sorted(problem.features)}
        # A caller's bound on the lengths may be 0, but there is no such problem to tune.
        fields |= {name: max(fields[name], 1) for name in ("q_len", "kv_len")}
        try:
            self._append(json.dumps({"version": FORMAT_VERSION, **fields}).encode() + b"\n")
        except OSError as error:
            warn_once(self.path, f"attnkit cannot record to {self.path!r}: {error}")

    def _append(self, line: bytes) -> None:
        # One unbuffered write in append mode, so that lines of two processes never interleave.
        with open(self.path, "ab", buffering=0) as file:
            file.write(line)


@cache
def recorder() -> Recorder | None:
    path = settings().record
    return Recorder(path) if path else None


def read_problems(path: str | os.PathLike[str]) -> list[Problem]:
    """The problems in a recorded file, in their order."""
    problems = []
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                problems += _read_line(line.strip(), f"{os.fspath(path)}:{number}")
    except OSError as error:
        raise InputError(f"{os.fspath(path)}: cannot read it: {error.strerror}") from None
    return problems


def _read_line(line: str, place: str) -> list[Problem]:
    try:
        return [_problem(json.loads(line))] if line else []
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and _OPENING.startswith(line[: len(_OPENING)]):
            warn_once(place, f"attnkit is skipping {place}, which was cut short")
            return []
        raise InputError(f"{place}: not a recorded problem") from None


def _problem(line: Any) -> Problem:
    if line["version"] != FORMAT_VERSION:
        raise InputError(f"version {line['version']!r} needs a later attnkit")
    for name in (*SIZES, "alignment"):
        dense = line["op"] in ("forward", "backward")
        least = 0 if name == "alignment" or (name == "page_size" and dense) else 1
        if type(line[name]) is not int or line[name] < least:
            raise InputError(f"{name} is {line[name]!r}; it must be a whole number from {least}")
    if line["heads"] % line["kv_heads"]:
        raise InputError(f"kv_heads is {line['kv_heads']}; it must divide heads")
    for name in ("dtype", "kv_dtype"):
        if not isinstance(vars(torch).get(line[name]), torch.dtype):
            raise InputError(f"{name} is {line[name]!r}; it must be torch's name for a dtype")
    if line["op"] not in OPS:
        raise InputError(f"op is {line['op']!r}; it must be one of {', '.join(OPS)}")
    problem = Problem(
        **{name: line[name] for name in ("op", "dtype", "kv_dtype", "alignment", *SIZES)},
        device=Device(**line["device"]),
        features=frozenset(map(str, line["features"])),
    )
    hash(problem)  # A TypeError if the device holds a list.
    return problem
