"""torch's FlashAttention-2 for NVIDIA GPUs, through the operators that have windows and packing.

Its diagonal is bottom-right. Another one becomes a window, once the rows that see nothing and the
keys that nobody sees are cut off.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.backends.sdpa.band import dense_band
from attnkit.backends.sdpa.operands import (
    ALIGNMENT,
    generation,
    packed_rows,
    part,
    unpadded,
    whole_vectors,
)
from attnkit.dispatch.calls import OPEN, BackwardCall, ForwardCall, Gradients
from attnkit.dispatch.device import Device
from attnkit.dispatch.problem import Problem

is_enabled = torch.backends.cuda.flash_sdp_enabled


class _Span(NamedTuple):
    """The rows and keys that the kernel is given, and its window. None is an open side."""

    rows: range
    keys: range
    left: int | None
    right: int | None

    def options(self, call: ForwardCall) -> dict[str, Any]:
        return {"scale": call.scale, "window_size_left": self.left, "window_size_right": self.right}

    def arguments(self, call: ForwardCall) -> tuple[Any, ...]:
        """The kernel trusts its bounds on the lengths, so it never gets the user's hints."""
        causal = self.left is None and self.right == 0
        bounds = len(self.rows), len(self.keys)
        return call.cu_seqlens_q, call.cu_seqlens_k, *bounds, call.dropout_p, causal


def runs_on(device: Device) -> bool:
    built = (
        not device.present or device.emulated or torch.backends.cuda.is_flash_attention_available()
    )
    return generation(device) >= 80 and built


def fits(problem: Problem) -> bool:
    # The backward pass of wider heads needs the shared memory of an A100. With dropout, the kernel
    # of the forward pass must take the backward pass too.
    forward_alone = problem.op == "forward" and "dropout" not in problem.features
    roomy = forward_alone or problem.device.arch in ("sm80", "sm90")
    narrow = max(problem.head_dim, problem.value_dim) <= (256 if roomy else 192)
    return narrow and problem.dtype != "float32" and "mask" not in problem.features


def takes(call: ForwardCall) -> bool:
    if (span := _span(call)) is None:
        return False
    rows, keys, left, right = len(span.rows), len(span.keys), span.left, span.right
    # With one token, the kernel would take a packed call to have one query in each sequence.
    if call.cu_seqlens_q is not None and rows == 1:
        return False
    # It takes a right side of `keys` for an open one, which is not so for more rows than that.
    return rows <= keys or (left is None if right is None else right < keys)


def _span(call: ForwardCall) -> _Span | None:
    if call.cu_seqlens_q is not None:
        left, right = (None if side == OPEN else side for side in call.reach)
        whole = _Span(range(call.q.shape[2]), range(call.k.shape[2]), left, right)
        return whole if call.q_offset is None else None
    if (band := dense_band(call)) is None:
        return None
    diagonal = band.keys.stop - band.rows.stop
    left = diagonal - band.lowest if band.cuts_left else None
    return _Span(band.rows, band.keys, left, band.highest - diagonal if band.cuts_right else None)


def _token_major(call: ForwardCall, tensor: Tensor, lines: range) -> Tensor:
    dim = whole_vectors(max(call.q.shape[3], call.v.shape[3]))
    tensor = packed_rows(part(tensor, lines), dim, ALIGNMENT).transpose(1, 2)
    return tensor if call.cu_seqlens_q is None else tensor[0]


def _operands(call: ForwardCall, span: _Span) -> list[Tensor]:
    pairs = (call.q, span.rows), (call.k, span.keys), (call.v, span.keys)
    return [_token_major(call, *pair) for pair in pairs]


def _past(offsets: Tensor, tokens: int) -> Tensor:
    """`(tokens, 1)`, True for those in no sequence. The kernel leaves their results unwritten."""
    return (torch.arange(tokens, device=offsets.device) >= offsets[-1])[:, None]


def _whole(result: Tensor, lines: range, length: int, offsets: Tensor | None) -> Tensor:
    """A result as `(B, H, length, D)`, with zeros in the lines that the kernel did not have."""
    if offsets is not None:
        return result[None].transpose(1, 2).masked_fill_(_past(offsets, length), 0)
    if len(lines) < length:
        result = torch.nn.functional.pad(result, (0, 0, 0, 0, lines.start, length - lines.stop))
    return result.transpose(1, 2)


def forward(call: ForwardCall) -> tuple[Tensor, Tensor | None]:
    span, offsets, length = _span(call), call.cu_seqlens_q, call.q.shape[2]
    assert span is not None
    out, lse, rng_state, *_ = torch.ops.aten._flash_attention_forward.default(
        *_operands(call, span), *span.arguments(call), False, **span.options(call)
    )
    if call.draws is not None:
        call.draws["rng_state"] = rng_state
    out = call.as_output(_whole(out, span.rows, length, offsets)[..., : call.v.shape[3]])
    if not call.needs_lse:
        return out, None
    if offsets is not None:
        # A row that sees no key has an LSE of infinity there.
        return out, lse.masked_fill((lse == math.inf) | _past(offsets, length).mT, -math.inf)[None]
    margins = span.rows.start, length - span.rows.stop
    return out, torch.nn.functional.pad(lse, margins, value=-math.inf) if any(margins) else lse


def backward(call: BackwardCall) -> Gradients:
    inputs = call.forward
    span = _span(inputs)
    assert span is not None
    lse = part(call.lse, span.rows).contiguous()
    if inputs.cu_seqlens_q is not None:
        lse = lse[0].masked_fill(lse[0] == -math.inf, math.inf)
    out, d_out = (_token_major(inputs, x, span.rows) for x in (call.out, call.d_out))
    unused = torch.empty(2, dtype=torch.uint64, device=lse.device)
    rng_state = unused if inputs.draws is None else inputs.draws["rng_state"]
    d_q, d_k, d_v = torch.ops.aten._flash_attention_backward.default(
        *(d_out, *_operands(inputs, span), out, lse, *span.arguments(inputs), rng_state, unused),
        **span.options(inputs),
    )
    rows = span.rows, inputs.q.shape[2], inputs.cu_seqlens_q
    keys = span.keys, inputs.k.shape[2], inputs.cu_seqlens_k
    return Gradients(
        q=unpadded(_whole(d_q, *rows), inputs.q),
        k=unpadded(_whole(d_k, *keys), inputs.k),
        v=unpadded(_whole(d_v, *keys), inputs.v),
    )
