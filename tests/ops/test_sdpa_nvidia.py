"""torch's NVIDIA kernels behind `sdpa`: on the GPU if there is one, and else on stand-ins."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnkit
from attnkit.backends import sdpa as sdpa_module
from attnkit.backends.sdpa import backend as sdpa
from attnkit.backends.sdpa import blocks
from attnkit.dispatch.device import describe_device
from attnkit.testing import cases, check_call, check_case, ragged_shapes
from tests.ops.hard_inputs import check_few_rows
from tests.ops.stand_ins import dispatched_as
from tests.ops.support import DEVICE, ON_GPU, TARGET, normal, packed, qkv

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="needs NVIDIA's kernels")
KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@pytest.fixture
def device():
    with nullcontext((TARGET, [])) if ON_GPU else dispatched_as("sm90") as (described, _):
        yield described


def on(kernel):
    return {"backend": "sdpa", "knobs": {"torch_kernel": kernel}}


def half(*lengths, **options):
    return qkv(*lengths, **{"heads": 4, "dtype": torch.float16, "grad": True} | options)


@pytest.mark.parametrize("op", ["forward", "backward"])
def test_generated_cases(device, op):
    found = cases(sdpa, device, op, shapes=ragged_shapes(200 if ON_GPU else 45))
    assert {case.knobs["torch_kernel"] for case in found} == set(KERNELS)
    for case in found:
        check_case(case, DEVICE)


def test_few_rows(device):
    check_few_rows("sdpa", with_options=False)


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_every_kind_of_band(device, kernel):
    for lengths in ((20, 45), (45, 20)):
        tensors = half(*lengths, kv_heads=2, dim=16)
        for offset, left, right in product((None, 0, -7, 30), (None, 3), (None, 0, 22)):
            options = {"q_offset": offset, "window": (left, right), **on(kernel)}
            check_call(*tensors, **options)
            check_call(*(x.detach() for x in tensors), **options, return_lse=True)


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("efficient", torch.float16), ("efficient", torch.float32), ("cudnn", torch.float16)],
    ids=str,
)
def test_masks_in_several_blocks(device, kernel, dtype, monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_ENTRIES", 1)
    tensors = half(150, 131, batch=2, kv_heads=2, dim=20, dtype=dtype)
    left_padding = torch.arange(131, device=DEVICE) >= torch.tensor([[0], [70]], device=DEVICE)
    bias = normal(4, 150, 131, dtype=dtype).masked_fill(~left_padding[1], -torch.inf)
    for mask in (left_padding[:, None, None], bias.requires_grad_(), bias[0, 0].detach().float()):
        for causal in (False, True):
            check_call(*tensors, mask=mask, causal=causal, **on(kernel))
            with torch.no_grad():
                check_call(*tensors, mask=mask, causal=causal, return_lse=True, **on(kernel))


@pytest.mark.parametrize("keys", [131, 192])
def test_cudnn_takes_masks(device, keys, monkeypatch):
    tensors = half(150, keys, batch=2, kv_heads=2, dim=64)
    padding = torch.arange(keys, device=DEVICE) >= torch.tensor([[0], [70]], device=DEVICE)
    masks = padding[:, None, None], normal(4, 150, keys, dtype=torch.float16)
    calls = [{"mask": mask, "causal": causal} for mask in masks for causal in (False, True)]
    for options in calls:
        check_call(*tensors, **options, **on("cudnn"))
    # Past the first-use checks, no other kernel may step in.
    monkeypatch.setattr(sdpa_module._FirstAble, "_last_resort", property(pytest.fail))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for options in calls:
            check_call(*tensors, **options, **on("cudnn"))


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (9, 2)}], ids=str)
def test_packed_calls_do_not_trust_the_hints(device, options):
    lengths = [150, 0, 5, 40], [140, 7, 0, 90]
    arguments = packed(*lengths, heads=4, kv_heads=2, tail=3, dtype=torch.float16, grad=True)
    arguments |= {"max_seqlen_q": 20, "max_seqlen_k": 1, **options, **on("flash")}
    check_call(**arguments)
    with torch.no_grad():
        check_call(**arguments, return_lse=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("rows", "keys"), [(64, 64), (65, 64), (20, 192), (200, 192)])
def test_keys_that_end_halfway_through_a_tile(device, rows, keys, causal):
    check_very_negative_scores(rows, keys, causal)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("keys", [32, 64, 96, 128, 130, 192, 320, 1088])
@pytest.mark.parametrize("more_rows", [-9, 0, 1, 100])
def test_very_negative_scores_on_cudnn(keys, more_rows, causal):
    check_very_negative_scores(keys + more_rows, keys, causal)


def check_very_negative_scores(rows, keys, causal):
    """Scores near 0, and then near -120."""
    generator = torch.Generator().manual_seed(0)
    for offset, dtype, layout in product((0, 31), (torch.bfloat16, torch.half), ("bhld", "blhd")):
        q = torch.randn(2, 4, rows, 64, generator=generator)
        k, v = torch.randn(2, 2, 2, keys, 64, generator=generator)
        q[..., 0], k[..., 0] = offset, -offset
        tensors = (x if layout == "bhld" else x.transpose(1, 2).contiguous() for x in (q, k, v))
        tensors = [x.to(DEVICE, dtype).requires_grad_() for x in tensors]
        check_call(*tensors, causal=causal, q_offset=0, layout=layout, **on("cudnn"))


@pytest.mark.parametrize(
    ("arch", "order"),
    [
        ("sm100", ["cudnn", "flash", "efficient"]),
        ("sm86", ["flash", "efficient", "cudnn"]),
        ("sm120", ["flash", "efficient", "cudnn"]),
        ("sm75", ["efficient"]),
    ],
)
def test_a_remembered_call_follows_torchs_order_and_switches(arch, order):
    tensors = [x.detach().cpu().requires_grad_() for x in half(40, 40)]
    with dispatched_as(arch) as (_, ran):
        check_call(*tensors, backend="sdpa")
        for first in range(len(order) + 1):
            ran.clear()
            with sdpa_kernel([SDPBackend.MATH, *(KERNELS[name] for name in order[first:])]):
                check_call(*tensors, backend="sdpa")
            kernels = [name for operator in ran for name in KERNELS if name in operator]
            assert kernels == order[first : first + 1] * 2


def test_an_old_cudnn_is_left_out(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    problem = attnkit.explain(*half(40, 40)).problem
    problem = replace(problem, device=describe_device("sm100", present=True))
    for version, first in ((91500, "flash"), (91501, "cudnn")):
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda version=version: version)
        assert sdpa.variants(problem)[0] == {"torch_kernel": first}
