"""torch's `scaled_dot_product_attention`."""

import math
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.compat._hidden_rows import compact, show_hidden_rows
from attnkit.errors import InputError
from attnkit.ops import checks
from attnkit.ops.dense import attention

Tensors = tuple[Tensor, Tensor, Tensor, Tensor | None]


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
    """torch's function, computed by attnkit."""
    q_offset: int | None = 0
    if attn_mask is not None and type(attn_mask) is not Tensor and _is_causal_bias(attn_mask):
        q_offset = 0 if attn_mask.variant.name == "UPPER_LEFT" else None  # type: ignore[attr-defined]
        attn_mask, is_causal = None, True
    tensors, unfold = as_four_axes(query, key, value, attn_mask, is_causal, enable_gqa)
    out: Tensor = attention(
        *tensors,
        causal=is_causal,
        q_offset=q_offset,
        scale=scale,
        dropout_p=0.0 if dropout_p == 1 else dropout_p,
    )
    if dropout_p == 1:
        out = out * 0
    return out if unfold is None else unfold.apply(out)


class Unfold(NamedTuple):
    """Takes `(B, H, Lq, Dv)` back to the caller's leading axes."""

    sizes: list[int]
    order: list[int]
    """The caller's axis that each of `sizes` belongs to."""
    rank: int

    def apply(self, out: Tensor) -> Tensor:
        out = out.reshape(*self.sizes, *out.shape[2:])
        if self.order != sorted(self.order):
            out = out.movedim(list(range(len(self.order))), self.order).contiguous()
        return out.reshape(out.shape[out.dim() - self.rank :])


def as_four_axes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, gqa: bool
) -> tuple[Tensors, Unfold | None]:
    """The tensors for `attention` that give torch's result."""
    unfold = None
    if not _is_plain(query, key, value, gqa):
        (query, key, value, mask), unfold = _fold(query, key, value, mask, gqa)
    if isinstance(mask, Tensor) and mask.is_floating_point():
        full = (*query.shape[:3], key.shape[2])
        if checks.broadcasts(mask.shape, full) and mask.numel() and mask.device == query.device:
            query, mask = show_hidden_rows(query, mask, key.shape[2], causal)
    return (query, key, value, mask), unfold


def _is_causal_bias(mask: Tensor) -> bool:
    # Importing that module is slow, since it loads the compiler. If it is not imported yet, the
    # mask cannot be one of its objects.
    bias = sys.modules.get("torch.nn.attention.bias")
    return bias is not None and isinstance(mask, bias.CausalBias)


def _is_plain(query: Tensor, key: Tensor, value: Tensor, gqa: bool) -> bool:
    if not (type(query) is type(key) is type(value) is Tensor) or query.is_nested:
        return False
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) == 4:
        return False
    return bool(q[0] == k[0] == v[0] and k[1] == v[1] and (gqa or q[1] == k[1]))


def _fold(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gqa: bool
) -> tuple[Tensors, Unfold]:
    """The inputs with their leading axes folded into a batch and heads. The mask stays small."""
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

    order, split = list(range(len(batch) + 1)), len(batch)
    if mask is not None:
        full = (*batch, heads, q.shape[-2], k.shape[-2])
        if not checks.broadcasts(checks.check_tensor("attn_mask", mask).shape, full):
            raise checks.bad("attn_mask", mask, f"broadcastable to {full[-rank:]}")
        mask = compact(_with_rank(mask, q.dim()))
        varies = [size != 1 for size in mask.shape[:-2]]
        if any(varies[:-1]) and mask.shape[:-3] != batch:
            # The mask broadcasts along some leading axes and varies along others. To keep it
            # unexpanded, one kind is folded into the heads (the kind that the head axis is), and
            # the other into the batch.
            apart = [axis for axis in order if varies[axis] != varies[-1]]
            order, split = apart + [axis for axis in order if axis not in apart], len(apart)

    def joined(x: Tensor) -> Tensor:
        x = x.permute(*order, -2, -1)
        sizes = math.prod(x.shape[:split]), math.prod(x.shape[split:-2])
        return x.reshape(*sizes, *x.shape[-2:])

    def folded(x: Tensor, heads: int) -> Tensor:
        if x.shape[-3] not in (1, heads):
            x = x.repeat_interleave(heads // x.shape[-3], -3)
        return joined(x.expand(*batch, heads, -1, -1))

    tensors = folded(q, heads), folded(k, kv_heads), folded(v, kv_heads)
    sizes = [(*batch, heads)[axis] for axis in order]
    return (*tensors, None if mask is None else joined(mask)), Unfold(sizes, order, rank)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x[(None,) * (rank - x.dim())]
