"""The third result of `return_attn_probs`: the weights, negative where dropout dropped them."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import attnkit


@torch.no_grad()
def dense_weights(q: Tensor, k: Tensor, scores: dict[str, Any], dropout: dict[str, Any]) -> Tensor:
    """`(B, H, Lq, Lk)`."""
    return _signed(attnkit.attention_weights(q, k, layout="blhd", **scores), dropout)


@torch.no_grad()
def packed_weights(
    q: Tensor,
    k: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    scores: dict[str, Any],
    dropout: dict[str, Any],
) -> Tensor:
    """`(B, H, longest Lq, longest Lk)`, each sequence in its top-left corner."""
    queries, keys = (
        [x[None, start:stop] for start, stop in pairwise(offsets.tolist())]
        for x, offsets in ((q, cu_seqlens_q), (k, cu_seqlens_k))
    )
    rows, columns = (max((x.shape[1] for x in parts), default=0) for parts in (queries, keys))
    weights = q.new_zeros(len(queries), q.shape[1], rows, columns)
    slopes = scores["alibi_slopes"]
    for index, (query, key) in enumerate(zip(queries, keys, strict=True)):
        own = {} if slopes is None else {"alibi_slopes": slopes.expand(len(queries), -1)[index]}
        part = attnkit.attention_weights(query, key, layout="blhd", **scores | own)
        weights[index, :, : query.shape[1], : key.shape[1]] = part[0]
    return _signed(weights, dropout)


def _signed(weights: Tensor, dropout: dict[str, Any]) -> Tensor:
    if not dropout:
        return weights
    # Whether a weight is dropped depends on its place alone, so even weights show the pattern.
    batch, heads, rows, columns = weights.shape
    q, k = (torch.zeros(batch, heads, size, 1, device=weights.device) for size in (rows, columns))
    return torch.where(attnkit.attention_weights(q, k, **dropout) == 0, -weights, weights)
