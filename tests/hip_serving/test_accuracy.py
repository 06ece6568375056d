"""Every chip, head dim, tile and feature against the oracle, through the public calls.

The whole cross product is chip x (16-bit pages, FP8 pages, FP8 queries, MLA) x head dims x tile x
prefetch. Each of its cases draws dtypes, heads, a page size, splits and features. CI runs a few
that show all of those.
"""

import random
from dataclasses import replace
from functools import cache

import pytest

import attnkit
from attnkit.backends.hip import backend
from attnkit.backends.hip.building import spills
from attnkit.backends.hip.chips import CDNA_ARCHS, FP8, NATIVE_FP8
from attnkit.backends.hip.emulator import recording
from attnkit.dispatch.device import describe_device
from attnkit.dispatch.packed_caches import PACKED_FEATURES
from attnkit.dispatch.problem import FUNCTION_FEATURES
from attnkit.testing import Shape, serving
from attnkit.testing.cover import cover
from attnkit.testing.serving.cases import OPTIONAL_FEATURES, coherent
from tests.hip.support import DCU, emulating, parametrize_cases
from tests.hip_serving.support import kernel_kinds

PADDED_DIMS = ((80, 80), (16, 208))
# test_stored_scales.py has these, and int8 pages.
ELSEWHERE = {"page_scales", "padded_pages", *PACKED_FEATURES}
HEADS = {"paged": ((4, 1), (6, 2), (20, 1)), "mla_decode": ((16, 1), (5, 1), (40, 1))}


def ragged_for(case):
    """Decoding, and two tiles of rows with the second one ragged, over several tiles of keys."""
    heads, kv_heads = case.heads
    return Shape(3, 1, 150), Shape(2, (case.knobs["block_m"] + 9) * kv_heads // heads + 1, 203)


def claimed(op):
    features = set(backend.capabilities[op].features) - ELSEWHERE
    return [name for name in OPTIONAL_FEATURES[op] if name in features]


def draw(rng, device, base, dtypes, knobs):
    options = [name for name in claimed(base.op) if name not in FUNCTION_FEATURES]
    while True:
        (dtype, kv_dtype), density = rng.choice(dtypes), rng.choice((0.1, 0.4, 0.7))
        features = {name for name in options if rng.random() < density}
        features |= {"causal"} if rng.random() < 0.4 else set()
        features -= {"nonpositive_scale"} if rng.random() < 0.4 else set()
        grouped = "gqa" in features or base.op == "mla_decode"
        splits = {} if "batch_invariant" in features else {"kv_splits": rng.choice((0, 1, 2, 3))}
        case = replace(
            base,
            dtype=dtype,
            kv_dtype=kv_dtype,
            features=frozenset(features),
            head_counts=rng.choice(HEADS[base.op]) if grouped else (2, 2),
            page_size=rng.choice((1, 7, 16, 64, 256)),
            knobs={**knobs, **splits},
            seed=rng.getrandbits(30),
        )
        case = coherent(case)
        if knobs in backend.variants(case.problem(device)):
            return replace(case, shapes=ragged_for(case))


@cache
def cross_product(seed=0):
    rng, found = random.Random(seed), []
    for arch in (*CDNA_ARCHS, DCU):
        device = describe_device(arch)
        for op, dtypes, dims in kernel_kinds(arch):
            padded = PADDED_DIMS if op == "paged" else ()
            for pair in (*dims, *padded):
                sizes = {"head_dim": pair[0], "value_dim": pair[1]}
                types = {"dtype": dtypes[0][0], "kv_dtype": dtypes[0][1]}
                base = serving.ServingCase(backend="hip", op=op, **sizes, **types)
                variants = backend.variants(base.problem(device))
                variants = rng.sample(variants, 2) if pair in padded else variants
                variants *= 2 if op == "mla_decode" else 1  # it has too few to show every feature
                found += [(arch, draw(rng, device, base, dtypes, knobs)) for knobs in variants]
    return found


def traits(item):
    arch, case = item
    # FP8's rules are loose, so what it shows stands for no other dtype.
    kind = (case.op, case.dtype in FP8, case.kv_dtype in FP8)
    if case.op == "mla_decode":
        # It is the paged kernel again, whose cases show each feature on each chip.
        own = [case.dtype, case.kv_dtype, (case.head_dim, case.value_dim), *case.knobs.items()]
        own += [*case.features, ("heads", case.heads)]
        tile = (arch, case.knobs["block_m"] == 16)
        return [(case.op, trait) for trait in (tile, (arch, case.dtype), *own * (arch != DCU))]
    if arch == DCU:
        return [(kind, arch, case.knobs["block_m"] == 16)]
    on_each_chip = [case.dtype, case.kv_dtype, case.knobs["block_m"] == 16]
    on_each_chip += [*(case.features if case.kv_dtype not in FP8 else case.features & {"scales"})]
    anywhere = [(case.head_dim, case.value_dim), *case.knobs.items(), *case.features]
    anywhere += [("lacks", name) for name in claimed(case.op) if name not in case.features]
    anywhere += [("page", case.page_size), ("heads", case.heads)]
    return [(kind, arch, trait) for trait in on_each_chip] + [(kind, trait) for trait in anywhere]


def pytest_generate_tests(metafunc):
    parametrize_cases(metafunc, cross_product, traits)


def test_case(arch, case, request, monkeypatch):
    if request.config.option.exhaustive:  # the check would double the time
        monkeypatch.setattr(backend, "needs_first_use_check", lambda device: False)
    with emulating(arch), recording() as runs:
        arguments = serving.make_arguments(case, case.shapes[0], "cpu")
        decision = attnkit.explain(**arguments, op=case.op)
        assert decision.backend == "hip"
        assert case.knobs.items() <= decision.knobs.items()
        serving.check_case(case)
    kernels = {run.code.name for run in runs}
    assert "attnkit_paged" in kernels
    if splits := case.knobs.get("kv_splits"):
        assert ("attnkit_merge" in kernels) == (splits > 1)
    for run in runs:
        assert not spills(run.code), run.code.name
        assert not run.conflict_cycles, run.code.name


@pytest.mark.parametrize(
    ("op", "archs"), [*(("paged", [a]) for a in CDNA_ARCHS), ("mla_decode", CDNA_ARCHS)]
)
def test_the_sample_has_every_claim(op, archs):
    sample = [c for chip, c in cover(cross_product(), traits) if chip in archs and c.op == op]
    arch = archs[0]
    capability = backend.capabilities[op]
    shown = {name for case in sample for name in case.problem(describe_device(arch)).features}
    shown |= set(FUNCTION_FEATURES)  # test_functions.py has these
    # Serving calls have no argument for it, because they always are.
    assert set(capability.features) - shown - ELSEWHERE <= {"deterministic", "value_dim"}
    assert {case.kv_dtype for case in sample} >= set(capability.kv_dtypes) - {"int8"}
    native = {dtype for dtype in capability.dtypes if dtype not in FP8 or dtype in NATIVE_FP8[arch]}
    assert {case.dtype for case in sample} == native
