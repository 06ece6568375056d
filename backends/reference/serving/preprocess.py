"""From hidden states to absorbed queries and cached latent keys."""

import torch
from torch import Tensor

from attnkit.backends.reference.serving.append import append_kv, rotate, widen, write_slots
from attnkit.dispatch.mla_weights import Linear, QuantizedLinear
from attnkit.dispatch.serving_calls import AppendCall, MlaPreprocessCall

# float32 sums this many int8 products exactly, under TF32 too.
_EXACT_TERMS = 1024


def _round_to_int8(x: Tensor) -> Tensor:
    """Still as floats, so that a NaN stays one."""
    return x.round().clamp(-128, 127)


def _integer_product(x8: Tensor, weight: Tensor) -> Tensor:
    total = x8.new_zeros(len(x8), len(weight), dtype=torch.float64)
    parts = zip(x8.split(_EXACT_TERMS, 1), weight.split(_EXACT_TERMS, 1), strict=True)
    for x_part, weight_part in parts:
        total += x_part.float() @ weight_part.float().T
    return total


def _project(x: Tensor, layer: Linear) -> Tensor:
    if not isinstance(layer, QuantizedLinear):
        return x @ layer.to(x.dtype).T
    if layer.input_scale is None or layer.input_offset is None:
        step = x.abs().amax(1, keepdim=True) / 127
        total = _integer_product(_round_to_int8(x / step.where(step != 0, 1)), layer.weight)
        return total.to(x.dtype) * layer.descale * step
    x8 = _round_to_int8(x / layer.input_scale + layer.input_offset)
    total = _integer_product(x8, layer.weight)
    if layer.bias is not None:
        total += layer.bias
    return total.to(x.dtype) * layer.descale


def _rms_norm(x: Tensor, gamma: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gamma.to(x.dtype)


def mla_preprocess(call: MlaPreprocessCall) -> None:
    weights = call.weights
    heads, plain_dim, latent_dim = weights.uk.shape
    rope_dim = call.q_rope.shape[2]
    with torch.autocast(call.hidden.device.type, enabled=False):
        down = _project(widen(call.hidden), weights.down)
        latent, k_rope, q = down.split([latent_dim, rope_dim, len(weights.q_gamma)], 1)
        q = _rms_norm(q, weights.q_gamma, weights.eps)
        if weights.q_beta is not None:
            q = q + weights.q_beta.to(q.dtype)
        q = _project(q, weights.up).unflatten(1, (heads, -1))
        q_latent = torch.einsum("thp,hpl->thl", q[..., :plain_dim], weights.uk.to(q.dtype))
    latent = _rms_norm(latent, weights.kv_gamma, weights.eps)
    if call.latent_scale is not None and call.q_latent_scale is not None:
        latent = _round_to_int8(latent / call.latent_scale)
        q_latent = _round_to_int8(q_latent * call.q_latent_scale[:, None])
    call.q_latent.copy_(q_latent)
    call.q_rope.copy_(rotate(q[..., plain_dim:], call.cos, call.sin, call.interleaved))
    k_rope = rotate(k_rope[:, None], call.cos, call.sin, call.interleaved)
    if call.latent_pages.itemsize == 1 and call.latent_pages.is_floating_point():
        _store_fp8(call, latent[:, None], k_rope)
        return
    for pages, rows in ((call.latent_pages, latent), (call.rope_pages, k_rope)):
        write_slots(pages, call.slots, rows.reshape(-1, *pages.shape[2:]))


def _store_fp8(call: MlaPreprocessCall, latent: Tensor, rope: Tensor) -> None:
    scale = None if call.latent_scale is None else call.latent_scale.expand(len(latent), 1)
    append_kv(
        AppendCall(
            k=latent,
            v=rope,
            k_pages=call.latent_pages,
            v_pages=call.rope_pages,
            slots=call.slots,
            k_scale=scale,
            v_scale=scale,
            k_page_scales=call.latent_scales,
        )
    )
