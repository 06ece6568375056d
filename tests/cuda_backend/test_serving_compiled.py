"""The paged, MLA and FP8 kernels compile without spills or serialised matmuls."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from attnkit.backends.cuda import backend
from attnkit.backends.cuda.chips import CHIPS
from attnkit.dispatch.decision import decide
from attnkit.functions.trace import trace
from tests.cuda_backend.compiling import assert_compiles_cleanly, hopper_problem, on_chip

pytest.importorskip("cuda.bindings.nvrtc")

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
DIMS = ((64, 64), (128, 128), (192, 128), (256, 256))
EVERY_OPTION = "causal window softcap alibi alibi_sqrt sinks varlen kv_starts qq_bias prefix_ranges"


def paged(q_len, dims=(128, 128), features="causal", pages="bfloat16", **sizes):
    sizes = {"kv_heads": 8, "q_len": q_len, "page_size": 16, "kv_dtype": pages, **sizes}
    return hopper_problem("paged", *dims, features, **sizes)


def with_functions(problem):
    """Documents, and a table of biases by distance."""
    document, table = torch.zeros(2, 9, dtype=torch.int64), torch.zeros(32, 257)
    program = trace(
        table.device,
        lambda b, h, i, j: document[b, i] == document[b, j],
        lambda score, b, h, i, j: score + table[h, (i - j).clamp(-128, 128) + 128],
        "float32",
    ).program
    return replace(problem, program=program, features=problem.features | program.features)


def mla(heads, q_len=1, features="causal", **more):
    sizes = {"heads": heads, "kv_heads": 1, "q_len": q_len, "page_size": 64, **more}
    return hopper_problem("mla_decode", 576, 512, features, **sizes)


def packed(token_bytes, features="indices"):
    problem = mla(128, features=f"{features} packed_{token_bytes}", kv_dtype=E4M3)
    return replace(problem, head_dim=576 if token_bytes == 656 else 512)


def scaled(q_len, dims=(128, 128), pages="int8", alignment=4):
    return paged(q_len, dims, "causal page_scales", pages, alignment=alignment)


def on(arch, problem):
    """In float16 on a chip that lacks bfloat16."""
    if not CHIPS[arch].bfloat16:
        pages = problem.kv_dtype.replace("bfloat16", "float16")
        problem = replace(problem, dtype="float16", kv_dtype=pages)
    return on_chip(arch, problem)


def fp8(dims, features="scales", dtype=E4M3):
    return hopper_problem("forward", *dims, features, dtype)


SAMPLE = [
    paged(1),
    paged(1, features="causal scales", pages=E4M3),
    paged(8, features=EVERY_OPTION),
    paged(8, (64, 192)),
    paged(8, (64, 256)),
    paged(4096, features="causal varlen", kv_len=10**5),
    paged(4096, features="causal varlen scales", pages=E4M3, dtype=E4M3, batch=1),
    with_functions(paged(4096, features="causal varlen")),
    mla(16),
    mla(128, 2),
    mla(128, features="indices scales", kv_dtype=E4M3),
    fp8((128, 128)),
    fp8((256, 256), "causal", E5M2),
    packed(584),
    on("sm75", scaled(1, (512, 512))),
    on("sm80", paged(4096)),
    on("sm120", mla(128)),
]
ON_EVERY_CHIP = [
    *(paged(q_len, dims) for q_len, dims in product((1, 4096), (*DIMS, (512, 512)))),
    *(paged(q_len, features=f"{EVERY_OPTION} scales", pages=E4M3) for q_len in (1, 4096)),
    *(scaled(q_len, pages=pages) for q_len, pages in product((1, 4096), ("int8", E4M3))),
    *(with_functions(paged(q_len, features="causal varlen")) for q_len in (1, 4096)),
    mla(16),
    mla(128, features="indices scales", kv_dtype=E4M3),
]
REST = [
    *(
        paged(q_len, dims, features, pages)
        for q_len, dims in product((1, 8, 4096), DIMS)
        for features, pages in (("causal", "bfloat16"), (f"{EVERY_OPTION} scales", E4M3))
    ),
    *(with_functions(paged(q_len, dims)) for q_len, dims in product((1, 8, 32, 4096), DIMS)),
    *(mla(heads, features="causal batch_invariant") for heads in (16, 128)),
    *(mla(heads, 2, "causal varlen window sinks") for heads in (8, 128)),
    mla(16, 2, "causal varlen scales latent_heads", kv_dtype=E5M2, kv_heads=2),
    *(fp8(dims, features) for dims in DIMS for features in ("scales causal", "scales mask")),
    *(on(arch, problem) for arch in CHIPS for problem in ON_EVERY_CHIP),
    *(on(arch, packed(size)) for arch in CHIPS if arch != "sm75" for size in (656, 584, 528)),
]


def name_of(problem):
    sizes = f"{problem.q_len}x{problem.heads}x{problem.head_dim}"
    return f"{problem.device.arch}-{problem.op}-{sizes}-{problem.kv_dtype}-{len(problem.features)}"


def pytest_generate_tests(metafunc):
    if "problem" in metafunc.fixturenames:
        everything = metafunc.config.getoption("--exhaustive")
        metafunc.parametrize("problem", SAMPLE + REST * everything, ids=name_of)


def test_the_default_variant_compiles_cleanly(problem):
    assert_compiles_cleanly(problem)


@pytest.mark.parametrize(
    ("asked", "rows", "schedule"),
    [
        (paged(1), 16, "stream_k"),
        (paged(1, kv_heads=1), 64, "stream_k"),
        (paged(4), 16, "stream_k"),
        (paged(4, heads=64), 64, "stream_k"),
        (paged(2, heads=64), 16, "stream_k"),
        (paged(4096), 128, "tiles"),
        (paged(256, features="causal varlen", batch=121, kv_len=10**5), 128, "mixed"),
        (paged(1, features="batch_invariant"), 64, "tiles"),
        (paged(4096, features="batch_invariant"), 64, "tiles"),
        (mla(16), 16, "stream_k"),
        (mla(64), 64, "stream_k"),
    ],
)
def test_the_policy_fits_the_tile_to_the_rows(asked, rows, schedule):
    knobs = decide(asked, backend="cuda").knobs
    assert (knobs["block_m"], knobs["schedule"]) == (rows, schedule)


@pytest.mark.parametrize("pages", ["bfloat16", E4M3])
def test_every_claimed_size_has_each_tile_height(pages):
    for dims in product(range(16, 257, 48), repeat=2):
        variants = backend.variants(paged(1, dims, pages=pages))
        assert {knobs["block_m"] for knobs in variants if knobs["prefetch"]} == {16, 64, 128}


@pytest.mark.parametrize("arch", CHIPS)
def test_serving_calls_are_native_by_default(arch):
    for problem in (paged(1), paged(4096, (192, 128)), paged(1, (512, 512)), scaled(1), mla(128)):
        assert decide(on(arch, problem)).backend == "cuda"


@pytest.mark.parametrize("arch", ["sm75", "sm86", "sm90"])
def test_every_claimed_size_has_a_variant(arch):
    for dims, pages in product(
        product((16, 128, 144, 256, 272, 512), repeat=2), ("bfloat16", E4M3)
    ):
        assert backend.variants(on(arch, paged(1, dims, pages=pages)))
