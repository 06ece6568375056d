"""The logic of the paged and MLA kernels, and of FP8 on Hopper, on the CPU simulator."""

from itertools import product

import pytest
import torch

from attnkit import KernelError, paged_attention
from attnkit.backends.cuda import backend
from attnkit.testing import AccuracyError, Shape, check_call, serving
from tests.cuda_backend.other_suites import passed_on_the_simulator
from tests.cuda_backend.simulator import DEVICE, simulated_device
from tests.serving.layouts import check_scales_after_keys

E4M3 = "float8_e4m3fn"
SHAPES = (Shape(2, 1, 420), Shape(1, 23, 167))
OPTIONS = "causal window softcap alibi sinks varlen kv_starts qq_bias prefix_ranges"


def paged(rows, keys, schedule, features="causal", dims=(128, 128), **more):
    return serving.ServingCase(
        backend="cuda",
        head_dim=dims[0],
        value_dim=dims[1],
        features=frozenset(f"lse {features}".split()),
        knobs={"block_m": rows, "block_n": keys, "schedule": schedule},
        **{"dtype": "bfloat16", "head_counts": (6, 2), "shapes": SHAPES, **more},
    )


def mla(rows, heads, features="causal", dims=(576, 512), **more):
    more = {"op": "mla_decode", "head_counts": (heads, 1), "shapes": (Shape(2, 2, 290),), **more}
    return paged(rows, rows, "stream_k", features, dims, **more)


def packed(rows, token_bytes, features):
    dims = (576 if token_bytes == 656 else 512, 512)
    return mla(rows, 5, f"packed_{token_bytes} {features}", dims, kv_dtype=E4M3)


DECODE = paged(16, 64, "stream_k", OPTIONS, (64, 64), page_size=7)
SAMPLE = [
    DECODE,
    paged(16, 64, "tiles", "causal scales", (192, 128), kv_dtype=E4M3),
    paged(128, 64, "tiles", f"{OPTIONS} alibi_sqrt", (96, 40), page_size=1),
    paged(64, 64, "stream_k", "scales", (80, 144), dtype=E4M3),
    paged(128, 128, "tiles", "causal varlen kv_starts", (96, 40), page_size=32),
    paged(128, 64, "tiles", "causal scales", (192, 80), kv_dtype=E4M3),
    mla(16, 5),
    mla(64, 40),
    mla(
        64,
        6,
        "varlen window sinks scales latent_heads",
        (512, 512),
        kv_dtype=E4M3,
        head_counts=(6, 2),
    ),
]
# Each with its chip. The second list runs only with --exhaustive.
FORMATS_AND_CHIPS = [
    ("sm90", paged(16, 16, "stream_k", "causal gqa", (512, 512))),
    ("sm90", packed(64, 584, "indices sinks")),
    ("sm80", paged(64, 32, "tiles", OPTIONS, (96, 48), page_size=7, kv_dtype=E4M3)),
    ("sm86", packed(16, 656, "causal")),
    ("sm75", paged(16, 64, "stream_k", "causal mask_mod", (64, 64), dtype="float16")),
]
MORE_FORMATS_AND_CHIPS = [
    ("sm90", paged(64, 32, "tiles", OPTIONS, (512, 512))),
    ("sm90", paged(16, 32, "tiles", "causal scales", (320, 272), kv_dtype=E4M3)),
    ("sm90", paged(128, 64, "tiles", "causal page_scales", (96, 48), kv_dtype="int8")),
    ("sm90", paged(16, 64, "stream_k", f"{OPTIONS} page_scales", kv_dtype=E4M3)),
    ("sm90", packed(64, 656, "indices")),
    ("sm90", packed(64, 528, "causal window")),
    ("sm90", mla(64, 40, "indices padded_pages")),
    ("sm80", paged(16, 64, "stream_k", "causal scales", kv_dtype=E4M3)),
    ("sm80", paged(64, 64, "mixed", "causal varlen")),
    ("sm89", paged(32, 16, "tiles", "causal batch_invariant", (256, 256))),
    ("sm120", paged(32, 32, "stream_k", "causal varlen mask_mod score_mod")),
    ("sm121", packed(16, 528, "indices")),
    ("sm75", mla(16, 20, dtype="float16")),
]


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        chosen = [("sm90", case) for case in SAMPLE] + FORMATS_AND_CHIPS
        if metafunc.config.getoption("--exhaustive"):
            chosen += MORE_FORMATS_AND_CHIPS + [
                (arch, case)
                for arch, op in product(("sm90", "sm80", "sm75"), ("paged", "mla_decode"))
                for case in serving.cases(backend, simulated_device(arch), op)
            ]
        ids = [f"{arch}-{case.id}" for arch, case in chosen]
        metafunc.parametrize(("arch", "case"), chosen, ids=ids)


