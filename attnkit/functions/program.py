"""A call's mask and score functions as data.

Besides the indices, a program's leaves are `score`, `constant`, `number` (a slot among the call's
numbers, and whether it is a small integer) and `size`. Its operations mean what torch's do, on
operands of one dtype. An integer divisor is never 0, and 16-bit floats are only loaded and cast.
A load outside its tensor gives some entry from inside.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from attnkit.errors import InputError
from attnkit.functions.nodes import DTYPES, FLOATS, INDICES, TRUE, Node, constant, make, ordered

SMALL_NUMBER = 2**29
"""An integer up to this size can take part in 32-bit arithmetic."""
MOST_TENSORS, MOST_AXES, MOST_NUMBERS, MOST_NODES = 24, 8, 256, 4096

STEPWISE = ("floor", "round", "floor_divide", "trunc_divide", "detach")
"""Float operations through which no gradient flows."""
_ARITIES = {
    **dict.fromkeys((*INDICES, "score", "constant", "number", "size"), 0),
    **dict.fromkeys(("cast", "not", "neg", "abs", "floor", "round", "detach", "sqrt"), 1),
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"), 1),
    **dict.fromkeys(("tanh", "sigmoid", "sin", "cos", "atan", "erf", "erfc"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "minimum", "maximum"), 2),
    **dict.fromkeys(("floor_divide", "trunc_divide", "remainder", "fmod"), 2),
    **dict.fromkeys(("clamp_min", "clamp_max"), 2),
    **dict.fromkeys(("and", "or", "xor", "shl", "shr", "eq", "ne", "lt", "le"), 2),
    "where": 3,
}


class Captured(NamedTuple):
    """What a program knows of a tensor that it indexes."""

    dtype: str
    axes: int
    needs_grad: bool


class Program:
    """A call's mask and score functions as expression graphs.

    Make one with `program_of`, which returns the same object for equal programs.
    """

    def __init__(self, roots: tuple[Any, ...], tensors: tuple[Captured, ...]) -> None:
        self.roots, self.tensors = roots, tensors
        self.visible: Node | None = roots[0]
        """Whether the mask function keeps the pair. It is False wherever `mask_inside` is."""
        self.mask_inside: Node = roots[1]
        """False where the mask function indexes outside a tensor, or divides an integer by 0."""
        self.score: Node | None = roots[2]
        self.score_inside: Node = roots[3]
        has = {
            "mask_mod": self.visible is not None,
            "score_mod": self.score is not None,
            "captured_grad": any(tensor.needs_grad for tensor in tensors),
        }
        self.features = frozenset(name for name, holds in has.items() if holds)

    @cached_property
    def differentiable(self) -> frozenset[int]:
        """The slots of the tensors that the score has a derivative by."""
        return _differentiable(self.score)

    def with_gradients(self, wanted: Sequence[bool]) -> "Program":
        """The same program, with a gradient for each of these tensors that can have one."""
        tensors = [x._replace(needs_grad=w) for x, w in zip(self.tensors, wanted, strict=True)]
        return program_of(self.roots, tensors)

    @cached_property
    def text(self) -> str:
        nodes = ordered(*self.roots)
        places = {node: place for place, node in enumerate(nodes)}
        lines = [[n.op, n.dtype, n.value, *map(places.get, n.args)] for n in nodes]
        parts = [self.tensors, lines, [places.get(root) for root in self.roots]]
        return json.dumps(parts, separators=(",", ":"))

    @staticmethod
    def parse(text: str) -> "Program":
        """Undoes `text`. Only known names and numbers get through, as they will become source."""
        if (known := _parsed.get(text)) is not None:
            return known
        try:
            listed, lines, places = json.loads(text)
            tensors = [Captured(_dtype(d), range(MOST_AXES + 1)[n], bool(g)) for d, n, g in listed]
            nodes: list[Node] = []
            for op, dtype, value, *args in lines:
                nodes.append(_read(op, _dtype(dtype), value, [nodes[a] for a in args], tensors))
            visible, mask_inside, score, score_inside = places
            optional = [None if place is None else nodes[place] for place in (visible, score)]
            roots = optional[0], nodes[mask_inside], optional[1], nodes[score_inside]
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            raise InputError(f"{text[:60]!r} is not the program of a mask or a score") from None
        return _parsed.setdefault(text, program_of(roots, tensors))

    def __repr__(self) -> str:
        return f"Program({hashlib.sha256(self.text.encode()).hexdigest()[:32]})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Program.parse, (self.text,)


_programs: dict[tuple[Any, ...], Program] = {}
_parsed: dict[str, Program] = {}


def program_of(roots: Sequence[Node | None], tensors: Sequence[Captured]) -> Program:
    """`roots` are `visible`, `mask_inside`, `score` and `score_inside`."""
    key = tuple(roots), tuple(tensors)
    if (program := _programs.get(key)) is None:
        if (count := len(ordered(*roots))) > MOST_NODES:
            raise InputError(f"mask and score_mod take {count} steps; at most {MOST_NODES} fit")
        slots = _differentiable(roots[2])
        own = [x._replace(needs_grad=x.needs_grad and s in slots) for s, x in enumerate(tensors)]
        settled = key[0], tuple(own)
        program = _programs[key] = _programs.setdefault(settled, Program(*settled))
    return program


def _differentiable(score: Node | None) -> frozenset[int]:
    reached = {score}
    for node in reversed(ordered(score)):
        if node in reached and node.op != "load" and node.op not in STEPWISE:
            reached.update(arg for arg in node.args if arg.dtype in FLOATS)
    return frozenset(node.value for node in reached if node is not None and node.op == "load")


def _dtype(name: str) -> str:
    return DTYPES[DTYPES.index(name)]


def _read(op: str, dtype: str, value: Any, args: list[Node], tensors: list[Captured]) -> Node:
    slots = range(len(tensors))
    if len(args) != (tensors[value].axes + 1 if op == "load" else _ARITIES[op]):
        raise ValueError
    if op == "constant":
        return constant(value, dtype)
    if op == "load":
        value = slots[value]
    elif op == "size":
        value = slots[value[0]], range(tensors[value[0]].axes)[value[1]]
    else:
        value = (range(MOST_NUMBERS)[value[0]], bool(value[1])) if op == "number" else None
    return make(op, dtype, *args, value=value)


NO_FUNCTION = None, TRUE
"""The two roots of a function that was not given."""


@dataclass(frozen=True, slots=True)
class Functions:
    """A program, and what one call's functions captured."""

    program: Program
    tensors: tuple[Tensor, ...]
    numbers: tuple[Any, ...]
