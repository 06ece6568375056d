"""The variants of the forward kernel, and its launch."""

from dataclasses import replace
from itertools import product

from torch import Tensor

from attnkit.backends.common.captured import pack_captured
from attnkit.backends.cuda.arguments import (
    HEAD_SCALES,
    NO_MAP,
    mask_map,
    pack_head_scales,
    pack_mask,
    pack_rows,
    pack_scoring,
    pack_shape,
)
from attnkit.backends.cuda.fp8 import Fp8Preparation, in_pairs
from attnkit.backends.cuda.mma_tiles import forward_tiling, promise
from attnkit.backends.cuda.passes import (
    CHUNK,
    GROUP_ROWS,
    SCHEDULES,
    Pass,
    Tiling,
    has_mask,
    is_fp8,
    on_hopper,
    padded_dims,
    rooms,
    slice_width,
    tile_bytes,
)
from attnkit.backends.cuda.runtime import cleared, compile_all, gpu_at
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.faults import note_on
from attnkit.dispatch.problem import Problem
from attnkit.errors import KernelError
from attnkit.functions.kernel_form import for_kernels
from attnkit.runtime import PreparingKernel, Recorder
from attnkit.runtime.parameters import Pointer, pointer

# What a thread has for tiles by `block_m`, once addresses and the softmax have had their share.
_TILE_REGISTERS = {128: 204, 192: 132, 64: 204}
_FEATURE_REGISTERS = {"dropout": 16, "float_mask": 12, "score_mod": 12}
_PER_HEAD_FEATURES = ("mask_mod", "score_mod", "alibi", "dropout", "scales")
_BARRIER_BYTES = 1024
_SHORT_STEP, _MOST_STAGES = 64, 5
"""Two stages of so few keys are used up before a bias, or the next packed sequence, has arrived.
In other calls a third stage gains nothing, and slows short sequences down."""


def _dims(problem: Problem) -> tuple[int, int]:
    """The columns of the keys, and of the slice of the values that one launch takes."""
    head_dim, value_dim = padded_dims(problem)
    return head_dim, slice_width(value_dim)


def _has_ones(problem: Problem) -> bool:
    """Whether P V adds up the weights too. It pays where FP8 leaves the tensor cores waiting."""
    fits = _dims(problem)[1] in (CHUNK, 2 * CHUNK)
    return is_fp8(problem.dtype) and fits and "dropout" not in problem.features


def _result_width(problem: Problem) -> int:
    return _dims(problem)[1] + 8 * _has_ones(problem)


def _crowding_features(problem: Problem) -> frozenset[str]:
    """Those of the problem's features that take registers from the tiles."""
    light = problem.program and for_kernels(problem.program, coarse=True).has_light_score
    return problem.features.intersection(_FEATURE_REGISTERS) - ({"score_mod"} if light else set())


def _spare_registers(problem: Problem, block_m: int, block_n: int) -> int:
    tiles = _result_width(problem) // 2 + block_n // 2 + block_n // 4
    features = sum(_FEATURE_REGISTERS[feature] for feature in _crowding_features(problem))
    return _TILE_REGISTERS[block_m] - tiles - features


