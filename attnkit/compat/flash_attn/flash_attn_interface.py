"""The seven attention functions. Tensors are `(B, L, H, D)`, or packed `(tokens, H, D)`."""

from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit.compat._flash import flash_lse
from attnkit.compat.flash_attn import _extension, _private
from attnkit.compat.flash_attn._kvcache import flash_attn_with_kvcache as flash_attn_with_kvcache
from attnkit.compat.flash_attn._options import WindowSize, dropout_options, score_options
from attnkit.compat.flash_attn._weights import dense_weights, packed_weights
from attnkit.ops import checks
from attnkit.ops.dense import attention, varlen_attention

# Not public in flash-attn either, but other libraries import them.
flash_attn_gpu = _extension
_flash_attn_forward = _wrapped_flash_attn_forward = _private.forward
_flash_attn_backward = _wrapped_flash_attn_backward = _private.backward
_flash_attn_varlen_forward = _wrapped_flash_attn_varlen_forward = _private.varlen_forward
_flash_attn_varlen_backward = _wrapped_flash_attn_varlen_backward = _private.varlen_backward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The output, or with `return_attn_probs` `(out, lse (B,H,Lq), weights (B,H,Lq,Lk))`."""
    scores = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    dropout = dropout_options(dropout_p, return_attn_probs, q)
    result = attention(
        q,
        k,
        v,
        layout="blhd",
        deterministic=bool(deterministic) or None,
        return_lse=bool(return_attn_probs),
        **scores,
        **dropout,
    )
    if not return_attn_probs:
        return result
    return result[0], flash_lse(result[1]), dense_weights(q, k, scores, dropout)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """The same for packed sequences, with LSE `(H, tokens)`. `block_table` makes K and V pages."""
    scores = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if block_table is not None:
        form = q.device, checks.INDICES, "(sequences + 1,)", None
        lengths = checks.check_shaped("cu_seqlens_k", cu_seqlens_k, *form).diff()
        if not (checks.needs_gradient(q, k, v) or dropout_p or return_attn_probs):
            hints: dict[str, Any] = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
            return attnkit.paged_attention(
                q, k, v, block_table, lengths, cu_seqlens_q=cu_seqlens_q, **hints, **scores
            )
        k, v = _unpaged(k, block_table, lengths), _unpaged(v, block_table, lengths)
    dropout = dropout_options(dropout_p, return_attn_probs, q)
    options: dict[str, Any] = (
        scores
        | dropout
        | {"deterministic": bool(deterministic) or None, "return_lse": bool(return_attn_probs)}
    )
    offsets, bounds = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    result = varlen_attention(q, k, v, *offsets, *bounds, **options)
    if not return_attn_probs:
        return result
    return result[0], flash_lse(result[1]), packed_weights(q, k, offsets, bounds, scores, dropout)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `qkv (B, L, 3, H, D)`."""
    q, k, v = _unstack("qkv", qkv, "B", "L", "3")
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `kv (B, Lk, 2, Hk, D)`."""
    k, v = _unstack("kv", kv, "B", "L", "2")
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `qkv (tokens, 3, H, D)`."""
    q, k, v = _unstack("qkv", qkv, "tokens", "3")
    packed = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(
        *packed,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `kv (tokens, 2, Hk, D)`."""
    k, v = _unstack("kv", kv, "tokens", "2")
    packed = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash_attn_varlen_func(
        *packed,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def _unstack(name: str, stacked: Tensor, *axes: str) -> tuple[Tensor, ...]:
    if checks.check_tensor(name, stacked).dim() != len(axes) + 2 or stacked.shape[-3] != len(name):
        raise checks.bad(name, stacked, f"of shape ({', '.join(axes)}, H, D)")
    return stacked.unbind(-3)


def _unpaged(pages: Tensor, block_table: Tensor, lengths: Tensor) -> Tensor:
    """The sequences' tokens, packed: paged attention has neither dropout nor gradients."""
    sequences = torch.repeat_interleave(lengths)
    starts = lengths.cumsum(0) - lengths
    positions = torch.arange(len(sequences), device=pages.device) - starts[sequences]
    size = pages.shape[1]
    if len(positions) and positions.max() >= size * block_table.shape[1]:
        raise checks.bad("block_table", block_table, "wide enough for the longest sequence")
    numbers = block_table[sequences, positions // size]
    if ((numbers < 0) | (numbers >= len(pages))).any():
        raise checks.bad("block_table", block_table, f"of page numbers below {len(pages)}")
    return pages[numbers, positions % size]
