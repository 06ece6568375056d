"""Caches that keep scales beside their tokens: what is written is read."""

import math
import struct

import pytest
import torch

import attnkit
from attnkit.dispatch import faults
from attnkit.testing import assert_accurate_quantized, serving
from attnkit.testing.serving.packed import DIMS
from tests.ops.support import DEVICE, normal
from tests.serving.support import (
    BACKENDS,
    MLA_SCALE,
    every_backend,
    ints,
    on,
    preprocessed,
    same_bits,
)

HALF, FP8 = torch.bfloat16, torch.float8_e4m3fn
# 3.5 is 448 / 2**7. In e4m3, 448 is 0x7E. In bfloat16, 3.5 is 0x4060.
CODES, ROPE, EXPONENT = b"\x7e", b"\x60\x40" * 64, bytes([127 - 7])
SECOND_OF_TWO_TOKENS = {
    656: bytes(656) + CODES * 512 + struct.pack("<f", 2**-7) * 4 + ROPE,
    584: bytes(576) + CODES * 448 + ROPE + bytes(8) + EXPONENT * 7 + bytes(1),
    528: bytes(528) + CODES * 512 + EXPONENT * 16,
}


def empty_cache(pages, size, token_bytes, fill=0):
    return torch.full((pages, size, 1, token_bytes), fill, dtype=torch.uint8, device=DEVICE)


@every_backend("append")
@pytest.mark.parametrize("token_bytes", DIMS)
def test_the_bytes_are_where_flashmla_has_them(backend, token_bytes, monkeypatch):
    monkeypatch.setattr(faults, "checks_now", lambda indices: False)
    k = torch.full((1, 1, DIMS[token_bytes]), 3.5, dtype=HALF, device=DEVICE)
    # From the fourth call on, a kernel finds the parts from the cache's address alone.
    for cache in empty_cache(5, 2, token_bytes)[:4].split(1):
        attnkit.append_kv(k, None, cache, None, ints([1]), backend=backend)
        assert bytes(cache.flatten().tolist()) == SECOND_OF_TWO_TOKENS[token_bytes]


@every_backend("append")
def test_a_packed_cache_keeps_zeros_extremes_and_nan(backend):
    k, cache = normal(4, 1, 512, dtype=HALF), empty_cache(2, 2, 528, 255)
    k *= torch.tensor([0, 2.0**-110, 2.0**120, 1], dtype=HALF, device=DEVICE)[:, None, None]
    serving.check_append(k, None, cache, None, ints([0, 1, 2, 3]), backend=backend)
    k[3, 0, 40] = math.nan
    attnkit.append_kv(k, None, cache, None, ints([0, 1, 2, 3]), backend=backend)
    q, slots = torch.zeros(4, 1, 512, dtype=HALF, device=DEVICE), ints([[0], [1], [2], [3]])
    out = attnkit.mla_decode(q, cache, indices=slots, scale=1.0, backend=backend)
    for token in range(3):
        assert_accurate_quantized(out[token], k[token], 0.04)
    assert out[3].isnan().all()


@every_backend("paged")
@pytest.mark.parametrize(("dtype", "limit"), [(torch.int8, 0.02), (FP8, 0.06)], ids=str)
def test_scales_stored_after_each_key_and_value_as_vllm_has_them(backend, dtype, limit):
    raw = torch.full((3, 2, 16, 2, 64 + 4), 255, dtype=torch.uint8, device=DEVICE).transpose(1, 2)
    k_pages, v_pages = raw[..., :64].view(dtype).unbind(3)
    scales = raw[..., 64:].view(torch.float32)[..., 0].unbind(3)
    cache = dict(zip(("k_page_scales", "v_page_scales"), scales, strict=True))
    cache |= {"k_pages": k_pages, "v_pages": v_pages}
    table = {"block_table": ints([[2, 0]]), "kv_lengths": ints([20])}
    q = normal(1, 2, 4, 64, dtype=HALF)
    arguments = on(backend, "paged", cache | table, q=q)
    k, v = normal(2, 20, 2, 64, seed=1, dtype=HALF)
    # No one scale would serve both heads.
    v[:, 0] *= 2.0**-30
    writer = backend if backend in BACKENDS["append"] else None
    attnkit.append_kv(k, v, **cache, slots=ints([*range(32, 48), *range(4)]), backend=writer)
    serving.check_paged(**arguments)
    exact = attnkit.attention(
        *(x.double() for x in (q, k[None], v[None])), causal=True, layout="blhd"
    )
    found = attnkit.paged_attention(**arguments)
    for heads in (slice(2), slice(2, 4)):
        assert_accurate_quantized(found[:, :, heads], exact[:, :, heads], limit)


def test_a_graph_writes_a_packed_cache_before_it_reads_it():
    def step(k, cache, q, slots):
        attnkit.append_kv(k, None, cache, None, slots, backend="reference")
        return attnkit.mla_decode(
            q, cache, indices=slots[None], scale=MLA_SCALE, backend="reference"
        )

    def run(function):
        k, q, cache = normal(2, 1, 512), normal(1, 4, 512, dtype=HALF), empty_cache(2, 4, 584, 255)
        return function(k, cache, q, ints([6, 1])), cache

    expected = run(step)
    assert expected[0].isfinite().all()
    assert same_bits(run(torch.compile(step, fullgraph=True, backend="aot_eager")), expected)


@every_backend("mla_preprocess")
@pytest.mark.parametrize("kind", ["packed", "joint", "split"])
def test_preprocess_writes_the_bytes_that_append_kv_makes_of_its_keys(backend, kind):
    arguments = preprocessed([3, -1, 70, 5], dtype=torch.float32) | {"backend": backend}
    expected_q = attnkit.mla_preprocess(**arguments)
    slots, scale = arguments["slots"], None if kind == "packed" else 2**-8
    found, expected = (empty_cache(2, 64, 656 if kind == "packed" else 576) for _ in range(2))
    pool, truth = (x if kind == "packed" else x.view(FP8) for x in (found, expected))
    keys = arguments["cache"].flatten(0, 1)[slots]
    attnkit.append_kv(keys, None, truth, None, slots, k_scale=scale, backend="reference")
    arguments |= {"cache": pool, "latent_scale": scale}
    if kind == "split":
        arguments |= {"cache": pool[..., :512], "rope_cache": pool[..., 512:], "cache_layout": kind}
    q = attnkit.mla_preprocess(**arguments)
    assert torch.equal(torch.cat(q, 2) if kind == "split" else q, expected_q)
    assert found.any()
    assert torch.equal(found, expected)
