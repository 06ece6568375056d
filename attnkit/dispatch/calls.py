"""The checked arguments that a dense or packed kernel receives.

A `forward` kernel maps a `ForwardCall` to `(out, lse)`, and a `backward` kernel maps a
`BackwardCall` to `Gradients`. No size is zero, and the tensors' device is the current one.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnkit.functions.program import Functions

OPEN = 2**30
"""The reach of an open side of the window, small enough for 32-bit position arithmetic."""


def window_reach(causal: bool, left: int | None, right: int | None) -> tuple[int, int]:
    """How far before and after its position a row sees, with `OPEN` for no limit."""
    return (
        OPEN if left is None else min(left, OPEN),
        0 if causal else OPEN if right is None else min(right, OPEN),
    )


def output_dtype(q: Tensor) -> torch.dtype:
    """The dtype of the result for these queries: bfloat16 for FP8, else their own."""
    return torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype


@dataclass(kw_only=True, slots=True)
class ForwardCall:
    """One forward pass. Whatever the caller's layout, tensors are `(B, H, L, D)` views.

    A packed call has `B = 1` and `L = tokens`, and `cu_seqlens_q` and `cu_seqlens_k` cut it into
    sequences. Per-batch options then have one row for each sequence.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool = False
    q_offset: int | None = None
    """None stands for `Lk - Lq`, with each sequence's own lengths."""
    left: int | None = None
    right: int | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    """float32 `(B, H)`, with any strides."""
    mask: Tensor | None = None
    """Four axes, each of full size or 1, with any strides. Bool or any 16 to 64-bit float."""
    mask_scale: Tensor | None = None
    """Contiguous float32 `(H,)`; float64 for float64 queries. So is `sinks`."""
    sinks: Tensor | None = None
    functions: Functions | None = None
    """With a score function there is no softcap, ALiBi or float mask, and with a mask function no
    mask tensor. Its tensors have any strides."""
    dropout_p: float = 0.0
    seed: Tensor | None = None
    """One int64 on the device, given with dropout. A kernel that sets `takes_int_seed` may get an
    integer from 0 to 2**63 - 1 instead."""
    draws: dict[Any, Any] | None = None
    """Where a backend with `own_dropout` notes what its backward pass needs to drop the same
    weights. Both passes get the same dict. If it is None or stays empty, `seed` decides."""
    q_scale: Tensor | None = None
    """float32 `(B, Hk)`, with any strides. The three scales are all given or all None."""
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    skip_threshold: float | None = None
    cu_seqlens_q: Tensor | None = None
    """Contiguous int32 `(sequences + 1,)`. See `Backend.checks_indices` for its values."""
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int = 0
    """For packed calls, the caller's bound or else the token count. Only a hint for speed."""
    max_seqlen_k: int = 0
    needs_lse: bool = False
    """If False, the kernel may return None for the LSE."""
    token_major: bool = False
    """Whether the output is stored as `(B, L, H, D)`."""

    @property
    def reach(self) -> tuple[int, int]:
        """Causality and window as one `(left, right)` pair. Not for `far_offset` problems."""
        return window_reach(self.causal, self.left, self.right)

    @property
    def has_few_rows(self) -> bool:
        """Whether a handful of 16-bit rows decide the largest error of the gradients."""
        batch, heads, rows, _ = self.q.shape
        return batch * heads * min(rows, self.k.shape[2]) <= 64 and self.q.itemsize == 2

    @property
    def cannot_read_offsets(self) -> bool:
        """Whether a graph's capture forbids reading `cu_seqlens_q` on the host."""
        offsets = self.cu_seqlens_q
        return offsets is not None and offsets.is_cuda and torch.cuda.is_current_stream_capturing()

    def output_layout(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape `(B, H, Lq, Dv)` of the output, and the strides that the caller expects."""
        batch, heads, rows, _ = self.q.shape
        dim = self.v.shape[3]
        inner = (dim, heads * dim) if self.token_major else (rows * dim, dim)
        return (batch, heads, rows, dim), (heads * rows * dim, *inner, 1)

    def new_output(self) -> Tensor:
        """An unwritten output."""
        dtype = output_dtype(self.q)
        return torch.empty_strided(*self.output_layout(), dtype=dtype, device=self.q.device)

    def as_output(self, out: Tensor) -> Tensor:
        """`out` if it is stored as `new_output` would store it, else such a copy."""
        stored = out.transpose(1, 2) if self.token_major and out.shape[2] > 1 else out
        return out if stored.is_contiguous() else self.new_output().copy_(out)

    def new_lse(self) -> Tensor:
        """An unwritten, contiguous `(B, H, Lq)` tensor."""
        dtype = torch.promote_types(output_dtype(self.q), torch.float32)
        return torch.empty(self.q.shape[:3], dtype=dtype, device=self.q.device)


@dataclass(kw_only=True, slots=True)
class BackwardCall:
    """One backward pass. The sinks' gradient is not a kernel's job: they act through `lse`."""

    forward: ForwardCall
    out: Tensor
    lse: Tensor
    """Contiguous `(B, H, Lq)`, and `-inf` for a row that sees nothing. So is `d_lse` shaped."""
    d_out: Tensor
    """Like `out`, it has a contiguous last axis, and is at least as aligned as the problem."""
    d_lse: Tensor | None = None
    needs_mask_grad: bool = False
    has_all_keys: bool = True
    """False where `out` and `lse` cover further keys, as in a step of ring attention."""

    @property
    def needs_exact_delta(self) -> bool:
        """Whether each row's `sum(d_out * out)` must come from its weights, and not from `out`.

        The rounding of `out` costs about as much as plain maths does. But where a handful of rows
        decide the largest error, it breaks the accuracy rule in up to one call in ten. So it
        does for a captured tensor whose gradient sums most of a row, where the true terms cancel.
        """
        functions, rounds = self.forward.functions, self.forward.q.itemsize == 2
        learns = functions is not None and "captured_grad" in functions.program.features
        return (self.forward.has_few_rows or (learns and rounds)) and self.has_all_keys

    @property
    def needs_lse_remainder(self) -> bool:
        """Whether a row with a large LSE must have its weights added up again, and divided by that.

        A score function often hides with a number such as -1e9. In a row that it hides wholly, the
        LSE is then too coarse to hold the number of keys.
        """
        functions = self.forward.functions
        return functions is not None and functions.program.score is not None and self.has_all_keys


@dataclass(kw_only=True, slots=True)
class Gradients:
    """Each has the shape and dtype of its input in the `ForwardCall`."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    captured: tuple[Tensor | None, ...] = ()
    """One for each of the functions' tensors, or None where the program needs no gradient. These
    are contiguous sums in float32 or float64, whatever the tensor's dtype."""
