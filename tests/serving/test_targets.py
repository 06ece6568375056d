"""The Triton serving kernels compile for AMD and NVIDIA chips, and fit them."""

import pytest

from attnkit.backends.triton import backend
from attnkit.dispatch.device import describe_device
from attnkit.testing.serving import ServingCase
from tests.triton_backend.support import assert_survey_finds_nothing


@pytest.mark.timeout(3600)
def test_compiled_for_absent_chips(request):
    assert_survey_finds_nothing("tests.serving.survey", "all", request)


@pytest.mark.parametrize("arch", ["sm80", "sm86", "sm90", "sm120", "gfx928", "gfx942", "gfx1100"])
@pytest.mark.parametrize("op", ["paged", "mla_decode"])
def test_every_head_dim_has_a_variant(arch, op):
    capability = backend.capabilities[op]
    for dtype in ("bfloat16", "float32"):
        for dim in (1, 64, 96, 192, 256, 257, 384, 400, 512, 576):
            for value_dim in {1, dim // 2 + 1, min(dim, capability.sizes["value_dim"][-1])}:
                case = ServingCase(op=op, dtype=dtype, head_dim=dim, value_dim=value_dim)
                problem = case.problem(describe_device(arch))
                usual = op == "paged" or dim - value_dim <= 64
                assert backend.variants(problem) or not usual, case.id
