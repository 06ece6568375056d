"""Ring attention: queries stay where they are, and keys and values travel round the ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from typing_extensions import Unpack

from attnkit.dispatch import layers
from attnkit.dispatch.calls import ForwardCall
from attnkit.distributed.documents import Documents, Offsets, offsets_on, read_documents
from attnkit.distributed.functions import Function, Origin, lowered
from attnkit.distributed.inputs import checked_shards
from attnkit.distributed.ranks import Ranks
from attnkit.distributed.schedule import Block, Schedule, busy_steps
from attnkit.distributed.shards import join
from attnkit.ops.checked import Values
from attnkit.ops.checks import bad, needs_gradient
from attnkit.ops.functions import with_functions
from attnkit.ops.library import DENSE
from attnkit.ops.merge import merge_attention
from attnkit.ops.numbers import draw_seed
from attnkit.ops.request import CAPTURED, DIFFERENTIABLE, PROGRAM, Options, changed, check_trainable
from attnkit.ops.step import keep_policies, lse_of_no_keys, sinks_gradient
from attnkit.ops.tracing import is_opaque

_LARGE_LSE = 4096


# The steps overlap with transfers, in an order that a compiler must not change.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Function | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
    balanced: bool = True,
    layout: str = "bhld",
    check: bool = True,
    cu_seqlens: Offsets | None = None,
    **options: Unpack[Options],
) -> Any:
    """This rank's shard of `attention` over the whole sequence, from shards as `shard` cuts them.

    Positions count in the whole sequence, also for the functions `mask` and `score_mod`.
    `check=False` skips the exchange which makes sure that all ranks agree on shapes and options.
    `cu_seqlens` gives the offsets of packed documents in the whole sequence, or a list of them for
    each row of the batch. Tokens before the first offset and from the last are padding, and give
    zeros.
    """
    ranks = Ranks.of(group)
    arguments: dict[str, Any] = {
        "q": q,
        "k": k,
        "v": v,
        "mask": mask,
        "balanced": balanced,
        "layout": layout,
        **options,
    }
    with ranks.agreeing("ring_attention", arguments, check):
        if mask is not None and not callable(mask):
            raise bad("mask", mask, "a function of (b, h, i, j); ulysses_attention takes a tensor")
        checked, call = checked_shards("ring_attention", (q, k, v), layout, balanced, options, mask)
        documents = arguments["cu_seqlens"] = read_documents(cu_seqlens, call, ranks.size)
        tensors = call.q, call.k, call.v, call.sinks
        grad = needs_gradient(*tensors) or bool(_learned(checked.values))
        if grad:
            check_trainable(call.q.dtype, call.skip_threshold is not None)
    call.token_major = layout == "blhd" or call.q.stride(1) < call.q.stride(2)
    # What every step is called with. Sinks count once, so they start the running LSE instead.
    shared = changed(checked.values, q=None, k=None, v=None, sinks=None, layout="bhld")
    shared = changed(shared, return_lse=True, grad=grad, drawn_seed=True)
    schedule = _schedule(call, ranks, balanced, documents)
    steps, inputs = busy_steps(schedule), [x if x is None else _own(x) for x in tensors]
    sources = [(ranks.rank - step) % ranks.size for step in steps]

    def go_round(score_mod: Function | None, baseline: Tensor | None) -> tuple[Tensor, Tensor]:
        part_of = partial(_Part, whole=call, shared=shared, mask=mask, score_mod=score_mod)
        parts = {each: [*map(part_of, schedule.blocks(ranks.rank, each))] for each in sources}
        # This includes the whole call's captured tensors, so that they get a gradient even on a
        # rank that has no work.
        found = [_learned(shared), *(part.learned for group in parts.values() for part in group)]
        learned = {id(x): x for group in found for x in group.values()}.values()
        return _ring(call, ranks, steps, parts, baseline, *inputs, *learned)

    score_mod = options.get("score_mod")
    out, lse = go_round(score_mod, None)
    if score_mod is not None:
        # A score function often hides with a number such as -1e9. The LSE of a row that it hides
        # wholly is too coarse to weigh the blocks by, so the scores are taken again, less that LSE.
        large = lse.detach().where(lse.isfinite() & (lse.abs() > _LARGE_LSE), 0)
        if (of_all_rows := join(ranks.all_gather(large), 2, balanced)).any():
            out, lse = go_round(lowered(score_mod, of_all_rows, schedule.shift), large)
    if layout == "blhd":
        out = out.transpose(1, 2)
    return (out, lse) if checked.given["return_lse"] else out


def _learned(values: Values) -> dict[int, Tensor]:
    """The tensors that a call's functions captured and give a gradient to, by their slots."""
    if values[PROGRAM] is None:
        return {}
    forms = enumerate(values[PROGRAM].tensors)
    return {slot: values[CAPTURED][slot] for slot, form in forms if form.needs_grad}


