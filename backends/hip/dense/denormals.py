"""Keeps float16 gradients alive on gfx90a, whose MFMA reads anything below 6e-5 as zero.

The backward pass is linear in the output's gradient, so it runs on a multiple of that: the largest
power of two at which nothing can overflow.
"""

from dataclasses import replace

import torch
from torch import Tensor

from attnkit.dispatch.calls import BackwardCall
from attnkit.dispatch.problem import Problem

_CEILING = 2.0**15
_MOST = 2.0**40


def flushes_denormals(problem: Problem) -> bool:
    return problem.device.arch == "gfx90a" and problem.dtype == "float16"


def amplify(call: BackwardCall) -> tuple[BackwardCall, Tensor]:
    """The call with larger gradients, and the factor that undoes it. It waits for nothing."""
    forward = call.forward
    d_out = _longest_row(call.d_out, forward.cu_seqlens_q)
    v = _longest_row(forward.v, forward.cu_seqlens_k)
    # A score's gradient is a weight times the difference of two products of such rows.
    bound = d_out * (v * (2 / (1 - forward.dropout_p))).clamp_(min=1)
    if call.d_lse is not None:
        bound += _largest(call.d_lse.abs(), forward.cu_seqlens_q)
    factor = (_CEILING / bound).clamp_(1, _MOST).log2_().floor_().exp2_()
    louder = replace(
        call,
        d_out=call.d_out.float().mul_(factor).half(),
        d_lse=None if call.d_lse is None else call.d_lse * factor,
    )
    return louder, factor.reciprocal()


def _longest_row(x: Tensor, offsets: Tensor | None) -> Tensor:
    return _largest(torch.linalg.vector_norm(x, dim=3, dtype=torch.float32), offsets)


def _largest(rows: Tensor, offsets: Tensor | None) -> Tensor:
    """Of `(B, H, L)` numbers, less those that are not finite or lie past the last offset."""
    if offsets is not None:
        rows = rows.masked_fill(torch.arange(rows.shape[2], device=rows.device) >= offsets[-1], 0)
    return rows.nan_to_num(0, 0).amax()
