"""The expression graph that a traced function becomes."""

from collections.abc import Callable, Container, Iterable
from functools import reduce
from typing import Any, Union

Operand = Union["Node", bool, int, float]
"""A number takes the dtype of the node beside it."""

INTEGERS: dict[str, tuple[int, int]] = {
    "uint8": (0, 2**8 - 1),
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
}
"""The least and the greatest value of each."""
FLOATS = ("float16", "bfloat16", "float32", "float64")
DTYPES = ("bool", *INTEGERS, *FLOATS)
INDICES = ("batch", "head", "row", "position", "key")
"""`position` is the row plus the call's `q_offset`."""
COMPARISONS = ("eq", "ne", "lt", "le")


class Node:
    """One value. `make` gives equal nodes one identity, so shared work is found by `is`."""

    __slots__ = ("args", "dtype", "op", "reads", "value")

    def __init__(self, op: str, dtype: str, args: tuple["Node", ...], value: Any) -> None:
        self.op, self.dtype, self.args, self.value = op, dtype, args, value
        own = {op} if op in (*INDICES, "score") else set()
        self.reads: frozenset[str] = frozenset(own.union(*(arg.reads for arg in args)))
        """Which of the indices and the score it depends on."""

    def __repr__(self) -> str:
        return f"Node({self.op}, {self.dtype}{'' if self.value is None else f', {self.value}'})"

    def __add__(self, other: Operand) -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Node":
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> "Node":
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Node":
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Node":
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> "Node":
        return apply("div", other, self)

    def __neg__(self) -> "Node":
        return apply("neg", self) if self.dtype in FLOATS else 0 - self

    def __abs__(self) -> "Node":
        return apply("abs", self)

    def __and__(self, other: Operand) -> "Node":
        return apply("and", self, other)

    def __or__(self, other: Operand) -> "Node":
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> "Node":
        return apply("xor", self, other)

    def __invert__(self) -> "Node":
        return apply("not", self) if self.dtype == "bool" else self ^ -1

    def __lshift__(self, other: Operand) -> "Node":
        return apply("shl", self, other)

    def __rshift__(self, other: Operand) -> "Node":
        return apply("shr", self, other)

    def __lt__(self, other: Operand) -> "Node":
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> "Node":
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> "Node":
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> "Node":
        return apply("le", other, self)

    def eq(self, other: Operand) -> "Node":
        return apply("eq", self, other)

    def ne(self, other: Operand) -> "Node":
        return apply("ne", self, other)

    def to(self, dtype: str) -> "Node":
        return make("cast", dtype, self)

    def is_constant(self, value: float) -> bool:
        return self.op == "constant" and self.value == value


_nodes: dict[tuple[Any, ...], Node] = {}


def make(op: str, dtype: str, *args: Node, value: Any = None) -> Node:
    # `repr` tells 0.0 from -0.0, and finds one NaN equal to another.
    key = op, dtype, args, repr(value)
    if (node := _nodes.get(key)) is None:
        node = _nodes.setdefault(key, _folded(op, dtype, args) or Node(op, dtype, args, value))
    return node


def _folded(op: str, dtype: str, args: tuple[Node, ...]) -> Node | None:
    """A simpler node with exactly the same value, if there is one."""
    if op == "cast":
        (source,) = args
        if source.dtype == dtype:
            return source
        if source.op == "constant" and (source.dtype not in FLOATS or dtype in FLOATS):
            # A float constant is rounded where it is used, so it can only be narrowed here.
            rounds_twice = source.dtype in FLOATS and source.dtype != "float64"
            return None if rounds_twice else constant(source.value, dtype)
    elif op == "where":
        condition, yes, no = args
        if condition.op == "constant" or yes is no:
            return yes if condition.value else no
    elif op == "not" and args[0].op in ("constant", "not"):
        return args[0].args[0] if args[0].args else constant(not args[0].value, dtype)
    elif op in ("and", "or") and dtype == "bool":
        for one, other in (args, args[::-1]):
            if one.op == "constant" or one is other:
                return other if one.value == (op == "and") else one
    elif op in ("minimum", "maximum") and args[0] is args[1]:
        return args[0]
    elif op == "mul" or (op == "add" and dtype in INTEGERS):
        for one, other in (args, args[::-1]):
            if one.is_constant(op == "mul"):
                return other
    return None


def constant(number: float, dtype: str) -> Node:
    """An integer wraps into its dtype, as a cast does."""
    if dtype in INTEGERS:
        low, high = INTEGERS[dtype]
        return make("constant", dtype, value=(int(number) - low) % (high - low + 1) + low)
    return make("constant", dtype, value=bool(number) if dtype == "bool" else float(number))


TRUE, FALSE = constant(True, "bool"), constant(False, "bool")


def _alike(operands: tuple[Operand, ...]) -> list[Node]:
    (dtype,) = {operand.dtype for operand in operands if isinstance(operand, Node)}
    return [x if isinstance(x, Node) else constant(x, dtype) for x in operands]


def apply(op: str, *operands: Operand) -> Node:
    """The node for an operation. Its operands must have one dtype, or be numbers."""
    args = _alike(operands)
    return make(op, "bool" if op in COMPARISONS else args[0].dtype, *args)


def where(condition: Node, yes: Operand, no: Operand) -> Node:
    branches = _alike((yes, no))
    return make("where", branches[0].dtype, condition, *branches)


def truncated(x: Node) -> Node:
    return where(x < 0, -apply("floor", -x), apply("floor", x))


def all_of(conditions: Iterable[Node]) -> Node:
    return reduce(Node.__and__, dict.fromkeys(conditions), TRUE)


def size(slot: int, axis: int) -> Node:
    """The size of one axis of a captured tensor."""
    return make("size", "int64", value=(slot, axis))


def load(slot: int, dtype: str, indices: Iterable[Node]) -> Node:
    """An entry of a captured tensor. Its first argument says whether that lies inside."""
    indices = tuple(indices)
    inside = all_of((at >= 0) & (at < size(slot, axis)) for axis, at in enumerate(indices))
    return make("load", dtype, inside, *indices, value=slot)


def ordered(*roots: Node | None, known: Container[Node] = ()) -> list[Node]:
    """All that the roots depend on, each node after its arguments. It stops short of `known`."""
    done: dict[Node, None] = {}
    pending = [root for root in reversed(roots) if root is not None and root not in known]
    while pending:
        node = pending.pop()
        if waiting := [arg for arg in reversed(node.args) if arg not in done and arg not in known]:
            pending += [node, *waiting]
        else:
            done[node] = None
    return list(done)


def rewritten(roots: Iterable[Node], change: Callable[[Node], Node]) -> list[Node]:
    """The roots, with `change` applied to every node once its arguments have been changed."""
    roots, new = list(roots), dict[Node, Node]()
    for node in ordered(*roots):
        args = [new[arg] for arg in node.args]
        new[node] = change(make(node.op, node.dtype, *args, value=node.value))
    return [new[root] for root in roots]
