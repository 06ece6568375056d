"""What the serving ops share: their results, their remembered calls and their operators."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.dispatch import faults
from attnkit.errors import InputError
from attnkit.ops import route
from attnkit.ops.checked import Checked, Values, alignment
from attnkit.ops.launch import Launch
from attnkit.ops.op import Op, Runner
from attnkit.ops.operators import below_autograd, define, refuse_tracked
from attnkit.ops.outputs import Overlaps, copy_out
from attnkit.ops.serving.aliasing import keep_aliased_writes
from attnkit.runtime import prepared

FIRST, SECOND = -3, -2
"""The places of a call's two results among the values that its launch is given."""
Blank = tuple[tuple[int, ...], torch.dtype] | None
"""The shape and dtype of a result, or None if the call has no such result."""


class ServingOp(Op):
    """Its kernels write into results that are allocated here, or into the caller's `out`."""

    build: Callable[..., Any]
    """Makes the call object from its fields."""
    indices: str | None
    """An argument that is on the device of its index tensors, or None if it has no indices."""
    reads: tuple[str, ...] = ()
    """The inputs that `out` could overlap."""

    @abstractmethod
    def results(self, given: dict[str, Any]) -> tuple[Blank, Blank]:
        """Describes the results. The arguments may be unchecked, and their sizes symbolic."""

    @abstractmethod
    def no_work(self, given: dict[str, Any]) -> Callable[[Any], None] | None:
        """The kernel of a call with a size of zero."""

    def stores_lse_by_token(self, given: dict[str, Any]) -> bool:
        """Whether the second result is stored with its last two axes swapped."""
        return False

    def untracked(self, packed: Values) -> tuple[tuple[str, ...], Values]:
        """The names and the values of the operator's arguments that autograd must not follow."""
        return self.names, packed

    def runner(self, checked: Checked) -> Runner:
        problem, out = self.problem(checked), checked.given.get("out")
        if out is not None and not (merges(out) and alignment(out) >= max(problem.alignment, 1)):
            return _Staged(self)
        return Served(self, checked, checked.plan(problem, self.no_work(checked.given)))

    def through_operator(self, arguments: Values) -> Any:
        for name in () if torch.compiler.is_compiling() else self.writes:
            if isinstance(written := arguments[self.places[name]], Tensor) and written.is_neg():
                # torch cannot resolve these for an operator that has results of its own.
                if name != "out":
                    raise InputError(f"{name} is a lazily negated view; it must be writable")
                plain = self.with_out(arguments, written.resolve_neg())
                return copy_out(written, self.through_operator(plain))
        results = getattr(torch.ops.attnkit, self.name).default(*self.pack(arguments))
        if results is None:
            return None
        # A result that the call does not have comes as a tensor of one axis.
        first, second = results
        first = arguments[self.places["out"]] if first.dim() == 1 else first
        return first if second.dim() == 1 else (first, second)

    def with_out(self, values: Values, out: Tensor | None) -> Values:
        place = self.places["out"]
        return *values[:place], out, *values[place + 1 : len(self.names)]

    def define(self, returns: str = "(Tensor, Tensor)") -> None:
        """Makes `torch.ops.attnkit.<name>`."""
        self._returns = returns != "()"
        define(
            f"{self.name}({self.schema()}) -> {returns}", self._run, self._shapes, self._autograd
        )
        if len(self.writes) > 1:
            keep_aliased_writes(self.name, [self.places[name] for name in self.writes])

    def _run(self, *packed: Any) -> Any:
        runner, values = route.find(self, self.unpack(packed))
        result = runner.run(values)
        first, second = result if isinstance(result, tuple) else (result, None)
        out = values[self.places["out"]] if "out" in self.places else None
        return self._filled_up(packed[0], None if first is out else first, second)

    def _shapes(self, *packed: Any) -> Any:
        like, given = packed[0], dict(zip(self.names, packed, strict=False))
        if type(like) is Tensor:
            # A meta tensor. Unlike a tracer's example, it will never be followed by a real call.
            with torch.no_grad():
                self.check(self.unpack(packed))
        first, second = (b and like.new_empty(b[0], dtype=b[1]) for b in self.results(given))
        if second is not None and self.stores_lse_by_token(given):
            second = second.new_empty(second.mT.shape).mT
        return self._filled_up(like, first if given.get("out") is None else None, second)

    def _filled_up(self, like: Tensor, *results: Any) -> Any:
        if not self._returns:
            return None
        return tuple(like.new_empty(0, dtype=torch.float32) if x is None else x for x in results)

    def _autograd(self, keys: Any, *packed: Any) -> Any:
        refuse_tracked(*self.untracked(packed))
        return below_autograd(getattr(torch.ops.attnkit, self.name).default, keys, packed)


