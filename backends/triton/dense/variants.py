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


def _invariant(problem: Problem, variants: list[Knobs]) -> list[Knobs]:
    # Policies choose tiles by the batch's size, and the tiles decide the rounding.
    return variants[:1] if "batch_invariant" in problem.features else variants


def forward_variants(problem: Problem) -> list[Knobs]:
    fitting = [
        knobs for knobs in _tilings(_FORWARD_TILES) if fits(problem, forward_config(problem, knobs))
    ]
    return _invariant(problem, fitting)


def forward_open_knobs(problem: Problem) -> Knobs:
    return {} if "batch_invariant" in problem.features else {"kv_splits": 0}


def backward_variants(problem: Problem) -> list[Knobs]:
    ordered = not problem.features.isdisjoint(("deterministic", "batch_invariant"))
    fitting: list[Knobs] = []
    for tiling, form in product(_tilings(_BACKWARD_TILES), ("split", "fused")[: 2 - ordered]):
        knobs = {**tiling, "backward": form}
        configs = backward_configs(problem, knobs)
        others = filter(None, (configs.values, configs.queries))
        if fits(problem, configs.keys) and all(fits(problem, config) for config in others):
            fitting.append(knobs)
    return _invariant(problem, fitting)
