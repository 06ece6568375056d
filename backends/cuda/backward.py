"""Launches the backward: row terms, one to three passes, and the fused form's rounding of dQ."""

import math

import torch
from torch import Tensor

from attnkit.backends.cuda.arguments import (
    ROW_SCRATCH,
    STRUCTS,
    address,
    pack_mask,
    pack_rows,
    pack_scoring,
    pack_shape,
    tensor_map,
    tile_count,
)
from attnkit.backends.cuda.backward_passes import pass_shapes
from attnkit.backends.cuda.compiler import Program
from attnkit.backends.cuda.passes import Pass, padded_dims
from attnkit.backends.cuda.runtime import Function, Gpu, gpu_at
from attnkit.backends.cuda.structs import FLOAT, POINTER
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients
from attnkit.dispatch.problem import Problem
from attnkit.errors import KernelError

_ROW_TERM_BYTES = 8


class Backward:
    """The backward kernels for one kind of problem."""

    def __init__(self, problem: Problem, knobs: Knobs) -> None:
        shapes = pass_shapes(problem, knobs)
        if shapes is None:
            raise KernelError(f"cuda has no backward variant {dict(knobs)}")
        features = problem.features
        head_dim, value_dim = padded_dims(problem)
        self._fused = shapes[0].fused
        self._mask_gradient = "mask_grad" in features
        self._sum_bytes = -(-head_dim // 64) * 64 * 4 * self._fused
        self._granule = math.lcm(*(s.tiling.streamed for s in shapes if s.tiling.owns_keys))
        self._base2 = not features.isdisjoint(("alibi", "float_mask", "nonpositive_scale"))
        self._passes = [
            Pass(
                problem,
                shape.tiling,
                paired=knobs["schedule"] == "paired",
                base2=self._base2,
                constants={
                    "score_gradient": shape.score_gradient,
                    "value_gradient": shape.value_gradient,
                    "mask_gradient": self._mask_gradient and shape is shapes[0],
                    "fused": shape.fused,
                    "staged_sums": shape.staged_sums,
                    "producer_registers": shape.producer_registers,
                },
            )
            for shape in shapes
        ]
        rows = Program(
            path="cuda/backward_rows.cu",
            dtype=problem.dtype,
            constants={
                "head_dim": head_dim,
                "value_dim": value_dim,
                "packed": "varlen" in features,
                "owns_keys": False,
            },
            structs=STRUCTS,
        )
        self._prepare = Function(rows, "attnkit_backward_prepare")
        self._finish = Function(rows, "attnkit_backward_finish")

    def __call__(self, backward: BackwardCall) -> Gradients:
        call = backward.forward
        q, k, v, mask = call.q, call.k, call.v, call.mask
        gpu = gpu_at(q.get_device())
        batch, heads, q_len, _ = q.shape
        granules = tile_count(call, q_len, self._granule)
        blocks = batch * heads * granules
        rows = blocks * self._granule
        memory = gpu.scratch(rows * (self._sum_bytes + _ROW_TERM_BYTES))
        scratch = ROW_SCRATCH.pack(
            memory.data_ptr() + rows * self._sum_bytes,
            memory.data_ptr() if self._fused else 0,
            granules * self._granule,
            self._granule,
        )
        shape, scale = pack_shape(call), FLOAT(call.scale)
        self._prepare.launch(
            gpu,
            blocks,
            4 * self._granule,
            shape,
            scratch,
            pack_rows(backward.out),
            pack_rows(backward.d_out),
            POINTER(backward.lse.data_ptr()),
            POINTER(address(backward.d_lse)),
        )

        shares = self._group_shares(gpu, call)
        d_q, d_k, d_v = _new_gradient(q, 1), _new_gradient(k, shares), _new_gradient(v, shares)
        d_mask = None
        if mask is not None and self._mask_gradient:
            d_mask = torch.zeros(mask.shape, dtype=torch.float32, device=mask.device)
        scoring = pack_scoring(call, self._base2)
        for run in self._passes:
            queries, keys = (q, backward.d_out), (k, v)
            own, streamed = (keys, queries) if run.tiling.owns_keys else (queries, keys)
            d_head = d_k if run.tiling.owns_keys else d_q
            mask_tiles, _scanned = run.scan_mask(gpu, mask)
            schedule = run.schedule(gpu, call, d_head.shape[1])
            order, _counter = schedule.start(gpu)
            run.function.launch(
                gpu,
                schedule.blocks,
                run.threads,
                *(tensor_map(gpu, x, run.tiling.own, run.packed) for x in own),
                *(tensor_map(gpu, x, run.tiling.streamed, run.packed) for x in streamed),
                shape,
                order,
                scoring,
                pack_mask(mask, call.mask_scale),
                pack_mask(d_mask),
                mask_tiles,
                scratch,
                pack_rows(d_head),
                pack_rows(d_v),
                scale,
            )
        if self._fused:
            threads = 2 * self._granule
            self._finish.launch(gpu, blocks, threads, shape, scratch, pack_rows(d_q), scale)
        return Gradients(
            q=d_q,
            k=_sum_shares(d_k, k),
            v=_sum_shares(d_v, v),
            mask=None if d_mask is None or mask is None else d_mask.to(mask.dtype),
        )

    def _group_shares(self, gpu: Gpu, call: ForwardCall) -> int:
        """Into how many shares to cut each group of query heads, so that no unit stays idle."""
        batch, kv_heads, kv_len, _ = call.k.shape
        group = call.q.shape[1] // kv_heads
        tiles = batch * kv_heads * -(-kv_len // self._passes[0].tiling.own)
        divisors = (shares for shares in range(1, group) if group % shares == 0)
        return next((shares for shares in divisors if tiles * shares >= 2 * gpu.units), group)


def _new_gradient(like: Tensor, shares: int) -> Tensor:
    if shares == 1:
        gradient = torch.empty_like(like)
        # For an expanded input torch may pick an order whose last axis is not contiguous.
        if gradient.stride(3) == 1:
            return gradient
    batch, heads, length, dim = like.shape
    return like.new_empty((batch, heads * shares, length, dim))


def _sum_shares(gradient: Tensor, like: Tensor) -> Tensor:
    if gradient.shape == like.shape:
        return gradient
    return torch.sum(gradient.unflatten(1, (like.shape[1], -1)), 2, out=torch.empty_like(like))
