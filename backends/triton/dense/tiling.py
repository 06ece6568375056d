"""Turns knobs into the configuration of each kernel."""

from dataclasses import dataclass, replace

from attnkit.backends.triton import chips
from attnkit.backends.triton.dense.config import Config, chunk_widths
from attnkit.backends.triton.dense.shared_memory import shared_memory
from attnkit.backends.triton.functions import NO_HOOK, Hook
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.problem import Problem

# Of a thread's 255 registers, how many float32 results may take without much spilling.
_MOST_ACCUMULATORS = 192


def _slice_width(problem: Problem, dim: int) -> int:
    """`Config.slice_width` for a result of `dim` channels."""
    widest = holdable = 512 // chips.operand_size(problem)
    if chips.dot_precision(problem) == "tf32x3":
        # Held operands stay in shared memory twice over, and backward holds two of them.
        holdable //= 2 if problem.op == "backward" else 1
        holdable //= 2 if problem.device.shared_memory < 128 * 1024 else 1
    if chips.is_radeon(problem.device):
        # Held operands stay in registers, and before RDNA 4 each half of a wave has a copy.
        widest = holdable = 128
        if problem.op == "backward":
            holdable = 32 if problem.device.arch.startswith("gfx11") else 64
        if problem.dtype == "float32":
            # It has no matrix instruction there, and its products take more registers.
            widest, holdable = 64, 0
    if max(problem.head_dim, problem.value_dim) <= holdable:
        return 0
    slices = -(-dim // widest)
    return sum(chunk_widths(-(-dim // slices)))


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
    by_head = mask is not None and mask.shape[1] > 1 and mask.stride(1)
    return replace(config, pack=1) if by_head or config.hook.mask_reads_head else config


def fits(problem: Problem, config: Config) -> bool:
    """Whether the chip has the shared memory for a kernel, and about the registers."""
    if problem.device.vendor == "cpu":
        return True
    results = problem.value_dim if problem.op == "forward" else problem.head_dim
    accumulators = config.held * (config.step + (config.slice_width or sum(chunk_widths(results))))
    wave = 64 if problem.device.arch.startswith("gfx9") else 32
    return (
        accumulators <= wave * config.warps * _MOST_ACCUMULATORS
        and shared_memory(problem, config) <= problem.device.shared_memory
    )


def _staged(problem: Problem, knobs: Knobs, config: Config) -> Config:
    """`config` with the deepest useful prefetch that fits, if the knobs ask for one."""
    if not knobs["prefetch"]:
        return config
    deep = replace(config, stages=3)
    if problem.device.vendor != "amd" and fits(problem, deep):
        return deep
    return replace(config, stages=2)


def _config(problem: Problem, knobs: Knobs, held: int, step: int, result_dim: int) -> Config:
    features, device = problem.features, problem.device
    slice_width = _slice_width(problem, result_dim)
    radeon = chips.is_radeon(device)
    piece_bytes = 64 if radeon else 128
    has_descriptors = chips.generation(device) >= 90 or device.vendor == "cpu"
    # A descriptor fills in zeros at the end of a tensor, and not at the end of a packed sequence.
    describable = problem.alignment == 16 and "varlen" not in features and not slice_width
    return Config(
        held=held,
        step=step,
        head_dim=problem.head_dim,
        value_dim=problem.value_dim,
        slice_width=slice_width,
        # The interpreter's time goes by the number of steps, not by their size.
        piece=256 if device.vendor == "cpu" else piece_bytes // chips.itemsize(problem.dtype),
        unrolls_pieces=not radeon,
        paired=knobs["schedule"] == "paired",
        warps=chips.radeon_warps(held, step) if radeon else 8 if held >= 128 else 4,
        descriptors=has_descriptors and describable,
        signed_scale=not features.isdisjoint(("nonpositive_scale", "scales")),
        biased=not features.isdisjoint(("alibi", "float_mask", "score_mod")),
        rereads_queries=device.vendor == "amd",
        precision=chips.dot_precision(problem),
        fast_tanh=chips.has_fast_tanh(problem),
        fp8_format=chips.fp8_format(device, problem.dtype),
    )


def forward_config(problem: Problem, knobs: Knobs, hook: Hook = NO_HOOK) -> Config:
    held = int(knobs["block_m"])
    config = _config(problem, knobs, held, int(knobs["block_n"]), problem.value_dim)
    shared = knobs.get("kv_splits", 1) != 1
    config = replace(config, pack=_pack(problem, held), shared=shared, hook=hook)
    return _staged(problem, knobs, config)


@dataclass(frozen=True, kw_only=True)
class BackwardConfigs:
    keys: Config
    values: Config | None
    """None if one kernel has the registers for both dK and dV."""
    queries: Config | None
    """None in the fused form."""
    sums: Config
    """For exact deltas, and the gradients of a mask or of captured tensors. It holds no operand,
    and so fits any chip."""


def backward_configs(problem: Problem, knobs: Knobs, hook: Hook = NO_HOOK) -> BackwardConfigs:
    """A program holds `block_n` keys and walks `block_m` rows; for dQ it is the other way round."""
    held, step = int(knobs["block_n"]), int(knobs["block_m"])
    fused = knobs["backward"] == "fused"
    base = replace(_config(problem, knobs, held, step, problem.head_dim), hook=hook)
    keys = replace(base, holds_keys=True, shared=problem.heads > problem.kv_heads)
    values = replace(keys, slice_width=_slice_width(problem, problem.value_dim))
    channels = sum((*chunk_widths(problem.head_dim), *chunk_widths(problem.value_dim)))
    # A thread has half a line each of dK, dV, the weights and their gradient.
    together = not base.slice_width and (channels + 2 * step) // 2 <= _MOST_ACCUMULATORS
    queries = replace(base, pack=_pack(problem, held))
    warps = chips.radeon_warps(64, 64) if chips.is_radeon(problem.device) else 4
    sums = replace(base, held=64, step=64, warps=warps)
    return BackwardConfigs(
        keys=_staged(problem, knobs, replace(keys, fused=fused)),
        values=None if together else _staged(problem, knobs, values),
        queries=None if fused else _staged(problem, knobs, queries),
        sums=replace(sums, slice_width=64, descriptors=False, paired=False),
    )
