"""Bad input gets an error that names the argument, and nothing is written."""

import inspect
from dataclasses import replace

import pytest
import torch

import attnkit
from attnkit import QuantizedLinear
from attnkit.testing import serving
from tests.ops.support import DEVICE, normal
from tests.serving.support import CALLS, example, ints, outcome, paged, preprocessed, same_bits

FP8 = torch.float8_e4m3fn


def changed(name, change):
    return lambda arguments: {name: change(arguments[name])}


def given(**values):
    return lambda arguments: values


def weights(**changes):
    return changed(
        "weights", lambda w: replace(w, **{n: f(getattr(w, n)) for n, f in changes.items()})
    )


def int8(weight, **more):
    return QuantizedLinear(weight.to(torch.int8), weight[:, 0].float(), **more)


def fp8_pages(**more):
    return lambda a: {name: a[name].to(FP8) for name in ("k_pages", "v_pages")} | more


def table_entry(value):
    return changed("block_table", lambda t: t.long().index_fill(1, ints([0]).long(), value))


def listed(**more):
    return given(
        **{"block_table": None, "kv_lengths": None, "indices": ints([[[0]] * 2] * 2)} | more
    )


def raw(*shape):
    return torch.zeros(shape, dtype=torch.uint8, device=DEVICE)


def keys_alone(dim, cache, **more):
    return given(k=normal(3, 1, dim), v=None, k_pages=cache, v_pages=None, **more)


