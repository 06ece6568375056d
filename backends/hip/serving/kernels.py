"""Launches the kernel over a paged cache and, where keys were split, the one that merges."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnkit.backends.common import latent
from attnkit.backends.common.scores import score_scale
from attnkit.backends.common.sizes import ceil_div
from attnkit.backends.hip.building import compile_unspilled, folded_grid, small_kernel
from attnkit.backends.hip.code_object import CodeObject
from attnkit.backends.hip.dense.tensors import as_table
from attnkit.backends.hip.functions import as_captured, hook_source
from attnkit.backends.hip.launch import Launcher, clear
from attnkit.backends.hip.merge import Merge, as_tokens, new_parts
from attnkit.backends.hip.offsets import as_offsets
from attnkit.backends.hip.serving.splits import Lengths, Splits, choose_splits
from attnkit.backends.hip.serving.tiling import PagedTiling
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.faults import note_on
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.serving_calls import MlaDecodeCall, PagedCall
from attnkit.errors import KernelError
from attnkit.runtime import PreparingKernel, Recorder

_MOST_POSITIONS = 2**28  # for 32-bit arithmetic beside an open window


def compile_paged(tiling: PagedTiling) -> CodeObject:
    problem = tiling.problem
    tokens = ceil_div(tiling.rows * problem.kv_heads, problem.heads)
    hook = hook_source(problem.program, bounds_for=(tokens, tiling.keys))
    return compile_unspilled(
        "hip/serving/paged.hip", problem.device, tiling.defines(), tiling.waves_per_simd, hook
    )


def _as_pool(pages: Tensor | None) -> tuple[Tensor | int | None, ...]:
    if pages is None:
        return None, 0, 0, 0
    return pages, *(stride * pages.itemsize for stride in pages.stride()[:3])


def _cache(call: PagedCall) -> dict[str, Any]:
    return {
        "first": _as_pool(call.k_pages),
        "second": _as_pool(call.v_pages),
        "first_scales": _as_pool(call.k_page_scales),
        "second_scales": _as_pool(call.v_page_scales),
        "table": call.block_table,
        "table_stride": call.block_table.stride(0),
        "lengths": call.kv_lengths,
        "starts": call.kv_starts,
        "pages": len(call.k_pages),
        "capacity": call.capacity,
    }


def _is_aligned(steps: Recorder, tensor: Tensor) -> bool:
    strides = (stride * tensor.itemsize for stride in tensor.stride()[:-1])
    return not any(step % 16 for step in (steps.misalignment(tensor), *strides))


class Paged(PreparingKernel):
    fills_padding = True

    def __init__(self, problem: Problem, knobs: Knobs) -> None:
        self._problem, self._knobs = problem, knobs
        self._tiling = PagedTiling.of(problem, knobs)
        self._attend = Launcher(compile_paged(self._tiling), problem.device)
        self._merge = Merge(problem)

    def record(self, steps: Recorder, call: PagedCall) -> tuple[()]:
        packed = call.cu_seqlens_q is not None
        axes = (1 if packed else call.kv_lengths.shape[0], -1)
        q, out = call.q.unflatten(0, axes), call.out.unflatten(0, axes)
        # Beside page scales they may be aligned to 4 bytes, which the kernel takes only of pages.
        read, written = (
            x if _is_aligned(steps, x) else steps.empty(x.shape, x.dtype) for x in (q, out)
        )
        if read is not q:
            steps.python(Tensor.copy_, read, q)
        self.launch(steps, call, read, None, written, note_on(steps.device).word("paged_attention"))
        if written is not out:
            steps.python(Tensor.copy_, out, written)
        return ()

    def launch(
        self,
        steps: Recorder,
        call: PagedCall,
        q: Tensor,
        q_rope: Tensor | None,
        out: Tensor,
        note: Tensor,
    ) -> None:
        """The queries and `out` are `(B, Lq, H, D)`, and stand in for the call's own."""
        problem, tiling, cache = self._problem, self._tiling, _cache(call)
        group, packed = problem.heads // problem.kv_heads, call.cu_seqlens_q is not None
        if max(cache["capacity"], q.shape[1]) > _MOST_POSITIONS or q.shape[1] * group >= 2**31:
            raise KernelError("hip takes at most 2**28 tokens, and slots in a row of the table")
        lengths = Lengths(
            sequences=call.kv_lengths.shape[0],
            tokens=q.shape[0] * q.shape[1],
            packed=packed,
            queries=call.max_seqlen_q,
            keys=call.max_seqlen_k,
            capacity=cache["capacity"],
        )
        splits = choose_splits(tiling, lengths, self._knobs)
        sides = (call.cu_seqlens_q, q.shape[1]), (None, 0)
        offsets = as_offsets(steps, problem.device, lengths.sequences, *sides, note)
        results = self._results(steps, call, out, splits, lengths)
        slots = _slots(lengths, tiling.rows, group)
        arguments = self._options(call) | {
            "batch": (offsets, problem.heads),
            "results": results,
            "cache": cache,
            "q": as_tokens(q),
            "q_rope": as_tokens(q_rope),
            "slots": slots,
            "kv_heads": problem.kv_heads,
            "least_tiles": splits.least_tiles,
            "captured": as_captured(steps, call.functions, note),
        }
        self._attend(steps, folded_grid(splits.most * slots * problem.kv_heads), arguments)
        if splits.most > 1:
            tokens = _slots(lengths, 1, 1)
            self._merge(steps, offsets, problem.heads, results, tokens, problem.value_dim)

    def _options(self, call: PagedCall) -> dict[str, Any]:
        ranges, bias, (left, right) = call.prefix_ranges, call.qq_bias, call.reach
        return {
            "left": left,
            "right": right,
            "ranges": ranges,
            "range_count": 0 if ranges is None else ranges.shape[1],
            "scale": score_scale(call.scale, call.softcap),
            "slopes": as_table(call.alibi_slopes),
            "q_scale": as_table(call.q_scale),
            "k_scale": as_table(call.k_scale),
            "v_scale": as_table(call.v_scale),
            "qq_bias": bias,
            "qq_size": 0 if bias is None else bias.shape[0],
        }

    def _results(
        self, steps: Recorder, call: PagedCall, out: Tensor, splits: Splits, lengths: Lengths
    ) -> dict[str, Any]:
        rows = splits.tokens(lengths) * self._problem.heads
        parts = new_parts(steps, rows, splits.most, out.shape[3])
        counts = steps.empty((rows,), torch.int32) if splits.most > 1 else None
        lse = None if call.lse is None else (call.lse[None] if lengths.packed else call.lse).mT
        return {
            "out": as_tokens(out),
            "lse": as_tokens(lse),
            "sinks": call.sinks,
            "parts": (*parts, counts, splits.most, splits.max_queries),
        }


