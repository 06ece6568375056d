"""`mla_preprocess`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.layers import PolicyLike
from attnkit.dispatch.mla_weights import MlaWeights
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.serving_calls import MlaPreprocessCall
from attnkit.errors import InputError
from attnkit.ops.checked import Checked, Feed, Values, alignment
from attnkit.ops.checks import FLOATS, FP8, Scale, bad, check_shaped, check_writable
from attnkit.ops.options import scale_feed
from attnkit.ops.route import call
from attnkit.ops.serving import forms
from attnkit.ops.serving import weights as layer
from attnkit.ops.serving.op import FIRST, SECOND, Blank, ServingOp
from attnkit.ops.serving.quantized import check_packed, is_packed

_LAYOUTS = ("joint", "split", "nz", "nz_int8")
_NZ_WIDTH = 16
_PACKED_SIZES = (512, 64)
"""The latent and the rope channels of the one packed format that holds such keys."""
_NAMES = f"""
    hidden cos sin slots cache rope_cache cache_layout interleaved latent_scale q_latent_scale
    backend policy knobs {layer.NAMES}
"""


def mla_preprocess(
    hidden: Tensor,
    weights: MlaWeights,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    cache: Tensor,
    rope_cache: Tensor | None = None,
    *,
    cache_layout: str = "joint",
    interleaved: bool = False,
    latent_scale: Scale = None,
    q_latent_scale: Scale = None,
    backend: str | None = None,
    policy: PolicyLike | None = None,
    knobs: Knobs | None = None,
) -> Any:
    """From `hidden (T,hidden)` to the absorbed queries, writing each token's key to the cache.

    Returns `(T,H,576)` for the `joint` layout, else `(T,H,512), (T,H,64)`. Sizes are taken from the
    weights. docs/serving.md has the steps and the layouts.

    Args:
        cos, sin: `(T,32)`, and `interleaved`, as in `append_kv`.
        slots: `(T,)`, each `page_index * page + offset`. A negative slot is skipped.
        cache: of the dtype of `hidden`. In the `joint` and `split` layouts it may be FP8, and in
            `joint` also uint8, in FlashMLA's packed format of 656 bytes.
        rope_cache: the keys' rope parts, in every layout but `joint`.
        cache_layout: `"joint"`, `"split"`, `"nz"` or `"nz_int8"`.
        latent_scale: for `nz_int8`, whose cache stores `round(latent / latent_scale)`, and for
            an FP8 cache, which stores both parts of a key divided by it.
        q_latent_scale: `(H,)` for `nz_int8`, which returns `round(q_latent * q_latent_scale)`.
    """
    arguments = (
        hidden, cos, sin, slots, cache, rope_cache, cache_layout, interleaved, latent_scale,
        q_latent_scale, backend, policy, knobs, *layer.flatten(weights),
    )  # fmt: skip
    return call(MLA_PREPROCESS, arguments)


class _MlaPreprocess(ServingOp):
    indices = "slots"

    @staticmethod
    def build(**fields: Any) -> MlaPreprocessCall:
        return MlaPreprocessCall(weights=layer.take_out(fields), **fields)

    def flatten(self, named: dict[str, Any]) -> Values:
        fields = zip(layer.NAMES.split(), layer.flatten(named["weights"]), strict=True)
        return super().flatten(named | dict(fields))

    def check(self, values: Values) -> Checked:
        checked = Checked(self.places, values)
        given, feeds = checked.given, checked.feeds
        if (layout := given["cache_layout"]) not in _LAYOUTS:
            raise bad("cache_layout", layout, "'joint', 'split', 'nz' or 'nz_int8'")
        hidden = check_shaped("hidden", given["hidden"], None, FLOATS, "(T, hidden)", None, None)
        checked.device, checked.dtype = hidden.device, hidden.dtype
        checked.take("hidden")
        self.check_options(checked)
        heads, latent, rope = layer.check(checked)
        forms.check_angles(checked, hidden, rope // 2)
        forms.check_slots(checked, hidden)
        packed = layout == "joint" and is_packed(given["cache"])
        if (given["rope_cache"] is None) != (layout == "joint"):
            needed = "None if, and only if, cache_layout is 'joint'"
            raise bad("rope_cache", given["rope_cache"], needed)
        if packed:
            _check_packed_cache(checked, latent, rope)
        else:
            _check_caches(given["cache"], given["rope_cache"], layout, hidden, latent, rope)
        if layout == "joint":
            if not packed:
                pools = forms.split(self.places["cache"], latent)
                feeds["latent_pages"], feeds["rope_pages"] = pools
            feeds["q_latent"], feeds["q_rope"] = forms.split(FIRST, latent)
        else:
            view = None if layout == "split" else lambda pool: pool.transpose(1, 2)
            feeds["latent_pages"] = checked.feed("cache", view=view)
            feeds["rope_pages"] = checked.feed("rope_cache", view=view)
            feeds["q_latent"], feeds["q_rope"] = Feed(FIRST), Feed(SECOND)
        _check_scales(checked, heads)
        int8 = given["down_descale"] is not None or given["up_descale"] is not None
        checked.note(rotary=True, int8_weights=int8, split_rope=layout != "joint")
        checked.note(nz_cache=layout in ("nz", "nz_int8"))
        return checked

    def problem(self, checked: Checked) -> Problem:
        given = checked.given
        pools = [checked.feeds[name].of(checked.values) for name in ("latent_pages", "rope_pages")]
        (heads, latent, rope), tokens = layer.sizes(given), len(given["hidden"])
        sizes = 1, heads, 1, tokens, tokens, latent + rope, latent, pools[0].shape[1]
        aligned = alignment(*pools, *(given[name] for name in ("hidden", "down", "up", "uk")))
        return checked.problem("mla_preprocess", pools[0].dtype, sizes, aligned)

    def results(self, given: dict[str, Any]) -> tuple[Blank, Blank]:
        (heads, latent, rope), hidden = layer.sizes(given), given["hidden"]
        rows = hidden.shape[0], heads
        if given["cache_layout"] == "joint":
            return ((*rows, latent + rope), hidden.dtype), None
        int8 = given["cache_layout"] == "nz_int8"
        return ((*rows, latent), torch.int8 if int8 else hidden.dtype), (
            (*rows, rope),
            hidden.dtype,
        )

    def no_work(self, given: dict[str, Any]) -> Callable[[Any], None] | None:
        return None if given["hidden"].numel() else lambda call: None


def _check_scales(checked: Checked, heads: int) -> None:
    given, feeds = checked.given, checked.feeds
    int8, fp8 = given["cache_layout"] == "nz_int8", given["cache"].dtype in FP8
    if not fp8 and (given["latent_scale"] is None) == int8:
        needed = "given if cache_layout is 'nz_int8', and else None unless the cache is FP8"
        raise bad("latent_scale", given["latent_scale"], needed)
    if (given["q_latent_scale"] is None) == int8:
        needed = "given if, and only if, cache_layout is 'nz_int8'"
        raise bad("q_latent_scale", given["q_latent_scale"], needed)
    if given["latent_scale"] is not None:
        feeds["latent_scale"] = layer.scalar_feed(checked, "latent_scale", "latent_scale")
        checked.note(scales=fp8)
    if int8:
        feeds["q_latent_scale"] = _per_head_scale(checked, "q_latent_scale", heads)


def _check_packed_cache(checked: Checked, latent: int, rope: int) -> None:
    if (latent, rope) != _PACKED_SIZES:
        raise InputError(
            "cache is packed, which holds keys of {} + {} channels; ".format(*_PACKED_SIZES)
            + f"the weights give {latent} + {rope}"
        )
    cache = checked.given["cache"]
    check_packed(checked, "cache", latent + rope, ("latent_pages", "latent_scales", "rope_pages"))
    check_writable("cache", cache)
    if cache.numel() == 0:
        raise bad("cache", cache, "of at least one slot")


def _per_head_scale(checked: Checked, name: str, heads: int) -> Feed:
    """Contiguous, so that one number for all heads costs a copy."""
    feed, scale = scale_feed(checked, name, (heads,)), checked.given[name]
    if feed.copy is None and scale.shape == (heads,) and scale.is_contiguous():
        return feed
    as_float = feed.copy or Tensor.float
    return checked.feed(name, lambda value: as_float(value).expand(heads).contiguous())


def _check_caches(
    cache: Tensor, rope_cache: Tensor | None, layout: str, hidden: Tensor, latent: int, rope: int
) -> None:
    device, dtypes = hidden.device, (hidden.dtype, *FP8)
    if layout == "joint":
        _check_pool("cache", cache, device, dtypes, latent + rope, None)
        return
    width: int | None = _NZ_WIDTH
    rope_dtype = hidden.dtype
    if layout == "split":
        latent_pages = _check_pool("cache", cache, device, dtypes, latent, None)
        width, rope_dtype = None, latent_pages.dtype
    elif layout == "nz":
        latent_pages = _check_pool("cache", cache, device, (hidden.dtype,), latent, width)
    else:
        latent_pages = _check_pool("cache", cache, device, (torch.int8,), latent, 2 * _NZ_WIDTH)
    rope_pages = _check_pool("rope_cache", rope_cache, device, (rope_dtype,), rope, width)
    axis = 1 if width is None else 2
    count, size = latent_pages.shape[0], latent_pages.shape[axis]
    if rope_pages.shape[0] != count or rope_pages.shape[axis] != size:
        raise bad("rope_cache", rope_cache, f"of {count} pages of {size} slots, like cache")


def _check_pool(
    name: str,
    pool: object,
    device: torch.device,
    dtypes: tuple[torch.dtype, ...],
    channels: int,
    nz_width: int | None,
) -> Tensor:
    if nz_width is None:
        shape = ("(P, page, 1, channels)", None, None, 1, channels)
        pages = check_shaped(name, pool, device, dtypes, *shape)
    elif channels % nz_width:
        raise InputError(
            f"the weights give {name} {channels} channels, which are no groups of {nz_width}"
        )
    else:
        nz_shape = ("(P, groups, page, width)", None, channels // nz_width, None, nz_width)
        pages = check_shaped(name, pool, device, dtypes, *nz_shape)
    check_writable(name, pages)
    if pages.numel() == 0:
        raise bad(name, pool, "of at least one slot")
    return pages


MLA_PREPROCESS = _MlaPreprocess(
    "mla_preprocess", _NAMES, MlaPreprocessCall, {"hidden": "uk"}, ("cache", "rope_cache")
)
MLA_PREPROCESS.define()
