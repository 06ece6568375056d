"""What the backward kernels share: each row's statistics, and the gradient of a tile's scores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkit.backends.triton.arguments import Strided, offset_of, optional_strided, strided
from attnkit.backends.triton.dense.dropout import keeps
from attnkit.backends.triton.dense.jobs import Held, Job
from attnkit.backends.triton.dense.options import Options
from attnkit.backends.triton.dense.scores import Terms, Tile, pending_scale, scores_of
from attnkit.backends.triton.dense.tiles import Place
from attnkit.backends.triton.faults import nan_if
from attnkit.backends.triton.language import INFINITY, LOG2E, fms, jit, kernel, only_if, times
from attnkit.backends.triton.launch import launch
from attnkit.backends.triton.softmax import LARGE_SCORE
from attnkit.dispatch.calls import BackwardCall
from attnkit.runtime import Recorder

_LARGEST_TILE = 256
_SCAN_ROWS = tl.constexpr(2048)
# From here on the rounding of a base-2 LSE would show in float32 gradients.
_LARGE_FLOAT32_SCORE = tl.constexpr(16.0)


class Inputs(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    d_out: Strided
    statistics: Strided
    """Each row's `Statistics` as the halves of an int64.

    Empty rows fill each head up to whole streamed tiles, and there is room for one more at the end.
    """
    lse: Strided
    large: Strided
    """For each batch entry and head, whether one of its LSEs is large: see softmax.py."""
    end: tl.constexpr = 0


class Statistics(NamedTuple):
    lse: tl.tensor
    """In base 2, and `+inf` for a row that sees nothing, which makes its weights 0.

    For a large LSE it is only what remains to subtract after the one in `Inputs`.
    """
    delta: tl.tensor
    """The weighted mean of the row's weight gradients, less the LSE's gradient."""


@jit
def is_large(lse: tl.tensor, limit: tl.constexpr = LARGE_SCORE) -> tl.tensor:
    return (tl.abs(lse) > limit) & (lse != -INFINITY)


@jit
def _flag_large_lses(inputs: Inputs, batch_head: tl.tensor, rows: tl.tensor) -> None:
    limit = _LARGE_FLOAT32_SCORE if inputs.q.base.dtype.element_ty == tl.float32 else LARGE_SCORE
    lses, found = (
        inputs.lse.base + batch_head.to(tl.int64) * rows,
        tl.full([_SCAN_ROWS], 0, tl.int32),
    )
    for first in range(0, rows, _SCAN_ROWS):
        row = first + tl.arange(0, _SCAN_ROWS)
        lse = tl.load(lses + row, row < rows, 0.0)
        found |= is_large(lse, limit).to(tl.int32)
    tl.store(inputs.large.base + batch_head, tl.max(found, 0))


@kernel
def _row_statistics(
    inputs: Inputs,
    out: Strided,
    d_lse: tl.tensor,
    d_q: Strided,
    from_out: tl.int32,
    heads: tl.int32,
    rows: tl.int32,
    dims: tl.constexpr,
    widths: tl.constexpr,
    height: tl.constexpr,
) -> None:
    statistics, d_out = inputs.statistics, inputs.d_out
    tiles = (statistics.head.to(tl.int32) + height - 1) // height
    if tl.program_id(0) < tl.num_programs(0) // tiles:
        _flag_large_lses(inputs, tl.program_id(0), rows)
    batch_head, row = (
        tl.program_id(0) // tiles,
        tl.program_id(0) % tiles * height + tl.arange(0, height),
    )
    batch, head, valid = batch_head // heads, batch_head % heads, row < rows
    channel = tl.arange(0, widths[1])[None, :]
    inside = only_if(from_out != 0, valid[:, None] & (channel < dims[1]))
    a = tl.load(out.base + offset_of(out, batch, head, row)[:, None] + channel, inside, 0.0)
    b = tl.load(d_out.base + offset_of(d_out, batch, head, row)[:, None] + channel, inside, 0.0)
    delta = tl.sum(a.to(tl.float32) * b.to(tl.float32), 1)
    flat = batch_head.to(tl.int64) * rows + row
    if d_lse is not None:
        delta -= tl.load(d_lse + flat, valid)
    lse = tl.load(inputs.lse.base + flat, valid, -INFINITY)
    empty = lse == -INFINITY
    lse_log2 = tl.where(is_large(lse), 0.0, lse * LOG2E)
    low = tl.where(empty, INFINITY, lse_log2).to(tl.uint32, bitcast=True).to(tl.int64)
    high = tl.where(empty, 0.0, delta).to(tl.int32, bitcast=True).to(tl.int64)
    pairs = statistics.base + offset_of(statistics, batch, head) + row
    tl.store(pairs, high << 32 | low, row < statistics.head)
    if d_q is not None:
        # Bad offsets leave nothing to add to it, and NaN in every LSE.
        channel = tl.arange(0, widths[0])[None, :].to(tl.int64)
        targets = d_q.base + offset_of(d_q, batch, head, row)[:, None] + channel * d_q.channel
        tl.store(targets, nan_if(lse != lse)[:, None] - 1.0, valid[:, None] & (channel < dims[0]))


def inputs_of(
    steps: Recorder, call: BackwardCall, alignment: int, step: int, d_q: Tensor | None
) -> Inputs:
    """The kernels' inputs. This launches the kernel that works out the statistics.

    It clears the fused form's `d_q`, and leaves an exact delta for `query_gradients` to add.
    """
    q, k, v = call.forward.q, call.forward.k, call.forward.v
    batch, heads, rows, value_dim = call.out.shape
    pitch = -(-rows // step) * step
    storage = steps.empty((batch * heads * pitch + _LARGEST_TILE,), torch.int64)
    inputs = Inputs(
        q=strided(q, alignment),
        k=strided(k, alignment),
        v=strided(v, alignment),
        d_out=strided(call.d_out, alignment),
        statistics=Strided(storage, heads * pitch, pitch, 0, 1, 16),
        lse=strided(call.lse),
        large=strided(steps.empty((batch, heads), torch.int32)),
    )
    dims = q.shape[3], value_dim
    widths = triton.next_power_of_2(dims[0]), triton.next_power_of_2(dims[1])
    height = min(4096 // widths[1], 64)
    tensors = strided(call.out, alignment), call.d_lse, optional_strided(d_q, alignment)
    sizes = int(not call.needs_exact_delta), heads, rows, dims, widths, height
    launch(steps, _row_statistics, (batch * heads * -(-pitch // height),), inputs, *tensors, *sizes)
    return inputs


class Lses(NamedTuple):
    """A sequence's LSEs as the forward pass gave them, for one head or a vector of heads."""

    first: tl.tensor
    large: tl.tensor
    """Whether one is large, so that the weights must come from these."""


