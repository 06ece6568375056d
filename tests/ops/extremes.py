"""Huge scores and huge or tiny values, for real, emulated and simulated backends alike.

Wherever torch's SDPA is finite, a result must meet the accuracy rule or have at most three times
its error.
"""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnkit
from attnkit.testing import AccuracyError, check_call, oracle
from attnkit.testing.check import check_results, run_call
from attnkit.testing.serving import check_mla_decode, check_paged

BF16, FP16 = torch.bfloat16, torch.float16


def _normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _random(size, values=1.0, dim=64, q_len=70, kv_len=200):
    q, k, v = (_normal(1, 2, n, dim, seed=s) for s, n in enumerate((q_len, kv_len, kv_len)))
    return {"q": q * size, "k": k * size, "v": v * values}


def _equal(q, k, dim=64):
    tensors = _random(1, dim=dim)
    return tensors | {"q": tensors["q"].fill_(q), "k": tensors["k"].fill_(k)}


def _some_rows(size):
    """Large and ordinary rows side by side in every tile."""
    tensors = _random(1)
    tensors["q"][:, :, ::3] *= size
    return tensors


def _one_key(size, key):
    """Ordinary scores, but for one key in a late or an early tile."""
    tensors = _random(1)
    tensors["k"][:, :, key] *= size
    return tensors


def _rising_values():
    """Huge values under scores that outgrow the first maximum, in whichever order tiles come."""
    tensors = _random(1, 1e36)
    tensors["q"][..., 0], tensors["k"][..., 0] = 8.0, 0.0
    tensors["k"][:, :, 70:130, 0] = 7.0
    return tensors


def _bias(size):
    return _random(1) | {"mask": _normal(70, 200, seed=4).abs() * size}


DENSE = {
    "equal-30000": (BF16, lambda: _equal(30000, 30000)),
    "equal-150000": (BF16, lambda: _equal(150000, 150000)),
    "equal-negative": (BF16, lambda: _equal(-3e9, 7e8, dim=96)),
    "equal-float16": (FP16, lambda: _equal(60000, 50000)),
    "random-30": (BF16, lambda: _random(30)),
    "random-30000": (BF16, lambda: _random(30000)),
    "random-1e17": (BF16, lambda: _random(1e17, dim=96)),
    "random-200-float16": (FP16, lambda: _random(200)),
    "random-9000-float16": (FP16, lambda: _random(9000, dim=96)),
    "causal": (BF16, lambda: _random(30000, dim=96) | {"causal": True}),
    "some-rows": (BF16, lambda: _some_rows(1e9)),
    "early-key": (BF16, lambda: _one_key(1e9, 3)),
    "late-key": (BF16, lambda: _one_key(1e9, 190)),
    "alibi": (
        BF16,
        lambda: _random(3000, dim=96) | {"causal": True, "alibi_slopes": torch.tensor([0.7, 0.1])},
    ),
    "negative-scale": (BF16, lambda: _random(30000) | {"scale": -0.3}),
    "huge-scale": (FP16, lambda: _random(1) | {"scale": 1e12}),
    "bias": (BF16, lambda: _bias(1e10)),
    "bias-near-the-limit": (BF16, lambda: _bias(7e37)),
    "huge-values": (BF16, lambda: _random(3, 1e36)),
    "huge-values-rising": (BF16, _rising_values),
    "tiny-values": (BF16, lambda: _random(1, 1e-34)),
}
each_dense = pytest.mark.parametrize("name", list(DENSE))


def _on(arguments, dtype, device):
    return {
        name: value.to(device, dtype if name in "qkv" else None)
        if isinstance(value, torch.Tensor)
        else value
        for name, value in arguments.items()
    }


def _sdpa(q, k, v, mask=None, causal=False, alibi_slopes=None, scale=None):
    rows, keys = q.shape[2], k.shape[2]
    behind = (torch.arange(keys - rows, keys)[:, None] - torch.arange(keys)).to(q.device)
    if alibi_slopes is not None:
        mask = -alibi_slopes[None, :, None, None] * behind.abs()
    if causal:
        mask = behind >= 0 if mask is None else mask.masked_fill(behind < 0, -math.inf)
    if q.is_cuda and mask is not None and mask.is_floating_point():
        mask = mask.to(q.dtype)
    return scaled_dot_product_attention(q, k, v, mask, scale=scale)


def _with_gradients(function, arguments, d_out, dtype):
    leaves = {name: arguments[name].detach().to(dtype).requires_grad_() for name in "qkv"}
    out = function(**arguments | leaves)
    found = torch.autograd.grad(out, list(leaves.values()), d_out.to(dtype))
    return dict(zip(("out", "d_q", "d_k", "d_v"), (out.detach(), *found), strict=True))


def check_dense(name, device="cpu", dtype=None, grad=True, **steering):
    """Each result is finite, and meets the rule or is within three times the error of SDPA."""
    default, make = DENSE[name]
    dtype = dtype or default
    arguments = _on(make(), dtype, device)
    d_out = _normal(*arguments["q"].shape, seed=5).to(device, dtype)
    exact = _with_gradients(lambda **a: oracle(**a)[0], arguments, d_out, torch.float64)
    theirs = _with_gradients(_sdpa, arguments, d_out, dtype)
    for leaf in "qkv":
        arguments[leaf].requires_grad_(grad)
    for key, ours in run_call(arguments | steering, d_out).items():
        bound = 3 * (theirs[key].double() - exact[key]).abs().max().item()
        error = (ours.detach().double() - exact[key]).abs().max().item()
        if key != "out" and not math.isfinite(bound):
            continue
        if not error <= bound < math.inf:
            try:
                check_results({key: ours}, arguments, d_out)
            except AccuracyError as miss:
                raise AccuracyError(f"{miss}; SDPA's error is {bound / 3:.3g}") from None


