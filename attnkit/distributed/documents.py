"""Packed documents and padding in a sequence that is shared out among ranks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from attnkit.dispatch.calls import ForwardCall
from attnkit.errors import InputError
from attnkit.ops import checks

Offsets = Tensor | Sequence[int] | Sequence[Sequence[int] | Tensor]
Documents = tuple[tuple[int, ...], ...]
"""Where the documents begin and the last one ends: for each row of the batch, or once for all."""


def read_documents(cu_seqlens: Offsets | None, shards: ForwardCall, ranks: int) -> Documents | None:
    """The checked offsets. A tensor on a GPU is waited for."""
    if cu_seqlens is None:
        return None
    batch, length = len(shards.q), shards.q.shape[2] * ranks
    if shards.q.shape[2] != shards.k.shape[2] or shards.q_offset:
        raise InputError("cu_seqlens needs as many keys as queries, and no q_offset")
    rows = _listed(cu_seqlens)
    if not any(isinstance(row, list) for row in rows):
        rows = [rows]
    elif len(rows) != batch:
        raise InputError(f"cu_seqlens has {len(rows)} rows; it must have one for each of {batch}")
    for row in rows:
        numbers = isinstance(row, list) and row and all(type(offset) is int for offset in row)
        if not numbers or any(a > b for a, b in pairwise([0, *row, length])):
            raise checks.bad("cu_seqlens", row, f"whole numbers that rise within 0 to {length}")
    documents = tuple(tuple(sorted(set(row))) for row in rows)
    return documents[:1] if all(row == documents[0] for row in documents) else documents


def _listed(offsets: Any) -> list[Any]:
    offsets = offsets.tolist() if hasattr(offsets, "tolist") else offsets
    if not isinstance(offsets, list | tuple):
        raise checks.bad("cu_seqlens", offsets, "a list or a tensor of offsets")
    return [x if isinstance(x, int | float) else _listed(x) for x in offsets]


def flat_offsets(documents: Documents, batch: int, length: int) -> tuple[list[int], ...]:
    """The flattened batch as sequences: `cu_seqlens_q`, `cu_seqlens_k`, and each one's batch row.

    A run of padding becomes two sequences, one without keys and one without queries. So it attends
    to nothing, and nothing attends to it.
    """
    cu_q, cu_k, rows = [0], [0], []
    for row in range(batch):
        offsets = documents[row if len(documents) > 1 else 0]
        spans = [(0, offsets[0], False), *((a, b, True) for a, b in pairwise(offsets))]
        for start, end, real in [*spans, (offsets[-1], length, False)]:
            if start < end:
                start, end = row * length + start, row * length + end
                cu_q += [end] if real else [end, end]
                cu_k += [end] if real else [start, end]
                rows += [row] if real else [row, row]
    return cu_q, cu_k, rows


def offsets_on(device: torch.device, numbers: Sequence[int]) -> Tensor:
    """The numbers as a tensor, without waiting for the GPU."""
    return torch.tensor(numbers, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
