"""A call as FlashAttention's kernels take it: token-major, with a bottom-right diagonal.

For any other diagonal, the rows that see no key and the keys that no row sees are cut off. What
remains can be written as a window.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.backends.common.band import dense_band
from attnkit.backends.common.operands import ALIGNMENT, packed_rows, part, unpadded
from attnkit.dispatch.calls import OPEN, ForwardCall, Gradients


class Span(NamedTuple):
    """The rows and keys that the kernel is given, and its window. None is an open side."""

    rows: range
    keys: range
    left: int | None
    right: int | None


def span_of(call: ForwardCall) -> Span | None:
    """None if no row sees a key, or if packed sequences have another diagonal."""
    if call.cu_seqlens_q is not None:
        left, right = (None if side == OPEN else side for side in call.reach)
        whole = Span(range(call.q.shape[2]), range(call.k.shape[2]), left, right)
        return whole if call.q_offset is None else None
    if (band := dense_band(call)) is None:
        return None
    diagonal = band.keys.stop - band.rows.stop
    left = diagonal - band.lowest if band.cuts_left else None
    return Span(band.rows, band.keys, left, band.highest - diagonal if band.cuts_right else None)


def token_major(call: ForwardCall, tensor: Tensor, lines: range, dim: int) -> Tensor:
    """Some rows or keys with `dim` channels: `(B, L, H, dim)`, or packed `(tokens, H, dim)`."""
    tensor = packed_rows(part(tensor, lines), dim, ALIGNMENT).transpose(1, 2)
    return tensor if call.cu_seqlens_q is None else tensor[0]


def past(offsets: Tensor, tokens: int) -> Tensor:
    """`(tokens,)`, True for those in no sequence. The kernel leaves their results unwritten."""
    return torch.arange(tokens, device=offsets.device) >= offsets[-1]


def whole_output(call: ForwardCall, span: Span, out: Tensor) -> Tensor:
    out = _whole(out, span.rows, call.q.shape[2], call.cu_seqlens_q)
    return call.as_output(out[..., : call.v.shape[3]])


def whole_lse(call: ForwardCall, span: Span, lse: Tensor) -> Tensor:
    """`(B, H, Lq)`. A dense row that the kernel did not have sees only its sink."""
    if call.cu_seqlens_q is not None:
        return lse.masked_fill(past(call.cu_seqlens_q, call.q.shape[2]), -math.inf)[None]
    if len(span.rows) == call.q.shape[2]:
        return lse
    whole = call.new_lse()
    whole[:] = -math.inf if call.sinks is None else call.sinks[:, None]
    part(whole, span.rows).copy_(lse)
    return whole


def whole_gradients(
    call: ForwardCall, span: Span, d_q: Tensor, d_k: Tensor, d_v: Tensor
) -> Gradients:
    rows = span.rows, call.q.shape[2], call.cu_seqlens_q
    keys = span.keys, call.k.shape[2], call.cu_seqlens_k
    return Gradients(
        q=unpadded(_whole(d_q, *rows), call.q),
        k=unpadded(_whole(d_k, *keys), call.k),
        v=unpadded(_whole(d_v, *keys), call.v),
    )


def _whole(result: Tensor, lines: range, length: int, offsets: Tensor | None) -> Tensor:
    """A result as `(B, H, length, D)`, with zeros in the lines that the kernel did not have."""
    if offsets is not None:
        return result[None].transpose(1, 2).masked_fill_(past(offsets, length)[:, None], 0)
    if len(lines) < length:
        result = torch.nn.functional.pad(result, (0, 0, 0, 0, lines.start, length - lines.stop))
    return result.transpose(1, 2)
