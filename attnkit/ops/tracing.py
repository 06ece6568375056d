"""What operators need to carry a call through `torch.compile`."""

import json
import operator
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attnkit.ops.opaque import PLAIN_TYPES
from attnkit.policy.rules import Policy, policies_by_id

LIBRARY = torch.library.Library("attnkit", "FRAGMENT")

_PROXY = torch._C._TorchDispatchModeKey.PROXY

# A compiled graph names a loaded policy by its place here, so none is ever removed.
_policies: list[Policy] = []


def is_traced(*tensors: Tensor) -> bool:
    """Whether the call must go through an operator.

    A tracer would not see a kernel's launch, and fake, meta or wrapped tensors have no data for it.
    """
    if torch.compiler.is_compiling():
        return True
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES:
            return True
    return (
        tensors[0].is_meta
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(_PROXY) is not None
        or torch._C._is_tracing()
    )


def pack_steering(backend: str | None, policy: Any, knobs: Mapping[str, Any] | None) -> str:
    """`backend`, `policy` and `knobs` as one string, which an operator can take."""
    if isinstance(policy, os.PathLike):
        policy = str(policy)
    names, values = (None, None) if knobs is None else (list(knobs), list(knobs.values()))
    if values is not None:
        # `index` makes a constant of what `dynamic=True` took for a size.
        values = [v if isinstance(v, (bool, str, float)) else operator.index(v) for v in values]
    # Taking the id has the graph guard on which policy this is.
    if isinstance(policy, Policy):
        return _pack(backend, None, id(policy), names, values)
    return _pack(backend, policy, 0, names, values)


def _pack(backend: Any, policy: Any, identity: int, names: Any, values: Any) -> str:
    if identity:
        policy = policies_by_id[identity]
        if not any(known is policy for known in _policies):
            _policies.append(policy)
        policy = {"loaded": next(i for i, known in enumerate(_policies) if known is policy)}
    knobs = None if names is None else dict(zip(names, values, strict=True))
    return json.dumps([backend, policy, knobs])


# What `torch.compiler.assume_constant_result` does, less the second it takes to import Dynamo.
_pack._dynamo_marked_constant = True  # type: ignore[attr-defined]


@lru_cache(maxsize=256)
def unpack_steering(packed: str) -> tuple[str | None, Any, Mapping[str, Any] | None]:
    backend, policy, knobs = json.loads(packed)
    return backend, _policies[policy["loaded"]] if isinstance(policy, dict) else policy, knobs
