"""Seeded random calls of the serving ops that fit a problem."""

import torch
from torch import Tensor

from attnkit.dispatch.calls import output_dtype
from attnkit.dispatch.merging import MergeCall
from attnkit.dispatch.mla_weights import Linear, MlaWeights, QuantizedLinear
from attnkit.dispatch.packed_caches import PackedFormat, Parts, format_in
from attnkit.dispatch.sample_functions import functions_for
from attnkit.dispatch.samples import Sampler
from attnkit.dispatch.serving_calls import AppendCall, MlaDecodeCall, MlaPreprocessCall, PagedCall

# A problem does not hold these, so they are DeepSeek-V3's.
_HIDDEN, _QUERY_RANK, _PLAIN = 7168, 1536, 128
_NZ_BYTES = 32


def paged_call(draw: Sampler) -> PagedCall:
    p, has = draw.problem, draw.has
    rows, table = draw.offsets(p.q_len), _table(draw)
    tokens = rows[-1] if has("varlen") else p.batch * p.q_len
    pool = (table.numel(), p.page_size, p.kv_heads)
    q = draw.normal(draw.dtype, tokens, p.heads, p.head_dim)
    lse_shape = (p.heads, tokens) if has("varlen") else (p.batch, p.heads, p.q_len)
    ranges = draw.integers([p.kv_len // 4, p.kv_len - 1]).repeat(p.batch, 1, 1)
    q_scale, k_scale, v_scale = draw.scales()
    lengths = _kv_lengths(draw)
    return PagedCall(
        q=q,
        k_pages=draw.normal(draw.kv_dtype, *pool, p.head_dim),
        v_pages=draw.normal(draw.kv_dtype, *pool, p.value_dim),
        block_table=table,
        kv_lengths=lengths,
        out=q.new_zeros(tokens, p.heads, p.value_dim, dtype=output_dtype(q)),
        lse=draw.optional("lse", 0, 0, *lse_shape),
        cu_seqlens_q=draw.integers(rows) if has("varlen") else None,
        kv_starts=(lengths - p.q_len).clamp(min=0) // 8 if has("kv_starts") else None,
        max_seqlen_q=p.q_len,
        max_seqlen_k=p.kv_len,
        scale=draw.scale,
        causal=has("causal"),
        left=draw.left,
        right=draw.left,
        softcap=draw.softcap,
        alibi_slopes=draw.slopes(),
        alibi_sqrt=has("alibi_sqrt"),
        sinks=draw.optional("sinks", 0.5, 3, p.heads),
        qq_bias=draw.optional("qq_bias", -2, 2, p.q_len, p.q_len),
        prefix_ranges=ranges if has("prefix_ranges") else None,
        functions=functions_for(p, draw.device),
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        k_page_scales=draw.optional("page_scales", 0.5, 1.5, *pool, 1),
        v_page_scales=draw.optional("page_scales", 0.5, 1.5, *pool, 1),
    )


def mla_decode_call(draw: Sampler) -> MlaDecodeCall:
    p, has, table = draw.problem, draw.has, _table(draw)
    offsets, lengths = draw.offsets(p.q_len), _kv_lengths(draw)
    rows = (1, offsets[-1]) if has("varlen") else (p.batch, p.q_len)
    lse_shape = (p.heads, rows[1]) if has("varlen") else (p.batch, p.heads, p.q_len)
    q = draw.normal(draw.dtype, *rows, p.heads, p.head_dim)
    q_latent, q_rope = _latent_and_rope(draw, q)
    pool, latent_scales = (table.numel(), p.page_size, p.kv_heads), None
    if packed := format_in(p.features):
        latent_pages, latent_scales, rope_pages = _packed_parts(draw, packed, pool)
    else:
        cache = draw.normal(draw.kv_dtype, *pool, p.head_dim)
        latent_pages, rope_pages = _latent_and_rope(draw, cache)
    if has("indices"):
        tokens = p.batch * p.q_len
        table = draw.shuffled(tokens * p.kv_len).view(tokens, -1) % (pool[0] * p.page_size)
        table[:, 1::7] = -1
        lengths, lse_shape = lengths.repeat_interleave(p.q_len), (tokens, p.heads, 1)
    q_scale, k_scale = (draw.optional("scales", 0.5, 1.5, len(table), p.kv_heads) for _ in "qk")
    return MlaDecodeCall(
        q_latent=q_latent,
        q_rope=q_rope,
        latent_pages=latent_pages,
        rope_pages=rope_pages,
        latent_scales=latent_scales,
        block_table=table,
        kv_lengths=lengths,
        out=q.new_zeros(q_latent.shape, dtype=output_dtype(q)),
        lse=draw.optional("lse", 0, 0, *lse_shape),
        cu_seqlens_q=draw.integers(offsets) if has("varlen") else None,
        max_seqlen_q=p.q_len,
        max_seqlen_k=p.kv_len,
        scale=draw.scale,
        causal=has("causal"),
        left=draw.left,
        right=draw.left,
        sinks=draw.optional("sinks", 0.5, 3, p.heads),
        q_scale=q_scale,
        k_scale=k_scale,
        sparse=has("indices"),
        max_scores=draw.optional("max_scores", 0, 0, *lse_shape),
    )


def append_call(draw: Sampler) -> AppendCall:
    p = draw.problem
    pages, slots = _slots(draw)
    pool, rows = (pages, p.page_size, p.kv_heads), (p.q_len, p.kv_heads)
    if packed := format_in(p.features):
        codes, scales, rest = _packed_parts(draw, packed, pool)
        k, v = (draw.normal(draw.dtype, *rows, part.shape[3]) for part in (codes, rest))
        others = {"v": v, "v_pages": rest} if rest.numel() else {"v": None, "v_pages": None}
        return AppendCall(k=k, k_pages=codes, k_page_scales=scales, slots=slots, **others)
    angles, alone = draw.optional("rotary", -3, 3, p.q_len, p.head_dim // 2), draw.has("keys_only")
    return AppendCall(
        k=draw.normal(draw.dtype, *rows, p.head_dim),
        v=None if alone else draw.normal(draw.dtype, *rows, p.value_dim),
        k_pages=draw.normal(draw.kv_dtype, *pool, p.head_dim),
        v_pages=None if alone else draw.normal(draw.kv_dtype, *pool, p.value_dim),
        slots=slots,
        cos=None if angles is None else angles.cos(),
        sin=None if angles is None else angles.sin(),
        k_scale=draw.optional("scales", 0.5, 1.5, *rows),
        v_scale=draw.optional("scales", 0.5, 1.5, *rows),
        k_page_scales=draw.optional("page_scales", 0, 0, *pool, 1),
        v_page_scales=draw.optional("page_scales", 0, 0, *pool, 1),
    )


def mla_preprocess_call(draw: Sampler) -> MlaPreprocessCall:
    p, int8 = draw.problem, draw.kv_dtype == torch.int8
    latent, rope = p.value_dim, p.head_dim - p.value_dim
    pages, slots = _slots(draw)
    angles = draw.uniform(-3, 3, p.q_len, rope // 2)
    q_latent, q_rope = _latent_and_rope(draw, draw.normal(draw.dtype, p.q_len, p.heads, p.head_dim))
    pools = _latent_and_rope(draw, draw.normal(draw.dtype, pages, p.page_size, 1, p.head_dim))
    scales = None
    if draw.has("nz_cache"):
        pools = _nz(pools[0].to(draw.kv_dtype)), _nz(pools[1])
    elif packed := format_in(p.features):
        codes, scales, rest = _packed_parts(draw, packed, (pages, p.page_size, 1))
        pools = codes, rest
    else:
        pools = pools[0].to(draw.kv_dtype), pools[1].to(draw.kv_dtype)
    return MlaPreprocessCall(
        hidden=draw.normal(draw.dtype, p.q_len, _HIDDEN),
        weights=MlaWeights(
            down=_linear(draw, latent + rope + _QUERY_RANK, _HIDDEN),
            up=_linear(draw, p.heads * (_PLAIN + rope), _QUERY_RANK),
            uk=draw.normal(draw.dtype, p.heads, _PLAIN, latent, spread=_PLAIN**-0.5),
            q_gamma=draw.uniform(0.5, 1.5, _QUERY_RANK).to(draw.dtype),
            kv_gamma=draw.uniform(0.5, 1.5, latent).to(draw.dtype),
        ),
        cos=angles.cos(),
        sin=angles.sin(),
        slots=slots,
        latent_pages=pools[0],
        rope_pages=pools[1],
        q_latent=q_latent.to(torch.int8) if int8 else q_latent,
        q_rope=q_rope,
        latent_scale=draw.uniform(0.03, 0.04, 1) if int8 or draw.has("scales") else None,
        latent_scales=scales,
        q_latent_scale=draw.uniform(25, 30, p.heads) if int8 else None,
    )


def merge_call(draw: Sampler) -> MergeCall:
    p = draw.problem
    outs = draw.normal(draw.dtype, 4, p.batch, p.heads, p.q_len, p.value_dim)
    lses = draw.uniform(-2, 2, *outs.shape[:-1])
    return MergeCall(
        first=outs[0],
        rest=outs[1:3],
        out=outs[3],
        first_lse=lses[0],
        rest_lses=lses[1:3],
        lse=lses[3],
    )


def _kv_lengths(draw: Sampler) -> Tensor:
    """Long enough to hold the new tokens, and spread over the whole range as a server's are.

    On a nearly even batch `tune` would pick schedules that are far slower on a real one.
    """
    p = draw.problem
    lengths = [p.kv_len - p.kv_len * index // p.batch for index in range(p.batch)]
    return draw.integers(lengths).clamp(min=min(p.q_len, p.kv_len))


def _table(draw: Sampler) -> Tensor:
    p = draw.problem
    return draw.shuffled(p.batch * -(-p.kv_len // p.page_size)).view(p.batch, -1)


def _slots(draw: Sampler) -> tuple[int, Tensor]:
    """A number of pages, and a slot in them for each token."""
    p = draw.problem
    pages = -(-p.q_len // p.page_size) + 1
    return pages, draw.shuffled(pages * p.page_size)[: p.q_len]


def _latent_and_rope(draw: Sampler, joint: Tensor) -> tuple[Tensor, Tensor]:
    latent, rope = joint[..., : draw.problem.value_dim], joint[..., draw.problem.value_dim :]
    return (latent.contiguous(), rope.contiguous()) if draw.has("split_rope") else (latent, rope)


def _packed_parts(draw: Sampler, packed: PackedFormat, pool: tuple[int, ...]) -> Parts:
    """They need not share their memory, but each token's scales start a word, as in a cache."""
    low, high = (126, 129) if packed.scale_dtype == torch.uint8 else (0.5, 1.5)
    padded = packed.groups + -packed.groups % 4
    return Parts(
        draw.normal(draw.kv_dtype, *pool, packed.coded_dim),
        draw.uniform(low, high, *pool, padded).to(packed.scale_dtype)[..., : packed.groups],
        draw.normal(torch.bfloat16, *pool, packed.dim - packed.coded_dim),
    )


def _nz(pool: Tensor) -> Tensor:
    width = _NZ_BYTES if pool.dtype == torch.int8 else _NZ_BYTES // 2
    return pool.view(*pool.shape[:2], -1, width).transpose(1, 2).contiguous().transpose(1, 2)


def _linear(draw: Sampler, outputs: int, inputs: int) -> Linear:
    if not draw.has("int8_weights"):
        return draw.normal(draw.dtype, outputs, inputs, spread=inputs**-0.5)
    weight = draw.normal(torch.bfloat16, outputs, inputs, spread=30).clamp_(-127, 127)
    return QuantizedLinear(weight.to(torch.int8), draw.uniform(1, 2, outputs) / 45 * inputs**-0.5)
