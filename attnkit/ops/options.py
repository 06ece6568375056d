"""The table of every argument of every op.

An entry gives the argument's type in the operator's schema, its checks and its feature. An op is a
list of these names, and the signature of a call covers all of them.
"""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnkit.errors import InputError
from attnkit.functions.program import Program
from attnkit.ops import checks, tracing
from attnkit.ops.checked import Checked, Feed, FunctionsFeed
from attnkit.ops.checks import FLOATS, FP8, INDICES, bad
from attnkit.ops.numbers import constant, filled
from attnkit.policy.rules import Policy

SCALES = ("q_scale", "k_scale", "v_scale")
NUMBER_OR_TENSOR = "Tensor? or Scalar?"


@dataclass(frozen=True)
class Option:
    schema: str
    """Its type in the operator's schema. None omits an optional or a list, and False a flag."""
    read: Callable[[str, Any], Any]
    """Checks the value's type and normalises it. This is the only check that runs in a tracer."""
    check: Callable[[Checked, str, Any], Any] | None = None
    """Checks it against the call. Gives its field's value or `Feed`, or None for no effect."""
    feature: str | None = None
    """What the problem has if the option has an effect."""
    pack: Callable[[Any], Any] | None = None
    """For a value that the schema has no type for. `unpack` undoes it."""
    unpack: Callable[[Any], Any] | None = None


def _tensor(check: Any = None, feature: str | None = None) -> Option:
    return Option("Tensor?", checks.check_tensor, check, feature)


def _flag(feature: str | None = None, check: Any = None) -> Option:
    return Option("bool", checks.check_flag, check, feature)


def _read_scale(name: str, value: Any) -> Any:
    read = checks.check_tensor if isinstance(value, Tensor) else checks.read_number
    return read(name, value)


def _read_seed(name: str, value: Any) -> Any:
    return value if isinstance(value, Tensor) else checks.check_int(name, value)


def _read_bound(name: str, value: Any) -> int | None:
    """A tensor is ignored, since reading it would wait for the GPU."""
    return None if isinstance(value, Tensor) else checks.check_int(name, value)


def _read_kind(kinds: Any, needed: str, name: str, value: Any) -> Any:
    if not isinstance(value, kinds):
        raise bad(name, value, needed)
    return value


def _scale(checked: Checked, name: str, scale: float) -> float:
    checked.note(nonpositive_scale=scale <= 0)
    return checks.check_held(name, scale, checked.dtype)


def _softcap(checked: Checked, name: str, cap: float) -> float | None:
    if checks.check_held(name, cap, checked.dtype) < 0:
        raise bad(name, cap, "positive, or 0 or None for no cap")
    if not cap:
        return None
    checks.check_held("scale / softcap", checked.fields["scale"] / cap, checked.dtype)
    return float(cap)


def _window(checked: Checked, name: str, window: tuple[int, int]) -> bool | None:
    left, right = checks.check_window(window)
    checked.fields["left"], checked.fields["right"] = left, right
    return None if left is None and right is None else True


def _bound(checked: Checked, name: str, bound: int) -> int:
    """Clamps a `max_seqlen` hint to the number of tokens, which the op has stored already.

    A hint that is too low must not make the call look empty.
    """
    return max(min(checks.check_int(name, bound, 0), int(checked.fields[name])), 1)


def _dropout(checked: Checked, name: str, share: float) -> float | None:
    if not 0 <= share < 1:
        raise bad(name, share, "at least 0 and below 1")
    return float(share) if share else None


def _skip_threshold(checked: Checked, name: str, threshold: float) -> float | None:
    if not 0 <= threshold <= checks.MOST_HELD:
        raise bad(name, threshold, f"at least 0 and at most {checks.MOST_HELD:g}")
    return float(threshold) if threshold else None


