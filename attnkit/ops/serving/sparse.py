"""Checks of `mla_decode`'s `indices`. Its kernels see each token as a sequence of one query."""

import math

import torch
from torch import Tensor

from attnkit.ops.checked import Checked, Feed
from attnkit.ops.checks import INDICES, bad, broadcasts, check_shaped, check_tensor
from attnkit.ops.options import to_int32
from attnkit.ops.serving.op import SECOND, merges

_OF_A_TABLE = ("block_table", "kv_lengths", "cu_seqlens_q", "window")


def refuse_without_indices(checked: Checked) -> None:
    for name in ("index_counts", "max_scores"):
        if checked.given[name] is not None:
            raise bad(name, checked.given[name], "None without indices")


def check_indices(checked: Checked, rows: tuple[int, ...]) -> None:
    """Feeds the indices as the table, and their counts as the lengths. `rows` is `q.shape[:-2]`."""
    given, feeds, tokens = checked.given, checked.feeds, math.prod(rows)
    for name in _OF_A_TABLE:
        if given[name] is not None:
            raise bad(name, given[name], "None beside indices, which alone say what a query sees")
    axes = "(B, Lq, topk)" if len(rows) == 2 else "(tokens, topk)"
    indices = check_shaped("indices", given["indices"], checked.device, INDICES, axes, *rows, None)
    topk = indices.shape[-1]
    ready = indices.dtype == torch.int32 and indices.stride(-1) == 1 and merges(indices[..., None])
    copy = None if ready else to_int32 if indices.dtype == torch.int64 else Tensor.contiguous
    feeds["block_table"] = checked.feed("indices", copy, lambda x: x.flatten(0, -2))
    feeds["kv_lengths"] = _counts_feed(checked, rows, topk)
    checked.batch = tokens
    checked.fields |= {"sparse": True, "max_seqlen_k": max(topk, 1)}
    checked.note(indices=True)


def _counts_feed(checked: Checked, rows: tuple[int, ...], topk: int) -> Feed:
    if checked.given["index_counts"] is None:
        tokens = math.prod(rows)
        return checked.feed("indices", lambda x: x.new_full((tokens,), topk, dtype=torch.int32))
    counts = check_tensor("index_counts", checked.given["index_counts"], checked.device, INDICES)
    if not broadcasts(counts.shape, rows):
        raise bad("index_counts", counts, f"broadcastable to {rows}, with one for each token")
    if counts.dtype == torch.int32 and counts.expand(rows).is_contiguous():
        return checked.feed("index_counts", view=lambda x: x.expand(rows).flatten())
    return checked.feed("index_counts", lambda x: to_int32(x.expand(rows)), Tensor.flatten)


def check_row_results(checked: Checked, rows: tuple[int, ...]) -> None:
    """Feeds the LSE and `max_scores`, which are both stored token by token."""
    shape = checked.batch, checked.heads, 1
    if "lse" in checked.feeds:
        checked.feeds["lse"] = Feed(SECOND, None, lambda lse: lse.mT.view(shape))
    if (given := checked.given["max_scores"]) is not None:
        dtype = torch.float64 if checked.dtype == torch.float64 else torch.float32
        like = checked.device, (dtype,), "q.shape[:-1]"
        scores = check_shaped("max_scores", given, *like, *rows, checked.heads)
        if not scores.is_contiguous():
            raise bad("max_scores", scores, "contiguous")
        checked.feeds["max_scores"] = checked.feed("max_scores", view=lambda x: x.view(shape))
        checked.note(max_scores=True)


def has_gaps(pool: Tensor) -> bool:
    """Whether the cache has gaps between pages, so that a slot's address needs a division."""
    pages, size = pool.shape[:2]
    return min(pages, size) > 1 and pool.stride(0) != size * pool.stride(1)
