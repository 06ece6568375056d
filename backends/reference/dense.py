"""Dense and packed attention in plain PyTorch, a tile at a time, so that memory stays linear."""

import math

import torch
from torch import Tensor

from attnkit.backends.common.masks import mask_tile
from attnkit.backends.reference.functions import new_sums
from attnkit.backends.reference.tiles import Tiles, split
from attnkit.backends.reference.vectorised import exp_
from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients

_LARGE_LSE = 1024


def forward(call: ForwardCall) -> tuple[Tensor, Tensor]:
    out, lse = call.new_output(), call.new_lse()
    if call.cu_seqlens_q is not None:
        out.zero_()
        lse.fill_(-math.inf)
    with torch.no_grad(), torch.autocast(out.device.type, enabled=False):
        for tiles in split(call, reports=True):
            for rows in tiles.row_tiles():
                values, peak, total = _forward_rows(tiles, rows)
                tiles.rows_of(out, rows).copy_(values)
                tiles.rows_of(lse, rows).copy_((peak + total.log()).squeeze(3))
    return out, lse


def _finite(peak: Tensor) -> Tensor:
    """What to subtract from scores: a row that has seen no key must not compute inf - inf."""
    return peak.masked_fill(peak == -math.inf, 0)


def _forward_rows(tiles: Tiles, rows: range) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' output, their largest score, and the sum of their weights relative to it."""
    q, sinks = tiles.queries(rows), tiles.call.sinks
    shape = (tiles.batch, tiles.heads, len(rows))
    peak = q.new_full((*shape, 1), -math.inf)
    if sinks is not None:
        peak.copy_(sinks[:, None, None])
    total = (peak - _finite(peak)).exp_()
    summed = q.new_zeros((*shape, tiles.call.v.shape[3]))
    for tile in tiles.key_tiles(rows):
        keys = tile.keys
        scores = tile.final_scores(tiles.add_biases(tiles.capped_scores(q, tiles.keys(keys)), tile))
        earlier, peak = peak, torch.maximum(peak, scores.amax(3, keepdim=True))
        base = _finite(peak)
        decay = (earlier - base).exp_()
        weights = exp_(scores.sub_(base))
        total.mul_(decay).add_(weights.sum(3, keepdim=True))
        if (dropout := tiles.dropout(rows, keys)) is not None:
            weights.mul_(dropout)
        summed.mul_(decay).add_(tiles.ungrouped(tiles.grouped(weights) @ tiles.values(keys)))
    kept_share = 1 - tiles.call.dropout_p
    return summed.div_(total.masked_fill(total == 0, 1).mul_(kept_share)), peak, total


def backward(call: BackwardCall) -> Gradients:
    inputs = call.forward
    mask = inputs.mask if call.needs_mask_grad else None
    wide = call.lse.dtype
    sums = Gradients(
        q=torch.zeros_like(inputs.q),
        k=torch.zeros_like(inputs.k, dtype=wide),
        v=torch.zeros_like(inputs.v, dtype=wide),
        mask=None if mask is None else torch.zeros_like(mask, dtype=wide),
        captured=tuple(new_sums(inputs.functions)),
    )
    with torch.no_grad(), torch.autocast(call.out.device.type, enabled=False):
        for tiles in split(inputs, reports=False):
            for rows in tiles.row_tiles():
                _backward_rows(call, tiles, rows, sums)
    sums.k, sums.v = sums.k.to(inputs.k.dtype), sums.v.to(inputs.v.dtype)
    sums.captured = tuple(None if total is None else total.to(wide) for total in sums.captured)
    if mask is not None and sums.mask is not None:
        sums.mask = sums.mask.to(mask.dtype)
    return sums


def _backward_rows(call: BackwardCall, tiles: Tiles, rows: range, sums: Gradients) -> None:
    inputs = tiles.call
    q = tiles.queries(rows)
    lse = tiles.rows_of(call.lse, rows).unsqueeze(3)
    d_out = tiles.rows_of(call.d_out, rows).to(tiles.dtype)
    out, base, total = tiles.rows_of(call.out, rows), _finite(lse), None
    # A large LSE is too coarse to hold the logarithm of the row's sum, so the sum is computed
    # again. On a GPU that is always done, since looking for a large LSE would wait.
    if call.needs_exact_delta or (
        call.has_all_keys and (not lse.is_cpu or base.abs().max() > _LARGE_LSE)
    ):
        out, peak, total = _forward_rows(tiles, rows)
        base, total = _finite(peak), total.masked_fill_(total == 0, 1)
    mean = (d_out * out).sum(3, keepdim=True)
    if call.d_lse is not None:
        mean -= tiles.rows_of(call.d_lse, rows).unsqueeze(3)
    # An empty row's LSE is -inf, so what comes back through it may well be NaN.
    mean.masked_fill_(lse == -math.inf, 0)
    d_out = d_out / (1 - inputs.dropout_p) if inputs.dropout_p else d_out
    d_out, d_q = tiles.grouped(d_out), torch.zeros_like(q)
    for tile in tiles.key_tiles(rows):
        keys = tile.keys
        k = tiles.keys(keys)
        scores = tiles.capped_scores(q, k)
        cap_slope = None if inputs.softcap is None else 1 - (scores / inputs.softcap).square_()
        weights = kept = exp_(tile.final_scores(tiles.add_biases(scores, tile)).sub_(base))
        if total is not None:
            weights.div_(total)
        d_weights = tiles.ungrouped(d_out @ tiles.values(keys).mT)
        if (dropout := tiles.dropout(rows, keys)) is not None:
            d_weights.mul_(dropout)
            kept = dropout.mul_(weights)
        tiles.keys_of(sums.v, keys).add_(tiles.grouped(kept).mT @ d_out)
        d_scores = d_weights.sub_(mean).mul_(weights)
        if tile.pairs is not None:
            d_scores = tile.pairs.pull_back(scores, d_scores, weights, sums.captured)
        if sums.mask is not None:
            scale = inputs.mask_scale
            d_bias = d_scores if scale is None else d_scores * scale[:, None, None]
            d_mask = mask_tile(tiles.batch_of(sums.mask), rows, keys)
            d_mask.add_(d_bias.sum_to_size(d_mask.shape))
        d_scores = tiles.grouped(d_scores if cap_slope is None else d_scores.mul_(cap_slope))
        d_q.add_(d_scores @ k, alpha=inputs.scale)
        tiles.keys_of(sums.k, keys).add_(d_scores.mT @ q, alpha=inputs.scale)
    tiles.rows_of(sums.q, rows).copy_(tiles.ungrouped(d_q.contiguous()))
