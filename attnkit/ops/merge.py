"""`merge_attention`: one kernel where a backend has it, and otherwise plain PyTorch."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from attnkit.dispatch.decision import decide
from attnkit.dispatch.faults import raise_noted
from attnkit.dispatch.merging import MergeCall, merged
from attnkit.dispatch.problem import Problem
from attnkit.ops.checked import Checked, Feed, Values, alignment
from attnkit.ops.checks import (
    FLOATS,
    bad,
    check_no_grad,
    check_shaped,
    check_tensor,
    check_writable,
    needs_gradient,
)
from attnkit.ops.op import Runner
from attnkit.ops.options import OPTIONS
from attnkit.ops.route import call
from attnkit.ops.serving.op import FIRST, SECOND, Blank, Served, ServingOp
from attnkit.ops.tracing import is_intercepted

Parts = Sequence[Tensor] | Tensor
_INPUTS = ("first", "rest", "first_lse", "rest_lses")


def merge_attention(
    outs: Parts,
    lses: Parts,
    layout: str = "bhld",
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`(out, lse)` of attention over the union of key sets, from the results on each.

    The parts are as the calls return them: `layout` is `"bhld"`, `"blhd"` (also for paged and MLA
    results) or `"thd"` (packed). Give sinks to one part only. It is differentiable, unless it is
    given `out`, a tensor to write the result to. That may be one of the parts.

    A `backend` counts only where a kernel could run: for several parts, with no gradient or tracer.
    """
    parts, logs = _checked_parts(outs, lses, layout, out)
    on_cpu = parts[0].is_cpu and backend is None
    if is_intercepted() or on_cpu or len(parts) == 1 or needs_gradient(*parts, *logs):
        return _in_plain_torch(parts, logs, layout, out)
    # The result is stored as the first part is, as in plain PyTorch.
    target = torch.empty_like(parts[0]) if out is None else out
    rests = _rest(outs, parts), _rest(lses, logs)
    arguments = parts[0], rests[0], logs[0], rests[1], layout, target, backend, None, None
    return call(MERGE, arguments)  # type: ignore[no-any-return]


def _rest(given: Parts, parts: list[Tensor]) -> Tensor:
    """All parts but the first, along a new axis. Only a list of over two costs a copy."""
    if isinstance(given, Tensor):
        return given[1:]
    return parts[1].unsqueeze(0) if len(parts) == 2 else torch.stack(parts[1:])


