"""Capability descriptors in words, for the listing and for the docs' support tables."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from attnkit.dispatch.capability import Capability, format_head_dims
from attnkit.dispatch.problem import FEATURES, OPS
from attnkit.dispatch.steering import BackendInfo

HEADER = ("backend", "op", "chips", "dtypes", "sizes", "features")

_SHORT_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


def rows(backends: Sequence[BackendInfo]) -> list[tuple[str, ...]]:
    """One row for each op of each backend. It counts features against those of the same op."""
    return [
        (backend.name, op, *_limits(capability), _features(capability, _features_of(op, backends)))
        for backend in backends
        for op, capability in _in_order(backend)
    ]


def markdown(backends: Sequence[BackendInfo]) -> str:
    lines = [HEADER, ("---",) * len(HEADER), *rows(backends)]
    blocks = ["\n".join(f"| {' | '.join(map(_escaped, line))} |" for line in lines)]
    exclusions: dict[tuple[str, str], list[str]] = {}
    for backend in backends:
        for op, capability in _in_order(backend):
            for reason in dict.fromkeys(exclusion.reason for exclusion in capability.exclusions):
                exclusions.setdefault((backend.name, reason), []).append(op)
    if exclusions:
        notes = [f"- `{name}` ({', '.join(ops)}): {why}" for (name, why), ops in exclusions.items()]
        blocks += ["Combinations that are declined:", "\n".join(notes)]
    return "\n\n".join(blocks)


def as_json(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, range):
        return {"min": value.start, "max": value[-1] if value else None, "step": value.step}
    if isinstance(value, dict) and all(isinstance(v, str) for v in value.values()) and value:
        return list(value)
    if hasattr(value, "items"):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, Collection) and not isinstance(value, str):
        return [as_json(item) for item in (value if isinstance(value, Sequence) else sorted(value))]
    return value


def _in_order(backend: BackendInfo) -> list[tuple[str, Capability]]:
    return [(op, backend.capabilities[op]) for op in OPS if op in backend.capabilities]


def _limits(capability: Capability) -> tuple[str, str, str]:
    dtypes = _dtypes(capability.dtypes)
    if capability.kv_dtypes:
        dtypes += f"; cache also {_dtypes(capability.kv_dtypes)}"
    sizes = [f"{name} {_span(span)}" for name, span in capability.sizes.items()]
    if capability.head_dims is not None:
        dims = (format_head_dims(*pair) for pair in sorted(capability.head_dims))
        sizes.insert(0, f"head dims {', '.join(dims)}")
    if capability.alignment:
        sizes.append(f"rows contiguous and {capability.alignment}-byte aligned")
    chips = ", ".join(sorted(capability.archs)).replace(
        "*", "any" * ("*" in capability.archs) or "*"
    )
    return chips, dtypes, "; ".join(sizes) or "any"


def _dtypes(names: Iterable[str]) -> str:
    return ", ".join(
        _SHORT_DTYPES.get(name, name.removeprefix("float8_")) for name in sorted(names)
    )


def _span(span: range) -> str:
    if not span:
        return "none"
    return f"{span.start} to {span[-1]}" + f" in steps of {span.step}" * (span.step > 1)


def _features_of(op: str, backends: Sequence[BackendInfo]) -> list[str]:
    """What some backend takes for this op. One that takes every feature says nothing of the op."""
    claims = [set(b.capabilities[op].features) for b in backends if op in b.capabilities]
    telling = [claim for claim in claims if not claim.issuperset(FEATURES)]
    return [name for name in FEATURES if any(name in claim for claim in telling)]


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
