"""Every backend against the oracle on what it claims, and refusing what it does not."""

from dataclasses import replace
from itertools import islice, permutations

import pytest
import torch

import attnkit
from attnkit.dispatch import registry
from attnkit.dispatch.decision import decide
from attnkit.dispatch.device import describe_device
from attnkit.ops.checks import FLOATS, FP8, dtype_name
from attnkit.testing import (
    Shape,
    cases,
    check_call,
    check_case,
    make_arguments,
    ragged_shapes,
    random_cases,
    run_call,
)
from attnkit.testing.cases import OPTIONAL_FEATURES, coherent
from attnkit.testing.cover import cover
from tests.ops.support import BACKENDS, DEVICE, ON_GPU, TARGET, claims, every_backend, qkv

OPS = ("forward", "backward")
FP8_NAMES = ("float8_e4m3fn", "float8_e5m2")
# The interpreter takes milliseconds a tile.
INTERPRETED_SHAPES = (Shape(1, 70, 139), Shape(2, 41, 19))


def shapes_for(*names):
    return INTERPRETED_SHAPES if "triton" in names and not ON_GPU else None


def affordable(case):
    """The interpreter walks a wide head in many chunks, so that gets one small shape."""
    if case.shapes == INTERPRETED_SHAPES and case.head_dim > 128:
        return replace(case, shapes=(Shape(1, 19, 35),))
    return case


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        whole = metafunc.config.getoption("--exhaustive")
        found = [
            case if whole else affordable(case)
            for name, backend in BACKENDS.items()
            for op in OPS
            for case in cases(backend, TARGET, op, shapes=shapes_for(name), exhaustive=whole)
        ]
        metafunc.parametrize("case", found, ids=lambda case: case.id)


def test_claim(case):
    for shape in case.shapes:
        decision = attnkit.explain(**make_arguments(case, shape, DEVICE), op=case.op)
        assert decision.backend == case.backend
        assert decision.knobs.items() >= case.knobs.items()
        assert decision.problem.features == case.problem(TARGET, shape).features
    check_case(case, DEVICE)


@every_backend
@pytest.mark.parametrize("op", OPS)
def test_the_cases_leave_out_no_claim(backend, op):
    capability = BACKENDS[backend].capabilities[op]
    problems = [case.problem(TARGET) for case in cases(BACKENDS[backend], TARGET, op)]
    whole = [rule for rule in capability.exclusions if not rule.sizes and not rule.lacks]
    here = [rule for rule in whole if replace(rule, has=(), dtypes=("*",)).applies(problems[0])]
    features = set(capability.features) & {*OPTIONAL_FEATURES, "value_dim"}
    features -= {"mask_grad", "captured_grad"} if op == "forward" else {"scales", "skip_threshold"}
    barred = {name for rule in here for name in rule.has}
    barred |= {"scales"} if any(set(FP8_NAMES) <= set(rule.dtypes) for rule in here) else set()
    barred |= {"padding_mask", "float_mask"} if "mask" in barred else set()
    assert features - barred <= {name for problem in problems for name in problem.features}
    if capability.head_dims:
        assert set(capability.head_dims) == {(p.head_dim, p.value_dim) for p in problems}
    if not any(rule.dtypes != ("*",) for rule in here):
        assert set(capability.dtypes) == {problem.dtype for problem in problems}


def unclaimed(backend, device, op):
    """Claimed cases, each with one thing added that the descriptor does not name."""
    capability = backend.capabilities[op]
    base = next(c for c in random_cases(backend, device, op) if not c.features)
    for name in set(OPTIONAL_FEATURES).difference(capability.features):
        needs = {"causal", "q_offset"} if "offset" in name else set()
        needs |= {"mask", "float_mask"} if name in ("mask_scale", "mask_grad") else set()
        needs |= {"mask"} if "mask" in name else {"dropout"} if "dropout" in name else set()
        if name in coherent({name, *needs}, op, base.dtype):
            yield name, replace(base, features=frozenset({name, *needs}))
    for dtype in map(dtype_name, FLOATS + FP8 if op == "forward" else FLOATS):
        if dtype not in capability.dtypes:
            yield dtype, replace(base, dtype=dtype)
    if capability.head_dims:
        yield "head dims", replace(base, head_dim=568, value_dim=8)
    if capability.alignment:
        yield "contiguous", replace(base, storage="strided")


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("backend", "arch"),
    [("sdpa", "cpu"), ("sdpa", "sm90"), ("triton", "sm80"), ("cuda", "sm90"), ("hip", "gfx942")],
)
def test_what_is_not_claimed_is_refused_with_a_reason(backend, arch, op):
    device = TARGET if arch == TARGET.arch else describe_device(arch)
    found = list(unclaimed(registry.backends()[backend], device, op))
    assert found
    for word, case in found:
        decision = decide(case.problem(device), backend=backend)
        assert decision.backend is None
        assert word in " ".join(decision.rejected[backend])
        if device is TARGET:
            with pytest.raises(attnkit.NoBackendError, match=word):
                run_call(make_arguments(case, case.shapes[0], DEVICE))


@pytest.mark.parametrize(("forward", "backward"), list(permutations(BACKENDS, 2)))
def test_any_forward_pairs_with_any_backward(forward, backward, tmp_path):
    policy = tmp_path / "pair.yaml"
    policy.write_text(
        "version: 1\nrules:\n"
        f"  - {{name: first, when: {{op: forward}}, prefer: [{forward}]}}\n"
        f"  - {{name: second, when: {{op: backward}}, prefer: [{backward}]}}\n"
    )
    shapes = (shapes_for(forward, backward) or ragged_shapes(300))[1:3]
    stream = random_cases(BACKENDS[backward], TARGET, "backward", shapes=shapes)
    first = BACKENDS[forward].capabilities["forward"]
    # Only the backend that drew the dropout can take the backward pass.
    draws_its_own = BACKENDS[forward].own_dropout or BACKENDS[backward].own_dropout
    common = [
        case
        for case in islice(stream, 1500)
        if case.head_dim == 64
        and not (draws_its_own and "dropout" in case.features)
        and not any(first.refusals(case.problem(TARGET, shape)) for shape in case.shapes)
    ]
    # The two halves meet in the LSE, in empty rows and in the dropout function.
    meeting = {"mask", "sinks", "dropout", "varlen", "softcap", "causal", "gqa"}
    chosen = cover(common, lambda case: case.features & meeting)[:2]
    assert chosen
    with attnkit.use_policy(policy):
        for case in chosen:
            for shape in case.shapes:
                arguments = make_arguments(case, shape, DEVICE) | {"backend": None, "knobs": None}
                assert [attnkit.explain(**arguments, op=op).backend for op in OPS] == [
                    forward,
                    backward,
                ]
                check_call(**arguments)


@every_backend
def test_deterministic_repeats_are_bit_equal(backend):
    length, repeats = (1100, 100) if ON_GPU else (70, 2)
    tensors = qkv(length, length, heads=4, kv_heads=2, grad=True)
    arguments = dict(zip("qkv", tensors, strict=True), causal=True, deterministic=True)
    if not claims(backend, **arguments):
        arguments |= {name: arguments[name].detach() for name in "qkv"}
    d_out = torch.randn_like(tensors[0])
    first = run_call(arguments | {"backend": backend}, d_out)
    for _ in range(repeats):
        again = run_call(arguments | {"backend": backend}, d_out)
        assert all(torch.equal(again[name], first[name]) for name in first)
