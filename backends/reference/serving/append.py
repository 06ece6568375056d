"""Rotating, quantising and writing new tokens to a paged cache."""

import math

import torch
from torch import Tensor

from attnkit.dispatch.serving_calls import AppendCall

_LEAST_SCALE, _MOST_FLOAT32 = 2.0**-126, torch.finfo(torch.float32).max


def widen(x: Tensor) -> Tensor:
    """`x` in the dtype that sums are kept in."""
    return x if x.dtype == torch.float64 else x.float()


def as_bits(pages: Tensor) -> Tensor:
    """A view that indexing works on: torch has few operators for FP8."""
    return pages.view(torch.uint8) if pages.dtype.itemsize == 1 else pages


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotary embedding of the first channels of `x (tokens, heads, D)`."""
    pairs = cos.shape[1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    cos, sin = cos[:, None].to(x.dtype), sin[:, None].to(x.dtype)
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


def write_slots(pages: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Store each row at its slot, skipping negative slots."""
    page_size = pages.shape[1]
    pages, rows = as_bits(pages), as_bits(rows.to(pages.dtype))
    kept = slots >= 0
    # Dropping rows would wait for the GPU, so a skipped row repeats a kept row's write. If none
    # is kept, slot 0 is given what it holds.
    source = torch.where(kept, torch.arange(len(slots), device=slots.device), kept.int().argmax())
    slots = torch.where(kept, slots, 0).long()[source]
    where = (slots // page_size, slots % page_size)
    pages[where] = torch.where(kept.any(), rows[source], pages[:1, 0])


def real_scales(scales: Tensor) -> Tensor:
    """Page scales as float32. A scale stored as a byte is the exponent of a power of two."""
    return scales.view(torch.float8_e8m0fnu).float() if scales.dtype == torch.uint8 else scales


def _fitted_scales(rows: Tensor, groups: int, largest: float) -> Tensor:
    """The scale that brings each group of channels within `largest`.

    With more than one group, the scales are powers of two.
    """
    peaks: Tensor = rows.unflatten(2, (groups, -1)).abs().amax(3)
    if groups == 1:
        return (peaks / largest).float().clamp(min=_LEAST_SCALE)
    fractions, exponents = (
        peaks.nan_to_num(_MOST_FLOAT32).clamp(_LEAST_SCALE, _MOST_FLOAT32).frexp()
    )
    top_fraction, top_exponent = math.frexp(largest)
    exponents = (exponents - top_exponent + (fractions > top_fraction)).clamp(min=-126)
    bits: Tensor = (exponents + 127) << 23
    return bits.view(torch.float32)


def _store(
    call: AppendCall, rows: Tensor, pages: Tensor, scale: Tensor | None, page_scales: Tensor | None
) -> None:
    largest = torch.finfo(pages.dtype).max if pages.is_floating_point() else 127
    if scale is not None:
        rows = rows / scale[..., None]
    if page_scales is not None:
        scales = _fitted_scales(rows, page_scales.shape[3], largest)
        rows = (rows.unflatten(2, (scales.shape[2], -1)) / scales[..., None]).flatten(2)
        as_exponents = page_scales.dtype == torch.uint8
        write_slots(
            page_scales, call.slots, scales.view(torch.int32) >> 23 if as_exponents else scales
        )
    if pages.dtype.itemsize == 1:
        rows = (rows if pages.is_floating_point() else rows.round()).clamp(-largest, largest)
    write_slots(pages, call.slots, rows)


def append_kv(call: AppendCall) -> None:
    k = widen(call.k)
    if call.cos is not None and call.sin is not None:
        k = rotate(k, call.cos, call.sin, call.interleaved)
    _store(call, k, call.k_pages, call.k_scale, call.k_page_scales)
    if call.v is not None and call.v_pages is not None:
        _store(call, widen(call.v), call.v_pages, call.v_scale, call.v_page_scales)
