"""Whether a tile of a mask function is empty or full, without looking at its pairs.

What depends on the row alone, or on the key alone, is worked out for each row or key, and only its
least and greatest value in the tile are kept. Interval arithmetic carries those through the rest.
"""

import math
from collections.abc import Sequence
from functools import cache, reduce
from itertools import product
from typing import NamedTuple

from attnkit.functions.nodes import (
    FALSE,
    FLOATS,
    INTEGERS,
    TRUE,
    Node,
    all_of,
    apply,
    constant,
    load,
    make,
    ordered,
    where,
)
from attnkit.functions.program import Program
from attnkit.functions.ranges import may_wrap, range_of
from attnkit.functions.terms import arithmetic_dtype

_OF_ROW = frozenset(("row", "position"))
_DIVISIONS = ("floor_divide", "trunc_divide")
_MONOTONIC = ("minimum", "maximum", "clamp_min", "clamp_max", "neg", "floor", "round", "sqrt")
_MOST_ENTRIES_ON_AN_AXIS, _MOST_ENTRIES = 9, 81


class Extreme(NamedTuple):
    """`leaf` stands for the least or the greatest value of `node` in a tile. That is never NaN."""

    leaf: Node
    node: Node
    least: bool


class Bounds(NamedTuple):
    row_extremes: tuple[Extreme, ...]
    key_extremes: tuple[Extreme, ...]
    shows: Node
    """False if no pair is visible."""
    hides: Node
    """False if every pair is. Both are True if an index may be outside its tensor."""


class _Interval(NamedTuple):
    """The least and the greatest value that a node can take in a tile.

    A float's interval is either finite or unbounded, and only an unbounded one may contain NaN. The
    interval of a 16-bit float is kept in float32.
    """

    low: Node
    high: Node


@cache
def bounds(program: Program, rows: int, keys: int) -> Bounds:
    """Builds the test of whether a tile is empty, full or possibly mixed.

    The test is valid for tiles of any size, and most precise for those of `rows` by `keys`.
    """
    assert program.visible is not None
    analysis = _Analysis(rows, keys)
    visible, inside = analysis.intervals(program.visible, program.mask_inside)
    shows, hides = visible.high | ~inside.low, ~visible.low
    used = set(ordered(shows, hides))
    row, key = (tuple(x for x in side if x.leaf in used) for side in analysis.extremes.values())
    return Bounds(row, key, shows, hides)


def _is_of_pair(node: Node) -> bool:
    return "key" in node.reads and not _OF_ROW.isdisjoint(node.reads)


def _unknown(node: Node) -> _Interval:
    dtype = arithmetic_dtype(node.dtype)
    low, high = (-math.inf, math.inf) if dtype in FLOATS else range_of(node)
    return _Interval(constant(low, dtype), constant(high, dtype))


def _if(condition: Node, known: _Interval, node: Node) -> _Interval:
    return _Interval(*(where(condition, *pair) for pair in zip(known, _unknown(node), strict=True)))


def _hull(values: Sequence[Node]) -> _Interval:
    if values[0].dtype == "bool":
        return _Interval(all_of(values), reduce(Node.__or__, values))
    values = list(dict.fromkeys(values))
    return _Interval(
        *(reduce(lambda a, b, op=op: apply(op, a, b), values) for op in ("minimum", "maximum"))  # type: ignore[misc]
    )


def _corners(op: str, *args: _Interval) -> _Interval:
    return _hull([apply(op, *corner) for corner in product(*args)])


