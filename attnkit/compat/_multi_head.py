"""torch's operator `_native_multi_head_attention`, around an attention call of ours."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from attnkit.compat._hidden_rows import compact

_KEY_PADDING = 1


def multi_head_attention(
    attend: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Tensor | None:
    """The projected output, or None to leave the call to torch.

    torch keeps the calls that want the weights, and the forms that none of its own modules use.
    """
    if need_weights or not query is key is value or query.dim() != 3:
        return None
    if query.is_nested:
        if mask is not None:
            return None
        sequences = query.unbind()
        lengths = [len(sequence) for sequence in sequences]
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        offsets = offsets.to(query.device, non_blocking=True)
        qkv = linear(torch.cat(sequences), qkv_weight, qkv_bias).unflatten(-1, (3, num_head, -1))
        bounds = {"max_seqlen_q": max(lengths), "max_seqlen_k": max(lengths)}
        out = attend((*qkv.unbind(1), offsets, offsets), **bounds)
        rows = linear(out.flatten(1), proj_weight, proj_bias)
        return torch.nested.as_nested_tensor(list(rows.split(lengths)))
    if mask is not None:
        if mask.dim() not in (2, 4) or mask_type is None:
            return None
        padding = mask.dim() == 2 and mask_type == _KEY_PADDING
        # To this operator any number but zero hides a key.
        mask = compact(mask[:, None, None] if padding else mask) == 0
    qkv = linear(query, qkv_weight, qkv_bias).unflatten(-1, (3, num_head, -1))
    out = attend((*qkv.unbind(2), mask), layout="blhd")
    return linear(out.flatten(2), proj_weight, proj_bias)
