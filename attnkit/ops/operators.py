"""What all of attnkit's `torch.library` operators share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from attnkit.errors import AttnkitError, InputError
from attnkit.ops.checks import check_no_grad, needs_gradient
from attnkit.ops.tracing import LIBRARY

_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_PROXY = torch._C._TorchDispatchModeKey.PROXY
_TRACERS = tuple(torch._C._TorchDispatchModeKey.__members__.values())
_KEY = torch._C.DispatchKey
_PASSED_THROUGH = torch._C.DispatchKeySet(_KEY.ADInplaceOrView).add(_KEY.BackendSelect)
_DEVICES = (_KEY.CPU, _KEY.CUDA)
_kernels: dict[Any, Callable[..., Any]] = {}


class UnsupportedDerivativeError(AttnkitError, RuntimeError):
    """A forward-mode derivative was asked for by an input that has none."""


def define(
    schema: str,
    run: Callable[..., Any],
    shapes: Callable[..., Any],
    autograd: Callable[..., Any],
    vmap: Callable[..., Any] | None = None,
) -> None:
    """Makes an operator. Its `autograd` kernel takes the dispatch keys before the arguments."""
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=_TAGS)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(f"attnkit::{name}", shapes, lib=LIBRARY)
    _kernels[getattr(torch.ops.attnkit, name).default] = run
    if vmap is not None:
        torch.library.register_vmap(f"attnkit::{name}", vmap, lib=LIBRARY)


def below_autograd(operator: Any, keys: Any, arguments: Sequence[Any]) -> Any:
    """Calls the operator again with autograd's dispatch keys left out."""
    keys = keys & torch._C._after_autograd_keyset
    if not torch._C._are_functorch_transforms_active():
        with torch._C._AutoDispatchBelowAutograd():
            # Where nothing lies between, this spares a compiled graph 20 microseconds a call.
            if (keys - _PASSED_THROUGH).highestPriorityTypeId() in _DEVICES:
                return _kernels[operator](*arguments)
            return operator.redispatch(keys, *arguments)
    # An autograd function turns both modes off, and the enclosing transforms need them.
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):  # noqa: SIM117
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys, *arguments)


def at_this_level(function: Any, *arguments: Any) -> Any:
    """Applies an autograd function inside an autograd kernel, where torch's own formulas run."""
    with enable_single_level_autograd_function():
        return function.apply(*arguments)


def is_tracked(values: Sequence[Any]) -> bool:
    """Whether autograd follows any of these tensors (or None), in either mode."""
    tensors = [value for value in values if value is not None]
    if needs_gradient(*tensors):
        return True
    return _may_have_tangents() and any(map(_has_tangent, tensors))


def refuse_tracked(names: Sequence[str], values: Sequence[Any]) -> None:
    """Raises if autograd follows one of these arguments, which have no derivative."""
    looks = _may_have_tangents()
    for name, value in zip(names, values, strict=False):
        if value is not None and value is not False and isinstance(value, Tensor):
            check_no_grad(name, value)
            if looks and _has_tangent(value):
                raise UnsupportedDerivativeError(
                    f"{name} has a forward-mode tangent, and no derivative is computed for it; "
                    "detach it"
                )


def _may_have_tangents() -> bool:
    """Looking for a tangent makes an alias, which a user's dispatch mode need not see."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return True
    # A compiled graph enters forward mode without telling Python.
    return torch._C._is_fwd_grad_enabled() and (
        not torch._C._len_torch_dispatch_stack()
        or any(torch._C._get_dispatch_mode(key) is not None for key in _TRACERS)
    )


def _has_tangent(tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return False
    # Inductor fails on an operator that leaves a stray alias each time it is traced.
    tracer = torch._C._unset_dispatch_mode(_PROXY) if torch._C._len_torch_dispatch_stack() else None
    try:
        return torch._unpack_dual(tensor, 0)[1] is not None
    finally:
        if tracer is not None:
            torch._C._set_dispatch_mode(tracer)


def number_in(name: str, tensor: Tensor) -> Any:
    """The value of a tensor that stands for a number. Reading it must lose no derivative."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        # Only an operator passes through every enclosing transform.
        tensor = torch.ops.attnkit.untracked.default(tensor, name)
    return tensor.item()


def _copy(tensor: Tensor, name: str) -> Tensor:
    return tensor.clone()


def _untracked_autograd(keys: Any, tensor: Tensor, name: str) -> Any:
    refuse_tracked([name], [tensor])
    return below_autograd(torch.ops.attnkit.untracked.default, keys, (tensor, name))


def _refuse_mapped(info: Any, dims: Any, tensor: Tensor, name: str) -> Any:
    raise InputError(f"{name} is mapped by vmap; it must be one number for all entries")


define(
    "untracked(Tensor tensor, str name) -> Tensor",
    _copy,
    _copy,
    _untracked_autograd,
    _refuse_mapped,
)
