"""The two calls behind FlashAttention-4's autograd functions, which give and take the LSE."""

import math
from importlib import import_module
from typing import Any

from torch import Tensor

from attnkit.backends.common.flash_layout import (
    Span,
    past,
    token_major,
    whole_gradients,
    whole_lse,
    whole_output,
)
from attnkit.backends.common.operands import part
from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients

_INTERFACE = "flash_attn.cute.interface"


def forward(call: ForwardCall, span: Span) -> tuple[Tensor, Tensor | None]:
    out, lse, *_ = import_module(_INTERFACE)._flash_attn_fwd(
        *_inputs(call, span),
        learnable_sink=call.sinks,
        return_lse=call.needs_lse,
        **_options(call, span),
    )
    return whole_output(call, span, out), whole_lse(call, span, lse) if call.needs_lse else None


def backward(call: BackwardCall, span: Span) -> Gradients:
    """It is not given the sinks, which act through the LSE."""
    inputs = call.forward
    out, d_out = (_lines(inputs, x, span.rows, inputs.cu_seqlens_q) for x in (call.out, call.d_out))
    lse, d_lse = part(call.lse, span.rows).contiguous(), None
    if call.d_lse is not None:
        # What comes back through an empty row's LSE may be NaN.
        d_lse = part(call.d_lse, span.rows).masked_fill(lse == -math.inf, 0)
    if inputs.cu_seqlens_q is not None:
        lse, d_lse = lse[0], None if d_lse is None else d_lse[0]
    found = import_module(_INTERFACE)._flash_attn_bwd(
        *_inputs(inputs, span), out, d_out, lse, dlse=d_lse, **_options(inputs, span)
    )
    return whole_gradients(inputs, span, *found)


def _options(call: ForwardCall, span: Span) -> dict[str, Any]:
    """The kernels would trust a bound on the lengths, so they never get the user's hints."""
    causal = span.left is None and span.right == 0
    return {
        "softmax_scale": call.scale,
        "softcap": call.softcap or 0.0,
        "causal": causal,
        "window_size_left": span.left,
        "window_size_right": None if causal else span.right,
        "cu_seqlens_q": call.cu_seqlens_q,
        "cu_seqlens_k": call.cu_seqlens_k,
    }


def _inputs(call: ForwardCall, span: Span) -> list[Tensor]:
    keys = [_lines(call, x, span.keys, call.cu_seqlens_k) for x in (call.k, call.v)]
    return [_lines(call, call.q, span.rows, call.cu_seqlens_q), *keys]


def _lines(call: ForwardCall, tensor: Tensor, lines: range, offsets: Tensor | None) -> Tensor:
    """Tokens past the last offset become zeros: a tile reads them, and 0 * NaN would be NaN."""
    tensor = token_major(call, tensor.detach(), lines, tensor.shape[3])
    if offsets is None:
        return tensor
    return tensor.masked_fill(past(offsets, len(tensor))[:, None, None], 0)
