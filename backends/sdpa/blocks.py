"""Runs a call on a kernel that knows only a top-left causal flag and an additive bias.

Anything else becomes a bias, made for a block of rows at a time so that memory stays linear. Packed
sequences run one after another. Only their offsets are read on the host.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.backends.common.band import Band, band_of, sequences_of
from attnkit.backends.common.masks import hidden_by, mask_tile
from attnkit.backends.common.operands import nothing_seen, part, unpadded
from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients

# A block has at most `_MOST_ENTRIES` of bias or scores, unless that would leave it fewer than
# `_LEAST_ROWS`.
_MOST_ENTRIES, _LEAST_ROWS = 2**27, 64
_BIAS_ALIGNMENT = 16


class Block(NamedTuple):
    rows: range
    keys: range
    causal: bool = False
    bias: Tensor | None = None
    """Broadcasts to the block's scores. Each row sees a key, and starts at an aligned address."""
    empty: Tensor | None = None
    """True for the rows that the mask hides wholly. The bias lets them see all keys instead."""
    dropout_p: float = 0.0
    draws: dict[Any, Any] | None = None
    """`ForwardCall.draws`. Both passes have the same blocks, so `rows` serves as a key."""


Attend = Callable[[Tensor, Tensor, Tensor, Block, float], tuple[Tensor, Tensor | None]]
"""From q, k, v, the block and the scale to the output and the LSE."""
Differentiate = Callable[..., Sequence[Tensor | None]]
"""From those, `out, lse, d_out` and whether the bias needs a gradient, to the four gradients."""


def forward(call: ForwardCall, attend: Attend, holds_scores: bool) -> tuple[Tensor, Tensor | None]:
    """`holds_scores` says that the kernel may keep a value for each pair and head."""
    dtype = common_dtype(call)
    q, k, v = call.q.to(dtype), call.k.to(dtype), call.v.to(dtype)
    out = lse = None
    for block in _blocks(call, dtype, holds_scores):
        rows, keys = block.rows, block.keys
        values, logs = attend(part(q, rows), part(k, keys), part(v, keys), block, call.scale)
        if block.empty is not None:
            values = values.masked_fill(block.empty, 0)
            logs = None if logs is None else logs.masked_fill(block.empty[..., 0], -math.inf)
        if len(rows) == q.shape[2]:
            return call.as_output(values.to(call.q.dtype)), logs
        if out is None or lse is None:
            out, lse = nothing_seen(call)
        part(out, rows).copy_(values)
        if logs is not None:
            part(lse, rows).copy_(logs)
    return nothing_seen(call) if out is None else (out, lse)


def backward(
    call: BackwardCall, differentiate: Differentiate, holds_scores: bool, widens: bool = False
) -> Gradients:
    inputs, learns = call.forward, call.needs_mask_grad
    dtype = torch.float32 if widens else common_dtype(inputs)
    q, k, v, out, d_out = (
        x.to(dtype) for x in (inputs.q, inputs.k, inputs.v, call.out, call.d_out)
    )
    mask = inputs.mask if learns else None
    d_mask = None if mask is None else torch.zeros_like(mask, dtype=torch.float32)
    sums: Sequence[Tensor] = ()
    for block in _blocks(inputs, dtype, holds_scores or learns):
        rows, keys = block.rows, block.keys
        lse, pull = part(call.lse, rows), part(d_out, rows)
        if block.empty is not None:
            # An LSE of infinity gives each key a weight of zero.
            lse, pull = (
                lse.masked_fill(block.empty[..., 0], math.inf),
                pull.masked_fill(block.empty, 0),
            )
        tensors = part(q, rows), part(k, keys), part(v, keys)
        *found, d_bias = differentiate(
            *tensors, block, inputs.scale, part(out, rows), lse, pull, learns
        )
        if d_mask is not None and d_bias is not None:
            tile = mask_tile(d_mask, rows, keys)
            tile.add_(d_bias.float().sum_to_size(tile.shape))
        if len(rows) == q.shape[2] and len(keys) == k.shape[2]:
            sums = found  # type: ignore[assignment]
            break
        sums = sums or [torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v)]
        for total, own, span in zip(sums, found, (rows, keys, keys), strict=True):
            part(total, span).add_(own)  # type: ignore[arg-type]
    d_q, d_k, d_v = sums or map(torch.zeros_like, (q, k, v))
    return Gradients(
        q=unpadded(d_q, inputs.q),
        k=unpadded(d_k, inputs.k),
        v=unpadded(d_v, inputs.v),
        mask=None if d_mask is None or mask is None else d_mask.to(mask.dtype),
    )


def common_dtype(call: ForwardCall) -> torch.dtype:
    """A bias has the dtype of the queries, and rounding a wider mask to that would lose digits."""
    same = call.mask is None or call.mask.dtype in (torch.bool, call.q.dtype)
    return call.q.dtype if same else torch.float32


def may_learn_with_dropout(call: ForwardCall) -> bool:
    """Whether a call has dropout and a mask that could need a gradient.

    It is always run as if the mask did, so that both passes use the same kernel and the same
    blocks, and so drop the same weights.
    """
    return bool(call.dropout_p) and call.mask is not None and call.mask.is_floating_point()


def bands(call: ForwardCall, holds_scores: bool) -> Iterator[Band]:
    """The rows and keys of each block."""
    for rows, keys in sequences_of(call):
        if (band := band_of(call, rows, keys)) is not None:
            yield from _cut(call, band, holds_scores or may_learn_with_dropout(call))


def _cut(call: ForwardCall, band: Band, holds_scores: bool) -> Iterator[Band]:
    mask = call.mask
    if mask is None:
        by_row = not band.needs_no_bias
    else:
        by_row = mask.shape[2] > 1 or band.cuts_left or band.cuts_right
    slices = math.prod(call.q.shape[:2] if holds_scores else () if mask is None else mask.shape[:2])
    height = len(band.rows)
    if by_row or holds_scores:
        height = max(_MOST_ENTRIES // (slices * len(band.keys)), _LEAST_ROWS)
    for first in range(0, len(band.rows), height):
        yield band.of(band.rows[first : first + height])


def _blocks(call: ForwardCall, dtype: torch.dtype, holds_scores: bool) -> Iterator[Block]:
    for band in bands(call, holds_scores):
        if call.mask is None and band.needs_no_bias:
            block = Block(band.rows, band.keys, band.cuts_right)
        else:
            block = _biased(call, band, dtype)
        yield block._replace(dropout_p=call.dropout_p, draws=call.draws)


def _biased(call: ForwardCall, band: Band, dtype: torch.dtype) -> Block:
    device, keys = call.q.device, len(band.keys)
    inside, empty = band.inside(device), None
    tile = None if call.mask is None else mask_tile(call.mask, band.rows, band.keys)
    if tile is None:
        assert inside is not None
        hidden = ~inside
    else:
        hidden = hidden_by(tile) if inside is None else hidden_by(tile) | ~inside
        empty = hidden.all(3, keepdim=True)
    width = -(-keys // _BIAS_ALIGNMENT) * _BIAS_ALIGNMENT
    bias = torch.zeros(*hidden.shape[:3], width, dtype=dtype, device=device)[..., :keys]
    if tile is not None and tile.dtype != torch.bool:
        bias.copy_(tile)
    bias.masked_fill_(hidden, -math.inf)
    return Block(
        band.rows, band.keys, False, bias if empty is None else bias.masked_fill_(empty, 0), empty
    )