def tiling_of(problem: Problem, block_m: int, block_n: int, prefetch: bool) -> Tiling | None:
    """None if such tiles do not fit the registers or the shared memory."""
    if not on_hopper(problem):
        return forward_tiling(problem, block_m, block_n, prefetch)
    if _spare_registers(problem, block_m, block_n) < 0:
        return None
    (head_dim, value_dim), width = _dims(problem), _result_width(problem)
    stages, stage = 2 if prefetch else 1, tile_bytes(block_n, head_dim, width)
    size = tile_bytes(block_m, head_dim) + stages * stage + _BARRIER_BYTES
    units = rooms(problem, block_m // GROUP_ROWS, width)
    blocks, room = next((unit for unit in units if size <= unit[1]), (0, 0))
    if not blocks:
        return None
    # The room that is left goes to a bias, to the output, and to more stages, in that order.
    has_bias = "float_mask" in problem.features and "padding_mask" not in problem.features
    has_bias &= not is_fp8(problem.dtype)
    bias, output = tile_bytes(block_m, block_n), tile_bytes(block_m, value_dim)
    if stages_mask := has_bias and size + stages * bias <= room:
        size, stage = size + stages * bias, stage + bias
    stages_output = size + output <= room
    size += output * stages_output
    more = 0
    if prefetch and block_n <= _SHORT_STEP and (stages_mask or "varlen" in problem.features):
        more = min((room - size) // stage, _MOST_STAGES - stages)
    return Tiling(
        own=block_m,
        streamed=block_n,
        stages=stages + more,
        shared_bytes=size + more * stage,
        blocks_per_unit=blocks,
        stages_mask=stages_mask,
        stages_output=stages_output,
    )


def _mma_variants(problem: Problem) -> list[Knobs]:
    tiles = product((64, 128, 256), (16, 32, 64, 96, 128), (False, True))
    fitting = filter(None, (forward_tiling(problem, *tile) for tile in tiles))
    return [
        {"block_m": t.own, "block_n": t.streamed, "prefetch": t.stages > 1, "schedule": "tiles"}
        for t in sorted(fitting, key=promise, reverse=True)
    ]


def _may_group(problem: Problem, block_m: int) -> bool:
    """Whether a block's warpgroups can take the same rows of query heads that share their keys.

    That pays for short packed sequences, whose loads of K and V outlast their matmuls.
    """
    fills_blocks = problem.heads // problem.kv_heads % (block_m // GROUP_ROWS) == 0
    is_plain = problem.features.isdisjoint(_PER_HEAD_FEATURES) and not is_fp8(problem.dtype)
    return "varlen" in problem.features and block_m > GROUP_ROWS and fills_blocks and is_plain


def variants(problem: Problem) -> list[Knobs]:
    if not on_hopper(problem):
        return _mma_variants(problem)
    # A row of a mask tile must fit one word for each lane.
    widths = (128, 96, 80, 64, 32) if has_mask(problem) else (128, 96, 80, 64, 176, 32)
    return [
        {"block_m": block_m, "block_n": block_n, "prefetch": prefetch, "schedule": schedule}
        for prefetch, block_m, block_n in product((True, False), _TILE_REGISTERS, widths)
        if tiling_of(problem, block_m, block_n, prefetch)
        for schedule in (*SCHEDULES, *["grouped"] * _may_group(problem, block_m))
    ]


def _scales_first(features: frozenset[str]) -> bool:
    """See `ScoreScale`. Without it ALiBi needs a causal call whose distances are modest."""
    if "alibi" in features and ("causal" not in features or "q_offset" in features):
        return True
    return not features.isdisjoint(("float_mask", "score_mod", "nonpositive_scale"))


def _hopper_registers(problem: Problem, block_m: int, block_n: int) -> dict[str, int | bool]:
    head_dim = _dims(problem)[0]
    spare = _spare_registers(problem, block_m, block_n)
    # The loads of a float mask or a score function take whatever registers are free.
    loads = not _crowding_features(problem).isdisjoint(("float_mask", "score_mod"))
    holds_queries = spare >= head_dim // 4 and not loads
    # A mask's tiles take the producer more registers, unless dropout needs them for the others.
    loads_mask = "float_mask" in problem.features and "dropout" not in problem.features
    return {
        "producer_registers": 32 if block_m == 192 else 40 if head_dim > 256 or loads_mask else 24,
        "query_in_registers": holds_queries,
    }


class Forward(PreparingKernel):
    """The forward kernel for one kind of problem."""

    takes_int_seed = True

    def __init__(self, problem: Problem, knobs: Knobs) -> None:
        block_m, block_n = int(knobs["block_m"]), int(knobs["block_n"])
        tiling = tiling_of(problem, block_m, block_n, bool(knobs["prefetch"]))
        if tiling is None:
            raise KernelError(f"cuda has no forward variant {dict(knobs)}")
        if knobs["schedule"] == "grouped":
            tiling = replace(tiling, own=GROUP_ROWS, heads=block_m // GROUP_ROWS)
        _, self._slice_width = dims = _dims(problem)
        self._pass = Pass(
            problem,
            tiling,
            dims,
            paired=knobs["schedule"] == "paired",
            scales_first=_scales_first(problem.features),
            constants={
                **(_hopper_registers(problem, block_m, block_n) if on_hopper(problem) else {}),
                "sinks": "sinks" in problem.features,
                "scales": "scales" in problem.features,
                "ones": _has_ones(problem),
                "own_heads": tiling.heads,
            },
            widths=(_result_width(problem), GROUP_ROWS),
            structs=(HEAD_SCALES,),
        )
        self._fp8 = Fp8Preparation(problem) if is_fp8(problem.dtype) else None
        compile_all(*self._pass.functions, *([self._fp8.function] if self._fp8 else []))

    def takes_growing_keys(self, call: ForwardCall) -> bool:
        return self._fp8 is None and call.functions is None

    def record(self, steps: Recorder, call: ForwardCall) -> tuple[Tensor, Tensor | None]:
        run, q, k, v = self._pass, call.q, call.k, call.v
        out = steps.allocate(call.new_output())
        lse = steps.allocate(call.new_lse()) if call.needs_lse else None
        schedule = run.schedule(gpu_at(steps.device), call, q.shape[1] // run.tiling.heads)
        counter: Pointer = 0
        if schedule.counted:
            counter = steps.scratch(4) if run.scans(call) else cleared(steps, 1)
        faults = None
        if run.packed or call.functions:
            faults = note_on(steps.device).word("varlen_attention" if run.packed else "attention")
        mask_tiles = run.scan_mask(steps, call, counter, faults)
        key_norms: Pointer = 0
        if self._fp8:
            (v, key_norms), q, k = self._fp8(steps, k, v), in_pairs(q), in_pairs(k)
        bias = mask_map(steps, call, run.tiling.own) if run.tiling.stages_mask else None
        slices = [(v, out)]
        if v.shape[3] > self._slice_width:
            slices = [*zip(*(x.split(self._slice_width, 3) for x in (v, out)), strict=True)]
        for index, (values, columns) in enumerate(slices):
            run.function.launch(
                steps,
                schedule.blocks,
                run.threads,
                run.input(steps, q, run.tiling.own),
                *run.key_inputs(steps, k, values),
                pack_shape(steps, call),
                schedule.pack(cleared(steps, 1) if index and schedule.counted else counter),
                pack_scoring(steps, call),
                pack_head_scales(steps, call),
                pack_mask(steps, call.mask, call.mask_scale, staged=bias is not None),
                mask_tiles,
                pack_captured(steps, call.functions, faults),
                pack_rows(steps, columns),
                pointer(steps.pointer(lse)),
                pointer(key_norms),
                pointer(steps.pointer(faults)),
                *(bias or NO_MAP, run.output_map(steps, columns)) * run.on_hopper,
                overlap=self._fp8 is not None and index == 0,
            )
        return out, lse
