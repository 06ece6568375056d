"""The kernels of `mla_preprocess`, in the order in which they run."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from attnkit.backends.triton.arguments import Strided
from attnkit.backends.triton.faults import nan_if
from attnkit.backends.triton.language import dot, jit, kernel, narrow
from attnkit.backends.triton.serving.append import (
    Form,
    Slots,
    check_slots,
    is_past_pool,
    locate,
    scale_groups,
)
from attnkit.backends.triton.serving.linear import (
    Layer,
    add_product,
    descale,
    load_block,
    new_total,
    quantize,
)
from attnkit.backends.triton.serving.memory import load_rows, rows_at, slots_at, store_rows
from attnkit.backends.triton.serving.rotary import Angles, partners_of, rotate
from attnkit.backends.triton.serving.rounding import to_fp8, to_stored


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """A layer's sizes, each also padded to a power of two, and those of the tiles."""

    hidden: int
    hidden_width: int
    latent: int
    latent_width: int
    rope: int
    rope_width: int
    rank: int
    rank_width: int
    plain: int
    plain_width: int
    tokens: int
    down_outputs: int
    down_depth: int
    """How many input channels one step of the product takes, as in `up_depth`."""
    up_depth: int
    absorb_outputs: int
    precision: str
    fp8: Form | None = None
    """How the latent pool stores its rows, if in FP8."""

    @property
    def down(self) -> int:
        return self.latent + self.rope + self.rank


@jit
def _store_input(layer: Layer, token: tl.tensor, x: tl.tensor, dim: tl.constexpr) -> None:
    """Writes a token's float32 `(1, width)` row, zero past `dim`, as the layer's input."""
    inputs, channels = layer.inputs, tl.arange(0, x.shape[1])[None, :]
    if layer.descale is None:
        stored = narrow(x, inputs.base.dtype.element_ty)
    else:
        stored = quantize(layer, token, x)
    tl.store(inputs.base + token.to(tl.int64) * inputs.row + channels, stored, channels < dim)


@kernel
def quantize_hidden(hidden: Strided, down: Layer, sizes: tl.constexpr) -> None:
    """One program for each token."""
    tokens, channels = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, sizes.hidden_width)
    x = load_block(hidden, tokens, tokens >= 0, channels, sizes.hidden)
    _store_input(down, tl.program_id(0), x.to(tl.float32), sizes.hidden)


@kernel
def project_down(down: Layer, sums: Strided, token_count: tl.int32, sizes: tl.constexpr) -> None:
    """Fills `sums (splits, tokens, outputs)`. Few tokens fill the chip only if the sum is split."""
    blocks: tl.constexpr = (sizes.down + sizes.down_outputs - 1) // sizes.down_outputs
    steps: tl.constexpr = (sizes.hidden + sizes.down_depth - 1) // sizes.down_depth
    tokens = tl.program_id(0) // blocks * sizes.tokens + tl.arange(0, sizes.tokens)
    outputs = tl.program_id(0) % blocks * sizes.down_outputs + tl.arange(0, sizes.down_outputs)
    split, splits = tl.program_id(1), tl.num_programs(1)
    total = new_total(down, sizes.tokens, sizes.down_outputs)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        channels = step * sizes.down_depth + tl.arange(0, sizes.down_depth)
        x = load_block(down.inputs, tokens, tokens < token_count, channels, sizes.hidden)
        weight = load_block(down.weight, outputs, outputs < sizes.down, channels, sizes.hidden)
        total = add_product(total, x, weight, tl.constexpr(sizes.precision))
    store_rows(rows_at(sums, split, tokens), tokens < token_count, 1, outputs, sizes.down, total)


class Norms(NamedTuple):
    q_gamma: tl.tensor
    q_beta: tl.tensor
    kv_gamma: tl.tensor
    eps: float


class Cache(NamedTuple):
    """The two pools, with a group of channels as the head, and the channels in a group."""

    slots: Slots
    latent: Strided
    latent_group: int
    rope: Strided
    rope_group: int
    latent_scale: tl.tensor
    page_scales: Strided
    """Those of a packed cache."""
    end: tl.constexpr = 0


