"""The oracle is right, and the checks built on it can fail."""

import math
from dataclasses import replace

import pytest
import torch

import attnkit
from attnkit.backends.reference import ReferenceBackend
from attnkit.dispatch.planner import device_of
from attnkit.testing import (
    AccuracyError,
    assert_accurate,
    assert_accurate_quantized,
    cases,
    check_case,
    oracle,
    ragged_shapes,
)
from attnkit.testing.cover import cover

CPU = device_of(torch.device("cpu"))


def test_the_oracle_against_the_definition_in_scalars():
    q, k, v = torch.randn(1, 4, 3, 2), torch.randn(1, 2, 6, 2), torch.randn(1, 2, 6, 1)
    mask, (slopes, factors, sinks) = torch.randn(3, 6), torch.rand(3, 4)
    mask[1, 2] = -2e8
    options = {"alibi_slopes": slopes, "mask_scale": factors, "sinks": sinks, "softcap": 0.7}
    out, lse = oracle(q, k, v, mask, window=(2, 1), scale=0.9, **options)
    for h in range(4):
        for i in range(3):
            p, total, summed = i + 3, math.exp(sinks[h]), 0.0
            for j in range(6):
                if p - 2 <= j <= p + 1 and mask[i, j] > -1e8:
                    s = 0.7 * math.tanh(0.9 * float(q[0, h, i] @ k[0, h // 2, j]) / 0.7)
                    weight = math.exp(s - slopes[h] * abs(p - j) + mask[i, j] * factors[h])
                    total, summed = total + weight, summed + weight * float(v[0, h // 2, j])
            assert float(out[0, h, i]) == pytest.approx(summed / total, abs=1e-5)
            assert float(lse[0, h, i]) == pytest.approx(math.log(total), abs=1e-5)


@pytest.mark.parametrize(
    ("dtype", "gradient", "allowed"),
    [
        (torch.bfloat16, False, 2 * 0.5 + 2 * 2**-7 * 8),
        (torch.float16, True, 3 * 0.5 + 2 * 2**-10 * 8),
        (torch.float32, False, 2 * 0.5 + 32 * 2**-23 * 8),
    ],
)
def test_the_rule_at_its_limit(dtype, gradient, allowed):
    exact = torch.tensor([8.0, 0.0, -math.inf], dtype=torch.float64)
    step, plain = torch.tensor([0.0, 1.0, 0.0]).double(), (exact + 0.5).to(dtype)
    assert assert_accurate(exact + step * allowed, exact, plain, gradient=gradient) == 1
    with pytest.raises(AccuracyError, match="exceeds"):
        assert_accurate(exact + step * allowed * (1 + 1e-9), exact, plain, gradient=gradient)


@pytest.mark.parametrize(
    "wrong", [[math.nan, -math.inf], [-math.inf, -math.inf], [1.0, -1e30], [1]]
)
def test_a_non_finite_error_or_another_shape_fails(wrong):
    exact = torch.tensor([1.0, -math.inf], dtype=torch.float64)
    with pytest.raises(AccuracyError):
        assert_accurate(torch.tensor(wrong), exact, exact.float())
    with pytest.raises(AccuracyError):
        assert_accurate_quantized(torch.tensor(wrong), exact, 0.05)


class Faulty(ReferenceBackend):
    name = "faulty"

    def __init__(self, op, fault):
        super().__init__()
        self.op, self.fault = op, fault

    def kernel(self, problem, knobs):
        kernel = super().kernel(problem, knobs)
        if problem.op != self.op:
            return kernel
        if self.op == "forward":
            return lambda call: kernel(replace(call, **self.fault(call)))
        return lambda call: kernel(
            replace(call, forward=replace(call.forward, **self.fault(call.forward)))
        )


FAULTS = {
    "no softcap": lambda call: {"softcap": None},
    "no slopes": lambda call: {"alibi_slopes": None},
    "no mask scale": lambda call: {"mask_scale": None},
    "always top-left": lambda call: {"q_offset": 0},
    "window too long": lambda call: {"left": call.left and call.left + 1},
    "another seed": lambda call: {"seed": None if call.seed is None else call.seed + 1},
    "scale 3% off": lambda call: {"scale": call.scale * 1.03},
}


@pytest.mark.parametrize("op", ["forward", "backward"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_generated_cases_catch_a_fault(op, fault):
    backend = Faulty(op, FAULTS[fault])
    backend.capabilities = {
        name: replace(capability, head_dims=[(8, 8)], dtypes=["bfloat16"])
        for name, capability in backend.capabilities.items()
    }
    attnkit.register_backend(backend)
    try:
        with pytest.raises(AccuracyError):
            max(map(check_case, cases(backend, CPU, op, shapes=ragged_shapes(60))))
    finally:
        attnkit.unregister_backend("faulty")


def test_the_cover_is_whole_and_short():
    assert cover(["a", "abc", "cd", "b", "de"], set) == ["abc", "de"]
