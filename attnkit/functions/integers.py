"""torch's integer operations in the primitives of `kernel_form`, in 32 bits where that is exact."""

from attnkit.functions.nodes import (
    COMPARISONS,
    FALSE,
    INTEGERS,
    TRUE,
    Node,
    apply,
    constant,
    make,
    where,
)
from attnkit.functions.ranges import Range, fits, may_wrap, range_of, unwrapped_range


def storage(node: Node) -> str:
    return "int32" if fits(range_of(node), "int32") else "int64"


def wrapped(node: Node, value: Node) -> Node:
    """Cuts the node's value down to a dtype of 8 or 16 bits."""
    low, high = INTEGERS[node.dtype]
    if high >= 2**31 - 1 or not may_wrap(node):
        return value
    return (value & high) - (value & -low)


def lowered(node: Node, args: list[Node]) -> Node:
    """Rewrites one integer operation in primitives. `args` are its rewritten operands."""
    op, ranges = node.op, [range_of(arg) for arg in node.args]
    dtype = max(arg.dtype for arg in args)
    if op in COMPARISONS:
        return _decided(op, *ranges) or apply(op, *(arg.to(dtype) for arg in args))
    dtype = max(dtype, storage(node))
    a, b = args[0].to(dtype), args[-1].to(dtype)
    if op in ("add", "sub", "mul"):
        value = make(op, dtype, a, b, value=not fits(unwrapped_range(node), dtype) or None)
    elif op == "abs":
        value = a if ranges[0][0] >= 0 else where(a < 0, _wrapping("sub", 0, a), a)
    elif op in ("shl", "shr"):
        value = _shifted(op, a, b, ranges[1])
    elif op == "pow":
        value = _power(a, b, ranges[1])
    elif op in ("floor_divide", "trunc_divide", "remainder", "fmod"):
        value = _divided(op, a, b, *ranges)
    else:
        value = apply(op, a, b)
    return wrapped(node, value.to(storage(node)))


def _wrapping(op: str, a: Node | int, b: Node) -> Node:
    return make(op, b.dtype, a if isinstance(a, Node) else constant(a, b.dtype), b, value=True)


def _decided(op: str, a: Range, b: Range) -> Node | None:
    if op in ("eq", "ne"):
        apart = a[1] < b[0] or b[1] < a[0]
        return constant(op == "ne", "bool") if apart else None
    least_gap = op == "lt"
    return TRUE if b[0] - a[1] >= least_gap else FALSE if b[1] - a[0] < least_gap else None


def _shifted(op: str, a: Node, count: Node, counts: Range) -> Node:
    """As in torch, a count that is negative or too large shifts everything out."""
    last = INTEGERS[a.dtype][1].bit_length()
    if counts[0] >= 0 and counts[1] <= last:
        return apply(op, a, count)
    valid = (count >= 0) & (count <= last)
    shifted = apply(op, a, where(valid, count, last))
    return shifted if op == "shr" else where(valid, shifted, 0)


def _power(base: Node, exponent: Node, exponents: Range) -> Node:
    result, square = constant(1, base.dtype), base
    for bit in range(max(exponents[1], 0).bit_length()):
        result = where((exponent >> bit & 1).ne(0), _wrapping("mul", result, square), result)
        square = _wrapping("mul", square, square)
    if exponents[0] >= 0:
        return result
    of_unit = where((exponent & 1).ne(0), base, 1)
    return where(exponent < 0, where(base.eq(1) | base.eq(-1), of_unit, 0), result)


def _divided(op: str, a: Node, b: Node, dividends: Range, divisors: Range) -> Node:
    natural = dividends[0] >= 0 and divisors[0] >= 0
    floors, gives_rest = op in ("floor_divide", "remainder"), op in ("remainder", "fmod")
    if (floors or natural) and b.op == "constant" and b.value > 0 and b.value.bit_count() == 1:
        below = int(b.value) - 1
        return a & below if gives_rest else a >> below.bit_length()
    if dividends[0] == INTEGERS[a.dtype][0] and divisors[0] <= -1 <= divisors[1]:
        safe = make("quotient", a.dtype, a, where(b.eq(-1), 1, b))
        quotient = where(b.eq(-1), _wrapping("sub", 0, a), safe)
    else:
        quotient = make("quotient", a.dtype, a, b, value=natural or None)
    rest = _wrapping("sub", a, _wrapping("mul", quotient, b))
    if not floors or natural:
        return rest if gives_rest else quotient
    overshot = rest < 0 if divisors[0] >= 0 else rest.ne(0) & ((rest ^ b) < 0)
    return rest + where(overshot, b, 0) if gives_rest else quotient - overshot.to(a.dtype)
