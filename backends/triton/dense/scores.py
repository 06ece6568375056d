"""From dot products to scores: scale, softcap, ALiBi, functions, mask and band, in every pass."""

from typing import NamedTuple

import triton.language as tl

from attnkit.backends.triton.arguments import Strided, offset_of
from attnkit.backends.triton.dense.band import Band, Reach, span_of
from attnkit.backends.triton.dense.dropout import head_hashes
from attnkit.backends.triton.dense.function_scan import pairs_of
from attnkit.backends.triton.dense.jobs import Job
from attnkit.backends.triton.dense.mask_scan import hiding, read_mask
from attnkit.backends.triton.dense.options import Options
from attnkit.backends.triton.dense.walk import Visit
from attnkit.backends.triton.functions.pairs import Pairs, masked, modified
from attnkit.backends.triton.language import INFINITY, clamp, fma, jit, only_if, tanh, times


class Terms(NamedTuple):
    """The options' values for one sequence and head, or for each of a pack of heads."""

    hashes: tl.tuple
    head: tl.tensor
    """The head whose slice of the mask applies."""
    heads: tl.tensor
    """The query head of each held line: a scalar, or a column if heads share the tile."""
    scale: tl.tensor
    value_scale: tl.tensor
    """The factor on values, dropout's included."""
    slope: tl.tensor
    mask_scale: tl.tensor


@jit
def _look_up(table: Strided, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.load(table.base + offset_of(table, sequence, head))


@jit
def terms_of(
    options: Options, job: Job, head: tl.tensor, sequences: tl.tensor, config: tl.constexpr
) -> Terms:
    sequence = tl.minimum(job.sequence, sequences - 1)
    scale, value_scale, slope, mask_scale, hashes = options.scale, 1.0, 0.0, 1.0, (0, 0)
    if options.q_scale is not None:
        scale *= _look_up(options.q_scale, sequence, job.kv_head)
        scale *= _look_up(options.k_scale, sequence, job.kv_head)
        value_scale = _look_up(options.v_scale, sequence, job.kv_head)
    if options.dropout is not None:
        value_scale *= options.dropout.boost
        hashes = head_hashes(options.dropout, sequence, head)
    # Packed heads share one mask and have no dropout.
    heads = head[:, None] if config.pack > 1 else head
    if options.slopes is not None:
        slope = _look_up(options.slopes, sequence, heads)
    if options.mask_scale is not None:
        mask_scale = tl.load(options.mask_scale + heads)
    mask_head = job.head if config.pack > 1 else head
    return Terms(hashes, mask_head, heads, scale, value_scale, slope, mask_scale)


class Tile(NamedTuple):
    """What a tile's scores depend on, besides the dot products."""

    band: Band
    visit: Visit
    held: tl.tensor
    """The indices of the held lines."""
    pairs: Pairs
    entries: tl.tensor
    """The tile's entries of a float mask, if the tile is mixed."""
    loaded: tl.tuple
    """What the score function reads from its tensors."""


@jit
def tile_of(
    options: Options,
    terms: Terms,
    job: Job,
    held: tl.tensor,
    band: Band,
    visit: Visit,
    config: tl.constexpr,
) -> Tile:
    """Call it before the products.

    If a mask is loaded after them, Triton computes the softmax twice: once in the load's layout.
    """
    streamed = (visit.start + tl.arange(0, config.step))[None, :]
    pairs = pairs_of(job, terms.heads, options.reach, held[:, None], streamed, config)
    entries = 0
    loaded = 0
    if config.hook.has_score:
        loaded = config.hook.code.load_entries(options.captured, pairs)
    if options.mask is not None and options.mask.data.base.dtype.element_ty != tl.int32:
        entries = tl.full([config.held, config.step], 0, options.mask.data.base.dtype.element_ty)
        if visit.mixed:
            q_len, kv_len = job.rows.length, job.keys.length
            entries = read_mask(
                options.mask.data, job.sequence, terms.head, pairs.row, pairs.key, q_len, kv_len
            )
    return Tile(band, visit, held, pairs, entries, loaded)


@jit
def _distances(reach: Reach, job: Job, tile: Tile, config: tl.constexpr) -> tl.tensor:
    offset = reach.offset + reach.bottom_right * (job.keys.length - job.rows.length)
    # Relative to the tile, so that float32 is exact for the near keys of any sequence.
    diagonal = tile.held - tile.visit.start + (-offset if config.holds_keys else offset)
    column = tl.arange(0, config.step).to(tl.float32)
    return tl.abs(diagonal.to(tl.float32)[:, None] - column[None, :])


@jit
def _low_bits(count: tl.tensor) -> tl.tensor:
    return ((tl.cast(1, tl.int64) << clamp(count, 0, 32)) - 1).to(tl.int32)


@jit
def _visible(
    bits: tl.tuple, job: Job, head: tl.tensor, tile: Tile, config: tl.constexpr
) -> tl.tensor:
    """Which pairs both the band and a bool mask's `bits`, if given, leave visible.

    Each line's answer is built as words of bits, which takes fewer registers than comparisons.
    """
    valid = tile.held < tile.band.held_len
    begin, end = span_of(tile.band, tile.held)
    column = tl.arange(0, config.step)[None, :]
    words = tl.full([config.held, config.step], 0, tl.int32)
    for first in tl.static_range(0, tl.constexpr(config.step), 32):
        start = tile.visit.start + first
        word = tl.where(valid, _low_bits(end - start) & ~_low_bits(begin - start), 0)
        if bits is not None:
            lines = bits.base + tl.cast(start // 32, tl.int64) * bits.channel
            lines += offset_of(bits, job.sequence, head, tile.held)
            word &= tl.load(lines, only_if(tile.visit.mixed, valid), -1)
        words = tl.where(column >= first, word[:, None], words)
    return words & 1 << column % 32 != 0


@jit
def pending_scale(options: Options, terms: Terms, config: tl.constexpr) -> tl.tensor:
    """The positive factor that is left to the softmax, which takes it in at no cost."""
    scale = terms.scale if options.softcap is None else options.softcap
    return tl.cast(1.0 if config.signed_scale or config.biased else scale, tl.float32)


@jit
def scores_of(
    dots: tl.tensor, options: Options, terms: Terms, job: Job, tile: Tile, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's scores, which still lack the `pending_scale`, and what their derivative needs.

    That is the softcap's tanh, or the scores that the user's function was given.
    """
    scores, scale, inner = dots, terms.scale, dots
    if options.softcap is not None:
        inner = tanh(dots * (scale / options.softcap), config.fast_tanh)
        scores, scale = inner, options.softcap
    additive: tl.constexpr = tile.entries.dtype.is_floating()
    tl.static_assert(config.biased or not additive)
    if config.signed_scale or config.biased:
        scores = times(scores, scale)
    if options.slopes is not None:
        scores = fma(-terms.slope, _distances(options.reach, job, tile, config), scores)
    if additive and tile.visit.mixed:
        biased = fma(tile.entries, terms.mask_scale, scores)
        scores = tl.where(hiding(tile.entries), -INFINITY, biased)
    if config.hook.has_score:
        inner = scores
        scores = modified(scores, options.captured, tile.pairs, tile.loaded, config)
    if config.hook.has_mask and tile.visit.mixed:
        scores = masked(scores, options.captured, tile.pairs, config)
    bits = None if additive or options.mask is None else options.mask.data
    if tile.visit.edge | (bits is not None and tile.visit.mixed):
        scores = tl.where(_visible(bits, job, terms.head, tile, config), scores, -INFINITY)
    return scores, inner
