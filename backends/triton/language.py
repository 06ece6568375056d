"""Number formats and functions that every kernel uses, right under the interpreter too."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, TypeVar, cast

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
INFINITY = tl.constexpr(math.inf)
LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2))

Function = TypeVar("Function", bound=Callable[..., Any])
Int64 = Annotated[Any, "int64"]
"""`tl.int64` for the field of a `NamedTuple`, which in Python 3.10 has to be a type."""


def kernel(function: Function) -> Function:
    """`triton.jit` for a function that is launched."""
    return cast(Function, triton.jit(function))


def jit(function: Function) -> Function:
    """`triton.jit` for a function that kernels call."""
    compiled = triton.jit(function)
    if not INTERPRETED:
        return cast(Function, compiled)

    # The interpreter would set up the whole language again on each call, at a millisecond each.
    @wraps(function)
    def interpret(*args: Any, **kwargs: Any) -> Any:
        return compiled.rewrite()(*args, **kwargs)

    return cast(Function, interpret)


@jit
def _split_tf32(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = tl.inline_asm_elementwise(
        "cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1
    )
    return high, x - high


@jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """The high part of a finite `x`. A NaN may not stay one, but its low part does."""
    return (x.to(tl.int32, bitcast=True) + 0x1000 & -0x2000).to(tl.float32, bitcast=True)


@jit
def dot(
    a: tl.tensor,
    b: tl.tensor,
    acc: tl.tensor = None,
    precision: tl.constexpr = "ieee",
    swapped: tl.constexpr = False,
) -> tl.tensor:
    """`acc + a @ b` in float32. `precision` is `chips.dot_precision`.

    With `swapped`, it has the bits that the transposed product has without. The backward pass
    needs a large score exactly as the forward pass rounded it.
    """
    if INTERPRETED:
        # numpy's float32 sums depend on an entry's place in the tile, and a chip's do not.
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        result = tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64).to(tl.float32)
        result = result if acc is None else result + acc
    elif precision == "tf32x3":
        a_high, a_low = _split_tf32(a)
        b_high, b_low = _split_tf32(b)
        if swapped:
            low = tl.dot(a_low, b_high, tl.dot(a_high, b_low, None, "tf32"), "tf32")
        else:
            low = tl.dot(a_high, b_low, tl.dot(a_low, b_high, None, "tf32"), "tf32")
        # The low part of an infinity is NaN.
        result = tl.dot(a_high, b_high, tl.where(low == low, low, 0.0), "tf32")
        if acc is not None:
            result += acc
    elif precision == "widened":
        result = tl.dot(a.to(tl.float32), b.to(tl.float32), acc, "ieee")
    else:
        result = tl.dot(a, b, acc, "ieee")
    return result


@jit
def weighted_sum(
    weights: tl.tensor, values: tl.tensor, acc: tl.tensor, precision: tl.constexpr
) -> tl.tensor:
    """As `dot`, with fewer instructions in float32, where an infinite value gives NaN."""
    if precision == "tf32x3" and not INTERPRETED:
        a_high, b_high = _round_to_tf32(weights), _round_to_tf32(values)
        low = tl.dot(
            a_high, values - b_high, tl.dot(weights - a_high, b_high, None, "tf32"), "tf32"
        )
        result = tl.dot(a_high, b_high, low, "tf32") + acc
    else:
        result = dot(weights, values, acc, precision)
    return result


@jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`a * b + c` in float32, rounded once."""
    a, b, c = tl.cast(a, tl.float32), tl.cast(b, tl.float32), tl.cast(c, tl.float32)
    if INTERPRETED:
        # The interpreter would round the product.
        result = (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:
        result = tl.fma(a, b, c)
    return result


@jit
def fms(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`a * b - c`, rounded once. Triton's `-c` is `0 - c`, which would cost an instruction."""
    return fma(a, b, c * -1.0)


@jit
def times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a * b` rounded to float32, which the compiler cannot fuse into a later addition."""
    return a * b if INTERPRETED else fma(a, b, 0.0)


@jit
def exp(x: tl.tensor) -> tl.tensor:
    """The natural exponential."""
    return tl.exp2(x * LOG2E)


@jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 `x` rounded to the nearest value of a 16 or 32-bit `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter would round towards zero.
        bits = x.to(tl.int32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        result = rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@jit
def widen(x: tl.tensor, dtype: tl.constexpr, fp8_format: tl.constexpr) -> tl.tensor:
    """`x` as `dtype`, which holds it exactly. `fp8_format` is `chips.fp8_format`."""
    if fp8_format != "":
        x = narrow(_decode_fp8(x.to(tl.int32), fp8_format), dtype)
    elif x.dtype != dtype:
        x = x.to(dtype)
    return x


@jit
def _decode_fp8(byte: tl.tensor, fp8_format: tl.constexpr) -> tl.tensor:
    fnuz: tl.constexpr = fp8_format == "float8_e4m3fnuz" or fp8_format == "float8_e5m2fnuz"
    e4m3: tl.constexpr = fp8_format == "float8_e4m3fnuz" or fp8_format == "float8_e4m3fn"
    bias: tl.constexpr = (7 if e4m3 else 15) + fnuz
    # Exponent and mantissa go where float32 has them, and a power of two corrects the bias.
    bits = (byte & 0x80) << 24 | (byte & 0x7F) << (20 if e4m3 else 21)
    if fnuz:
        bits = tl.where(byte == 0x80, 0x7FC00000, bits)
    elif e4m3:
        bits = tl.where(byte & 0x7F == 0x7F, 0x7FC00000, bits)
    else:
        bits = tl.where(byte & 0x7C == 0x7C, bits | 0x7F800000, bits)
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - bias)


@jit
def tanh(x: tl.tensor, fast: tl.constexpr) -> tl.tensor:
    """The hyperbolic tangent. `fast` is `chips.has_fast_tanh`."""
    if fast:
        result = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1
        )
    else:
        # The closed form cancels near zero, and a large softcap would magnify that.
        square = x * x
        series = fma(square, fma(square, fma(square, 62 / 2835, -17 / 315), 2 / 15), -1 / 3)
        closed = 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1)
        result = tl.where(square < 0.09, fma(x * square, series, x), closed)
    return result


@jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`mask & condition` for a scalar condition, which the interpreter would spread as integers."""
    return (mask & condition) != 0 if INTERPRETED else mask & condition


@jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The integer `x`, moved into `[low, high]`."""
    return tl.minimum(tl.maximum(x, low), high)
