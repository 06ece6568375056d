"""`causal` and `qq_bias` for each request."""

import math

import pytest
import torch

import attnkit
from attnkit.testing import serving
from tests.cuda_backend.conftest import simulator  # noqa: F401
from tests.ops.support import DEVICE, ON_GPU, normal
from tests.serving.support import ints, paged, same_bits
from tests.serving.test_faults import HALF, backend, on  # noqa: F401

CAUSAL = torch.tensor([True, False, True, False], device=DEVICE)


def batch(**more):
    return paged([70, 9, 3, 40], [5, 4, 3, 1], dtype=HALF) | {"return_lse": True, **more}


def trees(*lead):
    return (normal(*lead, 5, 5, seed=3) > 0) | torch.eye(5, dtype=torch.bool, device=DEVICE)


def biases():
    return normal(4, 5, 5, seed=4).masked_fill(~trees(4), -math.inf)


def ranges():
    return ints([[[0, 0], [66, 68]], [[0, 7], [0, 0]], [[0, 1], [2, 2]], [[3, 39], [0, 0]]])


def test_they_combine_on_every_backend(backend, request):  # noqa: F811
    if backend in ("hip", "cuda") and not (ON_GPU or request.config.getoption("--exhaustive")):
        pytest.skip("these kernels' own tests run mask functions")
    options = {"causal": CAUSAL, "window": (4, 2), "prefix_ranges": ranges(), "qq_bias": trees(4)}
    serving.check_paged(**on(backend, "paged", batch(**options)))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"causal": CAUSAL},
        lambda: {"causal": CAUSAL, "qq_bias": biases()[0], "mask": lambda b, h, i, j: j != h},
        lambda: {"causal": False, "qq_bias": trees()},
        lambda: {"qq_bias": biases(), "softcap": 2.0},
        lambda: {"causal": CAUSAL, "qq_bias": biases(), "score_mod": lambda s, b, h, i, j: s * 2},
    ],
)
def test_each_form_becomes_the_right_function(options):
    serving.check_paged(**batch(**options(), backend="reference"))


def test_a_sequence_gets_its_own_flag_and_tree():
    arguments = paged([70, 9, 5, 40], 5) | {"backend": "reference"}
    found = attnkit.paged_attention(**arguments, causal=CAUSAL, qq_bias=trees(4))
    for index, (causal, tree) in enumerate(zip(CAUSAL.tolist(), trees(4), strict=True)):
        alone = attnkit.paged_attention(**arguments, causal=causal, qq_bias=tree.float().log())
        torch.testing.assert_close(found[index], alone[index])


def test_a_mask_function_is_not_at_fault_on_a_key_that_causal_hides():
    behind = torch.ones(70, dtype=torch.bool, device=DEVICE)
    options = {"causal": CAUSAL | True, "mask": lambda b, h, i, j: behind[70 * (j > i) + j]}
    assert attnkit.paged_attention(**batch(**options))[0].isfinite().all()
    attnkit.check(DEVICE)


@pytest.mark.parametrize("bias", [lambda: trees(4), biases])
def test_a_bias_that_is_too_small_is_reported(bias):
    with pytest.raises(attnkit.InputError, match=r"outside a tensor.* at row 4"):  # noqa: PT012
        attnkit.paged_attention(**batch(qq_bias=bias()[:, :4, :4]))
        attnkit.check(DEVICE)


@pytest.mark.parametrize("causal", [CAUSAL, False], ids=["tensor", "flag"])
def test_compiled(causal):
    torch.compiler.reset()
    arguments = batch(causal=causal, qq_bias=trees(4), backend="reference")
    compiled = torch.compile(attnkit.paged_attention, fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(**arguments), attnkit.paged_attention(**arguments))


def test_too_many_prefix_ranges_beside_a_causal_tensor_are_named():
    def explain(count, **options):
        spans = torch.zeros(len(CAUSAL), count, 2, dtype=torch.int32, device=DEVICE)
        return attnkit.explain(**batch(prefix_ranges=spans, **options), op="paged")

    def long_mask(b, h, i, j):
        return sum(j * (n + 2) for n in range(40)) > i

    assert explain(192, causal=CAUSAL).backend
    assert explain(10**4, causal=True).backend
    with pytest.raises(attnkit.InputError, match=r"prefix_ranges has 193 ranges .* at most 192"):
        explain(193, causal=CAUSAL)
    with pytest.raises(attnkit.InputError, match=r"steps.* prefix_ranges has 192"):
        explain(192, causal=CAUSAL, mask=long_mask)
