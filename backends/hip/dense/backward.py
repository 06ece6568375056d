"""Launches the backward pass, fused or split."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from attnkit.backends.common.captured import new_gradients
from attnkit.backends.common.sizes import ceil_div
from attnkit.backends.hip.building import folded_grid, small_kernel
from attnkit.backends.hip.chips import ELEMENTS
from attnkit.backends.hip.dense.kernel import TiledKernel, attention_arguments, readable_inputs
from attnkit.backends.hip.dense.preprocess import Preprocess
from attnkit.backends.hip.dense.tensors import as_rows, as_strided, deliver, writable
from attnkit.backends.hip.dense.tiling import Tiling, stored_dims
from attnkit.backends.hip.dense.variants import tilings
from attnkit.backends.hip.launch import clear
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import BackwardCall, ForwardCall
from attnkit.dispatch.problem import Problem
from attnkit.runtime import PreparingKernel, Recorder

_FINISHED_ROWS = 16  # by one workgroup of backward_postprocess.hip
_NO_QUERY_RESULTS = dict.fromkeys(("d_q", "exact_delta", "exact_shift"), as_rows(None)) | {
    "sinks": None
}


def head_copies(group: int, workgroups: int, units: int) -> int:
    """Among how many workgroups to divide a KV head's query heads, so that no unit stays idle."""
    divisors = (copies for copies in range(1, group) if group % copies == 0)
    return next((copies for copies in divisors if copies * workgroups >= units), group)


class Backward(PreparingKernel):
    takes_int_seed = True

    def __init__(self, problem: Problem, knobs: Knobs) -> None:
        self._problem, self._block_n = problem, int(knobs["block_n"])
        self._head_dim, self._value_dim = stored_dims(problem)
        self._keys, *rest = (TiledKernel(tiling, knobs) for tiling in tilings(problem, knobs))
        self._queries = rest[0] if rest else None
        self._preprocess = Preprocess(problem)
        entry, element = "hip/dense/backward_postprocess.hip", ELEMENTS[problem.dtype]
        self._postprocess = small_kernel(problem.device, entry, ELEMENT=element)

    @cached_property
    def _deltas(self) -> TiledKernel:
        tiling = Tiling(
            problem=self._problem,
            role="backward_queries",
            held=64,
            streamed=32,
            prefetch=False,
            deltas=True,
        )
        return TiledKernel(tiling, {"schedule": "tiles"})

    def record(self, steps: Recorder, call: BackwardCall) -> tuple[Tensor | None, ...]:
        forward = call.forward
        results = [steps.empty_like(x) for x in (forward.q, forward.k, forward.v)]
        dims = self._head_dim, self._head_dim, self._value_dim
        written = [writable(steps, x, dim) for x, dim in zip(results, dims, strict=True)]
        d_q, d_k, d_v = written
        sums = None if self._queries else steps.empty(d_q.shape, torch.float32)
        d_captured = new_gradients(steps, forward.functions)
        shared = self._shared_arguments(steps, call, sums, d_captured)
        mask = forward.mask if "mask_grad" in self._problem.features else None
        d_mask = None if mask is None else steps.empty(mask.shape, torch.float32)
        for gradient in (d_mask, *d_captured):
            if gradient is not None and gradient.numel():
                clear(steps, self._problem.device, gradient)

        atomics = {"d_q_sums": as_rows(sums), "d_mask": as_strided(d_mask)}
        unfinished = self._run_keys(steps, forward, shared | atomics, d_k, d_v)
        if self._queries:
            self._queries(steps, forward, shared | _NO_QUERY_RESULTS | {"d_q": as_rows(d_q)})
        elif sums is not None:
            unfinished.append((sums, d_q))
        if unfinished:
            self._finish(steps, unfinished, shared)
        for source, result in zip(written, results, strict=True):
            deliver(steps, source, result)
        if mask is not None and mask.dtype != torch.float32:
            d_mask, wide = steps.empty(mask.shape, mask.dtype), d_mask
            steps.python(Tensor.copy_, d_mask, wide)
        return *results, d_mask, *d_captured

    def _shared_arguments(
        self,
        steps: Recorder,
        call: BackwardCall,
        d_q_sums: Tensor | None,
        d_captured: list[Tensor | None],
    ) -> dict[str, Any]:
        """The fields of `Backward` in csrc/hip/dense/gradients.h, less `order`."""
        inputs = readable_inputs(steps, self._problem, call.forward)
        shared = attention_arguments(steps, self._problem, call.forward, inputs, d_captured)
        shared |= self._preprocess(steps, call, inputs, d_q_sums)
        results: dict[str, Any] = {}
        delta = shared["delta"]
        if call.needs_exact_delta:
            delta = results["exact_delta"] = as_rows(steps.empty(call.lse.shape, torch.float32))
        if call.needs_lse_remainder:
            results |= {"exact_shift": shared["shift"], "sinks": call.forward.sinks}
        if results:
            self._deltas(steps, call.forward, shared | _NO_QUERY_RESULTS | results)
        return shared | {"delta": delta}

    def _run_keys(
        self, steps: Recorder, call: ForwardCall, arguments: dict[str, Any], *results: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        """Returns the parts that are still to be added up, each with its result."""
        batch, kv_heads, length, _ = call.k.shape
        workgroups = batch * kv_heads * ceil_div(length, self._block_n)
        copies = head_copies(arguments["group"], workgroups, self._problem.device.units)
        d_k, d_v = (
            steps.empty((batch, kv_heads * copies, *x.shape[2:]), x.dtype) if copies > 1 else x
            for x in results
        )
        heads = {"kv_heads": kv_heads * copies, "group": arguments["group"] // copies}
        outputs = {"copies": copies, "d_k": as_rows(d_k), "d_v": as_rows(d_v)}
        self._keys(steps, call, arguments | heads | outputs)
        return list(zip((d_k, d_v), results, strict=True)) if copies > 1 else []

    def _finish(
        self, steps: Recorder, pairs: list[tuple[Tensor, Tensor]], shared: dict[str, Any]
    ) -> None:
        gradients, workgroups = [], 0
        for source, result in pairs:
            batch, heads, length, channels = result.shape
            sources = (source, None) if source.dtype == torch.float32 else (None, source)
            sizes = batch, heads, length, channels // 4, source.shape[1] // heads
            gradients.append((*sources, as_rows(result), *sizes))
            workgroups = max(workgroups, batch * heads * ceil_div(length, _FINISHED_ROWS))
        # The array has three entries, of which the grid reaches only the real ones.
        arguments = {name: shared[name] for name in ("dot_scale", "denormal_guard")}
        arguments["gradients"] = (gradients * 3)[:3]
        self._postprocess(steps, (*folded_grid(workgroups), len(pairs)), arguments)
