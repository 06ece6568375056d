"""Causality, the window and the diagonal of one sequence, as a band of keys for each row."""

from collections.abc import Iterable
from itertools import pairwise, starmap
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.dispatch.calls import ForwardCall


class Band(NamedTuple):
    """Row `i` sees key `j` if `lowest <= j - i <= highest`."""

    rows: range
    """Those that see a key."""
    keys: range
    """Those that a row sees."""
    lowest: int
    highest: int

    @property
    def cuts_left(self) -> bool:
        """Whether some row misses the first key."""
        return self.rows[-1] + self.lowest > self.keys[0]

    @property
    def cuts_right(self) -> bool:
        return self.rows[0] + self.highest < self.keys[-1]

    @property
    def needs_no_bias(self) -> bool:
        """Whether every row sees every key, or torch's top-left causal flag says which."""
        top_left = self.rows[0] + self.highest == self.keys[0]
        return not self.cuts_left and (top_left or not self.cuts_right)

    def of(self, rows: range) -> "Band":
        """The band of some of its rows."""
        first, stop = rows.start + self.lowest, rows.stop + self.highest
        keys = range(max(self.keys.start, first), min(self.keys.stop, stop))
        return Band(rows, keys, self.lowest, self.highest)

    def inside(self, device: torch.device) -> Tensor | None:
        """`(1, 1, rows, keys)`, True for a visible pair. None if all are."""
        if not (self.cuts_left or self.cuts_right):
            return None
        rows, keys, diagonal = len(self.rows), len(self.keys), self.rows.start - self.keys.start
        inside = torch.ones(1, 1, rows, keys, dtype=torch.bool, device=device)
        inside.tril_(min(self.highest + diagonal, keys))
        return inside.triu_(max(self.lowest + diagonal, -rows))


def band_of(call: ForwardCall, rows: range, keys: range) -> Band | None:
    """For the sequence that has these rows and keys of the call. None if no row sees a key."""
    offset = len(keys) - len(rows) if call.q_offset is None else call.q_offset
    offset += keys.start - rows.start
    left, right = call.reach
    lowest, highest = offset - left, offset + right
    rows = range(max(rows.start, keys.start - highest), min(rows.stop, keys.stop - lowest))
    return Band(rows, keys, lowest, highest).of(rows) if rows and keys else None


def sequences_of(call: ForwardCall) -> Iterable[tuple[range, range]]:
    """Each sequence's rows and keys. For a packed call this reads the offsets on the host."""
    if call.cu_seqlens_q is None or call.cu_seqlens_k is None:
        return [(range(call.q.shape[2]), range(call.k.shape[2]))]
    rows, keys = (
        starmap(range, pairwise(x.tolist())) for x in (call.cu_seqlens_q, call.cu_seqlens_k)
    )
    return zip(rows, keys, strict=True)


def dense_band(call: ForwardCall) -> Band | None:
    return band_of(call, range(call.q.shape[2]), range(call.k.shape[2]))
