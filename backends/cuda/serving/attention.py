"""Specialises and launches paged attention and MLA decode, and the merge of their pieces."""

from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.backends.common import latent
from attnkit.backends.common.captured import captured_struct, pack_captured
from attnkit.backends.common.sizes import ceil_div
from attnkit.backends.common.stored_scales import storage_constants
from attnkit.backends.common.streams import WholePages
from attnkit.backends.cuda.chips import chip_of, target_of
from attnkit.backends.cuda.compiler import Program
from attnkit.backends.cuda.passes import is_fp8
from attnkit.backends.cuda.runtime import Function, cleared, compile_all, gpu_at
from attnkit.backends.cuda.serving import arguments
from attnkit.backends.cuda.serving.arguments import (
    BOX_KEYS,
    MERGE_TASK,
    RESULTS,
    SCHEDULE,
    SLOT_LISTS,
    STRUCTS,
    Sequences,
)
from attnkit.backends.cuda.serving.layouts import (
    NARROW_ROWS,
    Layout,
    decode_layout,
    layout_of,
    may_widen_ahead,
    widens_in_registers,
)
from attnkit.backends.cuda.serving.schedules import SplitPlan, SplitPlanner
from attnkit.backends.cuda.serving.widened_keys import KeyWidener
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.faults import note_on
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.serving_calls import MlaDecodeCall, PagedCall
from attnkit.errors import KernelError
from attnkit.functions import cpp
from attnkit.runtime import PreparingKernel, Recorder
from attnkit.runtime.parameters import Parameter, Pointer, TensorMap, int32, pointer

_MERGE_THREADS, _MERGE_BLOCKS_PER_UNIT = 256, 4
_LEAST_TILED_WAVES = 3
_PIECES_PER_LANE, _MOST_SHARERS = 4, 16
_FLAGS = ("softcap", "alibi", "alibi_sqrt", "scales", "kv_starts", "qq_bias", "prefix_ranges")
_SCALED_FIRST = ("nonpositive_scale", "scales", "alibi", "qq_bias", "score_mod")
_COMPACT_THREADS = 128
_COMPACT = Program(
    path="cuda/serving/compact_slots.cu",
    dtype="bfloat16",
    constants={"threads": _COMPACT_THREADS},
    structs=(SLOT_LISTS,),
)


def _kernel_name(problem: Problem, layout: Layout) -> str:
    if not chip_of(problem.device).hopper:
        return "lockstep"
    return "narrow" if layout.rows == NARROW_ROWS else "wide"


def _saturates(problem: Problem, layout: Layout) -> bool:
    """Whether one block a unit keeps the memory busy. Scaling keys or a function would stall it."""
    is_plain = problem.op == "paged" and problem.program is None
    is_plain &= "page_scales" not in problem.features
    return is_plain and _kernel_name(problem, layout) == "narrow"


def _widens_ahead(problem: Problem, layout: Layout) -> bool:
    return _kernel_name(problem, layout) == "wide" and may_widen_ahead(problem)


def _loads_boxes(problem: Problem, layout: Layout) -> bool:
    """Whether the keys may come in through csrc/cuda/serving/page_boxes.cuh."""
    if _kernel_name(problem, layout) != "wide" or layout.keys < 4 * BOX_KEYS:
        return False
    whole_boxes = problem.page_size > 0 and problem.page_size % BOX_KEYS == 0
    plain = problem.kv_dtype in ("float16", "bfloat16") and problem.alignment >= 16
    has_rope = problem.head_dim > problem.value_dim
    in_pages = problem.op == "paged" or (has_rope and "indices" not in problem.features)
    return whole_boxes and plain and in_pages


