"""Eager autograd for dense and packed attention."""

from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.dispatch.calls import ForwardCall
from attnkit.errors import AttnkitError
from attnkit.ops import passes

TENSOR_FIELDS = (
    *("q", "k", "v", "mask", "sinks", "alibi_slopes", "mask_scale", "seed"),
    *("q_scale", "k_scale", "v_scale", "cu_seqlens_q", "cu_seqlens_k"),
)
"""The tensors of a `ForwardCall`, the differentiable ones first."""
_PLAIN_FIELDS = tuple(name for name in ForwardCall.__slots__ if name not in TENSOR_FIELDS)
_FIELDS = TENSOR_FIELDS + _PLAIN_FIELDS

_tensors_of = attrgetter(*TENSOR_FIELDS)
_plain_of = attrgetter(*_PLAIN_FIELDS)

Gradients = tuple[Tensor | None, ...]


class UnsupportedDerivativeError(AttnkitError, RuntimeError):
    """A second or a forward-mode derivative was asked of a fused kernel."""


_USE_WEIGHTS = "compute attention_weights(q, k, ...) @ v instead, which has every derivative"


class Step(NamedTuple):
    call: ForwardCall
    forward: Callable[[], tuple[Tensor, Tensor | None]]
    backward: passes.Runner | None
    """Planned beforehand, since that pass runs on another thread, outside any `use_policy`."""


def differentiable(step: Step) -> Any:
    """Runs the forward pass, and returns its output and LSE as autograd follows them."""
    call = step.call
    return Attention.apply(step, call.q, call.k, call.v, call.mask, call.sinks)  # type: ignore[no-untyped-call]


class Attention(torch.autograd.Function):
    """Takes a `Step`, then its call's differentiable tensors once more for autograd to see."""

    @staticmethod
    def forward(ctx: Any, step: Step, *_: Tensor | None) -> tuple[Tensor, Tensor | None]:
        call, forward, ctx.plan = step
        out, lse = forward()
        out = changeable(out)
        # Every tensor goes through autograd, so that checkpointing frees it and a change in
        # place is noticed.
        ctx.save_for_backward(out, lse, *_tensors_of(call))
        ctx.plain = _plain_of(call)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        out, lse, *tensors = ctx.saved_tensors
        inputs = ForwardCall(**dict(zip(_FIELDS, (*tensors, *ctx.plain), strict=True)))
        *_, needs_mask, needs_sinks = ctx.needs_input_grad
        sinks = inputs.sinks if needs_sinks else None
        if d_out is None:
            d_out = torch.zeros_like(out)
        with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
            found = passes.backward(
                ctx.plan, inputs, out, lse, d_out, d_lse, needs_mask_grad=needs_mask
            )
            d_sinks = (
                None if sinks is None else passes.sinks_gradient(sinks, out, lse, d_out, d_lse)
            )
        gradients = (found.q, found.k, found.v, found.mask, d_sinks)
        return None, *final(gradients, d_out, d_lse, *tensors[:5])

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        raise UnsupportedDerivativeError(f"attention has no forward-mode gradient; {_USE_WEIGHTS}")


def changeable(out: Tensor) -> Tensor:
    """Autograd would forbid any change in place to a view that a function returns."""
    return out.detach() if out._is_view() else out


def final(gradients: Gradients, *sources: Tensor | None) -> Gradients:
    """Under `create_graph`, ties gradients to their sources, so that going on fails loudly."""
    if torch.is_grad_enabled():
        gradients = _Final.apply(gradients, *sources)  # type: ignore[no-untyped-call]
    return gradients


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Gradients, *_: Any) -> Gradients:
        return gradients

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise UnsupportedDerivativeError(f"attention has no double backward; {_USE_WEIGHTS}")