@jit
def lses_of(inputs: Inputs, rows: Place, head: tl.tensor) -> Lses:
    flags = tl.load(inputs.large.base + offset_of(inputs.large, rows.batch, head))
    if len(flags.shape) > 0:
        flags = tl.max(flags, 0)
    return Lses(inputs.lse.base + offset_of(inputs.lse, rows.batch, head) + rows.token, flags != 0)


@jit
def store_statistic(
    inputs: Inputs,
    place: Place,
    rows: Held,
    field: tl.constexpr,
    column: tl.tensor,
    where: tl.tensor,
) -> None:
    """Replaces field 0 or 1 of the held rows' `Statistics`."""
    first = inputs.statistics.base + offset_of(inputs.statistics, place.batch, rows.head)
    halves = (first + place.token + rows.index).to(tl.pointer_type(tl.float32))
    tl.store(halves[:, None] + field, column, where[:, None])


@jit
def statistics_of(
    inputs: Inputs,
    rows: Place,
    head: tl.tensor,
    start: tl.tensor,
    steps: tl.tensor,
    config: tl.constexpr,
) -> Statistics:
    """The statistics of the rows `start + steps`, shaped to broadcast over a tile.

    The load is not masked, which saves a comparison for each row. Rows beyond a head's padding hold
    other heads' values: `within` clears those.
    """
    first = inputs.statistics.base + offset_of(inputs.statistics, rows.batch, head)
    pairs = tl.load(first + (rows.token + start) + steps)
    lse = pairs.to(tl.int32).to(tl.float32, bitcast=True)
    delta = (pairs >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    axis: tl.constexpr = 0 if config.holds_keys else 1
    return Statistics(tl.expand_dims(lse, axis), tl.expand_dims(delta, axis))


@jit
def within(statistics: Statistics, valid: tl.tensor) -> Statistics:
    """`statistics`, made finite outside the `valid` rows."""
    return Statistics(tl.where(valid, statistics.lse, 0.0), tl.where(valid, statistics.delta, 0.0))


class Weights(NamedTuple):
    plain: tl.tensor
    """Before dropout."""
    kept: tl.tensor
    """Where dropout leaves them."""
    slope: tl.tensor
    """The derivative of the softcap, or of the score function."""
    inner: tl.tensor
    """As `scores_of` gave it."""


@jit
def weights_of(
    dots: tl.tensor,
    statistics: Statistics,
    lses: Lses,
    options: Options,
    terms: Terms,
    job: Job,
    tile: Tile,
    config: tl.constexpr,
) -> Weights:
    """A tile's weights, recomputed from its dot products."""
    scores, inner = scores_of(dots, options, terms, job, tile, config)
    scale = pending_scale(options, terms, config)
    scale_log2, base = scale * LOG2E, statistics.lse
    if lses.large:
        row = tile.visit.start + tl.arange(0, config.step) if config.holds_keys else tile.held
        lse = tl.load(lses.first + row, row < job.rows.length, -INFINITY)
        lse = tl.expand_dims(tl.where(lse == -INFINITY, INFINITY, lse), 1 - config.holds_keys)
        # Another kernel's forward pass may have rounded the top score down.
        scores = tl.minimum(times(scores, scale) - lse, 0.0, tl.PropagateNan.ALL)
        scale_log2, base = tl.cast(LOG2E, tl.float32), tl.full(base.shape, 0, tl.float32)
        if config.hook.has_score:
            base = tl.where(is_large(lse) & (lse != INFINITY), statistics.lse, 0.0)
    kept, slope = True, 1.0
    if options.dropout is not None:
        kept = keeps(options.dropout, terms.hashes, tile.pairs.row, tile.pairs.key)
    if options.softcap is not None:
        slope = 1 - inner * inner
    plain = tl.exp2(fms(scores, scale_log2, base))
    if config.hook.has_score:
        # The function, and so its derivative, may be NaN at a hidden pair.
        slope = config.hook.code.slope(options.captured, tile.pairs, tile.loaded, inner)
        slope = tl.where(plain == 0, 0.0, slope)
    return Weights(plain, kept, slope, inner)


@jit
def score_gradients(
    weights: Weights, d_weights: tl.tensor, statistics: Statistics, terms: Terms
) -> tl.tensor:
    """The gradient of a tile's scores, from the products of `d_out` and the values."""
    d_plain = tl.where(weights.kept, d_weights * terms.value_scale, 0.0)
    return weights.plain * (d_plain - statistics.delta)
