"""Page scales, packed caches and pools with gaps, against the oracle."""

from itertools import product

from attnkit.backends.hip.building import spills
from attnkit.backends.hip.chips import CDNA_ARCHS
from attnkit.backends.hip.emulator import recording
from attnkit.testing import Shape, serving
from attnkit.testing.serving.cases import coherent
from tests.hip.support import DCU, emulating
from tests.serving.layouts import check_scales_after_keys


def case(op, features, rows, dims=(576, 512), **more):
    sizes = {"head_dim": dims[0], "value_dim": dims[1], "head_counts": (5, 1)}
    return coherent(
        serving.ServingCase(
            backend="hip",
            op=op,
            features=frozenset(f"lse {features}".split()),
            knobs={"block_m": rows},
            shapes=(Shape(2, 2, 100),),
            **{"dtype": "bfloat16", **sizes, **more},
        )
    )


CASES = [
    case("mla_decode", "packed_584 indices", 16),
    case("mla_decode", "packed_656 causal", 64),
    case("mla_decode", "packed_528 indices sinks", 64),
    case("mla_decode", "packed_656 indices", 16, page_size=7),
    case("mla_decode", "packed_584 causal window", 64),
    case("mla_decode", "padded_pages indices", 16),
    case("paged", "page_scales causal", 128, (96, 48), kv_dtype="float8_e4m3fnuz"),
    case("paged", "page_scales causal mask_mod", 16, (128, 128), kv_dtype="int8", dtype="float16"),
    case("paged", "page_scales varlen", 64, (256, 256), kv_dtype="float8_e5m2"),
]


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        chosen = list(zip(("gfx942", "gfx950"), CASES, strict=False))
        if metafunc.config.getoption("--exhaustive"):
            chosen = list(product((*CDNA_ARCHS, DCU), CASES))
        metafunc.parametrize(("arch", "case"), chosen, ids=[f"{a}-{c.id}" for a, c in chosen])


def test_case(arch, case):
    with emulating(arch), recording() as runs:
        serving.check_case(case)
    assert "attnkit_paged" in {run.code.name for run in runs}
    for run in runs:
        assert not spills(run.code), run.code.name
        assert not run.conflict_cycles, run.code.name


def test_int8_pages_with_a_scale_after_each_key_are_aligned_to_4_bytes():
    with emulating("gfx90a"):
        check_scales_after_keys("hip")
