"""Float functions from the few primitives of `kernel_form`, so that no kernel needs a library.

In float32 they rest on the chip's own exp2 and log2, and are good to about 1e-6. In float64 they
are series, and round to the nearest float32; only `erf` and `erfc` are good to no more than 2e-7.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from attnkit.functions.nodes import Node, apply, constant, make, truncated, where

_LN2, _LOG2_E = math.log(2), math.log2(math.e)
_LN2_HIGH = float.fromhex("0x1.62e42fee00000p-1")
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
_PI_HIGH = float.fromhex("0x1.921fb54400000p+1")
_PI_LOW = float.fromhex("0x1.0b4611a626331p-33")
_BITS_OF_ROOT_HALF = 0x3FE6A09E667F3BCD


def _is_wide(x: Node) -> bool:
    return x.dtype == "float64"


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _clamped(x: Node, limit: float) -> Node:
    return where(x < -limit, -limit, where(x > limit, limit, x))


def _with_sign_of(x: Node, size: Node) -> Node:
    return where(x < 0, -size, size)


def _is_odd(whole: Node) -> Node:
    return apply("floor", whole * 0.5).ne(whole * 0.5)


def divide(a: Node, b: Node) -> Node:
    if _is_wide(a):
        return a / b
    return a * (1 / b.value if b.op == "constant" and b.value else apply("reciprocal", b))


def sqrt(x: Node) -> Node:
    return apply("sqrt" if _is_wide(x) else "fast_sqrt", x)


def _expm1_near_zero(x: Node) -> Node:
    return x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 15 if _is_wide(x) else 8)])


def _scaled(x: Node, whole: Node) -> Node:
    """`x * 2 ** whole`, in two steps, since the power itself may not be a float64."""
    power = where(whole.ne(whole), 0, whole).to("int32")
    for part in (power >> 1, power - (power >> 1)):
        x = x * make("bitcast", "float64", (part + 1023).to("int64") << 52)
    return x


def exp2(x: Node) -> Node:
    if not _is_wide(x):
        return apply("exp2", x)
    whole = apply("round", x := _clamped(x, 1100))
    return _scaled(_expm1_near_zero((x - whole) * _LN2) + 1, whole)


def exp(x: Node) -> Node:
    if not _is_wide(x):
        return exp2(x * _LOG2_E)
    whole = apply("round", (x := _clamped(x, 760)) * _LOG2_E)
    return _scaled(_expm1_near_zero(x - whole * _LN2_HIGH - whole * _LN2_LOW) + 1, whole)


def expm1(x: Node) -> Node:
    return where(abs(x) < 0.35, _expm1_near_zero(x), exp(x) - 1)


def _log1p_near_zero(x: Node) -> Node:
    """`log1p(x)` as `2 * atanh(x / (x + 2))`, for `x` from -0.3 to 0.42."""
    ratio = divide(x, x + 2)
    terms = [2 / (2 * n + 1) for n in range(11 if _is_wide(x) else 5)]
    return ratio * _polynomial(ratio * ratio, terms)


def _logarithm(x: Node, of_two: float) -> Node:
    """A logarithm to any base. `of_two` is the logarithm of 2 in that base."""
    if not _is_wide(x):
        return apply("log2", x) * of_two
    tiny = x < 2.0**-1000
    bits = make("bitcast", "int64", abs(where(tiny, x * 2.0**64, x)))
    power = (bits - _BITS_OF_ROOT_HALF) >> 52
    rest = _log1p_near_zero(make("bitcast", "float64", bits - (power << 52)) - 1)
    whole = power.to("int32").to("float64") - where(tiny, 64, constant(0, x.dtype))
    finite = whole * of_two + rest * (of_two / _LN2)
    return where(x > 0, where(x < math.inf, finite, x), where(x.eq(0), -math.inf, x * math.nan))


def log1p(x: Node) -> Node:
    return where(abs(x) < 0.25, _log1p_near_zero(x), _logarithm(x + 1, _LN2))


def power(x: Node, y: Node) -> Node:
    size = exp2(y * _logarithm(abs(x), 1))
    negative = where(apply("floor", y).eq(y), where(_is_odd(y), -size, size), math.nan)
    return where(y.eq(0) | x.eq(1), 1, where(x < 0, negative, size))


def tanh(x: Node) -> Node:
    grown = expm1(_clamped(x, 20) * 2)
    return divide(grown, grown + 2)


def _sine(x: Node, half_turns: float) -> Node:
    """`sin(x + half_turns * pi)`. The angle is reduced in float64, to keep a large one's bits."""
    wide = x.to("float64")
    whole = apply("round", wide * (1 / math.pi) + half_turns)
    taken = whole - half_turns
    rest = (wide - taken * _PI_HIGH - taken * _PI_LOW).to(x.dtype)
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(11 if _is_wide(x) else 7)]
    value = rest * _polynomial(rest * rest, terms)
    return where(_is_odd(whole), -value, value)


