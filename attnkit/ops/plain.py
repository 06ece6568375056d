"""Attention's weights in plain PyTorch, which has every derivative."""

import math

import torch
from torch import Tensor

from attnkit.backends.common.dropout import keep_mask
from attnkit.dispatch import faults
from attnkit.dispatch.calls import ForwardCall, output_dtype
from attnkit.functions.evaluate import evaluate
from attnkit.functions.nodes import FLOATS, TRUE, Node, apply, make, rewritten, where
from attnkit.functions.program import Functions
from attnkit.ops.numbers import draw_seed
from attnkit.ops.tracing import LIBRARY, is_intercepted

_COUNTS = make("counts", "bool")
"""A leaf that is True for the pairs that have a weight."""


def _kept(seed: Tensor, dropout_p: float, shape: list[int], sequence: int, row: int) -> Tensor:
    batch, heads, rows, keys = shape
    batches = range(sequence, sequence + batch)
    return keep_mask(seed, dropout_p, batches, heads, range(row, row + rows), range(keys))


# An operator keeps the hash from Inductor, in whose C++ its overflows would be undefined.
LIBRARY.define(
    "kept_weights(Tensor seed, float dropout_p, SymInt[] shape, int sequence, int row) -> Tensor"
)
LIBRARY.impl("kept_weights", _kept, "CompositeExplicitAutograd")
torch.library.register_fake(
    "attnkit::kept_weights",
    lambda seed, _, shape, *first: seed.new_empty(shape, dtype=torch.bool),
    lib=LIBRARY,
)


def plain_weights(call: ForwardCall, sequence: int = 0, row: int = 0) -> tuple[Tensor, Tensor]:
    """The weights and the LSE, in at least float32, of a call from this sequence and row on."""
    with torch.autocast(call.q.device.type, enabled=False):
        scores = _scores(call)
        if call.functions is not None:
            scores = _with_functions(call, call.functions, scores, sequence, row)
        batch, heads, rows, keys = scores.shape
        sinks = scores.new_full((heads,), -math.inf) if call.sinks is None else call.sinks
        scores = torch.cat([scores, sinks[:, None, None].expand(batch, heads, rows, 1)], 3)
        empty = scores.amax(3, keepdim=True) == -math.inf
        scores = scores.masked_fill(empty, 0)
        weights = scores.softmax(3)[..., :keys].masked_fill(empty, 0)
    if call.dropout_p:
        seed = draw_seed(weights.device) if call.seed is None else call.seed
        kept = torch.ops.attnkit.kept_weights(seed, call.dropout_p, weights.shape, sequence, row)
        weights = weights * kept / (1 - call.dropout_p)
    return weights, scores.logsumexp(3).masked_fill(empty.squeeze(3), -math.inf)


def _with_functions(
    call: ForwardCall, functions: Functions, scores: Tensor, sequence: int, row: int
) -> Tensor:
    program, (_, _, rows, keys) = functions.program, scores.shape
    b, h, i, j = (
        torch.arange(size, device=scores.device).view(-1, *[1] * (3 - axis))
        for axis, size in enumerate(scores.shape)
    )
    offset = keys - rows if call.q_offset is None else call.q_offset
    leaves = {"batch": b + sequence, "head": h, "row": i + row, "position": i + offset, "key": j}
    visible = scores != -math.inf
    if program.visible is not None:
        shown, inside = evaluate(functions, (program.visible, program.mask_inside), **leaves)
        if program.mask_inside is not TRUE:
            _report(faults.Entry.MASK_INDEX, visible & ~inside, row)
        visible = visible & shown
    if program.score is None:
        return scores.masked_fill(~visible, -math.inf)
    roots = program.score, program.score_inside
    new, inside = evaluate(functions, roots, score=scores.detach(), **leaves)
    counts = visible & (new != -math.inf)
    (new,) = evaluate(
        functions, rewritten(roots[:1], _gated), score=scores, counts=counts, **leaves
    )
    new = new.where(counts, -math.inf)
    if program.score_inside is TRUE:
        return new
    _report(faults.Entry.SCORE_INDEX, visible & ~inside, row)
    return new.masked_fill(visible & ~inside, math.nan)


def _gated(node: Node) -> Node:
    """Stops the gradient of pairs that have no weight, where the function's may be NaN."""
    is_input = node.op in ("score", "load") and node.dtype in FLOATS
    return where(_COUNTS, node, apply("detach", node)) if is_input else node


def _report(entry: faults.Entry, bad: Tensor, first_row: int) -> None:
    """Reports a function's bad index for `attention_weights`.

    A tracer or a transform cannot raise on data, so there the row is only NaN.
    """
    if is_intercepted() or not bad.numel() or bad.is_meta:
        return
    found, place = bad.flatten(0, 1).any(0).flatten().max(0)
    word = faults.encode(entry, place // bad.shape[3] + first_row, place % bad.shape[3]) * found
    note = faults.note_on(bad.device)
    note.report("attention", word)
    if faults.checks_now(bad):
        note.raise_for_this_call()


def _scores(call: ForwardCall) -> Tensor:
    wide = torch.promote_types(output_dtype(call.q), torch.float32)
    q, k = call.q.to(wide), call.k.to(wide)
    if call.q_scale is not None and call.k_scale is not None:
        k = k * (call.q_scale * call.k_scale)[:, :, None, None]
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * call.scale
    if call.softcap is not None:
        scores = (scores / call.softcap).tanh() * call.softcap

    rows, keys = scores.shape[2:]
    offset = keys - rows if call.q_offset is None else call.q_offset
    steps = torch.arange(keys, device=q.device) - torch.arange(rows, device=q.device)[:, None]
    if call.alibi_slopes is not None:
        distance = (steps.to(wide) - float(offset)).abs()
        scores = scores - call.alibi_slopes[:, :, None, None] * distance
    if (mask := call.mask) is not None:
        hidden = ~mask if mask.dtype == torch.bool else None
        if hidden is None:
            exact = mask.to(torch.promote_types(mask.dtype, wide))
            hidden = (mask <= torch.finfo(mask.dtype).min) | (exact < -1e8)
            factor = 1.0 if call.mask_scale is None else call.mask_scale[:, None, None]
            scores = scores + exact.to(wide) * factor
        scores = scores.masked_fill(hidden, -math.inf)
    right = 0 if call.causal else call.right
    if right is not None:
        scores = scores.masked_fill(steps > max(min(offset + right, keys), -rows), -math.inf)
    if call.left is not None:
        scores = scores.masked_fill(steps < max(min(offset - call.left, keys), -rows), -math.inf)
    return scores
