"""The backward kernel that holds rows. It gives dQ in the split form, with no atomics."""

import triton.language as tl

from attnkit.backends.triton.arguments import Strided
from attnkit.backends.triton.dense.gradients import (
    Inputs,
    Statistics,
    is_large,
    lses_of,
    score_gradients,
    statistics_of,
    store_statistic,
    weights_of,
)
from attnkit.backends.triton.dense.jobs import Batch, Schedule, held_lines, locate
from attnkit.backends.triton.dense.options import Options
from attnkit.backends.triton.dense.scores import terms_of, tile_of
from attnkit.backends.triton.dense.tiles import (
    Stream,
    accumulate,
    fetch,
    hold,
    lines_of,
    products,
    scaled,
    store,
    zeros,
)
from attnkit.backends.triton.dense.walk import visit_of, walk_of
from attnkit.backends.triton.faults import nan_if
from attnkit.backends.triton.language import INFINITY, LOG2E, kernel


@kernel
def query_gradients(
    inputs: Inputs,
    k_main: tl.tensor_descriptor,
    k_tail: tl.tensor_descriptor,
    v_main: tl.tensor_descriptor,
    v_tail: tl.tensor_descriptor,
    batch: Batch,
    schedule: Schedule,
    options: Options,
    d_q: Strided,
    d_captured: tl.tuple,
    sinks: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Walks the keys of a tile of rows, for one of four results.

    - With `d_q`, it stores the queries' gradient.
    - With `d_captured`, it adds to the gradients of the captured tensors.
    - With `config.remainders`, it finds what a large LSE has rounded away, `sinks` included.
    - Otherwise it adds each row's mean weight gradient to its delta.
    """
    dim: tl.constexpr = config.head_dim
    value_dim: tl.constexpr = config.value_dim
    keys, values = Stream(inputs.k, k_main, k_tail), Stream(inputs.v, v_main, v_tail)
    job = locate(batch, schedule, config)
    for turn in range(job.turns):
        rows = held_lines(job, batch, turn, config)
        terms = terms_of(options, job, rows.head, batch.sequences, config)
        walk = walk_of(job, batch, rows, job.head, options, config)
        q = hold(lines_of(inputs.q, job.rows, rows.head, rows.index, rows.valid), dim, config)
        d_out_lines = lines_of(inputs.d_out, job.rows, rows.head, rows.index, rows.valid)
        d_out = hold(d_out_lines, value_dim, config)
        lses = lses_of(inputs, job.rows, rows.head)
        statistics = statistics_of(inputs, job.rows, rows.head, 0, rows.index, config)
        total, delta = zeros(config.held, dim, config), statistics.delta
        last = walk.last
        if config.remainders:
            lse = tl.load(lses.first + rows.index, rows.valid, 0.0)
            last = tl.where(tl.max(is_large(lse).to(tl.int32), 0) != 0, last, walk.first)
            sums = tl.full([config.held], 0, tl.float32)
        for number in range(walk.first, last):
            visit = visit_of(walk, number, options, config)
            tile = tile_of(options, terms, job, rows.index, walk.band, visit, config)
            k = fetch(keys, job.keys, job.kv_head, visit.start, dim, config)
            v = fetch(values, job.keys, job.kv_head, visit.start, value_dim, config)
            dots = products(q, k, dim, config)
            d_weights = products(d_out, v, value_dim, config)
            weights = weights_of(dots, statistics, lses, options, terms, job, tile, config)
            if config.remainders:
                sums += tl.sum(weights.plain, 1)
            elif d_captured is not None:
                d_scores = score_gradients(weights, d_weights, statistics, terms)
                counts = rows.valid[:, None] & (weights.plain != 0)
                config.hook.code.add_gradients(
                    options.captured,
                    tile.pairs,
                    tile.loaded,
                    weights.inner,
                    d_captured,
                    d_scores,
                    counts,
                )
            elif d_q is None:
                uncentred = Statistics(statistics.lse, 0.0)
                delta += tl.sum(score_gradients(weights, d_weights, uncentred, terms), 1)[:, None]
            else:
                d_scores = score_gradients(weights, d_weights, statistics, terms)
                total = accumulate(total, d_scores * weights.slope, k, dim, config)
        if d_q is not None:
            lines = lines_of(d_q, job.rows, rows.head, rows.index, rows.valid)
            store(lines, scaled(total, terms.scale * nan_if(job.fault != 0)), dim, config)
        elif config.remainders:
            if sinks is not None:
                sink = tl.load(sinks + rows.head)
                sums += tl.where(
                    sink == -INFINITY, 0.0, tl.exp2(tl.minimum(sink - lse, 0.0) * LOG2E)
                )
            remainder = tl.log2(tl.where(sums > 0, sums, 1.0))
            store_statistic(inputs, job.rows, rows, 0, remainder[:, None], is_large(lse))
        elif d_captured is None:
            store_statistic(inputs, job.rows, rows, 1, delta, rows.valid)
