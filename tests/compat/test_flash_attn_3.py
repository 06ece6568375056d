from functools import partial
from itertools import pairwise

import pytest
import torch

import attnkit
from attnkit.compat import flash_attn_3 as fa3
from attnkit.compat.flash_attn_3.flash_attn_interface import (
    _flash_attn_backward,
    _flash_attn_forward,
)
from attnkit.dispatch import faults
from attnkit.testing import oracle
from tests.compat.helpers import assert_matches, rotated


def test_dense_calls(randn):
    qkv = randn(2, 9, 8, 16).requires_grad_()
    (q, k, v), qv = qkv.split([4, 2, 2], 2), randn(2, 9, 4, 16)
    out = fa3.flash_attn_qkvpacked_func(qkv, None, True, window_size=(4, -1), num_heads_q=4)
    assert_matches(out, partial(oracle, q, k, v, causal=True, window=(4, 0), layout="blhd"), qkv)
    out = fa3.flash_attn_func(q, k, v, qv=qv, softcap=3.0, q_descale=torch.zeros(2, 2))
    joined = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    assert_matches(out, partial(oracle, *joined, v, softcap=3.0, layout="blhd"))


def test_a_query_sees_the_chunk_of_its_position(randn, ints, device):
    q, k, v = randn(2, 5, 4, 16), randn(2, 12, 2, 16), randn(2, 12, 2, 16)
    chunks = torch.arange(9, device=device) // 3
    expected = partial(oracle, q, k[:, :9], v[:, :9], chunks[4:, None] == chunks, layout="blhd")
    assert_matches(fa3.flash_attn_func(q, k[:, :9], v[:, :9], attention_chunk=3), expected)
    used = ints([9, 9])
    assert_matches(fa3.flash_attn_varlen_func(q, k, v, seqused_k=used, attention_chunk=3), expected)
    out = fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=used, attention_chunk=3)
    assert_matches(out, expected)
    with pytest.raises(attnkit.InputError, match="attention_chunk is -1"):
        fa3.flash_attn_func(q, k, v, attention_chunk=-1)


def each_alone(sequences, dtype, **options):
    outs = [
        oracle(*(x[None] for x in s), dtype=dtype, layout="blhd", **options)[0][0]
        for s in sequences
    ]
    return torch.cat(outs), None


def test_only_used_rows_and_keys_count(randn, ints):
    inputs = [x.requires_grad_() for x in (randn(12, 2, 16), *randn(2, 20, 2, 16))]
    q, k, v = inputs
    sizes = ints([0, 5, 12]), ints([0, 8, 20]), 7, 12, ints([3, 7]), ints([6, 9])
    out = fa3.flash_attn_varlen_func(q, k, v, *sizes, causal=True)
    assert not out[3:5].any()

    def maths(dtype):
        sequences = (q[:3], k[:6], v[:6]), (q[5:], k[8:17], v[8:17])
        return each_alone(sequences, dtype, causal=True)

    assert_matches(torch.cat([out[:3], out[5:]]), maths, *inputs)
    names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "seqused_q", "seqused_k"
    again, lse, *_ = _flash_attn_forward(
        *inputs, causal=True, **dict(zip(names, sizes, strict=True))
    )
    out = fa3.flash_attn_varlen_func(q, k, v, *sizes, causal=True)
    found = _flash_attn_backward(out, q, k, v, again, lse, *sizes[:2], *sizes[4:], causal=True)
    tolerance = 32 * torch.finfo(q.dtype).eps
    expected = torch.autograd.grad(out, inputs, out)
    torch.testing.assert_close(found[:3], expected, atol=tolerance, rtol=tolerance)


def test_descales_follow_their_sequences(randn, ints, device):
    q, k, v = randn(3, 2, 20, 2, 64).to(torch.float8_e4m3fn)
    scales = torch.rand(3, 2, 2, device=device) + 0.2
    names = "q_descale", "k_descale", "v_descale"
    descales = dict(zip(names, scales, strict=True))
    out = fa3.flash_attn_varlen_func(q.requires_grad_(), k, v, seqused_k=ints([20, 11]), **descales)
    real = [
        x.detach().float() * s[:, None, :, None] for x, s in zip((q, k, v), scales, strict=True)
    ]
    sequences = [(real[0][b], real[1][b, :n], real[2][b, :n]) for b, n in enumerate((20, 11))]
    exact = each_alone(sequences, torch.float64)[0]
    assert (out.flatten(0, 1) - exact).norm() < 0.05 * exact.norm()
    with pytest.raises(attnkit.InputError, match="no backward pass"):
        out.sum().backward()


