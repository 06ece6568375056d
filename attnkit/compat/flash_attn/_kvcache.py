"""`flash_attn_with_kvcache`."""

from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit.compat._flash import flash_lse
from attnkit.compat.flash_attn._options import WindowSize, is_checked, score_options, split_count
from attnkit.compat.flash_attn.layers.rotary import rotate, table_rows
from attnkit.errors import InputError
from attnkit.ops import checks
from attnkit.ops.dense import attention


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the cache at `cache_seqlens`, then attends to the cache.

    The cache is `(B, L, Hk, D)`, or pages with `block_table`. There is no backward pass.
    """
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        if checks.check_tensor(name, tensor).dim() != 4:
            raise checks.bad(name, tensor, "of shape (B, L, H, D)")
    _check_together(k, v, rotary_cos, rotary_sin, cache_seqlens)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"return_lse": return_softmax_lse, "knobs": split_count(num_splits)}
    table = _table(q, k_cache, cache_batch_idx, block_table)
    capacity = table.shape[1] * k_cache.shape[1]
    new = 0 if k is None else k.shape[1]
    given = capacity if cache_seqlens is None else cache_seqlens
    lengths = _lengths(given, capacity - new, q)

    if k is not None and v is not None:
        positions = lengths[:, None] + torch.arange(new, device=q.device)
        rotary: dict[str, Any] = {}
        if rotary_cos is not None and rotary_sin is not None:
            cos, sin = table_rows(rotary_cos, rotary_sin, positions.flatten())
            rotary = {"cos": cos, "sin": sin, "interleaved": rotary_interleaved}
            q_positions = lengths[:, None]
            if causal or options["window"]:
                q_positions = q_positions + torch.arange(q.shape[1], device=q.device)
            q = rotate(q, *table_rows(rotary_cos, rotary_sin, q_positions), rotary_interleaved)
        slots = _slots(table, k_cache.shape[1], positions)
        attnkit.append_kv(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots, **rotary)
        lengths = lengths + new

    rearranged = any(x is not None for x in (block_table, cache_batch_idx, cache_leftpad))
    if rearranged or isinstance(given, Tensor):
        result = attnkit.paged_attention(
            q, k_cache, v_cache, table, lengths, kv_starts=cache_leftpad, **options
        )
    else:
        used = slice(len(q)), slice(given + new)
        result = attention(q, k_cache[used], v_cache[used], layout="blhd", **options)
    return (result[0], flash_lse(result[1])) if return_softmax_lse else result


def _check_together(
    k: Tensor | None, v: Tensor | None, cos: Tensor | None, sin: Tensor | None, lengths: object
) -> None:
    if (k is None) != (v is None):
        raise InputError("only one of k and v is given; give both or neither")
    if (cos is None) != (sin is None):
        raise InputError("only one of rotary_cos and rotary_sin is given; give both or neither")
    if k is None and cos is not None:
        raise InputError("rotary_cos is given without k and v; rotation needs new keys")
    if k is not None and lengths is None:
        raise InputError("cache_seqlens is None; it must say where k and v are written")
    if k is not None and checks.check_tensor("k", k).dim() != 4:
        raise checks.bad("k", k, "of shape (B, new tokens, Hk, D)")


def _table(q: Tensor, cache: Tensor, rows: Tensor | None, block_table: Tensor | None) -> Tensor:
    """The block table. A cache without one is a pool with one page for each sequence."""
    if block_table is not None:
        if rows is not None:
            raise InputError("cache_batch_idx is given with block_table; index the table instead")
        checks.check_tensor("block_table", block_table, q.device, checks.INDICES)
        if block_table.dim() != 2 or len(block_table) != len(q):
            raise checks.bad("block_table", block_table, f"of shape (B, pages) with B = {len(q)}")
        return block_table
    if rows is None:
        if len(cache) < len(q):
            raise checks.bad("k_cache", cache, f"of q's batch size, {len(q)}")
        return torch.arange(len(q), dtype=torch.int32, device=q.device)[:, None]
    return _per_sequence("cache_batch_idx", rows, q)[:, None]


def _lengths(given: int | Tensor, most: int, q: Tensor) -> Tensor:
    needed = f"from 0 to {most}, which is the cache's room less the new tokens"
    if not isinstance(given, Tensor):
        if not 0 <= checks.check_int("cache_seqlens", given) <= most:
            raise checks.bad("cache_seqlens", given, needed)
        return torch.full((len(q),), given, dtype=torch.int32, device=q.device)
    lengths = _per_sequence("cache_seqlens", given, q)
    if is_checked(lengths) and ((lengths < 0) | (lengths > most)).any():
        raise checks.bad("cache_seqlens", lengths.tolist(), needed)
    return lengths


def _per_sequence(name: str, values: Tensor, q: Tensor) -> Tensor:
    if checks.check_tensor(name, values, q.device, checks.INDICES).shape != (len(q),):
        raise checks.bad(name, values, f"of shape (B,) = ({len(q)},)")
    return values


def _slots(table: Tensor, page_size: int, positions: Tensor) -> Tensor:
    """Where these positions lie. One past the room is skipped: it would land in another's page."""
    inside = positions.clamp(0, table.shape[1] * page_size - 1)
    pages = table.gather(1, inside // page_size)
    slots = torch.add(inside % page_size, pages, alpha=page_size)
    return slots.masked_fill_(inside != positions, -1).flatten()
