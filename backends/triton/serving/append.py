"""`append_kv` in one kernel: rotate, scale, round and scatter."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from attnkit.backends.triton.language import jit, kernel, narrow
from attnkit.backends.triton.launch import Strided, launch, optional_strided
from attnkit.backends.triton.serving.config import padded
from attnkit.backends.triton.serving.memory import (
    load_rows,
    rows_at,
    slots_at,
    store_rows,
    token_major,
)
from attnkit.backends.triton.serving.rotary import Angles, angles_of, partners_of, rotate
from attnkit.backends.triton.serving.rounding import fp8_layout, to_fp8
from attnkit.dispatch.backend import Kernel, Knobs
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.serving_calls import AppendCall

_TILE_ELEMENTS = 1024


class Slots(NamedTuple):
    """Each token's slot, and the pool that they are in."""

    numbers: tl.tensor
    page_count: tl.int64
    page_size: tl.int64


def slots_of(slots: Tensor, pages: Tensor) -> Slots:
    return Slots(slots, pages.shape[0], pages.shape[1])


@jit
def locate(
    slots: Slots, tokens: tl.tensor, valid: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each token's page and offset, and whether it is kept: a slot outside the pool is not."""
    slot = tl.load(slots.numbers + tokens, valid, -1).to(tl.int64)
    kept = (slot >= 0) & (slot < slots.page_count * slots.page_size)
    page = slot // slots.page_size
    return page, slot - page * slots.page_size, kept


class _Copy(NamedTuple):
    source: Strided
    pages: Strided
    angles: Angles
    scale: Strided
    end: tl.constexpr = 0


@jit
def _write(
    copy: _Copy,
    tokens: tl.tensor,
    heads: tl.tensor,
    place: tl.tuple,
    dim: tl.constexpr,
    width: tl.constexpr,
    fp8: tl.constexpr,
) -> None:
    page, offset, kept = place
    channels, starts = tl.arange(0, width), rows_at(copy.source, heads, tokens)
    rows = load_rows(starts, kept, copy.source.channel, channels, dim).to(tl.float32)
    if copy.angles is not None:
        partners = partners_of(copy.angles, channels)
        others = load_rows(starts, kept, copy.source.channel, partners, dim).to(tl.float32)
        rows = rotate(copy.angles, tokens, kept, channels, rows, others)
    if copy.scale is not None:
        places = tokens * copy.scale.batch + heads * copy.scale.head
        scale = tl.load(copy.scale.base + places, kept, 1.0)
        rows = tl.div_rn(rows, scale[:, None])
    if fp8 is None:
        rows = narrow(rows, copy.pages.base.dtype.element_ty)
    else:
        rows = to_fp8(rows, fp8[0], fp8[1], fp8[2], fp8[3])
    targets = slots_at(copy.pages, heads, page, offset)
    store_rows(targets, kept, copy.pages.channel, channels, dim, rows)


@kernel
def _append(
    k: _Copy,
    v: _Copy,
    slots: Slots,
    token_count: tl.int64,
    heads: tl.constexpr,
    dims: tl.constexpr,
    widths: tl.constexpr,
    rows: tl.constexpr,
    fp8: tl.constexpr,
) -> None:
    lines = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)
    tokens, head = lines // heads, lines % heads
    place = locate(slots, tokens, tokens < token_count)
    _write(k, tokens, head, place, dims[0], widths[0], fp8)
    _write(v, tokens, head, place, dims[1], widths[1], fp8)


def build(problem: Problem, knobs: Knobs) -> Kernel:
    heads, dims = problem.heads, (problem.head_dim, problem.value_dim)
    widths, fp8 = (padded(dims[0]), padded(dims[1])), fp8_layout(problem.kv_dtype)
    rows = max(_TILE_ELEMENTS // max(widths), 1)

    def copy(source: Tensor, pages: Tensor, angles: Angles | None, scale: Tensor | None) -> _Copy:
        tensors = token_major(source, problem.alignment), token_major(pages, problem.alignment, fp8)
        return _Copy._make((*tensors, angles, optional_strided(scale), 0))

    def append(call: AppendCall) -> None:
        angles, tokens = None, call.k.shape[0]
        if call.cos is not None and call.sin is not None:
            angles = angles_of(call.cos, call.sin, call.interleaved)
        k = copy(call.k, call.k_pages, angles, call.k_scale)
        v = copy(call.v, call.v_pages, None, call.v_scale)
        sizes = tokens, heads, dims, widths, rows, fp8
        launch(
            _append, (-(-tokens * heads // rows),), k, v, slots_of(call.slots, call.k_pages), *sizes
        )

    return append