def test_packed_tokens_are_rotated_stored_and_attended_to(randn, ints, device):
    (k_pages, v_pages), table = randn(2, 6, 4, 2, 16), ints([[4, 1, -1], [0, 5, 2]])
    q, (k, v), offsets = randn(5, 4, 16), randn(2, 5, 2, 16), ints([0, 2, 5])
    angles, lengths, firsts = torch.randn(20, 4, device=device), [3, 7], [10, 2]
    sequences = []
    for b, (start, end) in enumerate(pairwise(offsets.tolist())):
        turns = angles[firsts[b] :][: end - start]
        old_k, old_v = (x[table[b]].flatten(0, 1)[: lengths[b]] for x in (k_pages, v_pages))
        keys = torch.cat([old_k, rotated(k[start:end], turns, True)])
        sequences.append(
            (rotated(q[start:end], turns, True), keys, torch.cat([old_v, v[start:end]]))
        )
    given = {"page_table": table, "cu_seqlens_q": offsets, "causal": True}
    new = {"k": k, "v": v, "cu_seqlens_k_new": offsets, "rotary_seqlens": ints(firsts)}
    new |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    out = fa3.flash_attn_with_kvcache(
        q, k_pages, v_pages, cache_seqlens=ints(lengths), **given, **new
    )
    maths = partial(each_alone, sequences, causal=True)
    assert_matches(out, maths)
    turned = torch.cat([sequence[0] for sequence in sequences])
    out = fa3.flash_attn_varlen_func(turned, k_pages, v_pages, seqused_k=ints([5, 10]), **given)
    assert_matches(out, maths)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_queries_keys_and_rotary_tables(dtype):
    top = torch.finfo(dtype).max
    q, k = torch.full((1, 1, 1, 16), top), torch.full((1, 1, 1, 16), 2.0)
    (k_cache, v_cache), tables = torch.zeros(2, 1, 4, 1, 16, dtype=dtype), torch.full((4, 4), 0.75)
    new = (x.to(dtype) for x in (k, torch.ones_like(k)))
    out = fa3.flash_attn_with_kvcache(
        *(q.to(dtype), k_cache, v_cache, *new),
        rotary_cos=tables.to(dtype),
        rotary_sin=tables.to(dtype),
        cache_seqlens=1,
        q_descale=torch.full((1, 1), 1 / top),
        softmax_scale=1 / 28,
    )
    assert k_cache[0, 1, 0].tolist() == [0, 3] * 4 + [2] * 8
    # The rotated query saturates at 1, so the new key's score is 1. The old key's is 0.
    expected = torch.full(out.shape, 1.0).sigmoid()
    torch.testing.assert_close(out.float(), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("length", [4, 8], ids=["no page", "past the table"])
def test_a_token_without_a_place_is_an_error_and_overwrites_nothing(length):
    pages, (q, k, v) = torch.zeros(2, 3, 4, 1, 16), torch.ones(3, 1, 1, 1, 16)
    table = torch.tensor([[0, -1 if length == 4 else 1]])
    with pytest.raises(attnkit.InputError, match="slots"):
        fa3.flash_attn_with_kvcache(q, *pages, k, v, cache_seqlens=length, page_table=table)
    assert not pages.any()


def test_qv_on_a_cache_is_latent_attention(randn, ints):
    q, qv, k, v = randn(2, 1, 4, 64), randn(2, 1, 4, 512), randn(2, 16, 1, 64), randn(2, 16, 1, 512)
    out = fa3.flash_attn_with_kvcache(q, k, v, qv=qv, cache_seqlens=ints([16, 16]))
    assert_matches(
        out, partial(oracle, torch.cat([q, qv], -1), torch.cat([k, v], -1), v, layout="blhd")
    )


def test_partial_results_combine(device):
    q, k, v = torch.randn(3, 2, 8, 2, 16, device=device)
    parts = [
        fa3.flash_attn_func(q, k[:, s], v[:, s], return_attn_probs=True)
        for s in (slice(3), slice(3, 8))
    ]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses.mT)
    assert_matches(out, partial(oracle, q, k, v, layout="blhd"), lse=lse.mT)


@pytest.mark.parametrize(("rows", "new", "causal"), [(3, 1, True), (1, 3, False)])
def test_a_query_or_a_key_past_the_rotary_tables(
    randn, ints, device, monkeypatch, rows, new, causal
):
    monkeypatch.setattr(faults, "checks_now", lambda indices: False)
    # As on a GPU, where the note may arrive after the whole call has been queued.
    monkeypatch.setattr(faults, "raise_noted", lambda device: None)
    angles = randn(8, 8).float()
    out = fa3.flash_attn_with_kvcache(
        *(randn(2, rows, 2, 16), *randn(2, 2, 16, 2, 16), *randn(2, 2, new, 2, 16)),
        rotary_cos=angles.cos(),
        rotary_sin=angles.sin(),
        cache_seqlens=ints([2, 6]),
        causal=causal,
    )
    assert out[0].isfinite().all()
    assert out[1, -1].isnan().all()
    monkeypatch.undo()
    with pytest.raises(attnkit.InputError, match="earlier call"):
        attnkit.check(device)
