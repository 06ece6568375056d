"""Steps on a tile whose usual operators are several times slower on a CPU than these."""

import math

import torch
from torch import Tensor

_BITS_OF_MINUS_INFINITY = {
    torch.float32: (torch.int32, -(2**23)),
    torch.float64: (torch.int64, -(2**52)),
}


def exp_(tile: Tensor) -> Tensor:
    """In place. On a CPU `exp` is slow, above all for the `-inf` of a hidden pair."""
    return tile.mul_(math.log2(math.e)).exp2_() if tile.is_cpu else tile.exp_()


def hide_(scores: Tensor, hidden: Tensor) -> Tensor:
    """Writes `-inf` over the hidden scores, even over a NaN. `masked_fill_` is not vectorised."""
    if not scores.is_cpu:
        return scores.masked_fill_(hidden, -math.inf)
    kind, bits = _BITS_OF_MINUS_INFINITY[scores.dtype]
    ones = hidden.view(torch.uint8).to(kind)
    scores.view(kind).bitwise_and_(ones - 1).bitwise_or_(ones.mul_(bits))
    return scores


def all_and_any(flags: Tensor) -> tuple[bool, bool]:
    """Bytes reduce faster than bools."""
    as_bytes = flags.view(torch.uint8)
    return bool(as_bytes.amin()), bool(as_bytes.amax())
