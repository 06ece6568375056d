"""One dense problem cut into tiles, and the scores of each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.backends.common.band import sequences_of
from attnkit.backends.common.dropout import kept, line_hashes
from attnkit.backends.common.masks import HIGHEST_HIDING, hidden_by, mask_tile
from attnkit.backends.reference.functions import Pairs
from attnkit.backends.reference.key_runs import CELL, KeyRuns
from attnkit.backends.reference.vectorised import all_and_any, hide_
from attnkit.dispatch.calls import ForwardCall

# Scores in one tile. They bound the memory; a GPU needs more of them to hide its launches.
_CPU_TILE, _GPU_TILE = 2**19, 2**25
_LEAST_SIDE, _MOST_ROWS = 64, 1024
# A CPU takes as many batch entries at a time as leave room for tiles with this side.
_GOOD_SIDE = 256
_FOR_EACH_SEQUENCE = ("alibi_slopes", "q_scale", "k_scale", "v_scale")


def _part(tensor: Tensor, axis: int, span: range) -> Tensor:
    return tensor.narrow(axis, span.start, len(span))


def _chunks(start: int, stop: int, size: int) -> Iterator[range]:
    return (range(first, min(first + size, stop)) for first in range(start, stop, size))


def _may_hide(mask: Tensor) -> bool:
    """False if the mask is known to hide nothing. For a bias on a CPU, its minimum shows that."""
    if mask.dtype == torch.bool or not mask.is_cpu:
        return True
    return not float(mask.amin()) > HIGHEST_HIDING[mask.dtype]


class Tile(NamedTuple):
    rows: range
    keys: range
    hidden: Tensor | None
    """By the band, the mask tensor or the mask function. It broadcasts to the scores."""
    pairs: Pairs | None
    """Given if the call has a `score_mod`."""

    def final_scores(self, scores: Tensor) -> Tensor:
        """After `score_mod`, with `-inf` where hidden. Without a `score_mod`, in place."""
        if self.pairs is not None:
            scores = self.pairs.modified(scores, self.hidden)
        return scores if self.hidden is None else hide_(scores, self.hidden)


class Tiles:
    """Some batch entries of a dense call, or one packed sequence, and where they lie."""

    def __init__(
        self,
        call: ForwardCall,
        reports_to: str | None,
        sequence: int = 0,
        row: int = 0,
        key: int = 0,
    ) -> None:
        self.call, self.reports_to = call, reports_to
        self.sequence, self.first_row, self.first_key = sequence, row, key
        self.first_batch = sequence if call.cu_seqlens_q is None else 0
        self.batch, self.heads, self.q_len, _ = call.q.shape
        _, self.kv_heads, self.kv_len, _ = call.k.shape
        self.dtype = torch.float64 if call.q.dtype == torch.float64 else torch.float32
        self.offset = self.kv_len - self.q_len if call.q_offset is None else call.q_offset
        # Row i sees key j if lowest <= j - i <= highest.
        right = 0 if call.causal else call.right
        self.lowest = -self.q_len if call.left is None else self.offset - call.left
        self.highest = self.kv_len if right is None else self.offset + right
        area = (_CPU_TILE if call.q.is_cpu else _GPU_TILE) // (self.batch * self.heads)
        self.tile_rows = min(max(math.isqrt(area) // 32 * 32, _LEAST_SIDE), _MOST_ROWS)
        self.runs = None
        if call.functions and call.functions.program.visible is not None and call.q.is_cpu:
            self.tile_rows = min(self.tile_rows, CELL)
            batches, lengths = range(sequence, sequence + self.batch), (self.q_len, self.kv_len)
            self.runs = KeyRuns(
                call.functions, batches, self.heads, lengths, self.offset, self.tile_rows
            )
        # With few rows a tile can have more keys, but the float32 copies of the keys count towards
        # its size too.
        height = max(min(self.tile_rows, self.q_len), call.k.shape[3] // 4)
        self.tile_keys = max(area // max(height, 1) // 32 * 32, _LEAST_SIDE)

    def row_tiles(self) -> Iterator[range]:
        return _chunks(0, self.q_len, self.tile_rows)

    def key_tiles(self, rows: range) -> Iterator[Tile]:
        """The tiles in which these rows may see a key. On a CPU, only those in which they do."""
        band = range(max(rows.start + self.lowest, 0), min(rows.stop + self.highest, self.kv_len))
        for run in [band] if self.runs is None else self.runs.within(rows, band):
            for keys in _chunks(run.start, run.stop, self.tile_keys):
                tile = self._tile(rows, keys)
                if tile.hidden is None or not tile.hidden.is_cpu:
                    yield tile
                    continue
                hides_all, hides_any = all_and_any(tile.hidden)
                if not hides_all:
                    yield tile if hides_any else tile._replace(hidden=None)

    def _tile(self, rows: range, keys: range) -> Tile:
        call, hidden = self.call, None
        least, most = keys.start - rows[-1], keys[-1] - rows.start
        if least < self.lowest or most > self.highest:
            diagonal = rows.start - keys.start
            inside = torch.ones(len(rows), len(keys), dtype=torch.bool, device=call.q.device)
            inside.triu_(max(self.lowest, least) + diagonal)
            hidden = ~inside.tril_(min(self.highest, most) + diagonal)
        if call.mask is not None and _may_hide(mask := mask_tile(call.mask, rows, keys)):
            masked = hidden_by(mask)
            hidden = masked if hidden is None else hidden | masked
        if call.functions is None:
            return Tile(rows, keys, hidden, None)
        batches = self._numbers(range(self.sequence, self.sequence + self.batch))
        lines = self._numbers(rows), self._numbers(keys)
        pairs = Pairs(call.functions, batches, self.heads, *lines, self.offset, self.reports_to)
        return Tile(rows, keys, pairs.hidden(hidden), pairs if pairs.program.score else None)

    def _numbers(self, span: range) -> Tensor:
        return torch.arange(span.start, span.stop, device=self.call.q.device)

    def _steps(self, rows: range, keys: range) -> Tensor:
        return self._numbers(keys) - self._numbers(rows)[:, None]

    def batch_of(self, tensor: Tensor) -> Tensor:
        """These batch entries of a tensor of the whole call, unless it broadcasts over them."""
        whole = tensor.shape[0] in (1, self.batch)
        return tensor if whole else tensor.narrow(0, self.first_batch, self.batch)

    def rows_of(self, tensor: Tensor, rows: range) -> Tensor:
        """These rows of a tensor that is shaped like the whole call's queries or LSE."""
        return self.batch_of(tensor).narrow(2, self.first_row + rows.start, len(rows))

    def keys_of(self, tensor: Tensor, keys: range) -> Tensor:
        return self.batch_of(tensor).narrow(2, self.first_key + keys.start, len(keys))

    def grouped(self, tile: Tensor) -> Tensor:
        """`(B, H, rows, n)` as `(B, Hk, group * rows, n)`, so that no key is repeated."""
        return tile.reshape(self.batch, self.kv_heads, -1, tile.shape[3])

    def ungrouped(self, tile: Tensor) -> Tensor:
        return tile.view(self.batch, self.heads, -1, tile.shape[3])

    def queries(self, rows: range) -> Tensor:
        return self._real(self.grouped(_part(self.call.q, 2, rows)), self.call.q_scale)

    def keys(self, keys: range) -> Tensor:
        return self._real(_part(self.call.k, 2, keys), self.call.k_scale)

    def values(self, keys: range) -> Tensor:
        return self._real(_part(self.call.v, 2, keys), self.call.v_scale)

    def _real(self, stored: Tensor, scale: Tensor | None) -> Tensor:
        tile = stored.to(self.dtype)
        return tile if scale is None else tile * scale[:, :, None, None]

    def capped_scores(self, q: Tensor, k: Tensor) -> Tensor:
        """`(B, H, rows, keys)` scores after scale and softcap."""
        scores = self.ungrouped(q @ k.mT)
        scale, cap = self.call.scale, self.call.softcap
        return scores.mul_(scale) if cap is None else scores.mul_(scale / cap).tanh_().mul_(cap)

    def add_biases(self, scores: Tensor, tile: Tile) -> Tensor:
        """Adds ALiBi and a float mask in place."""
        call = self.call
        if call.alibi_slopes is not None:
            distance = (
                self._steps(tile.rows, tile.keys).to(self.dtype) - float(self.offset)
            ).abs_()
            scores.addcmul_(call.alibi_slopes[:, :, None, None], distance, value=-1)
        if call.mask is not None:
            mask = mask_tile(call.mask, tile.rows, tile.keys)
            if call.mask_scale is not None:
                scores.addcmul_(mask.to(self.dtype), call.mask_scale[:, None, None])
            elif mask.dtype != torch.bool:
                scores.add_(mask)
        return scores

    def dropout(self, rows: range, keys: range) -> Tensor | None:
        """1 for each weight that dropout keeps, else 0. The caller divides by the share kept."""
        if self.call.seed is None:
            return None
        row_hash, key_hash = self._line_hashes
        pairs = kept(_part(row_hash, 2, rows), _part(key_hash, 3, keys), self.call.dropout_p)
        return pairs.to(self.dtype)

    @cached_property
    def _line_hashes(self) -> tuple[Tensor, Tensor]:
        assert self.call.seed is not None
        batches = range(self.sequence, self.sequence + self.batch)
        return line_hashes(
            self.call.seed, batches, self.heads, range(self.q_len), range(self.kv_len)
        )


