"""torch's memory-efficient kernel for NVIDIA GPUs, through the operators that also give the LSE."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnkit.backends.common.operands import ALIGNMENT, generation, packed_rows, whole_vectors
from attnkit.backends.sdpa import blocks
from attnkit.backends.sdpa.blocks import Block
from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients
from attnkit.dispatch.device import Device
from attnkit.dispatch.problem import Problem

_LSE_ROWS = 32
"""The kernel's LSE is padded with infinities to a multiple of this."""

is_enabled = torch.backends.cuda.mem_efficient_sdp_enabled


def runs_on(device: Device) -> bool:
    return generation(device) >= 50


def fits(problem: Problem) -> bool:
    return True


def takes(call: ForwardCall) -> bool:
    """Its own form for packed calls keeps an LSE of `sequences * max_seqlen` rows, and trusts that
    bound. So it gets one sequence at a time.
    """
    return not call.cannot_read_offsets


def forward(call: ForwardCall) -> tuple[Tensor, Tensor | None]:
    return blocks.forward(call, _attend, holds_scores=False)


def backward(call: BackwardCall) -> Gradients:
    return blocks.backward(call, _differentiate, holds_scores=False)


def _operands(q: Tensor, k: Tensor, v: Tensor, block: Block) -> tuple[Tensor | None, ...]:
    """The kernel has no GQA, and takes a bias of the scores' own shape."""
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    bias = None if block.bias is None else block.bias.expand(*q.shape[:3], k.shape[2])
    return *(_padded(x) for x in (q, k, v)), bias


def _padded(tensor: Tensor) -> Tensor:
    return packed_rows(tensor, whole_vectors(tensor.shape[3]), ALIGNMENT)


def _attend(q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float) -> tuple[Tensor, Tensor]:
    out, lse, *philox = torch.ops.aten._scaled_dot_product_efficient_attention.default(
        *_operands(q, k, v, block), True, block.dropout_p, block.causal, scale=scale
    )
    if block.draws is not None:
        block.draws[block.rows] = philox
    return out[..., : v.shape[3]], lse[..., : q.shape[2]]


def _differentiate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block: Block,
    scale: float,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    learns_bias: bool,
) -> Sequence[Tensor | None]:
    # The kernel takes no strides for these two: it expects them as its forward pass stores them.
    out, d_out = (_padded(x).transpose(1, 2).contiguous().transpose(1, 2) for x in (out, d_out))
    rows = q.shape[2]
    padded = lse.new_full((*lse.shape[:2], rows + -rows % _LSE_ROWS), math.inf)
    padded[..., :rows] = lse
    unused = torch.empty((), dtype=torch.int64, device="cpu")
    philox = (unused, unused) if block.draws is None else block.draws[block.rows]
    d_q, d_k, d_v, d_bias = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default(
        *(d_out, *_operands(q, k, v, block), out, padded, *philox, block.dropout_p),
        *([True, True, True, learns_bias], block.causal),
        scale=scale,
    )
    if q.shape[1] != k.shape[1]:
        d_k, d_v = (
            x.unflatten(1, (k.shape[1], -1)).sum(2, dtype=torch.float32) for x in (d_k, d_v)
        )
    dim = q.shape[3]
    return d_q[..., :dim], d_k[..., :dim], d_v[..., : v.shape[3]], d_bias if learns_bias else None
