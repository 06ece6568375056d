"""Checks of the shapes and dtypes of arguments that several serving ops have."""

from typing import Any

import torch
from torch import Tensor

from attnkit.ops.checked import Checked, Convert, Feed
from attnkit.ops.checks import FLOATS, FP8, INDICES, bad, check_shaped, check_writable
from attnkit.ops.options import index_feed
from attnkit.ops.serving.op import FIRST, SECOND, Blank


def check_pool(name: str, pages: object, x: Tensor, kv_heads: int | None) -> Tensor:
    """Checks the key pages against `x`, which is the queries or the new keys."""
    dtypes = FP8 if x.dtype in FP8 else (x.dtype, *FP8, torch.int8)
    sizes = (None, None, kv_heads, x.shape[-1])
    return _check_filled(
        name, check_shaped(name, pages, x.device, dtypes, "(P, page, Hk, D)", *sizes)
    )


def check_pages(
    k_pages: object, v_pages: object, x: Tensor, kv_heads: int | None, value_dim: int | None
) -> tuple[Tensor, Tensor]:
    """The two pools."""
    keys = check_pool("k_pages", k_pages, x, kv_heads)
    like = (*keys.shape[:3], value_dim)
    values = check_shaped("v_pages", v_pages, x.device, (keys.dtype,), "(P, page, Hk, Dv)", *like)
    return keys, _check_filled("v_pages", values)


def _check_filled(name: str, pages: Tensor) -> Tensor:
    check_page_size(name, pages)
    if pages.shape[3] == 0:
        raise bad(name, pages, "of a head dim of at least 1")
    return pages


def check_page_size(name: str, pages: Tensor) -> None:
    if pages.shape[1] == 0:
        raise bad(name, pages, "of a page size of at least 1")


def check_table(checked: Checked, page_size: int) -> None:
    feeds = checked.feeds
    feeds["block_table"] = index_feed(checked, "block_table", "(B, n)", checked.batch, None)
    feeds["kv_lengths"] = index_feed(checked, "kv_lengths", "(B,)", checked.batch)
    checked.fields["max_seqlen_k"] = max(checked.given["block_table"].shape[1] * page_size, 1)


def check_slots(checked: Checked, x: Tensor) -> None:
    slots = check_shaped("slots", checked.given["slots"], x.device, INDICES, "(tokens,)", len(x))
    checked.feeds["slots"] = checked.feed("slots", contiguous(slots))


def contiguous(tensor: Tensor) -> Convert | None:
    """The copy that makes such a tensor contiguous, if it needs one."""
    return None if tensor.is_contiguous() else Tensor.contiguous


def split(place: int, channels: int, view: Convert = lambda x: x) -> tuple[Feed, Feed]:
    """The latent and the rope part of a joint tensor."""
    return (
        Feed(place, None, lambda x: view(x[..., :channels])),
        Feed(place, None, lambda x: view(x[..., channels:])),
    )


def check_angles(checked: Checked, x: Tensor, pairs: int | None) -> int:
    """Returns the number of pairs that `cos` and `sin` rotate."""
    like = x.device, FLOATS, "(tokens, r / 2)", len(x)
    pairs = check_shaped("cos", checked.given["cos"], *like, pairs).shape[1]
    check_shaped("sin", checked.given["sin"], *like, pairs)
    if pairs:
        checked.take("cos", "sin")
    return pairs


def attention_results(given: dict[str, Any], dim: int, dtype: torch.dtype) -> tuple[Blank, Blank]:
    """The output, and the LSE `(B, H, Lq)` or `(H, tokens)`."""
    rows = tuple(given["q"].shape[:-1])
    lse = (*rows[:-2], *rows[:-3:-1]), torch.promote_types(dtype, torch.float32)
    return ((*rows, dim), dtype), lse if given["return_lse"] else None


def check_results(checked: Checked, results: tuple[Any, Blank], view: Convert | None) -> None:
    (shape, dtype), out = results[0], checked.given["out"]
    if out is not None:
        axes = "(B, Lq, H, Dv)" if len(shape) == 4 else "(tokens, H, Dv)"
        check_writable("out", check_shaped("out", out, checked.device, (dtype,), axes, *shape))
    checked.feeds["out"] = Feed(FIRST, None, view)
    if results[1] is not None:
        checked.feeds["lse"] = Feed(SECOND)
