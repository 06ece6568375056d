"""Head scatter (Ulysses): each rank trades its tokens of all heads for all tokens of some heads."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import Unpack

from attnkit.distributed.documents import (
    Documents,
    Offsets,
    flat_offsets,
    offsets_on,
    read_documents,
)
from attnkit.distributed.functions import Function, Origin
from attnkit.distributed.inputs import checked_shards
from attnkit.distributed.ranks import Ranks
from attnkit.distributed.shards import join, split
from attnkit.errors import InputError
from attnkit.ops import checks
from attnkit.ops.dense import attention, varlen_attention
from attnkit.ops.numbers import draw_seed
from attnkit.ops.request import Options


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | Function | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
    balanced: bool = True,
    layout: str = "bhld",
    check: bool = True,
    cu_seqlens: Offsets | None = None,
    **options: Unpack[Options],
) -> Any:
    """As `ring_attention`, for a number of ranks that divides the query heads.

    `mask` is that of the whole call, the same on every rank: a function, or also a tensor.
    """
    ranks = Ranks.of(group)
    arguments: dict[str, Any] = {
        "q": q,
        "k": k,
        "v": v,
        "mask": mask,
        "balanced": balanced,
        "layout": layout,
    }
    arguments.update(options)
    function, tensor = (mask, None) if callable(mask) else (None, mask)
    # A compiler traces the functions in the call itself.
    known = (options, function)
    if torch.compiler.is_compiling():
        known = ({**options, "score_mod": None}, None)
    with ranks.agreeing("ulysses_attention", arguments, check):
        checked, call = checked_shards("ulysses_attention", (q, k, v), layout, balanced, *known)
        documents = arguments["cu_seqlens"] = read_documents(cu_seqlens, call, ranks.size)
        if documents is not None and tensor is not None:
            raise InputError("cu_seqlens is given beside a mask tensor; make the mask a function")
        batch, heads, q_len, _ = call.q.shape
        if heads % ranks.size:
            raise InputError(
                f"q has {heads} heads; the {ranks.size} ranks must divide them, or use "
                "ring_attention"
            )
        full = (batch, heads, q_len * ranks.size, call.k.shape[2] * ranks.size)
        if tensor is not None and not (
            isinstance(tensor, Tensor) and checks.broadcasts(tensor.shape, full)
        ):
            needed = f"a function, or a tensor broadcastable to the whole call's {full}"
            raise checks.bad("mask", tensor, needed)

    def own_heads(x: Tensor, axis: int) -> Tensor:
        return x.tensor_split(ranks.size, axis)[ranks.rank]

    # Too few KV heads are repeated, no more than it takes for each rank to get whole ones.
    copies = ranks.size // math.gcd(call.k.shape[1], ranks.size)
    k, v = (x.repeat_interleave(copies, 1) if copies > 1 else x for x in (call.k, call.v))
    q, k, v = (_to_heads(x, ranks, balanced) for x in (call.q, k, v))
    if tensor is not None and tensor.dim() >= 3 and tensor.shape[-3] > 1:
        tensor = own_heads(tensor, -3)
    if call.alibi_slopes is not None:
        options["alibi_slopes"] = own_heads(call.alibi_slopes, 1)
    if call.sinks is not None:
        options["sinks"] = own_heads(call.sinks, 0)
    if call.dropout_p:
        # Ranks are often seeded alike, and their heads must not all drop the same weights.
        options["dropout_seed"] = draw_seed(q.device) + ranks.rank
    return_lse = checked.given["return_lse"]
    origin = Origin(head=ranks.rank * (heads // ranks.size))
    if documents is None:
        options["score_mod"] = origin.shifted(options.get("score_mod"))
        result = attention(
            q, k, v, origin.shifted(function) if tensor is None else tensor, **options
        )
    else:
        result = _within_documents(q, k, v, documents, origin, {**options, "mask": function})
    out = _to_tokens(result[0] if return_lse else result, ranks, balanced)
    if layout == "blhd":
        out = out.transpose(1, 2).contiguous()
    return (out, _to_tokens(result[1], ranks, balanced)) if return_lse else out


def _within_documents(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, origin: Origin, options: dict[str, Any]
) -> Any:
    """What `attention` gives with a mask of the documents, in one packed call."""
    batch, _, length, _ = q.shape
    cu_q, cu_k, rows = flat_offsets(documents, batch, length)
    if (slopes := options.get("alibi_slopes")) is not None:
        options["alibi_slopes"] = slopes.expand(batch, -1)[offsets_on(q.device, rows)]
    if options["mask"] is not None or options.get("score_mod") is not None:
        firsts = [start - row * length for start, row in zip(cu_k, rows, strict=False)]
        origin = Origin(offsets_on(q.device, rows), origin.head, offsets_on(q.device, firsts))
        options |= {name: origin.shifted(options.get(name)) for name in ("mask", "score_mod")}
    longest = max([0, *(end - start for start, end in pairwise(cu_q))])
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    offsets = offsets_on(q.device, cu_q), offsets_on(q.device, cu_k)
    result = varlen_attention(q, k, v, *offsets, longest, longest, **options)
    out, lse = result if isinstance(result, tuple) else (result, None)
    out = torch.unflatten(out, 0, (batch, length)).transpose(1, 2)
    return out if lse is None else (out, torch.unflatten(lse, 1, (batch, length)).transpose(0, 1))


def _to_heads(x: Tensor, ranks: Ranks, balanced: bool) -> Tensor:
    received = _all_to_all(torch.unflatten(x, 1, (ranks.size, -1)).movedim(1, 0), ranks)
    return join(received.unbind(), 2, balanced)


def _to_tokens(x: Tensor, ranks: Ranks, balanced: bool) -> Tensor:
    shards = torch.stack([split(x, 2, rank, ranks.size, balanced) for rank in range(ranks.size)])
    received = _all_to_all(shards, ranks)
    return received.movedim(0, 1).flatten(1, 2)


class _AllToAll(torch.autograd.Function):
    """Sends `x[r]` to rank `r`. Its backward pass is the same exchange."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        received = x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=ranks.group)
        # torch 2.11's compiler gives a zero gradient for a result that was written in place.
        return received.clone() if torch.compiler.is_compiling() else received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, ctx.ranks), None


_all_to_all: Callable[[Tensor, Ranks], Tensor] = _AllToAll.apply
