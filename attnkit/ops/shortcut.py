"""A short way through `attention` for a call like one that was checked before.

It serves calls with no tensor but q, k and v, where the host's time shows most. It remembers what
the checks made of the arguments. It looks the plans up anew, so it cannot go stale.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnkit.dispatch.backend import Kernel
from attnkit.dispatch.calls import BoundForward, ForwardCall
from attnkit.dispatch.device import Device
from attnkit.dispatch.layers import PolicyLike
from attnkit.dispatch.planner import device_of, plan_for
from attnkit.dispatch.problem import Problem
from attnkit.ops.autograd import Step, differentiable
from attnkit.ops.passes import launch
from attnkit.ops.problems import describe
from attnkit.ops.request import Request, waived
from attnkit.ops.tracing import is_traced

MOST_REMEMBERED = 512
_OPTIONS = ("scale", "causal", "q_offset", "left", "right", "softcap", "needs_lse", "token_major")


class Checked(NamedTuple):
    device: Device
    problem: Problem
    backward: Problem | None
    return_lse: bool
    waived: tuple[str, ...]
    options: dict[str, Any]
    bound: dict[Kernel, BoundForward]
    """The launch that the last kernel to run such a call has prepared."""


_known: dict[Hashable, Checked] = {}


def look_up(q: Tensor, k: Tensor, v: Tensor, options: Hashable) -> tuple[Hashable, Checked | None]:
    """A key of all that the checks and the problem depend on, and what is known under it.

    The key is None for a call that must take the long way.
    """
    if is_traced(q, k, v) or torch._C._is_any_autocast_enabled() or forward_ad._current_level >= 0:
        return None, None
    try:
        grad = (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()
        device = q.device
        key = (
            q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(),
            q.dtype, k.dtype, v.dtype, device, k.device, v.device,
            (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16,
            torch.are_deterministic_algorithms_enabled(), grad, options,
        )  # fmt: skip
        checked = _known.get(key)
    except (AttributeError, RuntimeError, TypeError):
        # Not a dense tensor, or an option that is no key: the checks will have their say.
        return None, None
    if checked is not None and checked.device is not device_of(device):
        return key, None  # `reload_policy` may have changed what is emulated.
    return key, checked


def remember(key: Hashable, request: Request) -> Checked | None:
    """Notes a checked call, unless it has a size of zero and so no problem."""
    call = request.call
    if not call.q.numel() or not call.k.numel():
        return None
    if len(_known) >= MOST_REMEMBERED:
        _known.clear()
    checked = _known[key] = Checked(
        device_of(call.q.device),
        describe(request, "forward"),
        describe(request, "backward") if request.grad else None,
        request.return_lse,
        waived(request.deterministic),
        {name: getattr(call, name) for name in _OPTIONS},
        {},
    )
    return checked


def run(
    checked: Checked,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: str,
    backend: str | None,
    policy: PolicyLike | None,
) -> Any:
    """What `attention` returns."""
    kernel = plan_for(checked.problem, backend, policy, None, checked.waived).kernel
    if checked.backward is None and (bound := checked.bound.get(kernel)):
        out, lse = launch(bound, (q, k, v), q)
    else:
        if layout == "blhd":
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        call = ForwardCall(q=q, k=k, v=v, **checked.options)
        if checked.backward is None:
            out, lse = _forward(checked, kernel, call)
        else:
            plan = plan_for(checked.backward, backend, policy, None, checked.waived)
            out, lse = differentiable(Step(call, partial(_forward, checked, kernel, call), plan))
    if layout == "blhd":
        out = out.transpose(1, 2)
    return (out, lse) if checked.return_lse else out


def _forward(checked: Checked, kernel: Kernel, call: ForwardCall) -> Any:
    bound = checked.bound.get(kernel)
    if bound is None and hasattr(kernel, "bind") and (prepared := kernel.bind(call)):
        checked.bound.clear()
        bound = checked.bound[kernel] = prepared
    q = call.q
    return launch(bound, (q, call.k, call.v), q) if bound else launch(kernel, call, q)
