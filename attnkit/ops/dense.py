"""`attention` and `varlen_attention`."""

from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.layers import PolicyLike
from attnkit.ops import passes, shortcut
from attnkit.ops.autograd import Step, differentiable
from attnkit.ops.checks import Scale, Window
from attnkit.ops.library import operator_arguments
from attnkit.ops.opaque import holds_opaque
from attnkit.ops.request import (
    Options,
    Request,
    check_option_names,
    dense_call,
    draw_seed,
    make_request,
    packed_call,
)
from attnkit.ops.tracing import is_traced


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    q_offset: int | None = None,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    mask_scale: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    skip_threshold: float | None = None,
    layout: str = "bhld",
    deterministic: bool | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    policy: PolicyLike | None = None,
    knobs: Knobs | None = None,
) -> Any:
    """Attention of `q (B,H,Lq,D)` over `k (B,Hk,Lk,D)` and `v (B,Hk,Lk,Dv)`.

    Returns `(B,H,Lq,Dv)`, or `(out, lse)` with `return_lse`. Row `i` is at position
    `p = i + q_offset`, and a row that sees no key gives zeros. docs/api.md has the exact maths.

    Args:
        mask: bool (True keeps a key) or float (added), broadcastable to `(B,H,Lq,Lk)`.
        causal: keeps keys `j <= p`.
        q_offset: defaults to `Lk - Lq` (bottom-right); 0 is torch's top-left `is_causal`.
        scale: multiplies `q . k`; defaults to `D ** -0.5`.
        window: `(left, right)` keeps `p - left <= j <= p + right`; None or -1 is an open side.
        softcap: turns a score `s` into `softcap * tanh(s / softcap)`.
        alibi_slopes: float32 `(H,)` or `(B,H)`; subtracts `slope * |p - j|`.
        mask_scale: `(H,)`, multiplies a float mask.
        sinks: `(H,)`, adds `exp(sink)` to the softmax's denominator.
        dropout_p: the share of weights to drop.
        dropout_seed: fixes which are dropped; by default torch's generator does.
        q_scale, k_scale, v_scale: for FP8 inputs, numbers or tensors broadcastable to `(B,Hk)`.
        skip_threshold: lets a kernel skip key tiles whose weights are below this over `Lk`.
        layout: `"blhd"` swaps the middle axes of `q`, `k`, `v` and the output.
        deterministic: True requires bit-equal results from run to run.
        return_lse: also returns the log of the denominator, `(B,H,Lq)`.
        backend: the only backend that may run the call.
        policy: a policy's name or path, or what `load_policy` returned.
        knobs: settings for the kernel, such as `{"block_m": 64}`.
    """
    key = None
    if (
        not torch.compiler.is_compiling()
        and mask is alibi_slopes is mask_scale is sinks is dropout_seed is None
        and q_scale is k_scale is v_scale is skip_threshold is None
        and knobs is None
        and type(dropout_p) is float
        and dropout_p == 0
    ):
        options = (causal, q_offset, scale, window, softcap, layout, deterministic, return_lse)
        key, checked = shortcut.look_up(q, k, v, options)
        if checked is not None:
            return shortcut.run(checked, q, k, v, backend, policy)
    request = make_request(
        dense_call(q, k, v, mask, mask_scale, layout),
        causal=causal,
        q_offset=q_offset,
        scale=scale,
        window=window,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_p=dropout_p,
        dropout_seed=dropout_seed,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        skip_threshold=skip_threshold,
        deterministic=deterministic,
        return_lse=return_lse,
        backend=backend,
        policy=policy,
        knobs=knobs,
    )
    if key is not None and (checked := shortcut.remember(key, request, layout)) is not None:
        return shortcut.run(checked, q, k, v, backend, policy)
    out, lse = _run(request)
    if layout == "blhd":
        out = out.transpose(1, 2)
    return (out, lse) if request.return_lse else out


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    """Attention within each of several sequences, packed as `(tokens, heads, dim)`.

    Sequence `b` has rows `cu_seqlens_q[b]` to `cu_seqlens_q[b + 1]`, and its keys likewise. Rows
    past the last offset give zeros. The two bounds on the lengths only help the choice of kernel.
    The options are those of `attention`, less `mask`, `mask_scale` and `layout`. Returns
    `(tokens,H,Dv)`, or `(out, lse (H,tokens))` with `return_lse`.
    """
    check_option_names("varlen_attention", options)
    call = packed_call(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    request = make_request(call, **options)
    out, lse = _run(request)
    out = out.transpose(1, 2).squeeze(0)
    return (out, lse.squeeze(0)) if request.return_lse else out


def _run(request: Request) -> Any:
    call = request.call
    if call.dropout_p and call.seed is None:
        call.seed = draw_seed(call.q.device)
    if is_traced(call.q) or holds_opaque(call):
        return torch.ops.attnkit.attention(*operator_arguments(request))
    if request.grad or forward_ad._current_level >= 0:
        backward = passes.plan(request, "backward") if request.grad else None
        return differentiable(Step(call, partial(passes.forward, request), backward))
    return passes.forward(request)
