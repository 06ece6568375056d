"""Which tiles of the `mma.sync` kernels in csrc/cuda/mma fit a chip's registers and shared memory.

The counts of registers are estimates. The compile tests hold that the default tiles do not spill.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

from attnkit.backends.cuda.chips import chip_of, shared_bytes_each
from attnkit.backends.cuda.passes import GROUP_THREADS, Tiling, padded_dims, tile_bytes
from attnkit.dispatch.device import Device, describe_device
from attnkit.dispatch.problem import Problem

MMA_SLICE = 128
"""The columns of dK or dQ that each launch sums, where there are two."""
_UNIT_REGISTERS, _MOST_REGISTERS = 65536, 256
_MOST_THREADS, _MOST_BLOCKS = 2 * GROUP_THREADS, 4
_FORWARD_REGISTERS, _BACKWARD_REGISTERS = 48, 56
"""What a thread needs beside its tiles: addresses, operands in flight and the rows' statistics."""
_EITHER_PASS = {"dropout": 12, "float_mask": 16, "score_mod": 16}
_FEATURE_REGISTERS = {
    "forward": {**_EITHER_PASS, "mask_mod": 4, "alibi": 4},
    "backward": {**_EITHER_PASS, "mask": 6, "mask_mod": 6, "alibi": 6, "softcap": 18},
}
"""For each of a warp's tiles of 64 columns. Half of them do not depend on that width."""
_NEED_SCORES = ("softcap", "score_mod", "mask_grad")
"""With these dS takes more than P, which is all that a pair of warps hands over."""
_DQ_PIECE_REGISTERS = 32
_JOB_BYTES = 128
"""Where a block keeps the description of its work."""

Needs = Callable[[Tiling], tuple[int, int]]
"""Gives a thread's registers and a block's bytes of shared memory."""


def forward_tiling(problem: Problem, rows: int, keys: int, prefetch: bool) -> Tiling | None:
    """None if such tiles do not fit."""
    head_dim, value_dim = padded_dims(problem)

    def needs(tiling: Tiling) -> tuple[int, int]:
        held = tiling.holds_rows * head_dim // 4
        each = value_dim // 2 + keys // 2 + held + _feature_registers(problem, keys)
        copied = _copy_registers(problem, tiling, tile_bytes(keys, value_dim, head_dim * prefetch))
        size = tiling.stages * tile_bytes(keys, head_dim, value_dim)
        size += 0 if held else tile_bytes(rows, head_dim)
        return _FORWARD_REGISTERS + tiling.tiles_per_warp * each + keys // 4 + copied, size

    tiles = Tiling(own=rows, streamed=keys, stages=1 + prefetch)
    return _best(problem.device, _layouts(tiles, may_pair=False), needs)


def backward_tiling(
    problem: Problem, tiles: Tiling, gradients: str, copies_scores: bool, slices: int
) -> Tiling | None:
    """Completes `tiles` for the pass that computes `gradients`, some of "qkv", if they fit."""
    head_dim, value_dim = padded_dims(problem)
    own, streamed, stages = tiles.own, tiles.streamed, tiles.stages
    score, value = gradients != "v", "v" in gradients
    fused = tiles.owns_keys and "q" in gradients
    stage = tile_bytes(streamed, head_dim, value_dim)

    def needs(tiling: Tiling) -> tuple[int, int]:
        held = tiling.holds_rows * score * value_dim // 4
        sums = (head_dim if slices == 1 else MMA_SLICE) * score // 2 + held, value * value_dim // 2
        kept = (max if tiling.warp_pairs else sum)(sums) + _feature_registers(problem, streamed)
        if gradients == "kv":
            # With no dQ between its steps, the assembler keeps more of each step in flight.
            kept += 8 + min(held, 16)
        score_tiles = 1 if tiling.warp_pairs else 1 + score + (score and copies_scores)
        scores = tiling.tiles_per_warp * score_tiles * streamed // 2
        copied, piece = _copy_registers(problem, tiling, stage), _DQ_PIECE_REGISTERS * fused
        # With one stage the copies wait only beside a piece of dQ.
        working = max(scores, piece) + copied if stages > 1 else max(scores, piece + copied * fused)
        size = tile_bytes(own, head_dim, 0 if held else value_dim * score)
        size += stages * (stage + 8 * streamed * tiles.owns_keys)
        size += tile_bytes(own, stages * streamed) * (fused or tiling.warp_pairs)
        return _BACKWARD_REGISTERS + tiling.tiles_per_warp * kept + working, size

    may_pair = score and value and problem.features.isdisjoint(_NEED_SCORES)
    return _best(problem.device, _layouts(tiles, may_pair), needs)


def promise(tiling: Tiling) -> tuple[int, ...]:
    """Sorts the likeliest to be fast last."""
    busy = min(tiling.blocks_per_unit * tiling.mma_threads, _MOST_THREADS)
    # 128 own rows halve the traffic of 64, in loads and in additions to dQ.
    rows, step = tiling.own == 128, -abs(tiling.streamed - 64)
    return busy, tiling.streamed > 16, tiling.tiles_per_warp, rows, step, tiling.stages


def _feature_registers(problem: Problem, streamed: int) -> int:
    registers = sum(_FEATURE_REGISTERS[problem.op].get(feature, 0) for feature in problem.features)
    return registers * (64 + streamed) // 128


def _copy_registers(problem: Problem, tiling: Tiling, size: int) -> int:
    """What so many bytes take on their way to shared memory."""
    return 0 if chip_of(problem.device).async_copies else size // 4 // tiling.mma_threads


def _layouts(tiles: Tiling, may_pair: bool) -> Iterator[Tiling]:
    """The ways to share the tiles among a block's warps."""
    for count, holds, pairs in product((2, 1), (True, False), {False, may_pair}):
        tiling = replace(tiles, tiles_per_warp=count, holds_rows=holds, warp_pairs=pairs)
        if 0 < tiling.mma_threads <= _MOST_THREADS:
            yield tiling


def _best(device: Device, layouts: Iterator[Tiling], needs: Needs) -> Tiling | None:
    """Eight warps on a compute unit come first, then the fewest reads of shared memory."""

    def merit(tiling: Tiling) -> tuple[int, ...]:
        threads = tiling.blocks_per_unit * tiling.mma_threads
        reuse = tiling.tiles_per_warp, not tiling.warp_pairs
        return min(threads, _MOST_THREADS), *reuse, threads, tiling.holds_rows

    fitting = []
    for tiling in layouts:
        registers, size = needs(tiling)
        size += _JOB_BYTES
        for blocks in range(1, _MOST_BLOCKS + 1):
            share = _UNIT_REGISTERS // tiling.mma_threads // blocks // 8 * 8
            has_registers = registers <= min(share, _MOST_REGISTERS)
            if has_registers and size <= shared_bytes_each(device, blocks):
                padded = _padded_for_stand_in(device, size)
                fitting.append(replace(tiling, blocks_per_unit=blocks, shared_bytes=padded))
    return max(fitting, key=merit, default=None)


def _padded_for_stand_in(device: Device, size: int) -> int:
    """So that no more blocks share a compute unit of a Hopper than of the chip it stands in for."""
    counts = range(2, _MOST_BLOCKS + 1)
    too_many = next((count for count in counts if size > shared_bytes_each(device, count)), None)
    if not device.stand_in or too_many is None:
        return size
    return max(size, shared_bytes_each(describe_device(device.stand_in), too_many) + 1024)