BAD = [
    ("paged", changed("q", lambda q: q[0]), "q is .* with cu_seqlens_q"),
    ("paged", given(q=[1]), "q is .*a tensor"),
    ("paged", given(cu_seqlens_q=ints([0, 2, 4])), "q is .*tokens, H, D"),
    ("paged", changed("q", lambda q: q.requires_grad_()), "q requires a gradient"),
    ("paged", changed("q", lambda q: q[:, :, :3]), "2 heads and q has 3"),
    ("paged", changed("q", lambda q: q.to(FP8)), "k_pages is .*float8_e4m3fn"),
    ("paged", changed("k_pages", lambda k: k.double()), "k_pages is .*float64"),
    ("paged", changed("k_pages", lambda k: k[..., :32]), r"k_pages is .*any, 64\)"),
    ("paged", changed("k_pages", lambda k: k.to("meta")), "k_pages is on meta"),
    ("paged", changed("v_pages", lambda v: v[:, :8]), "v_pages is .*P, page, Hk, Dv"),
    ("paged", changed("v_pages", lambda v: v.to(FP8)), "v_pages is .*float8"),
    ("paged", lambda a: {n: a[n][:, :0] for n in ("k_pages", "v_pages")}, "page size"),
    ("paged", changed("block_table", lambda t: t.float()), "block_table is .*int32 or int64"),
    ("paged", changed("block_table", lambda t: t[:1]), r"block_table is .*\(2, any\)"),
    ("paged", given(kv_lengths=[40, 7]), "kv_lengths is .*a tensor"),
    ("paged", given(kv_lengths=ints([65, 7])), r"kv_lengths\[0\] is 65; it must be from 0 to 64"),
    ("paged", given(kv_lengths=ints([40, -1])), r"kv_lengths\[1\] is -1"),
    ("paged", given(kv_lengths=ints([40, 17])), r"block_table\[1, 1\] is -1"),
    ("paged", table_entry(6), r"block_table\[0, 0\] is 6; it must be one of the 6 pages"),
    ("paged", table_entry(2**32 + 1), r"block_table\[0, 0\]"),
    ("paged", given(kv_starts=ints([0, 8])), r"kv_starts\[1\] is 8"),
    ("paged", lambda a: paged([9, 9], [2, 2]) | {"cu_seqlens_q": ints([0, 3, 2])}, r"q\[2\] is 2"),
    ("paged", lambda a: paged([9, 9], [1, 3]) | {"qq_bias": normal(2, 2)}, "qq_bias .*3 queries"),
    ("paged", given(qq_bias=normal(1, 1)), "qq_bias is .*at least 2"),
    ("paged", given(qq_bias=ints([[1, 0], [1, 1]])), "qq_bias is .*int32.*or bool"),
    ("paged", given(qq_bias=normal(3, 2, 2)), r"qq_bias is .*or \(2, n, n\)"),
    ("paged", given(causal=ints([1, 0])), "causal is .*of dtype bool"),
    ("paged", given(causal=ints([1]).bool()), r"causal is .*\(B,\) = \(2\)"),
    ("paged", given(causal=None), "causal is None"),
    ("paged", given(prefix_ranges=ints([[0, 1]])), r"prefix_ranges is .*\(B, r, 2\)"),
    ("paged", given(alibi_sqrt=True), "alibi_sqrt .*needs the slopes"),
    ("paged", given(sinks=normal(4, grad=True)), "sinks requires a gradient"),
    ("paged", given(softcap=-1.0), "softcap is -1.0"),
    ("paged", given(softcap=1e39), r"softcap is 1e\+39"),
    ("paged", fp8_pages(k_scale=1e-40), "k_scale is 1e-40"),
    ("mla_decode", given(scale=1e39), r"scale is 1e\+39"),
    ("mla_preprocess", weights(eps=lambda eps: 1e-50), "weights.eps is 1e-50"),
    ("paged", given(window=5), "window is 5"),
    ("paged", given(k_scale=2.0), "scales need FP8"),
    ("paged", fp8_pages(v_scale=normal(3)), r"v_scale is .*\(2, 2\)"),
    ("paged", given(out=normal(2, 2, 4, 32)), r"out is .*\(2, 2, 4, 64\)"),
    ("paged", given(out=normal(64).expand(2, 2, 4, 64)), "out is an expanded view"),
    ("append", changed("k", lambda k: k[None]), "k is .*tokens, Hk, D"),
    ("append", changed("v", lambda v: v[:2]), "v is .*tokens, Hk, Dv"),
    ("append", changed("v_pages", lambda v: v[..., :8]), "v_pages is"),
    ("append", changed("v_pages", lambda v: v[:1].expand_as(v)), "v_pages is an expanded view"),
    ("append", given(slots=ints([0, 12, 1])), r"slots\[1\] is 12; it must be below the pool's 12"),
    ("append", given(slots=ints([0])), r"slots is .*\(3\)"),
    ("append", given(cos=normal(3, 8)), "sin is None"),
    ("append", given(cos=normal(3, 64), sin=normal(3, 64)), "cos is .*at most the head dim"),
    ("append", fp8_pages(k_scale=0), "k_scale is 0"),
    ("append", given(v_scale=0.5), "scales need FP8"),
    ("mla_decode", given(scale=None), "scale is None"),
    ("mla_decode", given(value_dim=600), "q is .*value_dim = 600"),
    ("mla_decode", changed("q", lambda q: (q, q, q)), "q is .*a pair"),
    ("mla_decode", changed("q", lambda q: q.split([64, 512], -1)), r"q\[0\] is .*512"),
    ("mla_decode", changed("cache", lambda c: c[..., :544]), r"cache is .*512 \+ 64 channels"),
    ("mla_decode", changed("cache", lambda c: c.expand(-1, -1, 3, -1)), "cache has 3 heads"),
    ("mla_decode", changed("q", lambda q: q.to(FP8)), "cache is .*float8"),
    ("mla_decode", given(block_table=None), "block_table is None"),
    ("mla_decode", given(k_scale=2.0), "scales need FP8"),
    ("mla_decode", given(index_counts=ints([1])), "index_counts is .*without indices"),
    ("mla_decode", given(indices=ints([[[0]] * 2] * 2)), "block_table is .*beside indices"),
    ("mla_decode", listed(window=(3, 0)), "window is .*beside indices"),
    ("mla_decode", listed(indices=ints([[0], [1]])), r"indices is .*\(B, Lq, topk\)"),
    ("mla_decode", listed(indices=ints([[[0], [0]], [[0], [320]]])), r"indices\[3, 0\] is 320"),
    ("mla_decode", listed(index_counts=ints([[1], [2]])), r"index_counts\[2\] is 2"),
    ("mla_decode", listed(index_counts=ints([1, 1, 1])), r"index_counts is .*\(2, 2\)"),
    ("mla_decode", listed(max_scores=normal(2, 16, 2).float()), r"max_scores is .*\(2, 2, 16\)"),
    ("mla_decode", given(cache=raw(5, 64, 1, 576)), "cache is .*packed format for 576"),
    ("mla_decode", given(cache=raw(5, 64, 1, 584)), "cache is .*packed format for 576"),
    ("mla_decode", given(cache=raw(5, 64, 1, 657)[..., 1:]), "from a multiple of 4"),
    ("mla_decode", lambda a: {"q": a["q"].half(), "cache": raw(5, 64, 1, 656)}, "q is .*bfloat16"),
    ("append", keys_alone(512, raw(3, 4, 1, 588)[..., :584]), "each page must be contiguous"),
    ("append", keys_alone(576, raw(3, 4, 1, 656), k_scale=2.0), "k_scale is 2.0; .*packed"),
    ("append", given(v=None), "v is None"),
    ("append", fp8_pages(k_page_scales=normal(3, 4, 2).float()), "v_page_scales is None"),
    ("append", given(k_page_scales=normal(3, 4, 2).float()), "page scales need int8 or FP8"),
    ("paged", lambda a: {n: a[n].to(torch.int8) for n in ("k_pages", "v_pages")}, "need k_page_s"),
    ("paged", fp8_pages(k_page_scales=normal(1), k_scale=2.0), "k_scale is 2.0; .*page scales"),
    ("mla_decode", given(kv_lengths=ints([70, 65])), r"block_table\[1, 1\] is -1"),
    ("mla_preprocess", given(cache_layout="NZ"), "cache_layout is 'NZ'"),
    ("mla_preprocess", given(cache_layout="split"), "rope_cache is None"),
    ("mla_preprocess", lambda a: {"rope_cache": a["cache"]}, "rope_cache is .*'joint'"),
    ("mla_preprocess", lambda a: {"rope_cache": a["cache"], "cache_layout": "nz"}, "any, 32, any"),
    ("mla_preprocess", given(latent_scale=0.1), "latent_scale is 0.1"),
    ("mla_preprocess", given(weights={}), "weights is .*MlaWeights"),
    ("mla_preprocess", given(slots=ints([0, 1, 128])), r"slots\[2\] is 128"),
    ("mla_preprocess", given(cos=normal(3, 64)), r"cos is .*\(3, 32\)"),
    ("mla_preprocess", weights(down=lambda w: w.T), r"weights.down is .*\(out, in\)"),
    ("mla_preprocess", weights(down=lambda w: w[:576]), "weights.down is .*rope rows"),
    ("mla_preprocess", weights(up=lambda w: w[:192]), r"weights.up is .*\(384, 64\)"),
    ("mla_preprocess", weights(up=lambda w: w.to(torch.int8)), "weights.up is .*QuantizedLinear"),
    ("mla_preprocess", weights(up=lambda w: int8(w, input_offset=1)), "up.input_offset is given"),
    ("mla_preprocess", weights(up=lambda w: int8(w, input_scale=w)), "input_scale .*one element"),
    ("mla_preprocess", weights(up=lambda w: int8(w, input_scale=1, bias=w[:, 0])), "bias .*int32"),
    ("mla_preprocess", weights(uk=lambda w: w.requires_grad_()), "uk requires a gradient"),
    ("mla_preprocess", weights(kv_gamma=lambda w: w[:5]), "weights.kv_gamma is"),
]


