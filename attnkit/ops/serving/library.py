"""The serving ops as `torch.library` operators, for `torch.compile` and export.

An operator takes a checked request apart into lists by type, and a recipe that puts it together
again. It chooses a backend when it runs, so that one graph serves every length and every policy.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnkit.dispatch import mla_weights, serving_calls
from attnkit.ops.serving.request import ServingRequest
from attnkit.ops.tracing import LIBRARY, pack_steering, unpack_steering

_SCHEMA = (
    "(Tensor(a!)[] written, Tensor[] read, SymInt[] ints, float[] floats, bool[] flags, "
    "str recipe, str features, str steering) -> ()"
)
_LISTS = ("written", "read", "ints", "floats", "flags")
_CLASSES = vars(serving_calls) | vars(mla_weights)


def define_operator(kind: type[ServingRequest]) -> None:
    """Makes `torch.ops.attnkit.<op>`."""
    LIBRARY.define(
        kind.op + _SCHEMA, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    )
    LIBRARY.impl(kind.op, partial(_run, kind), "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnkit::{kind.op}", lambda *arguments: None, lib=LIBRARY)


def run_as_operator(request: ServingRequest) -> None:
    lists: dict[str, list[Any]] = {name: [] for name in _LISTS}
    recipe = _take_apart(request.call, False, request.writes, lists)
    steering = pack_steering(request.backend, request.policy, request.knobs)
    operator = getattr(torch.ops.attnkit, request.op)
    operator(*lists.values(), recipe, " ".join(request.features), steering)


def _take_apart(
    value: Any, written: bool, writes: tuple[str, ...], lists: dict[str, list[Any]]
) -> str:
    """The recipe: a list's name, or a class's name, its fields with their recipes, and `end`."""
    if isinstance(value, Tensor):
        kind = "written" if written else "read"
    elif isinstance(value, bool):
        kind = "flags"
    elif isinstance(value, (int, torch.SymInt)):
        kind = "ints"
    elif isinstance(value, (float, torch.SymFloat)):
        kind = "floats"
    else:
        words = [type(value).__name__]
        for name in type(value).__dataclass_fields__:
            if (field := getattr(value, name)) is not None:
                words += [name, _take_apart(field, name in writes, writes, lists)]
        return " ".join([*words, "end"])
    lists[kind].append(value)
    return kind


def _run(kind: type[ServingRequest], *arguments: Any) -> None:
    *values, recipe, features, steering = arguments
    lists, words = dict(zip(_LISTS, map(iter, values), strict=True)), iter(recipe.split())

    def put_together() -> Any:
        word = next(words)
        if word in lists:
            return next(lists[word])
        return _CLASSES[word](**{name: put_together() for name in iter(words.__next__, "end")})

    backend, policy, knobs = unpack_steering(steering)
    call, names = put_together(), tuple(features.split())
    kind(call=call, features=names, result=None, backend=backend, policy=policy, knobs=knobs).run()