def _in_plain_torch(
    parts: list[Tensor], logs: list[Tensor], layout: str, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    if not torch.compiler.is_compiling():
        raise_noted(parts[0].device)
    wide, lse = merged(parts, logs, heads_last=layout != "bhld")
    return wide.to(parts[0].dtype) if out is None else out.copy_(wide), lse


def _checked_parts(
    outs: Parts, lses: Parts, layout: str, out: Tensor | None
) -> tuple[list[Tensor], list[Tensor]]:
    if layout not in ("bhld", "blhd", "thd"):
        raise bad("layout", layout, "'bhld', 'blhd' or 'thd'")
    parts, logs = _same_tensors("outs", outs), _same_tensors("lses", lses)
    first = parts[0]
    if len(logs) != len(parts):
        raise bad("len(lses)", len(logs), f"len(outs), which is {len(parts)}")
    if first.dim() != len(layout):
        raise bad("outs[0]", first, f"of {len(layout)} axes for layout {layout!r}")
    rows = first.shape[:-1] if layout == "bhld" else first.transpose(-2, -3).shape[:-1]
    if check_tensor("lses[0]", logs[0], first.device).shape != rows:
        raise bad("lses[0]", logs[0], f"of shape {tuple(rows)} for layout {layout!r}")
    if out is not None:
        like = first.device, (first.dtype,), "outs[0].shape"
        check_writable("out", check_shaped("out", out, *like, *first.shape))
        for name, tensors in (("outs", parts), ("lses", logs)):
            for index, tensor in enumerate(tensors):
                check_no_grad(f"beside out, {name}[{index}]", tensor)
    return parts, logs


def _same_tensors(name: str, values: Parts) -> list[Tensor]:
    stacked = isinstance(values, Tensor) and values.dim() > 0
    if not (stacked or isinstance(values, Sequence)) or len(values) == 0:
        raise bad(name, values, "a sequence of at least one tensor")
    tensors = list(values)
    first = check_tensor(f"{name}[0]", tensors[0], dtypes=FLOATS)
    for index, tensor in enumerate(tensors):
        check_tensor(f"{name}[{index}]", tensor, first.device, (first.dtype,))
        if tensor.shape != first.shape:
            raise bad(f"{name}[{index}]", tensor, f"shaped like {name}[0], {tuple(first.shape)}")
    return tensors


class _Merge(ServingOp):
    """Its arguments have passed `_checked_parts`. It has no operator: tracers see plain PyTorch."""

    build, indices, reads = MergeCall, None, _INPUTS
    own_options: ClassVar = dict.fromkeys(_INPUTS, OPTIONS["q"])

    def flatten(self, named: dict[str, Any]) -> Values:
        parts, logs = _checked_parts(*(named[name] for name in ("outs", "lses", "layout", "out")))
        inputs = parts[0], parts[-1].unsqueeze(0), logs[0], logs[-1].unsqueeze(0)
        return *inputs, named["layout"], named["out"], named["backend"], None, None

    def check(self, values: Values) -> Checked:
        checked = Checked(self.places, values)
        first, layout, feeds = values[0], checked.given["layout"], checked.feeds
        checked.device, checked.dtype = first.device, first.dtype
        self.check_options(checked)
        copy = None if values[2].dtype == torch.float32 else Tensor.float
        outs, lses = partial(_as_bhld, layout), partial(_as_bhl, layout)
        feeds["first"], feeds["rest"] = (checked.feed(name, None, outs) for name in _INPUTS[:2])
        feeds["first_lse"], feeds["rest_lses"] = (checked.feed(n, copy, lses) for n in _INPUTS[2:])
        feeds["out"], feeds["lse"] = Feed(FIRST, None, outs), Feed(SECOND, None, lses)
        return checked

    def problem(self, checked: Checked) -> Problem:
        batch, heads, rows, dim = checked.feeds["first"].of(checked.values).shape
        tensors = [checked.given[name] for name in ("first", "rest", "out")]
        aligned = alignment(*(tensor for tensor in tensors if tensor is not None))
        sizes = batch, heads, heads, rows, rows, dim, dim, 0
        return checked.problem("merge", checked.dtype, sizes, aligned)

    def results(self, given: dict[str, Any]) -> tuple[Blank, Blank]:
        first = given["first"]
        return (tuple(first.shape), first.dtype), (tuple(given["first_lse"].shape), torch.float32)

    def no_work(self, given: dict[str, Any]) -> None:
        return None

    def runner(self, checked: Checked) -> Runner:
        if not checked.given["first"].numel():
            return _Plain(self)
        problem = self.problem(checked)
        decision = decide(problem, *checked.steering())
        # A policy that forces a backend on every call must not stop a merge that it lacks.
        if decision.chosen is None and checked.given["backend"] is not None:
            raise decision.error()
        if decision.chosen is None or decision.chosen.last_resort:
            return _Plain(self)
        return Served(self, checked, checked.plan(problem))

    def through_operator(self, arguments: Values) -> Any:
        first, rest, first_lse, rest_lses, layout, out = arguments[:6]
        return _in_plain_torch([first, *rest], [first_lse, *rest_lses], layout, out)


class _Plain(NamedTuple):
    op: _Merge

    def run(self, values: Values) -> Any:
        return self.op.through_operator(values)


def _as_bhld(layout: str, outs: Tensor) -> Tensor:
    """It keeps an axis of parts in front."""
    outs = outs.unsqueeze(-4) if layout == "thd" else outs
    return outs if layout == "bhld" else outs.transpose(-2, -3)


def _as_bhl(layout: str, lses: Tensor) -> Tensor:
    return lses.unsqueeze(-3) if layout == "thd" else lses


MERGE = _Merge(
    "merge_attention",
    " ".join(_INPUTS) + " layout out backend policy knobs",
    MergeCall,
    {},
    ("out",),
)
