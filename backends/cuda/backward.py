"""Launches the backward: row terms, one to four passes, and the fused form's rounding of dQ."""

import math
from functools import cached_property

import torch
from torch import Tensor

from attnkit.backends.common.captured import new_gradients, pack_captured
from attnkit.backends.cuda.arguments import (
    ROW_SCRATCH,
    ROWS,
    STRUCTS,
    pack_mask,
    pack_mask_gradient,
    pack_rows,
    pack_scoring,
    pack_shape,
    tile_count,
)
from attnkit.backends.cuda.backward_passes import (
    PassShape,
    delta_shape,
    pass_shapes,
    remainder_shape,
)
from attnkit.backends.cuda.chips import target_of
from attnkit.backends.cuda.compiler import Program
from attnkit.backends.cuda.loads import drifts, group_shares, keeps_in_step
from attnkit.backends.cuda.mma_tiles import MMA_SLICE
from attnkit.backends.cuda.passes import (
    CHUNK,
    GROUP_ROWS,
    Pass,
    on_hopper,
    padded_dims,
    slice_width,
)
from attnkit.backends.cuda.runtime import Function, Gpu, compile_all, gpu_at
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import BackwardCall, ForwardCall
from attnkit.dispatch.problem import Problem
from attnkit.errors import KernelError
from attnkit.runtime import PreparingKernel, Recorder
from attnkit.runtime.parameters import float32, int32, pointer

_ROW_TERM_BYTES = 8
_ENTRIES_PER_BLOCK = 2048
_COUNTERS = 8
"""`RowScratch::kCounters`."""
_MASK_COPIES = 32
"""`RowScratch::kMaskCopies`."""
_MOST_COPIED_ENTRIES, _LEAST_CONTENDED_SHARING = 2**15, 128
"""Atomic adds queue up for a mask with few entries, if many scores share each. It gets copies."""


