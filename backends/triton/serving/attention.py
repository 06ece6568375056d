"""Launches paged attention and MLA decode. Nothing here reads a length: only bounds are known."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from attnkit.backends.common.sizes import ceil_div
from attnkit.backends.common.streams import WholePages
from attnkit.backends.triton.arguments import Strided
from attnkit.backends.triton.faults import offsets_of
from attnkit.backends.triton.functions import NO_HOOK
from attnkit.backends.triton.functions.hook import hook_of
from attnkit.backends.triton.launch import launch
from attnkit.backends.triton.serving.attend import Operands
from attnkit.backends.triton.serving.config import config_of, padded
from attnkit.backends.triton.serving.memory import token_major
from attnkit.backends.triton.serving.results import NOTE_FIELDS, Pieces, Results, merge_pieces
from attnkit.backends.triton.serving.scores import options_of
from attnkit.backends.triton.serving.splits import Cuts, attend_tiles
from attnkit.backends.triton.serving.stream import attend_streams
from attnkit.backends.triton.serving.work import Batch
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import OPEN
from attnkit.dispatch.faults import note_on
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.serving_calls import MlaDecodeCall, PagedCall, SparseCall
from attnkit.functions.ranges import LONGEST
from attnkit.runtime import PreparingKernel, Recorder

# Batch-invariant cuts. They fix the order of a sequence's sums, so no policy may change them.
_PIECE_KEYS = 512
_MOST_PIECES = 32
_LONGEST_CUT = 4


def _batch_of(steps: Recorder, call: PagedCall, name: str) -> Batch:
    tokens, (page_count, page_size, kv_heads, _) = call.q.shape[0], call.k_pages.shape
    table, ranges, (left, right) = call.block_table, call.prefix_ranges, call.reach
    packed = call.cu_seqlens_q
    offsets: Any = None if packed is None else offsets_of(steps, packed, packed, tokens, tokens)
    whole, capacity = isinstance(call, WholePages), min(call.capacity, OPEN)
    if call.functions is not None:
        capacity = min(capacity, LONGEST)
    return Batch(
        size=table.shape[0],
        tokens=tokens,
        q_len=call.max_seqlen_q if packed is None else tokens,
        offsets=offsets,
        starts=call.kv_starts,
        lengths=None if whole else call.kv_lengths,
        capacity=call.length if isinstance(call, WholePages) else capacity,
        table=None if whole else table,
        table_stride=table.stride(0),
        page_count=min(page_count, 2**31 - 1),
        page_size=min(page_size, OPEN),
        kv_heads=kv_heads,
        left=left,
        right=right,
        ranges=ranges,
        range_count=0 if ranges is None else ranges.shape[1],
        note=None if whole else note_on(steps.device).word(name),
    )


class _Schedule(NamedTuple):
    kernel: Callable[..., None]
    programs: int
    arguments: tuple[Any, ...]
    """The kernel's own, of which the first is its `Pieces`."""
    notes: int
    """How many notes the merge reads. It is 0 if no tile can be cut."""
    merged_at_once: int = 16


