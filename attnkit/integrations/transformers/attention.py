"""The attention function that transformers' models call."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.utils.import_utils import is_tracing

from attnkit.errors import InputError
from attnkit.integrations.transformers.batching import STEP_TENSORS, attend_to_step
from attnkit.integrations.transformers.families import is_stray, selects_by_mask
from attnkit.integrations.transformers.lazy_mask import built, pattern_of
from attnkit.integrations.transformers.packing import unmasked_offsets
from attnkit.integrations.transformers.pattern import MaskFunction, Pattern, is_long
from attnkit.ops import checks
from attnkit.ops.dense import attention, varlen_attention
from attnkit.ops.numbers import draw_seed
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
        *STEP_TENSORS,
    }
)

_longest_of = WeakIdKeyDictionary()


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
    selection, row_sinks = _own_arguments(module, attention_mask, kwargs)
    (batch, _, q_len, _), kv_len = query.shape, key.shape[2]
    if batch == 1 and key.shape[0] > 1:
        query = query.expand(key.shape[0], -1, -1, -1)

    # A mask includes causality. Without a mask, a single query is the newest token and sees all
    # keys. Several queries use the top-left diagonal, because a static cache's prefill has more
    # keys than queries.
    mask, causal = attention_mask, False
    if mask is None and q_len > 1:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    options: dict[str, Any] = {"scale": scaling, "dropout_p": dropout}
    if softcap:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux
    if "write_index" in kwargs:
        if any(x is not None for x in (selection, row_sinks, position_bias)):
            raise InputError(
                f"{type(module).__name__} selects keys or adds a bias, which attnkit does not "
                "apply under continuous batching. Use generate"
            )
        kwargs |= {"cu_seq_lens_q": cu_seq_lens_q, "cu_seq_lens_k": cu_seq_lens_k}
        kwargs |= {"max_length_q": max_length_q, "max_length_k": max_length_k}
        del options["dropout_p"]
        return attend_to_step(module, query, key, value, kwargs, options), None

    offsets = None
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        offsets = _offsets(cu_seq_lens_q, cu_seq_lens_k, query.device)
    pattern = Pattern(causal=causal) if mask is None else pattern_of(mask)
    if offsets is None and pattern and q_len == kv_len:
        offsets = _offsets_of_positions(kwargs.get("position_ids"), pattern, query)
    quadratic = position_bias is not None or selection is not None or output_attentions
    if quadratic or (mask is not None and mask.shape != (batch, 1, q_len, kv_len)):
        pattern = None
    if pattern and not pattern.needs_function and row_sinks is None:
        bounds = max_length_q, max_length_k
        out = _with_pattern(query, key, value, pattern, offsets, bounds, options)
        if out is not None:
            return out, None

    documents = None
    if offsets is not None:
        optional = mask is not None and batch > 1
        documents, causal = _document_mask(query, key, *offsets, causal, optional), False
    visible: Any
    if (
        pattern is not None
        and (mask is None or pattern.function is not None)
        and is_long(q_len, kv_len)
    ):
        visible, options["q_offset"] = _mask_function(pattern, documents), pattern.q_offset
    else:
        visible = _mask_tensor(query, kv_len, mask, documents, selection, position_bias)
    if causal:
        options["causal"], options["q_offset"] = True, 0

    weights = None
    if output_attentions:
        if dropout:
            options["dropout_seed"] = draw_seed(query.device)
        weights = attention_weights(query, key, visible, **options)
    if row_sinks is None:
        out = attention(query, key, value, visible, **options)
    else:
        out, lse = attention(query, key, value, visible, return_lse=True, **options)
        kept = torch.sigmoid(lse[..., None] - row_sinks)
        out = (out * kept).to(out.dtype)
        weights = None if weights is None else (weights * kept).to(weights.dtype)
    return out.transpose(1, 2).contiguous(), weights


def _own_arguments(
    module: torch.nn.Module, mask: Tensor | None, keywords: dict[str, Any]
) -> tuple[Tensor | None, Tensor | None]:
    """Picks out a sparse model's `indices` and per-row `sinks` from the extra keywords.

    Any other tensor that could change the result raises `InputError`.
    """
    own = {
        name: value
        for name, value in keywords.items()
        if isinstance(value, Tensor) and name not in _BYSTANDERS
        if not is_stray(type(module), name)
    }
    if mask is not None and selects_by_mask(type(module)):
        own = {name: x for name, x in own.items() if name not in ("indices", "block_indices")}
    known = {"indices": 3, "sinks": 4}
    for name, value in own.items():
        if value.dim() != known.get(name):
            raise InputError(
                f"{type(module).__name__} passes {name}, {checks.shown(value)}, which attnkit "
                'does not know how to apply. Leave it out, or use attn_implementation="eager"'
            )
    return own.get("indices"), own.get("sinks")


def _offsets_of_positions(
    positions: Tensor | None, pattern: Pattern, query: Tensor
) -> tuple[Tensor, Tensor] | None:
    if positions is None or not pattern.causal or pattern.offsets is not None or is_tracing():
        return None
    if positions.shape != (len(query), query.shape[2]) or positions.is_floating_point():
        return None
    if positions.is_meta or is_tracing(positions):
        return None
    real = None if pattern.padding is None else pattern.padding[:, 0, 0].to(positions.device)
    offsets = unmasked_offsets(positions, real)
    return None if offsets is None else (offsets.to(query.device),) * 2


def _with_pattern(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    offsets: tuple[Tensor, Tensor] | None,
    bounds: tuple[Any, Any],
    options: dict[str, Any],
) -> Tensor | None:
    """The output, from attnkit's own arguments for causality, windows, padding and packing.

    None if those cannot express the pattern together with the caller's offsets.
    """
    options = options | {"causal": pattern.causal, "window": pattern.window}
    batch, _, q_len, _ = query.shape
    if offsets is not None and pattern.padding is not None:
        if batch == 1 or is_tracing() or offsets[0][-1] == batch * q_len:
            return None
        # These offsets skip the batch's padding, so they only repeat what the padding mask says.
        offsets = None
    if pattern.offsets is not None and (offsets is None or not pattern.only_documents):
        if offsets is not None and (is_tracing() or not pattern.implies(*offsets)):
            return None
        offsets, bounds = (pattern.offsets, pattern.offsets), (pattern.longest, pattern.longest)
    if offsets is None:
        out: Tensor = attention(
            query, key, value, pattern.padding, q_offset=pattern.q_offset, **options
        )
        return out.transpose(1, 2).contiguous()
    if pattern.q_offset:
        return None
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    pairs = zip(bounds, offsets, strict=True)
    longest_q, longest_k = (_longest(cu) if bound is None else bound for bound, cu in pairs)
    packed = varlen_attention(q, k, v, *offsets, longest_q, longest_k, **options)
    return torch.unflatten(packed, 0, (-1, q_len))


def _longest(offsets: Tensor) -> int | None:
    """The longest sequence, as a hint for choosing a kernel.

    Reading it waits for the GPU, so it is cached for all the layers that get the same offsets.
    """
    if is_tracing() or is_tracing(offsets) or len(offsets) < 2:
        return None
    if offsets not in _longest_of:
        _longest_of[offsets] = int(offsets.diff().max())
    return int(_longest_of[offsets])


def _mask_function(pattern: Pattern, documents: MaskFunction | None) -> MaskFunction | None:
    own, first_row = pattern.function, pattern.q_offset
    if own is None or documents is None:
        return documents if own is None else own
    return lambda b, h, i, j: own(b, h, i, j) & documents(b, h, i - first_row, j)


def _mask_tensor(
    query: Tensor,
    kv_len: int,
    mask: Tensor | None,
    documents: MaskFunction | None,
    selection: Tensor | None,
    position_bias: Tensor | None,
) -> Tensor | None:
    """One tensor with the effect of all that are given."""
    mask = None if mask is None else built(mask)
    if documents is not None:
        b, i, j = (
            torch.arange(n, device=query.device) for n in (len(query), query.shape[2], kv_len)
        )
        apart = documents(b.view(-1, 1, 1, 1), 0, i[:, None], j)
        mask = apart if mask is None else _combine(apart, mask)
    if selection is not None:
        selected = _selection_mask(selection, kv_len)
        mask = selected if mask is None else _combine(selected, mask)
    if position_bias is not None:
        mask = position_bias if mask is None else _combine(mask, position_bias)
    return mask


def _selection_mask(indices: Tensor, kv_len: int) -> Tensor:
    """`(B, 1, Lq, Lk)` from each query's keys, `(B, Lq, n)`. One out of range selects none."""
    columns = torch.where((indices >= 0) & (indices < kv_len), indices, kv_len).long()
    mask = indices.new_zeros(*indices.shape[:2], kv_len + 1, dtype=torch.bool)
    return mask.scatter(2, columns, True)[:, None, :, :kv_len]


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


def _document_mask(
    query: Tensor, key: Tensor, cu_q: Tensor, cu_k: Tensor, causal: bool, optional: bool
) -> MaskFunction:
    """A mask function that shows each row what `varlen_attention` would with these offsets.

    With `optional`, offsets that do not cover the whole batch are ignored. Those skip the batch's
    padding, and only repeat what the padding mask says.
    """

    def places(x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's document, and its place counted from that document's end."""
        batch, _, length, _ = x.shape
        tokens = torch.arange(batch * length, device=x.device).view(batch, length)
        documents = torch.bucketize(tokens, offsets[1:].contiguous(), right=True)
        return documents, tokens - offsets[(documents + 1).clamp(max=len(offsets) - 1)]

    (q_document, q_place), (k_document, k_place) = places(query, cu_q), places(key, cu_k)
    if optional:
        counts = cu_q[-1] == q_document.numel()
        q_document, k_document = q_document * counts, k_document * counts

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        same = q_document[b, i] == k_document[b, j]
        return same & (k_place[b, j] <= q_place[b, i]) if causal else same

    return visible