def _slopes(checked: Checked, name: str, slopes: Tensor) -> Feed:
    checks.check_tensor(name, slopes, checked.device, (torch.float32,))
    checks.check_no_grad(name, slopes)
    shape = batch, heads = checked.batch, checked.heads
    if not (slopes.dim() and slopes.shape[-1] == heads and checks.broadcasts(slopes.shape, shape)):
        raise bad(name, slopes, f"of shape (H,) = ({heads},) or (B, H) = {batch, heads}")
    return checked.feed(name, view=lambda tensor: tensor.expand(shape))


def _alibi_sqrt(checked: Checked, name: str, value: bool) -> bool:
    if checked.given["alibi_slopes"] is None:
        raise InputError("alibi_sqrt is True and alibi_slopes is None; it needs the slopes")
    return value


def _per_head(checked: Checked, name: str, tensor: Tensor) -> Feed:
    if checks.check_tensor(name, tensor, checked.device, FLOATS).shape != (checked.heads,):
        raise bad(name, tensor, f"of shape (H,) = ({checked.heads},)")
    return _widened(checked, name, tensor)


def _widened(checked: Checked, name: str, tensor: Tensor) -> Feed:
    """Contiguous, in float32, or in float64 for float64 queries."""
    wide = torch.float64 if checked.dtype == torch.float64 else torch.float32
    ready = tensor.dtype == wide and tensor.is_contiguous()
    return checked.feed(name, None if ready else lambda given: given.to(wide).contiguous())


def _mask_scale(checked: Checked, name: str, tensor: Tensor) -> Feed:
    if (mask := checked.given["mask"]) is None or mask.dtype == torch.bool:
        raise InputError(f"mask_scale needs a float mask, and mask is {checks.shown(mask)}")
    checks.check_no_grad(name, tensor)
    return _per_head(checked, name, tensor)


def _qq_bias(checked: Checked, name: str, bias: Tensor) -> Feed:
    checks.check_no_grad(
        name, checks.check_tensor(name, bias, checked.device, (*FLOATS, torch.bool))
    )
    q, batch = checked.given["q"], checked.batch
    least, size = max(q.shape[1], 1) if q.dim() == 4 else 1, bias.shape[-1] if bias.dim() else 0
    if bias.shape not in ((size, size), (batch, size, size)) or size < least:
        raise bad(name, bias, f"of shape (n, n) or ({batch}, n, n), with n at least {least}")
    return checked.feed(name) if bias.dtype == torch.bool else _widened(checked, name, bias)


def _read_causal(name: str, value: Any) -> Any:
    return (checks.check_tensor if isinstance(value, Tensor) else checks.check_flag)(name, value)


def _causal(checked: Checked, name: str, value: Any) -> Feed | bool | None:
    if not isinstance(value, Tensor):
        return value or None
    checks.check_shaped(name, value, checked.device, (torch.bool,), "(B,)", checked.batch)
    return checked.feed(name)


def to_int32(indices: Tensor) -> Tensor:
    # A value that does not fit must stay out of range rather than wrap into it.
    return indices.clamp(-(2**31), 2**31 - 1).int().contiguous()


def index_feed(checked: Checked, name: str, axes: str, *sizes: int | None) -> Feed:
    """Offsets, lengths, positions or page numbers, as int32. Only a table may have gaps."""
    tensor = checks.check_shaped(name, checked.given[name], checked.device, INDICES, axes, *sizes)
    if tensor.dtype == torch.int64:
        return checked.feed(name, to_int32)
    ready = tensor.stride(1) == 1 if tensor.dim() == 2 else tensor.is_contiguous()
    return checked.feed(name, None if ready else Tensor.contiguous)


def offsets_feed(checked: Checked, name: str) -> Feed:
    feed = index_feed(checked, name, "(sequences + 1,)", None)
    if checked.given[name].shape[0] == 0:
        raise bad(name, checked.given[name], "of shape (sequences + 1,)")
    return feed


def _kv_starts(checked: Checked, name: str, starts: Tensor) -> Feed:
    return index_feed(checked, name, "(B,)", checked.batch)


