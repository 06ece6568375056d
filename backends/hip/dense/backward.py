"""Launches the backward pass, fused or split."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from attnkit.backends.hip.building import compile_unspilled, folded_grid
from attnkit.backends.hip.chips import ELEMENTS
from attnkit.backends.hip.dense.denormals import amplify, flushes_denormals
from attnkit.backends.hip.dense.kernel import TiledKernel, attention_arguments
from attnkit.backends.hip.dense.tensors import as_rows, as_strided, deliver, readable, writable
from attnkit.backends.hip.dense.tiling import Tiling, stored_dims
from attnkit.backends.hip.dense.variants import tilings
from attnkit.backends.hip.launch import Launcher
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients
from attnkit.dispatch.problem import Problem

_ROWS_PER_WORKGROUP = 64  # of row_terms.hip


def head_copies(group: int, workgroups: int, units: int) -> int:
    """Among how many workgroups to divide a KV head's query heads, so that no unit stays idle."""
    divisors = (copies for copies in range(1, group) if group % copies == 0)
    return next((copies for copies in divisors if copies * workgroups >= units), group)


class Backward:
    def __init__(self, problem: Problem, knobs: Knobs) -> None:
        self._problem, self._block_n = problem, int(knobs["block_n"])
        self._head_dim, self._value_dim = stored_dims(problem)
        self._keys, *rest = (TiledKernel(tiling, knobs) for tiling in tilings(problem, knobs))
        self._queries = rest[0] if rest else None
        device, defines = problem.device, {"ELEMENT": ELEMENTS[problem.dtype]}
        code = compile_unspilled("hip/dense/row_terms.hip", device.arch, defines, range(1, 2))
        self._row_terms = Launcher(code, device)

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

    def __call__(self, call: BackwardCall) -> Gradients:
        call, undo = amplify(call) if flushes_denormals(self._problem) else (call, None)
        forward, shared = call.forward, self._shared_arguments(call) | {"undo": undo}
        if call.needs_exact_delta:
            exact = as_rows(call.lse.new_empty(call.lse.shape))
            self._deltas(forward, shared | {"d_q": as_rows(None), "exact_delta": exact})
            shared["delta"] = exact
        d_q = torch.empty_like(forward.q)
        sums = d_mask = None
        if self._queries is None:
            sums = d_q.new_zeros((*d_q.shape[:3], self._head_dim), dtype=torch.float32)
        if forward.mask is not None and "mask_grad" in self._problem.features:
            d_mask = forward.mask.new_zeros(forward.mask.shape, dtype=torch.float32)
        atomics = {"d_q_sums": as_rows(sums), "d_mask": as_strided(d_mask)}
        d_k, d_v = self._run_keys(forward, shared | atomics)
        if self._queries is not None:
            queries = writable(d_q, self._head_dim)
            self._queries(forward, shared | {"d_q": as_rows(queries), "exact_delta": as_rows(None)})
            deliver(queries, d_q)
        elif sums is not None:
            factor = forward.scale if undo is None else forward.scale * undo
            torch.mul(sums[..., : d_q.shape[3]], factor, out=d_q)
        if forward.mask is not None and d_mask is not None:
            d_mask = d_mask.to(forward.mask.dtype)
        return Gradients(q=d_q, k=d_k, v=d_v, mask=d_mask)

    def _run_keys(self, call: ForwardCall, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
        batch, kv_heads, length, _ = call.k.shape
        workgroups = batch * kv_heads * -(-length // self._block_n)
        copies = head_copies(arguments["group"], workgroups, self._problem.device.units)
        d_k, d_v = torch.empty_like(call.k), torch.empty_like(call.v)
        keys, values = writable(d_k, self._head_dim, copies), writable(d_v, self._value_dim, copies)
        heads = {"kv_heads": kv_heads * copies, "group": arguments["group"] // copies}
        results = {"copies": copies, "d_k": as_rows(keys), "d_v": as_rows(values)}
        self._keys(call, arguments | heads | results)
        return deliver(keys, d_k), deliver(values, d_v)

    def _shared_arguments(self, call: BackwardCall) -> dict[str, Any]:
        """The fields of `Backward` in csrc/hip/dense/gradients.h, less `order` and `undo`."""
        d_out = readable(call.d_out, self._value_dim)
        shift, delta = self._find_row_terms(call, d_out)
        return attention_arguments(self._problem, call.forward) | {
            "d_out": as_rows(d_out),
            "shift": as_rows(shift),
            "delta": as_rows(delta),
            "dot_scale": call.forward.scale,
        }

    def _find_row_terms(self, call: BackwardCall, d_out: Tensor) -> tuple[Tensor, Tensor]:
        lse = call.lse
        shift, delta = lse.new_empty(lse.shape), lse.new_empty(lse.shape)
        arguments = {
            "out": as_rows(readable(call.out, self._value_dim)),
            "d_out": as_rows(d_out),
            "lse": lse,
            "d_lse": call.d_lse,
            "shift": shift,
            "delta": delta,
            "count": lse.numel(),
            "heads": lse.shape[1],
            "length": lse.shape[2],
            "channels": 0 if call.needs_exact_delta else self._value_dim,
        }
        self._row_terms(folded_grid(-(-lse.numel() // _ROWS_PER_WORKGROUP)), arguments)
        return shift, delta
