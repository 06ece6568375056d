"""Cutting a paged call into tiles of queries, each with the keys that it has to visit.

A tile's shape depends on its own sequence alone, which makes the results batch invariant.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from attnkit.backends.reference.key_runs import KeyRuns
from attnkit.dispatch.indices import first_seen_keys
from attnkit.dispatch.serving_calls import PagedCall

_ROWS = 128
_KEYS = 1024


@dataclass(kw_only=True, slots=True)
class Tile:
    """Some queries of one sequence. Numbers that live on a GPU are tensors of one element."""

    sequence: Tensor
    rows: Tensor
    """The queries' indices within the sequence. They may run past `q_len`."""
    first_token: Tensor | int
    q_len: Tensor | int
    start: Tensor | int
    kv_len: Tensor | int
    first_seen: Tensor | int
    """No query sees a key before this one, so the pages there may hold anything."""
    key_runs: list[range]

    def key_chunks(self) -> Iterator[Tensor]:
        for run in self.key_runs:
            for first in run[::_KEYS]:
                yield torch.arange(first, min(first + _KEYS, run.stop), device=self.rows.device)


def tiles_of(call: PagedCall) -> Iterator[Tile]:
    """Tiles that cover every query of the call."""
    batch, device = len(call.kv_lengths), call.q.device
    if call.cu_seqlens_q is None:
        offsets = torch.arange(batch + 1, device=device) * call.max_seqlen_q
    else:
        offsets = call.cu_seqlens_q.long()
    ends = call.kv_lengths.long()
    starts = torch.zeros_like(ends) if call.kv_starts is None else call.kv_starts
    columns = [offsets[:-1], offsets.diff(), starts, ends - starts, first_seen_keys(call)]
    spans = torch.stack(columns, 1)
    return _exact_tiles(call, spans) if device.type == "cpu" else _blind_tiles(call, spans)


def _exact_tiles(call: PagedCall, spans: Tensor) -> Iterator[Tile]:
    left, right = call.reach
    for sequence, (first_token, q_len, start, kv_len, first_seen) in enumerate(spans.tolist()):
        offset, runs = kv_len - q_len, None
        if call.functions and call.functions.program.visible is not None:
            batches, heads = range(sequence, sequence + 1), call.q.shape[1]
            runs = KeyRuns(call.functions, batches, heads, (q_len, kv_len), offset, _ROWS)
        for row in range(0, q_len, _ROWS):
            stop = min(row + _ROWS, q_len)
            band = range(max(row + offset - left, 0), min(stop + offset + right, kv_len))
            keys = band if call.prefix_ranges is None else range(first_seen, kv_len)
            yield Tile(
                sequence=torch.tensor([sequence]),
                rows=torch.arange(row, stop),
                first_token=first_token,
                q_len=q_len,
                start=start,
                kv_len=kv_len,
                first_seen=first_seen,
                key_runs=[keys] if runs is None else list(runs.within(range(row, stop), keys)),
            )


def _blind_tiles(call: PagedCall, spans: Tensor) -> Iterator[Tile]:
    """Tiles for a GPU, where reading the lengths would wait.

    There are as many as any lengths could need, and each visits the whole block table.
    """
    batch, device = len(spans), spans.device
    if call.cu_seqlens_q is None:
        size = min(call.max_seqlen_q, _ROWS)
        count = batch * -(-call.max_seqlen_q // size)
    else:
        size = _ROWS
        count = len(call.q) // size + batch
    per_sequence = (spans[:, 1] + size - 1) // size
    ends = per_sequence.cumsum(0)
    tiles = torch.arange(count, device=device)
    sequences = torch.searchsorted(ends, tiles, right=True).clamp(max=batch - 1)
    first_rows = (tiles - (ends - per_sequence)[sequences]) * size
    for sequence, row in zip(sequences[:, None], first_rows, strict=True):
        first_token, q_len, start, kv_len, first_seen = spans[sequence].unbind(1)
        yield Tile(
            sequence=sequence,
            rows=row + torch.arange(size, device=device),
            first_token=first_token,
            q_len=q_len,
            start=start,
            kv_len=kv_len,
            first_seen=first_seen,
            key_runs=[range(-(-call.capacity // _KEYS) * _KEYS)],
        )
