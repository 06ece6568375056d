"""Brings an MLA decode to the form that the native kernels take: a rope part, and a block table."""

from dataclasses import replace

import torch
from torch import Tensor

from attnkit.dispatch.packed_caches import PACKED_FEATURES
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.serving_calls import MlaDecodeCall
from attnkit.runtime import Recorder

ROPE_DIM = 64
HEAD_DIMS = ((576, 512), (512, 512))
_WITH_GAPS = ("padded_pages", *PACKED_FEATURES)
FEATURES = (
    *("split_rope", "varlen", "window", "sinks", "scales", "latent_heads", "indices"),
    *_WITH_GAPS,
)


def lists_slots(problem: Problem) -> bool:
    """Whether `indices` lead into a pool that cannot be viewed as pages of one slot."""
    return "indices" in problem.features and not problem.features.isdisjoint(_WITH_GAPS)


def as_compiled(problem: Problem) -> Problem:
    """The problem of a call that has been through the functions below."""
    if problem.op != "mla_decode":
        return problem
    single_slots = "indices" in problem.features and not lists_slots(problem)
    page_size = 1 if single_slots else problem.page_size
    return replace(problem, head_dim=problem.value_dim + ROPE_DIM, page_size=page_size)


def with_zero_rope(call: MlaDecodeCall, zeros: Tensor) -> MlaDecodeCall:
    """Gives a call without a rope part one that adds nothing to the scores.

    The queries' rope part is `zeros`, which holds `ROPE_DIM` elements of their dtype. The keys' is
    a view of their own first channels. A packed cache keeps its bfloat16 channels, which it passes
    as the rope part anyway.
    """
    q_rope = zeros.view(call.q_latent.dtype).expand(*call.q_latent.shape[:3], ROPE_DIM)
    pages = call.rope_pages if call.rope_pages.shape[3] else call.latent_pages[..., :ROPE_DIM]
    return replace(call, q_rope=q_rope, rope_pages=pages)


def with_compact_table(steps: Recorder, problem: Problem, call: MlaDecodeCall) -> MlaDecodeCall:
    """The sparse call with one query for each sequence, and a table without negative slots.

    Unless `lists_slots` holds, that is an ordinary paged call whose pages have one slot each. The
    table and the lengths are only allocated here: csrc/common/slot_lists.h fills them.
    """
    call = replace(
        call,
        q_latent=steps.flattened(call.q_latent).unsqueeze(1),
        q_rope=steps.flattened(call.q_rope).unsqueeze(1),
        out=call.out.flatten(0, 1).unsqueeze(1),
        block_table=steps.empty(call.block_table.shape, torch.int32),
        kv_lengths=steps.empty(call.kv_lengths.shape, torch.int32),
    )
    if lists_slots(problem):
        return call
    return replace(
        call,
        latent_pages=call.latent_pages.flatten(0, 1).unsqueeze(1),
        rope_pages=call.rope_pages.flatten(0, 1).unsqueeze(1),
        sparse=False,
    )


def slot_lists(
    sparse: MlaDecodeCall, dense: MlaDecodeCall, note: Tensor
) -> dict[str, Tensor | int]:
    """The fields of `SlotLists`, in their order."""
    return {
        "slots": sparse.block_table,
        "counts": sparse.kv_lengths,
        "table": dense.block_table,
        "lengths": dense.kv_lengths,
        "note": note,
        "stride": sparse.block_table.stride(0),
        "tokens": sparse.block_table.shape[0],
        "topk": sparse.block_table.shape[1],
        "last_slot": min(dense.latent_pages.shape[:2].numel(), 2**31) - 1,
    }
