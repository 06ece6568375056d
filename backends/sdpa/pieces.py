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

from attnkit.backends.common.masks import hidden_by, mask_tile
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
        yield from _sequence(call, range(call.q.shape[2]), range(call.k.shape[2]))
        return
    all_rows, all_keys = pairwise(call.cu_seqlens_q.tolist()), pairwise(call.cu_seqlens_k.tolist())
    for rows, keys in zip(all_rows, all_keys, strict=True):
        yield from _sequence(call, range(*rows), range(*keys))


def _sequence(call: ForwardCall, rows: range, keys: range) -> Iterator[Piece]:
    offset = len(keys) - len(rows) if call.q_offset is None else call.q_offset
    offset += keys.start - rows.start
    left, right = call.reach
    # Row i sees key j if lowest <= j - i <= highest.
    lowest, highest = offset - left, offset + right
    rows = range(max(rows.start, keys.start - highest), min(rows.stop, keys.stop - lowest))
    if not rows or not keys:
        return
    keys = range(max(keys.start, rows[0] + lowest), min(keys.stop, rows.stop + highest))
    mask = call.mask
    top_left = keys.start - rows.start == highest
    in_reach = rows[-1] + lowest <= keys.start and (top_left or rows[0] + highest >= keys[-1])
    if in_reach and (mask is None or mask.shape[2] == 1):
        bias = None if mask is None else _bias(call, mask_tile(mask, rows, keys), keys)
        yield Piece(rows, keys, rows[0] + highest < keys[-1], bias)
        return

    slices = 1 if mask is None else mask.shape[0] * mask.shape[1]
    height = min(max(_BIAS_ENTRIES // (slices * len(keys)), _LEAST_ROWS), _MOST_ROWS)
    for first in range(rows.start, rows.stop, height):
        block = range(first, min(first + height, rows.stop))
        seen = range(max(keys.start, first + lowest), min(keys.stop, block.stop + highest))
        if mask is not None:
            seen = _trimmed(mask, block, seen)
        if not seen:
            continue
        bias = None if mask is None else _bias(call, mask_tile(mask, block, seen), seen)
        least, most = seen.start - block[-1], seen[-1] - block.start
        if least < lowest or most > highest:
            inside = torch.ones(1, 1, len(block), len(seen), dtype=torch.bool, device="cpu")
            diagonal = block.start - seen.start
            inside.tril_(min(highest, most) + diagonal).triu_(max(lowest, least) + diagonal)
            bias = _bias(call, inside, seen) if bias is None else bias.where(inside, -math.inf)
        yield Piece(block, seen, False, bias)


def _trimmed(mask: Tensor, rows: range, keys: range) -> range:
    """`keys`, less those at either end that the mask hides from all these rows."""
    tile = mask_tile(mask, rows, keys)
    # Bytes reduce several times faster than bools.
    most = (tile.view(torch.uint8) if tile.dtype == torch.bool else tile).amax((0, 1, 2))
    shown = (~hidden_by(most.to(tile.dtype))).expand(len(keys)).nonzero()
    return keys[int(shown[0]) : int(shown[-1]) + 1] if len(shown) else range(0)


def _bias(call: ForwardCall, tile: Tensor, keys: range) -> Tensor:
    dtype = torch.promote_types(call.q.dtype, torch.float32)
    if tile.dtype == torch.bool:
        # 1 - 1/x is 0 for True and -inf for False, and unlike `where` it is vectorised.
        bias = tile.view(torch.uint8).to(dtype).reciprocal_().neg_().add_(1)
    else:
        bias = tile.to(dtype).masked_fill(hidden_by(tile), -math.inf)
    return bias.expand(-1, -1, -1, len(keys)).contiguous()