def check_rule_up_to_its_limit(dtype, device="cpu", **steering):
    """The accuracy rule alone, at the largest scores for which the docs promise it."""
    limit = 32 if dtype == torch.float32 else 4096
    for tensors in (_equal(1.0, 1.0), _random(1)):
        q, k, v = tensors.values()
        growth = (0.99 * limit / (q @ k.mT / 8).abs().max()).sqrt()
        leaves = [x.to(device, dtype).requires_grad_() for x in (q * growth, k * growth, v)]
        check_call(*leaves, **steering)


SERVED = ("equal-150000", "equal-negative", "random-30000", "late-key", "huge-values-rising")
each_served = pytest.mark.parametrize("name", SERVED)


def check_served(name, device="cpu", q_len=2, **steering):
    """The same keys in pages. Pieces of a row that tie must be weighed by their numbers of keys."""
    dtype, make = DENSE[name]
    q, k, v = (x[0].transpose(0, 1).contiguous() for x in _on(make(), dtype, device).values())
    table, lengths = torch.arange(25, device=device)[None], torch.tensor([197], device=device)
    pages = k.unflatten(0, (25, 8)), v.unflatten(0, (25, 8))
    check_paged(q[None, :q_len], *pages, table.int(), lengths.int(), **steering)


def check_latent(device="cpu", **steering):
    """MLA whose rope parts tie at a huge score, which gives the mean of the latent parts."""
    q, cache = torch.zeros(1, 1, 16, 576), _normal(10, 16, 1, 576, seed=0)
    q[..., 512:], cache[..., 512:] = 150000, 150000
    table, lengths = torch.arange(10, device=device)[None], torch.tensor([150], device=device)
    tensors = q.to(device, BF16), cache.to(device, BF16), table.int(), lengths.int()
    check_mla_decode(*tensors, scale=0.1, **steering)


def check_huge_sinks(device="cpu", **steering):
    """A sink far above the scores takes all the weight, and one far below takes none."""
    arguments = _on(_random(1), BF16, device)
    sinks = torch.tensor([3e38, -3e38], device=device)
    out, lse = attnkit.attention(**arguments, sinks=sinks, return_lse=True, **steering)
    assert not out[:, 0].any()
    assert (lse[:, 0] == sinks[0]).all()
    check_results({"out": out}, arguments | {"sinks": sinks})


HIDDEN_BY_A_NUMBER = {
    "plain": lambda: _random(1),
    "few-rows": lambda: _random(1, q_len=9),
    "sinks": lambda: _random(1) | {"sinks": torch.tensor([-1e9, 900.0]), "causal": True},
    "masked": lambda: _random(1, q_len=150) | {"mask": lambda b, h, i, j: j % 7 > 0},
}
each_hidden = pytest.mark.parametrize("name", list(HIDDEN_BY_A_NUMBER))


def check_rows_hidden_by_a_number(name, device="cpu", **steering):
    """A score function gives some rows one huge number for all keys, which their LSE equals."""
    fills = torch.tensor([-1e9, -3e38, -1e6, 3e7], device=device)

    def score_mod(score, b, h, i, j):
        return torch.where((i >= 180) & (i % 3 > 0), fills[i % 4], score)

    arguments = _on(HIDDEN_BY_A_NUMBER[name](), BF16, device)
    leaves = [arguments.pop(leaf).requires_grad_() for leaf in "qkv"]
    d_out = _normal(*leaves[0].shape, seed=5).to(device, BF16)
    arguments["score_mod"] = score_mod
    found = torch.autograd.grad(attnkit.attention(*leaves, **arguments, **steering), leaves, d_out)
    wide = [leaf.detach().float().requires_grad_() for leaf in leaves]
    expected = torch.autograd.grad(oracle(*wide, **arguments)[0], wide, d_out.double())
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() <= 0.01 * exact.norm()


def _offset(q_offset, k_offset, dim=64):
    tensors = _random(1, dim=dim)
    return tensors | {"q": tensors["q"] + q_offset, "k": tensors["k"] + k_offset}


def _channels(q_values, k_values, dim=64):
    tensors = _random(1, dim=dim)
    tensors["q"][..., : len(q_values)] = torch.tensor(q_values)
    tensors["k"][..., : len(k_values)] = torch.tensor(k_values)
    return tensors


def _scaled():
    tensors = _channels([64.0], [64.0])
    stored = {"q": tensors["q"] / 16, "k": tensors["k"] * 4}
    return tensors | stored | {"q_scale": 16.0, "k_scale": 0.25}


FP8 = {
    "shared-offset": lambda: _offset(21.5, 21.5),
    "one-channel": lambda: _channels([64.0], [64.0]),
    "negative": lambda: _channels([-128.0], [128.0], dim=128),
    "cancelling": lambda: _channels([128.0, 128.0], [128.0, -128.0]),
    "just-small-enough": lambda: _channels([16.0], [16.0]),
    "scales": _scaled,
    "causal": lambda: _channels([128.0], [128.0], dim=256) | {"causal": True},
}
each_fp8 = pytest.mark.parametrize("name", list(FP8))


def check_fp8(name, device="cpu", dtype=torch.float8_e4m3fn, **steering):
    """8-bit tensor cores may keep only the top bits of a dot product's largest term."""
    return check_call(**_on(FP8[name](), dtype, device), **steering)