def _programs(problem: Problem, layout: Layout, streams: bool) -> tuple[Program, Program]:
    """The attention and the merge."""
    features, target = problem.features, target_of(problem.device)
    kernel = _kernel_name(problem, layout)
    wide_queries, holds_bytes = not is_fp8(problem.dtype), widens_in_registers(problem, layout.rows)
    element = problem.dtype if wide_queries and not holds_bytes else "float16"
    output = problem.dtype if wide_queries else "bfloat16"
    # `Config::kInt8Pages` tells int8 from the other bytes.
    page = "float8_e4m3fn" if problem.kv_dtype == "int8" else problem.kv_dtype
    held = page if holds_bytes else element
    shared = {
        **storage_constants(problem),
        "group": problem.heads // problem.kv_heads,
        "value_dim": problem.value_dim,
        "packed": "varlen" in features,
    }
    traced, mask_reads = problem.program, frozenset[str]()
    hook = cpp.source(traced)
    if traced is not None and traced.visible is not None:
        hook += cpp.bounds_source(traced, max(layout.rows // shared["group"], 1), layout.keys)
        mask_reads = traced.visible.reads | traced.mask_inside.reads
    attend = Program(
        path=f"cuda/serving/{kernel}.cu",
        dtype=element,
        formats={"query": problem.dtype, "page": page, "held": held, "output": output},
        constants={
            **shared,
            **asdict(layout),
            **{flag: flag in features for flag in _FLAGS},
            "latent": problem.op == "mla_decode",
            "ropeless": problem.head_dim == problem.value_dim,
            "lists_slots": latent.lists_slots(problem),
            "int8_pages": problem.kv_dtype == "int8",
            "stream_k": streams,
            "page_boxes": _loads_boxes(problem, layout),
            "widens_ahead": _widens_ahead(problem, layout),
            "scale_first": not features.isdisjoint(_SCALED_FIRST),
            "mask_reads_head": "head" in mask_reads,
        },
        hook=hook,
        matmul_widths=(layout.keys, layout.value_width // layout.slices) * (kernel == "wide"),
        structs=(*STRUCTS, captured_struct(traced)),
        target=target,
    )
    constants = {**shared, "threads": _MERGE_THREADS}
    merge = Program(
        path="cuda/serving/merge.cu",
        dtype=output,
        constants=constants,
        structs=STRUCTS,
        target=target,
    )
    return attend, merge


class _Kernel(NamedTuple):
    layout: Layout
    streams: bool
    function: Function
    widener: KeyWidener | None


class Attention(PreparingKernel):
    """Paged attention or MLA decode, for one kind of problem."""

    fills_padding = True

    def __init__(self, problem: Problem, knobs: Knobs) -> None:
        rows, keys = int(knobs["block_m"]), int(knobs["block_n"])
        layout = layout_of(problem, rows, keys, bool(knobs["prefetch"]))
        if layout is None:
            raise KernelError(f"tiles of {rows} x {keys} do not fit this problem")
        self._group, self._value_dim = problem.heads // problem.kv_heads, problem.value_dim
        self._invariant = "batch_invariant" in problem.features
        self._splits = int(knobs.get("kv_splits", 0))
        self._name = "paged_attention" if problem.op == "paged" else problem.op
        forms = [(layout, knobs["schedule"] == "stream_k")]
        if knobs["schedule"] == "mixed" and (narrow := decode_layout(problem)):
            # Stream-K would leave a wide tile too few registers for a user's functions.
            forms += [(layout, True)] * (problem.program is None) + [(narrow, True)]
        self._kernels = []
        for tiles, streams in forms:
            attend, merge = _programs(problem, tiles, streams)
            function = Function(attend, "attnkit_attend", tiles.shared_bytes)
            widener = KeyWidener(attend, tiles, knobs) if _widens_ahead(problem, tiles) else None
            self._kernels.append(_Kernel(tiles, streams, function, widener))
        self._merge = Function(merge, "attnkit_merge")
        self._compact = Function(replace(_COMPACT, target=merge.target), "attnkit_compact_slots")
        self._problem = problem
        helpers = [self._merge, *[self._compact] * ("indices" in problem.features)]
        helpers += [kernel.widener.function for kernel in self._kernels if kernel.widener]
        compile_all(*(kernel.function for kernel in self._kernels), *helpers)

    def takes_growing_keys(self, call: object) -> bool:
        """As `WholePages`, for a dense call."""
        return self._kernels[0].streams

    def record(self, steps: Recorder, given: PagedCall | MlaDecodeCall) -> tuple[()]:
        faults = None if isinstance(given, WholePages) else note_on(steps.device).word(self._name)
        if isinstance(given, MlaDecodeCall):
            if given.sparse:
                # The first launch reports the faults, which the second would misname.
                given, faults = self._compacted(steps, given), steps.empty((1,), torch.int64)
            if not given.q_rope.shape[3]:
                zeros = steps.empty((latent.ROPE_DIM // 2,), torch.int32)
                steps.clear(gpu_at(steps.device).driver, steps.address(zeros), len(zeros))
                given = latent.with_zero_rope(given, zeros)
            call, q_rope = given.latent_part(steps.flattened), steps.flattened(given.q_rope)
            keys = given.rope_pages
            sources = arguments.pack_sources(steps, call, q_rope, keys)
        else:
            call, keys = given, given.k_pages
            sources = arguments.pack_sources(steps, call, call.q, keys)
        launch = partial(self._launch, steps, call, keys, sources, faults)
        if len(self._kernels) == 1:
            launch(self._kernels[0], Sequences())
            return ()
        tiled, streamed, narrow = self._kernels[0], *self._kernels[-2:]
        short = NARROW_ROWS // self._group
        # Few tiles of queries fill the chip only if their keys are shared out. Many must run side
        # by side, to share their keys in the L2 cache.
        tiles = call.q.shape[0] * call.q.shape[1] / tiled.layout.rows
        waves = tiles / gpu_at(steps.device).units / tiled.layout.blocks_per_unit
        wide = streamed if waves < _LEAST_TILED_WAVES else tiled
        launch(wide, Sequences(short))
        launch(narrow, Sequences(short, only_short=True))
        return ()

    def _compacted(self, steps: Recorder, call: MlaDecodeCall) -> MlaDecodeCall:
        dense = latent.with_compact_table(steps, self._problem, call)
        fields = latent.slot_lists(call, dense, note_on(steps.device).word(self._name))
        lists = SLOT_LISTS.pack(*map(steps.pointer, fields.values()))
        blocks = ceil_div(len(call.block_table), _COMPACT_THREADS // 32)
        self._compact.launch(steps, blocks, _COMPACT_THREADS, lists)
        return dense

    def _launch(
        self,
        steps: Recorder,
        call: PagedCall,
        keys: Tensor,
        sources: Parameter,
        faults: Tensor | None,
        kernel: _Kernel,
        own: Sequences,
    ) -> None:
        layout, units = kernel.layout, gpu_at(steps.device).units
        planner = SplitPlanner(
            call, layout, units, own, saturates=_saturates(self._problem, layout)
        )
        if self._invariant:
            plan = planner.invariant()
        else:
            plan = planner.streams(self._splits) if kernel.streams else planner.tiles(self._splits)
        batch = arguments.pack_batch(steps, call, faults, own)
        rows = min(plan.queries * self._group, layout.rows)
        sharers = min(1 << (plan.likely_pieces // _PIECES_PER_LANE).bit_length(), _MOST_SHARERS)
        per_task = -(-rows * self._value_dim // 4 * sharers // _MERGE_THREADS)
        # Most tasks may have nothing to merge, and their blocks cost time too.
        per_task = min(per_task, ceil_div(units * _MERGE_BLOCKS_PER_UNIT, plan.merge_tasks or 1))
        lines = call.q.shape[0] * self._group + layout.rows
        if max(lines, plan.items + plan.blocks, plan.slots, plan.merge_tasks * per_task) >= 2**31:
            raise KernelError("the batch is too large for 32-bit tile numbers: split it")
        counter = cleared(steps, 1) if plan.items > plan.blocks else 0
        results = self._results(steps, call, plan, rows)
        boxes = self._boxes(steps, call, keys, batch, sources, kernel)
        kernel.function.launch(
            steps,
            plan.blocks,
            layout.threads,
            batch,
            sources,
            arguments.pack_options(steps, call),
            SCHEDULE.pack(counter, *plan.fields),
            results,
            pack_captured(steps, call.functions, faults),
            *boxes,
        )
        if plan.merge_tasks:
            sizes = int32(per_task), int32(sharers)
            self._merge.launch(
                steps,
                plan.merge_tasks * per_task,
                _MERGE_THREADS,
                batch,
                results,
                *sizes,
            )

    def _boxes(
        self,
        steps: Recorder,
        call: PagedCall,
        keys: Tensor,
        batch: Parameter,
        sources: Parameter,
        kernel: _Kernel,
    ) -> list[Parameter | TensorMap]:
        """The parameters that only wide.cu has. They may take a launch that widens the keys."""
        if _kernel_name(self._problem, kernel.layout) != "wide":
            return []
        if kernel.widener and (widened := kernel.widener.record(steps, call, batch, sources)):
            return widened
        pools = (keys, call.v_pages) if _loads_boxes(self._problem, kernel.layout) else (None, None)
        return [*(arguments.page_map(steps, pool) for pool in pools), pointer(0)]

    def _results(self, steps: Recorder, call: PagedCall, plan: SplitPlan, rows: int) -> Parameter:
        pieces: list[Pointer] = [0, 0, 0]
        if plan.merge_tasks:
            sizes = 4 * self._value_dim * plan.slots * rows, 8 * plan.slots * rows
            pieces = [steps.scratch(size) for size in (*sizes, plan.merge_tasks * MERGE_TASK.size)]
        where = steps.address(call.out), steps.pointer(call.lse), *call.out.stride()[:2]
        return RESULTS.pack(*where, *pieces, rows, plan.merge_tasks)
