"""The arguments of a dense or packed call, and the checks that are not in the table of options."""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor

from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.layers import PolicyLike
from attnkit.dispatch.problem import POSITIONAL_FEATURES
from attnkit.errors import InputError
from attnkit.ops import checks
from attnkit.ops.checked import Checked, Convert, Values
from attnkit.ops.checks import FLOATS, FP8, Scale, Window, bad
from attnkit.ops.folding import fold_options
from attnkit.ops.numbers import seed_tensor
from attnkit.ops.op import Op
from attnkit.ops.options import offsets_feed

_DTYPES = FLOATS + FP8
_MASK_DTYPES = (torch.bool, *FLOATS)
_AXES = {"bhld": "(B, H, L, D)", "blhd": "(B, L, H, D)", "packed": "(tokens, H, D)"}
_FAR = 2**28


class Options(TypedDict, total=False):
    """The keywords that dense and packed calls have in common."""

    score_mod: Callable[..., Any] | None
    causal: bool
    q_offset: int | None
    scale: float | None
    window: Window
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    dropout_p: float
    dropout_seed: int | Tensor | None
    q_scale: Scale
    k_scale: Scale
    v_scale: Scale
    skip_threshold: float | None
    deterministic: bool | None
    return_lse: bool
    backend: str | None
    policy: PolicyLike | None
    knobs: Knobs | None


OPTION_NAMES = tuple(Options.__annotations__)
_OPTIONS = frozenset(OPTION_NAMES)

NAMES = """
    q k v mask sinks alibi_slopes mask_scale cu_seqlens_q cu_seqlens_k captured dropout_seed
    max_seqlen_q max_seqlen_k layout causal q_offset scale window softcap dropout_p
    q_scale k_scale v_scale skip_threshold deterministic return_lse backend policy knobs
    program numbers block_mask token_major drawn_seed grad mask_grad sinks_grad
"""
"""The differentiable tensors come first, and then the others that a backward pass needs.

`captured`, `program`, `numbers` and `block_mask` are the traced functions. The last five names are
internal. `token_major` fixes the output's layout to the one that a tracer was told. `drawn_seed`
says that the seed came from torch's generator. The other three say which gradients will be asked
for.
"""
PLACES = {name: place for place, name in enumerate(NAMES.split())}
COUNT, SEED = len(PLACES), PLACES["dropout_seed"]
CAPTURED, PROGRAM = PLACES["captured"], PLACES["program"]
DIFFERENTIABLE = ("q", "k", "v", "mask", "sinks")
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(PLACES),
    **dict.fromkeys(("causal", "return_lse", "block_mask", "drawn_seed"), False),
    **dict.fromkeys(("grad", "mask_grad", "sinks_grad"), False),
    "layout": "bhld",
    "dropout_p": 0.0,
}


def changed(arguments: Values, **changes: Any) -> Values:
    """The arguments with some of them replaced."""
    values = list(arguments)
    for name, value in changes.items():
        values[PLACES[name]] = value
    return tuple(values)


Name = str | int
"""Of a differentiable tensor: an argument's name, or its slot among the captured tensors."""


def tensor_named(arguments: Values, name: Name) -> Any:
    return arguments[PLACES[name]] if isinstance(name, str) else arguments[CAPTURED][name]


def with_tensors(arguments: Values, tensors: Mapping[Name, Tensor | None]) -> Values:
    """The arguments with some of their differentiable tensors replaced."""
    captured = tuple(tensors.get(*pair) for pair in enumerate(arguments[CAPTURED] or ()))
    named = {name: tensor for name, tensor in tensors.items() if isinstance(name, str)}
    return changed(arguments, **named, captured=captured or None)


def differentiable(arguments: Values) -> list[Name]:
    """The call's tensors that can have a derivative."""
    given = zip(DIFFERENTIABLE, arguments, strict=False)
    names: list[Name] = [name for name, x in given if x is not None and x.dtype != torch.bool]
    program = arguments[PROGRAM]
    return names if program is None else names + sorted(program.differentiable)


def is_asked(arguments: Values, name: Name) -> bool:
    """Whether the backward operator gives this tensor's gradient."""
    if isinstance(name, int):
        return bool(arguments[PROGRAM].tensors[name].needs_grad)
    return name in ("q", "k", "v") or bool(arguments[PLACES[f"{name}_grad"]])


def check_option_names(function: str, options: Mapping[str, object]) -> None:
    for name in options:
        if name not in _OPTIONS:
            raise InputError(f"{function} has no option {name}; it has {', '.join(OPTION_NAMES)}")


