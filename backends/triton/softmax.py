"""The online softmax of a tile of rows, in base 2."""

from typing import NamedTuple

import triton.language as tl

from attnkit.backends.triton.language import INFINITY, LN2, LOG2E, jit


class Softmax(NamedTuple):
    peak: tl.tensor
    """Each row's largest score so far, times log2(e)."""
    total: tl.tensor
    """The sum of `exp2(score - peak)`."""


@jit
def begin_softmax(rows: tl.constexpr) -> Softmax:
    """The state of rows that have seen no key."""
    return Softmax(tl.full([rows], -INFINITY, tl.float32), tl.full([rows], 0, tl.float32))


@jit
def _base(peak: tl.tensor) -> tl.tensor:
    # A row that has seen no key must not compute inf - inf.
    return tl.where(peak == -INFINITY, 0.0, peak)


@jit
def absorb(
    state: Softmax, scores: tl.tensor, unit: tl.tensor = 1.0
) -> tuple[Softmax, tl.tensor, tl.tensor]:
    """Takes in `(rows, keys)` scores, `-inf` where hidden, that a positive `unit` turns to base 2.

    Returns the new state, the weights, and each row's factor for what it accumulated before.
    """
    peak = tl.maximum(state.peak, tl.max(scores, 1) * unit)
    base = _base(peak)
    weights = tl.exp2(scores * unit - base[:, None])
    factor = tl.exp2(state.peak - base)
    return Softmax(peak, state.total * factor + tl.sum(weights, 1)), weights, factor


@jit
def finish_softmax(state: Softmax, sink: tl.tensor = None) -> tuple[tl.tensor, tl.tensor]:
    """Each row's factor from accumulated values to output, and its LSE.

    The LSE and `sink` are natural logarithms. A sink of `-inf` is none.
    """
    base, total, factor = state.peak, state.total, 1.0
    if sink is not None:
        base = _base(tl.maximum(state.peak, sink * LOG2E))
        factor = tl.exp2(state.peak - base)
        total = total * factor + tl.exp2(sink * LOG2E - base)
    # Not `total > 0`: a NaN must reach the output.
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    return factor / total, tl.where(empty, -INFINITY, (base + tl.log2(total)) * LN2)
