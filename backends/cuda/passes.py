"""What the forward and backward kernels share on the host: specialisation, schedule, launch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from attnkit.backends.common.captured import captured_struct
from attnkit.backends.common.sizes import ceil_div
from attnkit.backends.cuda.arguments import (
    MASK_TILES,
    NO_MAP,
    SCHEDULE,
    SOURCE,
    STRUCTS,
    key_maps,
    pack_key_sources,
    pack_source,
    tensor_map,
    tile_count,
)
from attnkit.backends.cuda.chips import chip_of, shared_bytes_each, target_of
from attnkit.backends.cuda.compiler import Program
from attnkit.backends.cuda.function_scan import FunctionScan
from attnkit.backends.cuda.mask_scan import MaskScan
from attnkit.backends.cuda.runtime import Function, Gpu
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.problem import Problem
from attnkit.functions import cpp
from attnkit.runtime import Recorder
from attnkit.runtime.parameters import Parameter, Pointer, Struct, TensorMap

GROUP_ROWS = 64
GROUP_THREADS = 128
CHUNK = 64
SCHEDULES = ("tiles", "paired")
_WARP_ROWS = 16
_WIDEST_RESULT = 256
_LEAST_SECTION_WAVES = 2
_MOST_UNSCANNED_KEYS = 128
"""So few keys have no tiles to skip, so a kernel reads their padding mask itself."""
_MOST_UNSCANNED_PAIRS = 2**20
"""Any other mask is slower to read, which pays only where launches take most of the time."""
_WIDEST_IN_TWO_BLOCKS = 192
"""A `wgmma` must fit the 128 registers that a thread then starts with."""


def is_fp8(dtype: str) -> bool:
    return dtype.startswith("float8")


def on_hopper(problem: Problem) -> bool:
    return chip_of(problem.device).hopper


def has_mask(problem: Problem) -> bool:
    """A tensor or a function. A kernel gets the same `MaskTiles` from either."""
    return not problem.features.isdisjoint(("mask", "mask_mod"))


def _padded(dim: int) -> int:
    step = 32 if dim <= _WIDEST_RESULT else 2 * CHUNK
    return -(-dim // step) * step


def padded_dims(problem: Problem) -> tuple[int, int]:
    """The 16-bit columns that the kernel computes with. The extra ones are loaded as zeros."""
    return _padded(problem.head_dim) // (1 + is_fp8(problem.dtype)), _padded(problem.value_dim)


def slice_width(columns: int) -> int:
    """How many of a result's padded columns one launch sums. The others repeat its scores."""
    return columns if columns <= _WIDEST_RESULT else columns // 2