def _prefix_ranges(checked: Checked, name: str, ranges: Tensor) -> Feed | None:
    feed = index_feed(checked, name, "(B, r, 2)", checked.batch, None, 2)
    return feed if ranges.shape[1] else None


def scale_feed(
    checked: Checked, name: str, shape: tuple[int, ...], *, divisor: bool = False, shown: str = ""
) -> Feed:
    """A number, None for 1, or a tensor, as a float32 tensor of `shape`."""
    value, shown = checked.given[name], shown or name
    copy: Any = partial(filled if checked.traced else constant, checked.device)
    if isinstance(value, Tensor):
        checks.check_no_grad(shown, checks.check_tensor(shown, value, checked.device, FLOATS))
        if not checks.broadcasts(value.shape, shape):
            raise bad(shown, value, f"a number or a tensor that broadcasts to {shape}")
        copy = None if value.dtype == torch.float32 else Tensor.float
    elif value is not None and not checks.check_held(shown, value) and divisor:
        raise bad(shown, value, "other than zero")
    return checked.feed(name, copy, lambda tensor: tensor.expand(shape))


def _fp8_scale(checked: Checked, name: str, value: Any) -> Feed:
    """Kernels take all of an op's FP8 scales or none, so giving one sets the others to 1."""
    if name not in checked.feeds:
        holder, dtype, shape = checked.quantized
        if dtype not in FP8:
            what = f"{holder} is {checks.dtype_name(dtype)}"
            raise InputError(f"{name} is given and {what}; scales need FP8")
        given, stores = checked.given, "q_scale" not in checked.given
        for each in filter(given.__contains__, SCALES):
            checked.feeds[each] = scale_feed(checked, each, shape, divisor=stores)
        if not stores:
            product = checked.fields["scale"]
            for factor in (given["q_scale"], given["k_scale"]):
                product *= 1.0 if factor is None or isinstance(factor, Tensor) else float(factor)
            checks.check_held("scale * q_scale * k_scale", product)
    return checked.feeds[name]


def _functions(checked: Checked, name: str, program: Program) -> None:
    given = checked.given
    for tensor in given["captured"] or ():
        checks.check_tensor("a tensor that a function captures", tensor, checked.device)
    if not -(2**62) <= checked.fields.get("q_offset", 0) <= 2**62:
        raise bad("q_offset", given["q_offset"], "within 2**62 either way, beside a function")
    checked.functions = FunctionsFeed(program, given["numbers"] or (), checked.places["captured"])


def _as_is(name: str, value: Any) -> Any:
    return value


def _unpack_captured(tensors: list[Tensor]) -> tuple[Tensor, ...] | None:
    """torch resolves a lazy negation or zero for an operator, but not in a `Tensor?[]`."""
    return tuple([x.clone() if x.is_neg() or x._is_zerotensor() else x for x in tensors]) or None


def _pack_window(window: tuple[int, int]) -> list[int]:
    return [min(side, 2**62) for side in window]


_REQUIRED = Option("Tensor", checks.check_tensor)
_TEXT = Option("str", partial(_read_kind, str, "a string"))
_NUMBER_OR_TENSOR = Option(NUMBER_OR_TENSOR, _read_scale)
_POLICY = "a name, a path, or what load_policy returned"

OPTIONAL_TENSOR = _tensor()
CAUSAL_BY_SEQUENCE = Option(NUMBER_OR_TENSOR, _read_causal, _causal, "causal")
"""`causal` as a flag, or as a tensor with one for each sequence."""

