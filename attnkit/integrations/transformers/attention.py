"""The attention function that transformers' models call."""

import math
from typing import Any

import torch
from torch import Tensor

from attnkit.errors import InputError
from attnkit.ops import checks
from attnkit.ops.dense import attention, varlen_attention
from attnkit.ops.request import draw_seed
from attnkit.ops.weights import attention_weights

# Models hand every keyword of their own call down to here. These do not bear on attention.
_BYSTANDERS = frozenset(
    {
        "cache_position",
        "labels",
        "logits_to_keep",
        "mm_token_type_ids",
        "num_items_in_batch",
        "position_ids",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
    }
)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | Tensor | None = None,
    max_length_k: int | Tensor | None = None,
    output_attentions: bool | None = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`(out (B,Lq,H,Dv), weights or None)` from `(B,H,L,D)` inputs."""
    for name, unknown in kwargs.items():
        if name not in _BYSTANDERS and isinstance(unknown, Tensor):
            raise InputError(
                f"{type(module).__name__} passes {name}, {checks.shown(unknown)}, which attnkit "
                'does not know how to apply. Leave it out, or use attn_implementation="eager"'
            )
    batch, _, q_len, _ = query.shape
    if batch == 1 and key.shape[0] > 1:
        query = query.expand(key.shape[0], -1, -1, -1)

    # A mask holds causality already. Without one, a single query is the newest token and sees
    # all keys, and several are top-left: a static cache's prefill has more keys than queries.
    mask, causal = attention_mask, False
    if mask is None and q_len > 1:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    options: dict[str, Any] = {"scale": scaling, "dropout_p": dropout}
    if softcap:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux

    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        cu_q, cu_k = _offsets(cu_seq_lens_q, cu_seq_lens_k, query.device)
        if mask is None and position_bias is None and not output_attentions:
            q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
            bounds = max_length_q, max_length_k
            packed = varlen_attention(q, k, v, cu_q, cu_k, *bounds, causal=causal, **options)
            return torch.unflatten(packed, 0, (-1, q_len)), None
        # transformers leaves packing out of a mask that it makes beside a cache.
        documents = _document_mask(query, key, cu_q, cu_k, causal)
        if mask is not None and batch > 1:
            # Offsets that leave out a batch's padding say nothing that its mask does not.
            documents |= cu_q[-1] != batch * q_len
        mask, causal = documents if mask is None else _combine(documents, mask), False
    if position_bias is not None:
        mask = position_bias if mask is None else _combine(mask, position_bias)
    if causal:
        options["causal"], options["q_offset"] = True, 0

    weights = None
    if output_attentions:
        if dropout:
            options["dropout_seed"] = draw_seed(query.device)
        weights = attention_weights(query, key, mask, **options)
    return attention(query, key, value, mask, **options).transpose(1, 2).contiguous(), weights


def _offsets(cu_q: object, cu_k: object, device: torch.device) -> tuple[Tensor, Tensor]:
    return (
        checks.check_tensor("cu_seq_lens_q", cu_q).to(device),
        checks.check_tensor("cu_seq_lens_k", cu_k).to(device),
    )


def _combine(mask: Tensor, other: Tensor) -> Tensor:
    """One mask with the effect of both. `other` is bool only if `mask` is."""
    if mask.dtype != torch.bool:
        return mask + other
    return mask & other if other.dtype == torch.bool else torch.where(mask, other, -math.inf)


def _document_mask(query: Tensor, key: Tensor, cu_q: Tensor, cu_k: Tensor, causal: bool) -> Tensor:
    """What `varlen_attention` would let each row see, as a `(B, 1, Lq, Lk)` mask."""

    def places(x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's document, and its place counted from that document's end."""
        batch, _, length, _ = x.shape
        tokens = torch.arange(batch * length, device=x.device).view(batch, 1, 1, length)
        documents = torch.bucketize(tokens, offsets[1:].contiguous(), right=True)
        return documents, tokens - offsets[(documents + 1).clamp(max=len(offsets) - 1)]

    (q_document, q_place), (k_document, k_place) = places(query, cu_q), places(key, cu_k)
    visible = q_document.mT == k_document
    if causal:
        visible &= k_place <= q_place.mT
    return visible
