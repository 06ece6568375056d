"""Which passes make up a backward, and with what tiles.

A thread's registers hold the sums of its pass beside a tile of S and of dP. Where dK and dV do not
fit together, dV gets a pass of its own. dQ is fused into the dK pass, or has its own as well.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from attnkit.backends.cuda.mma_tiles import MMA_SLICE, backward_tiling, promise
from attnkit.backends.cuda.passes import (
    GROUP_ROWS,
    SCHEDULES,
    Tiling,
    on_hopper,
    padded_dims,
    rooms,
    slice_width,
    tile_bytes,
)
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.problem import Problem
from attnkit.functions.kernel_form import for_kernels

_WIDTHS = (128, 96, 64, 48, 32)
_MMA_WIDTHS = (64, 32, 16)
_MMA_SMALLEST = (64, 16, False)
"""Own rows, streamed rows and `prefetch`. Given enough passes, these fit every problem."""
_TILE_REGISTERS = 208
_CROWDING = ("softcap", "dropout", "float_mask", "score_mod")
"""The features that take registers from the tiles."""
_BARRIER_BYTES = 1024
_STAGING_BYTES_PER_ROW = 256


@dataclass(frozen=True, kw_only=True)
class PassShape:
    """One specialisation of csrc/cuda/backward.cu or mma/backward.cu."""

    tiling: Tiling
    score_gradient: bool
    value_gradient: bool
    fused: bool
    slices: int = 1
    """How many launches share the columns of its result."""
    staged_sums: bool = False
    late_dp: bool = False
    """Whether dP waits for S to become 16-bit weights, which takes fewer registers."""
    producer_registers: int = 0
    deltas: bool = False
    """Whether it gives exact deltas in place of dQ."""
    remainders: bool = False
    """Whether it gives what a large LSE has rounded away, in place of dQ."""

    @property
    def matmuls(self) -> int:
        """In each step."""
        return 1 + 2 * self.score_gradient + self.value_gradient + self.fused


def _copies_scores(problem: Problem) -> bool:
    """Whether a pass needs a tile's scores after it has turned them into weights."""
    if "captured_grad" in problem.features and problem.program is not None:
        return for_kernels(problem.program, coarse=True).derivative_reads_score
    return problem.features.issuperset(("softcap", "mask_grad"))


