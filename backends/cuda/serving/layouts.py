"""How a paged kernel's tiles take up a compute unit, and so which variants there are."""

from dataclasses import dataclass
from itertools import product

from attnkit.backends.common.latent import ROPE_DIM
from attnkit.backends.common.sizes import round_up
from attnkit.backends.common.stored_scales import has_stored_scales
from attnkit.backends.cuda.chips import chip_of, shared_bytes_each
from attnkit.backends.cuda.passes import GROUP_ROWS, GROUP_THREADS, is_fp8, rooms, tile_bytes
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.problem import Problem

NARROW_ROWS = 16
WIDEST_RESULT = 256
"""The most channels that one `wgmma` sums."""

_BOOKKEEPING_BYTES = 512
_MOST_STAGES = 8
_NARROW_RING_BYTES = 64 * 1024
"""Enough to keep the memory busy. A larger ring is slower."""
_TILE_REGISTERS = 160
"""What a thread's tiles may take of its 255 registers."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """`rows` lines meet `keys` keys at a time. Widths are head dims, padded with zeros."""

    rows: int
    keys: int
    head_dim: int
    """For MLA that of the rope part."""
    head_width: int
    value_width: int
    slices: int
    """How many warps, or warpgroups in a wide tile on Hopper, share the channels."""
    threads: int
    stages: int
    blocks_per_unit: int
    shared_bytes: int


def widens_in_registers(problem: Problem, rows: int) -> bool:
    """Whether 8-bit keys stay so in shared memory. That pays where each is read from it once.

    In MLA a warp's share of the rope part would be less than one load of 8-bit keys.
    """
    plain = is_fp8(problem.kv_dtype) and not has_stored_scales(problem)
    return plain and rows == NARROW_ROWS and problem.op == "paged"


def may_widen_ahead(problem: Problem) -> bool:
    """See widened_keys.py. A mask function may hide most of the keys that it would copy."""
    has_bytes = is_fp8(problem.kv_dtype) or problem.kv_dtype == "int8"
    is_plain = problem.op == "paged" and "mask_mod" not in problem.features
    return has_bytes and is_plain and chip_of(problem.device).hopper


def layout_of(problem: Problem, rows: int, keys: int, prefetch: bool) -> Layout | None:
    """None if such tiles do not fit the registers or the shared memory."""
    if chip_of(problem.device).hopper and rows > NARROW_ROWS:
        return _warpgroup_layout(problem, rows, keys, prefetch)
    return _warp_layout(problem, rows, keys, prefetch)


def _warp_layout(problem: Problem, rows: int, keys: int, prefetch: bool) -> Layout | None:
    """For warp_consumer.cuh."""
    chip, latent = chip_of(problem.device), problem.op == "mla_decode"
    head_dim, value_dim = ROPE_DIM if latent else problem.head_dim, problem.value_dim
    widest = max(head_dim, value_dim)
    slices, key_groups = 4 * NARROW_ROWS // rows, 1
    if rows == NARROW_ROWS:
        slices = 4 if widest > 256 else 2 if widest > 128 else 1
        key_groups = 4 // slices
    head_width = head_dim if latent else round_up(head_dim, 32 * slices)
    value_width, warp_keys = round_up(value_dim, 32 * slices), keys // key_groups
    if warp_keys not in ((16, 32) if slices > 1 or key_groups > 1 else (32, 64)):
        return None
    queries = head_width + value_width * latent
    if (queries // 4 + value_width // 2) // slices + warp_keys * 3 // 4 > _TILE_REGISTERS:
        return None
    per_column = 2 if widens_in_registers(problem, rows) else 1
    stage = tile_bytes(keys, head_width // per_column, value_width // per_column)
    dots = 2 * 4 * NARROW_ROWS * warp_keys * 4 if slices > 1 else 0
    results = (key_groups - 1) * slices * (value_width // slices // 4 + 2) * 32 * 4
    most = max(_NARROW_RING_BYTES // stage, 2)
    if not chip.hopper and (rows > NARROW_ROWS or has_stored_scales(problem)):
        most = 2
    units = [(blocks, shared_bytes_each(problem.device, blocks)) for blocks in (2, 1)]
    fitted = _fit(units, dots + results, stage, most if prefetch else 1, 1 + chip.async_copies)
    if fitted is None or (prefetch and not chip.async_copies):
        return None
    sizes = {"head_dim": head_dim, "head_width": head_width, "value_width": value_width}
    threads = (1 + chip.hopper) * GROUP_THREADS
    return Layout(rows=rows, keys=keys, slices=slices, threads=threads, **sizes, **fitted)


def _warpgroup_layout(problem: Problem, rows: int, keys: int, prefetch: bool) -> Layout | None:
    """For wide.cu."""
    latent = problem.op == "mla_decode"
    head_dim = ROPE_DIM if latent else problem.head_dim
    slices = 2 if problem.value_dim > WIDEST_RESULT else 1
    head_width = round_up(head_dim, 32)
    value_width = round_up(problem.value_dim, 128 if slices > 1 else 32)
    groups = rows // GROUP_ROWS * slices
    if groups > 2 or keys < 32 or (value_width // slices + keys) // 2 > _TILE_REGISTERS:
        return None
    if slices > 1 and "mask_mod" in problem.features:
        # The second warpgroup is not told which steps the function hides.
        return None
    stage = tile_bytes(keys, head_width, value_width)
    fixed = tile_bytes(rows, head_width, value_width * latent)
    fixed += GROUP_THREADS * (keys + 8) * (slices > 1)
    fitted = _fit(
        rooms(problem, groups, value_width), fixed, stage, _MOST_STAGES if prefetch else 1
    )
    if fitted is None:
        return None
    sizes = {"head_dim": head_dim, "head_width": head_width, "value_width": value_width}
    threads = (groups + 1) * GROUP_THREADS
    return Layout(rows=rows, keys=keys, slices=slices, threads=threads, **sizes, **fitted)


def _fit(
    units: list[tuple[int, int]], fixed: int, stage: int, most: int, least_if_shared: int = 2
) -> dict[str, int] | None:
    """Up to `most` stages, and two at least unless `most` is 1. `rooms` gives the `units`."""
    fixed = round_up(fixed + _BOOKKEEPING_BYTES, 1024)
    *shared, alone = units
    blocks, room = next((u for u in shared if fixed + least_if_shared * stage <= u[1]), alone)
    stages = min((room - fixed) // stage, most)
    if stages < min(most, 2):
        return None
    return {"stages": stages, "blocks_per_unit": blocks, "shared_bytes": fixed + stages * stage}


def decode_layout(problem: Problem) -> Layout | None:
    """For the sequences of a `mixed` batch whose queries fit one narrow tile."""
    packed = problem.op == "paged" and "varlen" in problem.features
    if not packed or problem.heads // problem.kv_heads > NARROW_ROWS:
        return None
    itemsize = 1 if widens_in_registers(problem, NARROW_ROWS) else 2
    key_bytes = (problem.head_dim + problem.value_dim) * itemsize
    widths = sorted((128, 64, 32, 16), key=lambda keys: keys * key_bytes > _NARROW_RING_BYTES // 2)
    prefetch = chip_of(problem.device).async_copies
    layouts = (layout_of(problem, NARROW_ROWS, keys, prefetch) for keys in widths)
    return next(filter(None, layouts), None)


def variants(problem: Problem) -> list[Knobs]:
    # Where stream-K cuts a sequence depends on all the others.
    schedules = ["tiles"] if "batch_invariant" in problem.features else ["tiles", "stream_k"]
    mixed = ["mixed"] if len(schedules) > 1 and decode_layout(problem) else []
    heights = (64, 16, 128 if chip_of(problem.device).hopper else 32)
    return [
        {"block_m": rows, "block_n": keys, "prefetch": prefetch, "schedule": schedule}
        for prefetch, rows, keys in product((True, False), heights, (64, 128, 32, 16))
        if layout_of(problem, rows, keys, prefetch)
        for schedule in schedules + mixed * (rows > NARROW_ROWS)
    ]
