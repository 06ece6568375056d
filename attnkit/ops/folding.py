"""Beside a `score_mod`, the other score options become the first steps of its program.

So a kernel with a score function never has softcap, ALiBi, a float mask or `qq_bias` as well.
The forms of `causal` and `qq_bias` that no kernel takes become functions too.
"""

import math

import torch
from torch import Tensor

from attnkit.dispatch.problem import FOLDED_FEATURES
from attnkit.functions.nodes import (
    FALSE,
    INDICES,
    TRUE,
    Node,
    all_of,
    apply,
    constant,
    load,
    make,
    rewritten,
    size,
    where,
)
from attnkit.functions.program import NO_FUNCTION, Captured, program_of
from attnkit.ops.checked import Checked, Feed, FunctionsFeed
from attnkit.ops.checks import dtype_name

_BATCH, _HEAD, _ROW, _POSITION, _KEY = (make(name, "int64") for name in INDICES)


class _Captures:
    """The user's captured tensors, and the options' tensors that join them."""

    def __init__(self, checked: Checked, user: FunctionsFeed) -> None:
        self._checked, self.forms = checked, list(user.program.tensors)
        self.feeds = list(user.folded)

    def take(self, name: str, *indices: Node, needs_grad: bool = False) -> Node:
        """An entry of the option's tensor, which the kernel no longer gets by its name."""
        feed = self._checked.feeds.pop(name)
        slot = self.add(feed, needs_grad)
        if name == "mask":
            axes = zip(indices, feed.of(self._checked.values).shape, strict=True)
            indices = tuple(constant(0, "int64") if n == 1 else at for at, n in axes)
        return load(slot, self.forms[slot].dtype, indices)

    def add(self, feed: Feed, needs_grad: bool = False) -> int:
        """Captures a tensor, and returns its slot."""
        tensor: Tensor = feed.of(self._checked.values)
        self.feeds.append(feed)
        self.forms.append(Captured(dtype_name(tensor.dtype), tensor.dim(), needs_grad))
        return len(self.forms) - 1


def fold_options(checked: Checked) -> None:
    """Moves softcap, ALiBi, `qq_bias` and a float mask into the call's score function.

    The mask tensor is captured last, which is where the backward pass looks for its gradient.
    """
    user, has = checked.functions, FOLDED_FEATURES.intersection(checked.features)
    if user is None or user.program.score is None or not has:
        return
    program, numbers, captures = user.program, user.numbers, _Captures(checked, user)
    dtype = user.program.score.dtype
    score = raw = make("score", dtype)
    shown = covered = TRUE
    if "softcap" in has:
        cap = make("number", "float64", value=(len(numbers), False)).to(dtype)
        numbers += (checked.fields.pop("softcap"),)
        score = apply("tanh", score / cap) * cap
    if "alibi" in has:
        distance = abs(_POSITION - _KEY).to(dtype)
        if checked.fields.pop("alibi_sqrt", False):
            distance = apply("sqrt", apply("maximum", _POSITION - _KEY, 0).to(dtype))
        score = score - captures.take("alibi_slopes", _BATCH, _HEAD).to(dtype) * distance
    if "qq_bias" in has:
        entry, covered = _among_new_tokens(checked, captures)
        bias = where(entry.args[0], entry, 0)
        score, shown = score + bias, bias.ne(-math.inf)
    if "float_mask" in has:
        factor = captures.take("mask_scale", _HEAD) if "mask_scale" in has else 1
        bias = captures.take("mask", _BATCH, _HEAD, _ROW, _KEY, needs_grad="mask_grad" in has)
        score, shown = score + bias.to(dtype) * factor, ~_hides(bias)
        has |= {"mask", "padding_mask"}
    modified, inside = rewritten(program.roots[2:], lambda node: score if node is raw else node)
    visible = program.visible if shown is TRUE else (program.visible or TRUE) & shown
    program = program_of((visible, program.mask_inside, modified, inside & covered), captures.forms)
    checked.functions = FunctionsFeed(program, numbers, user.place, tuple(captures.feeds))
    checked.features = [name for name in checked.features if name not in has]
    checked.features += program.features


def fold_request_options(checked: Checked) -> None:
    """Makes functions of a paged call's `causal` tensor, and of a bool or 3-D `qq_bias`."""
    bias = checked.given["qq_bias"]
    hides = bias is not None and bias.dtype == torch.bool
    adds = bias is not None and bias.dim() == 3 and not hides
    if not (hides or adds or "causal" in checked.feeds):
        return
    nothing = program_of((*NO_FUNCTION, *NO_FUNCTION), ())
    user = checked.functions or FunctionsFeed(nothing, (), checked.places["captured"])
    (visible, inside, score, score_inside), captures = user.program.roots, _Captures(checked, user)
    if hides:
        entry, covered = _among_new_tokens(checked, captures)
        visible, inside = (visible or TRUE) & covered & (~entry.args[0] | entry), inside & covered
        checked.features.remove("qq_bias")
    if "causal" in checked.feeds:
        shown = (
            ~captures.take("causal", _BATCH) | (_KEY <= _POSITION) | _in_range(checked, captures)
        )
        # As with `causal=True`, a bad index in the user's function does not count for a future key.
        visible, inside = (visible or TRUE) & shown, inside | ~shown
        checked.features.remove("causal")
    if adds and score is None:
        # `fold_options` adds the bias to a score function that changes nothing.
        score = make("score", "float64" if checked.dtype == torch.float64 else "float32")
    program = program_of((visible, inside, score, score_inside), captures.forms)
    checked.functions = FunctionsFeed(program, user.numbers, user.place, tuple(captures.feeds))
    checked.features += program.features


def _among_new_tokens(checked: Checked, captures: _Captures) -> tuple[Node, Node]:
    """The pair's entry of `qq_bias`, and whether the tensor has the pair's row."""
    sequence = (_BATCH,) * (checked.given["qq_bias"].dim() - 2)
    # The first new key is at the first row's position, so an older one lies outside the tensor.
    entry = captures.take("qq_bias", *sequence, _ROW, _KEY - (_POSITION - _ROW))
    packed = checked.given["cu_seqlens_q"] is not None
    return entry, size(entry.value, len(sequence)) > _ROW if packed else TRUE


def _in_range(checked: Checked, captures: _Captures) -> Node:
    """Whether one of the `prefix_ranges` holds the pair. The kernel keeps them for the window."""
    if (feed := checked.feeds.get("prefix_ranges")) is None:
        return FALSE
    slot, found = captures.add(feed), FALSE
    for index in range(checked.given["prefix_ranges"].shape[1]):
        places = ((_BATCH, constant(index, "int64"), constant(end, "int64")) for end in (0, 1))
        low, high = (load(slot, "int32", place).to("int64") for place in places)
        holds = ((low <= at) & (at <= high) for at in (_POSITION, _KEY))
        found |= all_of((low < high, *holds))
    return found


def _hides(bias: Node) -> Node:
    """As docs/api.md has it: the lowest value of the mask's dtype, or anything below -1e8."""
    exact = bias if bias.dtype == "float64" else bias.to("float32")
    return exact <= torch.finfo(torch.float16).min if bias.dtype == "float16" else exact < -1e8
