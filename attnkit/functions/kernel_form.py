"""A program in the few primitives that an emitter has to know.

Values are bool, int32, int64, float32 or float64, and an operation's operands share one of those.

    batch head row position key   int32. `score` is float32
    constant                      `value`. A float32 one is still to be rounded
    parameter                     `value` is its name among `KernelForm.parameters`
    extreme                       `value` is "row" or "key", and a place among those extremes
    load                          `value` is a tensor's slot, and the operand an int64 offset that
                                  lies in the tensor. An empty tensor needs one readable entry
    cast bitcast where            a float is truncated to an integer. Nothing is cast to bool
    eq ne lt le                   never of bools
    and or xor not                `not` is for bools
    add sub mul                   of integers, `value` is True if the result may wrap
    quotient                      rounds to zero. It never divides by 0, or overflows. `value` is
                                  True if neither operand is negative
    minimum maximum shl shr       of integers. `shr` keeps the sign, and a count is in range
    neg abs floor round           of floats. `round` goes to even
    rounded_mul div sqrt          as in IEEE 754. `rounded_mul` is never fused with an addition
    reciprocal fast_sqrt exp2 log2 tanh      float32, as the chip approximates them
"""

import ctypes
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from attnkit.errors import InputError
from attnkit.functions import integers, maths
from attnkit.functions.bounds import Bounds, Extreme, bounds
from attnkit.functions.derivative import derivative
from attnkit.functions.nodes import (
    COMPARISONS,
    FLOATS,
    INTEGERS,
    Node,
    apply,
    constant,
    make,
    ordered,
    size,
    where,
)
from attnkit.functions.program import STEPWISE, Functions, Program
from attnkit.functions.ranges import LARGEST_SIZE, may_wrap
from attnkit.functions.terms import arithmetic_dtype

_JUMPS = frozenset((*COMPARISONS, *STEPWISE, "remainder", "fmod")) - {"detach"}
_MOST_LIGHT_OPERATIONS = 10


class GradientEntry(NamedTuple):
    """The new score's gradient times `factor` goes to `offset` in a contiguous float32 tensor."""

    slot: int
    offset: Node
    factor: Node


class KernelForm(NamedTuple):
    """The roots of `Program` and of its `derivative`."""

    visible: Node | None
    mask_inside: Node
    score: Node | None
    score_inside: Node
    slope: Node | None
    gradients: tuple[GradientEntry, ...]
    parameters: tuple[tuple[str, str], ...]
    """The name and the dtype of each. `parameter_values` gives a call's."""

    @property
    def derivative_reads_score(self) -> bool:
        entries = (node for entry in self.gradients for node in entry[1:])
        return any(node is not None and "score" in node.reads for node in (self.slope, *entries))

    @property
    def has_light_score(self) -> bool:
        """Whether the score function needs few registers: few operations and no load a pair."""
        nodes = ordered(self.score, self.score_inside)
        varying = [node for node in nodes if node.args and not node.reads <= {"batch", "head"}]
        return len(varying) <= _MOST_LIGHT_OPERATIONS and all(x.op != "load" for x in varying)


@cache
def for_kernels(program: Program, coarse: bool) -> KernelForm:
    """Rewrites the program and its derivative in the primitives listed above.

    `coarse` says that the inputs have 16 bits or fewer, which allows the chip's approximate tanh.
    """
    lower = _Lowering(_exact(ordered(*program.roots)), coarse)
    visible, mask_inside, score, score_inside = program.roots
    slope, gradients = None, []
    if score is not None:
        found = derivative(program)
        slope = lower(found.slope).to("float32")
        for load, factor in found.gradients:
            offset = constant(0, "int64")
            for axis, index in enumerate(lower.indices(load)):
                offset = offset * lower(size(load.value, axis)).to("int64") + index
            gradients.append(GradientEntry(load.value, offset, lower(factor).to("float32")))
    return KernelForm(
        None if visible is None else lower(visible),
        lower(mask_inside),
        None if score is None else lower(score).to("float32"),
        lower(score_inside),
        slope,
        tuple(gradients),
        tuple((name, dtype) for name, dtype, _ in _parameters(program)),
    )


@cache
def bounds_for_kernels(program: Program, rows: int, keys: int) -> Bounds:
    """The tile bounds in the same primitives. They use the program's own parameters."""
    plan = bounds(program, rows, keys)
    sides = plan.row_extremes, plan.key_extremes
    roots = [plan.shows, plan.hides, *(extreme.node for side in sides for extreme in side)]
    lower = _Lowering(set(ordered(*roots)), coarse=False)
    row, key = (tuple(Extreme(lower(x.leaf), lower(x.node), x.least) for x in s) for s in sides)
    return Bounds(row, key, lower(plan.shows), lower(plan.hides))


def parameter_values(functions: Functions) -> list[int | float]:
    values = []
    for _, dtype, (kind, slot, axis) in _parameters(functions.program):
        if kind == "number":
            number = functions.numbers[slot]
            values.append(ctypes.c_float(number).value if dtype == "float32" else number)
            continue
        tensor = functions.tensors[slot]
        values.append(tensor.shape[axis] if kind == "size" else tensor.stride(axis))
        if dtype == "int32" and values[-1] > LARGEST_SIZE:
            raise InputError(
                f"a function indexes a tensor of shape {tuple(tensor.shape)} and strides "
                f"{tensor.stride()}; its sizes and its last stride must be at most 2**30"
            )
    return values


