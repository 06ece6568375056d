"""Which sequence, head and tile each program works on."""

from typing import NamedTuple

import triton.language as tl

from attnkit.backends.triton.dense.config import Config
from attnkit.backends.triton.dense.tiles import Place
from attnkit.backends.triton.language import clamp, jit
from attnkit.dispatch.calls import ForwardCall


class Batch(NamedTuple):
    """The sizes of a call. When it is packed, the lengths count all tokens."""

    sequences: int
    kv_heads: int
    group: int
    q_len: int
    kv_len: int
    cu_seqlens_q: tl.tensor
    cu_seqlens_k: tl.tensor


def batch_of(call: ForwardCall) -> Batch:
    sequences, heads, q_len, _ = call.q.shape
    _, kv_heads, kv_len, _ = call.k.shape
    if call.cu_seqlens_q is not None:
        sequences = call.cu_seqlens_q.shape[0] - 1
    return Batch(
        sequences, kv_heads, heads // kv_heads, q_len, kv_len, call.cu_seqlens_q, call.cu_seqlens_k
    )


class Schedule(NamedTuple):
    """A grid of `lanes * slots` programs. A lane is a batch entry's head, or its pack of heads."""

    lanes: int
    slots: int
    cohort: int
    """How many lanes advance together: enough to fill the GPU, few enough to stay in its cache."""


def schedule_of(batch: Batch, config: Config, units: int) -> Schedule:
    sharing = 1 if config.holds_keys else -(-batch.group // config.pack)
    lanes = batch.kv_heads * sharing
    length = batch.kv_len if config.holds_keys else batch.q_len
    span = config.held // config.pack * (1 + config.paired)
    if batch.cu_seqlens_q is None:
        lanes, slots = lanes * batch.sequences, -(-length // span)
    else:
        slots = length // span + batch.sequences + 2
    return Schedule(lanes, slots, min(-(-2 * units // (slots * sharing)) * sharing, lanes))


class Job(NamedTuple):
    sequence: tl.tensor
    rows: Place
    keys: Place
    kv_head: tl.tensor
    head: tl.tensor
    """The first of its query heads."""
    tile: tl.tensor
    partner: tl.tensor
    """The tile of the second turn."""
    turns: tl.tensor


@jit
def _boundary(
    offsets: tl.tensor, index: tl.tensor, count: tl.tensor, tokens: tl.tensor
) -> tl.tensor:
    """Where segment `index` starts. Segments -1 and `count` lie outside all sequences."""
    offset = clamp(tl.load(offsets + clamp(index, 0, count)), 0, tokens)
    return tl.where(index < 0, 0, tl.where(index > count, tokens, offset))


@jit
def _segment(offsets: tl.tensor, index: tl.tensor, count: tl.tensor, tokens: tl.tensor) -> Place:
    start = _boundary(offsets, index, count, tokens)
    return Place(0, start, tl.maximum(_boundary(offsets, index + 1, count, tokens) - start, 0))


@jit
def _find_segment(
    offsets: tl.tensor, slot: tl.tensor, count: tl.tensor, tokens: tl.tensor, span: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The segment that owns `slot`, and the slot's number within it.

    Segment `s` owns the slots from `start // span + s + 1`. That is enough for any lengths, so the
    grid needs neither the offsets nor a bound that the caller may have got wrong.
    """
    low, high = -1, count + 1
    while high - low > 1:
        middle = (low + high) >> 1
        reached = _boundary(offsets, middle, count, tokens) // span + middle + 1 <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low, slot - (_boundary(offsets, low, count, tokens) // span + low + 1)


@jit
def _places(
    batch: Batch, entry: tl.tensor, slot: tl.tensor, span: tl.constexpr, holds_keys: tl.constexpr
) -> tuple[tl.tensor, Place, Place, tl.tensor]:
    if batch.cu_seqlens_q is None:
        rows, keys = Place(entry, 0, batch.q_len), Place(entry, 0, batch.kv_len)
    else:
        count = batch.sequences
        if holds_keys:
            entry, slot = _find_segment(batch.cu_seqlens_k, slot, count, batch.kv_len, span)
        else:
            entry, slot = _find_segment(batch.cu_seqlens_q, slot, count, batch.q_len, span)
        rows = _segment(batch.cu_seqlens_q, entry, count, batch.q_len)
        keys = _segment(batch.cu_seqlens_k, entry, count, batch.kv_len)
        # Tokens outside all sequences have nothing to walk over, and so get zeros.
        real = (entry >= 0) & (entry < count)
        if holds_keys:
            rows = Place(0, rows.token, tl.where(real, rows.length, 0))
        else:
            keys = Place(0, keys.token, tl.where(real, keys.length, 0))
    return entry, rows, keys, slot


@jit
def locate(batch: Batch, schedule: Schedule, config: tl.constexpr) -> Job:
    """This program's job. Within a cohort, the tiles that causality makes longest start first."""
    first = tl.program_id(0) // (schedule.cohort * schedule.slots) * schedule.cohort
    rank = tl.program_id(0) - first * schedule.slots
    cohort = tl.minimum(schedule.cohort, schedule.lanes - first)
    lane, slot = first + rank % cohort, rank // cohort
    if not config.holds_keys:
        slot = schedule.slots - 1 - slot
        sharing = (batch.group + config.pack - 1) // config.pack
        head = lane % sharing * config.pack
        lane = lane // sharing
    else:
        head = 0
    kv_head = lane % batch.kv_heads

    lines: tl.constexpr = config.held // config.pack
    span: tl.constexpr = lines * (1 + config.paired)
    sequence, rows, keys, tile = _places(
        batch, lane // batch.kv_heads, slot, span, config.holds_keys
    )
    tiles = ((keys.length if config.holds_keys else rows.length) + lines - 1) // lines
    partner = tiles - 1 - tile
    if config.paired:
        turns = clamp(partner - tile + 1, 0, 2)
    elif batch.cu_seqlens_q is not None:
        turns = (tile < tiles).to(tl.int32)
    else:
        turns = 1
    return Job(sequence, rows, keys, kv_head, kv_head * batch.group + head, tile, partner, turns)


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
