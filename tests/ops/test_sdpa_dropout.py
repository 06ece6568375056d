"""Dropout that torch's kernels draw: on the GPU if there is one, and else on stand-ins."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import attnkit
from attnkit.backends.sdpa import blocks
from attnkit.testing import assert_accurate, check_call
from tests.ops.stand_ins import dispatched_as
from tests.ops.support import DEVICE, ON_GPU, normal, qkv

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="needs NVIDIA's kernels")
SHARE = 0.25


@pytest.fixture
def nvidia():
    with nullcontext() if ON_GPU else dispatched_as("sm90"):
        yield


@pytest.fixture
def other():
    """The CPU stands in for a device on which attnkit knows only torch's public call."""
    with dispatched_as("xpu"):
        yield


def on(kernel):
    return {"backend": "sdpa", "knobs": {"torch_kernel": kernel}}


def half(rows=70, keys=90):
    return qkv(rows, keys, batch=2, heads=4, kv_heads=2, dim=32, dtype=torch.float16, grad=True)


def seeded(attend, *tensors):
    torch.manual_seed(3)
    return attend(*tensors)


def kept_by(attend, q, k, v):
    """Which weights survive, read off the outputs for equal scores and one-hot values."""
    zeros = torch.zeros_like(q).requires_grad_()
    keys, dim = v.shape[2:]
    one_hot = torch.eye(keys, keys + -keys % dim).to(v).split(dim, 1)
    outs = [seeded(attend, zeros, k, x.expand_as(v).contiguous()) for x in one_hot]
    return torch.cat(outs, 3)[..., :keys] > 0


def check_dropout(attend, tensors, bias, between=nullcontext):
    """Holds both passes to the accuracy rule. `bias` is `-inf` wherever `attend` hides a key."""
    with between():
        kept, out = kept_by(attend, *tensors), seeded(attend, *tensors)
    visible = (bias > -torch.inf).expand_as(kept)
    assert abs(kept[visible].float().mean() - (1 - SHARE)) < 0.03
    assert not torch.equal(kept, kept[:, :1].expand_as(kept))
    d_out = torch.randn_like(out)
    leaves = [x for x in (*tensors, bias) if x.requires_grad]
    found = out, *torch.autograd.grad(out, leaves, d_out)

    def maths(dtype):
        q, k, v, added = (x.detach().to(dtype).requires_grad_() for x in (*tensors, bias))
        scores = q @ k.repeat_interleave(2, 1).mT / q.shape[3] ** 0.5 + added
        out = scores.softmax(3) * kept / (1 - SHARE) @ v.repeat_interleave(2, 1)
        return out, *torch.autograd.grad(out, (q, k, v, added), d_out.to(dtype))

    results = zip(found, maths(torch.float64), maths(out.dtype), strict=False)
    for index, (actual, exact, plain) in enumerate(results):
        assert_accurate(actual, exact, plain, dtype=out.dtype, gradient=index > 0)


def dropping(**options):
    return lambda *tensors: attnkit.attention(*tensors, dropout_p=SHARE, **options)


def band(rows, keys, lowest, highest):
    inside = torch.ones(rows, keys, dtype=torch.bool, device=DEVICE).triu(lowest).tril(highest)
    return torch.where(inside, 0.0, -torch.inf)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_the_backward_pass_drops_what_the_forward_pass_did(nvidia, kernel):
    attend, tensors = dropping(causal=True, q_offset=0, **on(kernel)), half()
    check_dropout(attend, tensors, band(70, 90, -70, 0))
    ours = dropping(causal=True, q_offset=0, backend="reference")
    assert not torch.equal(kept_by(attend, *tensors), kept_by(ours, *tensors))
    assert not torch.equal(attend(*tensors), attend(*tensors))
    check_dropout(dropping(window=(9, 2), **on(kernel)), tensors, band(70, 90, 11, 22))
    # cuDNN cannot take this backward pass whole.
    check_dropout(dropping(**on(kernel)), half(70, 64), band(70, 64, -70, 64))


