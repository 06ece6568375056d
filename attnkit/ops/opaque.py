"""Tensors whose memory does not hold their values, and which a kernel would therefore misread.

A subclass may wrap another tensor and have a null address, as the result of an asynchronous
collective does. torch also negates lazily (`z.conj().imag`), and gives some zero gradients no
memory. Its dispatcher resolves all three, so a call that holds one goes through an operator.
"""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_NUMBERS = (bool, int, float, int | None, float | None)


def is_opaque(tensor: Tensor) -> bool:
    return type(tensor) not in PLAIN_TYPES or tensor.is_neg() or tensor._is_zerotensor()


def holds_opaque(call: Any) -> bool:
    """Whether any tensor in a dataclass is opaque, at any depth."""
    for value in _values_of(call.__class__)(call):
        if value is None:
            continue
        if isinstance(value, Tensor):
            if is_opaque(value):
                return True
        elif is_dataclass(value) and holds_opaque(value):
            return True
    return False


def resolved(tensor: Tensor) -> Tensor:
    """The tensor, or a plain copy if it is opaque, for code that has no operator to go through."""
    if not is_opaque(tensor):
        return tensor
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    copy.copy_(tensor)
    return copy


@cache
def _values_of(kind: Any) -> Callable[[Any], tuple[Any, ...]]:
    """Gets the fields that could hold a tensor. Every checked call pays for each of them."""
    return attrgetter(*(field.name for field in fields(kind) if field.type not in _NUMBERS))
