"""The forward pass."""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from attnkit.backends.triton.arguments import Strided, strided
from attnkit.backends.triton.convert import convert
from attnkit.backends.triton.dense.dropout import keeps
from attnkit.backends.triton.dense.jobs import (
    Batch,
    Held,
    Job,
    Schedule,
    batch_of,
    held_lines,
    locate,
    schedule_of,
)
from attnkit.backends.triton.dense.options import Options, scanned_options
from attnkit.backends.triton.dense.results import (
    Result,
    place_of_share,
    result_of,
    share_of,
    store_result,
)
from attnkit.backends.triton.dense.scores import (
    Terms,
    pending_scale,
    scores_of,
    terms_of,
    tile_of,
)
from attnkit.backends.triton.dense.tiles import (
    Stream,
    accumulate,
    descriptors_of,
    fetch,
    hold,
    lines_of,
    products,
    scaled,
    zeros,
)
from attnkit.backends.triton.dense.tiling import forward_config, slice_count, unpacked_for
from attnkit.backends.triton.dense.walk import visit_of, walk_of
from attnkit.backends.triton.faults import NO_INDEX, SCORE_INDEX, nan_if
from attnkit.backends.triton.functions.hook import hook_of
from attnkit.backends.triton.functions.pairs import has_nan_row, report_keys, score_faults
from attnkit.backends.triton.language import INFINITY, LOG2E, jit, kernel, only_if
from attnkit.backends.triton.launch import launch
from attnkit.backends.triton.merge import merge_splits, store_denominators
from attnkit.backends.triton.softmax import (
    Softmax,
    absorb,
    begin_softmax,
    finish_softmax,
    has_large_scores,
    lse_of,
)
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.faults import note_on
from attnkit.dispatch.problem import Problem
from attnkit.runtime import PreparingKernel, Recorder

_MOST_SPLITS = 65535
_WIDENING_ROWS = 512
"""From this many queries for each KV head, FP8 keys and values are widened once, beforehand."""


