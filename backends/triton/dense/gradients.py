"""What the backward kernels share: each row's statistics, and the gradient of a tile's scores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.triton.dense.dropout import keeps
from attnkit.backends.triton.dense.jobs import Job
from attnkit.backends.triton.dense.scores import Options, Terms, Tile, scores_of
from attnkit.backends.triton.dense.tiles import Place
from attnkit.backends.triton.language import INFINITY, LOG2E, jit, kernel
from attnkit.backends.triton.launch import Strided, launch, offset_of, strided
from attnkit.dispatch.calls import BackwardCall

_LARGEST_TILE = 256


class Inputs(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    d_out: Strided
    statistics: Strided
    """Each row's `Statistics` as the halves of an int64.

    Empty rows fill each head up to whole walked tiles, and there is room for one more at the end.
    """
    end: tl.constexpr = 0


class Statistics(NamedTuple):
    lse: tl.tensor
    """In base 2, and `+inf` for a row that sees nothing, which makes its weights 0."""
    delta: tl.tensor
    """The weighted mean of the row's weight gradients, less the LSE's gradient."""


@jit
def store_statistics(
    to: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    statistics: Statistics,
    valid: tl.tensor,
) -> None:
    low = statistics.lse.to(tl.uint32, bitcast=True).to(tl.int64)
    high = statistics.delta.to(tl.int32, bitcast=True).to(tl.int64)
    tl.store(to.base + offset_of(to, batch, head) + row, high << 32 | low, valid)


@kernel
def _row_statistics(
    out: Strided,
    d_out: Strided,
    lse: tl.tensor,
    d_lse: tl.tensor,
    statistics: Strided,
    from_out: tl.int32,
    heads: tl.int32,
    rows: tl.int32,
    dim: tl.constexpr,
    width: tl.constexpr,
    height: tl.constexpr,
) -> None:
    tiles = (statistics.head.to(tl.int32) + height - 1) // height
    lane, row = tl.program_id(0) // tiles, tl.program_id(0) % tiles * height + tl.arange(0, height)
    batch, head, valid = lane // heads, lane % heads, row < rows
    channel = tl.arange(0, width)[None, :]
    inside = valid[:, None] & (channel < dim) & (from_out != 0)
    a = tl.load(out.base + offset_of(out, batch, head, row)[:, None] + channel, inside, 0.0)
    b = tl.load(d_out.base + offset_of(d_out, batch, head, row)[:, None] + channel, inside, 0.0)
    delta = tl.sum(a.to(tl.float32) * b.to(tl.float32), 1)
    flat = lane.to(tl.int64) * rows + row
    if d_lse is not None:
        delta -= tl.load(d_lse + flat, valid)
    natural = tl.load(lse + flat, valid, -INFINITY)
    empty = natural == -INFINITY
    found = Statistics(tl.where(empty, INFINITY, natural * LOG2E), tl.where(empty, 0.0, delta))
    store_statistics(statistics, batch, head, row, found, row < statistics.head)


def inputs_of(call: BackwardCall, alignment: int, step: int) -> Inputs:
    """The kernels' inputs. This launches the kernel that works out the statistics.

    It leaves an exact delta for `query_gradients` to add.
    """
    batch, heads, rows, dim = call.out.shape
    pitch = -(-rows // step) * step
    storage = call.lse.new_empty(batch * heads * pitch + _LARGEST_TILE, dtype=torch.int64)
    statistics = Strided(storage, heads * pitch, pitch, 0, 1, 16)
    out, d_out = strided(call.out, alignment), strided(call.d_out, alignment)
    width = triton.next_power_of_2(dim)
    height = min(4096 // width, 64)
    tensors = out, d_out, call.lse, call.d_lse, statistics
    grid = (batch * heads * -(-pitch // height),)
    from_out = int(not call.needs_exact_delta)
    launch(_row_statistics, grid, *tensors, from_out, heads, rows, dim, width, height)
    q, k, v = call.forward.q, call.forward.k, call.forward.v
    return Inputs(
        strided(q, alignment), strided(k, alignment), strided(v, alignment), d_out, statistics
    )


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

    A bound would cost a comparison for each row. Where the filling does not reach, use `within`.
    """
    first = inputs.statistics.base + offset_of(inputs.statistics, rows.batch, head)
    pairs = tl.load(first + (rows.token + start) + steps)
    pairs = tl.expand_dims(pairs, 0 if config.holds_keys else 1)
    lse, delta = pairs.to(tl.int32), (pairs >> 32).to(tl.int32)
    return Statistics(lse.to(tl.float32, bitcast=True), delta.to(tl.float32, bitcast=True))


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
    """The derivative of the softcap."""


@jit
def weights_of(
    dots: tl.tensor,
    statistics: Statistics,
    options: Options,
    terms: Terms,
    job: Job,
    tile: Tile,
    config: tl.constexpr,
) -> Weights:
    """A tile's weights, recomputed from its dot products."""
    scores, unit, capped = scores_of(dots, options, terms, job, tile, config)
    kept, slope = True, 1.0
    if options.dropout is not None:
        kept = keeps(options.dropout, terms.hashes, tile.row, tile.key)
    if options.softcap is not None:
        slope = 1 - capped * capped
    return Weights(tl.exp2(scores * unit - statistics.lse), kept, slope)


@jit
def score_gradients(
    weights: Weights, d_weights: tl.tensor, statistics: Statistics, terms: Terms
) -> tl.tensor:
    """The gradient of a tile's scores, from the products of `d_out` and the values."""
    d_plain = tl.where(weights.kept, d_weights * terms.value_scale, 0.0)
    return weights.plain * (d_plain - statistics.delta)
