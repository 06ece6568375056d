"""The dense `mma.sync` kernels' logic, on the CPU simulator."""

import pytest
import torch

from attnkit import KernelError, attention
from attnkit.backends.cuda import backend
from attnkit.testing import AccuracyError, Case, Shape, cases, check_call, check_case
from tests.cuda_backend.other_suites import passed_on_the_simulator
from tests.cuda_backend.simulator import simulated_device
from tests.ops import extremes
from tests.ops.hard_inputs import check_few_rows

SHAPES = (Shape(1, 140, 275), Shape(1, 200, 77))
# One for each size of shared memory. The other chips run the same source as these.
ARCHS = ("sm75", "sm80", "sm86")
on_an_a100 = pytest.mark.parametrize("arch", ["sm80"])


def training(features, dims, dtype="float16", shapes=SHAPES[:1], **knobs):
    sizes = {"head_dim": dims[0], "value_dim": dims[1], "shapes": shapes, "dtype": dtype}
    features = frozenset(features.split())
    return Case(backend="cuda", op="backward", features=features, knobs=knobs, **sizes)


# Warp pairs and lone warps, one and two stages and tiles, held rows, and each kind of pass.
SAMPLE = [
    ("sm80", training("causal gqa dropout lse", (64, 64), "bfloat16")),
    ("sm86", training("mask float_mask mask_grad softcap window", (40, 72), prefetch=False)),
    ("sm75", training("varlen causal softcap", (256, 256), shapes=(Shape(1, 70, 90),))),
]


@pytest.fixture
def exhaustive(request):
    if not request.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        chosen = list(SAMPLE)
        for arch in ARCHS * metafunc.config.getoption("--exhaustive"):
            for op in ("forward", "backward"):
                generated = cases(backend, simulated_device(arch), op, shapes=SHAPES)
                chosen += [(arch, case) for case in generated]
        metafunc.parametrize(("arch", "case"), chosen, ids=lambda x: getattr(x, "id", x))


def test_a_case_is_right_and_has_no_bank_conflict(simulator, case):
    def edit(path, text):
        # Nothing spills on the simulator, so half of the cases ask for the crowded form.
        text = text.replace("Config::kCrowded", "true") if len(case.features) % 2 else text
        return text.replace("Conflicts = false", "Conflicts = true")

    if case.knobs.get("schedule") != "stream_k":
        simulator.edit = edit
    check_case(case)


@on_an_a100
def test_growing_keys_and_their_strides_reach_a_prepared_call(simulator):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 2, rows, 32).half() for rows in (3, 140, 140))
    for length in (130, 131, 132, 133):
        keys, values = k[:, :, :length].contiguous(), v[:, :, :length]
        check_call(q, keys, values, backend="cuda", knobs={"schedule": "tiles"})


@on_an_a100
@pytest.mark.parametrize(
    ("line", "replacement", "error"),
    [
        ("wait_for_copies(), __syncthreads();", "wait_for_copies();", None),
        ("Conflicts = false", "Conflicts = true", "bank conflict"),
    ],
    ids=["no barrier", "no swizzle"],
)
def test_the_simulator_catches_a_broken_kernel(simulator, exhaustive, line, replacement, error):
    def edit(path, text):
        text = text.replace(line, replacement)
        return text.replace("(column / 8 ^ row)", "(column / 8)") if error else text

    simulator.edit = edit
    with pytest.raises((KernelError, AccuracyError), match=error):
        check_case(Case(backend="cuda", shapes=(Shape(1, 100, 900),), knobs={"schedule": "tiles"}))


@on_an_a100
def test_empty_mask_tiles_are_never_loaded(simulator, exhaustive):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 1, rows, 64).half().requires_grad_() for rows in (100, 400, 400))
    mask = torch.rand(100, 400) < 0.5
    mask[:, :128], mask[:, 128:256] = True, False
    check_call(q, k, v, mask=mask, backend="cuda")
    v.data[:, :, 128:256] = torch.nan
    out = attention(q, k, v, mask, backend="cuda")
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v))))


@on_an_a100
def test_the_passes_for_deltas_and_for_large_lses(simulator, exhaustive):
    check_few_rows("cuda")
    extremes.check_rows_hidden_by_a_number("sinks", backend="cuda")


@on_an_a100
@extremes.each_dense
def test_huge_and_tiny_values(simulator, exhaustive, name):
    extremes.check_dense(name, backend="cuda")


def test_the_edge_cases_of_every_backend(exhaustive):
    arguments = "--simulated-arch=sm86", "tests/ops/test_edge_cases.py"
    assert passed_on_the_simulator("cuda", *arguments) >= 10
