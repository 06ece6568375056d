"""Launches `mla_preprocess`: three kernels, and one more to round the input of an int8 `down`."""

from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from attnkit.backends.triton import chips
from attnkit.backends.triton.launch import launch
from attnkit.backends.triton.serving import projections
from attnkit.backends.triton.serving.append import form_of, slots_of
from attnkit.backends.triton.serving.config import padded
from attnkit.backends.triton.serving.linear import layer_of, matrix
from attnkit.backends.triton.serving.memory import token_major
from attnkit.backends.triton.serving.projections import Cache, Norms, Queries, Sizes
from attnkit.backends.triton.serving.rotary import angles_of
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.mla_weights import matrix_of
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.serving_calls import MlaPreprocessCall
from attnkit.runtime import PreparingKernel, Recorder

_INT32_TERMS = 2**16
"""An int32 holds a sum of this many int8 products."""


def _stages(problem: Problem, prefetch: bool) -> int:
    return 1 if not prefetch else 2 if problem.device.vendor == "amd" else 4


@lru_cache(maxsize=64)
def _sizes(
    problem: Problem, tokens: int, prefetch: bool, dims: tuple[int, ...], itemsizes: tuple[int, ...]
) -> Sizes:
    (hidden, rank, plain), latent = dims, problem.value_dim
    rope, outputs = problem.head_dim - latent, max(tokens, 64)
    stage_bytes = (problem.device.shared_memory or 2**18) // max(_stages(problem, prefetch), 2)

    def depth(lines: int, itemsize: int) -> int:
        """The longest run of each line, up to 256 bytes, with which a stage fits."""
        run = min(1 << max(stage_bytes // lines, 1).bit_length() - 1, 256)
        return max(run // itemsize, 32 if itemsize == 1 else 16)

    return Sizes(
        hidden=hidden,
        hidden_width=padded(hidden),
        latent=latent,
        latent_width=padded(latent),
        rope=rope,
        rope_width=padded(rope),
        rank=rank,
        rank_width=padded(rank),
        plain=plain,
        plain_width=padded(plain),
        tokens=tokens,
        down_outputs=outputs,
        down_depth=depth(tokens + outputs, itemsizes[0]),
        up_depth=depth(tokens + padded(plain) + padded(rope), itemsizes[1]),
        absorb_outputs=depth(tokens + padded(plain), itemsizes[2]),
        precision=chips.dot_precision(problem),
    )


class Preprocess(PreparingKernel):
    def __init__(self, problem: Problem, knobs: Knobs) -> None:
        self.problem, self.prefetch = problem, bool(knobs["prefetch"])
        self.tokens, self.stages = int(knobs["block_m"]), _stages(problem, self.prefetch)
        self.warps = 8 if self.tokens == 128 else 4

    def record(self, steps: Recorder, call: MlaPreprocessCall) -> tuple[()]:
        weights, hidden, aligned = call.weights, call.hidden, self.problem.alignment
        down_matrix, up_matrix = matrix_of(weights.down), matrix_of(weights.up)
        (count, width), (heads, plain, _) = hidden.shape, weights.uk.shape
        dims = width, up_matrix.shape[1], plain
        itemsizes = down_matrix.itemsize, up_matrix.itemsize, hidden.itemsize
        sizes = _sizes(self.problem, self.tokens, self.prefetch, dims, itemsizes)
        tiles, options = -(-count // sizes.tokens), {"warps": self.warps, "stages": self.stages}

        int8 = down_matrix.dtype == torch.int8
        inputs = steps.empty((count, width), torch.int8) if int8 else hidden
        down = layer_of(steps, weights.down, inputs, aligned)
        if int8:
            source = matrix(hidden, aligned)
            launch(steps, projections.quantize_hidden, (count,), source, down, sizes, warps=8)

        blocks = tiles * -(-sizes.down // sizes.down_outputs)
        splits = self._splits(blocks, sizes)
        sums = matrix(_new_sums(steps, count, splits, sizes, int8), 16)
        launch(
            steps, projections.project_down, (blocks, splits), down, sums, count, sizes, **options
        )

        up = layer_of(steps, weights.up, steps.empty((count, sizes.rank), up_matrix.dtype), aligned)
        norms = Norms(weights.q_gamma, weights.q_beta, weights.kv_gamma, float(weights.eps))
        angles = angles_of(call.cos, call.sin, call.interleaved)
        form = form_of(call.latent_pages, call.latent_scales)
        stored = replace(sizes, fp8=form) if form.mantissa else sizes
        parts = down, sums, splits, norms, angles, _cache_of(steps, call), up, stored
        launch(steps, projections.normalize, (count, 3), *parts)

        results = token_major(call.q_latent, aligned), token_major(call.q_rope, aligned)
        rest = matrix(weights.uk, aligned), angles, Queries(*results, call.q_latent_scale)
        launch(steps, projections.project_heads, (tiles, heads), up, *rest, count, sizes, **options)
        return ()

    def _splits(self, blocks: int, sizes: Sizes) -> int:
        if "batch_invariant" in self.problem.features:
            blocks = -(-sizes.down // sizes.down_outputs)
        filling = min(self.problem.device.units // blocks, sizes.hidden // sizes.down_depth)
        return max(filling, -(-sizes.hidden // _INT32_TERMS))


def _new_sums(steps: Recorder, tokens: int, splits: int, sizes: Sizes, int8: bool) -> Tensor:
    """Its rows are padded to 16 bytes."""
    shape = splits, tokens, -(-sizes.down // 4) * 4
    return steps.empty(shape, torch.int32 if int8 else torch.float32)


def _cache_of(steps: Recorder, call: MlaPreprocessCall) -> Cache:
    latent, rope = call.latent_pages, call.rope_pages
    scales = None if call.latent_scales is None else token_major(call.latent_scales)
    first, second = (token_major(x, as_bytes="float8" in str(x.dtype)) for x in (latent, rope))
    pools = first, latent.shape[3], second, rope.shape[3]
    slots = slots_of(steps, call.slots, latent, "mla_preprocess")
    return Cache._make((slots, *pools, call.latent_scale, scales, 0))
