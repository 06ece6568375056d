"""The forward and the backward pass of a checked dense or packed call."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from attnkit.dispatch import faults, layers, planner
from attnkit.dispatch.backend import Kernel
from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients
from attnkit.dispatch.plan import Plan
from attnkit.dispatch.problem import Problem
from attnkit.ops import route
from attnkit.ops.checked import Checked, Feed, NoWork, Values, alignment
from attnkit.ops.launch import Launch
from attnkit.ops.numbers import draw_seed, host_seed
from attnkit.ops.op import Op
from attnkit.ops.request import (
    CAPTURED,
    COUNT,
    DIFFERENTIABLE,
    PLACES,
    SEED,
    TO_CALLER,
    TO_KERNEL,
    changed,
    sizes_of,
)
from attnkit.policy.rules import Policy
from attnkit.runtime.inputs import captured_by
from attnkit.runtime.signature import signature

_MOST_BACKWARDS = 8
_OWN_DROPOUT = {"seed": Feed(SEED), "draws": Feed(SEED, attrgetter("attnkit_draws"))}


class Step:
    """Runs both passes of the calls that have one signature.

    `apply` is the autograd function that wraps `forward` when a backward pass follows.
    """

    def __init__(self, op: Op, checked: Checked, apply: Any) -> None:
        given, features = checked.given, checked.features
        self.op, self._device, self._apply = op, checked.device, apply
        self.scope, self._layout = layers.scoped.get(), given["layout"]
        self.trains, self.returns_both = "grad" in features, "lse" in features
        self._mask_grad = given["mask_grad"]
        self._draws = "dropout" in features and given["dropout_seed"] is None
        self._copies_seed = self.trains and isinstance(given["dropout_seed"], Tensor)
        self._empty = not (given["q"].numel() and given["k"].numel() and checked.batch)
        problem, packed = op.problem(checked), self._layout == "packed"
        plan = _plan(checked, problem, _empty_forward if self._empty else None, self._draws)
        self._own_dropout = isinstance(plan, Plan) and plan.own_dropout
        if self._own_dropout:
            checked.feeds |= _OWN_DROPOUT
        if self.trains:
            # Planned now, since that pass runs on another thread, outside any `use_policy`.
            self._problem = replace(problem, op="backward")
            instead = _empty_backward if self._empty else None
            self._plan = _plan(checked, self._problem, instead, self._own_dropout)
            self.tensor_count = tensor_count(checked.values)
            self._inputs = min(self.tensor_count, len(DIFFERENTIABLE))
            self.captures = given["captured"] is not None
            self._backwards: dict[Hashable, Callable[[Values], Any]] = {}
        self._rows, self._backend = problem.q_len, given["backend"]
        self._launch = Launch(
            checked,
            plan,
            ForwardCall,
            index_place=PLACES["cu_seqlens_q"] if packed else None,
            views=(TO_CALLER[self._layout], (lambda lse: lse.squeeze(0)) if packed else None),
            results=_forward_results,
        )
        self.forward: Callable[[Values], Any] = self._launch.run
        if checked.functions is not None and checked.functions.can_fault:
            self.forward = self._launch.run_and_raise

    def for_other_keys(self, values: Values) -> tuple[range, Callable[..., Any]] | None:
        """The key counts that get this call's plan, and a function that runs any of them."""
        plan = self._launch.plan
        if self.trains or self._draws or not isinstance(plan, Plan):
            return None
        # With no more keys than queries, the problem may lose its `q_offset`.
        lengths = range(max(plan.kv_lens.start, self._rows + 1), plan.kv_lens.stop)
        if sizes_of(values[1], self._layout)[2] not in lengths:
            return None
        run = self._launch.for_other_keys(values)
        return None if run is None else (lengths, run)

    def writing_to(self, place: int) -> Callable[[Values], Any] | None:
        """`Launch.writing_to`, of the forward pass."""
        return self._launch.writing_to(place)

    def with_forward(self, forward: Callable[[Values], Any]) -> "Step":
        """A copy of this step that runs `forward` as its forward pass."""
        step = object.__new__(Step)
        step.__dict__ = {**self.__dict__, "forward": forward}
        return step

    def run(self, values: Values) -> Any:
        if faults.notes:
            faults.raise_noted(self._device)
        if self._draws:
            seed = _seed_with_draws(self._device) if self._own_dropout else host_seed(self._device)
            if seed is None:
                return self._run_with_device_seed(values)
            values = (*values[:SEED], seed, *values[SEED + 1 :])
        elif self._copies_seed:
            # The caller may advance the seed before the backward pass.
            values = (*values[:SEED], values[SEED].clone(), *values[SEED + 1 :])
        if self.trains:
            if self.captures:
                return self._apply(self, values, *values[:5], *values[CAPTURED])
            return self._apply(self, values, *values[: self._inputs])
        results = self.forward(values)
        return results if self.returns_both else results[0]

    def _run_with_device_seed(self, values: Values) -> Any:
        seed = draw_seed(self._device)
        return route.call(self.op, changed(values[:COUNT], dropout_seed=seed, drawn_seed=True))

    def explicit(self, arguments: Values, lse: Tensor) -> Values:
        """The call's arguments, plus the gradients and the drawn seed that this step inferred."""
        if signature((lse,)) is not None:
            keep_policies(lse, self.scope)
        drawn = self._draws or arguments[PLACES["drawn_seed"]]
        return changed(arguments, grad=True, mask_grad=self._mask_grad, drawn_seed=drawn)

    def backward(self, values: Values, resolved: bool = False) -> Any:
        """The gradients of q, k, v, the mask and the captured tensors, or None if one is opaque.

        The operator, for which torch has `resolved` all such tensors, always gets the gradients.
        `values` is the call's arguments, then `has_all_keys, out, lse, d_out, d_lse, None`. A hook
        on saved tensors may have stored any of them differently since the forward pass.
        """
        key = signature(values[:SEED] + values[-6:])
        run = self._backwards.get(key)
        if run is None:
            if key is None:
                return self._new_backward(values)(values) if resolved else None
            run = self._new_backward(values)
            planner.remember(self._backwards, key, run, _MOST_BACKWARDS)
        return run(values)

    def _new_backward(self, values: Values) -> Callable[[Values], Any]:
        has_all_keys, out, lse, d_out, d_lse, _ = values[-6:]
        with torch.no_grad():
            checked = self.op.check(self.explicit(values, lse))
        if "deterministic" in self._problem.features:
            checked.features.append("deterministic")
        problem, plan = replace(self.op.problem(checked), op="backward"), self._plan
        first = self._launch.plan
        if isinstance(first, Plan) and (first.own_dropout or not first.gives_lse):
            checked.given["backend"] = first.backend
        if self._own_dropout:
            checked.feeds |= _OWN_DROPOUT
        if (
            problem != self._problem or checked.given["backend"] != self._backend
        ) and not self._empty:
            with layers.within(self.scope):
                plan = _plan(checked, problem, None, self._own_dropout)
        to_kernel, to_caller = TO_KERNEL[self._layout], TO_CALLER[self._layout]
        widen = (lambda lse: lse.unsqueeze(0)) if self._layout == "packed" else None
        checked.feeds["out"] = Feed(-5, _repacking(out, problem), to_kernel)
        checked.feeds["d_out"] = Feed(-3, _repacking(d_out, problem), to_kernel)
        for name, place, rows in (("lse", -4, lse), ("d_lse", -2, d_lse)):
            if rows is not None:
                copy = None if rows.is_contiguous() else Tensor.contiguous
                checked.feeds[name] = Feed(place, copy, widen)
        mask_grad = "mask_grad" in checked.features
        checked.fields |= {"needs_mask_grad": mask_grad, "has_all_keys": has_all_keys}
        added = (0,) * (4 - checked.given["mask"].dim()) if mask_grad else ()
        views = to_caller, to_caller, to_caller, (lambda mask: mask[added]) if added else None
        more = (None,) * len(problem.program.tensors) if problem.program else ()
        run = Launch(
            checked, plan, _backward_call, views=views + more, results=_backward_results
        ).run
        return partial(_with_captured, run, self._mask_grad and not mask_grad) if more else run


