"""Huge scores and huge or tiny values, on attnkit's own kernels."""

import pytest
import torch

from tests.ops import extremes
from tests.ops.support import BACKENDS, DEVICE, qkv, skip_unless_claimed

each_kernel = pytest.mark.parametrize(
    "backend", [name for name in BACKENDS if name in ("cuda", "hip", "triton")]
)
SPLITS = ({"kv_splits": 1}, {"kv_splits": 3}, {"schedule": "stream_k"})


@each_kernel
@extremes.each_dense
def test_both_passes(backend, name):
    extremes.check_dense(name, DEVICE, backend=backend)


@each_kernel
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_rule_holds_up_to_its_stated_limit(backend, dtype):
    skip_unless_claimed(backend, *qkv(1, 1, dtype=dtype))
    extremes.check_rule_up_to_its_limit(dtype, DEVICE, backend=backend)


@each_kernel
@extremes.each_served
def test_paged_attention(backend, name):
    for knobs in SPLITS[: 2 if backend == "hip" else 3]:
        extremes.check_served(name, DEVICE, backend=backend, knobs=knobs)
    extremes.check_served(name, DEVICE, q_len=70, backend=backend)


@each_kernel
def test_mla_decode(backend):
    extremes.check_latent(DEVICE, backend=backend, knobs={"kv_splits": 3})


@each_kernel
@extremes.each_hidden
def test_rows_that_a_score_function_hides_with_a_number(backend, name):
    extremes.check_rows_hidden_by_a_number(name, DEVICE, backend=backend)


@each_kernel
def test_huge_sinks(backend):
    extremes.check_huge_sinks(DEVICE, backend=backend)


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("name", ["random-30000", "random-1e17", "random-200-float16"])
def test_a_forward_pass_on_the_paged_kernels_pairs_with_the_backward_pass(backend, name):
    extremes.check_dense(name, DEVICE, backend=backend, knobs={"schedule": "stream_k"})


@pytest.mark.gpu
@each_kernel
@extremes.each_fp8
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8(backend, name, dtype):
    skip_unless_claimed(backend, *qkv(64, 64, dtype=dtype))
    extremes.check_fp8(name, DEVICE, dtype, backend=backend)
