"""The backward pass: which kernels run, and into what."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attnkit.backends.triton.arguments import optional_strided
from attnkit.backends.triton.convert import convert
from attnkit.backends.triton.dense.config import Config
from attnkit.backends.triton.dense.gradients import Inputs, inputs_of
from attnkit.backends.triton.dense.jobs import Batch, batch_of, schedule_of
from attnkit.backends.triton.dense.key_gradients import key_gradients
from attnkit.backends.triton.dense.mask_gradient import mask_gradient
from attnkit.backends.triton.dense.options import scanned_options
from attnkit.backends.triton.dense.query_gradients import query_gradients
from attnkit.backends.triton.dense.results import result_of
from attnkit.backends.triton.dense.tiles import descriptors_of
from attnkit.backends.triton.dense.tiling import backward_configs, slice_count, unpacked_for
from attnkit.backends.triton.functions.hook import hook_of, zeroed_gradients
from attnkit.backends.triton.launch import launch
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import BackwardCall, ForwardCall
from attnkit.dispatch.problem import Problem
from attnkit.runtime import PreparingKernel, Recorder


class Backward(PreparingKernel):
    """The backward kernels for one kind of problem."""

    takes_int_seed = True

    def __init__(self, problem: Problem, knobs: Knobs) -> None:
        self._configs = backward_configs(problem, knobs, hook_of(problem))
        self._alignment, self._units = problem.alignment, problem.device.units

    def record(self, steps: Recorder, call: BackwardCall) -> tuple[Tensor | None, ...]:
        forward, configs, alignment = call.forward, self._configs, self._alignment
        leaves = forward.q, forward.k, forward.v
        d_q, d_k, d_v = (steps.empty_like(leaf) for leaf in leaves)
        summed = None
        if configs.queries is None:
            summed = steps.empty_like(d_q, torch.float32)
        inputs = inputs_of(steps, call, alignment, configs.keys.step, summed)
        passes = _Passes(steps, forward, inputs, batch_of(steps, forward), alignment, self._units)
        if call.needs_lse_remainder:
            passes.walk_keys(replace(configs.sums, remainders=True), None)
        if call.needs_exact_delta:
            passes.walk_keys(configs.sums, None)
        if configs.values is None:
            passes.walk_rows(configs.keys, summed, d_k, d_v)
        else:
            passes.walk_rows(configs.keys, summed, d_k, None)
            passes.walk_rows(configs.values, None, None, d_v)
        if configs.queries is not None:
            passes.walk_keys(unpacked_for(forward, configs.queries), d_q)
        elif summed is not None:
            convert(steps, summed, d_q, alignment)
        d_mask = None
        if call.needs_mask_grad and forward.mask is not None:
            d_mask = mask_gradient(steps, forward, forward.mask, inputs, configs.sums, self._units)
        d_captured, sums = zeroed_gradients(steps, forward.functions, configs.sums.hook)
        if sums is not None:
            passes.walk_keys(configs.sums, None, sums)
        return d_q, d_k, d_v, d_mask, *d_captured


@dataclass(frozen=True)
class _Passes:
    """What the launches of one call share."""

    steps: Recorder
    call: ForwardCall
    inputs: Inputs
    batch: Batch
    alignment: int
    units: int

    def walk_rows(
        self, config: Config, d_q: Tensor | None, d_k: Tensor | None, d_v: Tensor | None
    ) -> None:
        steps, batch = self.steps, self.batch
        schedule = schedule_of(batch, config, self.units)
        programs = schedule.batch_heads * schedule.slots
        slices = slice_count(config, config.value_dim if d_k is None else config.head_dim)
        # Few KV heads would leave the GPU idle, so several programs share out their query heads.
        shares = min(2 * self.units // (programs * slices), batch.group) if config.shared else 1
        shares = max(shares, 1)
        results = [
            None if whole is None else result_of(steps, whole, shares, self.alignment)
            for whole in (d_k, d_v)
        ]
        launch(
            steps,
            key_gradients,
            (programs, slices, shares),
            self.inputs,
            *descriptors_of(self.call.q, config),
            *descriptors_of(self.inputs.d_out.base, config),
            batch,
            schedule,
            scanned_options(steps, self.call, batch, config),
            optional_strided(d_q, self.alignment),
            *results,
            config,
            warps=config.warps,
            stages=config.stages,
        )
        for result in results:
            if result is not None and shares > 1:
                convert(steps, result.parts.base, result.whole.base, self.alignment)

    def walk_keys(
        self, config: Config, d_q: Tensor | None, d_captured: tuple[Tensor, ...] | None = None
    ) -> None:
        steps, schedule = self.steps, schedule_of(self.batch, config, self.units)
        slices = 1 if d_q is None else slice_count(config, config.head_dim)
        launch(
            steps,
            query_gradients,
            (schedule.batch_heads * schedule.slots, slices),
            self.inputs,
            *descriptors_of(self.call.k, config),
            *descriptors_of(self.call.v, config),
            self.batch,
            schedule,
            scanned_options(steps, self.call, self.batch, config),
            optional_strided(d_q, self.alignment),
            d_captured,
            self.call.sinks if config.remainders else None,
            config,
            warps=config.warps,
            stages=config.stages,
        )
