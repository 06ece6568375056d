"""Paged attention on a CPU: each sequence's pages are gathered for torch's dense kernel."""

from typing import Any

from torch import Tensor

from attnkit.backends.common.operands import nothing_seen
from attnkit.backends.sdpa import cpu
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.serving_calls import PagedCall

is_enabled = cpu.is_enabled


def takes(call: PagedCall) -> bool:
    return True


def paged(call: PagedCall) -> None:
    ends, page_size = call.kv_lengths.tolist(), call.k_pages.shape[1]
    starts = [0] * len(ends) if call.kv_starts is None else call.kv_starts.tolist()
    offsets = [index * call.max_seqlen_q for index in range(len(ends) + 1)]
    offsets = offsets if call.cu_seqlens_q is None else call.cu_seqlens_q.tolist()
    q, out = call.q.transpose(0, 1)[None], call.out.transpose(0, 1)[None]
    band: dict[str, Any] = {"causal": call.causal, "left": call.left, "right": call.right}
    shared: dict[str, Any] = {
        "scale": call.scale,
        "needs_lse": call.lse is not None,
        "token_major": True,
    }
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        first, rows = offsets[index], offsets[index + 1] - offsets[index]
        if not rows:
            continue
        # The pages behind the window may hold anything.
        start = max(start, end - rows - call.reach[0])
        stop = -(-end // page_size) if end > start else 0
        pages = call.block_table[index, start // page_size : stop]
        slots = range(start % page_size, start % page_size + end - start)
        k, v = _gather(call.k_pages, pages, slots), _gather(call.v_pages, pages, slots)
        # A single row sees all the keys that were gathered.
        options = shared if rows == 1 else shared | band
        dense = ForwardCall(q=q.narrow(2, first, rows), k=k, v=v, **options)
        values, lse = cpu.forward(dense) if slots else nothing_seen(dense)
        out.narrow(2, first, rows).copy_(values)
        if call.lse is not None and lse is not None:
            packed = call.cu_seqlens_q is not None
            (call.lse[:, first : first + rows] if packed else call.lse[index]).copy_(lse[0])


def _gather(pool: Tensor, pages: Tensor, slots: range) -> Tensor:
    """`(1, Hk, keys, D)`: these slots of the pages, counted from the first page's start."""
    # A cache without pages has one long page for each sequence, which needs no copy.
    rows = pool[int(pages)] if len(pages) == 1 else pool.index_select(0, pages).flatten(0, 1)
    return rows[None, slots.start : slots.stop].transpose(1, 2)
