"""Running a serving call and holding all that it returns or writes to the accuracy rule.

Each function takes the arguments of its op, and returns the largest share of the allowed error
that a result used.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkit.dispatch.calls import output_dtype
from attnkit.dispatch.mla_weights import MlaWeights, QuantizedLinear
from attnkit.ops.serving import append_kv, mla_decode, mla_preprocess, paged_attention
from attnkit.testing.accuracy import (
    AccuracyError,
    assert_accurate,
    assert_accurate_quantized,
    quantized_limit,
)
from attnkit.testing.inputs import guarded
from attnkit.testing.serving import packed
from attnkit.testing.serving.cases import ServingCase
from attnkit.testing.serving.inputs import make_arguments
from attnkit.testing.serving.oracle import (
    Joint,
    max_scores_oracle,
    mla_decode_oracle,
    mla_preprocess_oracle,
    paged_oracle,
    rotary_oracle,
    rows_at,
)

_INT8_LIMIT = 0.05
_NO_PART_OF_THE_MATHS = (
    *("backend", "policy", "knobs", "batch_invariant", "return_lse", "out"),
    *("max_seqlen_q", "max_seqlen_k", "max_scores"),
)
_PAGE_SCALES = ("k_page_scales", "v_page_scales")


def _plain_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float64 else dtype


def check_paged(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    **options: Any,
) -> float:
    """Checks `paged_attention`."""
    limit = quantized_limit(q.dtype) if k_pages.itemsize == 1 else None
    arguments = (q, k_pages, v_pages, block_table, kv_lengths)
    dim = v_pages.shape[3]
    return _check_attention(paged_attention, paged_oracle, arguments, options, q, dim, limit)


def check_mla_decode(
    q: Joint,
    cache: Joint,
    block_table: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    **options: Any,
) -> float:
    """Checks `mla_decode`."""
    like, pool = (x if isinstance(x, Tensor) else x[0] for x in (q, cache))
    limit = quantized_limit(like.dtype) if pool.itemsize == 1 else None
    arguments, dim = (q, cache, block_table, kv_lengths), options.get("value_dim", 512)
    share = _check_attention(mla_decode, mla_decode_oracle, arguments, options, like, dim, limit)
    if (found := options.get("max_scores")) is None:
        return share
    exact = max_scores_oracle(q, cache, **options)
    if limit:
        return max(share, assert_accurate_quantized(found, exact, limit, name="max_scores"))
    plain = exact.to(_plain_dtype(like.dtype))
    return max(share, assert_accurate(found, exact, plain, name="max_scores"))


def _check_attention(
    function: Callable[..., Any],
    oracle: Callable[..., tuple[Tensor, Tensor]],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    q: Tensor,
    value_dim: int,
    limit: float | None,
) -> float:
    maths = {name: value for name, value in options.items() if name not in _NO_PART_OF_THE_MATHS}
    exact = oracle(*arguments, **maths)
    plain = exact if limit else oracle(*arguments, **maths, dtype=_plain_dtype(q.dtype))
    if any((a.isfinite() != b.isfinite()).any() for a, b in zip(plain, exact, strict=True)):
        out, lse = oracle(*arguments, **maths, dtype=torch.float32)
        plain = out.to(q.dtype), lse.to(q.dtype)
    poison = torch.full((*q.shape[:-1], value_dim), math.nan, dtype=output_dtype(q))
    poisoned = guarded(poison, q.device)
    result = function(*arguments, **{"out": poisoned} | options)
    if int((~_whole_buffer(poisoned).isnan()).sum()) > int((~poisoned.isnan()).sum()):
        raise AccuracyError("out: written outside its bounds")
    shares = []
    results = result if options.get("return_lse") else (result,)
    for name, actual, truth, rough in zip(("out", "lse"), results, exact, plain, strict=False):
        if limit:
            shares.append(assert_accurate_quantized(actual, truth, limit, name=name))
        else:
            shares.append(assert_accurate(actual, truth, rough, dtype=q.dtype, name=name))
    return max(shares)


def _whole_buffer(view: Tensor) -> Tensor:
    return view.as_strided((view.untyped_storage().nbytes() // view.itemsize,), (1,), 0)


class _Watch:
    """Notes what `(P, page, ...)` pages hold, and later gives the rows that a call wrote."""

    def __init__(self, name: str, pages: Tensor, slots: Tensor) -> None:
        kept = slots[slots >= 0]
        self.name, self.pages = name, pages
        self.where = kept // pages.shape[1], kept % pages.shape[1]
        self.before = self._other_bits()

    def _other_bits(self) -> Tensor:
        """The pages' whole storage, guard bands too, with zeros in the slots."""
        pages = self.pages
        bits = _whole_buffer(pages).view(getattr(torch, f"int{8 * pages.itemsize}")).clone()
        bits.as_strided(pages.shape, pages.stride(), pages.storage_offset())[self.where] = 0
        return bits

    def written(self) -> Tensor:
        if not torch.equal(self._other_bits(), self.before):
            raise AccuracyError(f"{self.name}: changed outside the slots")
        return rows_at(self.pages, *self.where)


