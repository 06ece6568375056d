"""A problem in the words of the policy language, and in words for people."""

from contextlib import suppress
from functools import cache
from importlib import metadata

import torch
from packaging.version import InvalidVersion, Version

from attnkit.dispatch.capability import format_head_dims
from attnkit.dispatch.problem import SIZES, Problem
from attnkit.policy.conditions import Facts

_TRITON_DISTRIBUTIONS = ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")


def facts_of(problem: Problem) -> Facts:
    return {
        **{
            name: getattr(problem, name)
            for name in ("op", "dtype", "kv_dtype", "alignment", *SIZES)
        },
        "vendor": problem.device.vendor,
        "arch": problem.device.arch,
        "group_size": problem.heads // max(problem.kv_heads, 1),
        "tiles_per_unit": problem.tiles_per_unit,
        "features": problem.features,
        **library_versions(),
    }


@cache
def library_versions() -> dict[str, Version]:
    """Releases without their suffixes, so that a nightly of 2.11 counts as 2.11."""
    versions = {"torch": Version(Version(torch.__version__).base_version)}
    for name in _TRITON_DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError, InvalidVersion):
            return versions | {"triton": Version(Version(metadata.version(name)).base_version)}
    return versions


def describe(problem: Problem) -> str:
    """One line, such as `forward on sm90: bfloat16, batch 2, heads 32/8, ...`."""
    p = problem
    parts = [
        p.dtype if p.kv_dtype == p.dtype else f"{p.dtype} over {p.kv_dtype}",
        f"batch {p.batch}",
        f"heads {p.heads}" + (f"/{p.kv_heads}" if p.kv_heads != p.heads else ""),
        f"{p.q_len} x {p.kv_len} tokens",
        f"head dim {format_head_dims(p.head_dim, p.value_dim)}",
        *([f"pages of {p.page_size}"] if p.page_size else []),
        *sorted(p.features),
    ]
    return f"{p.op} on {p.device.arch}{p.device.emulation}: {', '.join(parts)}"
