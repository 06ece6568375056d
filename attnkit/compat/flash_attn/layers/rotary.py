"""Rotary embedding."""

import torch
from torch import Tensor

from attnkit.compat.flash_attn._options import is_checked
from attnkit.errors import InputError
from attnkit.ops import checks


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
    out = rotate(x, *table_rows(cos, sin, positions), interleaved)
    return x.copy_(out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb


def table_rows(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The tables' rows at `positions`. On a GPU a position outside them takes the nearest row."""
    if cos.dim() != 2 or sin.shape != cos.shape:
        raise InputError(
            f"cos is {checks.shown(cos)} and sin is {checks.shown(sin)}; both must be of one "
            "shape, (positions, rotary dim / 2)"
        )
    inside = positions.clamp(0, len(cos) - 1)
    if is_checked(positions) and not torch.equal(inside, positions):
        raise checks.bad("cos", cos, f"of at least {int(positions.max()) + 1} positions, from 0")
    return cos[inside], sin[inside]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`x (..., H, D)` rotated by `cos` and `sin` `(..., r/2)`, in at least float32."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise InputError(f"cos rotates {width} channels; the head dim is only {x.shape[-1]}")
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos.unsqueeze(-2).to(wide), sin.unsqueeze(-2).to(wide)
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    a, b = torch.unflatten(x[..., :width], -1, pairs).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2).to(x.dtype)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)
