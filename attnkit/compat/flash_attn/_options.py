"""flash-attn's options in attnkit's words."""

from typing import Any

import numpy as np
from torch import Tensor

from attnkit.ops import checks
from attnkit.ops.numbers import draw_seed

WindowSize = tuple[int, int]


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """The keywords that dense, packed and paged calls share."""
    window = None
    if type(window_size) is not tuple or window_size != (-1, -1):
        left, right = _sides(window_size)
        window = (max(left, -1), max(right, -1)) if max(left, right) >= 0 else None
    softcap = _number(softcap)
    return {
        "scale": _number(softmax_scale),
        "causal": bool(causal),
        "window": window,
        "softcap": softcap if softcap and checks.check_number("softcap", softcap) > 0 else None,
        "alibi_slopes": alibi_slopes,
    }


def _number(value: Any) -> Any:
    """flash-attn's bindings take a tensor or a NumPy scalar for a number."""
    is_scalar = isinstance(value, np.generic) or (isinstance(value, Tensor) and value.numel() == 1)
    return value.item() if is_scalar else value


def _sides(window_size: Any) -> list[int]:
    sides = window_size.tolist() if isinstance(window_size, Tensor | np.ndarray) else window_size
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise checks.bad("window_size", window_size, "a pair, with -1 for an open side")
    return [checks.check_int("window_size", _number(side)) for side in sides]


def dropout_options(dropout_p: float, shown: bool, q: Tensor) -> dict[str, Any]:
    """The keywords for dropout. To return the dropped weights (`shown`), the seed is drawn here."""
    if not dropout_p:
        return {}
    return {"dropout_p": _number(dropout_p), "dropout_seed": draw_seed(q.device) if shown else None}


def qkv_parts(qkv: Tensor, heads: int | None) -> tuple[int | slice, int | slice, int | slice]:
    """Where on axis 2 the queries, keys and values lie."""
    if checks.check_tensor("qkv", qkv).dim() == 5 and qkv.shape[2] == 3:
        return 0, 1, 2
    if qkv.dim() != 4 or heads is None or heads >= qkv.shape[2] or (qkv.shape[2] - heads) % 2:
        raise checks.bad("qkv", qkv, "(B, L, 3, H, D), or (B, L, H + 2 Hk, D) with num_heads_q = H")
    values = (heads + qkv.shape[2]) // 2
    return slice(heads), slice(heads, values), slice(values, None)


def split_count(num_splits: int) -> dict[str, int] | None:
    """`num_splits` as knobs. Zero leaves the choice to the policy."""
    return {"kv_splits": num_splits} if checks.check_int("num_splits", num_splits, 0) else None
