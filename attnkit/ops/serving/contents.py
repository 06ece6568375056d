"""Checks of the numbers inside lengths, tables and slots. On a GPU they have to wait for it."""

import torch
from torch import Tensor

from attnkit.errors import InputError


def _require(name: str, values: Tensor, good: Tensor, need: str) -> None:
    if not good.all():
        index = tuple((~good).nonzero()[0].tolist())
        place = ", ".join(map(str, index))
        raise InputError(f"{name}[{place}] is {values[index].item()}; it must be {need}")


def check_table(table: Tensor, lengths: Tensor, starts: Tensor | None, pages: Tensor) -> None:
    """Every key must lie in a real page. Entries of the table that hold no key may be anything."""
    page_count, page_size = pages.shape[:2]
    width = table.shape[1]
    lengths = lengths.long()
    _require(
        "kv_lengths",
        lengths,
        (lengths >= 0) & (lengths <= width * page_size),
        f"from 0 to {width * page_size}, which the table's {width} pages of {page_size} hold",
    )
    if starts is None:
        starts = torch.zeros_like(lengths)
    _require("kv_starts", starts, (starts >= 0) & (starts <= lengths), "from 0 to its kv_lengths")
    first_slots = torch.arange(width, device=table.device) * page_size
    used = first_slots.maximum(starts[:, None]) < lengths[:, None].minimum(first_slots + page_size)
    real = (table >= 0) & (table < page_count)
    _require("block_table", table, real | ~used, f"one of the {page_count} pages, as it holds keys")


def check_bias_covers(qq_bias: Tensor, cu_seqlens_q: Tensor) -> None:
    longest = int(cu_seqlens_q.diff().max()) if len(cu_seqlens_q) > 1 else 0
    if longest > len(qq_bias):
        raise InputError(
            f"qq_bias has shape {tuple(qq_bias.shape)}; it must cover the {longest} queries of"
            " the longest sequence"
        )


def check_slots(slots: Tensor, pages: Tensor) -> None:
    capacity = pages.shape[0] * pages.shape[1]
    skip = "or negative to skip the token"
    _require("slots", slots, slots.long() < capacity, f"below the pool's {capacity} slots, {skip}")
    _, inverse, counts = slots.unique(return_inverse=True, return_counts=True)
    _require("slots", slots, (slots < 0) | (counts[inverse] == 1), f"used by one token, {skip}")
