"""`append_kv` in one kernel: rotate, scale, round and scatter."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from attnkit.backends.common.sizes import ceil_div
from attnkit.backends.triton.arguments import Strided, optional_strided
from attnkit.backends.triton.faults import SLOTS, encode
from attnkit.backends.triton.language import Int64, jit, kernel
from attnkit.backends.triton.launch import launch
from attnkit.backends.triton.serving.config import padded
from attnkit.backends.triton.serving.memory import (
    load_rows,
    rows_at,
    slots_at,
    store_rows,
    token_major,
)
from attnkit.backends.triton.serving.rotary import Angles, angles_of, partners_of, rotate
from attnkit.backends.triton.serving.rounding import fp8_layout, to_fp8, to_stored
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.faults import note_on
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.serving_calls import AppendCall
from attnkit.runtime import PreparingKernel, Recorder

_TILE_ELEMENTS = 1024
_CHECKED = tl.constexpr(128)
_LEAST_SCALE = tl.constexpr(2.0**-126)


class Slots(NamedTuple):
    """Each token's slot, and the pool that they are in."""

    numbers: tl.tensor
    tokens: Int64
    page_count: Int64
    page_size: Int64
    note: tl.tensor
    """Where to report a bad slot."""


def slots_of(steps: Recorder, slots: Tensor, pages: Tensor, call: str) -> Slots:
    page_count, page_size = pages.shape[:2]
    note = note_on(steps.device).word(call)
    return Slots(slots, slots.shape[0], page_count, page_size, note)


@jit
def is_past_pool(slots: Slots, slot: tl.tensor) -> tl.tensor:
    return slot.to(tl.int64) >= slots.page_count * slots.page_size


@jit
def check_slots(slots: Slots, tokens: tl.tensor) -> None:
    """Reports these tokens' slots if they are past the pool."""
    slot = tl.load(slots.numbers + tokens, tokens < slots.tokens, -1)
    tl.store(slots.note + tokens * 0, encode(SLOTS, tokens), is_past_pool(slots, slot))


