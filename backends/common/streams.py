"""The `stream_k` schedule for dense calls, which runs them on a backend's paged kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from attnkit.backends.common.op_table import TableBackend
from attnkit.dispatch.backend import Kernel, Knobs
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.serving_calls import PagedCall
from attnkit.runtime import PreparingKernel, Recorder

# ALiBi is not among them: the paged kernels measure its distances from the bottom-right diagonal.
_FEATURES = {
    *("causal", "window", "q_offset", "nonpositive_scale", "softcap", "sinks", "gqa"),
    *("value_dim", "lse", "scales", "grad", "deterministic"),
}


@dataclass(kw_only=True, slots=True)
class WholePages(PagedCall):
    """Sequence `b` is the first `length` keys of page `b`. The table and lengths are unwritten."""

    length: int


def _paged_problem(problem: Problem) -> Problem:
    return replace(problem, op="paged", features=problem.features - {"q_offset", "grad"})


def _paged_call(call: ForwardCall, q: Tensor, out: Tensor, lse: Tensor | None) -> WholePages:
    """The dense call as a paged one, with the window shifted to the bottom-right diagonal."""
    batch, _, q_len, _ = call.q.shape
    length = call.k.shape[2]
    offset = length - q_len if call.q_offset is None else call.q_offset
    left, right = call.left, 0 if call.causal else call.right
    if right is not None:
        length = max(min(length, offset + q_len + right), 0)
    shift = offset - (length - q_len)
    return WholePages(
        q=q,
        k_pages=call.k.transpose(1, 2),
        v_pages=call.v.transpose(1, 2),
        block_table=out.new_empty((batch, 1), dtype=torch.int32),
        kv_lengths=out.new_empty(batch, dtype=torch.int32),
        length=length,
        out=out.flatten(0, 1),
        lse=lse,
        max_seqlen_q=q_len,
        max_seqlen_k=max(length, 1),
        scale=call.scale,
        causal=False,
        left=None if left is None else left - shift,
        right=None if right is None else max(right + shift, 0),
        softcap=call.softcap,
        sinks=call.sinks,
        q_scale=call.q_scale,
        k_scale=call.k_scale,
        v_scale=call.v_scale,
    )


class _Streamed(PreparingKernel):
    """A dense forward pass on a paged kernel that takes `WholePages`."""

    def __init__(self, paged: PreparingKernel) -> None:
        self._paged = paged

    def takes_growing_keys(self, call: ForwardCall) -> bool:
        # Another diagonal would move the window with each length.
        return call.q_offset is None and self._paged.takes_growing_keys(call)

    def record(self, steps: Recorder, call: ForwardCall) -> tuple[Tensor, Tensor | None]:
        out = steps.allocate(call.new_output())
        lse = steps.allocate(call.new_lse()) if call.needs_lse else None
        by_token = written = out.transpose(1, 2)
        if not by_token.is_contiguous():
            written = steps.empty(by_token.shape, out.dtype)
        q = steps.flattened(call.q.transpose(1, 2))
        self._paged.record(steps, _paged_call(call, q, written, lse))
        if written is not by_token:
            steps.python(Tensor.copy_, by_token, written)
        return out, lse


def _tile(knobs: Knobs) -> Mapping[str, object]:
    return {knob: value for knob, value in knobs.items() if knob != "schedule"}


class StreamingBackend(TableBackend):
    """A table whose `paged` op has a `stream_k` schedule, and lends it to `forward`."""

    def variants(self, problem: Problem) -> Sequence[Knobs]:
        own = super().variants(problem)
        if problem.op != "forward" or not own or not problem.features <= _FEATURES:
            return own
        paged = _paged_problem(problem)
        if self.capabilities["paged"].refusals(paged):
            return own
        # Only the dense kernel's own tiles, and shorter ones, are offered. Otherwise asking for a
        # tile that it lacks would switch the schedule to `stream_k`.
        tiles, fewest_rows = list(map(_tile, own)), min(int(knobs["block_m"]) for knobs in own)
        streams = (
            knobs
            for knobs in super().variants(paged)
            if knobs["schedule"] == "stream_k"
            and (_tile(knobs) in tiles or int(knobs["block_m"]) < fewest_rows)
        )
        return [*own, *streams]

    def kernel(self, problem: Problem, knobs: Knobs) -> Kernel:
        if problem.op != "forward" or knobs.get("schedule") != "stream_k":
            return super().kernel(problem, knobs)
        paged = _paged_problem(problem)
        kernel = super().kernel(paged, {**self.open_knobs(paged), **knobs})
        return _Streamed(cast(PreparingKernel, kernel))