class _Analysis:
    def __init__(self, rows: int, keys: int) -> None:
        self.extremes: dict[str, list[Extreme]] = {"row": [], "key": []}
        self._known: dict[Node, _Interval] = {}
        # Roughly how far each integer varies within a tile. This only steers precision.
        self._spreads: dict[Node, float] = {}
        self._lines = {"row": rows, "position": rows, "key": keys}

    def intervals(self, *roots: Node) -> list[_Interval]:
        for node in ordered(*roots):
            self._spreads[node] = self._spread(node)
            if _is_of_pair(node):
                self._keep(node, self._of_pair(node))
        return [self._interval(root) for root in roots]

    def _keep(self, node: Node, interval: _Interval) -> None:
        if node.dtype in FLOATS:
            finite = (interval.low > -math.inf) & (interval.high < math.inf)
            interval = _if(finite, interval, node)
        self._known[node] = interval

    def _interval(self, node: Node) -> _Interval:
        if node not in self._known:
            value = node.to(arithmetic_dtype(node.dtype))
            if node.reads.isdisjoint(self._lines):
                self._keep(node, _Interval(value, value))
            else:
                self._keep(node, _Interval(self._extreme(value, True), self._extreme(value, False)))
        return self._known[node]

    def _extreme(self, node: Node, least: bool) -> Node:
        if node.dtype == "bool":
            return self._extreme(node.to("int32"), least).ne(0)
        side, limits = "key" if "key" in node.reads else "row", (0, 0)
        if node.dtype in FLOATS:
            node = where(node.ne(node), -math.inf if least else math.inf, node)
        else:
            limits = range_of(node)
        leaf = make("extreme", node.dtype, value=(side, len(self.extremes[side]), *limits))
        self.extremes[side].append(Extreme(leaf, node, least))
        return leaf

    def _spread(self, node: Node) -> float:
        if node.reads.isdisjoint(self._lines) or not node.args:
            return self._lines.get(node.op, 1) - 1
        spreads = [self._spreads[arg] for arg in node.args]
        if node.op in ("add", "sub"):
            return sum(spreads)
        if node.op in ("cast", "minimum", "maximum", "where"):
            return max(spreads[node.op == "where" :])
        if node.op in (*_DIVISIONS, "shr") and spreads[0] < math.inf:
            by = node.args[1]
            if by.op != "constant":
                return 2
            divisor = 2 ** min(abs(by.value), 64) if node.op == "shr" else max(abs(by.value), 1)
            return float(math.ceil(spreads[0] / divisor))
        return math.inf

    def _of_pair(self, node: Node) -> _Interval:
        op = node.op
        if op == "load":
            return self._of_load(node)
        args = [self._interval(arg) for arg in node.args]
        a, b = args[0], args[-1]
        if op == "where":
            yes, no = args[1:]
            either = _hull([*yes, *no])
            ends = zip(yes, either, no, strict=True)
            return _Interval(*(where(a.low, y, where(a.high, e, n)) for y, e, n in ends))
        if op == "cast":
            return _of_cast(node, a)
        if node.dtype == "bool":
            return _of_bool(op, a, b)
        if op == "mul" and node.args[0] is node.args[1] and not _may_wrap(abs(node.args[0])):
            args = [_magnitude(a)] * 2
        if op == "abs":
            safe = a.low > INTEGERS[node.dtype][0] if _may_wrap(node) else TRUE
            return _if(safe, _magnitude(a), node)
        if op in _MONOTONIC:
            return _corners(op, *args)
        if op in ("add", "sub", "mul"):
            return _of_wrapping(node, *args) if _may_wrap(node) else _corners(op, *args)
        if op == "div":
            return _if((b.low > 0) | (b.high < 0), _corners(op, a, b), node)
        return _unknown(node) if node.dtype in FLOATS else _of_integer(node, args)

    def _of_load(self, node: Node) -> _Interval:
        """The interval of a table lookup: from every entry that the tile can reach, if few."""
        axes, few, budget = [], TRUE, _MOST_ENTRIES
        for index in node.args[1:]:
            low, high = self._interval(index)
            spread = self._spreads[index]
            count = int(spread) + 1 if spread < min(_MOST_ENTRIES_ON_AN_AXIS, budget) else 1
            budget //= count
            few &= TRUE if low is high else (low >= 0) & (high - (count - 1) <= low) & (high >= 0)
            axes.append([low, *(apply("maximum", high - back, low) for back in range(count - 1))])
        dtype = arithmetic_dtype(node.dtype)
        entries = [load(node.value, node.dtype, at).to(dtype) for at in product(*axes)]
        return _if(few, _hull(entries), node)


def _may_wrap(node: Node) -> bool:
    return node.dtype in INTEGERS and may_wrap(node)


def _magnitude(a: _Interval) -> _Interval:
    ends = _hull([abs(a.low), abs(a.high)])
    return _Interval(where((a.low < 0) & (a.high > 0), 0, ends.low), ends.high)


def _within(a: _Interval, low: float, high: float) -> Node:
    return (a.low >= low) & (a.high <= high)


def _of_bool(op: str, a: _Interval, b: _Interval) -> _Interval:
    if op in ("and", "or"):
        return _Interval(apply(op, a.low, b.low), apply(op, a.high, b.high))
    if op == "xor":
        return _corners(op, a, b)
    if op in ("lt", "le"):
        return _Interval(apply(op, a.high, b.low), apply(op, a.low, b.high))
    if op in ("eq", "ne"):
        a = _Interval(a.low.eq(b.high) & a.high.eq(b.low), (a.low <= b.high) & (b.low <= a.high))
    return a if op == "eq" else _Interval(~a.high, ~a.low)


def _of_cast(node: Node, a: _Interval) -> _Interval:
    dtype, source = node.dtype, node.args[0].dtype
    if dtype == "bool":
        zero = constant(0, a.low.dtype)
        return _of_bool("ne", a, _Interval(zero, zero))
    ends = _Interval(*(end.to(dtype).to(arithmetic_dtype(dtype)) for end in a))
    if dtype in FLOATS or not (source in FLOATS or may_wrap(node)):
        return ends
    low, high = INTEGERS[dtype]
    if source in FLOATS:
        return _if(_within(a, low // 2, high // 2), ends, node)
    least, most = INTEGERS[source]
    return _if(_within(a, max(low, least), min(high, most)), ends, node)


def _of_wrapping(node: Node, a: _Interval, b: _Interval) -> _Interval:
    """A sum, difference or product that is not known to stay within its dtype."""
    limit = 2**31 if node.op == "mul" else 2**61
    a, b = (_Interval(x.low.to("int64"), x.high.to("int64")) for x in (a, b))
    wide = _corners(node.op, a, b)
    safe = _within(a, -limit, limit) & _within(b, -limit, limit)
    ends = _Interval(wide.low.to(node.dtype), wide.high.to(node.dtype))
    return _if(safe & _within(wide, *INTEGERS[node.dtype]), ends, node)


def _of_integer(node: Node, args: list[_Interval]) -> _Interval:
    op, a, b = node.op, args[0], args[-1]
    known = all_of(TRUE if x.low is x.high else x.low.eq(x.high) for x in args)
    if op in (*_DIVISIONS, "remainder", "fmod"):
        positive, b = b.low > 0, _Interval(*(apply("maximum", end, 1) for end in b))
        if op in _DIVISIONS:
            return _if(positive, _corners(op, a, b), node)
        # Between two multiples of the divisor, a remainder grows with the dividend.
        division = _DIVISIONS[op == "fmod"]
        periods = [apply(division, end, b.low) for end in a]
        known = positive & b.low.eq(b.high) & periods[0].eq(periods[1])
        return _if(known, _Interval(*(apply(op, end, b.low) for end in a)), node)
    if op == "shr":
        return _if(TRUE if b.low is b.high else FALSE, _corners(op, a, b), node)
    point = apply(op, *(x.low for x in args))
    return _if(known, _Interval(point, point), node)
