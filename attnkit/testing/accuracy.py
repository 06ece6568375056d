"""The accuracy rule."""

import math

import torch
from torch import Tensor


class AccuracyError(AssertionError):
    """A result is further from the oracle than the accuracy rule allows."""


def assert_accurate(
    actual: Tensor,
    exact: Tensor,
    plain: Tensor,
    *,
    dtype: torch.dtype | None = None,
    gradient: bool = False,
    magnitude: float | None = None,
    name: str = "out",
) -> float:
    """Holds `actual` to the rule, and returns the share of the allowed error that it used.

    Its largest error against the float64 `exact` may be twice (for a gradient, three times) that
    of `plain`, the same maths in the inputs' `dtype`, plus `2 * eps * max|exact|` (from float32 up,
    32 eps). `dtype` defaults to that of `plain`, and `magnitude` replaces `max|exact|`.

    For float64 inputs `plain` would be the oracle itself, which hides its rounding. Pass the maths
    in float32, and its error is scaled down by the ratio of the two precisions.
    """
    dtype = dtype or plain.dtype
    actual, exact = _finite_part(actual, exact, name)
    if not exact.numel():
        return 0.0
    eps = torch.finfo(dtype).eps
    plain_error = (plain.detach().double() - exact).nan_to_num(0, 0, 0).abs().max().item()
    if dtype == torch.float64:
        plain_error *= eps / torch.finfo(plain.dtype).eps
    size = exact.abs().max().item() if magnitude is None else magnitude
    allowed = (3 if gradient else 2) * plain_error + (2 if dtype.itemsize < 4 else 32) * eps * size
    errors = (actual - exact).abs()
    error = errors.max().item()
    if error > allowed:
        raise AccuracyError(
            f"{name}: error {error:.3g} exceeds the {allowed:.3g} allowed (plain PyTorch: "
            f"{plain_error:.3g}) in {_where(errors > allowed, errors, actual, exact)}"
        )
    return error / allowed if error else 0.0


def assert_accurate_quantized(
    actual: Tensor, exact: Tensor, limit: float, *, name: str = "out"
) -> float:
    """The rule for FP8 and int8: `|error| / |exact|` in the 2-norm is at most `limit`."""
    actual, exact = _finite_part(actual, exact, name)
    error, size = float((actual - exact).norm()), float(exact.norm())
    if error > limit * size:
        raise AccuracyError(f"{name}: error {error:.3g} exceeds {limit:.0%} of the norm {size:.3g}")
    return error / (limit * size) if error else 0.0


def quantized_limit(dtype: torch.dtype) -> float:
    """The limit for queries of this FP8 dtype, or 1% for 16-bit queries over FP8 pages."""
    if dtype.itemsize > 1:
        return 0.01
    return 0.10 if dtype in (torch.float8_e5m2, torch.float8_e5m2fnuz) else 0.05


def _finite_part(actual: Tensor, exact: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Both in float64, with zeros for the `-inf` of empty rows, on which they must agree."""
    if actual.shape != exact.shape:
        raise AccuracyError(f"{name}: shape {tuple(actual.shape)}, not {tuple(exact.shape)}")
    actual, exact = actual.detach().double(), exact.detach().double()
    empty = (exact == -math.inf) & (actual == -math.inf)
    actual, exact = actual.masked_fill(empty, 0), exact.masked_fill(empty, 0)
    broken = ~(actual - exact).isfinite()
    if broken.any():
        raise AccuracyError(f"{name}: non-finite error in {_where(broken, broken, actual, exact)}")
    return actual, exact


def _where(wrong: Tensor, errors: Tensor, actual: Tensor, exact: Tensor) -> str:
    places = wrong.nonzero()
    worst = tuple(int(i) for i in torch.unravel_index(errors.double().argmax(), errors.shape))
    return (
        f"{len(places)} of {tuple(wrong.shape)} entries, from {places.amin(0).tolist()} to "
        f"{places.amax(0).tolist()}; at {list(worst)} it is {actual[worst]:.6g}, "
        f"not {exact[worst]:.6g}"
    )
