"""The checked arguments that a serving kernel receives.

`paged` and `mla_decode` kernels write into the call's `out` and `lse` and return nothing. On a GPU
the values of tables, lengths and offsets are unchecked, so a kernel clamps what it reads from them.
"""

from dataclasses import dataclass

from torch import Tensor

from attnkit.dispatch.calls import window_reach


@dataclass(kw_only=True, slots=True)
class PagedCall:
    """Attention over a paged cache. Queries are always packed; positions are bottom-right."""

    q: Tensor
    """`(tokens, H, D)`."""
    k_pages: Tensor
    """`(P, page, Hk, D)`, with any strides."""
    v_pages: Tensor
    block_table: Tensor
    """int32 `(B, n)` with a contiguous last axis."""
    kv_lengths: Tensor
    """Contiguous int32 `(B,)`. So are `kv_starts` and, with one more entry, `cu_seqlens_q`."""
    out: Tensor
    """`(tokens, H, Dv)`, with a contiguous last axis and rows as aligned as the problem."""
    lse: Tensor | None = None
    """Contiguous float32: `(H, tokens)` with `cu_seqlens_q`, else `(B, H, Lq)`."""
    cu_seqlens_q: Tensor | None = None
    """None means that every sequence has `max_seqlen_q` queries."""
    kv_starts: Tensor | None = None
    max_seqlen_q: int
    """With `cu_seqlens_q` only a hint for speed, as `max_seqlen_k` always is."""
    max_seqlen_k: int
    scale: float
    causal: bool = True
    left: int | None = None
    right: int | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    """float32 `(B, H)`, with any strides."""
    alibi_sqrt: bool = False
    sinks: Tensor | None = None
    """Contiguous float32 `(H,)`."""
    qq_bias: Tensor | None = None
    """Contiguous float32 `(n, n)`."""
    prefix_ranges: Tensor | None = None
    """Contiguous int32 `(B, r, 2)`."""
    q_scale: Tensor | None = None
    """float32 `(B, Hk)`, with any strides. The three scales are all given or all None."""
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    @property
    def reach(self) -> tuple[int, int]:
        """Causality and window as one `(left, right)` pair."""
        return window_reach(self.causal, self.left, self.right)


@dataclass(kw_only=True, slots=True)
class MlaDecodeCall:
    """Decode over a latent cache. The values are the latent part of the keys."""

    q_latent: Tensor
    """`(B, Lq, H, value_dim)`. A joint query or cache arrives as two views."""
    q_rope: Tensor
    latent_pages: Tensor
    """`(P, page, 1, value_dim)`."""
    rope_pages: Tensor
    block_table: Tensor
    """As in `PagedCall`, like `kv_lengths`."""
    kv_lengths: Tensor
    out: Tensor
    """`(B, Lq, H, value_dim)`, with a contiguous last axis and rows as aligned as the problem."""
    lse: Tensor | None = None
    """Contiguous float32 `(B, H, Lq)`."""
    max_seqlen_k: int
    scale: float
    causal: bool = True
