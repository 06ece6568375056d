"""The seeded fuzzer of tests/ops, for the serving ops."""

import random
from dataclasses import replace
from itertools import islice

from attnkit.testing import Shape, serving
from tests.ops.poison import Poisoned
from tests.ops.support import DEVICE, ON_GPU, TARGET, random_length
from tests.serving.support import BACKENDS


def budget(exhaustive):
    """How many combinations, each of which may cost a compile, and how many shapes for each."""
    if ON_GPU:
        return (8, 25) if exhaustive else (1, 10)
    return (16, 4) if exhaustive else (1, 2)


def random_shape(rng, op):
    if op in ("append", "mla_preprocess"):
        tokens = random_length(rng, 200 if ON_GPU else 32)
        return Shape(1, tokens, tokens)
    longest = 1500 if ON_GPU else 96
    prefill = random_length(rng, longest // 5) if op == "paged" else 1
    return Shape(
        rng.randint(1, 4), rng.choice((1, rng.randint(1, 4), prefill)), random_length(rng, longest)
    )


def pytest_generate_tests(metafunc):
    combinations, shapes = budget(metafunc.config.getoption("--exhaustive"))
    rng = random.Random(7)
    found = [
        replace(case, shapes=tuple(random_shape(rng, op) for _ in range(shapes)))
        for op in serving.OPS
        for backend in BACKENDS[op].values()
        for case in islice(serving.random_cases(backend, TARGET, op, seed=7), combinations)
    ]
    metafunc.parametrize("case", found, ids=lambda case: case.id)


def test_random_calls(case):
    with Poisoned() as poison:
        assert serving.check_case(case, DEVICE) <= 1
    poison.assert_bands_intact()