def _own(tensor: Tensor) -> Tensor:
    """The tensor, or a plain copy of a wrapper or a lazy view, which cannot be sent as it is."""
    if not is_opaque(tensor):
        return tensor
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    copy.copy_(tensor)
    return copy


class _Transfer:
    """Tensors on their way to the rank `hop` ahead, and others on their way here."""

    def __init__(self, tensors: Sequence[Tensor], ranks: Ranks, hop: int, tag: int = 0) -> None:
        self.received = list(tensors)
        self.pending: list[dist.Work] = []
        if hop == ranks.size or not tensors[0].numel():
            return
        self.received = [torch.empty_like(x) for x in tensors]
        operations = [
            dist.P2POp(op, x, group=ranks.group, tag=tag + index, group_peer=peer % ranks.size)
            for op, buffers, peer in [
                (dist.isend, tensors, ranks.rank + hop),
                (dist.irecv, self.received, ranks.rank - hop),
            ]
            for index, x in enumerate(buffers)
        ]
        self.pending = dist.batch_isend_irecv(operations)

    def wait(self) -> list[Tensor]:
        while self.pending:
            self.pending.pop().wait()
        return self.received


def _circulate(
    k: Tensor, v: Tensor, ranks: Ranks, steps: Sequence[int]
) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    """For each step: the rank that owns the keys, how many ranks they go on, the keys, the values.

    The next step's arrive while the caller works on these. Steps without work are jumped over. The
    last distance leads back to the owner, which is where the backward pass sends the gradients.
    """
    k, v = k.contiguous(), v.contiguous()
    for step, following in pairwise([*steps, ranks.size]):
        hop = following - step
        transfer = _Transfer((k, v), ranks, hop) if following < ranks.size else None
        yield (ranks.rank - step) % ranks.size, hop, k, v
        if transfer is not None:
            k, v = transfer.wait()


def _schedule(
    call: ForwardCall, ranks: Ranks, balanced: bool, documents: Documents | None
) -> Schedule:
    q_len, kv_len = call.q.shape[2], call.k.shape[2]
    left = math.inf if call.left is None else call.left
    right = 0 if call.causal else math.inf if call.right is None else call.right
    positional = min(left, right) < math.inf or call.alibi_slopes is not None
    positional |= call.functions is not None
    return Schedule(
        ranks=ranks.size,
        balanced=balanced,
        batch=len(call.q),
        q_len=q_len,
        kv_len=kv_len,
        shift=(kv_len - q_len) * ranks.size if call.q_offset is None else call.q_offset,
        reach=(left, right) if positional else None,
        documents=documents,
    )


def _origin(block: Block, device: torch.device) -> Origin:
    if isinstance(block.batch, slice):
        return Origin(batch=block.batch.start or 0, key=block.first_key)
    firsts = [block.first_key + offset for offset in block.offsets[:-1]]
    return Origin(offsets_on(device, [block.batch] * len(firsts)), key=offsets_on(device, firsts))


