"""`merge_attention` in one kernel."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from attnkit.backends.common.sizes import ceil_div
from attnkit.backends.triton.arguments import Strided, offset_of, strided
from attnkit.backends.triton.language import exp, jit, kernel, narrow
from attnkit.backends.triton.launch import launch
from attnkit.backends.triton.serving.config import padded
from attnkit.backends.triton.serving.memory import load_rows, store_rows
from attnkit.backends.triton.softmax import Denominator, divisor_of, finite_peak, lse_of
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.merging import MergeCall
from attnkit.dispatch.problem import Problem
from attnkit.runtime import PreparingKernel, Recorder

_TILE_ELEMENTS = 2048


class _Result(NamedTuple):
    out: Strided
    lse: Strided
    end: tl.constexpr = 0


@jit
def _starts(tensor: Strided, rows: tl.tuple) -> tl.tensor:
    return tensor.base + offset_of(tensor, rows[0], rows[1], rows[2])


@kernel
def _merge(
    first: _Result,
    rest: _Result,
    parts: Strided,
    merged: _Result,
    rest_count: tl.int32,
    lse_step: tl.int64,
    heads: tl.int64,
    length: tl.int64,
    row_count: tl.int64,
    dim: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Each program takes `tile` rows. `parts.batch` and `lse_step` are the strides of `rest`."""
    index = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    rows = index // heads // length, index % heads, index // heads % length
    valid, channels = index < row_count, tl.arange(0, width)
    own, others = tl.load(_starts(first.lse, rows), valid, 0.0), _starts(rest.lse, rows)
    peak = own
    for part in range(rest_count):
        peak = tl.maximum(peak, tl.load(others + tl.cast(part, tl.int64) * lse_step, valid, 0.0))
    base = finite_peak(peak)
    total = exp(own - base)
    for part in range(rest_count):
        total += exp(tl.load(others + tl.cast(part, tl.int64) * lse_step, valid, 0.0) - base)

    # The shares sum to 1, so huge values cannot overflow.
    inverse = 1 / divisor_of(total)
    values = load_rows(_starts(first.out, rows), valid, first.out.channel, channels, dim)
    out = values.to(tl.float32) * (exp(own - base) * inverse)[:, None]
    for part in range(rest_count):
        lse = tl.load(others + tl.cast(part, tl.int64) * lse_step, valid, 0.0)
        starts = _starts(rest.out, rows) + tl.cast(part, tl.int64) * parts.batch
        more = load_rows(starts, valid, rest.out.channel, channels, dim)
        out += more.to(tl.float32) * (exp(lse - base) * inverse)[:, None]
    result = narrow(out, merged.out.base.dtype.element_ty)
    store_rows(_starts(merged.out, rows), valid, merged.out.channel, channels, dim, result)
    tl.store(_starts(merged.lse, rows), lse_of(Denominator(peak, total)), valid)


class Merge(PreparingKernel):
    def __init__(self, problem: Problem, knobs: Knobs) -> None:
        self._alignment = problem.alignment

    def _result(self, out: Tensor, lse: Tensor) -> _Result:
        return _Result(strided(out, self._alignment), strided(lse))

    def record(self, steps: Recorder, call: MergeCall) -> tuple[()]:
        batch, heads, length, dim = call.first.shape
        rows, width = batch * heads * length, padded(dim)
        tile = max(_TILE_ELEMENTS // width, 1)
        first, merged = self._result(call.first, call.first_lse), self._result(call.out, call.lse)
        rest = self._result(call.rest[0], call.rest_lses[0])
        # As a `Strided`, the step from one part's output to the next keeps its alignment.
        parts = Strided(call.rest, call.rest.stride(0), 0, 0, 1, self._alignment)
        sizes = len(call.rest), call.rest_lses.stride(0), heads, length, rows, dim, width, tile
        launch(steps, _merge, (ceil_div(rows, tile),), first, rest, parts, merged, *sizes)
        return ()
