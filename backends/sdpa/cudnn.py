"""cuDNN's fused attention, through the operators that torch's SDPA calls."""

from functools import partial

import torch
from torch import Tensor

from attnkit.backends.common.operands import (
    ALIGNMENT,
    generation,
    packed_rows,
    unpadded,
    whole_vectors,
)
from attnkit.backends.sdpa import blocks
from attnkit.backends.sdpa.blocks import Block
from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients
from attnkit.dispatch.device import Device
from attnkit.dispatch.problem import Problem

_LEAST_VERSION = 91501
"""torch prefers no earlier cuDNN, because of a fault at lengths that 128 does not divide."""
_KEY_TILE = 128
# The keys in the second range of `_gradients_in_two_parts`. They are few because each range's dQ is
# rounded to 16 bits, and two large terms could cancel.
_LAST_KEYS = 8

is_enabled = torch.backends.cuda.cudnn_sdp_enabled


def runs_on(device: Device) -> bool:
    asks = device.present and not device.emulated
    recent = not asks or (torch.backends.cudnn.version() or 0) >= _LEAST_VERSION
    return generation(device) >= 80 and recent


def fits(problem: Problem) -> bool:
    """Without a mask, a window or another diagonal is left to the kernel that needs no bias."""
    features = problem.features
    fitting = "mask" in features or features.isdisjoint(("q_offset", "window"))
    widest = 256 if problem.device.arch == "sm90" else 128
    narrow = max(problem.head_dim, problem.value_dim) <= widest
    able = features.isdisjoint(("mask_grad", "varlen")) and problem.dtype != "float32"
    return fitting and narrow and able


def takes(call: ForwardCall) -> bool:
    if call.mask is None:
        return _takes(call, call.q.shape[2], call.k.shape[2], call.causal)
    if blocks.may_learn_with_dropout(call) or blocks.common_dtype(call) != call.q.dtype:
        return False
    sizes = ((len(band.rows), len(band.keys)) for band in blocks.bands(call, holds_scores=False))
    return all(_takes(call, *x, False) for x in sizes)


def _takes(call: ForwardCall, rows: int, keys: int, causal: bool) -> bool:
    """cuDNN needs more than one key, and for a backward pass more than one query.

    With dropout it declines the key counts that `_gradients_in_two_parts` is for, since the two
    ranges would not drop the weights that the forward pass did.
    """
    if call.dropout_p:
        return keys > 1 and rows > 1 and not _reads_padding(rows, keys, causal)
    return keys > 1 and (rows > 1 or not call.needs_lse)


def _reads_padding(rows: int, keys: int, causal: bool) -> bool:
    return keys % _KEY_TILE == _KEY_TILE // 2 and (rows > keys or not causal)


