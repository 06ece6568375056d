"""Which sequence, head and tile each program works on."""

from typing import NamedTuple

import triton.language as tl

from attnkit.backends.triton.dense.config import Config
from attnkit.backends.triton.dense.tiles import Place
from attnkit.backends.triton.faults import Offsets, offsets_fault, offsets_of
from attnkit.backends.triton.language import clamp, jit
from attnkit.dispatch.calls import ForwardCall
from attnkit.runtime import Recorder


class Batch(NamedTuple):
    """The sizes of a call. When it is packed, the lengths count all tokens."""

    sequences: int
    kv_heads: int
    group: int
    q_len: int
    kv_len: int
    offsets: Offsets
    end: tl.constexpr = 0


def batch_of(steps: Recorder, call: ForwardCall) -> Batch:
    sequences, heads, q_len, _ = call.q.shape
    _, kv_heads, kv_len, _ = call.k.shape
    offsets = None
    if call.cu_seqlens_q is not None and call.cu_seqlens_k is not None:
        sequences = call.cu_seqlens_q.shape[0] - 1
        offsets = offsets_of(steps, call.cu_seqlens_q, call.cu_seqlens_k, q_len, kv_len)
    return Batch._make((sequences, kv_heads, heads // kv_heads, q_len, kv_len, offsets, 0))


class Schedule(NamedTuple):
    """A grid of `batch_heads * slots` programs."""

    batch_heads: int
    """The heads of all batch entries. Query heads that share a tile count as one."""
    slots: int
    """The programs for each of them."""
    section: int
    """How many heads run together: enough to fill the GPU, and few enough to stay in its cache."""


def schedule_of(batch: Batch, config: Config, units: int) -> Schedule:
    sharing = 1 if config.holds_keys else -(-batch.group // config.pack)
    batch_heads = batch.kv_heads * sharing
    length = batch.kv_len if config.holds_keys else batch.q_len
    span = config.held // config.pack * (1 + config.paired)
    if batch.offsets is None:
        batch_heads, slots = batch_heads * batch.sequences, -(-length // span)
    else:
        slots = length // span + batch.sequences + 1
    return Schedule(
        batch_heads, slots, min(-(-2 * units // (slots * sharing)) * sharing, batch_heads)
    )


class Job(NamedTuple):
    sequence: tl.tensor
    rows: Place
    keys: Place
    kv_head: tl.tensor
    head: tl.tensor
    """The first of its query heads."""
    tile: tl.tensor
    partner: tl.tensor
    """Under the `paired` schedule, the second tile that the program takes."""
    turns: tl.tensor
    fault: tl.tensor
    """The word for a bad offset, or 0. All tokens then lie outside all sequences, and get NaN."""


class _Side(NamedTuple):
    """The packed rows or keys. After its `count` sequences comes one segment of unused tokens."""

    offsets: tl.tensor
    trusted: tl.tensor
    count: tl.tensor
    tokens: tl.tensor


@jit
def _boundary(side: _Side, index: tl.tensor) -> tl.tensor:
    """Where segment `index` starts."""
    offset = tl.load(side.offsets + index, side.trusted & (index <= side.count), 0)
    return tl.where(index > side.count, side.tokens, offset)


@jit
def _segment(side: _Side, index: tl.tensor) -> Place:
    start = _boundary(side, index)
    return Place(0, start, _boundary(side, index + 1) - start)


@jit
def _find_segment(side: _Side, slot: tl.tensor, span: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The segment that owns `slot`, and the slot's number within it.

    Segment `s` owns the slots from `start // span + s`. That is enough for any lengths, so the
    grid needs neither the offsets nor a bound that the caller may have got wrong.
    """
    low, high = 0, side.count + 1
    while high - low > 1:
        middle = (low + high) >> 1
        reached = _boundary(side, middle) // span + middle <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low, slot - (_boundary(side, low) // span + low)


@jit
def _packed_places(
    batch: Batch, trusted: tl.tensor, slot: tl.tensor, span: tl.constexpr, config: tl.constexpr
) -> tuple[tl.tensor, Place, Place, tl.tensor]:
    """The sequence that owns `slot`, its rows and keys, and the slot's number within it."""
    q = _Side(batch.offsets.q, trusted, batch.sequences, batch.q_len)
    k = _Side(batch.offsets.k, trusted, batch.sequences, batch.kv_len)
    sequence, slot = _find_segment(k if config.holds_keys else q, slot, span)
    rows, keys = _segment(q, sequence), _segment(k, sequence)
    # Tokens outside all sequences have nothing to walk over, and so get zeros.
    real = sequence < batch.sequences
    if config.holds_keys:
        rows = Place(0, rows.token, tl.where(real, rows.length, 0))
    else:
        keys = Place(0, keys.token, tl.where(real, keys.length, 0))
    return sequence, rows, keys, slot


@jit
def locate(batch: Batch, schedule: Schedule, config: tl.constexpr) -> Job:
    """This program's job. Within a section, the tiles that causality makes longest start first."""
    first = tl.program_id(0) // (schedule.section * schedule.slots) * schedule.section
    rank = tl.program_id(0) - first * schedule.slots
    section = tl.minimum(schedule.section, schedule.batch_heads - first)
    batch_head, slot = first + rank % section, rank // section
    if not config.holds_keys:
        slot = schedule.slots - 1 - slot
        sharing = (batch.group + config.pack - 1) // config.pack
        head = batch_head % sharing * config.pack
        batch_head = batch_head // sharing
    else:
        head = 0
    kv_head = batch_head % batch.kv_heads

    lines: tl.constexpr = config.held // config.pack
    span: tl.constexpr = lines * (1 + config.paired)
    if batch.offsets is None:
        sequence, tile, fault = batch_head // batch.kv_heads, slot, 0
        rows, keys = Place(sequence, 0, batch.q_len), Place(sequence, 0, batch.kv_len)
    else:
        fault = offsets_fault(batch.offsets, batch.sequences, batch.q_len, batch.kv_len)
        sequence, rows, keys, tile = _packed_places(batch, fault == 0, slot, span, config)
    tiles = ((keys.length if config.holds_keys else rows.length) + lines - 1) // lines
    partner = tiles - 1 - tile
    if config.paired:
        turns = clamp(partner - tile + 1, 0, 2)
    elif batch.offsets is not None:
        turns = (tile < tiles).to(tl.int32)
    else:
        turns = 1
    head += kv_head * batch.group
    return Job(sequence, rows, keys, kv_head, head, tile, partner, turns, fault)


class Held(NamedTuple):
    """The lines of one turn."""

    tile: tl.tensor
    index: tl.tensor
    head: tl.tensor
    """For rows their query head, which is a vector if heads are packed. For keys their KV head."""
    valid: tl.tensor


@jit
def held_lines(job: Job, batch: Batch, turn: tl.tensor, config: tl.constexpr) -> Held:
    tile = tl.where(turn == 0, job.tile, job.partner) if config.paired else job.tile
    line = tl.arange(0, config.held)
    index = tile * (config.held // config.pack) + line // config.pack
    if config.holds_keys:
        head, valid = job.kv_head, index < job.keys.length
    elif config.pack == 1:
        head, valid = job.head, index < job.rows.length
    else:
        head, last = job.head + line % config.pack, (job.kv_head + 1) * batch.group - 1
        head, valid = tl.minimum(head, last), (index < job.rows.length) & (head <= last)
    return Held(tile, index, head, valid)
