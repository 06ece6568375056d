"""Launches the scan that tells a kernel which tiles of a mask function are empty, full or mixed."""

from torch import Tensor

from attnkit.backends.common.captured import captured_struct, pack_captured
from attnkit.backends.cuda.arguments import MASK_TILES, SHAPE, pack_shape, tile_count
from attnkit.backends.cuda.chips import target_of
from attnkit.backends.cuda.compiler import Program
from attnkit.backends.cuda.mask_scan import STATES_BYTES, STATES_TILES, bits_bytes
from attnkit.backends.cuda.runtime import Function
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.problem import Problem
from attnkit.functions import cpp
from attnkit.runtime import Recorder
from attnkit.runtime.parameters import Parameter, Pointer, Struct, pointer

_SLICES = Struct("FunctionScanShape", "heads:i blocks:i extra_blocks:i lines:i")
_THREADS = 512
# The bits of mixed tiles spare each head an evaluation. These keep their memory linear.
_MOST_BITS_PER_LINE, _MOST_BITS_BYTES = 32, 2**27


class FunctionScan:
    """The scan for one function and tile shape. It runs on every call, so it is never stale."""

    def __init__(self, problem: Problem, own: int, streamed: int, owns_keys: bool) -> None:
        traced = problem.program
        assert traced is not None
        assert traced.visible is not None
        self._own, self._streamed, self._owns_keys = own, streamed, owns_keys
        self._reads = traced.visible.reads
        self._keeps_first_keys = owns_keys and "varlen" not in problem.features
        tile = (streamed, own) if owns_keys else (own, streamed)
        program = Program(
            path="cuda/function_scan.cu",
            target=target_of(problem.device),
            dtype="float16",
            constants={
                "own_rows": own,
                "streamed_rows": streamed,
                "owns_keys": owns_keys,
                "packed": "varlen" in problem.features,
            },
            hook=cpp.source(traced) + cpp.bounds_source(traced, *tile),
            structs=(SHAPE, MASK_TILES, _SLICES, captured_struct(traced)),
        )
        self.function = Function(program, "attnkit_function_scan")

    def __call__(
        self, steps: Recorder, call: ForwardCall, counter: Pointer, faults: Tensor | None
    ) -> Parameter:
        """The `MaskTiles`. What the function does not read is scanned once."""
        batch, heads, own, _ = call.q.shape
        streamed = call.k.shape[2]
        if self._owns_keys:
            own, streamed = streamed, own
        by_batch, by_head = "batch" in self._reads, "head" in self._reads
        batch, heads = batch if by_batch else 1, heads if by_head else 1
        own_tiles, tiles = tile_count(call, own, self._own), -(-streamed // self._streamed)
        slices, states = batch * heads, -(-tiles // STATES_TILES)
        each = bits_bytes(self._own, self._streamed)
        bits = min(tiles, _MOST_BITS_PER_LINE, _MOST_BITS_BYTES // each // (slices * own_tiles))
        # The bits of the first keys take the room of so many lines before each slice.
        spare = -(-tiles // bits) if self._keeps_first_keys and bits else 0
        extra_blocks = states - 1 if self._keeps_first_keys else 0
        lines, blocks = spare + own_tiles, extra_blocks + own_tiles
        layout = MASK_TILES.pack(
            steps.scratch((slices * lines - spare) * states * STATES_BYTES),
            steps.scratch(slices * lines * bits * each).plus(spare * bits * each),
            *(heads * lines * by_batch, lines * by_head, 1, 1),
            states,
            bits,
        )
        self.function.launch(
            steps,
            slices * blocks,
            _THREADS,
            pack_shape(steps, call),
            pack_captured(steps, call.functions, faults),
            layout,
            _SLICES.pack(heads, blocks, extra_blocks, lines),
            pointer(counter),
        )
        return layout
