"""`flash_attn_with_kvcache`."""

import math
from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit.compat._flash import flash_lse
from attnkit.compat.flash_attn._options import WindowSize, score_options, split_count
from attnkit.compat.flash_attn.layers.rotary import rotate, table_rows
from attnkit.dispatch import faults, guard, indices
from attnkit.dispatch.calls import output_dtype
from attnkit.dispatch.faults import Entry
from attnkit.dispatch.indices import Rule
from attnkit.dispatch.serving_calls import PagedCall
from attnkit.errors import InputError
from attnkit.ops import checks
from attnkit.ops.dense import attention
from attnkit.ops.op import autocast
from attnkit.ops.operators import below_autograd, define, refuse_tracked
from attnkit.ops.tracing import is_intercepted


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
    _check_together(q.shape[0], k, v, rotary_cos, rotary_sin, cache_seqlens)
    lengths: tuple[Tensor | None, int | None]
    if isinstance(cache_seqlens, Tensor) or cache_seqlens is None:
        lengths = cache_seqlens, None
    else:
        lengths = None, checks.check_int("cache_seqlens", cache_seqlens)
    q, k, v = (x if x is None or x.dtype == k_cache.dtype else autocast(x) for x in (q, k, v))  # type: ignore[assignment]
    # A tracer gets one operator, so that the indices are checked when its graph runs.
    run: Any = torch.ops.attnkit.flash_attn_with_kvcache if is_intercepted() or q.is_meta else _run
    out, lse = run(
        *(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, *lengths, cache_batch_idx),
        *(cache_leftpad, block_table, softmax_scale, causal, window_size, softcap),
        *(rotary_interleaved, alibi_slopes, num_splits, return_softmax_lse),
    )
    return (out, lse) if return_softmax_lse else out


