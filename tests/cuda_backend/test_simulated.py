"""The dense Hopper kernels' logic, on the CPU simulator."""

import pytest
import torch

from attnkit import KernelError, attention
from attnkit.backends.cuda import backend
from attnkit.testing import AccuracyError, Case, Shape, cases, check_call, check_case
from tests.cuda_backend.other_suites import passed_on_the_simulator
from tests.cuda_backend.simulator import DEVICE
from tests.ops.hard_inputs import RISES, check_few_rows, check_gradient_over_whole_rows, rising
from tests.ops.test_remembered import (
    check_repeated_steps,
    check_repeats,
    check_steps_keep_nothing,
    check_steps_like_the_first,
)
from tests.ops.test_stream_k import check_streamed, each_call

SHAPES = (Shape(1, 140, 275), Shape(1, 200, 77))
MANY_TILES = Case(backend="cuda", shapes=(Shape(1, 100, 900),))


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        everything = metafunc.config.getoption("--exhaustive")
        generated = [
            case
            for op in ("forward", "backward")
            for case in cases(backend, DEVICE, op, shapes=SHAPES)[:: 1 if everything else 2]
        ]
        metafunc.parametrize("case", generated, ids=lambda case: case.id)


def test_generated_case(simulator, case):
    check_case(case)


@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_a_bound_launch_is_repeated_on_new_tensors(simulator, layout):
    check_repeats("cuda", layout, dtype=torch.bfloat16)
    check_steps_like_the_first("cuda", layout, dtype=torch.bfloat16)
    check_steps_keep_nothing("cuda", dtype=torch.bfloat16)


def test_a_remembered_backward_geometry_fits_the_call(simulator):
    check_repeated_steps("cuda", dtype=torch.bfloat16)


@each_call
def test_dense_calls_on_the_paged_kernel(simulator, options):
    check_streamed("cuda", options, "cpu")


@pytest.mark.parametrize("dims", [(264, 328), (64, 400), (400, 64)], ids=str)
def test_a_wide_result_is_summed_in_slices(simulator, dims):
    features = {"mask", "float_mask", "mask_grad"} if dims[0] > 64 else {"varlen", "gqa"}
    sizes = {"head_dim": dims[0], "value_dim": dims[1], "shapes": (Shape(1, 70, 90),)}
    check_case(Case(backend="cuda", op="backward", features=frozenset(features), **sizes))


def test_a_mask_gradient_under_a_softcap(simulator):
    features = frozenset({"mask", "float_mask", "mask_grad", "softcap"})
    check_case(Case(backend="cuda", op="backward", features=features, shapes=SHAPES[:1]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("schedule", ["tiles", "stream_k"])
def test_scores_that_rise_from_tile_to_tile(simulator, schedule, dtype):
    knobs = {"block_n": 64, "schedule": schedule}
    for rise in RISES:
        check_call(*rising(rise, dtype), return_lse=True, backend="cuda", knobs=knobs)


def test_the_gradients_of_a_handful_of_rows(simulator):
    check_few_rows("cuda")


def test_a_captured_gradient_that_sums_whole_rows(simulator):
    check_gradient_over_whole_rows("cuda")


@pytest.mark.parametrize("form", ["fused", "split"])
def test_a_small_step_launches_no_scan_fill_or_cast_of_its_own(simulator, form):
    torch.manual_seed(0)
    q, k, v = (torch.randn(3, 2, 110, 64).bfloat16().requires_grad_() for _ in "qkv")
    passes = ["attnkit_backward"] * (1 if form == "fused" else 2)
    options = {"backend": "cuda", "knobs": {"backward": form}}
    check_call(q, k, v, mask=torch.rand(3, 1, 1, 220)[..., ::2] < 0.6, dropout_p=0.1, **options)
    ending = ["attnkit_backward_finish"] * (form == "fused")
    assert simulator.launches == ["attnkit_forward", "attnkit_backward_prepare", *passes, *ending]
    simulator.launches.clear()
    check_call(q, k, v, mask=torch.randn(2, 110, 110).half().requires_grad_(), **options)
    assert not {"memset", "attnkit_mask_scan"} & set(simulator.launches)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_a_small_mask_hides_without_a_scan(simulator, dtype):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 2, n, 64).bfloat16().requires_grad_() for n in (70, 101, 101))
    mask = torch.rand(2, 1, 101, 70).mT < 0.5
    mask[0, 0, 5] = False
    mask = mask if dtype == torch.bool else torch.where(mask, torch.randn(70, 101), -1e9)
    check_call(q, k, v, mask=mask, backend="cuda")
    assert "attnkit_mask_scan" not in simulator.launches


def test_empty_mask_tiles_are_never_loaded(simulator):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 1, rows, 64).bfloat16() for rows in (100, 400, 400))
    mask = torch.rand(100, 400) < 0.5
    mask[:, :128], mask[:, 128:256] = True, False
    check_call(q, k, v, mask=mask, backend="cuda")
    # Only a kernel that skips the tile can get past values like these.
    v[:, :, 128:256] = torch.nan
    assert attention(q, k, v, mask, backend="cuda", knobs={"block_n": 128}).isfinite().all()


@pytest.mark.parametrize(
    ("line", "replacement", "error"),
    [
        ("shared_.k_pipeline.release(k_at_);", "", "deadlock"),
        ("full.arrive_expecting(sizeof(values));", "full.arrive();", None),
        ("finish_matmuls<0>(out);", "finish_matmuls<1>(out);", None),
    ],
    ids=["no release", "no wait for a copy", "no wait for a matmul"],
)
def test_the_simulator_catches_a_broken_kernel(simulator, line, replacement, error):
    simulator.edit = lambda path, text: text.replace(line, replacement)
    with pytest.raises((KernelError, AccuracyError), match=error):
        check_case(MANY_TILES)


def test_the_edge_cases_of_every_backend(simulator, request):
    names = "more_queries or size_of_zero or visible_nan or any_offset or stride_zero"
    chosen = "cuda" if request.config.getoption("--exhaustive") else f"cuda and ({names})"
    assert passed_on_the_simulator(chosen, "tests/ops/test_edge_cases.py") >= 10
