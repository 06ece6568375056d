"""Cuts a call into pieces that torch's CPU kernel computes rightly, in linear memory.

That kernel knows a top-left causal flag and an additive bias. Anything else becomes a bias, made
for a block of rows at a time. Each row is in at most one piece; rows in none see no key.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.backends.common.band import Band, band_of, sequences_of
from attnkit.backends.common.masks import HIGHEST_HIDING, hidden_by, mask_tile
from attnkit.dispatch.calls import ForwardCall

# A block's bias has at most `_BIAS_ENTRIES`, unless that would leave it fewer than `_LEAST_ROWS`.
_BIAS_ENTRIES, _LEAST_ROWS, _MOST_ROWS = 2**23, 64, 256
_LEAST_SKIPPED = 1 / 8


class Piece(NamedTuple):
    rows: range
    keys: range
    causal: bool = False
    bias: Tensor | None = None
    """Broadcasts to the piece's scores, with `-inf` for a hidden key."""


def pieces(call: ForwardCall) -> Iterator[Piece]:
    q_len, kv_len = call.q.shape[2], call.k.shape[2]
    plain = call.mask is None and call.left is None and call.right is None
    aligned = not call.causal or (q_len == kv_len and not call.q_offset)
    if plain and aligned and call.cu_seqlens_q is None:
        yield Piece(range(q_len), range(kv_len), call.causal)
        return
    for rows, keys in sequences_of(call):
        yield from _sequence(call, rows, keys)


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

    for block in _blocks(band, mask):
        if mask is None:
            bias = _band_bias(call, block)
        else:
            bias = _bias(call, mask_tile(mask, block.rows, block.keys), block.keys)
            if (inside := block.inside(call.q.device)) is not None:
                bias = bias.where(inside, -math.inf)
        yield Piece(block.rows, block.keys, False, bias)


def _blocks(band: Band, mask: Tensor | None) -> list[Band]:
    """Blocks of rows, each with only the keys that it can see."""
    slices = 1 if mask is None else mask.shape[0] * mask.shape[1]
    fitting = max(_BIAS_ENTRIES // (slices * len(band.keys)), _LEAST_ROWS)
    height, blocks = min(fitting, _MOST_ROWS), []
    for first in range(0, len(band.rows), height):
        block = band.of(band.rows[first : first + height])
        blocks.append(block if mask is None else _trimmed(block, mask))
    # The kernel is faster on one whole block, unless cutting it up skips enough pairs.
    pairs = sum(len(block.rows) * len(block.keys) for block in blocks)
    if len(band.rows) <= fitting and pairs > (1 - _LEAST_SKIPPED) * len(band.rows) * len(band.keys):
        return [band]
    return [block for block in blocks if block.keys]


def _band_bias(call: ForwardCall, block: Band) -> Tensor | None:
    """The bias of causality and the window. It depends on `j - i` alone, so each of its rows is
    copied from one vector, which is much faster than `tril` and `triu`.
    """
    if not (block.cuts_left or block.cuts_right):
        return None
    rows, keys = len(block.rows), len(block.keys)
    least = block.keys[0] - block.rows[-1]
    diagonals = call.q.new_full((rows + keys - 1,), -math.inf, dtype=_wide(call))
    diagonals[max(block.lowest - least, 0) : min(block.highest - least + 1, rows + keys)] = 0
    last_first = torch.arange(rows - 1, -1, -1, device=diagonals.device)
    return diagonals.unfold(0, keys, 1).index_select(0, last_first)[None, None]


def _usable(call: ForwardCall, mask: Tensor) -> bool:
    """Whether the kernel can read the mask where it is, and takes it to mean the same."""
    return (
        mask.dtype in (call.q.dtype, _wide(call))
        and mask.stride(3) == 1
        and mask.shape[3] == call.k.shape[2]
        and float(mask.amin()) > HIGHEST_HIDING[mask.dtype]
    )


def _trimmed(block: Band, mask: Tensor) -> Band:
    """The block, less the keys at either end that the mask hides from all its rows."""
    tile = mask_tile(mask, block.rows, block.keys)
    if not (hidden_by(tile[..., 0]).all() or hidden_by(tile[..., -1]).all()):
        return block
    # Bytes reduce several times faster than bools.
    most = (tile.view(torch.uint8) if tile.dtype == torch.bool else tile).amax(2).amax((0, 1))
    shown = (~hidden_by(most.to(tile.dtype))).nonzero()
    keys = block.keys[int(shown[0]) : int(shown[-1]) + 1] if len(shown) else range(0)
    return block._replace(keys=keys)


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