class _Tensors(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    sinks: tl.tensor
    out: Result
    lse: Strided
    """If the keys are split, it holds denominators, and the splits extend its batch axis."""
    needs_lse: int
    note: tl.tensor
    """Where to report a bad offset, or a function's bad index."""
    end: tl.constexpr = 0


@jit
def _is_faint(
    state: Softmax, scores: tl.tensor, scale: tl.tensor, rows: Held, job: Job, log2_skip: tl.tensor
) -> tl.tensor:
    """Whether every row's weights in this tile are below the threshold over the number of keys."""
    floor = log2_skip - tl.log2(job.keys.length.to(tl.float32))
    peak = tl.max(scores, 1)
    # A maximum overlooks NaN, and a sum does not.
    total = tl.sum(scores, 1)
    below = (peak - state.peak) * scale * LOG2E
    faint = ((below < floor) | (peak == -INFINITY)) & (total == total)
    return tl.min((faint | ~rows.valid).to(tl.int32), 0) == 1


@jit
def _write(
    tensors: _Tensors,
    job: Job,
    batch: Batch,
    rows: Held,
    state: Softmax,
    total: tl.tuple,
    scale: tl.tensor,
    value_scale: tl.tensor,
    large: tl.tensor,
    config: tl.constexpr,
) -> None:
    sink = None
    if tensors.sinks is not None:
        counts = (tl.program_id(2) == 0) & (job.sequence < batch.sequences)
        sink = tl.where(counts, tl.load(tensors.sinks + rows.head), -INFINITY)
    if batch.offsets is not None:
        state = Softmax(state.peak, state.total * nan_if(job.fault != 0))
    factor, denominator = finish_softmax(state, scale, large, sink)
    total = scaled(total, (factor * value_scale)[:, None])

    place = place_of_share(job.rows, batch)
    store_result(tensors.out, place, rows, total, config.value_dim, config)
    starts = lines_of(tensors.lse, place, rows.head, rows.index, rows.valid).starts
    stored = only_if(tl.program_id(1) == 0, rows.valid)
    if config.shared and tl.num_programs(2) > 1:
        store_denominators(starts, denominator, stored)
    elif tensors.needs_lse != 0:
        tl.store(starts, lse_of(denominator), stored)


@jit
def _starts_large(config: tl.constexpr) -> tl.tensor:
    """Whether to go straight to the loop for large scores.

    Under a bias, all the scores of a split are often far below zero, and the quick loop would only
    have to be repeated.
    """
    return tl.num_programs(2) > 1 if config.biased and config.shared else False


@jit
def _walk_keys(
    q: tl.tuple,
    keys: Stream,
    values: Stream,
    options: Options,
    terms: Terms,
    job: Job,
    batch: Batch,
    rows: Held,
    log2_skip: tl.tensor,
    note: tl.tensor,
    large: tl.constexpr,
    config: tl.constexpr,
) -> tuple[Softmax, tl.tuple]:
    """The main loop, which gives the rows' softmax and their weighted sums of values."""
    scale = pending_scale(options, terms, config)
    walk = walk_of(job, batch, rows, job.head, options, config)
    first, last = walk.first, walk.last
    if config.shared:
        first, last = share_of(first, last)
    if not large:
        last = tl.where(_starts_large(config), first, last)
    state = begin_softmax(config.held)
    total = zeros(config.held, config.value_dim, config)
    faults = tl.full([config.held], NO_INDEX, tl.int32)
    rare: tl.constexpr = large and not (config.biased and config.shared)
    for number in tl.range(first, last, num_stages=1 if rare else None):
        order = number
        if log2_skip is not None:
            # Peaks tend to lie in the last tile or the first, and skipping needs them early.
            order = tl.where(number == first, last, number) - 1
        visit = visit_of(walk, order, options, config)
        tile = tile_of(options, terms, job, rows.index, walk.band, visit, config)
        k = fetch(keys, job.keys, job.kv_head, visit.start, config.head_dim, config)
        dots = products(q, k, config.head_dim, config)
        scores, inner = scores_of(dots, options, terms, job, tile, config)
        if large and config.hook.score_may_fault:
            found = score_faults(
                options.captured, tile.pairs, tile.loaded, inner, scores, rows.valid, config
            )
            faults = tl.minimum(faults, found)
        if log2_skip is None or not _is_faint(state, scores, scale, rows, job, log2_skip):
            state, weights, factor = absorb(state, scores, scale, large)
            if options.dropout is not None:
                kept = keeps(options.dropout, terms.hashes, tile.pairs.row, tile.pairs.key)
                weights = tl.where(kept, weights, 0.0)
            v = fetch(values, job.keys, job.kv_head, visit.start, config.value_dim, config)
            total = scaled(total, factor[:, None])
            total = accumulate(total, weights, v, config.value_dim, config)
    if large and config.hook.score_may_fault:
        report_keys(note, SCORE_INDEX, rows.index, faults)
    return state, total


@kernel
def _forward(
    tensors: _Tensors,
    k_main: tl.tensor_descriptor,
    k_tail: tl.tensor_descriptor,
    v_main: tl.tensor_descriptor,
    v_tail: tl.tensor_descriptor,
    batch: Batch,
    schedule: Schedule,
    options: Options,
    log2_skip: tl.float32,
    config: tl.constexpr,
) -> None:
    k, v = Stream(tensors.k, k_main, k_tail), Stream(tensors.v, v_main, v_tail)
    job = locate(batch, schedule, config)
    if batch.offsets is not None:
        tl.store(tensors.note, job.fault, (job.fault != 0) & (job.tile == 0))
    for turn in range(job.turns):
        rows = held_lines(job, batch, turn, config)
        terms = terms_of(options, job, rows.head, batch.sequences, config)
        scale = pending_scale(options, terms, config)
        q_lines = lines_of(tensors.q, job.rows, rows.head, rows.index, rows.valid)
        q = hold(q_lines, config.head_dim, config)
        state, total = _walk_keys(
            q, k, v, options, terms, job, batch, rows, log2_skip, tensors.note, False, config
        )
        large = has_large_scores(state, scale) | _starts_large(config)
        if config.hook.score_may_fault:
            large |= has_nan_row(state.total, rows.valid)
        if large:
            queries = hold(q_lines, config.head_dim, config) if config.rereads_queries else q
            state, total = _walk_keys(
                queries,
                k,
                v,
                options,
                terms,
                job,
                batch,
                rows,
                log2_skip,
                tensors.note,
                True,
                config,
            )
        _write(tensors, job, batch, rows, state, total, scale, terms.value_scale, large, config)


def _split_count(wanted: int, programs: int, tiles: int, units: int) -> int:
    """The number of KV splits. By default, enough for two programs on each compute unit."""
    return max(min(wanted or min(2 * units // programs, tiles // 4), tiles, _MOST_SPLITS), 1)


class Forward(PreparingKernel):
    """The forward kernel for one kind of problem."""

    takes_int_seed = True

    def __init__(self, problem: Problem, knobs: Knobs) -> None:
        self._config = forward_config(problem, knobs, hook_of(problem))
        self._wanted_splits = int(knobs.get("kv_splits", 1))
        self._alignment, self._units = problem.alignment, problem.device.units

    def record(self, steps: Recorder, call: ForwardCall) -> tuple[Tensor, Tensor | None]:
        config, alignment = unpacked_for(call, self._config), self._alignment
        q, k, v = call.q, call.k, call.v
        if config.fp8_format:
            q, k, v = (tensor.view(torch.uint8) for tensor in (q, k, v))
        batch = batch_of(steps, call)
        if q.itemsize == 1 and batch.group * (call.max_seqlen_q or batch.q_len) >= _WIDENING_ROWS:
            k, v = self._widened(steps, k), self._widened(steps, v)
        schedule = schedule_of(batch, config, self._units)
        programs, slices = (
            schedule.batch_heads * schedule.slots,
            slice_count(config, config.value_dim),
        )
        tiles = -(-(call.max_seqlen_k or batch.kv_len) // config.step)
        splits = _split_count(self._wanted_splits, programs * slices, tiles, self._units)

        out, lse = steps.allocate(call.new_output()), steps.allocate(call.new_lse())
        result, lses = result_of(steps, out, splits, alignment), lse
        if splits > 1:
            lses = steps.empty((splits * len(lse), *lse.shape[1:], 2), torch.float32)
        inputs = strided(q, alignment), strided(k, alignment), strided(v, alignment)
        note = None
        if batch.offsets is not None:
            note = note_on(steps.device).word("varlen_attention")
        elif call.functions is not None:
            note = note_on(steps.device).word("attention")
        launch(
            steps,
            _forward,
            (programs, slices, splits),
            _Tensors(*inputs, call.sinks, result, strided(lses), int(call.needs_lse), note),
            *descriptors_of(k, config),
            *descriptors_of(v, config),
            batch,
            schedule,
            scanned_options(steps, call, batch, config, note),
            math.log2(call.skip_threshold) if call.skip_threshold else None,
            config,
            warps=config.warps,
            stages=config.stages,
        )
        if splits > 1:
            merge_splits(steps, result.parts.base.view(splits, *out.shape), lses, out, lse)
        return out, lse if call.needs_lse else None

    def _widened(self, steps: Recorder, tensor: Tensor) -> Tensor:
        wide = steps.empty(tensor.shape, torch.float16)
        convert(steps, tensor, wide, self._alignment, self._config.fp8_format)
        return wide
