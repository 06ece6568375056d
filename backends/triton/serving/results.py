"""Where results go: straight to the output, or in pieces to a workspace that a kernel merges."""

from typing import NamedTuple

import triton.language as tl

from attnkit.backends.triton.language import jit, kernel, narrow
from attnkit.backends.triton.launch import Strided
from attnkit.backends.triton.merge import merge_parts
from attnkit.backends.triton.serving.attend import value_channels
from attnkit.backends.triton.serving.memory import rows_at, store_rows
from attnkit.backends.triton.serving.work import Batch, Rows, tokens_and_heads

NOTE_FIELDS = tl.constexpr(5)


class Results(NamedTuple):
    out: Strided
    lse: tl.tensor
    end: tl.constexpr = 0


class Pieces(NamedTuple):
    """A workspace of slots, each the float32 output and LSE of a tile over some of its keys."""

    outs: Strided
    lses: tl.tensor
    rows: int
    """The rows in a slot: as many as a tile that is cut can have."""
    step: int
    """How many slots apart the pieces of one tile are."""
    notes: tl.tensor
    """What to merge: a number of pieces (0 for nothing), the first one's slot, and `Rows`."""
    end: tl.constexpr = 0


@jit
def _store_result(
    results: Results,
    batch: Batch,
    rows: Rows,
    lines: tl.tensor,
    channels: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    config: tl.constexpr,
) -> None:
    tokens, heads = tokens_and_heads(rows, lines, config)
    target, valid = results.out, lines < rows.size
    out = narrow(out, target.base.dtype.element_ty)
    store_rows(
        rows_at(target, heads, tokens), valid, target.channel, channels, config.value_dim, out
    )
    if results.lse is not None:
        line = (tokens // batch.q_len).to(tl.int64) * (batch.kv_heads * config.group) + heads
        tl.store(results.lse + line * batch.q_len + tokens % batch.q_len, lse, valid)


@jit
def store_piece(
    results: Results,
    pieces: Pieces,
    batch: Batch,
    rows: Rows,
    whole: tl.tensor,
    slot: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Writes a piece to its slot, or to the output if it is the `whole` of its tile."""
    lines, channels = tl.arange(0, config.rows), value_channels(config)
    if whole:
        _store_result(results, batch, rows, lines, channels, out, lse, config)
    else:
        places, valid = slot.to(tl.int64) * pieces.rows + lines, lines < rows.size
        starts = pieces.outs.base + places * config.value_dim
        store_rows(starts, valid, 1, channels, config.value_dim, out)
        tl.store(pieces.lses + places, lse, valid)


@jit
def clear_note(pieces: Pieces, note: tl.tensor) -> None:
    tl.store(pieces.notes + note.to(tl.int64) * NOTE_FIELDS, 0)


@jit
def write_note(
    pieces: Pieces, note: tl.tensor, count: tl.tensor, slot: tl.tensor, rows: Rows
) -> None:
    fields = (count, slot, rows.kv_head, rows.first, rows.size)
    for field in tl.static_range(NOTE_FIELDS):
        tl.store(pieces.notes + note.to(tl.int64) * NOTE_FIELDS + field, fields[field])


@kernel
def merge_pieces(
    results: Results, pieces: Pieces, batch: Batch, width: tl.constexpr, config: tl.constexpr
) -> None:
    """One program for each row of each note."""
    note = pieces.notes + (tl.program_id(0) // pieces.rows).to(tl.int64) * NOTE_FIELDS
    line = tl.program_id(0) % pieces.rows
    count, slot = tl.load(note), tl.load(note + 1)
    rows = Rows(tl.load(note + 2), tl.load(note + 3), tl.load(note + 4))
    if (count > 1) & (line < rows.size):
        first, step = slot.to(tl.int64) * pieces.rows + line, pieces.step * pieces.rows
        dim: tl.constexpr = config.value_dim
        out, lse = merge_parts(pieces.outs.base, pieces.lses, first, step, count, dim, width)
        lines, channels = line + tl.arange(0, 1), tl.arange(0, width)
        _store_result(results, batch, rows, lines, channels, out[None, :], lse, config)
