"""The `fa4` backend: on a GPU with `flash-attn-4`, and on a stand-in for that package."""

import math
import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from attnkit.backends import fa4
from attnkit.dispatch.decision import decide
from attnkit.dispatch.device import describe_device
from attnkit.dispatch.shapes import named_device, read_shape
from attnkit.testing import Case, cases, check_call, check_case, oracle, ragged_shapes
from tests.ops.stand_ins import band_bias, dispatched_as, fused_gradients, heads_first
from tests.ops.support import BACKENDS, DEVICE, packed


def _sequences(q, k, v, causal, left, right, cu_q, cu_k):
    """For each: its rows and keys in `(B, H, L, D)`, and its bias."""
    assert q.dim() == (4 if cu_q is None else 3)
    assert min(left or 0, right or 0) >= 0
    # The kernels' tiles read past the last sequence.
    assert all(x.isfinite().all() and x.stride(-1) == 1 for x in (q, k, v))
    ends = [[0, q.shape[1]], [0, k.shape[1]]] if cu_q is None else [cu_q.tolist(), cu_k.tolist()]
    left, right = (math.inf if x is None else x for x in (left, 0 if causal else right))
    for (first, stop), (first_key, key_stop) in zip(*map(pairwise, ends), strict=True):
        rows, keys = stop - first, key_stop - first_key
        bias = band_bias(rows, keys, keys - rows - left, keys - rows + right)
        yield slice(first, stop), slice(first_key, key_stop), bias


def _forward(q, k, v, *, softmax_scale, softcap, learnable_sink, return_lse, **band):
    out = q.new_full((*q.shape[:-1], v.shape[-1]), math.nan)
    queries, keys, values, outs = heads_first(q, k, v, out)
    lse = torch.full(queries.shape[:3], math.nan)
    options = {"scale": softmax_scale, "softcap": softcap or None, "sinks": learnable_sink}
    for rows, seen, bias in _sequences(q, k, v, *band.values()):
        tensors = queries[:, :, rows], keys[:, :, seen], values[:, :, seen]
        outs[:, :, rows], lse[:, :, rows] = oracle(*tensors, bias, **options)
    return out, (lse if q.dim() == 4 else lse[0]) if return_lse else None, None, None, None


def _backward(q, k, v, out, d_out, lse, *, dlse, softmax_scale, softcap, **band):
    assert lse.dim() == q.dim() - 1
    assert d_out.isfinite().all()
    found = [torch.full_like(x, math.nan) for x in (q, k, v)]
    for rows, keys, bias in _sequences(q, k, v, *band.values()):
        spans = rows, rows, keys, keys, rows
        tensors = heads_first(d_out, q, k, v, out)
        own = fused_gradients(
            *(x[:, :, span] for x, span in zip(tensors, spans, strict=True)),
            *(lse[..., rows].nan_to_num(neginf=0), bias, softmax_scale, 1),
            softcap=softcap,
            d_lse=0 if dlse is None else dlse[..., rows, None],
        )
        for total, span, gradient in zip(heads_first(*found), spans[1:], own, strict=False):
            total[:, :, span] = gradient
    return tuple(found)


@pytest.fixture
def blackwell(monkeypatch):
    interface = SimpleNamespace(_flash_attn_fwd=_forward, _flash_attn_bwd=_backward)
    monkeypatch.setitem(sys.modules, "flash_attn.cute.interface", interface)
    monkeypatch.setattr(fa4.backend, "unavailable", lambda device: None)
    with dispatched_as("sm100") as (device, _):
        yield device


@pytest.mark.parametrize("op", ["forward", "backward"])
def test_generated_cases_on_a_stand_in(blackwell, op):
    found = cases(fa4.backend, blackwell, op, shapes=ragged_shapes(45))
    wanted = {"window", "softcap", "sinks", "varlen", "q_offset", "lse"}
    assert wanted <= {name for case in found for name in case.features}
    for case in found:
        check_case(case)


@pytest.mark.parametrize(
    ("options", "first"),
    [
        *((name, "fa4") for name in ("window", "softcap", "sinks", "varlen")),
        *((name, "sdpa") for name in ("causal", "padding_mask", "float_mask", "causal,dropout")),
        ("mask_grad", "triton"),
    ],
)
def test_it_is_first_on_datacentre_blackwell_where_cudnn_cannot(options, first):
    for problem in read_shape(f"2x2048x8x128,bf16,train,{options}", named_device("B200")):
        assert decide(problem).backend == first
        for arch in ("sm90", "sm120"):
            assert decide(replace(problem, device=describe_device(arch))).backend != "fa4"


def test_without_the_package_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(fa4, "_version", lambda: None)
    assert "flash-attn-4" in fa4.backend.unavailable(describe_device("sm100", present=True))
    assert "install" not in fa4.backend.unavailable(describe_device("sm80", present=True))


needs_package = pytest.mark.skipif("fa4" not in BACKENDS, reason="needs flash-attn-4 and its GPU")


@needs_package
@pytest.mark.parametrize(
    ("dtype", "dims", "features"),
    [
        ("bfloat16", (128, 128), "causal window gqa q_offset"),
        ("bfloat16", (256, 256), "causal softcap q_offset"),
        ("bfloat16", (64, 64), "causal window sinks gqa lse"),
        ("bfloat16", (128, 128), "varlen causal q_offset sinks lse gqa"),
        ("float16", (96, 96), "varlen window q_offset softcap"),
        ("float16", (192, 128), "varlen"),
    ],
)
def test_the_real_kernels_match_the_oracle(dtype, dims, features):
    case = Case(backend="fa4", op="backward", dtype=dtype, features=frozenset(features.split()))
    shapes = ragged_shapes(520)[:3]
    check_case(replace(case, head_dim=dims[0], value_dim=dims[1], shapes=shapes), DEVICE)


@needs_package
def test_the_real_kernels_get_no_hint_and_no_unused_token():
    arguments = packed([150, 0, 5, 340], [140, 7, 0, 390], heads=4, kv_heads=2, tail=3, grad=True)
    with torch.no_grad():
        for name in "qkv":
            arguments[name][-3:] = math.nan
    check_call(**arguments, max_seqlen_q=20, max_seqlen_k=1, causal=True, backend="fa4")