def _plan(
    checked: Checked, problem: Problem, instead: Kernel | None, may_draw: bool
) -> Plan | NoWork:
    """Unless it `may_draw` its own dropout, the backend must follow the call's seed."""
    plan = checked.plan(problem, instead)
    if may_draw or not (isinstance(plan, Plan) and plan.own_dropout):
        return plan
    return checked.plan(replace(problem, features=problem.features | {"dropout_seed"}))


def _seed_with_draws(device: torch.device) -> Tensor:
    """Autograd keeps the seed as it is, so it carries `ForwardCall.draws` to the backward pass."""
    seed = draw_seed(device)
    seed.attnkit_draws = {}  # type: ignore[attr-defined]
    return seed


def _with_captured(run: Callable[[Values], Any], mask_is_folded: bool, values: Values) -> Values:
    """Casts each sum to the dtype of its tensor. The last is the mask's, if that was folded."""
    d_q, d_k, d_v, d_mask, *sums = run(values)
    if mask_is_folded:
        mask = values[PLACES["mask"]]
        # A `score_mod` that ignores the score leaves the mask without any effect.
        d_mask = torch.zeros_like(mask) if sums[-1] is None else sums[-1].view(mask.shape).to(mask)
    pairs = zip(sums, values[CAPTURED] or (), strict=False)
    return d_q, d_k, d_v, d_mask, *[x if x is None else x.to(own.dtype) for x, own in pairs]