class Attention(PreparingKernel):
    """Paged attention or MLA decode, for one kind of problem."""

    fills_padding = True

    def __init__(self, problem: Problem, knobs: Knobs) -> None:
        self.config, self.alignment = config_of(problem, knobs, hook_of(problem)), problem.alignment
        self.name = "paged_attention" if problem.op == "paged" else problem.op
        self.streams = knobs["schedule"] == "stream_k"
        self.invariant = "batch_invariant" in problem.features
        self.splits = int(knobs.get("kv_splits", 0))
        self.resident = problem.device.units * max(int(knobs["programs_per_unit"]), 1)

    def record(self, steps: Recorder, call: PagedCall | MlaDecodeCall) -> tuple[()]:
        config, aligned = self.config, self.alignment
        if isinstance(call, MlaDecodeCall):
            paged = call.latent_part(steps.flattened)
            queries = paged.q, steps.flattened(call.q_rope)
            q, q_rope = (token_major(x, aligned, config.q_format) for x in queries)
            k = token_major(call.latent_pages, aligned, config.kv_format)
            k_rope = token_major(
                call.rope_pages, aligned, config.kv_format and not config.scale_group
            )
            self._launch(steps, paged, q, k, (q_rope, k_rope), None)
        else:
            q = token_major(call.q, aligned, config.q_format)
            k, v = (token_major(x, aligned, config.kv_format) for x in (call.k_pages, call.v_pages))
            self._launch(steps, call, q, k, (q, k), v)
        return ()

    def _launch(
        self,
        steps: Recorder,
        call: PagedCall,
        q: Strided,
        k: Strided,
        tails: tuple[Strided, Strided],
        v: Strided | None,
    ) -> None:
        config, batch = self.config, _batch_of(steps, call, self.name)
        q_tail = tails[0] if config.tail_dim else None
        k_tail = tails[1] if config.tail_dim or 0 < config.coded_dim < config.main_dim else None
        max_scores = call.max_scores if isinstance(call, SparseCall) else None
        results = Results(token_major(call.out, self.alignment), call.lse, max_scores)
        scales = (
            x if x is None else token_major(x) for x in (call.k_page_scales, call.v_page_scales)
        )
        operands = Operands._make((q, q_tail, k, k_tail, v, *scales, 0))
        shared = operands, batch, options_of(steps, call, config.hook), results
        plan = (
            self._in_streams(steps, batch) if self.streams else self._in_tiles(steps, call, batch)
        )
        grid, arguments = (plan.programs, config.value_slices), (*shared, *plan.arguments, config)
        launch(steps, plan.kernel, grid, *arguments, warps=config.warps, stages=config.stages)
        if plan.notes:
            pieces, width = plan.arguments[0], padded(config.value_dim)
            # One merge serves all functions.
            plain = replace(config, hook=NO_HOOK)
            arguments = results, pieces, batch, width, plan.merged_at_once, plain
            launch(steps, merge_pieces, (plan.notes * pieces.rows,), *arguments)

    def _tile_bounds(self, batch: Batch) -> tuple[int, int]:
        """Two factors of the most tiles of rows: unless packed, the sequences and those of each."""
        group, rows = self.config.group, self.config.rows
        if batch.offsets is None:
            return batch.size, ceil_div(batch.q_len * group, rows)
        return batch.tokens * group // rows + batch.size, 1

    def _in_streams(self, steps: Recorder, batch: Batch) -> _Schedule:
        ordinals, abreast = self._tile_bounds(batch)
        lanes = abreast * batch.kv_heads
        wanted = self.splits * ordinals or self.resident // lanes
        streams = max(min(wanted, ordinals * ceil_div(batch.capacity, self.config.keys)), 1)
        programs, slots = streams * lanes, (streams + ordinals) * lanes
        pieces = self._pieces(steps, programs, slots, batch.q_len, lanes)
        # Room for 16 wide pieces takes so many registers that few rows are merged at a time.
        few = streams <= 3 * ordinals and self.config.value_dim > 128
        return _Schedule(attend_streams, programs, (pieces,), programs, 4 if few else 16)

    def _in_tiles(self, steps: Recorder, call: PagedCall, batch: Batch) -> _Schedule:
        tiles = math.prod(self._tile_bounds(batch))
        jobs = tiles * batch.kv_heads
        cuts = self._cuts(batch, jobs, call.max_seqlen_k)
        is_cut, places = cuts.most > 1, batch.size * cuts.short_tiles or tiles
        slots = places * batch.kv_heads * cuts.most if is_cut else 1
        pieces = self._pieces(steps, jobs, slots, cuts.longest, 1)
        return _Schedule(attend_tiles, jobs * cuts.programs, (pieces, cuts), jobs * is_cut)

    def _cuts(self, batch: Batch, jobs: int, likely_keys: int) -> Cuts:
        config = self.config
        if not self.invariant:
            filling = max(min(self.resident // jobs, ceil_div(likely_keys, config.keys) // 2), 1)
            most = min(self.splits, ceil_div(batch.capacity, config.keys)) or filling
            return Cuts(most, 1, batch.q_len, 0, most)
        longest = min(batch.q_len, _LONGEST_CUT)
        most = min(ceil_div(batch.capacity, _PIECE_KEYS), _MOST_PIECES)
        if batch.offsets is None and batch.q_len > longest:
            most = 1
        short_tiles = ceil_div(longest * config.group, config.rows)
        programs = min(most, ceil_div(likely_keys, _PIECE_KEYS), ceil_div(self.resident, jobs))
        return Cuts(most, _PIECE_KEYS // config.keys, longest, short_tiles, programs)

    def _pieces(self, steps: Recorder, notes: int, slots: int, queries: int, step: int) -> Pieces:
        rows = min(queries * self.config.group, self.config.rows)
        outs = steps.empty((slots, rows, self.config.value_dim), torch.float32)
        denominators = steps.empty((slots, rows, 2), torch.float32)
        fields = steps.empty((notes, NOTE_FIELDS.value), torch.int32)
        return Pieces(Strided(outs, 0, 0, 0, 1, 16), denominators, rows, step, fields)
