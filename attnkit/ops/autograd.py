"""The derivatives of dense and packed attention, for eager and traced calls alike.

The functions here act at one level of functorch's transforms, as those of torch's own operators do.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from attnkit.errors import InputError
from attnkit.ops.checked import Values
from attnkit.ops.request import (
    CAPTURED,
    COUNT,
    DIFFERENTIABLE,
    PLACES,
    SEED,
    changed,
    differentiable,
    is_asked,
    tensor_named,
    with_tensors,
)
from attnkit.ops.step import sinks_gradient
from attnkit.ops.tracing import is_intercepted

_LAYOUT = PLACES["layout"]


class Attention(_SingleLevelFunction):
    """Takes a step, its call's values, and the differentiable ones again for autograd to see:
    q, k, v, the mask, the sinks, and then the captured tensors.

    The step is a remembered `Step`, which launches kernels, or one that calls the operators.
    """

    @staticmethod
    def forward(ctx: Any, step: Any, values: Values, *_: Tensor | None) -> Any:
        out, lse = step.forward(values)
        # Every tensor goes through autograd, so that checkpointing frees it and a change in
        # place is noticed. The seed is the call's own, and only sometimes a tensor.
        count = step.tensor_count
        saved, ctx.rest, ctx.step = values[:count], values[count:COUNT], step
        if step.captures:
            saved, ctx.rest = values[:CAPTURED] + values[CAPTURED], values[CAPTURED + 1 : COUNT]
        ctx.save_for_backward(out, lse, *saved)
        if not step.returns_both:
            return out
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Tensor | None = None) -> Values:
        out, lse, *saved = ctx.saved_tensors
        if d_out is None:
            d_out = torch.zeros_like(out)
        step, needed = ctx.step, ctx.needs_input_grad[2:]
        arguments = _with_captured(saved, ctx.rest) if step.captures else (*saved, *ctx.rest)
        sinks_grad = len(needed) >= 5 and needed[4]
        if not (is_grad_enabled() or is_intercepted()):
            gradients = step.backward((*arguments, True, out, lse, d_out, d_lse, None))
            if gradients is not None:
                if not (sinks_grad or step.captures):
                    return None, None, *gradients, None
                pull = out, lse, d_out, d_lse, arguments[_LAYOUT]
                d_sinks = sinks_gradient(saved[4], *pull) if sinks_grad else None
                return None, None, *gradients[:4], d_sinks, *gradients[4:]
        if getattr(arguments[SEED], "attnkit_draws", None):
            raise InputError(
                "torch's kernel drew this call's dropout, and has only a plain backward pass; "
                "for create_graph=True, or batched or traced gradients, pass a dropout_seed"
            )
        arguments = changed(step.explicit(arguments, lse), sinks_grad=sinks_grad)
        found = step.op.backward(arguments, out, lse, d_out, d_lse)
        # A tensor that only the mask function reads may require a gradient, and has none.
        names = [*DIFFERENTIABLE, *range(len(found) - 5)]
        asked = [needs and is_asked(arguments, n) for n, needs in zip(names, needed, strict=False)]
        return None, None, *[x if wanted else None for x, wanted in zip(found, asked, strict=False)]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Values:
        with _outer_levels(ctx.saved_tensors) as saved:
            arguments = (
                _with_captured(saved, ctx.rest) if ctx.step.captures else (*saved, *ctx.rest)
            )
            given = dict(
                zip((*DIFFERENTIABLE, *range(len(tangents) - 7)), tangents[2:], strict=True)
            )
            vectors = [
                _zeros_like(tensor_named(arguments, name)) if given[name] is None else given[name]
                for name in differentiable(arguments)
            ]
            out, lse = ctx.step.op.derivative(arguments, "f", vectors)
        return out, lse if ctx.step.gives_lse else lse.new_empty(0, dtype=torch.float32)


def _with_captured(saved: Sequence[Any], rest: Values) -> Values:
    """The arguments of a call whose captured tensors were saved one by one."""
    return *saved[:CAPTURED], tuple(saved[CAPTURED:]), *rest


class Derivative(_SingleLevelFunction):
    """Differentiates a derivative: see `attnkit.ops.derivatives` for `steps`.

    `compute` gives its results. `tensors` are the call's differentiable ones, then the vectors.
    """

    @staticmethod
    def forward(
        ctx: Any, compute: Callable[[], Any], op: Any, arguments: Values, steps: str, *tensors: Any
    ) -> Values:
        ctx.names = differentiable(arguments)
        ctx.op, ctx.steps = op, steps
        ctx.arguments = with_tensors(arguments, dict.fromkeys(ctx.names))
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *vectors: Tensor) -> Values:
        return None, None, None, None, *_further(ctx, "r", ctx.saved_tensors, vectors)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Values:
        with _outer_levels(ctx.saved_tensors) as saved:
            return tuple(_further(ctx, "f", saved, tangents[4:]))


def _further(ctx: Any, step: str, saved: Sequence[Tensor], vectors: Sequence[Tensor]) -> Any:
    arguments = with_tensors(ctx.arguments, dict(zip(ctx.names, saved, strict=False)))
    return ctx.op.derivative(arguments, ctx.steps + step, [*saved[len(ctx.names) :], *vectors])


@contextmanager
def _outer_levels(saved: Sequence[Any]) -> Iterator[list[Any]]:
    """Yields the saved tensors without the tangents of this forward-mode level.

    Forward mode is turned back on meanwhile, so that nested `jvp`s see the work.
    """
    with forward_ad._set_fwd_grad_enabled(True):
        yield [x if x is None else forward_ad.unpack_dual(x, level=0).primal for x in saved]


def _zeros_like(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(()).expand(tensor.shape)
