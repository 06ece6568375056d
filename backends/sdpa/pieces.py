"""Cuts a call into pieces that torch's CPU kernel computes rightly, in linear memory.

That kernel knows a top-left causal flag and an additive bias. Anything else becomes a bias, made
for a block of rows at a time. Each row is in at most one piece; rows in none see no key.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.backends.common.band import band_of
from attnkit.backends.common.masks import HIGHEST_HIDING, hidden_by, mask_tile
from attnkit.dispatch.calls import ForwardCall

# A block's bias has at most this many entries, as long as that leaves it the least rows.
_BIAS_ENTRIES, _LEAST_ROWS, _MOST_ROWS = 2**23, 64, 256


class Piece(NamedTuple):
    rows: range
    keys: range
    causal: bool = False
    bias: Tensor | None = None
    """Broadcasts to the piece's scores, with `-inf` for a hidden key."""


def pieces(call: ForwardCall) -> Iterator[Piece]:
    if call.cu_seqlens_q is None or call.cu_seqlens_k is None:
        q_len, kv_len = call.q.shape[2], call.k.shape[2]
        plain = call.mask is None and call.left is None and call.right is None
        if plain and (not call.causal or (q_len == kv_len and not call.q_offset)):
            yield Piece(range(q_len), range(kv_len), call.causal)
        else:
            yield from _sequence(call, range(q_len), range(kv_len))
        return
    all_rows, all_keys = pairwise(call.cu_seqlens_q.tolist()), pairwise(call.cu_seqlens_k.tolist())
    for rows, keys in zip(all_rows, all_keys, strict=True):
        yield from _sequence(call, range(*rows), range(*keys))


def _sequence(call: ForwardCall, rows: range, keys: range) -> Iterator[Piece]:
    if (band := band_of(call, rows, keys)) is None:
        return
    rows, keys, mask = band.rows, band.keys, call.mask
    causal, in_reach = band.cuts_right, band.needs_no_bias
    if in_reach and (mask is None or mask.shape[2] == 1):
        bias = None if mask is None else _bias(call, mask_tile(mask, rows, keys), keys)
        yield Piece(rows, keys, causal, bias)
        return
    if in_reach and mask is not None and _usable(call, mask):
        yield Piece(rows, keys, causal, mask_tile(mask, rows, keys))
        return

    slices = 1 if mask is None else mask.shape[0] * mask.shape[1]
    height = min(max(_BIAS_ENTRIES // (slices * len(keys)), _LEAST_ROWS), _MOST_ROWS)
    for first in range(rows.start, rows.stop, height):
        block = range(first, min(first + height, rows.stop))
        seen = band.of(block).keys
        if mask is not None:
            seen = _trimmed(mask, block, seen)
        if not seen:
            continue
        bias = None if mask is None else _bias(call, mask_tile(mask, block, seen), seen)
        if (inside := band._replace(rows=block, keys=seen).inside(call.q.device)) is not None:
            bias = _bias(call, inside, seen) if bias is None else bias.where(inside, -math.inf)
        yield Piece(block, seen, False, bias)


def _usable(call: ForwardCall, mask: Tensor) -> bool:
    """Whether the kernel can read the mask where it is, and takes it to mean the same."""
    return (
        mask.dtype in (call.q.dtype, _wide(call))
        and mask.stride(3) == 1
        and mask.shape[3] == call.k.shape[2]
        and float(mask.amin()) > HIGHEST_HIDING[mask.dtype]
    )


def _trimmed(mask: Tensor, rows: range, keys: range) -> range:
    """`keys`, less those at either end that the mask hides from all these rows."""
    tile = mask_tile(mask, rows, keys)
    if not (hidden_by(tile[..., 0]).all() or hidden_by(tile[..., -1]).all()):
        return keys
    # Bytes reduce several times faster than bools.
    most = (tile.view(torch.uint8) if tile.dtype == torch.bool else tile).amax(2).amax((0, 1))
    shown = (~hidden_by(most.to(tile.dtype))).nonzero()
    return keys[int(shown[0]) : int(shown[-1]) + 1] if len(shown) else range(0)


def _wide(call: ForwardCall) -> torch.dtype:
    return torch.float64 if call.q.dtype == torch.float64 else torch.float32


def _bias(call: ForwardCall, tile: Tensor, keys: range) -> Tensor:
    if tile.dtype == torch.bool:
        # Each step is vectorised, which `where` is not.
        bias = torch.threshold_(tile.view(torch.uint8).to(_wide(call)).sub_(1), -1, -math.inf)
    else:
        bias = torch.threshold(tile, HIGHEST_HIDING[tile.dtype], -math.inf)
        bias = bias if bias.dtype == call.q.dtype else bias.to(_wide(call))
    return (bias if bias.shape[3] == len(keys) else bias.expand(-1, -1, -1, len(keys))).contiguous()
