"""The checked arguments that a serving kernel receives.

Kernels write into the call's tensors and return nothing. No tensor is empty, but for the rope part
of an MLA decode. `Backend.checks_indices` says who looks for bad tables, lengths, offsets and
slots. A page in which no query sees a key may hold anything, NaN too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from attnkit.dispatch.calls import window_reach
from attnkit.dispatch.mla_weights import MlaWeights
from attnkit.functions.program import Functions


@dataclass(kw_only=True, slots=True)
class PagedCall:
    """Attention over a paged cache. Queries are always packed; positions are bottom-right.

    Key 0 is the slot at `kv_starts`. Rows that `cu_seqlens_q` leaves out are already filled in,
    unless the kernel sets `fills_padding` and writes their zeros and `-inf` itself.
    For float64 queries, `lse`, `sinks` and `qq_bias` are float64.
    """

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
    """Contiguous float32 `(n, n)`. Nothing is added for a row or a new key from `n` on."""
    prefix_ranges: Tensor | None = None
    """Contiguous int32 `(B, r, 2)`."""
    functions: Functions | None = None
    """With a score function there is no softcap, ALiBi or `qq_bias`."""
    q_scale: Tensor | None = None
    """float32 `(B, Hk)`, with any strides. The three scales are all given or all None."""
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    k_page_scales: Tensor | None = None
    """float32 `(P, page, Hk, 1)`, with any strides. The two are both given or both None."""
    v_page_scales: Tensor | None = None

    @property
    def reach(self) -> tuple[int, int]:
        """Causality and window as one `(left, right)` pair."""
        return window_reach(self.causal, self.left, self.right)

    @property
    def capacity(self) -> int:
        """The most keys that a row of the table can stand for."""
        return self.block_table.shape[1] * self.k_pages.shape[1]


@dataclass(kw_only=True, slots=True)
class SparseCall(PagedCall):
    """The table's entries are slots and not pages, and a negative one is skipped.

    Every sequence has one query, which sees the first `kv_lengths` entries of its row.
    """

    max_scores: Tensor | None = None
    """To be filled like `lse`, with each row's largest score, or its sink if that is larger."""

    @property
    def capacity(self) -> int:
        return self.block_table.shape[1]


@dataclass(kw_only=True, slots=True)
class MlaDecodeCall:
    """Decode over a latent cache. The values are the first `value_dim` channels of the keys."""

    q_latent: Tensor
    """`(B, Lq, H, value_dim)`, or `(1, tokens, H, value_dim)` if packed. A joint query or cache
    arrives as two views."""
    q_rope: Tensor
    latent_pages: Tensor
    """`(P, page, Hk, value_dim)`."""
    rope_pages: Tensor
    latent_scales: Tensor | None = None
    """For a packed cache. It and the two pools are then that cache's `packed_caches.Parts`."""
    block_table: Tensor
    """As in `PagedCall`, like the other fields that it has."""
    kv_lengths: Tensor
    out: Tensor
    """Shaped like `q_latent`, and laid out as in `PagedCall`: its first two axes merge into one."""
    lse: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    max_seqlen_q: int = 0
    """A hint that counts only beside `cu_seqlens_q`."""
    max_seqlen_k: int
    scale: float
    causal: bool = True
    left: int | None = None
    right: int | None = None
    sinks: Tensor | None = None
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    """It is the values' too."""
    sparse: bool = False
    """With `indices`. Each token is then a sequence of its own, as in `SparseCall`."""
    max_scores: Tensor | None = None

    def latent_part(
        self, flattened: Callable[[Tensor], Tensor] = lambda q: q.flatten(0, 1)
    ) -> PagedCall:
        """The same call as paged attention, less the rope part's term in the scores."""
        rows = self.out.shape[1] if self.cu_seqlens_q is None else self.max_seqlen_q
        kind: Callable[..., PagedCall] = PagedCall
        if self.sparse:
            kind, rows = partial(SparseCall, max_scores=self.max_scores), 1
        return kind(
            q=flattened(self.q_latent),
            k_pages=self.latent_pages,
            v_pages=self.latent_pages,
            k_page_scales=self.latent_scales,
            block_table=self.block_table,
            kv_lengths=self.kv_lengths,
            out=self.out.flatten(0, 1),
            lse=self.lse,
            cu_seqlens_q=self.cu_seqlens_q,
            max_seqlen_q=rows,
            max_seqlen_k=self.max_seqlen_k,
            scale=self.scale,
            causal=self.causal,
            left=self.left,
            right=self.right,
            sinks=self.sinks,
            q_scale=self.q_scale,
            k_scale=self.k_scale,
            v_scale=self.k_scale,
        )


@dataclass(kw_only=True, slots=True)
class AppendCall:
    """New keys and values on their way into a paged cache. Tensors have any strides."""

    k: Tensor
    """`(tokens, Hk, D)`."""
    v: Tensor | None
    """None, like `v_pages`, only with `keys_only`."""
    k_pages: Tensor
    """`(P, page, Hk, D)`."""
    v_pages: Tensor | None
    slots: Tensor
    """Contiguous int32 or int64 `(tokens,)`. Tokens may share a slot, which then holds any mix."""
    cos: Tensor | None = None
    """`(tokens, r / 2)` of any float dtype, like `sin`."""
    sin: Tensor | None = None
    interleaved: bool = False
    k_scale: Tensor | None = None
    """float32 `(tokens, Hk)`. The two scales are both given or both None."""
    v_scale: Tensor | None = None
    k_page_scales: Tensor | None = None
    """`(P, page, Hk, groups)`, to be written: a scale for each of that many groups of channels.

    With `page_scales` there is one group. A packed cache arrives as its `packed_caches.Parts`: `k`
    goes to the codes, with scales that are powers of two, and `v` has the rest of each key.
    """
    v_page_scales: Tensor | None = None


@dataclass(kw_only=True, slots=True)
class MlaPreprocessCall:
    """From hidden states to absorbed queries and cached latent keys. Tensors have any strides."""

    hidden: Tensor
    """`(T, hidden)`."""
    weights: MlaWeights
    """Its vectors are contiguous. `input_scale` and `input_offset` are both None, or both float32
    tensors of one element."""
    cos: Tensor
    """`(T, rope / 2)` of any float dtype, like `sin`."""
    sin: Tensor
    interleaved: bool = False
    slots: Tensor
    """Contiguous int32 or int64 `(T,)`."""
    latent_pages: Tensor
    """`(P, page, groups, width)`, in every layout: channel `c` is `[c // width, c % width]`."""
    rope_pages: Tensor
    q_latent: Tensor
    """The `(T, H, latent)` result, with a contiguous last axis, like `q_rope`."""
    q_rope: Tensor
    latent_scale: Tensor | None = None
    """One float32, given where `latent_pages` and `q_latent` are int8. With `scales` both pools
    are FP8, and store their parts divided by it."""
    q_latent_scale: Tensor | None = None
    """Contiguous float32 `(H,)`, given where `q_latent` is int8."""
    latent_scales: Tensor | None = None
    """For a packed cache, to be written as in `AppendCall`. It and the pools are the `Parts`."""