def tile_bytes(rows: int, *dims: int) -> int:
    """The shared memory of one tile for each of `dims`."""
    return sum(rows * -(-dim // CHUNK) * 128 for dim in dims)


def rooms(problem: Problem, groups: int, widest_result: int) -> list[tuple[int, int]]:
    """How many blocks could share a compute unit, the most first, and each one's shared memory.

    Two blocks of one warpgroup cover each other's softmax, and their pauses between tiles.
    """
    twins = groups == 1 and widest_result <= _WIDEST_IN_TWO_BLOCKS
    return [(blocks, shared_bytes_each(problem.device, blocks)) for blocks in (*[2] * twins, 1)]


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A block keeps `own` rows of queries or keys, and streams tiles of the other axis."""

    own: int
    streamed: int
    stages: int
    shared_bytes: int = 0
    blocks_per_unit: int = 1
    owns_keys: bool = False
    heads: int = 1
    """How many query heads share each tile of keys. The block keeps `own` rows of each."""
    stages_mask: bool = False
    """Whether each stage has room for a tile of a 16-bit bias."""
    stages_output: bool = False
    """Whether results leave through shared memory and the copy engine."""
    tiles_per_warp: int = 1
    """In how many groups of 64 own rows each warp of an `mma.sync` kernel has 16."""
    holds_rows: bool = False
    """Whether such a kernel keeps its own Q (backward: V or dO) in registers alone."""
    warp_pairs: bool = False
    """Whether one warp sums dV and another dK of the same keys."""

    @property
    def mma_threads(self) -> int:
        return self.own // GROUP_ROWS // self.tiles_per_warp * (1 + self.warp_pairs) * GROUP_THREADS


class Schedule(NamedTuple):
    """A grid, and the order in which its blocks take tiles."""

    blocks: int
    counted: bool
    """Whether blocks draw their next tile from a counter."""
    fields: tuple[int, ...]

    def pack(self, counter: Pointer) -> Parameter:
        """For one launch, which needs a counter of its own that starts at 0."""
        return SCHEDULE.pack(counter if self.counted else 0, *self.fields)


class Pass:
    """One launch of a dense kernel, and the mask scan before it.

    Hopper's kernels are persistent, and the others have a block for each tile.
    `widths` are the columns of the matmuls' results, apart from the scores.
    """

    def __init__(
        self,
        problem: Problem,
        tiling: Tiling,
        dims: tuple[int, int],
        *,
        paired: bool,
        scales_first: bool,
        constants: Mapping[str, int | bool],
        widths: Sequence[int],
        structs: Sequence[Struct] = (),
    ) -> None:
        features = problem.features
        head_dim, value_dim = dims
        self.tiling = tiling
        self.packed = "varlen" in features
        self._paired = paired
        self._padding = "padding_mask" in features and "float_mask" not in features
        self._ragged = not features.isdisjoint(("causal", "window", "varlen"))
        self._streamed_row_bytes = 2 * (head_dim + value_dim)
        self.on_hopper = on_hopper(problem)
        self.threads = (tiling.own * tiling.heads // GROUP_ROWS + 1) * GROUP_THREADS
        if not self.on_hopper:
            self.threads, structs = tiling.mma_threads, (*structs, SOURCE)
            constants = {
                **constants,
                "tiles_per_warp": tiling.tiles_per_warp,
                "holds_rows": tiling.holds_rows,
                "warp_pairs": tiling.warp_pairs,
                "head_width": problem.head_dim,
                "value_width": problem.value_dim,
            }
        program = Program(
            path=f"cuda/{'' if self.on_hopper else 'mma/'}{problem.op}.cu",
            target=target_of(problem.device),
            dtype="bfloat16" if is_fp8(problem.dtype) else problem.dtype,
            formats={"dotted": problem.dtype},
            constants={
                "head_dim": head_dim,
                "value_dim": value_dim,
                "own_rows": tiling.own,
                "streamed_rows": tiling.streamed,
                "stages": tiling.stages,
                "crowded": False,
                "shared_bytes": tiling.shared_bytes,
                "blocks_per_unit": tiling.blocks_per_unit,
                "owns_keys": tiling.owns_keys,
                "packed": self.packed,
                "scale_first": scales_first,
                "mask": has_mask(problem),
                "padding": self._padding,
                "staged_mask": tiling.stages_mask,
                "staged_output": tiling.stages_output,
                **{f: f in features for f in ("softcap", "alibi", "float_mask", "dropout")},
                **constants,
            },
            if_it_spills={} if self.on_hopper else {"crowded": True},
            hook=cpp.source(problem.program),
            matmul_widths=(tiling.streamed, *widths) if self.on_hopper else (),
            structs=(*STRUCTS, captured_struct(problem.program), *structs),
        )
        self.function = Function(program, f"attnkit_{problem.op}", tiling.shared_bytes)
        self.scan: MaskScan | FunctionScan | None = None
        tile = tiling.own, tiling.streamed, tiling.owns_keys
        if "mask" in features:
            self.scan = MaskScan(problem, *tile)
        elif "mask_mod" in features:
            self.scan = FunctionScan(problem, *tile)

    @property
    def functions(self) -> list[Function]:
        return [self.function, *([self.scan.function] if self.scan else [])]

    def input(self, steps: Recorder, tensor: Tensor, rows: int) -> Parameter | TensorMap:
        """The parameter through which the kernel loads tiles of so many rows."""
        if self.on_hopper:
            return tensor_map(steps, tensor, rows, self.packed)
        return pack_source(steps, tensor)

    def key_inputs(self, steps: Recorder, k: Tensor, v: Tensor) -> Sequence[Parameter | TensorMap]:
        """Those of a forward pass's k and v, which follow `Recorder.keys`."""
        if self.on_hopper:
            return key_maps(steps, k, v, self.tiling.streamed, self.packed)
        return pack_key_sources(steps, k, v)

    def output_map(self, steps: Recorder, result: Tensor) -> Parameter | TensorMap:
        """The parameter through which the warps of a Hopper store their rows of a result."""
        return self.input(steps, result, _WARP_ROWS) if self.tiling.stages_output else NO_MAP

    def scans(self, call: ForwardCall) -> bool:
        keys = call.k.shape[2]
        if call.mask is None or keys > _MOST_UNSCANNED_KEYS:
            return self.scan is not None
        return not self._padding and call.q.shape[:3].numel() * keys > _MOST_UNSCANNED_PAIRS

    def is_uneven(self, call: ForwardCall) -> bool:
        """Whether its tiles may take different numbers of steps."""
        return self._ragged or self.scans(call)

    def scan_mask(
        self, steps: Recorder, call: ForwardCall, counter: Pointer = 0, faults: Tensor | None = None
    ) -> Parameter:
        """The `MaskTiles`. A scan also sets `counter` to 0, and reports a function's bad index."""
        if self.scan is None or not self.scans(call):
            return MASK_TILES.zeros
        return self.scan(steps, call, counter, faults)

    def schedule(self, gpu: Gpu, call: ForwardCall, heads: int) -> Schedule:
        """How to share out the tiles of `heads` heads a batch."""
        batch, q_heads, q_len, _ = call.q.shape
        _, kv_heads, kv_len, _ = call.k.shape
        owns_keys = self.tiling.owns_keys
        tiles = tile_count(call, kv_len if owns_keys else q_len, self.tiling.own)
        all_heads = batch * heads
        count = all_heads * (-(-tiles // 2) if self._paired else tiles)
        resident = gpu.units * self.tiling.blocks_per_unit
        counted = count > resident and self.is_uneven(call) and not self._paired
        section, tail = (all_heads, 0) if count <= resident else (1, all_heads)
        if counted:
            streamed_rows = q_len * q_heads // heads if owns_keys else kv_len
            sharing = 1 if owns_keys else heads // kv_heads
            streamed_bytes = streamed_rows * self._streamed_row_bytes
            one_head = heads == q_heads or not owns_keys
            # A pass that owns keys leaves half of the cache to the float32 sums of dQ.
            cached = gpu.l2_bytes // (streamed_bytes * (1 + (owns_keys and one_head)))
            section, tail = _sections(all_heads, tiles, sharing, cached, resident, one_head)
            # Dealing sorted tiles back and forth balances them as well, and needs no memset.
            counted = section < all_heads or self.packed or self.scans(call)
        shares = (heads // kv_heads, q_heads // heads) if owns_keys else (0, 0)
        fields = all_heads, tiles, section, tail, heads, self._paired, *shares
        if not self.on_hopper:
            return Schedule(count, False, fields)
        return Schedule(min(count, resident), counted, fields)


def _sections(
    heads: int, tiles: int, sharing: int, cached: int, resident: int, one_head: bool
) -> tuple[int, int]:
    """How many heads to interleave, and the first head of the last section.

    Runs of `sharing` heads stream the same bytes, and the L2 cache has room for `cached` runs.
    `one_head` is whether a tile streams the rows of just one head.
    """
    # Each half of the cache keeps its own copy of what both halves read.
    runs, fitting = heads // sharing, max(cached // 3, 1)
    # The last section's short tiles even out the finish only if there are enough of them.
    least = ceil_div(_LEAST_SECTION_WAVES * resident, tiles * sharing)
    # Tiles of several heads overflow the cache anyway. They then share rows only by starting
    # together, which works best in equal sections of about `least` runs.
    width = ceil_div(runs, ceil_div(runs, fitting if one_head else max(fitting, least)))
    tail = max(runs - least, 0) // width * width if one_head else runs
    return (width * sharing, tail * sharing) if tail else (heads, 0)