def check_append(
    k: Tensor,
    v: Tensor | None,
    k_pages: Tensor,
    v_pages: Tensor | None,
    slots: Tensor,
    **options: Any,
) -> float:
    """Checks `append_kv`. The pools and their scales must not share storage, nor tokens a slot."""
    if k_pages.dtype == torch.uint8:
        return _check_packed_append(k, k_pages, slots, **options)
    written = {"k_pages": k_pages, "v_pages": v_pages} | {n: options.get(n) for n in _PAGE_SCALES}
    watches = {name: _Watch(name, x, slots) for name, x in written.items() if x is not None}
    append_kv(k, v, k_pages, v_pages, slots, **options)

    def maths(name: str, rows: Tensor, dtype: torch.dtype) -> Tensor:
        rows = rows.to(dtype)
        if name == "k" and options.get("cos") is not None:
            angles = options["cos"], options["sin"], options.get("interleaved", False)
            rows = rotary_oracle(rows, *angles)
        if (scale := options.get(f"{name}_scale")) is not None:
            rows = rows / torch.as_tensor(scale, dtype=dtype, device=k.device).unsqueeze(-1)
        return rows[slots >= 0]

    shares = []
    for name, rows in {"k": k}.items() if v is None else {"k": k, "v": v}.items():
        watch = watches[f"{name}_pages"]
        actual, exact = watch.written(), maths(name, rows, torch.float64)
        if (own := watches.get(f"{name}_page_scales")) is not None:
            scales, fitted = own.written(), exact.abs().amax(2) / _largest(actual.dtype)
            shares.append(assert_accurate(scales, fitted, fitted.float(), name=own.name))
            exact = exact / scales[..., None]
        if actual.itemsize == 1:
            shares.append(_assert_nearest(actual, exact, watch.name))
        else:
            plain = maths(name, rows, _plain_dtype(k.dtype))
            shares.append(assert_accurate(actual, exact, plain, dtype=k.dtype, name=watch.name))
    return max(shares)


def _check_packed_append(k: Tensor, cache: Tensor, slots: Tensor, **options: Any) -> float:
    kept, (_, size, _, token_bytes) = slots[slots >= 0], cache.shape
    pages, places = kept // size, packed.byte_places(size, token_bytes).to(k.device)[kept % size]
    # As pages of single bytes, of which each token has many.
    single = (pages[:, None] * size * token_bytes + places).flatten()
    watch = _Watch("k_pages", cache.flatten(1), single)
    append_kv(k, None, cache, None, slots, **options)
    watch.written()
    keys, scales = (x[pages, kept % size] for x in packed.unpack(cache))
    exact, coded = k[slots >= 0].double(), scales.shape[2]
    scaled = exact[..., :coded] / scales
    groups = scaled.unflatten(2, (-1, packed.CODED[token_bytes][1])).abs().amax(3)
    if not (
        (scales.frexp().mantissa == 0.5).all()
        and (groups <= 448).all()
        and (groups[groups != 0] > 223.9).all()
    ):
        raise AccuracyError("k_pages: a scale is not the least power of two that fits its group")
    if not torch.equal(keys[..., coded:], exact[..., coded:].bfloat16().double()):
        raise AccuracyError("k_pages: the bfloat16 channels are not the nearest")
    return _assert_nearest((keys[..., :coded] / scales).to(torch.float8_e4m3fn), scaled, "k_pages")


def _largest(dtype: torch.dtype) -> float:
    return 127 if dtype == torch.int8 else torch.finfo(dtype).max