@pytest.mark.parametrize("learns", [False, True])
def test_masks_in_several_blocks(nvidia, learns, monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_ENTRIES", 4 * 90 * 70)
    monkeypatch.setattr(blocks, "_LEAST_ROWS", 16)
    bias = normal(4, 70, 90, dtype=torch.float16).requires_grad_(learns)
    check_dropout(dropping(mask=bias, **on("efficient")), half(), bias)
    keep = bias.detach() > -1
    check_dropout(dropping(mask=keep, **on("cudnn")), half(), keep.float().log())


def test_packed_sequences(nvidia):
    offsets = torch.tensor([0, 30, 70], dtype=torch.int32, device=DEVICE)

    def attend(*tensors):
        packed = [x[0].transpose(0, 1) for x in tensors]
        out = attnkit.varlen_attention(*packed, offsets, offsets, dropout_p=SHARE, **on("flash"))
        return out.transpose(0, 1)[None]

    second = torch.arange(70, device=DEVICE) >= 30
    tensors = [x[:1].detach().requires_grad_() for x in half(70, 70)]
    check_dropout(attend, tensors, torch.where(second == second[:, None], 0.0, -torch.inf))


@pytest.mark.parametrize("only", [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], ids=str)
def test_switches_that_end_before_the_backward_pass(nvidia, only):
    check_dropout(dropping(**on("flash")), half(), band(70, 90, -70, 90), lambda: sdpa_kernel(only))


def test_a_few_rows_keep_their_exact_gradients(nvidia):
    check_call(*half(5, 90), dropout_p=SHARE, backend="sdpa")


@pytest.mark.parametrize(("rows", "keys", "biased"), [(5, 90, 0), (70, 64, 0), (70, 90, 1)])
def test_checkpoints_and_hooks_keep_the_draws(nvidia, rows, keys, biased):
    bias = normal(rows, keys, dtype=torch.float16, grad=True) if biased else None
    attend, tensors = dropping(mask=bias, **on("cudnn")), half(rows, keys)

    def hooked(*tensors):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return attend(*tensors)

    def results(run):
        tensors[2].grad = None
        out = seeded(run, *tensors)
        out.backward(out.detach())
        return out, tensors[2].grad

    expected = results(attend)
    checkpoints = (partial(checkpoint, attend, use_reentrant=x) for x in (False, True))
    for run in (hooked, *checkpoints):
        torch.testing.assert_close(results(run), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_a_graph_draws_anew_and_its_passes_agree(kernel):
    attend, (q, k, v) = dropping(**on(kernel)), half()

    def step():
        out = attend(q, k, v)
        return out, torch.autograd.grad(out, v, out.detach())[0]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        out, d_v = step()
    seen = []
    for _ in range(2):
        graph.replay()
        seen.append(out.detach().clone())
        # The output is linear in v, so these are equal if both passes drop the same weights.
        torch.testing.assert_close(
            (d_v.float() * v).sum(), out.float().square().sum(), atol=0, rtol=2e-3
        )
    assert not torch.equal(*seen)


@pytest.mark.parametrize("learns", [False, True])
def test_torchs_public_call(other, learns, monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_ENTRIES", 1)
    monkeypatch.setattr(blocks, "_LEAST_ROWS", 32)
    tensors = [x.detach().cpu().float().requires_grad_() for x in half()]
    bias = torch.randn(4, 70, 90).requires_grad_(learns)
    check_dropout(dropping(mask=bias, backend="sdpa"), tensors, bias)
    out = dropping(backend="sdpa")(*tensors)
    torch.rand(1)
    state = torch.get_rng_state()
    out.sum().backward()
    assert torch.equal(torch.get_rng_state(), state)


def test_other_derivatives_follow_a_seed_or_are_refused(other):
    q, k, v = (x.detach().cpu().float().requires_grad_() for x in half(9, 11))
    with pytest.raises(attnkit.InputError, match="pass a dropout_seed"):
        torch.autograd.grad(dropping()(q, k, v).sum(), q, create_graph=True)
    # A transform draws a seed, which sdpa declines.
    out, tangent = torch.func.jvp(lambda v: dropping()(q, k, v), (v,), (v,))
    torch.testing.assert_close(tangent, out)
    with pytest.raises(attnkit.NoBackendError, match="dropout_seed"):
        torch.func.grad(lambda v: dropping(backend="sdpa")(q, k, v).sum())(v)


def test_sdpa_takes_no_backward_pass_after_another_backends_dropout(other, tmp_path):
    policy = tmp_path / "mixed.yaml"
    policy.write_text("version: 1\nrules:\n  - when: {op: forward}\n    prefer: [reference]\n")
    tensors = [x.detach().cpu().float().requires_grad_() for x in half(9, 11)]
    check_call(*tensors, dropout_p=SHARE, policy=policy)
    assert (
        attnkit.explain(*tensors, dropout_p=SHARE, policy=policy, op="backward").backend != "sdpa"
    )


def test_explain_gives_the_backward_pass_to_the_backend_that_drew(other, tmp_path):
    policy = tmp_path / "mixed.yaml"
    policy.write_text("version: 1\nrules:\n  - when: {op: backward}\n    prefer: [reference]\n")
    tensors = [x.detach().cpu().float().requires_grad_() for x in half(9, 11)]
    backward = partial(attnkit.explain, *tensors, policy=policy, op="backward")
    assert [backward(dropout_p=p).backend for p in (0, SHARE)] == ["reference", "sdpa"]
