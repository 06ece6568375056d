"""Launches the backward: row terms, one to four passes, and the fused form's rounding of dQ."""

import math
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.backends.cuda.arguments import (
    ROW_SCRATCH,
    ROWS,
    STRUCTS,
    TensorMaps,
    address,
    pack_mask,
    pack_scoring,
    pack_shape,
    row_layout,
    tile_count,
)
from attnkit.backends.cuda.backward_passes import PassShape, delta_shape, pass_shapes
from attnkit.backends.cuda.compiler import Program
from attnkit.backends.cuda.loads import group_shares
from attnkit.backends.cuda.passes import CHUNK, Pass, Schedule, padded_dims, slice_width
from attnkit.backends.cuda.runtime import Function, Gpu, gpu_at
from attnkit.backends.cuda.structs import FLOAT, INT, POINTER
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients
from attnkit.dispatch.problem import Problem
from attnkit.errors import KernelError

_ROW_TERM_BYTES = 8
_MOST_GEOMETRIES = 64


class _Geometry(NamedTuple):
    """What follows from a call's shapes and strides. Short steps would wait for it otherwise."""

    blocks: int
    rows_per_head: int
    shares: int
    """Into how many shares each group of query heads is cut."""
    layouts: list[tuple[int, ...]]
    """Of the output, its gradient, and those of q, k and v."""
    passes: list[tuple[Pass, list[bool], Schedule, list[TensorMaps]]]
    """With, for each slice's launch, whether it may overlap the launch before it."""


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
        self._sum_bytes = -(-head_dim // CHUNK) * CHUNK * 4 * self._fused
        self._granule = math.lcm(*(s.tiling.streamed for s in shapes if s.tiling.owns_keys))
        self._base2 = not features.isdisjoint(("alibi", "float_mask", "nonpositive_scale"))
        self._problem, self._paired = problem, knobs["schedule"] == "paired"
        self._passes = [
            (self._pass(shape, self._mask_gradient and shape is shapes[0]), shape.slices)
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
                "fused": self._fused,
            },
            structs=STRUCTS,
        )
        self._prepare = Function(rows, "attnkit_backward_prepare")
        self._finish = Function(rows, "attnkit_backward_finish")
        self._geometries: dict[Hashable, _Geometry] = {}

    def _pass(self, shape: PassShape, mask_gradient: bool) -> Pass:
        dims = padded_dims(self._problem)
        head_slice, value_slice = map(slice_width, dims)
        return Pass(
            self._problem,
            shape.tiling,
            dims,
            paired=self._paired,
            base2=self._base2,
            constants={
                "score_gradient": shape.score_gradient,
                "value_gradient": shape.value_gradient,
                "mask_gradient": mask_gradient,
                "fused": shape.fused,
                "deltas": shape.deltas,
                "head_slice": head_slice,
                "value_slice": value_slice,
                "staged_sums": shape.staged_sums,
                "producer_registers": shape.producer_registers,
            },
            widths=(head_slice, value_slice, CHUNK),
        )

    @cached_property
    def _delta_pass(self) -> Pass:
        return self._pass(delta_shape(self._problem), mask_gradient=False)

    def __call__(self, backward: BackwardCall) -> Gradients:
        call, out, d_out = backward.forward, backward.out, backward.d_out
        q, k, v, mask = call.q, call.k, call.v, call.mask
        gpu, offsets = gpu_at(q.get_device()), call.cu_seqlens_q
        key = (
            gpu, q.shape, k.shape, None if offsets is None else offsets.numel(),
            q.stride(), k.stride(), v.stride(), out.stride(), d_out.stride(), backward.has_all_keys,
        )  # fmt: skip
        geometry = self._geometries.get(key) or self._measure(key, gpu, backward)
        blocks, rows_per_head, shares, layouts, passes = geometry
        rows = blocks * self._granule
        memory = gpu.scratch(rows * (self._sum_bytes + _ROW_TERM_BYTES))
        sums = memory.data_ptr()
        scratch = ROW_SCRATCH.pack(
            sums + rows * self._sum_bytes, sums if self._fused else 0, rows_per_head, self._granule
        )
        d_q, d_k, d_v = _new_gradients(call, shares)
        out_rows, d_out_rows, d_q_rows, d_k_rows, d_v_rows = [
            ROWS.pack(tensor.data_ptr(), *layout)
            for tensor, layout in zip((out, d_out, d_q, d_k, d_v), layouts, strict=True)
        ]
        shape, scale, scoring = pack_shape(call), FLOAT(call.scale), pack_scoring(call, self._base2)
        lses = POINTER(backward.lse.data_ptr()), POINTER(address(backward.d_lse))
        threads = 4 * self._granule
        self._prepare.launch(gpu, blocks, threads, shape, scratch, out_rows, d_out_rows, *lses)

        d_mask = None
        if mask is not None and self._mask_gradient:
            d_mask = torch.zeros(mask.shape, dtype=torch.float32, device=mask.device)
        masks = pack_mask(mask, call.mask_scale), pack_mask(d_mask)
        q_at, d_out_at, k_at, v_at = q.data_ptr(), d_out.data_ptr(), k.data_ptr(), v.data_ptr()
        for run, overlaps, schedule, (q_maps, d_out_maps, k_maps, v_maps) in passes:
            queries, keys = (q_maps[q_at], d_out_maps[d_out_at]), (k_maps[k_at], v_maps[v_at])
            owns_keys = run.tiling.owns_keys
            mask_tiles, _scanned = run.scan_mask(gpu, mask)
            for index, overlap in enumerate(overlaps):
                order, _counter = schedule.start(gpu)
                run.function.launch(
                    gpu,
                    schedule.blocks,
                    run.threads,
                    *(keys + queries if owns_keys else queries + keys),
                    shape,
                    order,
                    scoring,
                    *masks,
                    mask_tiles,
                    scratch,
                    d_k_rows if owns_keys else d_q_rows,
                    d_v_rows,
                    scale,
                    INT(index),
                    overlap=overlap,
                )
        if self._fused:
            self._finish.launch(gpu, blocks, 2 * self._granule, shape, scratch, d_q_rows, scale)
        if shares > 1:
            d_k, d_v = _sum_shares(d_k, k), _sum_shares(d_v, v)
        d_mask = None if d_mask is None or mask is None else d_mask.to(mask.dtype)
        return Gradients(q=d_q, k=d_k, v=d_v, mask=d_mask)

    def _measure(self, key: Hashable, gpu: Gpu, backward: BackwardCall) -> _Geometry:
        call = backward.forward
        batch, heads, q_len, _ = call.q.shape
        granules, shares = tile_count(call, q_len, self._granule), self._group_shares(gpu, call)
        layouts = list(
            map(row_layout, (backward.out, backward.d_out, *_new_gradients(call, shares)))
        )
        runs, passes = self._passes, []
        if backward.needs_exact_delta:
            # Rows of no width leave the deltas to a pass of their own.
            runs, layouts[0] = [(self._delta_pass, 1), *runs], (0, 0, 0, 0)
        for run, slices in runs:
            tiling = run.tiling
            rows, keys = tiling.own, tiling.streamed
            if tiling.owns_keys:
                rows, keys = keys, rows
            boxes = (call.q, rows), (backward.d_out, rows), (call.k, keys), (call.v, keys)
            maps = [TensorMaps(gpu, tensor, box, run.packed) for tensor, box in boxes]
            own_heads = call.k.shape[1] * shares if tiling.owns_keys else heads
            schedule = run.schedule(gpu, call, own_heads)
            # Only the first gradients wait for the row terms. The others take the units that are
            # left idle, unless a scan or a counter's clearing comes between.
            adjoins = run.scan is None and not schedule.counted
            leads = run is runs[0][0] or run is self._passes[0][0]
            overlaps = [adjoins and (index > 0 or not leads) for index in range(slices)]
            passes.append((run, overlaps, schedule, maps))
        if len(self._geometries) >= _MOST_GEOMETRIES:
            self._geometries.clear()
        blocks, rows_per_head = batch * heads * granules, granules * self._granule
        found = self._geometries[key] = _Geometry(blocks, rows_per_head, shares, layouts, passes)
        return found

    def _group_shares(self, gpu: Gpu, call: ForwardCall) -> int:
        (_, heads, q_len, _), (batch, kv_heads, kv_len, _) = call.q.shape, call.k.shape
        run = self._passes[0][0]
        tiles = batch * kv_heads * -(-kv_len // run.tiling.own)
        waves = tiles / gpu.units / run.tiling.blocks_per_unit
        rows = q_len if call.cu_seqlens_q is None else q_len / (call.cu_seqlens_q.numel() - 1)
        together = 1 if run.scan else sum(slices for _, slices in self._passes)
        return group_shares(heads // kv_heads, rows, waves, run.uneven, together)


def _new_gradients(call: ForwardCall, shares: int) -> tuple[Tensor, Tensor, Tensor]:
    return _new_gradient(call.q, 1), _new_gradient(call.k, shares), _new_gradient(call.v, shares)


def _new_gradient(like: Tensor, shares: int) -> Tensor:
    if shares == 1:
        gradient = torch.empty_like(like)
        # For an expanded input torch may pick an order whose last axis is not contiguous.
        if gradient.stride(3) == 1:
            return gradient
    batch, heads, length, dim = like.shape
    return like.new_empty((batch, heads * shares, length, dim))


def _sum_shares(gradient: Tensor, like: Tensor) -> Tensor:
    return torch.sum(gradient.unflatten(1, (like.shape[1], -1)), 2, out=torch.empty_like(like))