def _swapped(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2)


TO_KERNEL: dict[str, Convert | None] = {
    "bhld": None,
    "blhd": _swapped,
    "packed": lambda tensor: tensor.unsqueeze(0).transpose(1, 2),
}
"""From each layout to the kernels' `(B, H, L, D)`. `TO_CALLER` goes back."""
TO_CALLER: dict[str, Convert | None] = {
    "bhld": None,
    "blhd": _swapped,
    "packed": lambda tensor: tensor.transpose(1, 2).squeeze(0),
}


def check_ranks(q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
    if not isinstance(layout, str) or layout not in _AXES:
        raise bad("layout", layout, "'bhld' or 'blhd'")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if checks.check_tensor(name, tensor).dim() != (3 if layout == "packed" else 4):
            raise bad(name, tensor, f"of shape {_AXES[layout]}")


def sizes_of(tensor: Tensor, layout: str) -> tuple[int, ...]:
    """The tensor's `(B, H, L, D)`."""
    shape = tensor.shape
    if layout == "bhld":
        return shape
    return 1 if layout == "packed" else shape[0], shape[-2], shape[-3], shape[-1]


def check_arguments(op: Op, values: Values, *, traced: bool = False) -> Checked:
    """All the checks of a call."""
    checked = Checked(PLACES, values, traced)
    _check_tensors(checked)
    op.check_options(checked)
    _check_seed(checked)
    return checked


def plain_call(checked: Checked) -> ForwardCall:
    """The call object for code in plain PyTorch. Its seed is None if none was given."""
    feeds = {name: f for name, f in checked.feeds.items() if name != "seed"}
    call = ForwardCall(**checked.fields, **{n: f.of(checked.values) for n, f in feeds.items()})
    if checked.functions is not None:
        call.functions = checked.functions.of(checked.values)
    if call.dropout_p and checked.given["dropout_seed"] is not None:
        call.seed = checked.feeds["seed"].of(checked.values)
    return call


def _check_tensors(checked: Checked) -> None:
    """Checks q, k, v and the offsets, and sets what the options are checked against."""
    given = checked.given
    q, k, v, layout = given["q"], given["k"], given["v"], given["layout"]
    check_ranks(q, k, v, layout)
    device, dtype = checked.device, checked.dtype = q.device, q.dtype
    if k.device != device or v.device != device:
        checks.check_tensor("k", k, device)
        checks.check_tensor("v", v, device)
    if dtype not in _DTYPES or k.dtype != dtype or v.dtype != dtype:
        checks.check_tensor("q", q, dtypes=_DTYPES)
        name, tensor = ("k", k) if k.dtype != dtype else ("v", v)
        raise bad(name, tensor, f"of q's dtype, {checks.dtype_name(dtype)}")
    batch, heads, rows, dim = sizes_of(q, layout)
    k_sizes, v_sizes = sizes_of(k, layout), sizes_of(v, layout)
    if k_sizes[3] != dim or k_sizes[0] != batch:
        same = "head dim" if k_sizes[3] != dim else "batch size"
        raise bad("k", k, f"{_AXES[layout]} with the {same} of q, of shape {tuple(q.shape)}")
    _, kv_heads, keys, value_dim = v_sizes
    if v_sizes[0] != batch or kv_heads != k_sizes[1] or keys != k_sizes[2]:
        raise bad("v", v, f"of k's shape, {tuple(k.shape)}, in all but the last axis")
    if dim == 0 or value_dim == 0:
        raise bad(*(("q", q) if dim == 0 else ("v", v)), "of a head dim of at least 1")
    checks.check_heads(heads, kv_heads)

    for name in "qkv":
        checked.feeds[name] = checked.feed(name, None, TO_KERNEL[layout])
    # `index` keeps the head dim, and so the scale, a constant in a compiled graph.
    checked.fields["scale"] = operator.index(dim) ** -0.5
    if layout == "packed":
        checks.check_no_mask_tensor(given["mask"])
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            checked.feeds[name] = offsets_feed(checked, name)
        shape = given["cu_seqlens_q"].shape
        if given["cu_seqlens_k"].shape != shape:
            needed = f"of the shape of cu_seqlens_q, {tuple(shape)}"
            raise bad("cu_seqlens_k", given["cu_seqlens_k"], needed)
        batch = shape[0] - 1
        checked.fields["max_seqlen_q"], checked.fields["max_seqlen_k"] = max(rows, 1), max(keys, 1)
    elif given["mask"] is not None:
        _check_mask(checked, given["mask"], (batch, heads, rows, keys))
    checked.batch, checked.heads = batch, heads
    checked.quantized = "q", dtype, (batch, kv_heads)


def _check_mask(checked: Checked, mask: Tensor, full: tuple[int, ...]) -> None:
    if checks.check_tensor("mask", mask, checked.device).dtype not in _MASK_DTYPES:
        needed = "bool (True keeps a key) or float (added to the scores)"
        raise bad("mask", mask, f"{needed}; for ones and zeros pass mask.bool()")
    if not checks.broadcasts(mask.shape, full):
        hint = f"key padding is (B, 1, 1, Lk) = {full[0], 1, 1, full[3]}"
        raise bad("mask", mask, f"broadcastable to (B, H, Lq, Lk) = {full}; {hint}")
    added = (None,) * (4 - mask.dim())
    checked.feeds["mask"] = checked.feed("mask", view=(lambda x: x[added]) if added else None)


def _check_seed(checked: Checked) -> None:
    seed, device = checked.given["dropout_seed"], checked.device
    if isinstance(seed, Tensor):
        if checks.check_tensor("dropout_seed", seed, device, (torch.int64,)).numel() != 1:
            raise bad("dropout_seed", seed, "an integer or a tensor with one element")
        feed = checked.feed("dropout_seed", view=lambda tensor: tensor.view(1))
    else:
        if seed is not None:
            check_seed_number(seed)
        feed = checked.feed("dropout_seed", partial(seed_tensor, device))
    if "dropout_p" in checked.fields:
        checked.feeds["seed"] = feed
        checked.note(dropout_seed=seed is not None and not checked.given["drawn_seed"])


def check_seed_number(seed: int) -> int:
    if not -(2**63) <= seed < 2**64:
        raise bad("dropout_seed", seed, "an integer that fits 64 bits")
    return seed


def settle(checked: Checked) -> None:
    """Adds what depends on the real tensors' strides and sizes, and on torch's modes.

    A tracer must never run this: it would take its example's strides for those of every call.
    """
    given, fields, features = checked.given, checked.fields, checked.features
    q, mask, layout = given["q"], given["mask"], given["layout"]
    _, heads, rows, dim = sizes_of(q, layout)
    _, kv_heads, keys, value_dim = sizes_of(given["v"], layout)
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        given["mask_grad"] = mask is not None and mask.requires_grad
        given["grad"] |= any(x is not None and x.requires_grad for x in checked.values[:5])
        given["grad"] |= (
            given["program"] is not None and "captured_grad" in given["program"].features
        )
    checked.note_functions(trains=given["grad"])
    if given["grad"]:
        check_trainable(q.dtype, "skip_threshold" in features)
        features.append("grad")
    fields["needs_lse"] = "lse" in features or "grad" in features
    fields["token_major"] = given["token_major"]
    if given["token_major"] is None:
        # The output is stored like the queries, so that a model's reshape of it is free.
        fields["token_major"] = layout != "bhld" or q.stride(1) < q.stride(2)
    if POSITIONAL_FEATURES.isdisjoint(features):
        fields.pop("q_offset", None)
    elif (offset := fields.get("q_offset", None if layout == "packed" else keys - rows)) != 0:
        checked.note(q_offset=True, far_offset=offset is not None and abs(offset) > _FAR)
    if mask is not None:
        shape = [1] * (4 - mask.dim()) + list(mask.shape)
        if not given["mask_grad"] and 0 in (strides := mask.stride()):
            # An expanded axis is a broadcast one, unless each entry needs its own gradient.
            index = [slice(None) if stride else slice(1) for stride in strides]
            view = operator.itemgetter((*[None] * (4 - mask.dim()), *index))
            checked.feeds["mask"], shape = checked.feed("mask", view=view), list(view(mask).shape)
        checked.note(mask=True, padding_mask=shape[2] == 1, float_mask=mask.dtype != torch.bool)
        checked.note(mask_grad=given["mask_grad"])
    if given["deterministic"] is None and torch.are_deterministic_algorithms_enabled():
        features.append("deterministic")
    checked.note(varlen=layout == "packed", gqa=kv_heads != heads, value_dim=value_dim != dim)
    fold_options(checked)


def check_trainable(dtype: torch.dtype, skips: bool) -> None:
    if dtype in FP8 or skips:
        what = f"q is {checks.dtype_name(dtype)}, which" if dtype in FP8 else "skip_threshold"
        raise InputError(
            f"{what} is forward only, and an input requires a gradient; detach the inputs or use "
            "torch.no_grad()"
        )
