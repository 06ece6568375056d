"""The sets of knobs that a problem can run with on its chip."""

from collections.abc import Iterator
from itertools import product

from attnkit.backends.triton.dense.tiling import backward_configs, fits, forward_config
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.problem import Problem

# (block_m, block_n). Where no policy speaks, the first that fits is taken.
_FORWARD_TILES = (
    *((64, 64), (64, 32), (64, 128), (128, 64), (128, 128), (128, 32), (256, 64)),
    *((16, 64), (16, 32), (16, 128), (32, 64), (32, 32)),
)
_BACKWARD_TILES = ((32, 64), (64, 64), (64, 128), (32, 128), (32, 32))


def _tilings(tiles: tuple[tuple[int, int], ...]) -> Iterator[Knobs]:
    for (rows, keys), prefetch, schedule in product(tiles, (True, False), ("tiles", "paired")):
        yield {"block_m": rows, "block_n": keys, "prefetch": prefetch, "schedule": schedule}


def forward_variants(problem: Problem) -> list[Knobs]:
    tilings = _tilings(_FORWARD_TILES)
    return [knobs for knobs in tilings if fits(problem, forward_config(problem, knobs))]


def _backward_fits(problem: Problem, knobs: Knobs) -> bool:
    configs = backward_configs(problem, knobs)
    kernels = (configs.keys, configs.values, configs.queries)
    return all(config is None or fits(problem, config) for config in kernels)


def backward_variants(problem: Problem) -> list[Knobs]:
    forms = ("split",) if "deterministic" in problem.features else ("split", "fused")
    every = ({**tiling, "backward": form} for tiling in _tilings(_BACKWARD_TILES) for form in forms)
    return [knobs for knobs in every if _backward_fits(problem, knobs)]
