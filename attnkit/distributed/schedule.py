"""Which of a rank's queries meet which of another's keys, and which steps of the ring have work."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from attnkit.distributed.documents import Documents
from attnkit.distributed.shards import chunks_of

_ALL = slice(None)


@dataclass(frozen=True)
class Block:
    """Some of one rank's queries against some of one rank's keys."""

    rows: slice
    keys: slice
    q_offset: int | None
    batch: slice | int
    """One row of the batch where the block is packed."""
    first_key: int = 0
    """Its position in the whole sequence."""
    offsets: tuple[int, ...] = ()
    """For a packed block: its documents, which are the same among its rows and its keys."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """What every rank knows of a call, and so of each other's work."""

    ranks: int
    balanced: bool
    batch: int
    q_len: int
    """Of a shard, as is `kv_len`."""
    kv_len: int
    shift: int
    """The whole call's `q_offset`."""
    reach: tuple[float, float] | None
    """How far back and ahead a query sees. None if nothing depends on positions."""
    documents: Documents | None

    def blocks(self, rank: int, source: int) -> Iterator[Block]:
        """The blocks of `rank`'s queries against `source`'s keys in which some key is visible."""
        if self.reach is None and self.documents is None:
            yield Block(_ALL, _ALL, None, _ALL)
            return
        rows, keys = self.q_len // (1 + self.balanced), self.kv_len // (1 + self.balanced)
        for i, q_chunk in enumerate(chunks_of(rank, self.ranks, self.balanced)):
            for j, kv_chunk in enumerate(chunks_of(source, self.ranks, self.balanced)):
                queries = range(q_chunk * rows, (q_chunk + 1) * rows)
                others = range(kv_chunk * keys, (kv_chunk + 1) * keys)
                for batch, own, theirs, offsets in self._meetings(queries, others):
                    offset = self.shift + own.start - theirs.start
                    if self._sees(offset, len(own), len(theirs)):
                        yield Block(
                            _place(own, i * rows - queries.start),
                            _place(theirs, j * keys - others.start),
                            None if offsets else offset,
                            batch,
                            theirs.start,
                            offsets,
                        )

    def _meetings(
        self, queries: range, keys: range
    ) -> Iterator[tuple[slice | int, range, range, tuple[int, ...]]]:
        """The parts of two chunks that lie in the same documents."""
        if self.documents is None:
            yield _ALL, queries, keys, ()
            return
        for row, offsets in enumerate(self.documents):
            batch = slice(row, row + 1) if len(self.documents) > 1 else _ALL
            # The documents that reach into both chunks. Two different chunks share at most one.
            first = max(bisect_right(offsets, max(queries.start, keys.start)) - 1, 0)
            last = min(bisect_left(offsets, min(queries.stop, keys.stop)), len(offsets) - 1)
            if first >= last:
                continue
            own, theirs = (
                range(max(chunk.start, offsets[first]), min(chunk.stop, offsets[last]))
                for chunk in (queries, keys)
            )
            if last - first == 1:
                yield batch, own, theirs, ()
                continue
            inner = (0, *(offset - own.start for offset in offsets[first + 1 : last]), len(own))
            for index in range(self.batch)[batch]:
                yield index, own, theirs, inner

    def _sees(self, offset: int, rows: int, keys: int) -> bool:
        if self.reach is None:
            return rows > 0 and keys > 0
        left, right = self.reach
        return rows > 0 and keys > 0 and offset + rows + right > 0 and offset - left < keys


def _place(tokens: range, move: int) -> slice:
    return slice(tokens.start + move, tokens.stop + move)


@lru_cache(maxsize=16)
def busy_steps(schedule: Schedule) -> tuple[int, ...]:
    """The first step, and the others at which any rank has work. Step `s` is `s` ranks back."""
    ranks = range(schedule.ranks)

    def is_busy(step: int) -> bool:
        return any(any(schedule.blocks(rank, (rank - step) % len(ranks))) for rank in ranks)

    return 0, *filter(is_busy, ranks[1:])