class _Part:
    """A block as a call: dense, or packed where it holds several documents."""

    def __init__(
        self,
        block: Block,
        whole: ForwardCall,
        shared: Values,
        mask: Function | None,
        score_mod: Function | None,
    ) -> None:
        device, self.block = whole.q.device, block
        own: dict[str, Any] = {"q_offset": block.q_offset}
        own["dropout_seed"] = draw_seed(device) if whole.dropout_p else None
        if whole.alibi_slopes is not None:
            own["alibi_slopes"] = whole.alibi_slopes.expand(len(whole.q), -1)[block.batch]
        if block.offsets:
            offsets = offsets_on(device, block.offsets)
            longest = max(end - start for start, end in pairwise(block.offsets))
            own |= {"layout": "packed", "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
            own |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
        self._values = changed(shared, **own)
        if whole.functions is not None:
            # Traced once for both passes, since what they capture may be rebound in between.
            origin = _origin(block, device)
            traceable = changed(self._values, q=whole.q, mask=origin.shifted(mask))
            self._values = changed(
                with_functions(DENSE, traceable, origin.shifted(score_mod)), q=None
            )
        self.learned = _learned(self._values)

    def rows(self, x: Tensor) -> Tensor:
        """The block's part of an LSE, or of a `(B, H, L, D)` tensor, as its call takes that."""
        return self._cut(x, self.block.rows)

    def keys(self, x: Tensor) -> Tensor:
        return self._cut(x, self.block.keys)

    def _cut(self, x: Tensor, tokens: slice) -> Tensor:
        part = x[self.block.batch, :, tokens]
        return part.transpose(0, 1) if self.block.offsets and x.dim() == 4 else part

    def arguments(self, q: Tensor, k: Tensor, v: Tensor) -> Values:
        return changed(self._values, q=self.rows(q), k=self.keys(k), v=self.keys(v))

    def absorb(self, out: Tensor, lse: Tensor, own_out: Tensor, own_lse: Tensor) -> None:
        out, lse, layout = self.rows(out), self.rows(lse), "thd" if self.block.offsets else "bhld"
        merged, merged_lse = merge_attention([out, own_out.to(out.dtype)], [lse, own_lse], layout)
        out.copy_(merged)
        lse.copy_(merged_lse)


class _Ring(torch.autograd.Function):
    """Keeps only this rank's own tensors: the backward pass sends the keys round again.

    `baseline` is what the parts' score function subtracts from each row's scores, if anything.
    """

    @staticmethod
    def forward(
        ctx: Any,
        whole: ForwardCall,
        ranks: Ranks,
        steps: Sequence[int],
        parts: dict[int, list[_Part]],
        baseline: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        *learned: Tensor,
    ) -> tuple[Tensor, Tensor]:
        lse = lse_of_no_keys(whole.new_lse(), sinks, None)
        lse = lse if baseline is None else lse - baseline
        out = torch.zeros_like(whole.new_output(), dtype=lse.dtype)
        ctx.steps, ctx.parts, ctx.learned_ids = steps, parts, [*map(id, learned)]
        for source, _, keys, values in _circulate(k, v, ranks, steps):
            for part in parts[source]:
                part.absorb(out, lse, *DENSE.through_operator(part.arguments(q, keys, values)))
        out = out.to(q.dtype)
        keep_policies(lse, layers.scoped.get())
        true_lse = lse if baseline is None else lse + baseline
        ctx.save_for_backward(q, k, v, sinks, out, lse, true_lse, *learned)
        ctx.ranks = ranks
        ctx.set_materialize_grads(False)
        return out, true_lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        q, k, v, sinks, out, lse, true_lse, *learned = ctx.saved_tensors
        zeros = (
            torch.zeros_like(x, dtype=torch.promote_types(x.dtype, lse.dtype)) for x in learned
        )
        d_learned = dict(zip(ctx.learned_ids, zeros, strict=True))
        d_out = torch.zeros_like(out) if d_out is None else d_out
        d_q = torch.zeros_like(q, dtype=lse.dtype)
        # The gradients of keys and values follow them one step behind, and end at their owner.
        sums: _Transfer | None = None
        for source, hop, keys, values in _circulate(k, v, ctx.ranks, ctx.steps):
            d_k, d_v = (torch.zeros_like(x, dtype=lse.dtype) for x in (keys, values))
            for part in ctx.parts[source]:
                pull = [x if x is None else part.rows(x) for x in (out, lse, d_out, d_lse)]
                found = DENSE.backward(part.arguments(q, keys, values), *pull, has_all_keys=False)
                part.rows(d_q).add_(found[0])
                part.keys(d_k).add_(found[1])
                part.keys(d_v).add_(found[2])
                for slot, tensor in part.learned.items():
                    d_learned[id(tensor)] += found[len(DIFFERENTIABLE) + slot]
            if sums is not None:
                for ours, theirs in zip((d_k, d_v), sums.wait(), strict=True):
                    ours += theirs
            sums = _Transfer((d_k, d_v), ctx.ranks, hop, tag=2)
        assert sums is not None
        d_k, d_v = sums.wait()
        d_sinks = None
        if sinks is not None:
            d_sinks = sinks_gradient(sinks, out, true_lse, d_out, d_lse, "bhld")
        d_inputs = d_q.to(q.dtype), d_k.to(k.dtype), d_v.to(v.dtype), d_sinks
        return *[None] * 5, *d_inputs, *map(Tensor.type_as, d_learned.values(), learned)


_ring: Callable[..., tuple[Tensor, Tensor]] = _Ring.apply
