"""torch's NVIDIA attention operators on the CPU. Each insists on what the real one needs, and has
the quirks that its source shows.
"""

import math
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from unittest import mock

import torch
from torch.nn.functional import pad

from attnkit.dispatch import planner
from attnkit.dispatch.device import describe_device
from attnkit.testing import oracle


@contextmanager
def dispatched_as(arch):
    """CPU tensors are dispatched as on this device. Gives it, and the operators that ran."""
    device, ran = describe_device(arch, present=True, emulated=True), []

    def noting(name, function):
        return lambda *args, **kwargs: ran.append(name) or function(*args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    for name, function in _OPERATORS.items():
        library.impl(name, noting(name, function), "CPU")
    planner.forget_plans()
    try:
        with mock.patch.object(planner, "device_of", cache(lambda _: device)):
            yield device, ran
    finally:
        library._destroy()
        planner.forget_plans()


def _assert_aligned(*tensors):
    for tensor in tensors:
        assert tensor.stride(-1) == 1
        assert tensor.shape[-1] % 8 == tensor.data_ptr() % 16 == 0
        assert all(step > 0 and step * tensor.itemsize % 16 == 0 for step in tensor.stride()[:-1])


def _philox(dropout_p):
    return torch.randint(2**40, ()) if dropout_p else torch.tensor(0), torch.tensor(4)


def _kept(q, k, dropout_p, philox):
    """What dropout multiplies the weights by. It depends on the shape, as the kernels' may."""
    if not dropout_p:
        return 1
    generator = torch.Generator().manual_seed(int(philox[0] - philox[1]))
    drawn = torch.rand(*q.shape[:3], k.shape[2], generator=generator, dtype=torch.float64)
    return (drawn >= dropout_p) / (1 - dropout_p)


def _attend(q, k, v, bias, scale, kept):
    out, lse = oracle(q, k, v, bias, scale=scale)
    if isinstance(kept, torch.Tensor):
        k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        weights = (q.double() @ k.mT * scale + bias).softmax(3).nan_to_num(0)
        out = weights * kept @ v
    return out, lse


def fused_gradients(d_out, q, k, v, out, lse, bias, scale, kept, softcap=0, d_lse=0):
    """From the given output and LSE, as a fused kernel does. The last is that of the bias."""
    group, dtype = q.shape[1] // k.shape[1], q.dtype
    keys, values = (x.double().repeat_interleave(group, 1) for x in (k, v))
    q, out, d_out = q.double(), out.double(), d_out.double()
    scores = q @ keys.mT * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    weights = (scores + bias - lse[..., None]).exp()
    weights = weights.where(weights.float().isfinite(), torch.inf)
    d_scores = weights * (d_out @ values.mT * kept - (d_out * out).sum(3, keepdim=True) + d_lse)
    d_scores = d_scores * (1 - (scores / softcap) ** 2) if softcap else d_scores
    d_k, d_v = d_scores.mT @ q * scale, (weights * kept).mT @ d_out
    d_k, d_v = (x.unflatten(1, (-1, group)).sum(2) for x in (d_k, d_v))
    return [x.to(dtype) for x in (d_scores @ keys * scale, d_k, d_v, d_scores)]


def band_bias(rows, keys, lowest=-math.inf, highest=math.inf):
    steps = torch.arange(keys) - torch.arange(rows)[:, None]
    return torch.where((lowest <= steps) & (steps <= highest), 0.0, -math.inf)


def _cudnn_bias(q, k, bias, causal):
    band = band_bias(q.shape[2], k.shape[2], highest=0 if causal else math.inf)
    if bias is None:
        return band
    assert not causal
    assert (bias.dim(), bias.shape[3], bias.dtype) == (4, k.shape[2], q.dtype)
    assert bias.stride(3) == 1
    assert bias.data_ptr() % 16 == bias.stride(2) % 8 == 0
    return band + bias.double()


def _cudnn(q, k, v, bias, with_lse, dropout_p=0.0, causal=False, debug=False, *, scale=None):
    _assert_aligned(q, k, v)
    assert (q.shape[3], v.shape[3]) in ((192, 128), (256, 256)) or q.shape[3] == v.shape[3] <= 128
    assert k.shape[2] > 1
    philox = _philox(dropout_p)
    kept = _kept(q, k, dropout_p, philox)
    out, lse = _attend(q, k, v, _cudnn_bias(q, k, bias, causal), scale, kept)
    unused = torch.empty(0)
    lse = lse.float().unsqueeze(3) if with_lse else unused
    return out.to(q.dtype), lse, unused, unused, 0, 0, *philox, unused


def _cudnn_backward(d_out, q, k, v, out, lse, seed, offset, bias, *rest, scale=None):
    _assert_aligned(q, k, v, out, d_out)
    assert out.stride() == d_out.stride()
    assert lse.is_contiguous()
    assert q.shape[2] > 1
    # cuDNN 9.19 takes the zeros that fill such a last tile for keys.
    keys = k.shape[2]
    more, kept = 64 * (keys % 128 == 64), _kept(q, k, rest[-2], (seed, offset))
    k, v = (pad(x, (0, 0, 0, more)) for x in (k, v))
    if more:
        bias, kept = (pad(x, (0, more)) if torch.is_tensor(x) else x for x in (bias, kept))
    bias = _cudnn_bias(q, k, bias, rest[-1])
    d_q, d_k, d_v, _ = fused_gradients(d_out, q, k, v, out, lse[..., 0], bias, scale, kept)
    return d_q, d_k[:, :, :keys], d_v[:, :, :keys]


def _efficient_bias(q, k, v, bias, causal):
    _assert_aligned(q, k, v)
    assert q.shape[1] == k.shape[1]
    band = band_bias(q.shape[2], k.shape[2], highest=0 if causal else math.inf)
    if bias is None:
        return band
    assert (bias.shape, bias.dtype) == ((*q.shape[:3], k.shape[2]), q.dtype)
    assert bias.stride(3) == 1
    assert all(step % 8 == 0 for step in bias.stride()[:3])
    return band + bias.double()


def _efficient(q, k, v, bias, with_lse, dropout_p=0.0, causal=False, *, scale=None):
    philox = _philox(dropout_p)
    kept = _kept(q, k, dropout_p, philox)
    out, lse = _attend(q, k, v, _efficient_bias(q, k, v, bias, causal), scale, kept)
    lse = lse.float().masked_fill(lse == -math.inf, 0)
    lse = pad(lse, (0, -q.shape[2] % 32), value=math.inf)
    return out.to(q.dtype), lse, *philox


def _efficient_backward(
    d_out, q, k, v, bias, out, lse, seed, offset, p, asked, causal=False, *, scale
):
    assert out.transpose(1, 2).is_contiguous()
    assert lse.is_contiguous()
    assert lse.shape[2] % 32 == 0
    assert (lse[..., q.shape[2] :] == math.inf).all()
    bias = _efficient_bias(q, k, v, bias, causal)
    kept = _kept(q, k, p, (seed, offset))
    return tuple(fused_gradients(d_out, q, k, v, out, lse[..., : q.shape[2]], bias, scale, kept))


def _flash_sequences(q, k, v, cu_q, cu_k, most_rows, most_keys, causal, left, right):
    """For each: where its rows and keys are in `(B, L, H, D)`, and its bias."""
    _assert_aligned(q, k, v)
    assert q.itemsize == 2
    assert q.shape[-1] == v.shape[-1] <= 256
    assert min(left or 0, right or 0) >= 0
    left, right = (None if x is None or x >= most_keys else x for x in (left, right))
    right = 0 if causal else right
    if (left, right) != (None, None):
        left, right = (most_keys if x is None else x for x in (left, right))
    ends = [[0, q.shape[1]], [0, k.shape[1]]] if cu_q is None else [cu_q.tolist(), cu_k.tolist()]
    for (first, stop), (first_key, key_stop) in zip(*map(pairwise, ends), strict=True):
        rows, keys = stop - first, key_stop - first_key
        assert rows <= most_rows
        assert keys <= most_keys
        limits = () if left is None else (keys - rows - left, keys - rows + right)
        yield slice(first, stop), slice(first_key, key_stop), band_bias(rows, keys, *limits)


def heads_first(*tensors):
    return [(x if x.dim() == 4 else x[None]).transpose(1, 2) for x in tensors]


def _flash(q, k, v, *rest, scale, window_size_left=None, window_size_right=None):
    out = torch.full_like(q, math.nan)
    queries, keys, values, outs = heads_first(q, k, v, out)
    lse = torch.full(queries.shape[:3], math.nan)
    window, philox = (window_size_left, window_size_right), torch.stack(_philox(rest[4]))
    for rows, seen, bias in _flash_sequences(q, k, v, *rest[:4], rest[5], *window):
        tensors = queries[:, :, rows], keys[:, :, seen], values[:, :, seen]
        kept = _kept(*tensors[:2], rest[4], philox)
        outs[:, :, rows], lse[:, :, rows] = _attend(*tensors, bias, scale, kept)
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    return out, lse if q.dim() == 4 else lse[0], philox, *[torch.empty(0)] * 2


def _flash_backward(d_out, q, k, v, out, lse, *rest, scale, **window):
    assert lse.is_contiguous()
    found = [torch.full_like(x, math.nan) for x in (q, k, v)]
    window = window.get("window_size_left"), window.get("window_size_right")
    for rows, keys, bias in _flash_sequences(q, k, v, *rest[:4], rest[5], *window):
        spans = rows, rows, keys, keys, rows
        tensors = [x[:, :, s] for x, s in zip(heads_first(d_out, q, k, v, out), spans, strict=True)]
        kept = _kept(*tensors[1:3], rest[4], rest[6])
        own = fused_gradients(*tensors, lse[..., rows], bias, scale, kept)
        for total, span, gradient in zip(heads_first(*found), spans[1:], own, strict=False):
            total[:, :, span] = gradient
    return tuple(found)


_OPERATORS = {
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_flash_attention_forward": _flash,
    "_flash_attention_backward": _flash_backward,
}
