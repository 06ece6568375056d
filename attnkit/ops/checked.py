"""A checked call as data: what its kernel is given, and how each tensor gets there."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.dispatch import layers, planner
from attnkit.dispatch.backend import Kernel
from attnkit.dispatch.guard import guarded
from attnkit.dispatch.plan import Plan
from attnkit.dispatch.problem import SIZES, Problem
from attnkit.functions.nodes import TRUE
from attnkit.functions.program import Functions, Program
from attnkit.ops.checks import dtype_name

Values = tuple[Any, ...]
"""A call's arguments in the order of its op's names. Results and context may follow them."""
Convert = Callable[[Any], Tensor]


class Feed(NamedTuple):
    """Says which argument gives one of a kernel's tensors, and by what copy or view."""

    place: int
    copy: Convert | None = None
    """A conversion that makes a new tensor, and so runs on every call."""
    view: Convert | None = None
    """A view of the tensor. A prepared launch skips it, since it only needs the address.

    If it follows a `copy`, it must start at the copy's address.
    """

    def of(self, values: Values) -> Any:
        value = values[self.place]
        if self.copy is not None:
            value = self.copy(value)
        return value if self.view is None else self.view(value)


class FunctionsFeed(NamedTuple):
    """How a call's values become the `Functions` of its call object."""

    program: Program
    numbers: tuple[Any, ...]
    place: int
    """The index of the argument that holds the tensors which the user's functions captured."""
    folded: tuple[Feed, ...] = ()
    """The tensors of options that were folded into the program: see `attnkit.ops.folding`."""

    @property
    def can_fault(self) -> bool:
        """Whether it could index outside a tensor, or divide an integer by zero."""
        return self.program.mask_inside is not TRUE or self.program.score_inside is not TRUE

    def tensors(self, values: Values) -> tuple[Tensor, ...]:
        own: tuple[Tensor, ...] = values[self.place] or ()
        return (*own, *[feed.of(values) for feed in self.folded]) if self.folded else own

    def of(self, values: Values) -> Functions:
        return Functions(self.program, self.tensors(values), self.numbers)


class NoWork(NamedTuple):
    """Stands in for the plan of a call with a size of zero, which no backend is given."""

    kernel: Kernel


class Checked:
    """What the checks have made of one call. Only `given` and `values` hold its tensors."""

    # Each op sets these from its main tensors, for the checks of the options.
    device: torch.device
    dtype: torch.dtype
    batch: int
    heads: int
    quantized: tuple[str, torch.dtype, tuple[int, int]]
    """The name and dtype of the tensor that FP8 scales belong to, and the shape of a scale."""

    def __init__(self, places: Mapping[str, int], values: Values, traced: bool = False) -> None:
        self.places, self.values = places, values
        self.traced = traced
        """Whether a tracer may be watching the feeds, which must then keep no tensor."""
        self.given: dict[str, Any] = dict(zip(places, values, strict=False))
        self.fields: dict[str, Any] = {}
        """The fields of the call object that are no tensors."""
        self.feeds: dict[str, Feed] = {}
        self.features: list[str] = []
        self.functions: FunctionsFeed | None = None

    def feed(self, name: str, copy: Convert | None = None, view: Convert | None = None) -> Feed:
        return Feed(self.places[name], copy, view)

    def take(self, *names: str) -> None:
        """Passes these arguments to the kernel unchanged."""
        for name in names:
            self.feeds[name] = Feed(self.places[name])

    def note(self, **features: object) -> None:
        """Adds each feature whose keyword is true."""
        self.features += [name for name, holds in features.items() if holds]

    def note_functions(self, *, trains: bool) -> None:
        """Adds the program's features. It keeps its gradients only if a backward pass follows."""
        if self.functions is not None:
            program = self.functions.program
            if not trains:
                program = program.with_gradients([False] * len(program.tensors))
            self.functions = self.functions._replace(program=program)
            self.features += program.features

    def problem(
        self, op: str, kv_dtype: torch.dtype, sizes: tuple[int, ...], aligned: int
    ) -> Problem:
        """`sizes` is in the order of `SIZES`."""
        named: dict[str, Any] = dict(zip(SIZES, sizes, strict=True))
        return Problem(
            op=op,
            device=planner.device_of(self.device),
            dtype=_cached_name(self.dtype),
            kv_dtype=_cached_name(kv_dtype),
            **named,
            features=frozenset(self.features),
            alignment=aligned,
            program=self.functions and self.functions.program,
        )

    def steering(self) -> tuple[Any, Any, Any, tuple[str, ...]]:
        """The call's backend, policy and knobs, and the requirements that it turns down."""
        given = self.given
        waived = ("deterministic",) if given.get("deterministic") is False else ()
        return given["backend"], given["policy"], given["knobs"], waived

    def plan(self, problem: Problem, instead: Kernel | None = None) -> Plan | NoWork:
        """Plans the problem. For a call with a size of zero, `instead` is the kernel to run."""
        if instead is None:
            return planner.plan_for(problem, *self.steering())
        layers.stack(*self.steering()[:3])  # Raises if one is wrong.
        return NoWork(guarded(instead, problem.op, "varlen" in problem.features))


_cached_name = lru_cache(dtype_name)


def alignment(*tensors: Tensor) -> int:
    """`Problem.alignment`. Row lengths count too, so that results are as aligned as inputs."""
    bits = 16
    for tensor in tensors:
        *strides, last = tensor.stride()
        if last != 1:
            return 0
        elements = tensor.shape[-1]
        for stride in strides:
            elements |= stride
        bits |= tensor.data_ptr() | elements * tensor.itemsize
    return bits & -bits
