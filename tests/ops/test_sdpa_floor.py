"""No chip is left to `reference` where torch has a fused kernel."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import attnkit
from attnkit.backends.sdpa import backend as sdpa
from attnkit.backends.sdpa import blocks, public
from attnkit.compat import patch_sdpa
from attnkit.dispatch.decision import decide
from attnkit.dispatch.shapes import named_device, read_shape
from attnkit.testing import cases, check_call, check_case, ragged_shapes
from tests.ops.stand_ins import dispatched_as


@pytest.fixture
def other():
    """The CPU stands in for a device on which attnkit knows only torch's public call."""
    with dispatched_as("mps") as (device, _):
        yield device


def tensors(rows=150, keys=150):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 4, rows, 8), (2, 2, keys, 8), (2, 2, keys, 8)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(
    "chip",
    ["V100", "T4", "A100", "RTX 4090", "B200", "sm110", "gfx906", "RX 9070", "mps", "xpu", "npu"],
)
def test_the_default_is_never_reference(chip, tmp_path):
    no_triton = tmp_path / "no-triton.yaml"
    no_triton.write_text("version: 1\nrules:\n  - avoid: [triton, fa4, cuda]\n")
    options = ("fp16,causal", "fp16,window", "fp16,padding_mask", "fp16,mask_grad", "fp32")
    options += ("fp16,varlen,causal", "fp32,varlen")
    options += ("fp16,causal,dropout", "fp32,padding_mask,dropout") * (chip != "mps")
    for sizes, option in product(("2x2048x8x64", "2x1/2048x8/2x256"), options):
        for problem in read_shape(f"{sizes},train,{option}", named_device(chip)):
            assert decide(problem, policy=no_triton).backend == "sdpa"


@pytest.mark.parametrize("op", ["forward", "backward"])
def test_generated_cases_through_the_public_call(other, op, monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_ENTRIES", 1)
    monkeypatch.setattr(blocks, "_LEAST_ROWS", 16)
    found = cases(sdpa, other, op, shapes=ragged_shapes(45))
    assert {"mask", "window", "gqa", "varlen"} <= {name for case in found for name in case.features}
    for case in found:
        check_case(
            replace(case, head_dim=min(case.head_dim, 17), value_dim=min(case.value_dim, 33))
        )


def test_only_a_fused_kernel_gets_all_rows_at_once(other, monkeypatch):
    check_call(*tensors(), causal=True)
    attend, heights = public._attend, []
    monkeypatch.setattr(blocks, "_MOST_ENTRIES", 1)
    monkeypatch.setattr(
        public, "_attend", lambda q, *x: heights.append(q.shape[2]) or attend(q, *x)
    )
    check_call(*tensors(), causal=True)
    with sdpa_kernel(SDPBackend.MATH):
        check_call(*tensors(), causal=True)
    assert heights == [150, 150, *[64, 64, 22] * 2]


def test_no_other_backward_pass_follows_a_forward_pass_without_an_lse(other, tmp_path):
    policy = tmp_path / "mixed.yaml"
    policy.write_text("version: 1\nrules:\n  - when: {op: backward}\n    prefer: [reference]\n")
    assert attnkit.explain(*tensors(), policy=policy).backend == "sdpa"
    check_call(*tensors(), policy=policy)
    assert attnkit.explain(*tensors(), return_lse=True).backend == "reference"


def test_torchs_backward_pass_runs_inside_an_operator_a_checkpoint_and_the_patch(other):
    inputs = tensors(20, 30)

    def layer(*inputs):
        return attnkit.attention(*inputs, causal=True).square().sum()

    expected = torch.autograd.grad(
        attnkit.testing.oracle(*inputs, causal=True)[0].square().sum(), inputs
    )
    with patch_sdpa():
        found = [
            torch.autograd.grad(checkpoint(layer, *inputs, use_reentrant=False), inputs),
            torch.func.grad(layer, (0, 1, 2))(*inputs),
        ]
    torch.testing.assert_close(found, [expected] * 2, atol=1e-4, rtol=1e-4)


def test_a_cpu_follows_torchs_switch():
    with sdpa_kernel(SDPBackend.MATH), torch.profiler.profile() as profile:
        check_call(*tensors(20, 30), backend="sdpa")
    assert not any("flash" in event.name for event in profile.events())


def test_a_radeon_gets_torchs_call_first_only_where_that_is_fused(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    q, k, v = tensors(20, 30)
    with dispatched_as("gfx1100"):
        assert attnkit.explain(q, k, v).backend == "sdpa"
        check_call(q, k, v, causal=True)
        # The CPU's kernel, which stands in, has no gradient for a mask.
        learned = attnkit.explain(q, k, v, torch.zeros(20, 30, requires_grad=True))
        assert learned.rejected["sdpa"] == ["has no kernel that fits gfx1100"]
