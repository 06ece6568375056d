"""The sets of knobs that fit a problem's chip, and the kernels that each stands for."""

from itertools import product

from attnkit.backends.hip.chips import itemsize
from attnkit.backends.hip.dense.tiling import Tiling
from attnkit.dispatch.backend import Knobs, KnobValue
from attnkit.dispatch.problem import Problem


def tilings(problem: Problem, knobs: Knobs) -> list[Tiling]:
    """One for each kernel of the main pass.

    In the backward pass `block_n` keys are held and `block_m` queries stream past them. The split
    form's kernel for the queries mirrors that.
    """
    rows, keys, prefetch = int(knobs["block_m"]), int(knobs["block_n"]), bool(knobs["prefetch"])
    if problem.op == "forward":
        return [
            Tiling(problem=problem, role="forward", held=rows, streamed=keys, prefetch=prefetch)
        ]
    fused = knobs["backward"] == "fused"
    return [
        Tiling(problem=problem, role=role, held=keys, streamed=rows, prefetch=prefetch, fused=fused)
        for role in ("backward_keys", "backward_queries")
        if role == "backward_keys" or not fused
    ]


def forward_variants(problem: Problem) -> list[Knobs]:
    # An FP8 fragment is 64 keys deep.
    keys = (64,) if itemsize(problem.dtype) == 1 else (64, 32)
    return _fitting(problem, block_m=(128, 64, 256), block_n=keys)


def backward_variants(problem: Problem) -> list[Knobs]:
    forms = ("split",) if "deterministic" in problem.features else ("fused", "split")
    return _fitting(problem, block_m=(32,), block_n=(128, 64), backward=forms)


def _fitting(problem: Problem, **choices: tuple[KnobValue, ...]) -> list[Knobs]:
    choices |= {"prefetch": (True, False), "schedule": ("tiles", "paired")}
    every = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    return [knobs for knobs in every if all(tiling.fits for tiling in tilings(problem, knobs))]
