"""The dense Hopper kernels compile without spills or serialised matmuls. No GPU is needed."""

from dataclasses import replace

import pytest
import torch

from attnkit.backends.cuda import backend, forward
from attnkit.backends.cuda.compiler import compile_program
from attnkit.dispatch.sample_functions import with_sample_program
from attnkit.errors import CompileError
from attnkit.functions.trace import trace
from attnkit.runtime.parameters import Struct
from tests.cuda_backend.compiling import assert_compiles_cleanly, faults, hopper_problem, programs

pytest.importorskip("cuda.bindings.nvrtc")

OPS = ("forward", "backward")
DIMS = ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512))
FEATURES = (
    "causal window softcap",
    "causal alibi",
    "mask",
    "mask float_mask alibi",
    "mask float_mask mask_grad softcap",
    "varlen causal",
    "dropout",
    "deterministic",
    "mask padding_mask dropout",
)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dims", DIMS, ids=str)
def test_each_head_dim_compiles_cleanly(op, dims, request):
    calls = [("", "bfloat16"), ("causal", "float16")]
    turn = (DIMS.index(dims) + OPS.index(op)) % 2
    for call in calls if request.config.getoption("--exhaustive") else [calls[turn]]:
        assert_compiles_cleanly(hopper_problem(op, *dims, *call))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("features", FEATURES)
def test_each_option_compiles_cleanly(op, features, request):
    sampled = [DIMS[(FEATURES.index(features) + 2) % len(DIMS)] if op == "backward" else (128, 128)]
    for dims in DIMS if request.config.getoption("--exhaustive") else sampled:
        assert_compiles_cleanly(hopper_problem(op, *dims, features))


@pytest.mark.parametrize("op", OPS)
def test_functions_compile_cleanly(op, request):
    everything = request.config.getoption("--exhaustive")
    for features in ("mask_mod varlen", "score_mod"):
        for dims in DIMS if everything else [(128, 128)]:
            assert_compiles_cleanly(with_sample_program(hopper_problem(op, *dims, features)))


def test_a_light_score_function_gets_the_tiles_of_a_plain_call():
    slopes, plain = torch.ones(4), hopper_problem("forward", features="causal")

    def score_mod(score, b, h, i, j):
        return 30 * torch.tanh(score / 30) - slopes[h] * (i - j).abs()

    program = trace(torch.device("cpu"), None, score_mod, "float32").program
    problem = replace(plain, features=plain.features | {"score_mod"}, program=program)
    assert forward.variants(problem) == forward.variants(plain)
    assert_compiles_cleanly(problem, knobs={"block_m": 192, "block_n": 80})


def test_a_learned_table_of_biases_does_not_spill():
    problem = with_sample_program(hopper_problem("backward", features="score_mod captured_grad"))
    assert faults(programs(problem)[0]) == []


@pytest.mark.parametrize("dims", [(64, 64), (512, 512)], ids=str)
def test_the_pass_for_exact_deltas_compiles_cleanly(dims):
    problem = hopper_problem("backward", *dims, "mask float_mask softcap dropout", q_len=1)
    assert programs(problem)[-2].constants["deltas"]
    assert faults(programs(problem)[-2]) == []


def test_each_switch_selects_another_kernel():
    problem = hopper_problem("forward")
    sources = {
        programs(problem, policy=rows, knobs={"prefetch": prefetch})[0].source()
        for rows in ("blockm64", "blockm128")
        for prefetch in (True, False)
    }
    assert len(sources) == 4
    assert_compiles_cleanly(problem, policy="no-prefetch", knobs={"block_m": 64})


@pytest.mark.parametrize("op", OPS)
def test_every_claimed_size_has_a_variant(op):
    heaviest = "mask float_mask dropout softcap alibi"
    for head_dim in range(8, 513, 24):
        for value_dim in (8, head_dim, 256, 512):
            for features in ("", heaviest, heaviest + " deterministic"):
                assert backend.variants(hopper_problem(op, head_dim, value_dim, features))


def test_a_spill_would_be_noticed():
    (program,) = programs(hopper_problem("forward", 256))
    crowded = replace(program, constants={**program.constants, "query_in_registers": True})
    assert faults(crowded)


def test_a_wrong_idea_of_a_struct_does_not_compile():
    program = programs(hopper_problem("forward", features="mask"))[-1]
    swapped = Struct("ScanShape", "rows:i heads:i keys:i")
    with pytest.raises(CompileError, match="static assertion"):
        compile_program(replace(program, structs=[swapped]))
