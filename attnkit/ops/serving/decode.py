"""`mla_decode`."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import output_dtype
from attnkit.dispatch.layers import PolicyLike
from attnkit.dispatch.packed_caches import VALUE_DIM
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.serving_calls import MlaDecodeCall
from attnkit.ops import checks
from attnkit.ops.checked import Checked, Convert, Values, alignment
from attnkit.ops.checks import FLOATS, FP8, Scale, Window, bad, check_shaped
from attnkit.ops.options import OPTIONAL_TENSOR, offsets_feed
from attnkit.ops.route import call
from attnkit.ops.serving import forms, sparse
from attnkit.ops.serving.op import Blank, ServingOp
from attnkit.ops.serving.paged import see_nothing
from attnkit.ops.serving.quantized import check_packed, is_packed

Joint = Tensor | tuple[Tensor, Tensor]

_NAMES = """
    q q_rope cache rope_cache block_table kv_lengths indices index_counts cu_seqlens_q scale causal
    window sinks q_scale k_scale value_dim max_seqlen_q max_seqlen_k batch_invariant return_lse out
    max_scores backend policy knobs
"""
_QUERIES, _POOLS = ("q_latent", "q_rope"), ("latent_pages", "rope_pages")


def mla_decode(
    q: Joint,
    cache: Joint,
    block_table: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    *,
    scale: float,
    indices: Tensor | None = None,
    index_counts: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    window: Window = None,
    sinks: Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    value_dim: int = 512,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    max_scores: Tensor | None = None,
    backend: str | None = None,
    policy: PolicyLike | None = None,
    knobs: Knobs | None = None,
) -> Any:
    """Attention of absorbed queries `(B,Lq,H,576)` over a latent cache `(P,page,Hk,576)`.

    The values are the first `value_dim` channels of the keys. `q` and `cache` may each be a
    `(latent, rope)` pair. Returns `(B,Lq,H,value_dim)`, or `(out, lse (B,H,Lq))` with `return_lse`.
    The options not listed here are those of `paged_attention`; docs/serving.md has more.

    Args:
        cache: of the dtype of `q`, or FP8, or uint8 in one of FlashMLA's packed FP8 formats.
        scale: the model's own, which is not `576 ** -0.5`.
        indices: `(B,Lq,topk)`, or `(tokens,topk)` for packed `q`: the slots that each query sees,
            in place of the table and the lengths. A negative one is skipped.
        index_counts: broadcastable to `indices.shape[:-1]`. Only so many leading indices count.
        k_scale: of an FP8 cache, and so of the values too.
        max_scores: with `indices`, a float32 tensor `q.shape[:-1]` for each row's largest score.
    """
    q_rope = rope_cache = None
    if type(q) is not Tensor or type(cache) is not Tensor:
        (q, q_rope), (cache, rope_cache) = _parts("q", q), _parts("cache", cache)
    arguments = (
        q, q_rope, cache, rope_cache, block_table, kv_lengths, indices, index_counts,
        cu_seqlens_q, scale, causal, window, sinks, q_scale, k_scale, value_dim, max_seqlen_q,
        max_seqlen_k, batch_invariant, return_lse, out, max_scores, backend, policy, knobs,
    )  # fmt: skip
    return call(MLA_DECODE, arguments)


def _parts(name: str, value: Any) -> tuple[Tensor, Tensor | None]:
    """Returns `(latent, rope)` for a pair, and `(tensor, None)` for one joint tensor."""
    if isinstance(value, Tensor):
        return value, None
    if not isinstance(value, (tuple, list)) or len(value) != 2 or value[1] is None:
        raise bad(name, value, "a tensor or a pair (latent, rope)")
    return value[0], value[1]


class _MlaDecode(ServingOp):
    build, indices, reads = MlaDecodeCall, "q", ("q", "q_rope", "cache", "rope_cache")
    own_options: ClassVar = dict.fromkeys(("block_table", "kv_lengths"), OPTIONAL_TENSOR)

    def flatten(self, named: dict[str, Any]) -> Values:
        parts = *_parts("q", named["q"]), *_parts("cache", named["cache"])
        return super().flatten(named | dict(zip(self.reads, parts, strict=True)))

    def check(self, values: Values) -> Checked:
        checked = Checked(self.places, values)
        given, fields, (q, q_rope, cache, rope_cache) = checked.given, checked.fields, values[:4]
        given["value_dim"] = checks.check_int("value_dim", given["value_dim"], 1)
        is_sparse, packed = given["indices"] is not None, given["cu_seqlens_q"] is not None
        flat = packed or (is_sparse and checks.check_tensor("q", q).dim() == 3)
        axes, view = (("tokens", "H"), _as_one_sequence) if flat else (("B", "Lq", "H"), _as_is)
        dim = _check_parts(checked, ("q", "q_rope"), _QUERIES, axes, view)
        checked.device, checked.dtype, checked.heads = q.device, q.dtype, q.shape[-2]
        _check_cache(checked, dim)
        rows = tuple(q.shape[:-2])
        if is_sparse:
            sparse.check_indices(checked, rows)
        else:
            sparse.refuse_without_indices(checked)
            checked.batch = len(q)
            if packed:
                checked.feeds["cu_seqlens_q"] = offsets_feed(checked, "cu_seqlens_q")
                checked.batch = len(given["cu_seqlens_q"]) - 1
            forms.check_table(checked, cache.shape[1])
        checks.read_number("scale", given["scale"])
        if isinstance(given["sinks"], Tensor):
            checks.check_no_grad("sinks", given["sinks"])
        checked.quantized = "cache", cache.dtype, (checked.batch, cache.shape[2])
        fields |= {"causal": False, "max_seqlen_q": rows[-1]}
        self.check_options(checked)
        forms.check_results(checked, self.results(given), view)
        if is_sparse:
            # The indices alone say what a query sees.
            fields |= {"causal": False, "max_seqlen_q": 1}
            checked.features = [name for name in checked.features if name != "causal"]
            sparse.check_row_results(checked, rows)
            pools = [] if is_packed(cache) else [x for x in (cache, rope_cache) if x is not None]
            checked.note(padded_pages=any(map(sparse.has_gaps, pools)))
        elif not packed:
            fields["max_seqlen_q"] = rows[-1]
        checked.note(split_rope=q_rope is not None or rope_cache is not None)
        checked.note(varlen=packed, latent_heads=cache.shape[2] > 1)
        return checked

    def problem(self, checked: Checked) -> Problem:
        parts = [checked.feeds[name].of(checked.values) for name in (*_QUERIES, *_POOLS)]
        (q, q_rope, pages, _), fields = parts, checked.fields
        heads = checked.heads, pages.shape[2]
        lengths = fields["max_seqlen_q"], fields["max_seqlen_k"]
        dims = q.shape[3] + q_rope.shape[3], q.shape[3]
        sizes = checked.batch, *heads, *lengths, *dims, pages.shape[1]
        aligned = alignment(*(part for part in parts if part.shape[3]))
        return checked.problem("mla_decode", pages.dtype, sizes, aligned)

    def results(self, given: dict[str, Any]) -> tuple[Blank, Blank]:
        return forms.attention_results(given, given["value_dim"], output_dtype(given["q"]))

    def stores_lse_by_token(self, given: dict[str, Any]) -> bool:
        return given["indices"] is not None

    def no_work(self, given: dict[str, Any]) -> Callable[[Any], None] | None:
        table = "block_table" if given["indices"] is None else "indices"
        has_work = all(given[name].numel() for name in ("q", "cache", table))
        return None if has_work else lambda call: see_nothing(call.latent_part())


def _as_is(tensor: Tensor) -> Tensor:
    return tensor


def _as_one_sequence(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0)


def _check_parts(
    checked: Checked,
    names: tuple[str, str],
    fields: tuple[str, str],
    axes: tuple[str, ...],
    view: Convert = _as_is,
) -> int:
    """Feeds the latent and the rope part to `fields`, and returns the channels of both."""
    name, dim, dtypes = names[0], checked.given["value_dim"], FLOATS + FP8
    (first, rope), outer, free = (
        (checked.given[each] for each in names),
        ", ".join(axes),
        [None] * len(axes),
    )
    if rope is None:
        if check_shaped(name, first, None, dtypes, f"({outer}, D)", *free, None).shape[-1] < dim:
            raise bad(name, first, f"of at least value_dim = {dim} channels")
        halves = forms.split(checked.places[name], dim, view)
        checked.feeds.update(zip(fields, halves, strict=True))
        return int(first.shape[-1])
    check_shaped(f"{name}[0]", first, None, dtypes, f"({outer}, value_dim)", *free, dim)
    like = first.device, (first.dtype,), f"({outer}, rope)"
    check_shaped(f"{name}[1]", rope, *like, *first.shape[:-1], None)
    checked.feeds[fields[0]], checked.feeds[fields[1]] = (
        checked.feed(n, None, view) for n in names
    )
    return int(dim + rope.shape[-1])


def _check_cache(checked: Checked, dim: int) -> None:
    """For queries of `dim` channels."""
    (q, _, cache, rope_cache), value_dim = checked.values[:4], checked.given["value_dim"]
    if is_packed(cache) and rope_cache is None:
        check_packed(checked, "cache", dim, ("latent_pages", "latent_scales", "rope_pages"))
        # The cache's values have bfloat16's range.
        checks.check_tensor("q", q, dtypes=(torch.bfloat16, torch.float32, torch.float64))
        if value_dim != VALUE_DIM:
            raise bad("value_dim", value_dim, f"{VALUE_DIM} for a packed cache")
    else:
        cached = _check_parts(checked, ("cache", "rope_cache"), _POOLS, ("P", "page", "Hk"))
        checks.check_tensor("cache", cache, q.device, FP8 if q.dtype in FP8 else (q.dtype, *FP8))
        if cached != dim:
            needed = f"(P, page, Hk, D), with the {value_dim} + {dim - value_dim} channels of q"
            raise bad("cache", cache if rope_cache is None else rope_cache, needed)
    forms.check_page_size("cache", cache)
    checks.check_heads(checked.heads, cache.shape[2], "cache")


_CASTS = {"q": "cache", "q_rope": "cache"}
MLA_DECODE = _MlaDecode("mla_decode", _NAMES, MlaDecodeCall, _CASTS, ("out", "max_scores"))
MLA_DECODE.define()
