"""Number formats and functions that every kernel uses, right under the interpreter too."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
INFINITY = tl.constexpr(math.inf)
LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2))

Function = TypeVar("Function", bound=Callable[..., Any])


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
def dot(
    a: tl.tensor, b: tl.tensor, acc: tl.tensor = None, precision: tl.constexpr = "ieee"
) -> tl.tensor:
    """`acc + a @ b` in float32. `precision` is `chips.dot_precision`."""
    if INTERPRETED and a.dtype == tl.bfloat16:
        # The interpreter would multiply the bit patterns.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision=precision)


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
def widen(x: tl.tensor, dtype: tl.constexpr, fp8_format: tl.constexpr = "") -> tl.tensor:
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
        series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
        closed = 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1)
        result = tl.where(square < 0.09, x + x * square * series, closed)
    return result


@jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The integer `x`, moved into `[low, high]`."""
    return tl.minimum(tl.maximum(x, low), high)
