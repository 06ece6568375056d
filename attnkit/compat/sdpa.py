"""torch's `scaled_dot_product_attention`."""

import math
import sys

import torch
from torch import Tensor

from attnkit.errors import InputError
from attnkit.ops import checks
from attnkit.ops.dense import attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's function, except that a row which a float mask hides wholly gives zeros."""
    q_offset: int | None = 0
    if attn_mask is not None and type(attn_mask) is not Tensor and _is_causal_bias(attn_mask):
        q_offset = 0 if attn_mask.variant.name == "UPPER_LEFT" else None  # type: ignore[attr-defined]
        attn_mask, is_causal = None, True
    leading = None
    if not _is_plain(query, key, value, enable_gqa):
        leading, query, key, value, attn_mask = _four_axes(query, key, value, attn_mask, enable_gqa)
    out: Tensor = attention(
        query,
        key,
        value,
        attn_mask,
        causal=is_causal,
        q_offset=q_offset,
        scale=scale,
        dropout_p=0.0 if dropout_p == 1 else dropout_p,
    )
    if dropout_p == 1:
        out = out * 0
    return out if leading is None else out.reshape(*leading, *out.shape[2:])


def _is_causal_bias(mask: Tensor) -> bool:
    # Importing that module loads the compiler, and whoever has such a mask has imported it.
    bias = sys.modules.get("torch.nn.attention.bias")
    return bias is not None and isinstance(mask, bias.CausalBias)


def _is_plain(query: Tensor, key: Tensor, value: Tensor, gqa: bool) -> bool:
    if not (type(query) is type(key) is type(value) is Tensor) or query.is_nested:
        return False
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) == 4:
        return False
    return bool(q[0] == k[0] == v[0] and k[1] == v[1] and (gqa or q[1] == k[1]))


def _four_axes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gqa: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor, Tensor | None]:
    """The output's leading axes, and the inputs with all of those but the last as one batch."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if checks.check_tensor(name, tensor).dim() < 2:
            raise checks.bad(name, tensor, "of shape (..., L, D)")
    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (_with_rank(x, max(rank, 4)) for x in (query, key, value))
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        heads = q.shape[-3]
        if not gqa:
            (heads,) = torch.broadcast_shapes((heads,), (k.shape[-3],), (v.shape[-3],))
    except RuntimeError as error:
        raise InputError(
            f"query, key and value have shapes {tuple(query.shape)}, {tuple(key.shape)} and "
            f"{tuple(value.shape)}; their leading axes must broadcast (for fewer KV heads, pass "
            "enable_gqa=True)"
        ) from error
    kv_heads = math.lcm(k.shape[-3], v.shape[-3])

    def folded(x: Tensor, heads: int) -> Tensor:
        if x.shape[-3] not in (1, heads):
            x = x.repeat_interleave(heads // x.shape[-3], -3)
        return x.expand(*batch, heads, -1, -1).flatten(0, -4)

    if mask is not None:
        full = (*batch, heads, q.shape[-2], k.shape[-2])
        if not checks.broadcasts(checks.check_tensor("attn_mask", mask).shape, full):
            raise checks.bad("attn_mask", mask, f"broadcastable to {full[-rank:]}")
        mask = _with_rank(mask, q.dim())
        shared = all(size == 1 for size in mask.shape[:-3])
        mask = mask.flatten(0, -4) if shared else folded(mask, mask.shape[-3])
    leading = (*batch, heads)[len(batch) + 3 - rank :]
    return leading, folded(q, heads), folded(k, kv_heads), folded(v, kv_heads), mask


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x[(None,) * (rank - x.dim())]
