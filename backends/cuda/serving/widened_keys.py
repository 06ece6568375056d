"""The host's half of csrc/cuda/serving/widened_keys.cuh: a 16-bit copy of a prefill's keys."""

import torch

from attnkit.backends.common.sizes import round_up
from attnkit.backends.cuda.arguments import tensor_map
from attnkit.backends.cuda.compiler import Program
from attnkit.backends.cuda.passes import GROUP_THREADS, tile_bytes
from attnkit.backends.cuda.runtime import Function, gpu_at
from attnkit.backends.cuda.serving import arguments
from attnkit.backends.cuda.serving.layouts import Layout
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import OPEN
from attnkit.dispatch.serving_calls import PagedCall
from attnkit.runtime import Recorder
from attnkit.runtime.parameters import Parameter, TensorMap, pointer

_BLOCKS_PER_UNIT = 3
_MOST_ROWS = 2**24
"""So that the kernel's counts fit 32 bits, however much room it is allowed."""


class KeyWidener:
    """Launches the second kernel of a `wide.cu` program."""

    def __init__(self, program: Program, layout: Layout, knobs: Knobs) -> None:
        self._step = layout.keys
        self._least_lines = min(max(int(knobs.get("min_widened_rows", 0)), 1), OPEN)
        self._most_bytes = int(knobs.get("max_widened_mib", 0)) << 20
        shared_bytes = tile_bytes(layout.keys, layout.head_width, layout.value_width)
        self.function = Function(program, "attnkit_widen_keys", shared_bytes)

    def record(
        self, steps: Recorder, call: PagedCall, batch: Parameter, sources: Parameter
    ) -> list[Parameter | TensorMap]:
        """The attention's parameters for the copy. Empty if no sequence is likely to repay one."""
        rows, kv_heads = self._rows(call), call.k_pages.shape[2]
        if rows <= 0:
            return []
        shapes = [(1, kv_heads, rows, pool.shape[3]) for pool in (call.k_pages, call.v_pages)]
        copies = [steps.empty(shape, torch.float16) for shape in shapes]
        maps = [tensor_map(steps, copy, self._step, packed=False) for copy in copies]
        sequences = steps.scratch(arguments.COPIED_KEYS.size * len(call.kv_lengths))
        self.function.launch(
            steps,
            min(rows // self._step * kv_heads, _BLOCKS_PER_UNIT * gpu_at(steps.device).units),
            GROUP_THREADS,
            batch,
            sources,
            arguments.WIDENED_KEYS.pack(sequences, rows, self._least_lines),
            *maps,
        )
        return [*maps, pointer(sequences)]

    def _rows(self, call: PagedCall) -> int:
        """How many keys to make room for. Only speed depends on it, so the hints will do."""
        tokens, heads, head_dim = call.q.shape
        pages, page_size, kv_heads, _ = call.k_pages.shape
        group, window, batch = heads // kv_heads, sum(call.reach) + 1, len(call.kv_lengths)
        # Without a hint, every other sequence is taken to have a query.
        queries = call.max_seqlen_q if call.max_seqlen_q < tokens else tokens - batch + 1
        if min(queries, window) * group < self._least_lines:
            return 0
        sequences = min(batch, tokens * group // self._least_lines)
        keys = min(call.max_seqlen_k, call.capacity, window + queries, pages * page_size)
        room = self._most_bytes // (2 * kv_heads * (head_dim + call.v_pages.shape[3]))
        most = min(room, _MOST_ROWS) // self._step * self._step
        return min(sequences * round_up(keys, self._step), most)
