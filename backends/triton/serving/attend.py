"""The main loop: one tile of rows over some of its keys, read through the block table."""

from typing import NamedTuple

import triton.language as tl

from attnkit.backends.triton.arguments import Strided
from attnkit.backends.triton.faults import NO_INDEX, nan_if
from attnkit.backends.triton.functions.pairs import has_nan_row
from attnkit.backends.triton.language import INFINITY, clamp, dot, jit, narrow, weighted_sum, widen
from attnkit.backends.triton.serving.checks import fault_of, report_bad_key
from attnkit.backends.triton.serving.memory import load_rows, rows_at
from attnkit.backends.triton.serving.results import Pieces, Results, store_piece, value_channels
from attnkit.backends.triton.serving.runs import (
    STEPS_AT_ONCE,
    Run,
    classify_steps,
    is_mixed,
    seen_keys,
    take_run,
)
from attnkit.backends.triton.serving.scores import (
    Options,
    Terms,
    look_up,
    pending_scale,
    scores_of,
    step_of,
    terms_of,
)
from attnkit.backends.triton.serving.stored import keys_at, real_rows, unpacked_latent
from attnkit.backends.triton.serving.work import Batch, Tile, pages_of, tokens_and_heads
from attnkit.backends.triton.softmax import (
    Softmax,
    absorb,
    begin_softmax,
    finish_softmax,
    has_large_scores,
)


class Operands(NamedTuple):
    """The tails are None if there is no tail, and for MLA so is `v`.

    The scales are those that the pages keep for each token, or None. A packed cache has its
    bfloat16 channels in `k_tail`, also where they are the end of the main part.
    """

    q: Strided
    q_tail: Strided
    k: Strided
    k_tail: Strided
    v: Strided
    k_scales: Strided
    v_scales: Strided
    end: tl.constexpr = 0


