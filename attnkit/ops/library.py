"""Dense and packed attention as `torch.library` operators, for `torch.compile` and export.

They choose a backend when they run, so that one graph serves every length and every policy.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.dispatch.calls import ForwardCall
from attnkit.errors import AttnkitError
from attnkit.ops import passes
from attnkit.ops.autograd import TENSOR_FIELDS, final
from attnkit.ops.request import Request
from attnkit.ops.tracing import LIBRARY, pack_steering, unpack_steering

_CALL = {
    **{name: "Tensor" if name in ("q", "k", "v") else "Tensor?" for name in TENSOR_FIELDS},
    "scale": "float",
    "causal": "bool",
    "q_offset": "SymInt?",
    "left": "SymInt?",
    "right": "SymInt?",
    "softcap": "float?",
    "dropout_p": "float",
    "skip_threshold": "float?",
    "max_seqlen_q": "SymInt",
    "max_seqlen_k": "SymInt",
    "needs_lse": "bool",
    "token_major": "bool",
}
_REQUEST = {
    "deterministic": "bool?",
    "return_lse": "bool",
    "given_seed": "bool",
    "grad": "bool",
    "mask_grad": "bool",
}
_ARGUMENTS = ", ".join(f"{kind} {name}" for name, kind in (_CALL | _REQUEST).items())
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

LIBRARY.define(f"attention({_ARGUMENTS}, str steering) -> (Tensor, Tensor)", tags=_TAGS)
LIBRARY.define(
    "attention_backward(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, "
    f"{_ARGUMENTS}, str steering) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)

# A graph hands only tensors from its forward to its backward half, so the backward plan waits
# here under the address of the LSE. If that was moved, the backward pass is planned afresh.
_backward_plans: OrderedDict[Hashable, passes.Runner] = OrderedDict()
_MOST_WAITING = 4096


def operator_arguments(request: Request) -> tuple[Any, ...]:
    """The arguments of `torch.ops.attnkit.attention`."""
    return (
        *[getattr(request.call, name) for name in _CALL],
        *[getattr(request, name) for name in _REQUEST],
        pack_steering(request.backend, request.policy, request.knobs),
    )


def _call(arguments: Sequence[Any]) -> ForwardCall:
    return ForwardCall(**dict(zip(_CALL, arguments, strict=False)))


def _request(arguments: Sequence[Any]) -> Request:
    *flags, steering = arguments[len(_CALL) :]
    return Request(_call(arguments), *unpack_steering(steering), *flags)


def _plan_key(lse: Tensor, arguments: Sequence[Any]) -> Hashable:
    """An address is soon used again, so the key also holds all that a plan depends on."""
    return lse.data_ptr(), *(
        (value.shape, value.stride(), value.dtype, value.data_ptr() % 16)
        if isinstance(value, Tensor)
        else value
        for value in arguments
    )


def _stored_like(result: Tensor, like: Tensor) -> Tensor:
    """The result with the strides that the compiler was promised."""
    if result.stride() == like.stride() and not result.storage_offset():
        return result
    return torch.empty_like(like, device=result.device).copy_(result)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    request = _request(arguments)
    call = request.call
    plan = passes.plan(request, "backward") if request.grad else None
    out, lse = passes.forward(request)
    if lse is None or not call.needs_lse:
        lse = out.new_empty(0, dtype=torch.float32)
    elif not lse.is_contiguous() or lse.storage_offset():
        lse = call.new_lse().copy_(lse)
    if plan is not None:
        key = _plan_key(lse, arguments)
        _backward_plans.pop(key, None)
        _backward_plans[key] = plan
        if len(_backward_plans) > _MOST_WAITING:
            _backward_plans.popitem(last=False)
    return call.as_output(out), lse


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _call(arguments)
    lse = call.new_lse() if call.needs_lse else call.q.new_empty(0, dtype=torch.float32)
    return call.new_output(), lse


def _backward(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, *arguments: Any
) -> tuple[Tensor, ...]:
    request = _request(arguments)
    call = request.call
    plan = _backward_plans.get(_plan_key(lse, arguments)) or passes.plan(request, "backward")
    found = passes.backward(plan, call, out, lse, d_out, d_lse, needs_mask_grad=request.mask_grad)
    pairs = (found.q, call.q), (found.k, call.k), (found.v, call.v), (found.mask, call.mask)
    return tuple(
        out.new_empty(0)
        if gradient is None or source is None
        else _stored_like(gradient, torch.empty_like(source, device="meta"))
        for gradient, source in pairs
    )


def _backward_shapes(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, *arguments: Any
) -> tuple[Tensor, ...]:
    q, k, v, mask = arguments[:4]
    d_mask = torch.empty_like(mask) if _request(arguments).mask_grad else out.new_empty(0)
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), d_mask


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[: len(TENSOR_FIELDS)])
    ctx.plain = inputs[len(TENSOR_FIELDS) :]


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    arguments = (*tensors, *ctx.plain)
    request = _request(arguments)
    if not request.grad or (ctx.needs_input_grad[3] and not request.mask_grad):
        raise AttnkitError("attention was traced on inputs that required no gradient; trace again")
    d_lse = d_lse if request.return_lse else None
    with torch.no_grad():
        *found, d_mask = torch.ops.attnkit.attention_backward(out, lse, d_out, d_lse, *arguments)
        sinks = request.call.sinks if ctx.needs_input_grad[4] else None
        d_sinks = None if sinks is None else passes.sinks_gradient(sinks, out, lse, d_out, d_lse)
    gradients = (*found, d_mask if request.mask_grad else None, d_sinks)
    return *final(gradients, d_out, d_lse, *tensors[:5]), *[None] * (len(arguments) - 5)


LIBRARY.impl("attention", _forward, "CompositeExplicitAutograd")
LIBRARY.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("attnkit::attention", _forward_shapes, lib=LIBRARY)
torch.library.register_fake("attnkit::attention_backward", _backward_shapes, lib=LIBRARY)
torch.library.register_autograd(
    "attnkit::attention", _differentiate, setup_context=_save, lib=LIBRARY
)
