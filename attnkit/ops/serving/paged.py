"""`paged_attention`."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import output_dtype
from attnkit.dispatch.layers import PolicyLike
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.serving_calls import PagedCall, SparseCall
from attnkit.errors import InputError
from attnkit.functions.program import Program
from attnkit.ops import checks
from attnkit.ops.checked import Checked, Values, alignment
from attnkit.ops.checks import FLOATS, FP8, Function, Scale, Window, bad
from attnkit.ops.folding import fold_options, fold_request_options
from attnkit.ops.functions import NO_FUNCTIONS, call_with_functions, with_functions
from attnkit.ops.op import names_of
from attnkit.ops.options import CAUSAL_BY_SEQUENCE, offsets_feed
from attnkit.ops.route import call
from attnkit.ops.serving import forms
from attnkit.ops.serving.op import Blank, ServingOp, merges
from attnkit.ops.serving.quantized import PAGE_SCALES, check_page_scales
from attnkit.ops.step import lse_of_no_keys

_CAPTURED = "a tensor that score_mod captures"
# Beside a `causal` tensor each range becomes 21 steps of a mask function, which may have 4,096.
_MOST_FOLDED_RANGES = 192


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    kv_starts: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    mask: Function | None = None,
    score_mod: Function | None = None,
    causal: bool | Tensor = True,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    alibi_sqrt: bool = False,
    sinks: Tensor | None = None,
    qq_bias: Tensor | None = None,
    prefix_ranges: Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    k_page_scales: Tensor | None = None,
    v_page_scales: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    policy: PolicyLike | None = None,
    knobs: Knobs | None = None,
) -> Any:
    """Attention of `q (B,Lq,H,D)` over a cache of pages `(P,page,Hk,D)`. It has no gradients.

    A sequence's queries are its last tokens. Returns `(B,Lq,H,Dv)`, or `(out, lse (B,H,Lq))` with
    `return_lse`. The options not listed here are those of `attention`; docs/serving.md has more.

    Args:
        block_table: `(B,n)`, each sequence's pages in order. Unused entries may hold anything.
        kv_lengths: `(B,)`, the slots that each sequence has filled, the new tokens included.
        cu_seqlens_q: `(B+1,)` offsets into packed `q (tokens,H,D)`. The LSE is then `(H,tokens)`.
        kv_starts: `(B,)`, each sequence's first slot. Positions count from it.
        max_seqlen_q, max_seqlen_k: upper bounds that only help the choice of kernel.
        mask: a function of `(b, h, p, j)`. A page that it hides from all queries may hold anything.
        causal: a flag, or a bool tensor `(B,)` with one for each sequence.
        alibi_sqrt: subtracts `slope * sqrt(p - j)` for `j <= p`, and nothing for later keys.
        qq_bias: `(n,n)` or `(B,n,n)`, added to the scores among the new tokens. `-inf` hides, and
            so does False in a bool tensor.
        prefix_ranges: `(B,r,2)` inclusive ranges of positions that see themselves whole.
        q_scale, k_scale, v_scale: with FP8 pages, numbers or tensors broadcastable to `(B,Hk)`.
        k_page_scales, v_page_scales: in place of those, float32 `(P,page,Hk)` with a scale for each
            cached token and head. The pages are then int8 or FP8.
        batch_invariant: requires a sequence's bits to be independent of the rest of the batch.
        out: a tensor to write the result to.
    """
    arguments = (
        q, k_pages, v_pages, block_table, kv_lengths, cu_seqlens_q, kv_starts, max_seqlen_q,
        max_seqlen_k, mask, None, None, None, False, causal, scale, window, softcap, alibi_slopes,
        alibi_sqrt, sinks, qq_bias, prefix_ranges, q_scale, k_scale, v_scale, k_page_scales,
        v_page_scales, batch_invariant, return_lse, out, backend, policy, knobs,
    )  # fmt: skip
    if score_mod is None and mask is None:
        return call(PAGED, arguments)
    return call_with_functions(PAGED, arguments, score_mod)


class _Paged(ServingOp):
    build, indices, reads = PagedCall, "kv_lengths", ("q", "k_pages", "v_pages", *PAGE_SCALES)
    own_options: ClassVar = {"causal": CAUSAL_BY_SEQUENCE}

    def flatten(self, named: dict[str, Any]) -> Values:
        return with_functions(self, super().flatten(NO_FUNCTIONS | named), named["score_mod"])

    def untracked(self, packed: Values) -> tuple[tuple[str, ...], Values]:
        text = packed[self.places["program"]]
        learned = _learned(text and Program.parse(text), packed[self.places["captured"]])
        return (_CAPTURED,) * len(learned) + self.names, learned + packed

    def check(self, values: Values) -> Checked:
        checked = Checked(self.places, values)
        given, fields, feeds = checked.given, checked.fields, checked.feeds
        q, packed = checks.check_tensor("q", given["q"], dtypes=FLOATS + FP8), values[5] is not None
        for name in ("q", "sinks"):
            if isinstance(given[name], Tensor):
                checks.check_no_grad(name, given[name])
        for tensor in _learned(given["program"], given["captured"]):
            checks.check_no_grad(_CAPTURED, tensor)
        checks.check_no_mask_tensor(given["mask"])
        if q.dim() != (3 if packed else 4):
            raise bad("q", q, "of shape (B, Lq, H, D), or (tokens, H, D) with cu_seqlens_q")
        k_pages, v_pages = forms.check_pages(given["k_pages"], given["v_pages"], q, None, None)
        (rows, heads, dim), (_, page_size, kv_heads, value_dim) = q.shape[-3:], v_pages.shape
        checks.check_heads(heads, kv_heads, "k_pages")
        checked.device, checked.dtype, checked.heads, checked.batch = (
            q.device,
            q.dtype,
            heads,
            len(q),
        )
        if packed:
            feeds["cu_seqlens_q"] = offsets_feed(checked, "cu_seqlens_q")
            checked.batch = len(given["cu_seqlens_q"]) - 1
        feeds["q"] = checked.feed("q", None if merges(q) else Tensor.contiguous, _as_tokens)
        checked.take("k_pages", "v_pages")
        check_page_scales(checked, k_pages, "q")
        forms.check_table(checked, page_size)
        checked.quantized = "k_pages", k_pages.dtype, (checked.batch, kv_heads)
        fields |= {"scale": dim**-0.5, "causal": False, "max_seqlen_q": rows}
        if given["causal"] is None:
            raise bad("causal", None, "True, False or a bool tensor (B,)")
        self.check_options(checked)
        if not packed:
            fields["max_seqlen_q"] = rows
        forms.check_results(checked, self.results(given), _as_tokens)
        checked.note(gqa=heads != kv_heads, value_dim=dim != value_dim, varlen=packed)
        checked.note_functions(trains=False)
        _fold(checked)
        return checked

    def problem(self, checked: Checked) -> Problem:
        q, (k_pages, v_pages) = checked.feeds["q"].of(checked.values), checked.values[1:3]
        _, page_size, kv_heads, value_dim = v_pages.shape
        lengths = checked.fields["max_seqlen_q"], checked.fields["max_seqlen_k"]
        sizes = checked.batch, checked.heads, kv_heads, *lengths, q.shape[2], value_dim, page_size
        return checked.problem("paged", k_pages.dtype, sizes, alignment(q, k_pages, v_pages))

    def results(self, given: dict[str, Any]) -> tuple[Blank, Blank]:
        return forms.attention_results(given, given["v_pages"].shape[-1], output_dtype(given["q"]))

    def no_work(self, given: dict[str, Any]) -> Callable[[Any], None] | None:
        has_work = all(given[name].numel() for name in ("q", "k_pages", "block_table"))
        return None if has_work else see_nothing


def _fold(checked: Checked) -> None:
    """Makes functions of the options that no kernel takes as they are."""
    ranges = checked.given["prefix_ranges"] if "causal" in checked.feeds else None
    count = 0 if ranges is None else ranges.shape[1]
    why = "Beside a causal tensor each range becomes part of the mask function"
    remedy = "Give fewer, or one causal flag for the whole batch"
    if count > _MOST_FOLDED_RANGES:
        raise InputError(
            f"prefix_ranges has {count} ranges for each sequence. {why}, "
            f"and at most {_MOST_FOLDED_RANGES} fit. {remedy}"
        )
    try:
        fold_request_options(checked)
        fold_options(checked)
    except InputError as error:
        if not count:
            raise
        raise InputError(f"{error}. {why}, and prefix_ranges has {count}. {remedy}") from None


def _learned(program: Program | None, captured: Any) -> tuple[Tensor, ...]:
    """The captured tensors on which the result depends differentiably."""
    return tuple(captured[slot] for slot in program.differentiable) if program else ()


def see_nothing(call: PagedCall) -> None:
    call.out.zero_()
    if call.lse is not None:
        lse_of_no_keys(call.lse, call.sinks, call.cu_seqlens_q)
    if isinstance(call, SparseCall) and call.max_scores is not None:
        lse_of_no_keys(call.max_scores, call.sinks, None)


def _as_tokens(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -3)


_NAMES = names_of(paged_attention).replace("score_mod", " ".join(NO_FUNCTIONS))
PAGED = _Paged("paged_attention", _NAMES, PagedCall, {"q": "k_pages"}, ("out",))
PAGED.define()