def tensor_count(values: Values) -> int:
    """How many of a call's first values hold the tensors that autograd saves by their places."""
    return 1 + max(place for place in range(CAPTURED) if isinstance(values[place], Tensor))


def keep_policies(lse: Tensor, policies: tuple[Policy, ...]) -> None:
    """Attaches the enclosing `use_policy` policies to the LSE's storage.

    A compiled graph passes only tensors from its forward half to its backward half.
    """
    lse.untyped_storage().attnkit_policies = policies  # type: ignore[attr-defined]


def policies_of(lse: Tensor) -> tuple[Policy, ...]:
    """The policies that `keep_policies` attached, or the current ones if the LSE was copied."""
    return getattr(lse.untyped_storage(), "attnkit_policies", layers.scoped.get())


def _repacking(rows: Tensor, problem: Problem) -> Any:
    """The copy that makes an output or its gradient what `BackwardCall` promises, if one must."""
    if 0 not in rows.stride() and alignment(rows) >= max(problem.alignment, 1):
        return None
    return lambda tensor: tensor.clone(memory_format=torch.contiguous_format)


def _forward_results(call: ForwardCall, returned: Any) -> tuple[Tensor, Tensor | None]:
    out, lse = returned
    return call.as_output(out), lse.contiguous() if call.needs_lse else None


def _backward_call(**fields: Any) -> BackwardCall:
    own = {name: fields.pop(name) for name in BackwardCall.__slots__ if name in fields}
    return BackwardCall(forward=ForwardCall(**fields), **own)


def _backward_results(call: BackwardCall, found: Gradients) -> tuple[Tensor | None, ...]:
    return found.q, found.k, found.v, found.mask, *found.captured


def sinks_gradient(
    sinks: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, layout: str
) -> Tensor:
    """A sink is a key whose value is zero, so its gradient needs no other key."""
    pull = -(d_out.to(lse.dtype) * out).sum(-1)
    pull = pull if layout == "bhld" else pull.mT
    if d_lse is not None:
        pull = pull + d_lse
    share = (sinks.to(lse.dtype)[:, None] - lse).exp() * pull
    by_head = share.masked_fill(lse == -math.inf, 0).sum(-1)
    return (by_head if layout == "packed" else by_head.sum(0)).to(sinks.dtype)


def lse_of_no_keys(lse: Tensor, sinks: Tensor | None, cu_seqlens_q: Tensor | None) -> Tensor:
    """Fills `lse (..., H, rows)` for rows that see nothing. Rows in no sequence have no sink."""
    if sinks is None:
        return lse.fill_(-math.inf)
    lse.copy_(sinks[:, None])
    if cu_seqlens_q is not None:
        rows = torch.arange(lse.shape[-1], device=lse.device)
        lse.masked_fill_(rows >= cu_seqlens_q[-1], -math.inf)
    return lse


def _empty_forward(call: ForwardCall) -> tuple[Tensor, Tensor]:
    return call.new_output().zero_(), lse_of_no_keys(call.new_lse(), call.sinks, call.cu_seqlens_q)


def _empty_backward(call: BackwardCall) -> Gradients:
    inputs = call.forward
    mask = inputs.mask if call.needs_mask_grad else None
    forms = () if inputs.functions is None else inputs.functions.program.tensors
    pairs = zip(forms, captured_by(call), strict=True)
    return Gradients(
        q=torch.zeros_like(inputs.q),
        k=torch.zeros_like(inputs.k),
        v=torch.zeros_like(inputs.v),
        mask=None if mask is None else torch.zeros_like(mask),
        captured=tuple(x.new_zeros(x.shape) if form.needs_grad else None for form, x in pairs),
    )
