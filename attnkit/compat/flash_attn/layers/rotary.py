"""Rotary embedding."""

import math
from typing import Any

import torch
from torch import Tensor

from attnkit.compat.flash_attn._options import qkv_parts
from attnkit.dispatch import faults, guard, indices
from attnkit.errors import InputError
from attnkit.ops import checks
from attnkit.ops.tracing import LIBRARY

_ALL = slice(None)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first `r` channels of `x (B, L, H, D)` by `cos` and `sin`, `(positions, r/2)`.

    With `cu_seqlens`, `x` is packed `(tokens, H, D)`. Each sequence starts at `seqlen_offsets`.
    """
    if checks.check_tensor("x", x).dim() != (4 if cu_seqlens is None else 3):
        raise checks.bad("x", x, "(B, L, H, D), or with cu_seqlens (tokens, H, D)")
    positions = torch.arange(x.shape[-3], device=x.device)
    offsets = seqlen_offsets
    if cu_seqlens is not None:
        sequences = torch.bucketize(positions, cu_seqlens[1:-1].contiguous(), right=True)
        if isinstance(offsets, Tensor):
            offsets = offsets[sequences]
        positions = (positions - cu_seqlens[sequences] + offsets) * (positions < cu_seqlens[-1])
    elif isinstance(offsets, Tensor):
        positions = positions + offsets[:, None]
    elif 0 <= offsets <= len(cos) - len(positions):
        positions = positions + offsets
    else:
        raise checks.bad("cos", cos, f"of at least {offsets + len(positions)} positions")
    checked = cu_seqlens is None and not isinstance(offsets, Tensor)
    out = rotate(x, *table_rows(cos, sin, positions, checked=checked), interleaved)
    return _written(x, ..., out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb


def table_rows(
    cos: Tensor, sin: Tensor, positions: Tensor, *, checked: bool = False
) -> tuple[Tensor, Tensor]:
    """The tables' rows at `positions`, and NaN for a position outside them.

    That is a bad index, which is raised or noted here unless the caller has `checked` for it.
    """
    if cos.dim() != 2 or sin.shape != cos.shape:
        raise InputError(
            f"cos is {checks.shown(cos)} and sin is {checks.shown(sin)}; both must be of one "
            "shape, (positions, rotary dim / 2)"
        )
    if not len(cos) and positions.numel():
        raise checks.bad("cos", cos, "of at least 1 position")
    find = _outside if checked else torch.ops.attnkit.outside_rotary_tables
    outside = find(positions, len(cos))
    inside, outside = positions.masked_fill(outside, 0), outside[..., None]
    if cos.dtype.itemsize == 1:
        # FlashAttention-3's tables have the cache's dtype, and torch cannot fill an FP8 tensor.
        cos, sin = cos.float(), sin.float()
    return cos[inside].masked_fill(outside, math.nan), sin[inside].masked_fill(outside, math.nan)


def _outside(positions: Tensor, count: int) -> Tensor:
    return (positions < 0) | (positions >= count)


def _report_outside(positions: Tensor, count: int) -> Tensor:
    outside = _outside(positions, count)
    if not faults.checks_now(positions):
        rule = indices.rule(faults.Entry.POSITION, positions.flatten(), outside.flatten(), "")
        guard.report("rotary embedding", [rule])
    elif outside.any():
        position = int(positions[outside][0])
        raise InputError(
            f"cos has {count} positions, from 0, and a token is at position {position}"
        )
    return outside


# An operator, so that a compiled graph checks the positions each time it runs.
LIBRARY.define("outside_rotary_tables(Tensor positions, SymInt count) -> Tensor")
LIBRARY.impl("outside_rotary_tables", _report_outside, "CompositeExplicitAutograd")
torch.library.register_fake("attnkit::outside_rotary_tables", _outside, lib=LIBRARY)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`x (..., H, D)` rotated by `cos` and `sin` `(..., r/2)`, in at least float32."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise InputError(f"cos rotates {width} channels; the head dim is only {x.shape[-1]}")
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    cos, sin = cos.unsqueeze(-2).to(wide), sin.unsqueeze(-2).to(wide)
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    a, b = torch.unflatten(x[..., :width].to(wide), -1, pairs).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    if x.dtype.itemsize == 1:
        # FP8 values are scaled to fill their range, so a rotation can overflow it.
        turned = turned.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
    turned = turned.to(x.dtype)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair `(a, b)` of channels as `(-b, a)`."""
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    a, b = torch.unflatten(x, -1, pairs).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Rotates `x (B, L, H, D)` by `cos` and `sin`, `(L, r/2)` or `(B, L, r/2)`."""
    return rotate(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates the queries and keys of `(B, L, 3, H, D)` or `(B, L, H + 2 Hk, D)` in place."""
    q_index, k_index, _ = qkv_parts(qkv, num_heads_q)
    tables_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    for index, tables in ((q_index, (cos, sin)), (k_index, tables_k)):
        part = apply_rotary_emb(qkv[:, :, index], *tables, interleaved, False, seqlen_offsets)
        qkv = _written(qkv, (_ALL, _ALL, index), part)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates the keys of `(B, L, 2, H, D)` in place."""
    keys = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, False, seqlen_offsets)
    return _written(kv, (_ALL, _ALL, 0), keys)


def _written(x: Tensor, index: Any, value: Tensor) -> Tensor:
    """`x` with `value` at `index`, or a copy where autograd forbids the write, as for a leaf.

    flash-attn hides the write from autograd, so a program that trains must use the result anyway.
    """
    try:
        x[index] = value
    except RuntimeError:
        if not x.requires_grad:
            raise
        x = x.clone()
        x[index] = value
    return x


class RotaryEmbedding(torch.nn.Module):
    """Rotates `dim` channels, with tables that grow as needed. `scale_base` gives xPos.

    The attributes are flash-attn's, since models read them and subclasses rebuild the tables.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        old = self._cos_cached
        fits = old is not None and (old.device, old.dtype) == (device, dtype)
        if fits and seqlen <= self._seq_len_cached and not (self.training and old.is_inference()):
            return
        # `model.half()` rounds the buffer too coarsely for angles.
        exact = self.inv_freq.dtype == torch.float32
        rates = self.inv_freq.to(device) if exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        tables = torch.stack([(positions * rates).cos(), (positions * rates).sin()])
        if self.scale is not None and self.scale_base is not None:
            gain = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / gain).to(dtype)
            tables = tables * gain
        self._cos_cached, self._sin_cached = tables.to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`qkv` rotated, or with `kv` the pair. Offsets in a tensor need `max_seqlen`."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        if self._cos_cached is None:
            raise InputError("seqlen_offset is a tensor; give max_seqlen too, to size the tables")
        for_q = self._cos_cached, self._sin_cached
        for_k = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)
