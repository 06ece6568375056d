"""`ATTNKIT_RECORD`: the distinct problems of a run, one JSON object on each line."""

import json
import os
from collections.abc import Collection, Hashable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import torch

from attnkit.dispatch.device import Device
from attnkit.dispatch.notices import warn_once
from attnkit.dispatch.problem import FEATURES, FUNCTION_FEATURES, OPS, SIZES, Problem
from attnkit.errors import InputError, PolicyError
from attnkit.functions.program import Program
from attnkit.policy.environment import settings
from attnkit.policy.values import Invalid, quote, unknown

T = TypeVar("T")

FORMAT_VERSION = 1

_LONGEST_LINE = 1_000_000
_LARGEST_SIZE = 2**63 - 1
_KINDS = {
    int: "a whole number, without quotes",
    str: "a name in quotes",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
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
        fields = asdict(replace(problem, program=None))
        fields["features"] = sorted(problem.features)
        del fields["program"], fields["device"]["stand_in"]
        fields |= {} if problem.program is None else {"program": problem.program.text}
        # A caller's bound on the lengths may be 0 or enormous, but no problem is.
        fields |= {name: min(max(fields[name], 1), _LARGEST_SIZE) for name in ("q_len", "kv_len")}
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
    # A killed process leaves half a line, and another that shares the file may append to that.
    start = max(line.rfind(_OPENING), 0)
    ours = _OPENING.startswith(line[: min(start or len(line), len(_OPENING))])
    try:
        return [_problem(json.loads(line, parse_int=_whole_number))] if line else []
    except (InputError, Invalid) as error:
        raise InputError(f"{place}: {error}") from None
    except json.JSONDecodeError as error:
        unfinished = error.pos >= len(line) or not line.rstrip(",").endswith("}")
        if ours and len(line) < _LONGEST_LINE and (start or unfinished):
            warn_once(place, f"attnkit is skipping the part of {place} that was cut short")
            return _read_line(line[start:], place) if start else []
        cause = f"{error.msg} at column {error.colno}. Each line must be one JSON object"
        if "\0" in line:
            cause = "the file is not in UTF-8"
    except RecursionError:
        cause = "it is nested too deeply"
    raise InputError(f"{place}: not a recorded problem: {cause}")


def _whole_number(digits: str) -> int:
    if len(digits) > 20 or int(digits) > _LARGEST_SIZE:
        raise InputError(f"the number {quote(digits)} is too large for a tensor's size")
    return int(digits)


def _field(entries: Any, name: str, kind: type[T]) -> T:
    if not isinstance(entries, dict) or name not in entries:
        raise InputError(f"not a recorded problem: it has no {name!r}")
    value = entries[name]
    if kind is int and type(value) is float and value.is_integer():
        value = _whole_number(f"{value:.0f}")
    if type(value) is not kind:
        shown = json.dumps(value)[:60]
        raise InputError(f"{name} is {shown}; it must be {_KINDS[kind]}")
    return value


def _name(what: str, value: object, valid: Collection[str]) -> str:
    if not isinstance(value, str) or value not in valid:
        raise Invalid(unknown(what, str(value), valid))
    return value


def _problem(line: Any) -> Problem:
    version = _field(line, "version", int)
    if version != FORMAT_VERSION:
        cause = "needs a later attnkit" if version > FORMAT_VERSION else "does not exist"
        raise InputError(f"version {version} {cause}")
    op = _name("op", _field(line, "op", str), OPS)
    sizes = {name: _field(line, name, int) for name in (*SIZES, "alignment")}
    optional = (
        ("alignment", "page_size") if op in ("forward", "backward", "merge") else ("alignment",)
    )
    for name, size in sizes.items():
        if size < (least := int(name not in optional)):
            raise InputError(f"{name} is {size}; it must be a whole number from {least}")
    if sizes["heads"] % sizes["kv_heads"]:
        raise InputError(f"kv_heads is {sizes['kv_heads']}; it must divide heads")
    if sizes["alignment"] not in (0, 1, 2, 4, 8, 16):
        raise InputError(f"alignment is {sizes['alignment']}; it must be 0, 1, 2, 4, 8 or 16")
    for name in ("dtype", "kv_dtype"):
        if not isinstance(vars(torch).get(_field(line, name, str)), torch.dtype):
            raise InputError(f"{name} is {quote(line[name])}; it must be torch's name for a dtype")
    features = frozenset(_name("feature", x, FEATURES) for x in _field(line, "features", list))
    return Problem(
        op=op,
        device=_device(_field(line, "device", dict)),
        dtype=line["dtype"],
        kv_dtype=line["kv_dtype"],
        features=features,
        program=_program(line, features.intersection(FUNCTION_FEATURES)),
        **sizes,
    )


def _program(line: dict[str, Any], features: frozenset[str]) -> Program | None:
    if not features and "program" not in line:
        return None
    program = Program.parse(_field(line, "program", str))
    if features - {"block_mask"} != set(program.features):
        raise InputError(
            f"features must name {', '.join(sorted(program.features))} for its program"
        )
    return program


def _device(entries: dict[str, Any]) -> Device:
    kinds = get_type_hints(Device)
    names = {"vendor", "arch", "units", *(_name("device field", name, kinds) for name in entries)}
    return Device(**{name: _field(entries, name, kinds[name]) for name in sorted(names)})
