"""`torch.vmap` of the dense operators. The mapped axis is folded into the batch or the heads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from attnkit.ops.checked import Values
from attnkit.ops.request import DIFFERENTIABLE, PLACES, PROGRAM

_PULL = ("out", "lse", "d_out", "d_lse")
_BY_KV_HEAD = ("k", "v", "k_scale", "q_scale", "v_scale")
_BROADCASTS = ("mask", "alibi_slopes", "q_scale", "k_scale", "v_scale")


def axes_of(name: str, layout: str) -> tuple[int | None, int | None]:
    """A tensor's batch axis and head axis, counted from its last. None where it has none."""
    batch: int | None
    if name in ("q", "k", "v", "out", "d_out"):
        batch, heads = -4, -3 if layout == "bhld" else -2
    elif name in ("lse", "d_lse"):
        batch, heads = -3, -2
    elif name == "mask":
        batch, heads = -4, -3
    elif name in _BROADCASTS:
        return -2, -1
    else:
        return None, -1 if name in ("sinks", "mask_scale") else None
    return None if layout == "packed" else batch, heads


class _Fold:
    """Merges the axis that `vmap` maps into a call's batch axis, or else into its head axis."""

    def __init__(self, count: int, dims: Sequence[Any], packed: Values) -> None:
        self.count, self.layout = count, packed[PLACES["layout"]]
        by_head = (packed[PLACES[name]] is not None for name in ("sinks", "mask_scale"))
        self.by_heads = self.layout == "packed" or any(by_head)
        q, k = (self._mapped_first(packed[at], dims[at]) for at in (0, 1))
        self._sizes = q.shape[self.axis("q")], (k if self.by_heads else q).shape[self.axis("k")]
        self._mask_grad = packed[PLACES["mask_grad"]]

    def axis(self, name: str) -> Any:
        return axes_of(name, self.layout)[self.by_heads]

    def size(self, name: str) -> Any:
        return self._sizes[name in _BY_KV_HEAD]

    def _mapped_first(self, tensor: Tensor, dim: int | None) -> Tensor:
        return tensor[None] if dim is None else tensor.movedim(dim, 0)

    def fits(self, name: str, tensor: Any, dim: int | None) -> bool:
        """Whether the tensor's size is valid. Folding could make an invalid size look valid."""
        if not isinstance(tensor, Tensor) or (axis := self.axis(name)) is None:
            return True
        shape = [size for at, size in enumerate(tensor.shape) if at != dim]
        broadcasts = name in _BROADCASTS and not (self.by_heads and name == "alibi_slopes")
        if len(shape) < -axis:
            return broadcasts
        return bool(shape[axis] == self.size(name) or (broadcasts and shape[axis] == 1))

    def fold(self, name: str, tensor: Any, dim: int | None) -> Any:
        if not isinstance(tensor, Tensor) or (axis := self.axis(name)) is None:
            return tensor
        shared = dim is None and (tensor.dim() < -axis or tensor.shape[axis] == 1)
        if name == "mask":
            shared = shared and not self._mask_grad
        if shared and name in _BROADCASTS and not (self.by_heads and name == "alibi_slopes"):
            return tensor
        tensor = self._mapped_first(tensor, dim)
        index = (slice(None), *[None] * (1 - axis - tensor.dim()))
        tensor = tensor[index]
        shape = [self.count, *tensor.shape[1:]]
        shape[axis] = self.size(name)
        return tensor.expand(shape).movedim(0, axis - 1).flatten(axis - 1, axis)

    def unfold(self, name: str, tensor: Tensor) -> Any:
        """Splits the mapped axis off a result again, and puts it first."""
        axis = self.axis(name)
        return tensor.unflatten(axis, (self.count, self.size(name))).movedim(axis - 1, 0)


def _fold_of(info: Any, dims: Sequence[Any], packed: Values) -> _Fold | None:
    """How to fold the mapped axis, or None if the call must run once for each of its entries.

    Folding would change the batch and head indices that dropout and functions read, and packed
    offsets that differ by entry cannot be merged. A call with a wrong size is looped too, so that
    its error names the sizes that the caller gave.
    """
    own = (dims[PLACES[name]] for name in ("cu_seqlens_q", "cu_seqlens_k"))
    indexed = packed[PLACES["dropout_seed"]] is not None or packed[PROGRAM] is not None
    if indexed or any(dim is not None for dim in own):
        return None
    fold = _Fold(info.batch_size, dims, packed)
    return (
        fold if all(fold.fits(*each) for each in zip(PLACES, packed, dims, strict=False)) else None
    )


def _looped(operator: Any, info: Any, dims: Any, packed: Values) -> tuple[Any, Any]:
    def entry(value: Any, dim: Any, index: int) -> Any:
        if isinstance(value, Tensor) and dim is not None:
            # If the mapped axis is empty, a call on zeros gives the shapes of the results.
            return (
                value.select(dim, index) if info.batch_size else value.sum(dim, dtype=value.dtype)
            )
        if isinstance(value, list) and value and isinstance(value[0], Tensor):
            return [entry(*pair, index) for pair in zip(value, dim, strict=True)]
        return value

    results = [
        operator(*[entry(*pair, index) for pair in zip(packed, dims, strict=True)])
        for index in range(max(info.batch_size, 1))
    ]
    stacked = tree_map(lambda *parts: torch.stack(parts)[: info.batch_size], *results)
    return stacked, tree_map(lambda _: 0, stacked)


def map_forward(info: Any, dims: Sequence[Any], *packed: Any) -> tuple[Any, Any]:
    operator = torch.ops.attnkit.attention.default
    if (fold := _fold_of(info, dims, packed)) is None:
        return _looped(operator, info, dims, packed)
    folded = [fold.fold(*each) for each in zip(PLACES, packed, dims, strict=False)]
    out, lse = operator(*folded, *packed[len(folded) :])
    if lse.dim() == 1:
        return (fold.unfold("out", out), lse), (0, None)
    return (fold.unfold("out", out), fold.unfold("lse", lse)), (0, 0)


def map_backward(info: Any, dims: Sequence[Any], *packed: Any) -> tuple[Any, Any]:
    operator = torch.ops.attnkit.attention_backward.default
    if (fold := _fold_of(info, dims, packed)) is None:
        return _looped(operator, info, dims, packed)
    folded = [fold.fold(*each) for each in zip(PLACES, packed, dims, strict=False)]
    pull = [fold.fold(*each) for each in zip(_PULL, packed[-4:], dims[-4:], strict=True)]
    found = list(operator(*folded, *packed[len(folded) : -4], *pull))
    asked = (True, True, True, packed[PLACES["mask_grad"]], packed[PLACES["sinks_grad"]])
    for place, name in enumerate(DIFFERENTIABLE):
        if asked[place]:
            found[place] = fold.unfold(name, found[place])
    if asked[3]:
        mask, gradient = packed[3], found[3]
        shape = [size for axis, size in enumerate(mask.shape) if axis != dims[3]]
        padded = (fold.count, *[1] * (gradient.dim() - 1 - len(shape)), *shape)
        found[3] = gradient.sum_to_size(padded).reshape(fold.count, *shape)
    return tuple(found), (*(0 if wanted else None for wanted in asked), None)


def map_derivative(info: Any, dims: Sequence[Any], *packed: Any) -> tuple[Any, Any]:
    return _looped(torch.ops.attnkit.attention_derivative.default, info, dims, packed)
