"""torch's fused CPU kernel, through the private operators that also give the LSE."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from attnkit.backends.common.operands import nothing_seen, packed_rows, part, unpadded
from attnkit.backends.sdpa.pieces import Piece, pieces
from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients

# The most roundings that a 16-bit gradient may go through. At about four times as many, it breaks
# the accuracy rule.
_MOST_ROUNDINGS = 48

is_enabled = torch.backends.cuda.flash_sdp_enabled  # This switch is the CPU kernel's too.


def takes(call: ForwardCall) -> bool:
    return True


def forward(call: ForwardCall) -> tuple[Tensor, Tensor | None]:
    q, k, v = call.q, call.k, call.v
    (_, _, q_len, head_dim), value_dim = q.shape, v.shape[3]
    dim = max(head_dim, value_dim)  # The kernel has one head dim for keys and values.
    q, k, v = packed_rows(q, dim), packed_rows(k, dim), packed_rows(v, dim)
    out = lse = None
    for piece in pieces(call):
        rows, keys = piece.rows, piece.keys
        values, logs = _attend(part(q, rows), part(k, keys), part(v, keys), piece, call.scale)
        if value_dim < dim:
            values = values[..., :value_dim]
        if len(rows) == q_len:
            lse = logs.contiguous().view(q.shape[:3]) if call.needs_lse else None
            return call.as_output(values), lse
        if out is None or lse is None:
            out, lse = nothing_seen(call)
        part(out, rows).copy_(values)
        part(lse, rows).copy_(logs.reshape(values.shape[:3]))
    return nothing_seen(call) if out is None else (out, lse)


def _attend(q: Tensor, k: Tensor, v: Tensor, piece: Piece, scale: float) -> tuple[Tensor, Tensor]:
    """A piece's output, and its LSE in some shape with the same order."""
    (batch, heads, rows, dim), kv_heads, bias = q.shape, k.shape[1], piece.bias
    # In decoding, the query heads of a KV head become rows, so that its keys are read once.
    grouped = rows == 1 and heads != kv_heads
    if grouped:
        q = q.view(batch, kv_heads, -1, dim)
        if bias is not None and bias.shape[1] > 1:
            bias = bias.squeeze(2).unflatten(1, (kv_heads, -1))
            piece = piece._replace(bias=bias)
    out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, 0.0, piece.causal, attn_mask=bias, scale=scale
    )
    # Looks for an LSE that is 0 or NaN. It uses NumPy, because torch's operators would take as long
    # as a small attention call.
    if not abs(lse.detach().numpy()).min() > 0:
        _mend_blank_rows(q, k, piece, scale, out, lse)
    return out.reshape(batch, heads, 1, dim) if grouped else out, lse


def _mend_blank_rows(
    q: Tensor, k: Tensor, piece: Piece, scale: float, out: Tensor, lse: Tensor
) -> None:
    """Corrects the rows whose LSE is 0 or NaN.

    The kernel may give zeros and an LSE of 0 both for an empty row and for a row of NaN scores. It
    gives NaN for an empty row with a NaN query. The score of the first key that a row sees tells
    these cases apart.
    """
    batch, head, row = ((lse == 0) | lse.isnan()).nonzero(as_tuple=True)
    key, score = torch.zeros_like(row), torch.zeros_like(row, dtype=lse.dtype)
    if piece.bias is not None:
        first = (piece.bias != -math.inf).view(torch.uint8).argmax(3, keepdim=True)
        key = first.squeeze(3).expand(lse.shape)[batch, head, row]
        score = piece.bias.gather(3, first).squeeze(3).expand(lse.shape)[batch, head, row]
    seen = (score != -math.inf) & ((key <= row) | (not piece.causal))
    empty = batch[~seen], head[~seen], row[~seen]
    out[empty], lse[empty] = 0, -math.inf
    batch, head, row, key, score = (values[seen] for values in (batch, head, row, key, score))
    keys = k[batch, head // (q.shape[1] // k.shape[1]), key]
    lost = ~(score + scale * (q[batch, head, row].to(lse.dtype) * keys).sum(1)).isfinite()
    broken = batch[lost], head[lost], row[lost]
    out[broken], lse[broken] = math.nan, math.nan


def _roundings(q: Tensor, k: Tensor) -> int:
    """How often the kernel adds to a gradient, which it keeps in the inputs' dtype."""
    rows = q.shape[2]
    row_tiles = -(-rows // (256 if rows >= 768 else 64 if rows >= 192 else 32))
    return max(q.shape[1] // k.shape[1] * row_tiles, k.shape[2] // 512)


def backward(call: BackwardCall) -> Gradients:
    inputs = call.forward
    dim = max(inputs.q.shape[3], inputs.v.shape[3])
    tensors = inputs.q, inputs.k, inputs.v, call.out, call.d_out
    q, k, v, out, d_out = (packed_rows(tensor, dim) for tensor in tensors)
    if call.needs_exact_delta or (q.itemsize == 2 and _roundings(q, k) > _MOST_ROUNDINGS):
        q, k, v, out, d_out = q.float(), k.float(), v.float(), out.float(), d_out.float()
    if call.needs_exact_delta:
        out = forward(replace(inputs, q=q, k=k, v=v))[0]
    lse = call.lse.masked_fill(call.lse == -math.inf, 0)
    sums = None
    for rows, keys, causal, bias in pieces(inputs):
        found = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *(part(d_out, rows), part(q, rows), part(k, keys), part(v, keys)),
            *(part(out, rows), part(lse, rows), 0.0, causal),
            attn_mask=bias,
            scale=inputs.scale,
        )
        if len(rows) == q.shape[2] and len(keys) == k.shape[2]:
            sums = found
            break
        sums = sums or [torch.zeros_like(tensor, dtype=lse.dtype) for tensor in (q, k, v)]
        for total, own, span in zip(sums, found, (rows, keys, keys), strict=True):
            part(total, span).add_(own)
    d_q, d_k, d_v = sums or map(torch.zeros_like, (q, k, v))
    return Gradients(
        q=unpadded(d_q, inputs.q), k=unpadded(d_k, inputs.k), v=unpadded(d_v, inputs.v)
    )