@jit
def locate(slots: Slots, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each token's page and offset, and whether it is kept: a slot outside the pool is not."""
    slot = tl.load(slots.numbers + tokens, tokens < slots.tokens, -1).to(tl.int64)
    page = slot // slots.page_size
    return page, slot - page * slots.page_size, (slot >= 0) & ~is_past_pool(slots, slot)


class _Copy(NamedTuple):
    source: Strided
    pages: Strided
    angles: Angles
    scale: Strided
    page_scales: Strided
    end: tl.constexpr = 0


@dataclass(frozen=True)
class Form:
    """How a pool stores its rows. One with a `dim` of 0 does not exist."""

    dim: int = 0
    width: int = 0
    group: int = 0
    """How many channels of a packed cache share a scale, which is a power of two. Otherwise 0."""
    mantissa: int = 0
    """From here on, its `fp8_layout`. The defaults are for any other dtype."""
    bias: int = 0
    largest: float = 127.0
    fnuz: bool = False


def form_of(pages: Tensor, page_scales: Tensor | None) -> Form:
    dim, fp8 = pages.shape[3], fp8_layout(str(pages.dtype).removeprefix("torch."))
    groups = 1 if page_scales is None else page_scales.shape[3]
    return Form(dim, padded(dim), dim // groups if groups > 1 else 0, *fp8 or ())


@jit
def _peak_bits(rows: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The bits of the largest magnitude. Compared as integers, a NaN is above all numbers."""
    return tl.max(rows.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis)


@jit
def _scale_rows(
    rows: tl.tensor, targets: tl.tensor, kept: tl.tensor, form: tl.constexpr
) -> tl.tensor:
    """Divides each row by the scale that makes its largest value the dtype's, and stores that."""
    largest = tl.full([rows.shape[0]], form.largest, tl.float32)
    scales = tl.div_rn(_peak_bits(rows, 1).to(tl.float32, bitcast=True), largest)
    scales = tl.where(scales < _LEAST_SCALE, _LEAST_SCALE, scales)
    tl.store(targets, scales, kept)
    return tl.div_rn(rows, scales[:, None])


@jit
def scale_groups(
    rows: tl.tensor, targets: tl.tensor, step: tl.tensor, kept: tl.tensor, form: tl.constexpr
) -> tl.tensor:
    """Divides each group by the least power of two that brings it within 448, and stores that."""
    groups: tl.constexpr = form.width // form.group
    grouped = tl.reshape(rows, rows.shape[0], groups, form.group)
    peaks = tl.minimum(_peak_bits(grouped, 2), 0x7F7FFFFF)
    # 448 is 1.75 * 2**8, so a mantissa above 1.75 must carry into the exponent.
    exponents = tl.maximum((peaks + 0x1FFFFF >> 23) - 8, 1)
    if targets.dtype.element_ty == tl.uint8:
        stored = exponents.to(tl.uint8)
    else:
        stored = (exponents << 23).to(tl.float32, bitcast=True)
    store_rows(targets, kept, step, tl.arange(0, groups), form.dim // form.group, stored)
    inverses = (254 - exponents << 23).to(tl.float32, bitcast=True)
    return tl.reshape(grouped * inverses[:, :, None], rows.shape[0], form.width)


@jit
def _write(
    copy: _Copy, tokens: tl.tensor, heads: tl.tensor, place: tl.tuple, form: tl.constexpr
) -> None:
    page, offset, kept = place
    dim: tl.constexpr = form.dim
    channels, starts = tl.arange(0, form.width), rows_at(copy.source, heads, tokens)
    rows = load_rows(starts, kept, copy.source.channel, channels, dim).to(tl.float32)
    if copy.angles is not None:
        partners = partners_of(copy.angles, channels)
        others = load_rows(starts, kept, copy.source.channel, partners, dim).to(tl.float32)
        rows = rotate(copy.angles, tokens, kept, channels, rows, others)
    if copy.scale is not None:
        places = tokens * copy.scale.batch + heads * copy.scale.head
        scale = tl.load(copy.scale.base + places, kept, 1.0)
        rows = tl.div_rn(rows, scale[:, None])
    if copy.page_scales is not None:
        scales = slots_at(copy.page_scales, heads, page, offset)
        if form.group > 0:
            rows = scale_groups(rows, scales, copy.page_scales.channel, kept, form)
        else:
            rows = _scale_rows(rows, scales, kept, form)
    if form.mantissa == 0:
        rows = to_stored(rows, copy.pages.base.dtype.element_ty)
    else:
        rows = to_fp8(rows, form.mantissa, form.bias, form.largest, form.fnuz)
    targets = slots_at(copy.pages, heads, page, offset)
    store_rows(targets, kept, copy.pages.channel, channels, dim, rows)


@kernel
def _append(
    k: _Copy,
    v: _Copy,
    slots: Slots,
    heads: tl.constexpr,
    rows: tl.constexpr,
    k_form: tl.constexpr,
    v_form: tl.constexpr,
) -> None:
    # The first programs only check slots, so that no copy waits for a check.
    program, checkers = tl.program_id(0).to(tl.int64), (slots.tokens + _CHECKED - 1) // _CHECKED
    if program < checkers:
        check_slots(slots, program * _CHECKED + tl.arange(0, _CHECKED))
        return
    lines = (program - checkers) * rows + tl.arange(0, rows)
    tokens, head = lines // heads, lines % heads
    place = locate(slots, tokens)
    _write(k, tokens, head, place, k_form)
    if v_form.dim > 0:
        _write(v, tokens, head, place, v_form)


class Append(PreparingKernel):
    def __init__(self, problem: Problem, knobs: Knobs) -> None:
        self._alignment = problem.alignment

    def _copy(
        self,
        source: Tensor,
        pages: Tensor,
        angles: Angles | None,
        scale: Tensor | None,
        page_scales: Tensor | None,
    ) -> tuple[_Copy, Form]:
        form = form_of(pages, page_scales)
        fp8 = form.mantissa > 0
        tensors = token_major(source, self._alignment), token_major(pages, self._alignment, fp8)
        scales = optional_strided(scale), None if page_scales is None else token_major(page_scales)
        return _Copy._make((*tensors, angles, *scales, 0)), form

    def record(self, steps: Recorder, call: AppendCall) -> tuple[()]:
        (tokens, heads, _), angles = call.k.shape, None
        if call.cos is not None and call.sin is not None:
            angles = angles_of(call.cos, call.sin, call.interleaved)
        k, k_form = self._copy(call.k, call.k_pages, angles, call.k_scale, call.k_page_scales)
        v, v_form = None, Form()
        if call.v is not None and call.v_pages is not None:
            v, v_form = self._copy(call.v, call.v_pages, None, call.v_scale, call.v_page_scales)
        rows = max(_TILE_ELEMENTS // max(k_form.width, v_form.width), 1)
        slots = slots_of(steps, call.slots, call.k_pages, "append_kv")
        programs = ceil_div(tokens, _CHECKED.value) + ceil_div(tokens * heads, rows)
        launch(steps, _append, (programs,), k, v, slots, heads, rows, k_form, v_form)
        return ()
