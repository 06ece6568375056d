"""Mask tensors, for the backends that are written in PyTorch."""

import math

import torch
from torch import Tensor

HIGHEST_HIDING = {
    torch.float16: -65504.0,
    torch.bfloat16: -191.0 * 2**19,
    torch.float32: -1e8 - 8,
    torch.float64: math.nextafter(-1e8, -math.inf),
}
"""The highest entry that hides its key: the first value below -1e8, or else the lowest there is."""


def mask_tile(mask: Tensor, rows: range, keys: range) -> Tensor:
    """A tile of a mask or of its gradient. Broadcast axes stay as they are."""
    for axis, span in ((2, rows), (3, keys)):
        if mask.shape[axis] not in (1, len(span)):
            mask = mask.narrow(axis, span.start, len(span))
    return mask


def hidden_by(mask: Tensor) -> Tensor:
    """True where the mask hides its key."""
    return ~mask if mask.dtype == torch.bool else mask <= HIGHEST_HIDING[mask.dtype]
