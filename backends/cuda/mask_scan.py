"""Launches the scan that tells a kernel which tiles of a mask are empty, full or mixed."""

from torch import Tensor

from attnkit.backends.common.sizes import broadcast_strides
from attnkit.backends.cuda.arguments import MASK, MASK_TILES, pack_mask
from attnkit.backends.cuda.chips import target_of
from attnkit.backends.cuda.compiler import Program
from attnkit.backends.cuda.runtime import Function
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.problem import Problem
from attnkit.runtime import Recorder
from attnkit.runtime.parameters import Parameter, Pointer, Struct, pointer

_SCAN_SHAPE = Struct("ScanShape", "heads:i rows:i keys:i")
_THREADS = 256
STATES_TILES, STATES_BYTES = 32, 16
"""Of one `TileStates`."""


def bits_bytes(own: int, streamed: int) -> int:
    """Of one tile's `MaskWord`s."""
    return own * (8 if streamed <= 64 else 16)


class MaskScan:
    """The scan for one tile shape. It runs on every call, so it can never be stale."""

    def __init__(self, problem: Problem, own: int, streamed: int, owns_keys: bool) -> None:
        self._owns_keys = owns_keys
        self._rows, self._keys = (streamed, own) if owns_keys else (own, streamed)
        self._tile_bytes = bits_bytes(own, streamed)
        constants = {
            "own_rows": own,
            "streamed_rows": streamed,
            "owns_keys": owns_keys,
            "float_mask": "float_mask" in problem.features,
        }
        program = Program(
            path="cuda/mask_scan.cu",
            target=target_of(problem.device),
            dtype="float16",
            constants=constants,
            structs=(MASK, MASK_TILES, _SCAN_SHAPE),
        )
        self.function = Function(program, "attnkit_mask_scan")

    def __call__(
        self, steps: Recorder, call: ForwardCall, counter: Pointer, faults: Tensor | None
    ) -> Parameter:
        """The `MaskTiles`."""
        mask = call.mask
        assert mask is not None
        varies = [stride != 0 for stride in broadcast_strides(mask)]
        # A broadcast axis is scanned once: one slice, or one whole tile.
        batch, heads, rows, keys = (
            size if varied else once
            for size, varied, once in zip(
                mask.shape, varies, (1, 1, self._rows, self._keys), strict=True
            )
        )
        row_tiles, key_tiles = -(-rows // self._rows), -(-keys // self._keys)
        own, streamed = (key_tiles, row_tiles) if self._owns_keys else (row_tiles, key_tiles)
        lines, states = batch * heads * own, -(-streamed // STATES_TILES)
        count = lines * streamed
        tiles = MASK_TILES.pack(
            steps.scratch(lines * states * STATES_BYTES),
            steps.scratch(count * self._tile_bytes),
            heads * own * varies[0],
            own * varies[1],
            *(varies[:1:-1] if self._owns_keys else varies[2:]),
            states,
            streamed,
        )
        shape = _SCAN_SHAPE.pack(heads, rows, keys)
        self.function.launch(
            steps, count, _THREADS, pack_mask(steps, mask), tiles, shape, pointer(counter)
        )
        return tiles
