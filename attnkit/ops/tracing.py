"""Who must be given an operator, and what an operator needs to carry a call's steering."""

import json
import operator
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from attnkit.policy.rules import Policy, policies_by_id
from attnkit.runtime.signature import signature

LIBRARY = torch.library.Library("attnkit", "FRAGMENT")

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
# A compiled graph names a loaded policy by its place here, so none is ever removed.
_policies: list[Policy] = []


def is_intercepted() -> bool:
    """Whether a tracer, a dispatch mode, a functorch transform or forward-mode autograd is active.

    None of them would see a kernel's launch, and none should see a backend's own operators.
    """
    return (
        is_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
        or (
            _is_torch_function_mode_enabled()
            and torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        )
    )


def is_exporting() -> bool:
    """Whether `torch.export` is tracing.

    Dynamo calls this instead of tracing it: in torch 2.11 it would take torch's own function to be
    True under `torch.compile` too.
    """
    return torch.compiler.is_exporting()


def is_opaque(tensor: Tensor) -> bool:
    """Whether a kernel would misread the tensor's memory. torch resolves one for an operator.

    A subclass may wrap another tensor, as the result of an asynchronous collective does. torch also
    negates lazily (`z.conj().imag`), and gives some zero gradients no memory.
    """
    return signature((tensor,)) is None


def pack_policy(policy: Any) -> str:
    """A policy as a string, which an operator can take."""
    if isinstance(policy, Policy):
        # Taking the id has the graph guard on which policy this is.
        return _pack_loaded(id(policy))
    return "named " + (str(policy) if isinstance(policy, os.PathLike) else policy)


def unpack_policy(packed: str) -> Policy | str:
    kind, _, which = packed.partition(" ")
    return which if kind == "named" else _policies[int(which)]


def _pack_loaded(identity: int) -> str:
    policy = policies_by_id[identity]
    if policy not in _policies:
        _policies.append(policy)
    return f"loaded {_policies.index(policy)}"


def pack_knobs(knobs: Mapping[str, Any]) -> str:
    # `index` makes a constant of what `dynamic=True` took for a size.
    values = [v if isinstance(v, (bool, str, float)) else operator.index(v) for v in knobs.values()]
    return _pack_knobs(list(knobs), values)


def _pack_knobs(names: list[str], values: list[Any]) -> str:
    return json.dumps(dict(zip(names, values, strict=True)))


# What `torch.compiler.assume_constant_result` does, less the second it takes to import Dynamo.
_pack_loaded._dynamo_marked_constant = True  # type: ignore[attr-defined]
_pack_knobs._dynamo_marked_constant = True  # type: ignore[attr-defined]
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]
