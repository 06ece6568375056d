"""The host's half of csrc/cuda/serving/schedules.cuh. It knows bounds, and never reads a length."""

from functools import lru_cache
from typing import NamedTuple

from attnkit.backends.common.sizes import ceil_div
from attnkit.backends.cuda.serving.arguments import Sequences, capacity
from attnkit.backends.cuda.serving.layouts import Layout
from attnkit.dispatch.serving_calls import PagedCall

# Batch-invariant cuts. They fix the order of a sequence's sums, so no policy may change them.
_PIECE_KEYS = 512
"""For each 128 channels of the values, so that a piece reads far more than it writes."""
_MOST_PIECES = 32
_LONGEST_CUT = 4

_IDLE_SHARE = 1 / 16
"""Of the blocks that could run: what may stay unused for the sake of even cuts."""
_LEAST_FILLED = 3 / 4
"""The share of the compute units that must get a block, if none is to get two."""


class SplitPlan(NamedTuple):
    """How one call's work goes to blocks."""

    items: int
    """Blocks take them from a counter if there are more than `blocks`."""
    blocks: int
    fields: tuple[int, ...]
    """Those of `Schedule`, after the counter."""
    merge_tasks: int
    """0 if no job is ever cut."""
    slots: int
    queries: int
    """The most that a sequence which is cut may have."""
    likely_pieces: int


@lru_cache(maxsize=256)
def _columns(jobs: int, resident: int) -> int:
    """How many of a sequence's `jobs`, which read the same pages, should run side by side."""
    return next(
        columns
        for columns in range(min(jobs, resident), 0, -1)
        if jobs % columns == 0 and resident % columns <= resident * _IDLE_SHARE
    )


def _streams(jobs: int, most: int) -> int:
    """Up to `most`. A multiple or a divisor of `jobs` cuts an even batch in the fewest places."""
    even = most // jobs * jobs or ceil_div(jobs, ceil_div(jobs, most))
    return even if most - even <= most * _IDLE_SHARE else most


class SplitPlanner:
    """The plans for one call on a GPU of so many compute units.

    `saturates` is whether one block on each unit can already keep the memory busy.
    """

    def __init__(
        self, call: PagedCall, layout: Layout, units: int, taken: Sequences, *, saturates: bool
    ) -> None:
        tokens, heads, _ = call.q.shape
        self._call, self._layout, self._resident = call, layout, units * layout.blocks_per_unit
        self._sequences, self._kv_heads = call.kv_lengths.shape[0], call.k_pages.shape[2]
        self._group = heads // self._kv_heads
        self._packed = call.cu_seqlens_q is not None
        self._queries = tokens if self._packed else call.max_seqlen_q
        self._each = ceil_div(call.max_seqlen_q * self._group, layout.rows)
        self._tiles = likely_tiles = self._sequences * self._each
        if self._packed:
            # The slots of csrc/common/segments.h, less the last segment's.
            self._tiles = tokens * self._group // layout.rows + self._sequences + 1
            likely_tiles = min(likely_tiles, self._tiles - 1)
        if taken.only_short:
            self._queries, self._tiles = taken.short_q_len, self._sequences
            likely_tiles = self._tiles
        self._jobs = self._tiles * self._kv_heads
        self._likely_jobs = jobs = likely_tiles * self._kv_heads
        self._most_steps = ceil_div(capacity(call), layout.keys)
        # A second block on each unit would then only make more pieces to merge.
        is_small = saturates and units // jobs * jobs >= _LEAST_FILLED * units
        self._wanted_blocks, self._piece_steps = (units, 2) if is_small else (self._resident, 3)

    def streams(self, splits: int) -> SplitPlan:
        """Stream-K, with `splits` shares for each job on average, or one for each block."""
        columns = _columns(
            self._kv_heads * (1 if self._packed else self._each), self._wanted_blocks
        )
        jobs = self._likely_jobs // columns
        streams = min(
            splits * jobs or _streams(jobs, self._wanted_blocks // columns), jobs * self._most_steps
        )
        blocks, fields = streams * columns, (self._tiles, columns, 0, 0, 0, 0, 0)
        merge_tasks = min(self._jobs, blocks)
        return SplitPlan(
            blocks, blocks, fields, merge_tasks, 2 * blocks, self._queries, streams // jobs + 1
        )

    def tiles(self, splits: int) -> SplitPlan:
        """Each job in `splits` pieces, or in as many as keep the idle blocks busy."""
        idle = self._wanted_blocks // self._likely_jobs
        steps = ceil_div(self._call.max_seqlen_k, self._layout.keys)
        most = min(splits, self._most_steps) or max(min(idle, steps // self._piece_steps), 1)
        return self._cut(most, 1, self._queries, 0, turns=most, likely_pieces=most)

    def invariant(self) -> SplitPlan:
        """Pieces whose size follows from their own sequence alone."""
        longest = min(self._queries, _LONGEST_CUT)
        keys = _PIECE_KEYS * ceil_div(self._layout.value_width, 128)
        most = min(ceil_div(capacity(self._call), keys), _MOST_PIECES)
        if not self._packed and self._queries > longest:
            most = 1
        short_tiles = ceil_div(longest * self._group, self._layout.rows)
        turns = min(most, ceil_div(self._call.max_seqlen_k, keys))
        least = keys // self._layout.keys
        # The merge's order follows `likely_pieces`, so that is fixed too.
        return self._cut(most, least, longest, short_tiles, turns=turns, likely_pieces=8)

    def _cut(
        self, most: int, least: int, longest: int, short: int, *, turns: int, likely_pieces: int
    ) -> SplitPlan:
        items, fields = self._jobs * turns, (self._tiles, 0, most, least, longest, short, turns)
        slots = (self._sequences * short or self._tiles) * self._kv_heads * most
        merge_tasks = self._jobs if most > 1 else 0
        return SplitPlan(
            items, min(items, self._resident), fields, merge_tasks, slots, longest, likely_pieces
        )