def merges(tensor: Tensor) -> bool:
    """Whether a `(B, L, H, D)` tensor can be viewed as `(tokens, H, D)` without a copy."""
    shape, strides = tensor.shape, tensor.stride()
    return len(shape) == 3 or 1 in shape[:2] or strides[0] == shape[1] * strides[1]


def _contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    strides = [math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))]
    return shape, tuple(strides), dtype


class Served:
    """A remembered call, which allocates its results and launches its plan."""

    def __init__(self, op: ServingOp, checked: Checked, plan: Any) -> None:
        given, places = checked.given, op.places
        self._op, self._device, self._plan = op, checked.device, plan
        self._gpu = checked.device.index if checked.device.type == "cuda" else None
        self._allocate = prepared.allocator(checked.device)
        self._first, self._second = (blank and _contiguous(*blank) for blank in op.results(given))
        if self._second is not None and op.stores_lse_by_token(given):
            shape, strides, dtype = self._second
            self._second = shape, (*strides[:-2], 1, max(shape[-2], 1)), dtype
        self._written = [places[name] for name in op.writes if given[name] is not None]
        self._out = None if given.get("out") is None else places["out"]
        if self._out is not None:
            inputs = [given[name] if name in op.reads else None for name in op.names]
            self._overlaps = Overlaps(given["out"], inputs)
        self._pads = "varlen" in checked.features
        index_place = None if op.indices is None else places[op.indices]
        launch = Launch(checked, plan, op.build, index_place=index_place)
        self._can_fault = checked.functions is not None and checked.functions.can_fault
        self._launch = launch.run_and_raise if self._can_fault else launch.run

    def run(self, values: Values) -> Any:
        if self._gpu is not None and self._gpu != torch._C._cuda_getDevice():
            with torch.cuda.device(self._gpu):
                return self.run(values)
        if faults.notes:
            faults.raise_noted(self._device)
        out: Any = None
        if self._out is not None:
            out = values[self._out]
            if self._overlaps.any(out, values):
                return _Staged(self._op).run(values)
            if self._can_fault and faults.checks_now(out):
                # If the functions' indices are refused, `out` must be as it was.
                return _Staged(self._op).run(values)
        elif self._first is not None:
            out = self._allocate(*self._first)
        other = None if self._second is None else self._allocate(*self._second)
        if self._pads and not getattr(self._plan.kernel, "fills_padding", False):
            if self._out is not None and faults.checks_now(out):
                # The offsets may yet be refused, and `out` must then be as it was.
                return _Staged(self._op).run(values)
            out.zero_()
            if other is not None:
                other.fill_(-torch.inf)
        self._launch((*values, out, other, None))
        if self._written:
            # Autograd cannot see a kernel overwrite a tensor that another op has saved.
            torch._C._increment_version([values[place] for place in self._written])
        return out if other is None else (out, other)


class _Staged(NamedTuple):
    """Runs a call into a new tensor, and copies that to `out`.

    Kernels cannot write directly to an `out` that is strided or overlaps an input.
    """

    op: ServingOp

    def run(self, values: Values) -> Any:
        runner, plain = route.find(self.op, self.op.with_out(values, None))
        return copy_out(values[self.op.places["out"]], runner.run(plain))
