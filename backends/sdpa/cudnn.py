"""cuDNN's fused attention, through the operators that torch's SDPA calls."""

import math

import torch
from torch import Tensor

from attnkit.backends.sdpa.operands import packed_rows, unpadded
from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients

_ALIGNMENT = 16


def _operands(call: ForwardCall) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, padded to the nearest head dims that cuDNN has in both directions."""
    dim, value_dim = call.q.shape[3], call.v.shape[3]
    if dim <= 128 and value_dim <= 128:
        dim = value_dim = -(-max(dim, value_dim) // 8) * 8
    else:
        dim, value_dim = (192, 128) if dim <= 192 and value_dim <= 128 else (256, 256)
    return (
        packed_rows(call.q, dim, _ALIGNMENT),
        packed_rows(call.k, dim, _ALIGNMENT),
        packed_rows(call.v, value_dim, _ALIGNMENT),
    )


def forward(call: ForwardCall) -> tuple[Tensor, Tensor | None]:
    q, k, v = _operands(call)
    out, lse, *_ = torch._scaled_dot_product_cudnn_attention(
        q, k, v, None, call.needs_lse, 0.0, call.causal, scale=call.scale
    )
    if v is not call.v:
        out = out[..., : call.v.shape[3]]
    return call.as_output(out), lse.view(q.shape[:3]) if call.needs_lse else None


def backward(call: BackwardCall) -> Gradients:
    inputs = call.forward
    if call.needs_exact_delta:
        return _plain_backward(inputs, call.d_out)
    q, k, v = _operands(inputs)
    out, d_out = packed_rows(call.out, v.shape[3], _ALIGNMENT), call.d_out
    # torch caches cuDNN's graph by the strides of q, k and v alone, so the others must follow q's.
    out, d_out = _stored_like(q, out), _stored_like(q, packed_rows(d_out, v.shape[3], _ALIGNMENT))
    unused = torch.empty((), dtype=torch.int64, device=q.device)
    d_q, d_k, d_v = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
        *(d_out, q, k, v, out, call.lse.unsqueeze(3), unused, unused, None, None, None),
        *(q.shape[2], k.shape[2], 0.0, inputs.causal),
        scale=inputs.scale,
    )
    return Gradients(
        q=unpadded(d_q, inputs.q), k=unpadded(d_k, inputs.k), v=unpadded(d_v, inputs.v)
    )


def _plain_backward(call: ForwardCall, d_out: Tensor) -> Gradients:
    """In float32. One side of the scores is short, so their memory is linear in length."""
    (batch, _, rows, _), (_, kv_heads, keys, _) = call.q.shape, call.k.shape
    q, d_out = (x.float().reshape(batch, kv_heads, -1, x.shape[3]) for x in (call.q, d_out))
    k, v = call.k.float(), call.v.float()
    with torch.autocast(q.device.type, enabled=False):
        scores = q @ k.mT * call.scale
        if call.causal:
            later = torch.ones(rows, keys, dtype=torch.bool, device=q.device).triu_(1)
            scores.unflatten(2, (-1, rows)).masked_fill_(later, -math.inf)
        weights, d_weights = scores.softmax(3), d_out @ v.mT
        d_dots = weights * (d_weights - (weights * d_weights).sum(3, keepdim=True)) * call.scale
        return Gradients(
            q=unpadded((d_dots @ k).view(call.q.shape), call.q),
            k=unpadded(d_dots.mT @ q, call.k),
            v=unpadded(weights.mT @ d_out, call.v),
        )


def _stored_like(q: Tensor, tensor: Tensor) -> Tensor:
    """The tensor, dense, with its axes stored in the same order as those of `q`."""
    order = [*sorted(range(3), key=q.stride, reverse=True), 3]
    strides, step = [0] * 4, 1
    for axis in reversed(order):
        strides[axis], step = step, step * tensor.shape[axis]
    if tensor.permute(order).is_contiguous():
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
