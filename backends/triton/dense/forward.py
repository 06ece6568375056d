"""The forward pass."""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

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
from attnkit.backends.triton.dense.mask_scan import scan_mask
from attnkit.backends.triton.dense.results import (
    Result,
    parts_of,
    place_of_share,
    result_of,
    share_of,
    store_result,
)
from attnkit.backends.triton.dense.scores import Options, options_of, scores_of, terms_of, tile_of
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
from attnkit.backends.triton.language import INFINITY, jit, kernel
from attnkit.backends.triton.launch import Strided, launch, strided
from attnkit.backends.triton.merge import merge_splits
from attnkit.backends.triton.softmax import Softmax, absorb, begin_softmax, finish_softmax
from attnkit.dispatch.backend import Kernel, Knobs
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.problem import Problem

_MOST_SPLITS = 65535


class _Tensors(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    sinks: tl.tensor
    out: Result
    lse: Strided
    """If the keys are split, the splits extend its batch axis."""
    end: tl.constexpr = 0


@jit
def _is_faint(
    state: Softmax, scores: tl.tensor, unit: tl.tensor, rows: Held, job: Job, log2_skip: tl.tensor
) -> tl.tensor:
    """Whether every row's weights in this tile are below the threshold over the number of keys."""
    floor = log2_skip - tl.log2(job.keys.length.to(tl.float32))
    peak = tl.max(scores, 1) * unit
    # A maximum overlooks NaN, and a sum does not.
    total = tl.sum(scores, 1)
    faint = ((peak - state.peak < floor) | (peak == -INFINITY)) & (total == total)
    return tl.min((faint | ~rows.valid).to(tl.int32), 0) == 1


@jit
def _write(
    tensors: _Tensors,
    job: Job,
    batch: Batch,
    rows: Held,
    state: Softmax,
    total: tl.tuple,
    value_scale: tl.tensor,
    config: tl.constexpr,
) -> None:
    sink = None
    if tensors.sinks is not None:
        counts = (tl.program_id(2) == 0) & (job.sequence >= 0) & (job.sequence < batch.sequences)
        sink = tl.where(counts, tl.load(tensors.sinks + rows.head), -INFINITY)
    factor, lse = finish_softmax(state, sink)
    total = scaled(total, (factor * value_scale)[:, None])

    place = place_of_share(job.rows, batch)
    store_result(tensors.out, place, rows, total, config.value_dim, config)
    lses = lines_of(tensors.lse, place, rows.head, rows.index, rows.valid)
    tl.store(lses.starts, lse, rows.valid & (tl.program_id(1) == 0))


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
    keys, values = Stream(tensors.k, k_main, k_tail), Stream(tensors.v, v_main, v_tail)
    job = locate(batch, schedule, config)
    for turn in range(job.turns):
        rows = held_lines(job, batch, turn, config)
        terms = terms_of(options, job, rows.head, batch.sequences, config)
        walk = walk_of(job, rows, job.head, options.reach, options.mask, config)
        first, last = walk.first, walk.last
        if config.shared:
            first, last = share_of(first, last)

        q_lines = lines_of(tensors.q, job.rows, rows.head, rows.index, rows.valid)
        q = hold(q_lines, config.head_dim, config)
        state = begin_softmax(config.held)
        total = zeros(config.held, config.value_dim, config)
        for number in range(first, last):
            order = number
            if log2_skip is not None:
                # Peaks tend to lie in the last tile or the first, and skipping needs them early.
                order = tl.where(number == first, last, number) - 1
            visit = visit_of(walk, order, options.mask, config)
            tile = tile_of(options, terms, job, rows.index, walk.band, visit, config)
            k = fetch(keys, job.keys, job.kv_head, visit.start, config.head_dim, config)
            dots = products(q, k, config.head_dim, config)
            scores, unit, _ = scores_of(dots, options, terms, job, tile, config)
            if log2_skip is None or not _is_faint(state, scores, unit, rows, job, log2_skip):
                state, weights, factor = absorb(state, scores, unit)
                if options.dropout is not None:
                    kept = keeps(options.dropout, terms.hashes, tile.row, tile.key)
                    weights = tl.where(kept, weights, 0.0)
                v = fetch(values, job.keys, job.kv_head, visit.start, config.value_dim, config)
                total = scaled(total, factor[:, None])
                total = accumulate(total, weights, v, config.value_dim, config)
        _write(tensors, job, batch, rows, state, total, terms.value_scale, config)


def _split_count(wanted: int, programs: int, tiles: int, units: int) -> int:
    """If none is wanted: enough to give each compute unit two programs of several tiles."""
    return max(min(wanted or min(2 * units // programs, tiles // 4), tiles, _MOST_SPLITS), 1)


def build(problem: Problem, knobs: Knobs) -> Kernel:
    """The forward kernel for these problems."""
    planned = forward_config(problem, knobs)
    wanted_splits = int(knobs.get("kv_splits", 1))
    alignment, units = problem.alignment, problem.device.units
    slices = slice_count(planned, problem.value_dim)

    def forward(call: ForwardCall) -> tuple[Tensor, Tensor]:
        config = unpacked_for(call, planned)
        q, k, v = call.q, call.k, call.v
        if config.fp8_format:
            q, k, v = (tensor.view(torch.uint8) for tensor in (q, k, v))
        batch = batch_of(call)
        schedule = schedule_of(batch, config, units)
        programs = schedule.lanes * schedule.slots
        tiles = -(-(call.max_seqlen_k or batch.kv_len) // config.step)
        splits = _split_count(wanted_splits, programs * slices, tiles, units)

        out, lse = call.new_output(), call.new_lse()
        result = result_of(out, splits, alignment)
        lses = lse.new_empty(splits * len(lse), *lse.shape[1:]) if splits > 1 else lse
        inputs = strided(q, alignment), strided(k, alignment), strided(v, alignment)
        tensors = _Tensors(*inputs, call.sinks, result, strided(lses))
        skip = call.skip_threshold
        launch(
            _forward,
            (programs, slices, splits),
            tensors,
            *descriptors_of(k, config),
            *descriptors_of(v, config),
            batch,
            schedule,
            options_of(call, scan_mask(call, config)),
            math.log2(skip) if skip else None,
            config,
            warps=config.warps,
            stages=config.stages,
        )
        if splits > 1:
            merge_splits(parts_of(result), lses, out, lse)
        return out, lse

    return forward