@pytest.fixture
def _checking(monkeypatch):
    """Has the contents of tensors on a GPU checked too."""
    monkeypatch.setenv("ATTNKIT_CHECK", "1")
    attnkit.reload_policy()
    yield
    monkeypatch.undo()
    attnkit.reload_policy()


@pytest.mark.usefixtures("_checking")
@pytest.mark.parametrize(("op", "change", "message"), BAD, ids=[row[2] for row in BAD])
def test_bad_input(op, change, message):
    arguments = example(op)
    caches = [arguments[name] for name in ("k_pages", "v_pages", "cache") if name in arguments]
    before = [cache.clone() for cache in caches]
    with pytest.raises(attnkit.InputError, match=message):
        CALLS[op](**arguments | change(arguments))
    assert same_bits(caches, before)


@pytest.mark.parametrize("op", serving.OPS)
def test_explain_takes_the_calls_arguments_and_writes_nothing(op):
    arguments, untouched = example(op), example(op)
    positional = [arguments.pop(n) for n in list(inspect.signature(CALLS[op]).parameters)[:4]]
    decision = attnkit.explain(*positional, **arguments, op=op, backend="reference")
    assert (decision.backend, decision.problem.op) == ("reference", op)
    if op == "append":
        assert same_bits(positional[2:], [untouched["k_pages"], untouched["v_pages"]])


@pytest.mark.parametrize("op", serving.OPS)
def test_a_backend_without_the_op_never_falls_back(op):
    with pytest.raises(attnkit.NoBackendError, match=f"has no {op}"):
        CALLS[op](**example(op), backend="fa4")


def test_parameters_serve_without_gradients():
    arguments = preprocessed([0, 1])
    expected = attnkit.mla_preprocess(**arguments)
    arguments |= weights(up=torch.nn.Parameter)(arguments)
    with torch.no_grad():
        assert torch.equal(attnkit.mla_preprocess(**arguments), expected)


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_brings_the_queries_to_the_cache_and_never_lowers_the_sums(cache_dtype):
    arguments = paged([40, 7], dtype=cache_dtype)
    expected = outcome("paged", arguments | {"backend": "reference"})
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found = outcome("paged", arguments | {"q": arguments["q"].float(), "backend": "reference"})
    assert same_bits(found, expected)