@cache
def _parameters(program: Program) -> list[tuple[str, str, tuple[str, int, int]]]:
    found = {}
    for slot, tensor in enumerate(program.tensors):
        for axis in range(tensor.axes):
            found[_stride(slot, axis, tensor.axes)] = "stride", slot, axis
            found[_parameter(size(slot, axis))] = "size", slot, axis
    for node in ordered(*program.roots):
        for number in (arg for arg in node.args if arg.op == "number"):
            found[_parameter(number, node)] = "number", number.value[0], 0
    for root in program.roots:
        if root is not None and root.op == "number":
            found[_parameter(root)] = "number", root.value[0], 0
    return [(leaf.value, leaf.dtype, source) for leaf, source in found.items()]


def _stride(slot: int, axis: int, axes: int) -> Node:
    return make("parameter", "int32" if axis == axes - 1 else "int64", value=f"stride{slot}_{axis}")


def _parameter(leaf: Node, user: Node | None = None) -> Node:
    """The kernel parameter for a tensor's size or a captured number.

    If its `user` needs a float only as float32, the host rounds it.
    """
    if leaf.op == "size":
        return make("parameter", "int32", value="size{}_{}".format(*leaf.value))
    if leaf.dtype in INTEGERS:
        return make("parameter", integers.storage(leaf), value=f"number{leaf.value[0]}")
    if user is not None and user.op == "cast" and arithmetic_dtype(user.dtype) == "float32":
        return make("parameter", "float32", value=f"rounded{leaf.value[0]}")
    return make("parameter", "float64", value=f"number{leaf.value[0]}")


def _exact(nodes: list[Node]) -> set[Node]:
    """The floats in which the last bit may matter, as in `(i / 3).floor()`.

    What depends on the score is not among them, since that is not exact itself.
    """
    exact: set[Node] = set()
    for node in reversed(nodes):
        jumps = node.op in _JUMPS or (node.op == "cast" and node.dtype not in FLOATS)
        if jumps or node in exact:
            exact.update(arg for arg in node.args if "score" not in arg.reads)
    return exact


class _Lowering:
    def __init__(self, exact: Iterable[Node], coarse: bool) -> None:
        self._exact, self._coarse = frozenset(exact), coarse
        self._done: dict[Node, Node] = {}

    def __call__(self, root: Node) -> Node:
        for node in ordered(root, known=self._done):
            self._done[node] = self._lowered(node, [self._done[arg] for arg in node.args])
        return self._done[root]

    def indices(self, load: Node) -> Iterator[Node]:
        """A load's indices as int64. One that is out of range becomes 0, so the load is safe."""
        for axis, index in enumerate(load.args[1:]):
            inside = self((index >= 0) & (index < size(load.value, axis)))
            yield where(inside, self(index), 0).to("int32").to("int64")

    def _lowered(self, node: Node, args: list[Node]) -> Node:
        op = node.op
        if op in ("size", "number"):
            return _parameter(node)
        if op == "load":
            offset = constant(0, "int64")
            for axis, index in enumerate(self.indices(node)):
                offset += index * _stride(node.value, axis, len(args) - 1).to("int64")
            return make("load", _storage(node), offset, value=node.value)
        if op == "constant":
            return _rounded(constant(node.value, _storage(node)), node)
        if not args:
            value: Any = node.value[:2] if op == "extreme" else None
            return make(op, "float32" if op == "score" else _storage(node), value=value).to(
                _storage(node)
            )
        if op == "cast":
            return self._cast(node, args[0])
        if op == "where":
            return where(args[0], *(arg.to(_storage(node)) for arg in args[1:]))
        if node.args[0].dtype in INTEGERS:
            return integers.lowered(node, args)
        return apply(op, *args) if node.dtype == "bool" else self._of_floats(node, args)

    def _cast(self, node: Node, value: Node) -> Node:
        source = node.args[0]
        if node.dtype == "bool":
            return value.ne(0)
        if node.dtype in INTEGERS:
            if source.dtype in FLOATS and node.dtype != "int64":
                value = value.to("int32")
            return integers.wrapped(node, value.to(_storage(node)))
        if source.op == "number":
            value = _parameter(source, node)
        elif source.op == "abs" and source.dtype in INTEGERS and not may_wrap(source):
            # On a GPU, `abs` of a float is free, while that of an integer costs an instruction.
            value = abs(self(source.args[0]).to(_storage(node)))
        return _rounded(value.to(_storage(node)), node)

    def _of_floats(self, node: Node, args: list[Node]) -> Node:
        op, exact = node.op, node in self._exact
        if op in maths.EXACT:
            return maths.EXACT[op](*args)
        if op == "tanh" and self._coarse and "score" in node.reads and node.dtype == "float32":
            return apply(op, *args)
        if op in maths.FUNCTIONS:
            dtype = "float64" if exact else node.dtype
            return maths.FUNCTIONS[op](*(arg.to(dtype) for arg in args)).to(node.dtype)
        if exact:
            return apply("rounded_mul" if op == "mul" else op, *args)
        if op == "div":
            return maths.divide(*args)
        return maths.sqrt(*args) if op == "sqrt" else apply(op, *args)


def _storage(node: Node) -> str:
    return integers.storage(node) if node.dtype in INTEGERS else arithmetic_dtype(node.dtype)


def _rounded(value: Node, like: Node) -> Node:
    is_half = like.dtype in FLOATS and like.dtype != value.dtype
    return maths.rounded(value, like.dtype) if is_half else value
