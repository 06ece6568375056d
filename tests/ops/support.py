"""The backends that can run on this machine, and inputs for them."""

import pytest
import torch

import attnkit
from attnkit.dispatch import registry
from attnkit.dispatch.planner import device_of
from attnkit.testing import check_call

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
TARGET = device_of(DEVICE)
BACKENDS = {
    info.name: registry.backends()[info.name]
    for info in attnkit.list_backends(DEVICE)
    if info.available and "forward" in info.capabilities
}
# Every GPU backend has bfloat16 but on Turing, and on a CPU it is slow.
DTYPE = torch.float32 if TARGET.vendor == "cpu" else torch.bfloat16
DTYPE = torch.float16 if TARGET.arch == "sm75" else DTYPE

every_backend = pytest.mark.parametrize("backend", list(BACKENDS))


def on_this_thread():
    """Keeps autograd off its GPU thread, which may hold a step's tensors just after the step."""
    return torch.autograd.set_multithreading_enabled(False)


def normal(*shape, dtype=DTYPE, seed=0, grad=False):
    generator = torch.Generator(DEVICE).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=DEVICE).to(dtype).requires_grad_(grad)


def random_length(rng, longest):
    """Often just beside a tile's edge."""
    near_edge = 16 * rng.randint(1, longest // 16) + rng.randint(-1, 1)
    return rng.choice((rng.randint(1, 8), rng.randint(1, longest), near_edge, near_edge))


def qkv(q_len, kv_len, *, batch=1, heads=2, kv_heads=None, dim=64, **options):
    q = normal(batch, heads, q_len, dim, seed=1, **options)
    k, v = (normal(batch, kv_heads or heads, kv_len, dim, seed=s, **options) for s in (2, 3))
    return q, k, v


def packed(q_lens, kv_lens, *, heads=2, kv_heads=None, tail=0, **options):
    """The keywords of a packed call, with `tail` unused tokens."""
    tensors = qkv(
        sum(q_lens) + tail, sum(kv_lens) + tail, heads=heads, kv_heads=kv_heads, **options
    )
    q, k, v = (tensor.detach()[0].transpose(0, 1).contiguous() for tensor in tensors)
    offsets = [
        torch.tensor([0, *lens], device=DEVICE).cumsum(0).int() for lens in (q_lens, kv_lens)
    ]
    for tensor in (q, k, v):
        tensor.requires_grad_(options.get("grad", False))
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}


def claims(backend, *tensors, **arguments):
    """Whether the backend takes the call, and its backward pass if one follows."""
    decision = attnkit.explain(*tensors, **arguments, backend=backend)
    if decision.backend and "grad" in decision.problem.features:
        decision = attnkit.explain(*tensors, **arguments, backend=backend, op="backward")
    assert decision.backend or backend != "reference", decision
    return decision.backend is not None


def skip_unless_claimed(backend, *tensors, **arguments):
    if not claims(backend, *tensors, **arguments):
        pytest.skip(f"{backend} declines the call")


def check_all_claimed(backend, q, k, v, d_out=None, **arguments):
    """Checks the output, the LSE and the gradients, or as many of them as the backend claims."""
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    whole, *parts = [(leaves, True), (leaves, False), ((q, k, v), True)]
    claimed = [
        (tensors, lse)
        for tensors, lse in (whole, *parts)
        if claims(backend, *tensors, **arguments, return_lse=lse)
    ]
    if not claimed:
        assert backend != "reference"
        pytest.skip(f"{backend} declines the call")
    for tensors, lse in claimed[:1] if len(claimed) == 3 else claimed:
        check_call(*tensors, d_out, **arguments, return_lse=lse, backend=backend)
