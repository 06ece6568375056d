"""FlashAttention-3's arguments as attnkit's dense, packed and paged calls."""

from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit import masks
from attnkit.compat.flash_attn._options import WindowSize, score_options
from attnkit.compat.flash_attn._passes import used_varlen_attention
from attnkit.compat.flash_attn.layers.rotary import rotate, table_rows
from attnkit.errors import InputError
from attnkit.ops import checks

Options = dict[str, Any]
Pair = tuple[Tensor | None, Tensor | None]


def options_of(
    q: Tensor,
    k: Tensor,
    qv: Tensor | None,
    descales: tuple[Tensor | None, ...],
    scale: float | None,
    causal: bool,
    window_size: WindowSize,
    chunk: int,
    softcap: float,
) -> Options:
    if scale is None and qv is not None:
        scale = (q.shape[-1] + qv.shape[-1]) ** -0.5
    options = score_options(scale, causal, window_size, softcap, None)
    if chunk:
        size = int(chunk) if isinstance(chunk, Tensor) else chunk
        options["mask"] = masks.chunks(checks.check_int("attention_chunk", size, 0))
    # FlashAttention-3 reads a descale only beside FP8.
    for name, x, descale in zip("qkv", (q, k, k), descales, strict=False):
        if descale is not None and checks.check_tensor(name, x).dtype.itemsize == 1:
            options[f"{name}_scale"] = descale
    return options


def unpaged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    offsets: Pair,
    bounds: tuple[Any, Any],
    used: Pair,
    leftpad: Tensor | None = None,
    **options: Any,
) -> Any:
    """Attention without a cache. Queries or keys without offsets are a batch, `(B, L, H, D)`."""
    tracked = [x for x in (q, k, v) if checks.needs_gradient(x)]
    if tracked and q.dtype.itemsize == 1:
        with torch.no_grad():
            result = unpaged(q, k, v, qv, offsets, bounds, used, leftpad, **options)
        if options.get("return_lse"):
            return _forward_only(result[0], *tracked), result[1]
        return _forward_only(result, *tracked)
    if qv is not None:
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    cu_q, cu_k = offsets
    if cu_q is cu_k is used[0] is used[1] is leftpad is None:
        return attnkit.attention(q, k, v, layout="blhd", **options)
    rows = q.shape[:2] if cu_q is None else None
    if cu_q is None:
        cu_q, bounds, q = _even_offsets("q", q), (q.shape[1], bounds[1]), q.flatten(0, 1)
    if cu_k is None:
        cu_k, bounds = _even_offsets("k", k), (bounds[0], k.shape[1])
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    result = used_varlen_attention(q, k, v, (cu_q, cu_k), bounds, used, leftpad, **options)
    if rows is None:
        return result
    if not options.get("return_lse"):
        return result.unflatten(0, rows)
    return result[0].unflatten(0, rows), result[1].unflatten(1, rows).transpose(0, 1)


class _ForwardOnly(torch.autograd.Function):
    """FlashAttention-3 takes FP8 inputs that require gradients, and fails only when asked."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise InputError("q, k and v are FP8, which has no backward pass")


_forward_only: Any = _ForwardOnly.apply


def paged(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    qv: Tensor | None,
    table: Tensor,
    lengths: Tensor,
    **options: Any,
) -> Any:
    if qv is None:
        return attnkit.paged_attention(q, k_pages, v_pages, table, lengths, **options)
    # That is MLA: the values are the keys' latent part.
    options = {name: value for name, value in options.items() if value is not None}
    options.pop("max_seqlen_q", None)
    if others := options.keys() - {"scale", "causal", "return_lse", "max_seqlen_k", "knobs"}:
        raise InputError(f"qv is given with {min(others)}; on a cache it takes only a plain decode")
    pairs = (qv, q), (v_pages, k_pages)
    return attnkit.mla_decode(*pairs, table, lengths, value_dim=qv.shape[-1], **options)


def append(
    q: Tensor,
    new: tuple[Tensor, Tensor],
    pages: tuple[Tensor, Tensor],
    table: Tensor,
    lengths: Tensor,
    offsets: Pair,
    rotary: tuple[Tensor, Tensor, Tensor, bool] | None,
    ordered: bool,
) -> tuple[Tensor, Tensor]:
    """Stores the new tokens behind `lengths`. Returns the rotated queries and the new lengths.

    Args:
        offsets: those of the queries and of the new tokens, where they are packed.
        rotary: `cos`, `sin`, each sequence's first position, and whether pairs are interleaved.
        ordered: whether the queries' positions advance, as under causality, a window or chunks.
    """
    sequences, steps, counts = _places("k", new[0], offsets[1])
    k, v = (x.flatten(0, -3) for x in new)
    page_count, page_size = pages[0].shape[:2]
    positions = lengths[sequences] + steps
    columns = (positions // page_size).clamp(0, table.shape[1] - 1)
    numbers = table[sequences, columns].long()
    fits = (columns == positions // page_size) & (numbers >= 0)
    options: Options = {}
    if k.dtype.itemsize == 1:
        k, v = k.bfloat16(), v.bfloat16()
    if rotary is not None:
        cos, sin, firsts, interleaved = rotary
        turns = firsts[sequences] + steps
        fits &= (turns >= 0) & (turns < len(cos))
        own_cos, own_sin = table_rows(cos, sin, turns * (steps < counts[sequences]))
        options = {"cos": own_cos.float(), "sin": own_sin.float(), "interleaved": interleaved}
        q_sequences, q_steps, q_counts = _places("q", q, offsets[0])
        q_turns = (firsts[q_sequences] + q_steps * ordered) * (q_steps < q_counts[q_sequences])
        rows = rotate(q.flatten(0, -3), *table_rows(cos, sin, q_turns), interleaved)
        q = rows.view(q.shape)
    # A token without a place gets a slot past the pool, which `append_kv` reports.
    slots = torch.where(fits, numbers * page_size + positions % page_size, page_count * page_size)
    attnkit.append_kv(k, v, *pages, slots.masked_fill(steps >= counts[sequences], -1), **options)
    # Such a token's sequence gets the length -1. That is a bad index, which makes its output NaN.
    lost = (~fits & (steps < counts[sequences])).to(counts.dtype)
    lost = torch.zeros_like(counts).index_add_(0, sequences, lost)
    return q, (lengths + counts).masked_fill_(lost > 0, -1)


def _places(name: str, x: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's sequence and its place there, and each sequence's count of tokens."""
    offsets = _even_offsets(name, x) if offsets is None else offsets
    tokens = torch.arange(x.shape[:-2].numel(), device=x.device)
    sequences = torch.bucketize(tokens, offsets[1:-1].contiguous(), right=True)
    return sequences, tokens - offsets[sequences], offsets.diff()


def _even_offsets(name: str, x: Tensor) -> Tensor:
    if checks.check_tensor(name, x).dim() != 4:
        raise checks.bad(name, x, "of shape (B, L, H, D), or come with its offsets")
    return torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]
