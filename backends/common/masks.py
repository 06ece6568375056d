"""Mask tensors, for the backends that are written in PyTorch."""

import torch
from torch import Tensor


def mask_tile(mask: Tensor, rows: range, keys: range) -> Tensor:
    """A tile of a mask or of its gradient. Broadcast axes stay as they are."""
    for axis, span in ((2, rows), (3, keys)):
        if mask.shape[axis] not in (1, len(span)):
            mask = mask.narrow(axis, span.start, len(span))
    return mask


def hidden_by(mask: Tensor) -> Tensor:
    """True where the mask hides its key."""
    if mask.dtype == torch.bool:
        return ~mask
    if mask.dtype == torch.float16:
        return mask <= torch.finfo(torch.float16).min
    # Widened, since bfloat16 would round the limit to a value on the other side of it.
    return mask.to(torch.promote_types(mask.dtype, torch.float32)) < -1e8
