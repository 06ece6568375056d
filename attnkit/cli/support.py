"""Capability descriptors in words, for the listing and for the docs' support tables."""

from collections.abc import Collection, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from attnkit.dispatch.capability import Capability, format_head_dims
from attnkit.dispatch.problem import FEATURES, OPS
from attnkit.dispatch.steering import BackendInfo

HEADER = ("backend", "op", "chips", "dtypes", "sizes", "features")
EXCLUSION_HEADER = ("backend", "ops", "chips", "limit")

_FP8_FORMATS = 4
_SHORT_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


def rows(backends: Sequence[BackendInfo], arch: str | None = None) -> list[tuple[str, ...]]:
    """One row for each op of each backend. With `arch`, only for the ops that can run there."""
    return [
        (backend.name, op, *_limits(capability), _features(capability, _features_of(op, backends)))
        for backend in backends
        for op, capability in _in_order(backend, arch)
    ]


def exclusions(backends: Sequence[BackendInfo], arch: str | None = None) -> list[tuple[str, ...]]:
    """The combinations that the rows claim and their backends decline."""
    ops: dict[tuple[str, str, str], dict[str, None]] = {}
    for backend in backends:
        for op, capability in _in_order(backend, arch):
            for gap in capability.exclusions:
                if arch is None or gap.holds_on(arch):
                    ops.setdefault((backend.name, _chips(gap.archs), gap.reason), {})[op] = None
    return [(name, ", ".join(its), chips, reason) for (name, chips, reason), its in ops.items()]


def markdown(backends: Sequence[BackendInfo]) -> str:
    tables = []
    for header, body in ((HEADER, rows(backends)), (EXCLUSION_HEADER, exclusions(backends))):
        lines = [header, ("---",) * len(header), *body]
        tables.append("\n".join(f"| {' | '.join(map(_escaped, line))} |" for line in lines))
    return "\n\n".join(tables)


def as_json(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, range):
        return {"min": value.start, "max": value[-1] if value else None, "step": value.step}
    if value is FEATURES:
        return list(value)
    if hasattr(value, "items"):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, Collection) and not isinstance(value, str):
        return [as_json(item) for item in (value if isinstance(value, Sequence) else sorted(value))]
    return value


def _in_order(backend: BackendInfo, arch: str | None) -> list[tuple[str, Capability]]:
    ops = [(op, backend.capabilities[op]) for op in OPS if op in backend.capabilities]
    return [(op, c) for op, c in ops if arch is None or (backend.available and c.runs_on(arch))]


def _limits(capability: Capability) -> tuple[str, str, str]:
    dtypes = _dtypes(capability.dtypes)
    if capability.kv_dtypes:
        dtypes += f"; cache also {_dtypes(capability.kv_dtypes)}"
    limited: dict[range, list[str]] = {}
    for name, span in capability.sizes.items():
        limited.setdefault(span, []).append(name)
    sizes = [f"{' and '.join(names)} {_span(span)}" for span, names in limited.items()]
    if capability.head_dims is not None:
        dims = (format_head_dims(*pair) for pair in sorted(capability.head_dims))
        sizes.insert(0, f"head dims {', '.join(dims)}")
    if capability.alignment:
        sizes.append(f"{capability.alignment}-byte aligned rows")
    return _chips(capability.archs), dtypes, "; ".join(sizes) or "any"


def _chips(archs: Collection[str]) -> str:
    return "any" if "*" in archs else ", ".join(sorted(archs))


def _dtypes(names: Collection[str]) -> str:
    fp8 = [name.removeprefix("float8_") for name in sorted(names) if name.startswith("float8_")]
    rest = [_SHORT_DTYPES.get(name, name) for name in sorted(names) if "float8_" not in name]
    return ", ".join(rest + (["FP8"] if len(fp8) == _FP8_FORMATS else fp8))


def _span(span: range) -> str:
    if not span:
        return "none"
    start = f"{span.start} to" if span.start > 1 else "up to"
    power = span.stop.bit_length() - 1
    if power >= 20 and span.start <= 1 and span.stop - 2**power <= 1:
        return f"{'below' if span.stop == 2**power else 'up to'} 2^{power}"
    return f"{start} {span[-1]}" + f" in steps of {span.step}" * (span.step > 1)


def _features_of(op: str, backends: Sequence[BackendInfo]) -> list[str]:
    """The features that a call of this op can have, which "all" and "all but" refer to.

    They are those of the last resort, or else those that any backend names. A backend that claims
    every feature of every op is left out, since its list says nothing about this op.
    """
    able = [backend for backend in backends if op in backend.capabilities]
    telling = [b for b in able if not set(b.capabilities[op].features).issuperset(FEATURES)]
    telling = [backend for backend in telling if backend.last_resort] or telling
    return [name for name in FEATURES if any(name in b.capabilities[op].features for b in telling)]


def _features(capability: Capability, relevant: list[str]) -> str:
    present = [name for name in relevant if name in capability.features]
    absent = [name for name in relevant if name not in capability.features]
    if not absent:
        return "all"
    if len(absent) < len(present):
        return f"all but {', '.join(absent)}"
    return ", ".join(present) or "none"


def _escaped(cell: str) -> str:
    return cell.replace("|", r"\|").replace("*", r"\*")
