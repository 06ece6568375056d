"""Turns knobs into the configuration of each kernel, and says which ones fit a chip."""

from dataclasses import replace

from attnkit.backends.triton import chips
from attnkit.backends.triton.dense.config import Config, chunk_widths
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.problem import Problem


def _slice_width(problem: Problem, dim: int) -> int:
    """`Config.slice_width` for a result of `dim` channels."""
    widest = 128 if problem.dtype == "float32" else 256
    if max(problem.head_dim, problem.value_dim) <= widest:
        return 0
    return sum(chunk_widths(-(-dim // -(-dim // widest))))


def slice_count(config: Config, dim: int) -> int:
    """How many programs share the `dim` channels of a result."""
    return -(-dim // config.slice_width) if config.slice_width else 1


def _pack(problem: Problem, held: int) -> int:
    if "dropout" in problem.features:
        return 1
    group = problem.heads // problem.kv_heads
    # Small tiles serve few queries, where reading the keys once is worth some idle lines.
    return min(1 << (group - 1).bit_length() if held < 64 else group & -group, held, 16)


def unpacked_for(call: ForwardCall, config: Config) -> Config:
    """`config`, with one head to a tile if each head has its own mask."""
    mask = call.mask
    if config.pack > 1 and mask is not None and mask.shape[1] > 1 and mask.stride(1):
        return replace(config, pack=1)
    return config


def _config(problem: Problem, knobs: Knobs, held: int, step: int, dim: int) -> Config:
    features, device = problem.features, problem.device
    slice_width = _slice_width(problem, dim)
    return Config(
        held=held,
        step=step,
        head_dim=problem.head_dim,
        value_dim=problem.value_dim,
        slice_width=slice_width,
        paired=knobs["schedule"] == "paired",
        warps=8 if held >= 128 else 4,
        stages=3 if knobs["prefetch"] else 1,
        descriptors=(chips.generation(device) >= 90 or device.vendor == "cpu")
        and problem.alignment == 16
        and "varlen" not in features
        and not slice_width,
        signed_scale=not features.isdisjoint(("nonpositive_scale", "scales")),
        precision=chips.dot_precision(problem),
        fast_tanh=chips.has_fast_tanh(problem),
        fp8_format=chips.fp8_format(device, problem.dtype),
    )


def forward_config(problem: Problem, knobs: Knobs) -> Config:
    held = int(knobs["block_m"])
    config = _config(problem, knobs, held, int(knobs["block_n"]), problem.value_dim)
    return replace(config, pack=_pack(problem, held))


def forward_variants(problem: Problem) -> list[Knobs]:
    tiles = ((64, 64), (128, 64), (128, 128), (64, 32), (16, 64))
    return [
        {"block_m": m, "block_n": n, "prefetch": prefetch, "schedule": schedule}
        for m, n in tiles
        for prefetch in (True, False)
        for schedule in ("tiles", "paired")
    ]
