"""torch's public `scaled_dot_product_attention`, on devices whose kernels attnkit does not know.

It gives no LSE, so only its own backward pass can follow it. That runs the forward pass again:
with dropout, from the same state of the generator and on the same kernel.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends, sdpa_kernel
from torch.utils.checkpoint import get_device_states, set_device_states

from attnkit.backends.common.band import dense_band
from attnkit.backends.common.operands import part
from attnkit.backends.sdpa import blocks
from attnkit.backends.sdpa.blocks import Block
from attnkit.dispatch.autograd import recording_gradients
from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients
from attnkit.dispatch.problem import Problem

_PROBE_LENGTH = 16


def is_enabled() -> bool:
    """The call itself follows torch's switches."""
    return True


def takes(call: ForwardCall) -> bool:
    """Neither the generator's state nor packed offsets can be read during a graph capture."""
    draws = call.dropout_p and call.q.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (draws or call.cannot_read_offsets)


def has_fused_kernel(problem: Problem) -> bool:
    """Asks torch about a small call of this kind. For a GPU that is only described, it has."""
    if not problem.device.present:
        return True
    device = torch.device("cpu" if problem.device.emulated else "cuda")
    has = problem.features.__contains__

    def new(heads: int, width: int, learns: bool) -> Tensor:
        shape, dtype = (1, heads, _PROBE_LENGTH, width), getattr(torch, problem.dtype)
        return torch.empty(shape, dtype=dtype, device=device, requires_grad=learns)

    with recording_gradients(device):
        q = new(problem.heads, problem.head_dim, has("grad"))
        k, v = (
            new(problem.kv_heads, x, has("grad")) for x in (problem.head_dim, problem.value_dim)
        )
        bias = new(1, _PROBE_LENGTH, has("mask_grad")) if has("mask") else None
        return _is_fused(q, k, v, bias, 0.1 * has("dropout"), False)


def _is_fused(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout_p: float, causal: bool
) -> bool:
    gqa = q.shape[1] != k.shape[1]
    try:
        choice = torch._fused_sdp_choice(q, k, v, bias, dropout_p, causal, enable_gqa=gqa)
    except NotImplementedError:
        return False
    return bool(choice != SDPBackend.MATH.value)


def forward(call: ForwardCall) -> tuple[Tensor, Tensor | None]:
    replayed = call.draws is not None
    if call.draws is not None:
        call.draws["switches"] = _cur_sdpa_kernel_backends(with_priority=True)
        call.draws["generators"] = torch.get_rng_state(), get_device_states(call.q)
        call.draws["learns_bias"] = blocks.may_learn_with_dropout(call)
    attend = _attend_as_in_backward if replayed else _attend
    with torch.no_grad(), torch.autocast(call.q.device.type, enabled=False):
        out, _ = blocks.forward(call, attend, _may_hold_scores(call, learns=replayed))
    return out, call.new_lse().fill_(math.nan) if call.needs_lse else None


def backward(call: BackwardCall) -> Gradients:
    with _replaying(call.forward):
        holds_scores = call.needs_exact_delta or _may_hold_scores(call.forward, learns=True)
        return blocks.backward(call, _differentiate, holds_scores, widens=call.needs_exact_delta)


@contextmanager
def _replaying(call: ForwardCall) -> Iterator[None]:
    """With dropout, has torch's switches and generators as the forward pass found them."""
    with ExitStack() as stack:
        if call.draws is not None:
            if call.draws["switches"] != _cur_sdpa_kernel_backends(with_priority=True):
                stack.enter_context(sdpa_kernel(call.draws["switches"], set_priority=True))
            on_cpu, (devices, states) = call.draws["generators"]
            kind = call.q.device.type
            stack.enter_context(torch.random.fork_rng(devices, device_type=kind))
            torch.set_rng_state(on_cpu)
            set_device_states(devices, states, device_type=kind)
        yield


def _may_hold_scores(call: ForwardCall, learns: bool) -> bool:
    """False only where torch says that a fused kernel runs the call, with no bias."""
    band = dense_band(call)
    if call.mask is not None or call.cu_seqlens_q is not None:
        return True
    if band is None or not band.needs_no_bias:
        return True
    with recording_gradients(call.q.device):
        q, k, v = (_leaf(x, learns) for x in (call.q, call.k, call.v))
        q, k, v = part(q, band.rows), part(k, band.keys), part(v, band.keys)
        return not _is_fused(q, k, v, None, call.dropout_p, band.cuts_right)


def _leaf(tensor: Tensor, learns: bool = True) -> Tensor:
    """Autograd cannot keep a tensor that was made in inference mode."""
    own = tensor.clone() if learns and tensor.is_inference() else tensor.detach()
    return own.requires_grad_() if learns else own


def _attend(q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float) -> tuple[Tensor, None]:
    operator = torch.ops.aten.scaled_dot_product_attention.default
    # On these devices `patch_sdpa` may have put attnkit in the operator's place.
    run = operator.decompose if q.device.type in ("cpu", "cuda") else operator
    gqa = q.shape[1] != k.shape[1]
    out = run(q, k, v, block.bias, block.dropout_p, block.causal, scale=scale, enable_gqa=gqa)
    return out, None


def _recorded(
    q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float, learns_bias: bool
) -> tuple[Tensor, list[Tensor]]:
    """The output with autograd's graph, and that graph's leaves."""
    learns_bias = learns_bias if block.draws is None else block.draws["learns_bias"]
    with recording_gradients(q.device):
        leaves = [_leaf(x) for x in (q, k, v)]
        if block.bias is not None:
            bias = block.bias.clone() if block.bias.is_inference() else block.bias.detach()
            block = block._replace(bias=bias.requires_grad_(learns_bias))
            leaves += [bias] * learns_bias
        return _attend(leaves[0], leaves[1], leaves[2], block, scale)[0], leaves


def _attend_as_in_backward(
    q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float
) -> tuple[Tensor, None]:
    """Attends with inputs that require gradients, as the backward pass will.

    torch chooses its kernel by which inputs need a gradient, and each kernel draws different
    dropout.
    """
    return _recorded(q, k, v, block, scale, False)[0].detach(), None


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
    again, leaves = _recorded(q, k, v, block, scale, learns_bias)
    with recording_gradients(q.device):
        return (*torch.autograd.grad(again, leaves, d_out), None)[:4]