def _shape(
    problem: Problem, own: int, streamed: int, prefetch: bool, gradients: str
) -> PassShape | None:
    """The pass that computes `gradients`, some of "qkv", or None if it does not fit the chip."""
    head_dim, value_dim = padded_dims(problem)
    owns_keys, score, value = gradients != "q", gradients != "v", "v" in gradients
    fused = owns_keys and "q" in gradients
    head_width, value_width = slice_width(head_dim), slice_width(value_dim)
    is_sliced = (score and head_width < head_dim) or (value and value_width < value_dim)
    if is_sliced and len(gradients) > 1:
        return None
    sums = (head_width * score + value_width * value) // 2
    registers = sums + (streamed if score else streamed * 3 // 4)
    if not problem.features.isdisjoint(_CROWDING):
        registers += streamed // (4 if streamed < 128 else 3)
    if score and _copies_scores(problem):
        registers += streamed // 2 + (28 if fused else 14)
    late_dp = (
        registers > _TILE_REGISTERS
        and (fused, value, streamed) == (True, True, GROUP_ROWS)
        and problem.features.isdisjoint(_CROWDING)
    )
    if late_dp:
        registers -= streamed // 4
    if registers > _TILE_REGISTERS:
        return None

    fixed = tile_bytes(own, head_dim, value_dim * score) + 2 * tile_bytes(own, streamed) * fused
    stage = tile_bytes(streamed, head_dim, value_dim) + 8 * streamed
    staging = own * _STAGING_BYTES_PER_ROW
    # A warp's dK and dV leave through the room for its sums of dQ, if they fit it.
    results_fit = value and 2 * max(head_dim, value_dim) <= _STAGING_BYTES_PER_ROW
    units = rooms(problem, own // GROUP_ROWS, max(head_width * score, value_width * value))
    for (blocks, room), stages, staged in product(
        # A block that shares its unit has eight registers fewer.
        units if registers <= _TILE_REGISTERS - 8 else units[-1:],
        (3, 2) if prefetch else (1,),
        (True, False) if fused else (False,),
    ):
        size = -(-(fixed + stages * stage + staging * staged + _BARRIER_BYTES) // 1024) * 1024
        if size <= room:
            return PassShape(
                tiling=Tiling(
                    own=own,
                    streamed=streamed,
                    stages=stages,
                    shared_bytes=size,
                    blocks_per_unit=blocks,
                    owns_keys=owns_keys,
                    stages_output=staged and results_fit,
                ),
                score_gradient=score,
                value_gradient=value,
                fused=fused,
                slices=1 + is_sliced,
                staged_sums=staged,
                late_dp=late_dp,
                producer_registers=40 if registers <= _TILE_REGISTERS - 20 else 24,
            )
    return None


def pass_shapes(problem: Problem, knobs: Knobs) -> list[PassShape] | None:
    """The passes for these knobs, which describe the dK pass. The others take the widest tile."""
    rows, keys, prefetch = int(knobs["block_m"]), int(knobs["block_n"]), bool(knobs["prefetch"])
    fused = knobs["backward"] == "fused"
    if not on_hopper(problem):
        return _mma_shapes(problem, keys, rows, prefetch, fused)
    if fused and rows % GROUP_ROWS:
        return None

    def widest(gradients: str, *widths: int) -> PassShape | None:
        fitting = (_shape(problem, keys, width, prefetch, gradients) for width in widths)
        return next(filter(None, fitting), None)

    main = "qk" if fused else "k"
    shapes = [widest(main + "v", rows)]
    if shapes == [None] and sum(padded_dims(problem)) > 256:
        # Both passes' tiles must divide the granule, which one block of backward_rows.cu takes.
        widths = (width for width in _WIDTHS if math.lcm(width, rows) <= (128 if fused else 192))
        shapes = [widest(main, rows), widest("v", *widths)]
    if not fused:
        shapes.append(widest("q", *_WIDTHS))
    found = [shape for shape in shapes if shape]
    return found if len(found) == len(shapes) else None


def _mma_shape(
    problem: Problem, own: int, streamed: int, prefetch: bool, gradients: str
) -> PassShape | None:
    """As `_shape`, for the `mma.sync` kernel."""
    owns_keys = gradients != "q"
    tiles = Tiling(own=own, streamed=streamed, stages=1 + prefetch, owns_keys=owns_keys)
    # On Turing even the smallest tiles leave no room for all of a wide dK or dQ.
    may_slice = gradients in ("k", "q") and (own, streamed, prefetch) == _MMA_SMALLEST
    for slices in (1, 2) if may_slice and padded_dims(problem)[0] > MMA_SLICE else (1,):
        if tiling := backward_tiling(problem, tiles, gradients, _copies_scores(problem), slices):
            return PassShape(
                tiling=tiling,
                score_gradient=gradients != "v",
                value_gradient="v" in gradients,
                fused=owns_keys and "q" in gradients,
                slices=slices,
            )
    return None


@lru_cache(maxsize=4)
def _likeliest(problem: Problem, prefetch: bool, gradients: str) -> PassShape | None:
    """For a pass that holds less than the dK pass, and so may have room for larger tiles."""
    tiles = product((128, 64), _MMA_WIDTHS, {False, prefetch})
    fitting = filter(None, (_mma_shape(problem, *tile, gradients) for tile in tiles))
    return max(fitting, key=lambda shape: promise(shape.tiling), default=None)


def _mma_shapes(
    problem: Problem, keys: int, rows: int, prefetch: bool, fused: bool
) -> list[PassShape] | None:
    main = "qk" if fused else "k"
    shapes = [_mma_shape(problem, keys, rows, prefetch, main + "v")]
    may_part = sum(padded_dims(problem)) > 256 or (keys, rows, prefetch) == _MMA_SMALLEST
    if shapes == [None] and may_part:
        shapes = [
            _mma_shape(problem, keys, rows, prefetch, main),
            _likeliest(problem, prefetch, "v"),
        ]
    if not fused:
        shapes.append(_likeliest(problem, prefetch, "q"))
    found = [shape for shape in shapes if shape]
    return found if len(found) == len(shapes) else None


def delta_shape(problem: Problem) -> PassShape:
    """The pass for `BackwardCall.needs_exact_delta`, whose small tiles fit every problem."""
    if on_hopper(problem):
        shape = _shape(problem, GROUP_ROWS, _WIDTHS[-1], False, "q")
    else:
        shape = _mma_shape(problem, *_MMA_SMALLEST, "q")
    assert shape
    return replace(shape, deltas=True)


def remainder_shape(problem: Problem) -> PassShape:
    """The pass for `BackwardCall.needs_lse_remainder`, which has no use for dP."""
    return replace(delta_shape(problem), deltas=False, remainders=True, score_gradient=False)


def variants(problem: Problem) -> list[Knobs]:
    forms = ("split",) if "deterministic" in problem.features else ("fused", "split")
    if on_hopper(problem):
        choices = product((True, False), (128, 64), forms, (128, 64, 48, 32), SCHEDULES)
    else:
        choices = product((True, False), (128, 64, 256), forms, (*_MMA_WIDTHS, 128), SCHEDULES[:1])
    candidates: list[Knobs] = [
        {
            "block_m": rows,
            "block_n": keys,
            "prefetch": prefetch,
            "backward": form,
            "schedule": order,
        }
        for prefetch, keys, form, rows, order in choices
    ]
    fitting = [(knobs, shapes) for knobs in candidates if (shapes := pass_shapes(problem, knobs))]
    if not on_hopper(problem):
        fitting.sort(key=lambda pair: (-len(pair[1]), promise(pair[1][0].tiling)), reverse=True)
    return [knobs for knobs, _ in fitting]
