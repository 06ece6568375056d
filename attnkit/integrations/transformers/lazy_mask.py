"""A mask tensor that is built only if a model reads it. Most just hand it on to attention."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from attnkit.integrations.transformers.pattern import Pattern

# What models, and `torch.compile` for its guards, ask without reading an element.
_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "grad_fn", "_base"),
    *("is_cuda", "is_meta", "is_leaf", "is_nested", "is_sparse", "is_mkldnn", "is_quantized"),
)
_METHODS = (
    *("size", "dim", "numel", "__len__", "stride", "storage_offset", "untyped_storage", "_is_view"),
    *("is_floating_point", "is_conj", "is_neg", "is_inference"),
)
_QUESTIONS = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
    # Checkpointing sets this on each input, to what it was.
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
)
_WHOLE = slice(None)


class Source:
    """Builds a mask once, for itself and its views."""

    def __init__(self, build: Callable[[], Tensor]) -> None:
        self.build = build
        self.built: Tensor | None = None


class LazyMask(Tensor):
    """`(B, 1, Lq, Lk)`. Its own storage is one element: every operation gets the built mask."""

    source: Source
    rows: slice
    pattern: Pattern

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if (
            args
            and pattern_of(args[0])
            and (same := _still_lazy(func, *args, **kwargs)) is not None
        ):
            return same
        if func is torch.cat and (both := _side_by_side(*args, **kwargs)) is not None:
            return both
        args, kwargs = tree_map_only(cls, built, (args, kwargs))
        return func(*args, **kwargs)


def lazy_mask(source: Source, pattern: Pattern, like: Tensor, rows: slice = _WHOLE) -> Tensor:
    """The `rows` of what `source` builds, with the shape, dtype and device of `like`."""
    mask = like.as_subclass(LazyMask)
    mask.source, mask.rows, mask.pattern = source, rows, pattern
    return mask


def pattern_of(mask: object) -> Pattern | None:
    """None for any other mask, and for one that was built: the model may have edited that."""
    return mask.pattern if isinstance(mask, LazyMask) and mask.source.built is None else None


def built(mask: Tensor) -> Tensor:
    """The mask as a plain tensor."""
    if not isinstance(mask, LazyMask):
        return mask
    if mask.source.built is None:
        mask.source.built = mask.source.build()
    return mask.source.built[:, :, mask.rows]


def _still_lazy(func: Any, mask: LazyMask, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """The result of the few operations that models apply on a mask's way to attention."""
    if func in (Tensor.contiguous, Tensor.detach):
        return mask
    if func is Tensor.to:
        element = torch.empty((), dtype=mask.dtype, device=mask.device).to(*args, **kwargs)
        if element.dtype != mask.dtype:
            return None
        if element.device == mask.device:
            return mask
        if mask.pattern.needs_function:
            return None
        moved = Source(lambda: built(mask).to(element.device))
        return lazy_mask(moved, mask.pattern.to(element.device), element.expand(mask.shape))
    if func is Tensor.__getitem__ and isinstance(args[0], tuple):
        return _sliced(mask, args[0])
    return None


def _side_by_side(tensors: Sequence[Any], dim: int = 0, **others: Any) -> Tensor | None:
    """Two masks joined along the keys, for one layer that does self- and cross-attention."""
    if others or dim not in (3, -1) or len(tensors) != 2:
        return None
    (first, second), (left, right) = tensors, map(pattern_of, tensors)
    if left is None or right is None or left.function is None or right.function is None:
        return None
    if first.shape[:3] != second.shape[:3] or first.dtype != second.dtype:
        return None
    count, sees_left, sees_right = first.shape[3], left.function, right.function

    def joined(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        in_first = sees_left(b, h, i + left.q_offset, j.clamp(max=count - 1))
        in_second = sees_right(b, h, i + right.q_offset, (j - count).clamp(min=0))
        return torch.where(j < count, in_first, in_second)

    # The parts are built anew, since the model may edit them after this.
    source = Source(lambda: torch.cat([x.source.build()[:, :, x.rows] for x in (first, second)], 3))
    element = torch.empty((), dtype=first.dtype, device=first.device)
    like = element.expand(*first.shape[:3], count + second.shape[3])
    return lazy_mask(source, Pattern(function=joined, needs_function=True, causal=False), like)


def _sliced(mask: LazyMask, index: tuple[Any, ...]) -> Tensor | None:
    """Some consecutive rows, which a model keeps when it drops queries."""
    if len(index) != 4 or not all(isinstance(part, slice) for part in index):
        return None
    kept = [range(size)[part] for size, part in zip(mask.shape, index, strict=True)]
    cut = [axis for axis, size in enumerate(mask.shape) if kept[axis] != range(size)]
    if not cut:
        return mask
    if cut != [2] or kept[2].step != 1 or mask.rows != _WHOLE or mask.pattern.offsets is not None:
        return None
    pattern = replace(mask.pattern, q_offset=mask.pattern.q_offset + kept[2].start)
    like = torch.empty((), dtype=mask.dtype, device=mask.device).expand(*map(len, kept))
    return lazy_mask(mask.source, pattern, like, index[2])
