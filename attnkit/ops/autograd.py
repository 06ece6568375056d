"""Eager autograd for dense and packed attention."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from attnkit.dispatch.calls import BackwardCall, ForwardCall
from attnkit.errors import AttnkitError
from attnkit.ops import passes
from attnkit.ops.request import Request

TENSOR_FIELDS = (
    *("q", "k", "v", "mask", "sinks", "alibi_slopes", "mask_scale", "seed"),
    *("q_scale", "k_scale", "v_scale", "cu_seqlens_q", "cu_seqlens_k"),
)
"""The tensors of a `ForwardCall`, the differentiable ones first."""
PLAIN_FIELDS = tuple(name for name in ForwardCall.__slots__ if name not in TENSOR_FIELDS)

_tensors_of = attrgetter(*TENSOR_FIELDS)
_plain_of = attrgetter(*PLAIN_FIELDS)


class UnsupportedDerivativeError(AttnkitError, RuntimeError):
    """A second or a forward-mode derivative was asked of a fused kernel."""


_USE_WEIGHTS = "compute attention_weights(q, k, ...) @ v instead, which has every derivative"


class Attention(torch.autograd.Function):
    """Takes the request, then its differentiable tensors once more for autograd to see."""

    @staticmethod
    def forward(ctx: Any, request: Request, *_: Tensor | None) -> tuple[Tensor, Tensor | None]:
        # Planned now: the backward pass runs on another thread, outside any `use_policy`.
        ctx.kernel = passes.kernel_for(request, "backward") if request.grad else None
        out, lse = passes.forward(request)
        # Every tensor goes through autograd, so that checkpointing frees it and a change in
        # place is noticed.
        ctx.save_for_backward(out, lse, *_tensors_of(request.call))
        ctx.plain = _plain_of(request.call)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        out, lse, *tensors = ctx.saved_tensors
        if torch.is_grad_enabled():
            with torch.no_grad():
                gradients = _gradients(ctx, out, lse, tensors, d_out, d_lse)
            return None, *_Final.apply(gradients, d_out, d_lse, *tensors[:5])
        return None, *_gradients(ctx, out, lse, tensors, d_out, d_lse)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        raise UnsupportedDerivativeError(f"attention has no forward-mode gradient; {_USE_WEIGHTS}")


def _gradients(
    ctx: Any,
    out: Tensor,
    lse: Tensor,
    tensors: list[Any],
    d_out: Tensor | None,
    d_lse: Tensor | None,
) -> tuple[Tensor | None, ...]:
    fields = dict(zip(TENSOR_FIELDS + PLAIN_FIELDS, (*tensors, *ctx.plain), strict=True))
    inputs = ForwardCall(**fields)
    *_, needs_mask, needs_sinks = ctx.needs_input_grad
    if d_out is None:
        d_out = torch.zeros_like(out)
    if not lse.is_contiguous():
        lse = lse.contiguous()
    call = BackwardCall(
        forward=inputs, out=out, lse=lse, d_out=d_out, d_lse=d_lse, needs_mask_grad=needs_mask
    )
    found = passes.backward(ctx.kernel, call)
    d_sinks = None
    if needs_sinks and inputs.sinks is not None:
        d_sinks = passes.sinks_gradient(inputs.sinks, out, lse, d_out, d_lse)
    return found.q, found.k, found.v, found.mask, d_sinks


class _Final(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that differentiating them fails loudly."""

    @staticmethod
    def forward(ctx: Any, gradients: tuple[Tensor | None, ...], *_: Any) -> tuple[Any, ...]:
        return gradients

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise UnsupportedDerivativeError(f"attention has no double backward; {_USE_WEIGHTS}")