# The tensors that have no check here set the call's sizes, and their op checks them.
OPTIONS: dict[str, Option] = {
    **dict.fromkeys(("q", "k", "v", "k_pages", "v_pages", "cache", "hidden"), _REQUIRED),
    **dict.fromkeys(("block_table", "kv_lengths", "slots"), _REQUIRED),
    **dict.fromkeys(("mask", "cu_seqlens_q", "cu_seqlens_k", "out"), _tensor()),
    **dict.fromkeys(("cos", "sin", "q_rope", "rope_cache"), _tensor()),
    **dict.fromkeys(("k_page_scales", "v_page_scales"), _tensor()),
    **dict.fromkeys(("indices", "index_counts", "max_scores"), _tensor()),
    "layout": _TEXT,
    "cache_layout": _TEXT,
    "value_dim": Option("SymInt", checks.check_int),
    "max_seqlen_q": Option("SymInt?", _read_bound, _bound),
    "max_seqlen_k": Option("SymInt?", _read_bound, _bound),
    # The scores.
    "causal": _flag("causal"),
    "q_offset": Option("SymInt?", checks.check_int),
    "scale": Option("Scalar?", checks.read_number, _scale),
    "window": Option("SymInt[]?", checks.read_window, _window, "window", _pack_window, tuple),
    "softcap": Option("Scalar?", checks.read_number, _softcap, "softcap"),
    "alibi_slopes": _tensor(_slopes, "alibi"),
    "alibi_sqrt": _flag("alibi_sqrt", _alibi_sqrt),
    "mask_scale": _tensor(_mask_scale, "mask_scale"),
    "sinks": _tensor(_per_head, "sinks"),
    "qq_bias": _tensor(_qq_bias, "qq_bias"),
    "prefix_ranges": _tensor(_prefix_ranges, "prefix_ranges"),
    "kv_starts": _tensor(_kv_starts, "kv_starts"),
    "dropout_p": Option("Scalar", checks.read_number, _dropout, "dropout"),
    "dropout_seed": Option("Tensor?", _read_seed),
    "skip_threshold": Option("Scalar?", checks.read_number, _skip_threshold, "skip_threshold"),
    **dict.fromkeys(SCALES, Option(NUMBER_OR_TENSOR, _read_scale, _fp8_scale, "scales")),
    "interleaved": _flag(),
    # The mask and score functions: see `attnkit.ops.functions`.
    "captured": Option("Tensor[]", _as_is, pack=list, unpack=_unpack_captured),
    "program": Option("str?", _as_is, _functions, pack=lambda x: x.text, unpack=Program.parse),
    # An exported program cannot hold one list of both integers and floats.
    "numbers": Option("SymInt[]? or float[]?", _as_is),
    "block_mask": _flag("block_mask"),
    # `mla_preprocess`, with the fields of its weights.
    **dict.fromkeys(("down", "up", "uk", "q_gamma", "kv_gamma"), _REQUIRED),
    **dict.fromkeys(("down_descale", "down_bias", "up_descale", "up_bias", "q_beta"), _tensor()),
    **dict.fromkeys(("down_input_scale", "down_input_offset"), _NUMBER_OR_TENSOR),
    **dict.fromkeys(("up_input_scale", "up_input_offset"), _NUMBER_OR_TENSOR),
    **dict.fromkeys(("latent_scale", "q_latent_scale"), _NUMBER_OR_TENSOR),
    "eps": Option("Scalar", checks.read_number),
    # What is returned, and who runs the call.
    "return_lse": _flag("lse"),
    "batch_invariant": _flag("batch_invariant"),
    "deterministic": Option(
        "bool?", checks.check_flag, lambda _, __, x: x or None, "deterministic"
    ),
    "backend": Option("str?", partial(_read_kind, str, "a backend's name, or None")),
    "policy": Option(
        "str?",
        partial(_read_kind, (str, os.PathLike, Policy), _POLICY),
        pack=tracing.pack_policy,
        unpack=tracing.unpack_policy,
    ),
    "knobs": Option(
        "str?",
        partial(_read_kind, Mapping, "a dict, such as {'block_m': 64}"),
        pack=tracing.pack_knobs,
        unpack=json.loads,
    ),
    # What only the dense operator is told: see `attnkit.ops.request`.
    "token_major": Option("bool?", checks.check_flag),
    "drawn_seed": _flag(),
    "grad": _flag(),
    "mask_grad": _flag(),
    "sinks_grad": _flag(),
}