def _assert_nearest(actual: Tensor, exact: Tensor, name: str) -> float:
    """Each 8-bit value is the nearest to the truth, but for float32's noise."""
    largest = _largest(actual.dtype)
    noise = 1e-6 * exact.abs().amax(-1, keepdim=True)
    exact = exact.clamp(-largest, largest)
    nearest = exact.to(actual.dtype).double() if actual.is_floating_point() else exact.round()
    allowed = (nearest - exact).abs() + noise
    wrong = ~((actual.double() - exact).abs() <= allowed)
    if wrong.any():
        got, truth = actual.double()[wrong][0], exact[wrong][0]
        raise AccuracyError(f"{name}: {int(wrong.sum())} are not the nearest: {got} for {truth}")
    return 0.0


def check_mla_preprocess(
    hidden: Tensor,
    weights: MlaWeights,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    cache: Tensor,
    rope_cache: Tensor | None = None,
    **options: Any,
) -> float:
    """Checks `mla_preprocess`. The two caches must not share storage."""
    nz = options.get("cache_layout", "joint").startswith("nz")
    pools = {"cache": cache} if rope_cache is None else {"cache": cache, "rope_cache": rope_cache}
    watches = [_Watch(n, pool.transpose(1, 2) if nz else pool, slots) for n, pool in pools.items()]
    result = mla_preprocess(hidden, weights, cos, sin, slots, cache, rope_cache, **options)
    keys = [watch.written().flatten(1).unsqueeze(1) for watch in watches]
    fp8 = torch.float8_e4m3fn if cache.dtype == torch.uint8 else cache.dtype
    fp8_limit = quantized_limit(fp8) if "float8" in str(fp8) else None
    if cache.dtype == torch.uint8:
        keys = [packed.unpack(keys[0].unsqueeze(1))[0].squeeze(1)]
    elif fp8_limit and options.get("latent_scale") is not None:
        keys = [rows.double() * options["latent_scale"] for rows in keys]
    latent = weights.uk.shape[2]

    def parts(q: Tensor, k: Tensor) -> list[Tensor]:
        return [q[..., :latent], q[..., latent:], k[..., :latent], k[..., latent:]]

    def maths(dtype: torch.dtype) -> list[Tensor]:
        order = options.get("interleaved", False)
        q, k = mla_preprocess_oracle(hidden, weights, cos, sin, interleaved=order, dtype=dtype)
        return parts(q, k[slots >= 0])

    found = parts(result, keys[0]) if rope_cache is None else [*result, *keys]
    exact, plain = maths(torch.float64), maths(_plain_dtype(hidden.dtype))
    if cache.dtype == torch.int8:
        factors = torch.as_tensor(options["q_latent_scale"], device=hidden.device).view(-1, 1)
        exact[0] = (exact[0] * factors).round().clamp(-128, 127)
        exact[2] = (exact[2] / options["latent_scale"]).round().clamp(-128, 127)
    int8 = any(isinstance(layer, QuantizedLinear) for layer in (weights.down, weights.up))
    shares = []
    names = ("q_latent", "q_rope", "cached latent", "cached rope")
    for name, actual, truth, rough in zip(names, found, exact, plain, strict=True):
        if fp8_limit and name.startswith("cached"):
            shares.append(assert_accurate_quantized(actual, truth, fp8_limit, name=name))
        elif int8 or actual.dtype == torch.int8:
            shares.append(assert_accurate_quantized(actual, truth, _INT8_LIMIT, name=name))
        else:
            shares.append(assert_accurate(actual, truth, rough, dtype=hidden.dtype, name=name))
    return max(shares)


_CHECKS: dict[str, Callable[..., float]] = {
    "paged": check_paged,
    "append": check_append,
    "mla_decode": check_mla_decode,
    "mla_preprocess": check_mla_preprocess,
}


def check_case(case: ServingCase, device: torch.device | str = "cpu") -> float:
    """Runs a case at each of its shapes."""
    worst = 0.0
    for shape in case.shapes:
        try:
            worst = max(worst, _CHECKS[case.op](**make_arguments(case, shape, device)))
        except AccuracyError as error:
            raise AccuracyError(f"{case.id}, seed {case.seed}, {shape}: {error}") from None
    return worst