def _slots(lengths: Lengths, tile: int, lines: int) -> int:
    """For `Batch::tile_in_slot`."""
    if lengths.packed:
        return lengths.tokens * lines // tile + lengths.sequences + 2
    return lengths.sequences * -(-lengths.queries * lines // tile)


class MlaDecode(PreparingKernel):
    """The same kernel, with the keys' two parts as its pools."""

    fills_padding = True

    def __init__(self, problem: Problem, knobs: Knobs) -> None:
        self._paged, self._problem = Paged(problem, knobs), problem
        if "indices" in problem.features:
            self._compact = small_kernel(problem.device, "hip/serving/compact_slots.hip")

    def record(self, steps: Recorder, call: MlaDecodeCall) -> tuple[()]:
        note = note_on(steps.device).word("mla_decode")
        if call.sparse:
            dense = latent.with_compact_table(steps, self._problem, call)
            self._compact(steps, folded_grid(len(dense.out)), latent.slot_lists(call, dense, note))
            # That launch reports the faults, which the next would misname.
            call, note = dense, steps.empty((1,), torch.int64)
        if not call.q_rope.shape[3]:
            zeros = steps.empty((latent.ROPE_DIM // 2,), torch.int32)
            clear(steps, self._problem.device, zeros)
            call = latent.with_zero_rope(call, zeros)
        paged = replace(call.latent_part(lambda q: q), v_pages=call.rope_pages)
        self._paged.launch(steps, paged, call.q_latent, call.q_rope, call.out, note)
        return ()
