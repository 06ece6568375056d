"""Compiles all that a kernel can launch before its first call, by rehearsing calls on no device."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from attnkit.backends.triton.launch import Rehearsal
from attnkit.dispatch import serving_samples
from attnkit.dispatch.calls import BackwardCall, ForwardCall
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.samples import Sampler, forward_call
from attnkit.runtime import PreparingKernel

# Batch, queries and keys. Few queries bring merges and exact deltas, many widen FP8 keys, and a
# long batch has its offsets checked apart. Odd lengths give a mask rows that are not aligned.
_SIZES = ((1, 1, 1024), (1, 1, 1027), (1, 512, 16), (1, 512, 19), (512, 1, 16), (512, 1, 19))
_LARGEST_PAGE = 512


class _Unwritten(Sampler):
    """Only the tensors' forms matter, and memory that is never touched costs nothing."""

    def normal(self, dtype: torch.dtype, *shape: int, spread: float = 1) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def compile_ahead(kernel: PreparingKernel, problem: Problem) -> None:
    """Compiles side by side what the kernel may need for such problems of any lengths."""
    compiles = {}
    for call in _calls(problem):
        steps = Rehearsal(call, problem.device)
        kernel.record(steps, steps.call)
        compiles.update(steps.compiles)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda build: build(), compiles.values()))


def _calls(problem: Problem) -> Iterator[Any]:
    """Sample calls of the problem, with each usual form of what the problem leaves open."""
    one_size = problem.op in ("append", "mla_preprocess", "merge")
    for batch, q_len, kv_len in _SIZES[:1] if one_size else _SIZES:
        page_size = min(problem.page_size, _LARGEST_PAGE)
        sized = replace(problem, batch=batch, q_len=q_len, kv_len=kv_len, page_size=page_size)
        draw = _Unwritten(sized, torch.device("cpu"))
        if problem.op == "forward":
            yield from _with_masks(forward_call(draw))
        elif problem.op == "backward":
            for forward in _with_masks(forward_call(draw)):
                yield from _backward_calls(forward, draw)
        elif problem.op == "mla_decode":
            yield serving_samples.mla_decode_call(draw)
        elif problem.op == "merge":
            yield serving_samples.merge_call(draw)
        elif problem.op == "append":
            yield from _with_usual_dtypes(serving_samples.append_call(draw), draw)
        elif problem.op == "mla_preprocess":
            yield from _with_usual_dtypes(serving_samples.mla_preprocess_call(draw), draw)
        else:
            yield serving_samples.paged_call(draw)


def _with_masks(call: ForwardCall) -> Iterator[ForwardCall]:
    yield call
    if call.mask is not None:
        yield replace(
            call, mask=call.mask.new_empty(len(call.mask), call.q.shape[1], *call.mask.shape[2:])
        )


def _backward_calls(forward: ForwardCall, draw: Sampler) -> Iterator[BackwardCall]:
    out, lse = forward.new_output(), forward.new_lse()
    for d_lse in (None, lse)[: 1 + draw.has("lse")]:
        yield BackwardCall(
            forward=forward,
            out=out,
            lse=lse,
            d_out=out,
            d_lse=d_lse,
            needs_mask_grad=draw.has("mask_grad"),
        )


def _with_usual_dtypes(call: Any, draw: Sampler) -> Iterator[Any]:
    for slots, angles in product((torch.int32, torch.int64), (torch.float32, draw.dtype)):
        table = None if call.cos is None else call.cos.to(angles)
        yield replace(call, slots=call.slots.to(slots), cos=table, sin=table)