def split(call: ForwardCall, *, reports: bool) -> Iterator[Tiles]:
    """The call as dense problems: runs of batch entries, or each packed sequence that has a row.

    With `reports`, an index outside a tensor that a function captured is noted as a fault.
    """
    if call.cu_seqlens_q is None or call.cu_seqlens_k is None:
        name = "attention" if reports else None
        batch, heads, q_len, _ = call.q.shape
        scores = heads * min(q_len, _GOOD_SIDE) * min(call.k.shape[2], _GOOD_SIDE)
        if not call.q.is_cpu or (count := max(_CPU_TILE // scores, 1)) >= batch:
            yield Tiles(call, name)
            return
        for entries in _chunks(0, batch, count):
            own = _entries(call, ("q", "k", "v", "mask", *_FOR_EACH_SEQUENCE), entries)
            yield Tiles(replace(call, **own), name, entries.start)
        return
    for index, (rows, keys) in enumerate(sequences_of(call)):
        if rows:
            own = _entries(call, _FOR_EACH_SEQUENCE, range(index, index + 1))
            q, k, v = _part(call.q, 2, rows), _part(call.k, 2, keys), _part(call.v, 2, keys)
            name = "varlen_attention" if reports else None
            yield Tiles(replace(call, q=q, k=k, v=v, **own), name, index, rows.start, keys.start)


def _entries(call: ForwardCall, names: Sequence[str], entries: range) -> dict[str, Any]:
    """These entries of the named tensors, less those that are absent or broadcast."""
    tensors = {name: getattr(call, name) for name in names}
    return {n: _part(x, 0, entries) for n, x in tensors.items() if x is not None and len(x) > 1}
