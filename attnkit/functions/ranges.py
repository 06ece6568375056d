"""The least and the greatest value that an integer node can have in any call of a kernel."""

import operator
from collections.abc import Callable
from itertools import product

from attnkit.functions.nodes import INTEGERS, Node, ordered
from attnkit.functions.program import SMALL_NUMBER

Range = tuple[int, int]

LONGEST = 2**28
"""The limit of the kernels on a length and on the size of `q_offset`."""
LARGEST_SIZE = 2**30
"""The kernels' limit on the size of an axis of a captured tensor."""
# A tile reaches past the end of its sequence.
_LEAVES = {
    **dict.fromkeys(("batch", "head", "row", "key"), (0, 2 * LONGEST)),
    "position": (-2 * LONGEST, 3 * LONGEST),
    "size": (0, LARGEST_SIZE),
}
# These are monotonic in each argument, so their extremes lie at the corners.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minimum": min,
    "maximum": max,
}
# Bool and float nodes get a dummy range, so that they are visited only once.
_known: dict[Node, Range] = {}


def fits(inner: Range, dtype: str) -> bool:
    return INTEGERS[dtype][0] <= inner[0] and inner[1] <= INTEGERS[dtype][1]


def range_of(node: Node) -> Range:
    """The least and the greatest value that an integer or bool node can take."""
    if node.dtype == "bool":
        return (int(node.value),) * 2 if node.op == "constant" else (0, 1)
    return INTEGERS[node.dtype] if may_wrap(node) else unwrapped_range(node)


def may_wrap(node: Node) -> bool:
    return not fits(unwrapped_range(node), node.dtype)


def unwrapped_range(node: Node) -> Range:
    """The range of the node's operation in integers of unlimited size."""
    if node not in _known:
        for each in ordered(node, known=_known):
            _known[each] = _range(each) if each.dtype in INTEGERS else (0, 0)
    return _known[node]


def _hull(*values: int) -> Range:
    return min(values), max(values)


def _range(node: Node) -> Range:
    op, whole = node.op, INTEGERS[node.dtype]
    if op == "constant":
        return node.value, node.value
    if op == "number":
        return (-SMALL_NUMBER, SMALL_NUMBER) if node.value[1] else whole
    if op == "extreme":
        return node.value[2], node.value[3]
    if not node.args or op == "load" or node.args[-1].dtype not in ("bool", *INTEGERS):
        return _LEAVES.get(op, whole)
    ranges = [range_of(arg) for arg in node.args]
    (low, high), (least, most) = ranges[0], ranges[-1]
    largest, beyond = max(-low, high), (-(2**64), 2**64)
    if op == "cast":
        return low, high
    if op == "where":
        return _hull(*ranges[1], *ranges[2])
    if op == "abs":
        return max(low, -high, 0), largest
    if op == "mul" and node.args[0] is node.args[1]:
        return 0, largest**2
    if op in _MONOTONIC:
        return _hull(*(_MONOTONIC[op](*corner) for corner in product(*ranges)))
    if op in ("floor_divide", "trunc_divide"):
        if least < 0:
            return -largest, largest
        divisors = max(least, 1), max(most, 1)
        bottom = min(low // divisor for divisor in divisors)
        # Truncation rounds a negative quotient up.
        return bottom, max(high // divisor + (high < 0) for divisor in divisors)
    if op == "remainder":
        return min(least + 1, 0), max(most - 1, 0)
    if op == "fmod":
        return min(low, 0), max(high, 0)
    if op == "shr":
        return _hull(low >> least, high >> least) if least == most >= 0 else _hull(low, high, 0)
    if op == "shl" and 0 <= least <= most < 64:
        return _hull(0, low << most, high << most)
    if op == "and" and max(low, least) >= 0:
        return 0, min(top for bottom, top in ranges if bottom >= 0)
    if op in ("and", "or", "xor"):
        limit = 1 << max(~low, high, ~least, most, 0).bit_length()
        return -limit if min(low, least) < 0 else 0, limit - 1
    return beyond
