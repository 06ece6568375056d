"""The derivatives of a score function, with torch's conventions at ties and kinks."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from attnkit.functions.nodes import FLOATS, TRUE, Node, apply, constant, ordered, where
from attnkit.functions.program import STEPWISE, Program
from attnkit.functions.terms import arithmetic_dtype
from attnkit.functions.ties import input_wins_ties


class Gradient(NamedTuple):
    """The entry that `load` reads gets the new score's gradient times `factor`."""

    load: Node
    factor: Node


class Derivative(NamedTuple):
    slope: Node
    """The derivative of the new score with respect to the old one."""
    gradients: tuple[Gradient, ...]


def _of_power(z: Node, x: Node, y: Node) -> tuple[Node, Node]:
    by_base = where(y.eq(0), 0, y * apply("pow", x, y - 1))
    return by_base, where(x.eq(0) & (y >= 0), 0, z * apply("log", x))


# From a node and its arguments to its partial derivatives.
_PARTIALS: dict[str, Callable[..., Sequence[Node | float]]] = {
    "cast": lambda z, x: [1],
    "add": lambda z, x, y: [1, 1],
    "sub": lambda z, x, y: [1, -1],
    "mul": lambda z, x, y: [y, x],
    "div": lambda z, x, y: [1 / y, -z / y],
    "neg": lambda z, x: [-1],
    "abs": lambda z, x: [(x > 0).to(x.dtype) - (x < 0).to(x.dtype)],
    "sqrt": lambda z, x: [0.5 / z],
    "exp": lambda z, x: [z],
    "exp2": lambda z, x: [z * math.log(2)],
    "expm1": lambda z, x: [z + 1],
    "log": lambda z, x: [1 / x],
    "log2": lambda z, x: [math.log2(math.e) / x],
    "log10": lambda z, x: [math.log10(math.e) / x],
    "log1p": lambda z, x: [1 / (x + 1)],
    "tanh": lambda z, x: [1 - z * z],
    "sigmoid": lambda z, x: [z * (1 - z)],
    "sin": lambda z, x: [apply("cos", x)],
    "cos": lambda z, x: [-apply("sin", x)],
    "atan": lambda z, x: [1 / (x * x + 1)],
    "erf": lambda z, x: [apply("exp", -x * x) * (2 / math.sqrt(math.pi))],
    "erfc": lambda z, x: [apply("exp", -x * x) * (-2 / math.sqrt(math.pi))],
    "pow": _of_power,
    "remainder": lambda z, x, y: [1, -apply("floor_divide", x, y)],
    "fmod": lambda z, x, y: [1, -apply("trunc_divide", x, y)],
}
# Where each argument is the one that is chosen.
_CHOSEN: dict[str, Callable[[Node, Node], tuple[Node, Node]]] = {
    "minimum": lambda x, y: (~(x > y), ~(x < y)),
    "maximum": lambda x, y: (~(x < y), ~(x > y)),
    "clamp_min": lambda x, y: (x >= y if input_wins_ties() else x > y, x < y),
    "clamp_max": lambda x, y: (x <= y if input_wins_ties() else x < y, x > y),
}


@cache
def derivative(program: Program) -> Derivative:
    """Differentiates the score function with respect to the score and each captured entry.

    A branch that a `where` or a `clamp` did not choose adds nothing, even if its derivative is NaN.
    """
    assert program.score is not None
    dtype = program.score.dtype
    # The derivative of the new score by each node, and where that counts.
    pulls = {program.score: (constant(1, dtype), TRUE)}
    slope, gradients = constant(0, dtype), []

    def add(node: Node, pull: Node, counts: Node) -> None:
        pull = pull.to(arithmetic_dtype(node.dtype))
        if node in pulls:
            earlier, counted = pulls[node]
            pull, counts = where(counted, earlier, 0) + where(counts, pull, 0), counted | counts
        pulls[node] = pull, counts

    for node in reversed(ordered(program.score)):
        if node not in pulls or node.op in STEPWISE:
            continue
        pull, counts = pulls[node]
        if node.op == "score":
            slope = where(counts, pull, 0)
        elif node.op == "load":
            if program.tensors[node.value].needs_grad:
                gradients.append(Gradient(node, where(counts, pull, 0).to(dtype)))
        elif node.op == "where":
            condition, yes, no = node.args
            add(yes, pull, counts & condition)
            add(no, pull, counts & ~condition)
        elif node.op in _CHOSEN:
            if node.op in ("minimum", "maximum"):
                pull = where(node.args[0].eq(node.args[1]), pull * 0.5, pull)
            for arg, chosen in zip(node.args, _CHOSEN[node.op](*node.args), strict=True):
                add(arg, pull, counts & chosen)
        elif node.args and node.args[0].dtype in FLOATS:
            for arg, partial in zip(node.args, _PARTIALS[node.op](node, *node.args), strict=True):
                add(arg, pull * partial, counts)
    return Derivative(slope, tuple(gradients))