def atan(x: Node) -> Node:
    steep = abs(x) > 1
    slope = where(steep, divide(constant(1, x.dtype), abs(x)), abs(x))
    for _ in range(2):  # Each halves the angle.
        slope = divide(slope, sqrt(slope * slope + 1) + 1)
    terms = [4 * (-1) ** n / (2 * n + 1) for n in range(12 if _is_wide(x) else 5)]
    angle = slope * _polynomial(slope * slope, terms)
    return _with_sign_of(x, where(steep, math.pi / 2 - angle, angle))


def erfc(x: Node) -> Node:
    """A Chebyshev fit (Press et al., section 6.2), whose error is relative far into the tail."""
    t = divide(constant(1, x.dtype), abs(x) * 0.5 + 1)
    terms = [-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806, 0.27886807]
    terms += [-1.13520398, 1.48851587, -0.82215223, 0.17087277]
    tail = t * exp(_polynomial(t, terms) - x * x)
    return where(x < 0, 2 - tail, tail)


def erf(x: Node) -> Node:
    """Near 0, the Taylor series."""
    terms = [(-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(7)]
    return where(abs(x) < 0.5, x * _polynomial(x * x, terms), 1 - erfc(x))


def rounded(x: Node, dtype: str) -> Node:
    """A float32 with the value of the nearest float16 or bfloat16."""
    bits, dropped = make("bitcast", "int32", abs(x)), 16 if dtype == "bfloat16" else 13
    bits = make("add", "int32", bits, (bits >> dropped & 1) + 2 ** (dropped - 1) - 1, value=True)
    size = make("bitcast", "float32", bits & -(2**dropped))
    if dtype == "float16":
        subnormal = apply("round", abs(x) * 2.0**24) * 2.0**-24
        size = where(abs(x) < 2.0**-14, subnormal, where(size > 65504, math.inf, size))
    return where(x < 0, -size, where(x > 0, size, x))


def _halves(x: Node) -> tuple[Node, Node]:
    """Two float64 of 26 bits each, whose sum is `x` (Veltkamp)."""
    spread = apply("rounded_mul", x, 2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high


def _less_product(x: Node, a: Node, b: Node) -> Node:
    """`x - a * b`, with the product's rounding error put back (Dekker)."""
    product = apply("rounded_mul", a, b)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    return x - product - error


def _division(op: str, a: Node, b: Node) -> Node:
    """Exact for a quotient below 2**29 in float32, and below 2**53 in float64."""
    x, y = abs(a).to("float64"), abs(b).to("float64")
    whole = apply("floor", x / y)
    rest = where(x < y, x, _less_product(x, whole, y) if _is_wide(a) else x - whole * y)
    # The quotient may have been rounded up to an integer.
    whole, rest = where(rest < 0, whole - 1, whole), where(rest < 0, rest + y, rest)
    whole, rest = whole.to(a.dtype), _with_sign_of(a, rest.to(a.dtype))
    if op == "fmod":
        return rest
    opposed = (a < 0) ^ (b < 0)
    if op == "remainder":
        return where(opposed & rest.ne(0), rest + b, rest)
    return where(opposed, -where(rest.ne(0), whole + 1, whole), whole)


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "log": lambda x: _logarithm(x, _LN2),
    "log2": lambda x: _logarithm(x, 1),
    "log10": lambda x: _logarithm(x, math.log10(2)),
    "log1p": log1p,
    "pow": power,
    "tanh": tanh,
    "sigmoid": lambda x: divide(constant(1, x.dtype), exp(-x) + 1),
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.5),
    "atan": atan,
    "erf": erf,
    "erfc": erfc,
}
"""Each is more exact in float64."""

EXACT: dict[str, Callable[..., Node]] = {
    "detach": lambda x: x,
    "minimum": lambda a, b: where((a < b) | a.ne(a), a, b),
    "maximum": lambda a, b: where((a > b) | a.ne(a), a, b),
    "clamp_min": lambda a, b: where((a < b) | b.ne(b), b, a),
    "clamp_max": lambda a, b: where((a > b) | b.ne(b), b, a),
    "trunc_divide": lambda a, b: truncated(a / b),
    **{op: partial(_division, op) for op in ("floor_divide", "remainder", "fmod")},
}