def _operands(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, padded to the nearest head dims that cuDNN has in both directions."""
    dim, value_dim = q.shape[3], v.shape[3]
    if dim <= 128 and value_dim <= 128:
        dim = value_dim = whole_vectors(max(dim, value_dim))
    else:
        dim, value_dim = (192, 128) if dim <= 192 and value_dim <= 128 else (256, 256)
    return (
        packed_rows(q, dim, ALIGNMENT),
        packed_rows(k, dim, ALIGNMENT),
        packed_rows(v, value_dim, ALIGNMENT),
    )


def _whole(call: ForwardCall) -> Block:
    """A call without a mask, as one block."""
    rows, keys = range(call.q.shape[2]), range(call.k.shape[2])
    return Block(rows, keys, call.causal, dropout_p=call.dropout_p, draws=call.draws)


def forward(call: ForwardCall) -> tuple[Tensor, Tensor | None]:
    if call.mask is not None:
        return blocks.forward(call, partial(_attend, call.needs_lse), holds_scores=False)
    out, lse = _attend(call.needs_lse, call.q, call.k, call.v, _whole(call), call.scale)
    return call.as_output(out), lse


def _attend(
    needs_lse: bool, q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float
) -> tuple[Tensor, Tensor | None]:
    out, lse, *rest = torch._scaled_dot_product_cudnn_attention(
        *_operands(q, k, v), block.bias, needs_lse, block.dropout_p, block.causal, scale=scale
    )
    if block.draws is not None:
        block.draws[block.rows] = rest[4:6]  # Philox's seed and offset.
    if out.shape[3] != v.shape[3]:
        out = out[..., : v.shape[3]]
    return out, lse.view(q.shape[:3]) if needs_lse else None


def backward(call: BackwardCall) -> Gradients:
    inputs = call.forward
    if inputs.mask is not None:
        return blocks.backward(call, _differentiate, holds_scores=False)
    q, k, v = inputs.q, inputs.k, inputs.v
    d_q, d_k, d_v, _ = _differentiate(
        q, k, v, _whole(inputs), inputs.scale, call.out, call.lse, call.d_out
    )
    return Gradients(q=unpadded(d_q, q), k=unpadded(d_k, k), v=unpadded(d_v, v))


def _differentiate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block: Block,
    scale: float,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    learns_bias: bool = False,
) -> tuple[Tensor, Tensor, Tensor, None]:
    dim, value_dim = q.shape[3], v.shape[3]
    q, k, v = _operands(q, k, v)
    out, d_out = (packed_rows(x, v.shape[3], ALIGNMENT) for x in (out, d_out))
    in_two_parts = _reads_padding(q.shape[2], k.shape[2], block.causal)
    gradients = _gradients_in_two_parts if in_two_parts else _gradients
    d_q, d_k, d_v = gradients(block, scale, q, k, v, out, d_out, lse)
    return d_q[..., :dim], d_k[..., :dim], d_v[..., :value_dim], None


def _gradients(block: Block, scale: float, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, out, d_out, lse = tensors
    # torch caches cuDNN's graph by the strides of q, k and v alone, so the others must follow q's.
    out, d_out = _stored_like(q, out), _stored_like(q, d_out)
    unused = torch.empty((), dtype=torch.int64, device=q.device)
    philox = (unused, unused) if block.draws is None else block.draws[block.rows]
    d_q, d_k, d_v = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
        *(d_out, q, k, v, out, lse.contiguous().unsqueeze(3), *philox, block.bias, None, None),
        *(q.shape[2], k.shape[2], block.dropout_p, block.causal),
        scale=scale,
    )
    return d_q, d_k, d_v


def _gradients_in_two_parts(
    block: Block, scale: float, *tensors: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Where the keys end halfway through a tile, cuDNN 9.19 does not mask the other half.

    Those keys are zeros, so each has the weight `exp(-lse)`. Under a very negative LSE that is
    infinite, and dQ becomes NaN. Other key counts are masked. Given the whole call's output and
    LSE, the gradients of any two ranges of keys add up exactly.
    """
    q, k, v, *pull = tensors

    def of(rows: slice, keys: slice) -> tuple[Tensor, Tensor, Tensor]:
        own = block if block.bias is None else block._replace(bias=block.bias[..., keys])
        given = q[:, :, rows], k[:, :, keys], v[:, :, keys], *(x[:, :, rows] for x in pull)
        return _gradients(own, scale, *given)

    cut = k.shape[2] - _LAST_KEYS
    d_q, first_k, first_v = of(slice(None), slice(cut))
    rows = slice(cut if block.causal else 0, None)
    more_q, last_k, last_v = of(rows, slice(cut, None))
    d_q[:, :, rows].add_(more_q)
    return d_q, torch.cat([first_k, last_k], 2), torch.cat([first_v, last_v], 2)


def _stored_like(q: Tensor, tensor: Tensor) -> Tensor:
    """The tensor, dense, with its axes stored in the same order as those of `q`."""
    order = [*sorted(range(3), key=q.stride, reverse=True), 3]
    strides, step = [0] * 4, 1
    for axis in reversed(order):
        strides[axis], step = step, step * tensor.shape[axis]
    if tensor.permute(order).is_contiguous():
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