def _run(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    own_lengths: Tensor | None,
    shared_length: int | None,
    rows: Tensor | None,
    leftpad: Tensor | None,
    block_table: Tensor | None,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float | None,
    interleaved: bool,
    alibi_slopes: Tensor | None,
    num_splits: int,
    return_lse: bool,
) -> tuple[Tensor, Tensor]:
    faults.raise_noted(q.device)
    options = score_options(scale, causal, window_size, softcap, alibi_slopes)  # type: ignore[arg-type]
    options |= {"return_lse": return_lse, "knobs": split_count(num_splits)}
    table, (page_count, page_size) = _table(q, k_cache, rows, block_table), k_cache.shape[:2]
    new = 0 if k is None else k.shape[1]
    most = table.shape[1] * page_size - new
    # flash-attn gives all queries one position unless something depends on their order.
    q_steps = q.shape[1] if causal or options["window"] else 1
    most_rotated = None if cos is None else len(cos) - max(new, q_steps)
    if own_lengths is None:
        shared_length = most if shared_length is None else shared_length
        _check_shared_length(shared_length, most, most_rotated, cos)
        lengths, rules = q.new_full((len(q),), shared_length, dtype=torch.int32), []
    else:
        lengths = _per_sequence("cache_seqlens", own_lengths, q)
        rules = _length_rules(lengths, most, most_rotated)
    if rows is not None:
        outside = (rows < 0) | (rows >= page_count)
        rules.append(indices.rule(Entry.CACHE_BATCH_IDX, rows, outside, f"below {page_count}"))
    if new:
        positions = lengths[:, None] + torch.arange(new, device=q.device)
        columns = (positions // page_size).clamp_(0, table.shape[1] - 1)
        if block_table is not None:
            written = torch.zeros_like(table, dtype=torch.bool).scatter_(1, columns, True)
            outside = written & ((table < 0) | (table >= page_count))
            rules.append(indices.rule(Entry.BLOCK_TABLE, table, outside, f"below {page_count}"))

    # A sequence with a bad index writes nothing to the cache and attends to no key.
    bad, ends = None, lengths + new
    starts = None if leftpad is None else _per_sequence("cache_leftpad", leftpad, q)
    if faults.checks_now(q):
        for rule in rules:
            rule.enforce()
        _check_table(q, k_cache, table, ends, starts, options["window"])
    elif rules:
        bad = guard.bad_sequences(rules)
        ends.masked_fill_(bad, 0)
        starts = None if starts is None else starts.masked_fill(bad, 0)
        lengths = lengths if cos is None else lengths.masked_fill(bad, 0)

    if k is not None and v is not None and new:
        rotary: dict[str, Any] = {}
        if cos is not None and sin is not None:
            steps = lengths[:, None] + torch.arange(max(new, q_steps), device=q.device)
            cos, sin = table_rows(cos, sin, steps, checked=True)
            q = rotate(q, cos[:, :q_steps], sin[:, :q_steps], interleaved)
            cos, sin = cos[:, :new].flatten(0, 1), sin[:, :new].flatten(0, 1)
            rotary = {"cos": cos, "sin": sin, "interleaved": interleaved}
        slots = torch.add(positions % page_size, table.gather(1, columns), alpha=page_size)
        if bad is not None:
            slots.masked_fill_(bad[:, None], -1)
        tokens = k.flatten(0, 1), v.flatten(0, 1)
        attnkit.append_kv(*tokens, k_cache, v_cache, slots.flatten(), **rotary)

    if shared_length is None or any(x is not None for x in (block_table, rows, leftpad)):
        pool = k_cache, v_cache, table, ends
        result = attnkit.paged_attention(q, *pool, kv_starts=starts, **options)
    else:
        used = slice(len(q)), slice(shared_length + new)
        result = attention(q, k_cache[used], v_cache[used], layout="blhd", **options)
    out, lse = (result[0], flash_lse(result[1])) if return_lse else (result, _no_lse(q))
    if bad is not None:
        out.masked_fill_(bad[:, None, None, None], math.nan)
        if return_lse:
            lse.masked_fill_(bad[:, None, None], math.nan)
        # This comes last. Otherwise one of the calls above could find the report and raise it as an
        # earlier call's error.
        guard.report("flash_attn_with_kvcache", rules)
    return out, lse


def _no_lse(q: Tensor) -> Tensor:
    return q.new_empty(0, dtype=torch.float32)


def _shapes(q: Tensor, k_cache: Tensor, v_cache: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    (batch, rows, heads, _), dtype = q.shape, output_dtype(q)
    lse = q.new_empty(batch, heads, rows, dtype=torch.promote_types(dtype, torch.float32))
    out = q.new_empty(batch, rows, heads, v_cache.shape[3], dtype=dtype)
    return out, lse if others[-1] else _no_lse(q)


def _autograd(keys: Any, *arguments: Any) -> Any:
    refuse_tracked(list(signature(_run).parameters), arguments)
    return below_autograd(torch.ops.attnkit.flash_attn_with_kvcache.default, keys, arguments)


_SCHEMA = torch.library.infer_schema(_run, mutates_args=("k_cache", "v_cache"))
define("flash_attn_with_kvcache" + _SCHEMA, _run, _shapes, _autograd)


def _check_together(
    batch: int, k: Any, v: Any, cos: Tensor | None, sin: Tensor | None, lengths: object
) -> None:
    if (k is None) != (v is None):
        raise InputError("only one of k and v is given; give both or neither")
    if (cos is None) != (sin is None):
        raise InputError("only one of rotary_cos and rotary_sin is given; give both or neither")
    if k is None and cos is not None:
        raise InputError("rotary_cos is given without k and v; rotation needs new keys")
    if k is not None and lengths is None:
        raise InputError("cache_seqlens is None; it must say where k and v are written")
    for name, new in () if k is None else (("k", k), ("v", v)):
        if checks.check_tensor(name, new).dim() != 4 or new.shape[:2] != (batch, k.shape[1]):
            raise checks.bad(name, new, f"of shape (B, new tokens, Hk, D) with B = {batch}")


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


_ROOM = "from 0 to {}, which is the cache's room less the new tokens"


def _check_shared_length(length: int, most: int, most_rotated: int | None, cos: Any) -> None:
    if not 0 <= length <= most:
        raise checks.bad("cache_seqlens", length, _ROOM.format(most))
    if most_rotated is not None and length > most_rotated:
        needed = f"of at least {len(cos) + length - most_rotated} positions"
        raise checks.bad("rotary_cos", cos, needed)


def _length_rules(lengths: Tensor, most: int, most_rotated: int | None) -> list[Rule]:
    outside = (lengths < 0) | (lengths > most)
    rules = [indices.rule(Entry.CACHE_SEQLENS, lengths, outside, _ROOM.format(most))]
    if most_rotated is not None and most_rotated < most:
        needed = f"at most {most_rotated}, or the new tokens lie past the rotary tables"
        past = lengths > most_rotated
        rules.append(indices.rule(Entry.ROTARY_TABLES, lengths, past, needed, "cache_seqlens"))
    return rules


def _check_table(
    q: Tensor, cache: Tensor, table: Tensor, ends: Tensor, starts: Tensor | None, window: Any
) -> None:
    """Checks the block table now. `paged_attention` would do so only after the cache is written."""
    left = None if window is None else checks.check_window(window)[0]
    tensors = {"q": q, "out": q, "k_pages": cache, "v_pages": cache, "block_table": table}
    fields: dict[str, Any] = {"max_seqlen_q": q.shape[1], "max_seqlen_k": 0, **tensors}
    indices.check_now(PagedCall(**fields, left=left, kv_lengths=ends, kv_starts=starts, scale=1.0))


def _per_sequence(name: str, values: Tensor, q: Tensor) -> Tensor:
    if checks.check_tensor(name, values, q.device, checks.INDICES).shape != (len(q),):
        raise checks.bad(name, values, f"of shape (B,) = ({len(q)},)")
    return values
