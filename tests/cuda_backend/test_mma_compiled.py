"""The dense `mma.sync` kernels compile for their own chips without spills. No GPU is needed."""

from dataclasses import replace
from itertools import product

import pytest

from attnkit.backends.cuda import backend
from attnkit.backends.cuda.backward_passes import delta_shape
from attnkit.backends.cuda.chips import MMA_ARCHS
from attnkit.dispatch.device import describe_device, standing_in
from attnkit.dispatch.sample_functions import with_sample_program
from tests.cuda_backend.compiling import (
    assert_compiles_cleanly,
    faults,
    hopper_problem,
    on_chip,
    programs,
)

pytest.importorskip("cuda.bindings.nvrtc")

OPS = ("forward", "backward")
DIMS = ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256))
FEATURES = (
    "causal",
    "causal window softcap",
    "causal alibi",
    "mask",
    "mask float_mask mask_grad softcap",
    "varlen causal",
    "mask padding_mask dropout",
    "deterministic",
    "mask_mod varlen",
    "score_mod",
)
# Every chip, with the tiles that come nearest to the limit of 255 registers.
SAMPLE = [
    ("sm80", "forward", (128, 128), "varlen causal"),
    ("sm80", "backward", (128, 128), "causal"),
    ("sm75", "backward", (256, 256), "causal"),
    ("sm86", "backward", (128, 128), "dropout"),
    ("sm87", "forward", (128, 128), "causal window softcap"),
    ("sm89", "backward", (64, 64), "mask padding_mask dropout"),
    ("sm120", "forward", (128, 128), "score_mod"),
    ("sm121", "backward", (128, 128), "causal alibi"),
]


def problem_on(arch, op, dims, features, **sizes):
    dtype = "float16" if arch == "sm75" else "bfloat16"
    problem = on_chip(arch, hopper_problem(op, *dims, features, dtype, **sizes))
    return with_sample_program(problem) if "_mod" in features else problem


def pytest_generate_tests(metafunc):
    if "call" in metafunc.fixturenames:
        whole = metafunc.config.getoption("--exhaustive")
        calls = list(product(MMA_ARCHS, OPS, DIMS, FEATURES)) if whole else SAMPLE
        metafunc.parametrize("call", calls, ids=lambda call: "-".join(map(str, call)))


def test_the_default_tiles_compile_cleanly(call):
    problem = problem_on(*call)
    assert programs(problem)[0].path == f"cuda/mma/{problem.op}.cu"
    assert_compiles_cleanly(problem)


def test_a_kernel_that_spills_is_compiled_again_in_its_crowded_form():
    (program,) = programs(problem_on("sm75", "forward", (96, 96), "mask"))[:1]
    assert faults(replace(program, if_it_spills={}))
    assert faults(program) == []


def test_a_hopper_compiles_turings_kernel_for_itself():
    problem = problem_on("sm75", "forward", (64, 64), "causal")
    problem = replace(problem, device=standing_in(describe_device("sm90"), "sm75"))
    (program,) = programs(problem)
    assert program.options[0].endswith("sm_90")
    assert not program.target.chip.async_copies
    assert faults(program) == []


@pytest.mark.parametrize("arch", ["sm75", "sm80", "sm86"])
@pytest.mark.parametrize("op", OPS)
def test_every_claimed_size_has_a_variant(arch, op, request):
    heaviest = "mask float_mask dropout softcap alibi"
    whole = request.config.getoption("--exhaustive")
    dims = range(32, 257, 32) if whole else (8, 160, 256)
    functions = "mask_mod score_mod dropout captured_grad"
    kinds = ("", heaviest + " deterministic", heaviest + " mask_grad", functions)
    for pair, features in product(product(dims, dims), kinds):
        problem = problem_on(arch, op, pair, features)
        assert backend.variants(problem), (pair, features)
        assert op == "forward" or delta_shape(problem).deltas