@jit
def _down_part(
    down: Layer,
    sums: Strided,
    splits: tl.tensor,
    tokens: tl.tensor,
    first: tl.constexpr,
    dim: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """The `(1, width)` row of `dim` of the layer's outputs, from `first` on."""
    outputs, one = first + tl.arange(0, width), tokens >= 0
    total = tl.full([1, width], 0, tl.float32 if down.descale is None else tl.int64)
    for chunk in range(0, splits, 4):
        parts = chunk + tl.arange(0, 4)
        rows = load_rows(rows_at(sums, parts, tokens), parts < splits, 1, outputs, first + dim)
        total += tl.sum(rows.to(total.dtype), 0)[None, :]
    return descale(down, total, tokens, one, outputs, outputs < first + dim)


@jit
def _vector(values: tl.tensor, like: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, like.shape[1])[None, :]
    return tl.load(values + channels, channels < dim, 0.0).to(tl.float32)


@jit
def _rms_norm(x: tl.tensor, gamma: tl.tensor, eps: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / dim + eps) * _vector(gamma, x, dim)


@jit
def _rotate_tile(angles: Angles, tokens: tl.tensor, valid: tl.tensor, x: tl.tensor) -> tl.tensor:
    channels = tl.arange(0, x.shape[1])
    partners = tl.broadcast_to(partners_of(angles, channels)[None, :], x.shape)
    return rotate(angles, tokens, valid, channels, x, tl.gather(x, partners, 1))


@jit
def _store_key(
    pages: Strided, group: tl.tensor, place: tl.tuple, x: tl.tensor, dim: tl.constexpr
) -> None:
    page, offset, kept = place
    channels = tl.arange(0, x.shape[1])[None, :]
    targets = slots_at(pages, channels // group, page[:, None], offset[:, None])
    targets += (channels % group).to(tl.int64) * pages.channel
    tl.store(targets, to_stored(x, pages.base.dtype.element_ty), kept[:, None] & (channels < dim))


@jit
def _store_fp8_key(
    cache: Cache, place: tl.tuple, latent: tl.tensor, rope: tl.tensor, sizes: tl.constexpr
) -> None:
    """The rope part of a packed cache is not FP8."""
    page, offset, kept = place
    form: tl.constexpr = sizes.fp8
    head = tl.zeros_like(offset)
    if cache.latent_scale is not None:
        scale = tl.load(cache.latent_scale)
        latent, rope = tl.div_rn(latent, scale), tl.div_rn(rope, scale)
    if cache.page_scales is not None:
        scales = slots_at(cache.page_scales, head, page, offset)
        latent = scale_groups(latent, scales, cache.page_scales.channel, kept, form)
        rest = to_stored(rope, cache.rope.base.dtype.element_ty)
    else:
        rest = to_fp8(rope, form.mantissa, form.bias, form.largest, form.fnuz)
    codes = to_fp8(latent, form.mantissa, form.bias, form.largest, form.fnuz)
    rows, channels = slots_at(cache.latent, head, page, offset), tl.arange(0, sizes.latent_width)
    store_rows(rows, kept, cache.latent.channel, channels, sizes.latent, codes)
    rows = slots_at(cache.rope, head, page, offset)
    store_rows(rows, kept, cache.rope.channel, tl.arange(0, sizes.rope_width), sizes.rope, rest)


@kernel
def normalize(
    down: Layer,
    sums: Strided,
    splits: tl.int32,
    norms: Norms,
    angles: Angles,
    cache: Cache,
    up: Layer,
    sizes: tl.constexpr,
) -> None:
    """A token's three programs make the input of `up`, check the slot and cache the key."""
    token = tl.program_id(0)
    tokens = token + tl.arange(0, 1)
    if tl.program_id(1) == 0:
        first: tl.constexpr = sizes.latent + sizes.rope
        q = _down_part(down, sums, splits, tokens, first, sizes.rank, sizes.rank_width)
        q = _rms_norm(q, norms.q_gamma, norms.eps, sizes.rank)
        if norms.q_beta is not None:
            q += _vector(norms.q_beta, q, sizes.rank)
        q *= nan_if(is_past_pool(cache.slots, tl.load(cache.slots.numbers + token)))
        _store_input(up, token, q, sizes.rank)
    elif tl.program_id(1) == 1:
        check_slots(cache.slots, tokens)
    else:
        place = locate(cache.slots, tokens)
        latent = _down_part(down, sums, splits, tokens, 0, sizes.latent, sizes.latent_width)
        rope = _down_part(down, sums, splits, tokens, sizes.latent, sizes.rope, sizes.rope_width)
        latent = _rms_norm(latent, norms.kv_gamma, norms.eps, sizes.latent)
        if sizes.fp8 is None and cache.latent_scale is not None:
            latent = tl.div_rn(latent, tl.load(cache.latent_scale))
        rope = _rotate_tile(angles, tokens, tokens >= 0, rope)
        if sizes.fp8 is None:
            _store_key(cache.latent, cache.latent_group, place, latent, sizes.latent)
            _store_key(cache.rope, cache.rope_group, place, rope, sizes.rope)
        else:
            _store_fp8_key(cache, place, latent, rope, sizes)


class Queries(NamedTuple):
    latent: Strided
    rope: Strided
    latent_scale: tl.tensor
    end: tl.constexpr = 0


@jit
def _store_query(
    target: Strided,
    head: tl.tensor,
    tokens: tl.tensor,
    valid: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
    x: tl.tensor,
) -> None:
    stored = to_stored(x, target.base.dtype.element_ty)
    store_rows(rows_at(target, head, tokens), valid, target.channel, channels, dim, stored)


@kernel
def project_heads(
    up: Layer,
    uk: Strided,
    angles: Angles,
    queries: Queries,
    token_count: tl.int32,
    sizes: tl.constexpr,
) -> None:
    """One head of a tile of tokens: `up`, then the rotation and `uk` while it is in registers."""
    tokens, head = tl.program_id(0) * sizes.tokens + tl.arange(0, sizes.tokens), tl.program_id(1)
    plain_channels, rope_channels = tl.arange(0, sizes.plain_width), tl.arange(0, sizes.rope_width)
    valid = tokens < token_count
    has_plain, has_rope = plain_channels < sizes.plain, rope_channels < sizes.rope
    plain_rows = head * (sizes.plain + sizes.rope) + plain_channels
    rope_rows = head * (sizes.plain + sizes.rope) + sizes.plain + rope_channels
    plain = new_total(up, sizes.tokens, sizes.plain_width)
    rope = new_total(up, sizes.tokens, sizes.rope_width)
    for first in range(0, sizes.rank, sizes.up_depth):
        channels = first + tl.arange(0, sizes.up_depth)
        x = load_block(up.inputs, tokens, valid, channels, sizes.rank)
        plain_weight = load_block(up.weight, plain_rows, has_plain, channels, sizes.rank)
        rope_weight = load_block(up.weight, rope_rows, has_rope, channels, sizes.rank)
        plain = add_product(plain, x, plain_weight, tl.constexpr(sizes.precision))
        rope = add_product(rope, x, rope_weight, tl.constexpr(sizes.precision))

    turned = _rotate_tile(
        angles, tokens, valid, descale(up, rope, tokens, valid, rope_rows, has_rope)
    )
    _store_query(queries.rope, head, tokens, valid, rope_channels, sizes.rope, turned)

    q = narrow(descale(up, plain, tokens, valid, plain_rows, has_plain), uk.base.dtype.element_ty)
    uk_rows = rows_at(uk, head, plain_channels)
    for first in range(0, sizes.latent, sizes.absorb_outputs):
        outputs = first + tl.arange(0, sizes.absorb_outputs)
        block = load_rows(uk_rows, has_plain, uk.channel, outputs, sizes.latent)
        latent = dot(q, block, None, tl.constexpr(sizes.precision))
        if queries.latent_scale is not None:
            latent *= tl.load(queries.latent_scale + head)
        _store_query(queries.latent, head, tokens, valid, outputs, sizes.latent, latent)
