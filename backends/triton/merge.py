"""Merges results over disjoint sets of keys by their LSEs, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from attnkit.backends.triton.language import INFINITY, LOG2E, jit, kernel, narrow
from attnkit.backends.triton.launch import Strided, launch, offset_of, optional_strided, strided
from attnkit.backends.triton.softmax import absorb, begin_softmax, finish_softmax


@jit
def merge_parts(
    outs: tl.tensor,
    lses: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    count: tl.tensor,
    dim: tl.constexpr,
    width: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One row's `(width,)` output and `(1,)` LSE, from `count` slots `first + n * step`.

    `outs` is contiguous float32 `(slots, dim)`, normalised, and `lses` is `(slots,)`. The output of
    a slot whose LSE is `-inf` is not read. `width` is a power of two, at least `dim`.
    """
    chunk: tl.constexpr = 16
    channel = tl.arange(0, width)
    state = begin_softmax(1)
    merged = tl.full([width], 0, tl.float32)
    for start in range(0, count, chunk):
        part = start + tl.arange(0, chunk)
        slot = first + part.to(tl.int64) * step
        lse = tl.load(lses + slot, part < count, -INFINITY)
        used = (lse != -INFINITY)[:, None] & (channel < dim)[None, :]
        values = tl.load(outs + slot[:, None] * dim + channel[None, :], used, 0.0)
        state, weights, factor = absorb(state, lse[None, :], LOG2E)
        merged = merged * factor + tl.sum(tl.trans(weights) * values, 0)
    factor, lse = finish_softmax(state)
    return merged * factor, lse


@kernel
def _merge_splits(
    outs: tl.tensor,
    lses: tl.tensor,
    out: Strided,
    lse: Strided,
    splits: tl.int32,
    heads: tl.int32,
    rows: tl.int32,
    dim: tl.constexpr,
    width: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    merged, merged_lse = merge_parts(outs, lses, index, tl.num_programs(0), splits, dim, width)
    batch, head, row = index // rows // heads, index // rows % heads, index % rows
    channel = tl.arange(0, width)
    start = out.base + offset_of(out, batch, head, row)
    result = narrow(merged, out.base.dtype.element_ty)
    tl.store(start + channel.to(tl.int64) * out.channel, result, channel < dim)
    if lse is not None:
        target = lse.base + offset_of(lse, batch, head, row)
        tl.store(target + tl.arange(0, 1), merged_lse)


def merge_splits(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor | None) -> None:
    """Fills `out (B, H, L, D)` and `lse (B, H, L)`, which may have any strides.

    `outs` and `lses` are contiguous float32, with the splits as one more axis in front.
    """
    splits, batch, heads, rows, dim = outs.shape
    targets = strided(out), optional_strided(lse)
    sizes = splits, heads, rows, dim, triton.next_power_of_2(dim)
    launch(_merge_splits, (batch * heads * rows,), outs, lses, *targets, *sizes)