class Backward(PreparingKernel):
    """The backward kernels for one kind of problem."""

    takes_int_seed = True

    def __init__(self, problem: Problem, knobs: Knobs) -> None:
        shapes = pass_shapes(problem, knobs)
        if shapes is None:
            raise KernelError(f"cuda has no backward variant {dict(knobs)}")
        features = problem.features
        head_dim, value_dim = padded_dims(problem)
        self._fused = shapes[0].fused
        self._mask_gradient = "mask_grad" in features
        extra_gradients = self._mask_gradient or "captured_grad" in features
        self._sum_bytes = -(-head_dim // CHUNK) * CHUNK * 4 * self._fused
        self._row_bytes = 2 * (head_dim + value_dim) + self._sum_bytes
        self._granule = math.lcm(
            GROUP_ROWS if self._fused else 1,
            *(s.tiling.streamed for s in shapes if s.tiling.owns_keys),
        )
        self._scales_first = not features.isdisjoint(
            ("alibi", "float_mask", "score_mod", "nonpositive_scale")
        )
        self._problem, self._paired = problem, knobs["schedule"] == "paired"
        self._passes = [
            (self._pass(shape, extra_gradients and shape is shapes[0]), shape.slices)
            for shape in shapes
        ]
        rows = Program(
            path="cuda/backward_rows.cu",
            target=target_of(problem.device),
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
        functions = [function for run, _ in self._passes for function in run.functions]
        if "score_mod" in features:
            self._remainder_pass = self._pass(remainder_shape(problem), extra_gradients=False)
            functions += self._remainder_pass.functions
        compile_all(*functions, self._prepare, self._finish)

    def _pass(self, shape: PassShape, extra_gradients: bool) -> Pass:
        dims = padded_dims(self._problem)
        head_slice, value_slice = map(slice_width, dims)
        if shape.slices > 1 and not on_hopper(self._problem):
            head_slice = MMA_SLICE
        return Pass(
            self._problem,
            shape.tiling,
            dims,
            paired=self._paired,
            scales_first=self._scales_first,
            constants={
                "score_gradient": shape.score_gradient,
                "value_gradient": shape.value_gradient,
                "extra_gradients": extra_gradients,
                "fused": shape.fused,
                "deltas": shape.deltas,
                "remainders": shape.remainders,
                "head_slice": head_slice,
                "value_slice": value_slice,
                "staged_sums": shape.staged_sums,
                "late_dp": shape.late_dp,
                "producer_registers": shape.producer_registers,
            },
            widths=(head_slice, value_slice, CHUNK),
        )

    @cached_property
    def _delta_pass(self) -> Pass:
        run = self._pass(delta_shape(self._problem), extra_gradients=False)
        compile_all(*run.functions)
        return run

    def compile_ahead(self) -> None:
        """Builds the pass for exact deltas, which few calls need."""
        _ = self._delta_pass

    def record(self, steps: Recorder, backward: BackwardCall) -> tuple[Tensor | None, ...]:
        call, gpu, granule = backward.forward, gpu_at(steps.device), self._granule
        q, k, v, mask = call.q, call.k, call.v, call.mask
        batch, heads, q_len, _ = q.shape
        granules, shares = tile_count(call, q_len, granule), self._group_shares(gpu, call)
        blocks = batch * heads * granules
        d_q, d_k, d_v = (
            _gradient(steps, q),
            _gradient(steps, k, shares),
            _gradient(steps, v, shares),
        )
        d_mask, mask_sums, copies = None, None, 1
        if mask is not None and self._mask_gradient:
            d_mask, mask_sums, copies = _mask_gradient(
                steps, mask, q.shape[:3].numel() * k.shape[2]
            )
        mask_gradient = pack_mask_gradient(steps, mask_sums, d_mask, copies)
        # A few rows may have a large mask, whose gradient needs more blocks than they do.
        entries = 0 if d_mask is None else d_mask.numel()
        row_blocks = max(blocks, min(entries * copies // _ENTRIES_PER_BLOCK, 8 * gpu.units))
        d_captured = new_gradients(steps, call.functions)
        for sums in d_captured:
            if sums is not None and sums.numel():
                steps.clear(gpu.driver, steps.address(sums), sums.numel())
        captured = pack_captured(steps, call.functions, gradients=d_captured)
        counters = steps.scratch(4 * _COUNTERS)
        scratch = ROW_SCRATCH.pack(
            steps.scratch(blocks * granule * _ROW_TERM_BYTES),
            steps.scratch(blocks * granule * self._sum_bytes) if self._fused else 0,
            steps.address(backward.lse),
            steps.scratch(4),
            counters,
            granules * granule,
            granule,
            entries * (copies > 1),
        )
        shape, scoring, scale = (
            pack_shape(steps, call),
            pack_scoring(steps, call),
            float32(call.scale),
        )
        masks = pack_mask(steps, mask, call.mask_scale), pack_mask(steps, mask_sums)
        d_q_rows, d_k_rows, d_v_rows = [pack_rows(steps, x) for x in (d_q, d_k, d_v)]

        runs, out_rows = self._passes, pack_rows(steps, backward.out)
        if backward.needs_exact_delta:
            # Rows of no width leave the deltas to a pass of their own.
            runs, out_rows = [(self._delta_pass, 1), *runs], ROWS.zeros
        if backward.needs_lse_remainder:
            runs = [(self._remainder_pass, 1), *runs]
        terms = out_rows, pack_rows(steps, backward.d_out), pointer(steps.pointer(backward.d_lse))
        self._prepare.launch(steps, row_blocks, 4 * granule, shape, scratch, *terms, mask_gradient)
        for run, slices in runs:
            owns_keys = run.tiling.owns_keys
            own, streamed = (q, backward.d_out), (k, v)
            if owns_keys:
                own, streamed = streamed, own
            maps = [run.input(steps, x, run.tiling.own) for x in own]
            maps += [run.input(steps, x, run.tiling.streamed) for x in streamed]
            schedule = run.schedule(gpu, call, k.shape[1] * shares if owns_keys else heads)
            mask_tiles = run.scan_mask(steps, call)
            # Only the first gradients wait for the row terms. The others take the units that are
            # left idle, unless a scan comes between.
            leads = all(run is not later for later, _ in self._passes[1:])
            for index in range(slices):
                run.function.launch(
                    steps,
                    schedule.blocks,
                    run.threads,
                    *maps,
                    shape,
                    schedule.pack(counters),
                    scoring,
                    *masks,
                    mask_tiles,
                    captured,
                    scratch,
                    d_k_rows if owns_keys else d_q_rows,
                    d_v_rows,
                    scale,
                    int32(index),
                    *(run.output_map(steps, d_k), run.output_map(steps, d_v)) * run.on_hopper,
                    overlap=not run.scans(call) and (index > 0 or not leads),
                )
                counters = counters.plus(4)
        if self._fused or d_mask is not mask_sums:
            results = d_q_rows, scale, mask_gradient
            self._finish.launch(steps, row_blocks, min(2 * granule, 256), shape, scratch, *results)
        if shares > 1:
            d_k, d_v = _sum_shares(steps, d_k, k), _sum_shares(steps, d_v, v)
        return d_q, d_k, d_v, d_mask, *d_captured

    def _group_shares(self, gpu: Gpu, call: ForwardCall) -> int:
        (_, heads, q_len, _), (batch, kv_heads, kv_len, _) = call.q.shape, call.k.shape
        run = self._passes[0][0]
        tiles = -(-kv_len // run.tiling.own)
        waves = batch * kv_heads * tiles / gpu.units / run.tiling.blocks_per_unit
        rows = q_len if call.cu_seqlens_q is None else q_len / (call.cu_seqlens_q.numel() - 1)
        group, cached = heads // kv_heads, gpu.l2_bytes / self._row_bytes
        if run.scans(call) and q_len / 2 <= cached <= q_len * group:
            # A mask's tiles may lie anywhere, so the L2 cache must hold most of the rows in flight.
            return group
        overlap = on_hopper(self._problem) and not run.scans(call)
        together = sum(slices for _, slices in self._passes) if overlap else 1
        drifting = drifts(self._problem, self._fused, q_len, kv_len)
        uneven, in_step = run.is_uneven(call), keeps_in_step(self._paired, tiles)
        return group_shares(group, rows, waves, uneven, together, drifting, in_step)


def _gradient(steps: Recorder, like: Tensor, shares: int = 1) -> Tensor:
    """Stored as its input is, or with that many shares of each head."""
    if shares == 1:
        return steps.empty_like(like)
    batch, heads, length, dim = like.shape
    return steps.empty((batch, heads * shares, length, dim), like.dtype)


def _mask_gradient(steps: Recorder, mask: Tensor, scores: int) -> tuple[Tensor, Tensor, int]:
    """The gradient, the float32 sums that make it, and how many copies of those lie in a row."""
    is_contended = mask.numel() <= min(_MOST_COPIED_ENTRIES, scores // _LEAST_CONTENDED_SHARING)
    copies = _MASK_COPIES if is_contended else 1
    d_mask = steps.empty(mask.shape, mask.dtype)
    if mask.dtype == torch.float32 and copies == 1:
        return d_mask, d_mask, 1
    return d_mask, steps.empty((copies, *mask.shape), torch.float32)[0], copies


def _sum_shares(steps: Recorder, shares: Tensor, like: Tensor) -> Tensor:
    total = _gradient(steps, like)
    parts = shares.unflatten(1, (like.shape[1], -1))
    steps.python(lambda parts, total: torch.sum(parts, 2, out=total), parts, total)
    return total
