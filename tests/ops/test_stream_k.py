"""Dense calls under `stream_k`, which run on the paged kernels."""

import pytest
import torch

import attnkit
from attnkit.dispatch.decision import decide
from attnkit.testing import check_call
from tests.cuda_backend.compiling import hopper_problem
from tests.ops.support import BACKENDS, DEVICE, qkv

KNOBS = {"schedule": "stream_k", "block_m": 16}
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softcap": 5.0, "layout": "blhd"},
    "top-left": {"causal": True, "q_offset": 0},
    "inside": {"window": (70, 9), "q_offset": 130},
    "before the keys": {"causal": True, "q_offset": -2},
    "far before the keys": {"causal": True, "q_offset": -500},
    "after the keys": {"window": (3, None), "q_offset": 301},
    "far after the keys": {"window": (3, 3), "q_offset": 900},
}
each_call = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def check_streamed(backend, options, device=DEVICE):
    tensors = qkv(3, 300, batch=2, heads=4, kv_heads=2, dtype=torch.float16)
    swap = options.get("layout") == "blhd"
    tensors = [(x.transpose(1, 2) if swap else x).to(device) for x in tensors]
    arguments = {**options, "return_lse": True, "backend": backend, "knobs": KNOBS}
    assert attnkit.explain(*tensors, **arguments).knobs.items() >= KNOBS.items()
    check_call(*tensors, **arguments)


@each_call
@pytest.mark.parametrize("backend", [name for name in ("cuda", "triton") if name in BACKENDS])
def test_any_diagonal_and_window(backend, options):
    check_streamed(backend, options)


@pytest.mark.parametrize(
    ("features", "q_len", "backend", "streams"),
    [
        ("causal q_offset gqa", 1, "cuda", True),
        ("causal q_offset gqa", 8, "cuda", True),
        ("causal q_offset gqa", 4096, "cuda", False),
        ("mask padding_mask gqa", 1, "triton", False),
    ],
)
def test_hopper_shares_out_the_keys_of_few_queries(features, q_len, backend, streams):
    decision = decide(
        hopper_problem("forward", features=features, q_len=q_len, batch=64, kv_heads=8)
    )
    assert (decision.backend, decision.knobs["schedule"] == "stream_k") == (backend, streams)
    assert ("kv_splits" in decision.knobs) == (backend == "triton")