@jit
def _load_main(
    tensor: Strided, starts: tl.tensor, valid: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    channels = tl.arange(0, config.main_width)
    return load_rows(starts, valid, tensor.channel, channels, config.main_dim)


@jit
def _load_tail(
    tensor: Strided, starts: tl.tensor, valid: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    first: tl.constexpr = 0 if config.latent else config.main_dim
    channels = first + tl.arange(0, config.tail_width)
    return load_rows(starts, valid, tensor.channel, channels, first + config.tail_dim)


@jit
def _load_queries(
    operands: Operands, tokens: tl.tensor, heads: tl.tensor, valid: tl.tensor, config: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """The queries' parts in the dtype of the matrix products, and a factor on their scores."""
    parts: tl.tuple = (_load_main(operands.q, rows_at(operands.q, heads, tokens), valid, config),)
    if config.tail_dim > 0:
        starts = rows_at(operands.q_tail, heads, tokens)
        parts += (_load_tail(operands.q_tail, starts, valid, config),)
    factor = 1.0
    if parts[0].dtype.primitive_bitwidth == 8:
        parts = [widen(part, tl.float16, tl.constexpr(config.q_format)) for part in parts]
    elif (
        parts[0].dtype == tl.bfloat16
        and operands.k.base.dtype.element_ty != tl.bfloat16
        and operands.k_scales is None
    ):
        # FP8 widens to float16 much faster than to bfloat16, so the queries go there too: each row
        # is scaled by a power of two that puts its largest entry just below float16's limit.
        parts = [part.to(tl.float32) for part in parts]
        peak = tl.max(tl.abs(parts[0]), 1)
        if config.tail_dim > 0:
            peak = tl.maximum(peak, tl.max(tl.abs(parts[1]), 1))
        exponent = clamp((peak.to(tl.int32, bitcast=True) >> 23) - 14, 1, 253)[:, None]
        factor = (exponent << 23).to(tl.float32, bitcast=True)
        inverse = (254 - exponent << 23).to(tl.float32, bitcast=True)
        parts = [(part * inverse).to(tl.float16) for part in parts]
    return parts, factor


class Piece(NamedTuple):
    """A tile of rows over the tiles of keys from `first_step` to before `last_step`."""

    first_step: tl.tensor
    last_step: tl.tensor
    leads: tl.tensor
    """Whether it is the one of its tile's pieces that takes the sinks."""
    whole: tl.tensor
    """Whether it is the only one. The others go to their `slot` of the workspace."""
    slot: tl.tensor


class _Progress(NamedTuple):
    softmax: Softmax
    out: tl.tensor
    """The rows' weighted sums of values."""
    bad_keys: tl.tensor
    """Under a mask function, the keys that were seen on a bad page, and elsewhere `NO_INDEX`."""


@jit
def _walk_run(
    progress: _Progress,
    q: tl.tuple,
    operands: Operands,
    batch: Batch,
    options: Options,
    terms: Terms,
    tile: Tile,
    run: Run,
    large: tl.constexpr,
    config: tl.constexpr,
) -> _Progress:
    """The main loop."""
    scale = pending_scale(options, terms, config)
    dtype: tl.constexpr = q[0].dtype
    precision: tl.constexpr = config.precision
    kv_head = tile.rows.kv_head
    state, out, bad_keys = progress

    rare: tl.constexpr = large and not config.biased and not config.always_large
    for number in tl.range(run.first, run.last, num_stages=1 if rare else None):
        start = tile.begin + number * config.keys
        # Unsigned, so that one comparison serves both ends.
        ahead = (start - tile.first_seen + tl.arange(0, config.keys)).to(tl.uint32)
        valid = ahead < (tile.end - tile.first_seen).to(tl.uint32)
        places = pages_of(batch, tile, start, config)
        mixed = is_mixed(run, number)
        if config.hook.has_mask:
            if mixed:
                valid = seen_keys(options, terms, tile, start, config)
            bad = valid & ((places.pages < 0) | (places.pages >= batch.page_count))
            keys = start + tl.arange(0, config.keys)
            valid, bad_keys = valid & ~bad, tl.where(bad, tl.minimum(bad_keys, keys), bad_keys)
        if config.sparse:
            valid &= places.pages >= 0
        step = step_of(options, terms, tile, start, mixed, config)

        if config.scale_group > 0:
            k = unpacked_latent(
                operands.k,
                operands.k_scales,
                operands.k_tail,
                kv_head,
                places,
                valid,
                dtype,
                config,
            )
        else:
            k = _load_main(operands.k, keys_at(operands.k, kv_head, places), valid, config)
            k = real_rows(k, operands.k_scales, kv_head, places, valid, dtype, config)
        dots = dot(q[0], tl.trans(k), None, precision)
        if config.tail_dim > 0:
            starts = keys_at(operands.k_tail, kv_head, places)
            tail = _load_tail(operands.k_tail, starts, valid, config)
            if config.scale_group > 0:
                tail = tail.to(dtype)
            else:
                tail = real_rows(tail, operands.k_scales, kv_head, places, valid, dtype, config)
            dots = dot(q[1], tl.trans(tail), dots, precision)

        scores = scores_of(dots, step, options, terms, tile, batch.note, large, config)
        if config.sparse:
            scores = tl.where(valid[None, :], scores, -INFINITY)
        state, weights, factor = absorb(state, scores, scale, large)

        if config.latent:
            v = k
        else:
            starts = keys_at(operands.v, kv_head, places)
            channels = value_channels(config)
            v = load_rows(starts, valid, operands.v.channel, channels, config.value_dim)
            v = real_rows(v, operands.v_scales, kv_head, places, valid, dtype, config)
        out = weighted_sum(narrow(weights, dtype), v, out * factor[:, None], precision)
    return _Progress(state, out, bad_keys)


@jit
def _walk_keys(
    q: tl.tuple,
    operands: Operands,
    batch: Batch,
    options: Options,
    terms: Terms,
    tile: Tile,
    steps: tl.tuple,
    large: tl.constexpr,
    config: tl.constexpr,
) -> tuple[Softmax, tl.tensor]:
    """The rows' softmax and their weighted sums of values. It skips what a mask function hides."""
    state = begin_softmax(config.rows)
    out = tl.full([config.rows, config.value_width], 0, tl.float32)
    progress = _Progress(state, out, tl.full([config.keys], NO_INDEX, tl.int32))
    if config.hook.has_mask:
        for first in range(steps[0], steps[1], STEPS_AT_ONCE):
            shown, mixed = classify_steps(options, tile, first, steps[1], config)
            while shown != 0:
                run, shown = take_run(shown, mixed, first)
                progress = _walk_run(
                    progress, q, operands, batch, options, terms, tile, run, large, config
                )
        bad_key = tl.min(progress.bad_keys, 0)
        report_bad_key(batch, tile, bad_key)
        state = Softmax(progress.softmax.peak, progress.softmax.total * nan_if(bad_key != NO_INDEX))
    else:
        run = Run(steps[0], steps[1], 0)
        progress = _walk_run(progress, q, operands, batch, options, terms, tile, run, large, config)
        state = progress.softmax
    return state, progress.out


@jit
def attend(
    operands: Operands,
    batch: Batch,
    options: Options,
    results: Results,
    pieces: Pieces,
    tile: Tile,
    piece: Piece,
    config: tl.constexpr,
) -> None:
    """Writes a piece's result, which is NaN if it meets a bad index."""
    lines = tl.minimum(tl.arange(0, config.rows), tile.rows.size - 1)
    tokens, heads = tokens_and_heads(tile.rows, lines, config)
    exists = tl.arange(0, config.rows) < tile.rows.size
    q, q_factor = _load_queries(operands, tokens, heads, exists, config)
    terms = terms_of(options, tile, heads, q_factor)
    scale = pending_scale(options, terms, config)
    fault = 0
    if batch.table is not None:
        fault = fault_of(batch, options, tile, piece.first_step, piece.last_step, config)
        tl.store(batch.note, fault, fault != 0)
    steps = piece.first_step, tl.where(fault == 0, piece.last_step, piece.first_step)

    if config.always_large:
        large = True
        state, out = _walk_keys(q, operands, batch, options, terms, tile, steps, True, config)
    else:
        # A bias puts all the scores of a distant piece far below zero, so it skips one loop.
        large = config.biased and tile.begin + piece.last_step * config.keys < tile.end
        tried = steps[0], tl.where(large, steps[0], steps[1])
        state, out = _walk_keys(q, operands, batch, options, terms, tile, tried, False, config)
        large |= has_large_scores(state, scale)
        if config.hook.score_may_fault:
            large |= has_nan_row(state.total, exists)
        if large:
            queries = q
            if config.rereads_queries:
                queries, _ = _load_queries(operands, tokens, heads, exists, config)
            state, out = _walk_keys(
                queries, operands, batch, options, terms, tile, steps, True, config
            )

    sinks = None
    if options.sinks is not None:
        sinks = tl.where(piece.leads, tl.load(options.sinks + heads), -INFINITY)
    state = Softmax(state.peak, state.total * nan_if(fault != 0))
    factor, denominator = finish_softmax(state, scale, large, sinks)
    if options.v_scale is not None:
        factor *= look_up(options.v_scale, tile, tile.rows.kv_head)
    out *= factor[:, None]
    whole, slot = piece.whole, piece.slot
    store_piece(results, pieces, batch, tile.rows, whole, slot, out, denominator, config)
