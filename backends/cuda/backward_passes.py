"""Which passes make up a backward, and with what tiles.

A thread's registers hold the sums of its pass beside a tile of S and of dP. Where dK and dV do not
fit together, dV gets a pass of its own. dQ is fused into the dK pass, or has its own as well.
"""

import math
from dataclasses import dataclass, replace
from itertools import product

from attnkit.backends.cuda.passes import (
    GROUP_ROWS,
    SCHEDULES,
    Tiling,
    padded_dims,
    rooms,
    slice_width,
    tile_bytes,
)
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.problem import Problem
from attnkit.functions.kernel_form import for_kernels

_WIDTHS = (128, 96, 64, 48, 32)
_TILE_REGISTERS = 208
_BARRIER_BYTES = 1024
_STAGING_BYTES_PER_ROW = 256


@dataclass(frozen=True, kw_only=True)
class PassShape:
    """One specialisation of csrc/cuda/backward.cu."""

    tiling: Tiling
    score_gradient: bool
    value_gradient: bool
    fused: bool
    slices: int
    """How many launches share the columns of its result."""
    staged_sums: bool
    producer_registers: int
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
    if not problem.features.isdisjoint(("softcap", "dropout", "float_mask", "score_mod")):
        registers += streamed // (4 if streamed < 128 else 3)
    if score and _copies_scores(problem):
        registers += streamed // 2 + (28 if fused else 14)
    if registers > _TILE_REGISTERS:
        return None

    fixed = tile_bytes(own, head_dim, value_dim * score) + 2 * tile_bytes(own, streamed) * fused
    stage = tile_bytes(streamed, head_dim, value_dim) + 8 * streamed
    staging = own * _STAGING_BYTES_PER_ROW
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
                ),
                score_gradient=score,
                value_gradient=value,
                fused=fused,
                slices=1 + is_sliced,
                staged_sums=staged,
                producer_registers=40 if registers <= _TILE_REGISTERS - 20 else 24,
            )
    return None


def pass_shapes(problem: Problem, knobs: Knobs) -> list[PassShape] | None:
    """The passes for these knobs, which describe the dK pass. The others take the widest tile."""
    rows, keys, prefetch = int(knobs["block_m"]), int(knobs["block_n"]), bool(knobs["prefetch"])
    fused = knobs["backward"] == "fused"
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


def delta_shape(problem: Problem) -> PassShape:
    """The pass for `BackwardCall.needs_exact_delta`, whose small tiles fit every problem."""
    shape = _shape(problem, GROUP_ROWS, _WIDTHS[-1], False, "q")
    assert shape
    return replace(shape, deltas=True)


def remainder_shape(problem: Problem) -> PassShape:
    """The pass for `BackwardCall.needs_lse_remainder`, which has no use for dP."""
    return replace(delta_shape(problem), deltas=False, remainders=True, score_gradient=False)


def variants(problem: Problem) -> list[Knobs]:
    forms = ("split",) if "deterministic" in problem.features else ("fused", "split")
    candidates: list[Knobs] = [
        {
            "block_m": rows,
            "block_n": keys,
            "prefetch": prefetch,
            "backward": form,
            "schedule": order,
        }
        for prefetch, keys, form, rows, order in product(
            (True, False), (128, 64), forms, (128, 64, 48, 32), SCHEDULES
        )
    ]
    return [knobs for knobs in candidates if pass_shapes(problem, knobs)]
