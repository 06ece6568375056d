"""Conventions that flash-attn and FlashMLA share."""

import math

from torch import Tensor


def flash_lse(lse: Tensor) -> Tensor:
    """The LSE with `+inf` for a row that sees no key."""
    return lse.masked_fill(lse == -math.inf, math.inf)
