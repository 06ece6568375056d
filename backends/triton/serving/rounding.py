"""Rounding to int8 and to FP8, to nearest even and saturating, the same on every chip."""

import triton.language as tl

from attnkit.backends.triton.language import jit, narrow

_FORMATS = {
    "float8_e4m3fn": (3, 7, 448.0, False),
    "float8_e4m3fnuz": (3, 8, 240.0, True),
    "float8_e5m2": (2, 15, 57344.0, False),
    "float8_e5m2fnuz": (2, 16, 57344.0, True),
}


def fp8_layout(dtype: str) -> tuple[int, int, float, bool] | None:
    """An FP8 format's mantissa bits, exponent bias and largest value, and whether it is `fnuz`."""
    return _FORMATS.get(dtype)


@jit
def _nearest_integer(x: tl.tensor) -> tl.tensor:
    # From 2**23 on float32 has no fraction: the addition rounds, and the low bits are the result.
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@jit
def to_int8(x: tl.tensor) -> tl.tensor:
    return _nearest_integer(tl.minimum(tl.maximum(x, -128.0), 127.0)).to(tl.int8)


@jit
def to_fp8(
    x: tl.tensor,
    mantissa: tl.constexpr,
    bias: tl.constexpr,
    largest: tl.constexpr,
    fnuz: tl.constexpr,
) -> tl.tensor:
    """The bytes of float32 `x` in the format that `fp8_layout` describes."""
    dropped: tl.constexpr = 23 - mantissa
    size = tl.minimum(tl.abs(x), largest)
    bits = size.to(tl.int32, bitcast=True)
    bits += (1 << dropped - 1) - 1 + (bits >> dropped & 1)
    normal = (bits >> dropped) - (127 - bias << mantissa)
    subnormal = _nearest_integer(size * 2.0 ** (bias - 1 + mantissa))
    code = tl.where(size < 2.0 ** (1 - bias), subnormal, normal)
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    if fnuz:
        # What would be a negative zero is this format's NaN.
        code = tl.where(x == x, tl.where(code == 0, 0, code | sign), 0x80)
    else:
        code = tl.where(x == x, code | sign, 0x7F)
    return code.to(tl.uint8)


@jit
def to_stored(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 `x` as int8 or as a 16 or 32-bit float."""
    return to_int8(x) if dtype == tl.int8 else narrow(x, dtype)
