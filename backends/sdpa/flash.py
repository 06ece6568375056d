"""torch's FlashAttention-2 for NVIDIA GPUs, through the operators that have windows and packing."""

import math
from typing import Any

import torch
from torch import Tensor

from attnkit.backends.common.flash_layout import (
    Span,
    span_of,
    token_major,
    whole_gradients,
    whole_lse,
    whole_output,
)
from attnkit.backends.common.operands import generation, part, whole_vectors
from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients
from attnkit.dispatch.device import Device
from attnkit.dispatch.problem import Problem

is_enabled = torch.backends.cuda.flash_sdp_enabled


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
    if (span := span_of(call)) is None:
        return False
    rows, keys, left, right = len(span.rows), len(span.keys), span.left, span.right
    # With one token, the kernel would take a packed call to have one query in each sequence.
    if call.cu_seqlens_q is not None and rows == 1:
        return False
    # The kernel treats a right window of `keys` or more as unlimited, which is wrong if there are
    # more rows than keys.
    return rows <= keys or (left is None if right is None else right < keys)


def _options(call: ForwardCall, span: Span) -> dict[str, Any]:
    return {"scale": call.scale, "window_size_left": span.left, "window_size_right": span.right}


def _arguments(call: ForwardCall, span: Span) -> tuple[Any, ...]:
    """The kernel trusts its bounds on the lengths, so it never gets the user's hints."""
    causal, bounds = span.left is None and span.right == 0, (len(span.rows), len(span.keys))
    return call.cu_seqlens_q, call.cu_seqlens_k, *bounds, call.dropout_p, causal


def _padded(call: ForwardCall, tensor: Tensor, lines: range) -> Tensor:
    return token_major(call, tensor, lines, whole_vectors(max(call.q.shape[3], call.v.shape[3])))


def _operands(call: ForwardCall, span: Span) -> list[Tensor]:
    pairs = (call.q, span.rows), (call.k, span.keys), (call.v, span.keys)
    return [_padded(call, *pair) for pair in pairs]


def forward(call: ForwardCall) -> tuple[Tensor, Tensor | None]:
    span = span_of(call)
    assert span is not None
    out, lse, rng_state, *_ = torch.ops.aten._flash_attention_forward.default(
        *_operands(call, span), *_arguments(call, span), False, **_options(call, span)
    )
    if call.draws is not None:
        call.draws["rng_state"] = rng_state
    if call.needs_lse and call.cu_seqlens_q is not None:
        # A row that sees no key has an LSE of infinity there.
        lse = lse.masked_fill(lse == math.inf, -math.inf)
    return whole_output(call, span, out), whole_lse(call, span, lse) if call.needs_lse else None


def backward(call: BackwardCall) -> Gradients:
    inputs = call.forward
    span = span_of(inputs)
    assert span is not None
    lse = part(call.lse, span.rows).contiguous()
    if inputs.cu_seqlens_q is not None:
        lse = lse[0].masked_fill(lse[0] == -math.inf, math.inf)
    out, d_out = (_padded(inputs, x, span.rows) for x in (call.out, call.d_out))
    unused = torch.empty(2, dtype=torch.uint64, device=lse.device)
    rng_state = unused if inputs.draws is None else inputs.draws["rng_state"]
    found = torch.ops.aten._flash_attention_backward.default(
        *(d_out, *_operands(inputs, span), out, lse, *_arguments(inputs, span), rng_state, unused),
        **_options(inputs, span),
    )
    return whole_gradients(inputs, span, *found)
