"""`alibi_slopes`."""

import operator

import torch
from torch import Tensor

from attnkit.ops.checks import check_int, check_number


def alibi_slopes(
    heads: int, max_bias: float = 8.0, *, device: torch.device | str | None = None
) -> Tensor:
    """ALiBi's usual float32 `(heads,)` slopes.

    With `n` the largest power of two up to `heads`, the first `n` fall geometrically to
    `2 ** -max_bias`, and the others take the half steps between those.
    """
    count, most = operator.index(check_int("heads", heads, 1)), check_number("max_bias", max_bias)
    n = 2 ** (count.bit_length() - 1)
    steps = [h + 1 if h < n else h - n + 0.5 for h in range(count)]
    slopes = [2 ** (-most * step / n) for step in steps]
    return torch.tensor(slopes, dtype=torch.float32, device=device)
