"""What is particular to `reference` and to `sdpa` on the CPU."""

import math
import subprocess
import sys
from dataclasses import replace
from itertools import product

import pytest
import torch

import attnkit
from attnkit.backends.common.masks import HIGHEST_HIDING
from attnkit.backends.reference import tiles
from attnkit.backends.sdpa import pieces
from attnkit.dispatch import registry
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.planner import device_of
from attnkit.testing import cases, check_call, check_case
from tests.ops import extremes

CPU = device_of(torch.device("cpu"))


def tensors(q_len, kv_len, heads=2, kv_heads=2, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, heads, q_len, 8), *[(2, kv_heads, kv_len, 8)] * 2]
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("backend", ["reference", "sdpa"])
def test_many_small_tiles(backend, monkeypatch):
    monkeypatch.setattr(tiles, "_CPU_TILE", 1)
    monkeypatch.setattr(tiles, "_LEAST_SIDE", 48)
    monkeypatch.setattr(pieces, "_MOST_ROWS", 24)
    found = cases(registry.backends()[backend], CPU, "backward", seed=1)
    for case in found:
        check_case(replace(case, head_dim=8, value_dim=8))


@pytest.mark.parametrize("backend", ["reference", "sdpa"])
def test_every_small_band(backend):
    for q_len, kv_len in ((1, 4), (4, 1), (3, 5), (5, 3)):
        inputs = [tensor.detach() for tensor in tensors(q_len, kv_len, 4)]
        for offset, left, right in product(range(-5, 6, 2), (None, 0, 2), (None, 0, 1)):
            options = {"q_offset": offset, "window": (left, right), "return_lse": True}
            check_call(*inputs, **options, backend=backend)


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"mask": torch.ones(2, 1, 1, 9).bool()}, {"mask": torch.ones(5, 9)}],
)
def test_the_common_calls_take_the_fused_kernel_both_ways(options):
    for op, q_len in product(("forward", "backward"), (5, 1)):
        if options.get("mask", torch.ones(1, 1)).shape[-2] <= q_len:
            assert attnkit.explain(*tensors(q_len, 9, 4), **options, op=op).backend == "sdpa"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_bias_that_hides_nothing_is_used_where_it_is(dtype):
    bias = torch.randn(1, 2, 30, 40).to(dtype)[:, :, 2:22, 3:23]
    for causal in (False, True):
        check_call(*tensors(20, 20, dtype=dtype), mask=bias, causal=causal, backend="sdpa")


@pytest.mark.parametrize("batch", [1, 2])
def test_one_query_with_a_mask_for_each_head_of_a_group(batch):
    bias = torch.randn(batch, 6, 1, 9, generator=torch.Generator().manual_seed(1))
    hiding = bias.masked_fill(bias < 0, -math.inf).index_fill(1, torch.tensor([4]), -math.inf)
    for mask in (bias, hiding, hiding.isfinite()):
        check_call(*tensors(1, 9, heads=6), mask=mask, backend="sdpa")
        with torch.no_grad():
            check_call(*tensors(1, 9, heads=6), mask=mask, return_lse=True, backend="sdpa")


def test_rows_are_cut_into_blocks_only_where_that_skips_keys(monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_ROWS", 8)
    q, k, v = tensors(20, 20)
    scattered = (torch.arange(400) % 3 > 0).view(1, 1, 20, 20)
    for mask, count in ((scattered, 1), (scattered.tril(), 3)):
        assert len([*pieces.pieces(ForwardCall(q=q, k=k, v=v, mask=mask, scale=1.0))]) == count
        check_call(q, k, v, mask=mask, backend="sdpa")


@pytest.mark.parametrize("backend", ["reference", "sdpa"])
@extremes.each_dense
def test_huge_scores_and_values(backend, name):
    if backend == "sdpa" and name in ("alibi", "negative-scale"):
        pytest.skip("sdpa declines the call")
    for dtype in (None, torch.float32):
        extremes.check_dense(name, dtype=dtype, backend=backend)


def test_huge_scores_in_pages_and_huge_sinks():
    for name in extremes.SERVED:
        extremes.check_served(name, q_len=70, backend="reference")
    extremes.check_latent(backend="reference")
    extremes.check_huge_sinks(backend="reference")


def test_an_lse_that_is_truly_zero_stays():
    q, k, v = tensors(3, 3)
    out, lse = attnkit.attention(
        q.detach() * 0, k.detach(), v.detach(), causal=True, return_lse=True
    )
    assert not lse[..., 0].any()
    assert torch.equal(out[:, :, 0], v[:, :, 0])


def test_16_bit_gradients_that_sum_many_tiles():
    check_call(*tensors(700, 32, 64, 1, torch.bfloat16), backend="sdpa")


@pytest.mark.parametrize("dtype", list(HIGHEST_HIDING), ids=str)
def test_the_highest_hiding_entry_is_exact(dtype):
    limit = torch.tensor(HIGHEST_HIDING[dtype], dtype=dtype)
    assert limit.item() == HIGHEST_HIDING[dtype]
    assert limit.item() < -1e8 or limit.item() == torch.finfo(dtype).min
    assert limit.nextafter(torch.zeros_like(limit)).item() >= -1e8
    mask = torch.stack([limit, limit.nextafter(torch.zeros_like(limit))])[:, None]
    for backend in ("reference", "sdpa"):
        inputs = [tensor.detach() for tensor in tensors(2, 3)]
        lse = attnkit.attention(*inputs, mask, return_lse=True, backend=backend)[1]
        assert (lse == -math.inf)[0, 0].tolist() == [True, False]


MEMORY = """
import torch, attnkit

def report(name, call):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = peak()
    call()
    print(name, (peak() - before) // 1024)

def peak():
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("VmHWM"))

q = torch.randn(1, 8, 16384, 64)
report("window", lambda: attnkit.attention(q, q, q, causal=True, window=(1024, 0), softcap=30.0))
q = torch.randn(1, 1, 8192, 8, requires_grad=True)
documents = torch.arange(8192) // 1000
mask = documents[:, None] == documents
for name, options in (("sdpa", {"mask": mask}), ("reference", {"causal": True})):
    step = lambda: attnkit.attention(q, q, q[..., :4], **options, backend=name).sum().backward()
    report(name, step)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_linear_in_length():
    program = subprocess.run([sys.executable, "-c", MEMORY], check=True, capture_output=True)
    mebibytes = {name: int(n) for name, n in map(str.split, program.stdout.decode().splitlines())}
    print(mebibytes)
    # The output alone is 32 MiB, so less would mean that the measurement saw nothing.
    assert 32 <= mebibytes["window"] < 500
    # One float32 score matrix would be 256 MiB.
    assert mebibytes["sdpa"] < 64
    assert mebibytes["reference"] < 64