def test_case(simulator, case):
    serving.check_case(case)


def test_the_edge_cases_of_every_backend(simulator, request):
    names = "garbage or visible_nan or a_bad_start or query_sees or mixed_sends"
    names += " or (batch_invariant and bfloat16)"
    chosen = "cuda" if request.config.getoption("--exhaustive") else f"cuda and ({names})"
    topics = "paged", "schedules", "hidden_pages", "faults"
    files = [f"tests/serving/test_{topic}.py" for topic in topics]
    assert passed_on_the_simulator(chosen, *files) >= 11


def test_int8_pages_with_a_scale_after_each_key_are_aligned_to_4_bytes(simulator):
    check_scales_after_keys("cuda")


def reported_steps(simulator, what):
    """Makes the decode kernel print `what` for each step."""
    step = "shared_.pipeline.wait(at_);"
    report = f'{step} if (threadIdx.x == 128) __builtin_printf("%d\\n", {what}), fflush(0);'
    simulator.edit = lambda path, text: (
        'extern "C" int fflush(void *);\n' + text.replace(step, report) if step in text else text
    )


def test_steps_that_a_mask_function_hides_are_skipped(simulator, capfd):
    reported_steps(simulator, "shared_.step_infos[at_.stage()].mixed")
    q, pages = torch.randn(1, 1, 1, 32).bfloat16(), torch.randn(1, 64, 1, 32).bfloat16()
    table, lengths = torch.zeros(1, 100, dtype=torch.int32), torch.tensor([6400])
    knobs = {"block_n": 64, "schedule": "tiles", "kv_splits": 1}
    options = {"mask": lambda b, h, i, j: (j < 4) | (i - j < 130), "knobs": knobs}
    serving.check_paged(q, pages, pages, table, lengths, backend="cuda", **options)
    assert capfd.readouterr().out.split() == ["1", "1", "0", "0"]


def test_stream_k_shares_a_ragged_batch_evenly(simulator, capfd):
    reported_steps(simulator, "blockIdx.x")
    lengths = torch.tensor([2, 64 * 54, 3, 64])
    q, pages = torch.randn(4, 1, 1, 32).bfloat16(), torch.randn(1, 64, 1, 32).bfloat16()
    table, knobs = torch.zeros(4, 54, dtype=torch.int32), {"block_n": 64}
    paged_attention(q, pages, pages, table, lengths, backend="cuda", knobs=knobs)
    steps = torch.tensor([int(block) for block in capfd.readouterr().out.split()]).bincount()
    assert len(steps) == 2 * DEVICE.units
    assert steps.sum() == 57
    assert steps.max() <= 11


@pytest.mark.parametrize(("kv_heads", "blocks"), [(1, 3), (2, 6), (3, 3)])
def test_a_small_decode_takes_one_block_a_unit_if_that_fills_them(
    simulator, capfd, kv_heads, blocks
):
    reported_steps(simulator, "blockIdx.x")
    q, pages = (torch.randn(1, n, kv_heads, 32).bfloat16() for n in (1, 64))
    table, knobs = torch.zeros(1, 24, dtype=torch.int32), {"block_n": 64}
    serving.check_paged(q, pages, pages, table, torch.tensor([1536]), backend="cuda", knobs=knobs)
    assert len(set(capfd.readouterr().out.split())) == blocks


def test_the_simulator_catches_a_stage_that_is_announced_early(simulator):
    simulator.edit = lambda path, text: text.replace("arrive_after_copies(full)", "full.arrive()")
    with pytest.raises((KernelError, AccuracyError)):
        serving.check_case(DECODE)


def test_fp8_forward_takes_scales_of_any_sign_and_broadcast_values(simulator):
    torch.manual_seed(0)
    q, k = (torch.randn(2, rows, 2, 128).to(torch.float8_e4m3fn) for rows in (70, 200))
    v = torch.randn(1, 200, 2, 128).to(q.dtype).expand(2, -1, -1, -1)
    scales = {"k_scale": torch.tensor([[0.5, -1.5], [0.0, 2.0]]), "v_scale": -3.0}
    check_call(q, k, v, **scales, layout="blhd", causal=True, return_lse=True, backend="cuda")
