"""A paged call as the parameters of csrc/cuda/serving/arguments.cuh."""

from itertools import chain
from typing import NamedTuple

from torch import Tensor

from attnkit.backends.common.scores import score_scale
from attnkit.backends.common.streams import WholePages
from attnkit.backends.cuda.arguments import NO_MAP, head_table, head_table_fields, tensor_map
from attnkit.dispatch.calls import OPEN
from attnkit.dispatch.serving_calls import PagedCall
from attnkit.functions.ranges import LONGEST
from attnkit.runtime import Recorder
from attnkit.runtime.parameters import Parameter, Pointer, Struct, TensorMap

BOX_KEYS = 16
"""`PageBoxes::kBoxKeys`."""
BATCH = Struct(
    "Batch",
    "q_offsets:P kv_starts:P kv_lengths:P prefix_ranges:P table:P faults:P table_stride:q size:i "
    "tokens:i kv_heads:i q_len:i capacity:i page_count:i page_size:i range_count:i left:i right:i "
    "qq_size:i short_q_len:i only_short:i",
)
_SOURCES = [
    f"{name}.data:P {name}.outer_stride:q {name}.offset_stride:q {name}.head_stride:q"
    for name in ("q", "q_latent", "k", "v", "k_scales", "v_scales")
]
SOURCES = Struct("PlainSources", " ".join(_SOURCES[:4]))
SCALED_SOURCES = Struct("ScaledSources", " ".join(_SOURCES))
OPTIONS = Struct(
    "Options",
    head_table_fields("slopes", "scales.q", "scales.k", "scales.v")
    + " sinks:P qq_bias:P scale.inner:f scale.outer:f scale.outer_log2:f scale.outer_inverse:f",
)
RESULTS = Struct(
    "Results",
    "out:P lse:P token_stride:q head_stride:q piece_outs:P piece_weights:P merge_tasks:P "
    "piece_rows:i task_count:i",
)
SCHEDULE = Struct(
    "Schedule",
    "counter:P tiles:i columns:i most_pieces:i least_steps:i longest:i short_tiles:i turns:i",
)
MERGE_TASK = Struct(
    "MergeTask",
    "pieces:i first_slot:i second_slot:i slot_stride:i lines.sequence:i lines.first_token:i "
    "lines.kv_head:i lines.first:i lines.count:i",
)
COPIED_KEYS = Struct("CopiedKeys", "end:i row_of_key_0:i")
WIDENED_KEYS = Struct("WidenedKeys", "sequences:P rows:i least_lines:i")
STRUCTS = (
    *(BATCH, SOURCES, SCALED_SOURCES, OPTIONS, RESULTS),
    *(SCHEDULE, MERGE_TASK, COPIED_KEYS, WIDENED_KEYS),
)
SLOT_LISTS = Struct(
    "SlotLists", "slots:P counts:P table:P lengths:P note:P stride:q tokens:i topk:i last_slot:i"
)


def capacity(call: PagedCall) -> int:
    """The most keys that a sequence can have. How whole pages are cut must not depend on that."""
    if isinstance(call, WholePages):
        return OPEN - 1
    most = OPEN - 1 if call.functions is None else LONGEST
    return min(call.capacity, most)


class Sequences(NamedTuple):
    """Which of a packed batch a launch takes: those of up to `short_q_len` queries, or the rest."""

    short_q_len: int = 0
    only_short: bool = False


def pack_batch(
    steps: Recorder, call: PagedCall, faults: Tensor | None, sequences: Sequences
) -> Parameter:
    page_count, page_size, kv_heads, _ = call.k_pages.shape
    table, ranges = call.block_table, call.prefix_ranges
    whole = False
    most: Pointer = capacity(call)
    if isinstance(call, WholePages):
        whole, page_size = True, OPEN
        most = steps.keys.length if steps.keys else call.length
    return BATCH.pack(
        steps.pointer(call.cu_seqlens_q),
        steps.pointer(call.kv_starts),
        0 if whole else steps.address(call.kv_lengths),
        steps.pointer(ranges),
        0 if whole else steps.address(table),
        steps.pointer(faults),
        table.stride(0),
        table.shape[0],
        call.q.shape[0],
        kv_heads,
        call.max_seqlen_q if call.cu_seqlens_q is None else 0,
        most,
        min(page_count, 2**31 - 1),
        min(page_size, OPEN),
        0 if ranges is None else ranges.shape[1],
        *call.reach,
        0 if call.qq_bias is None else call.qq_bias.shape[0],
        *sequences,
    )


def _source(steps: Recorder, tensor: Tensor) -> tuple[Pointer, ...]:
    strides, size = tensor.stride(), tensor.itemsize
    offset_stride = strides[1] if len(strides) == 4 else 0
    return steps.address(tensor), strides[0] * size, offset_stride * size, strides[-2] * size


def pack_sources(steps: Recorder, call: PagedCall, q: Tensor, k: Tensor) -> Parameter:
    """In MLA `q` and `k` are the rope parts, and `call` has the latent ones."""
    tensors = [q, call.q, k, call.v_pages]
    if (k_scales := call.k_page_scales) is not None:
        tensors += [k_scales, k_scales if call.v_page_scales is None else call.v_page_scales]
    sources = [_source(steps, x) for x in tensors]
    for index, (batch, head, row) in enumerate(steps.keys[1:] if steps.keys else (), 2):
        sources[index] = sources[index][0], batch, row, head
    return (SOURCES if k_scales is None else SCALED_SOURCES).pack(*chain(*sources))


def page_map(steps: Recorder, pool: Tensor | None) -> Parameter | TensorMap:
    """One of `PageBoxes`' maps. A pool without pages cannot have one, and is never read."""
    if pool is None or not len(pool):
        return NO_MAP
    return tensor_map(steps, pool.transpose(1, 2), BOX_KEYS, packed=False)


def pack_options(steps: Recorder, call: PagedCall) -> Parameter:
    return OPTIONS.pack(
        *head_table(steps, call.alibi_slopes),
        *head_table(steps, call.q_scale),
        *head_table(steps, call.k_scale),
        *head_table(steps, call.v_scale),
        steps.pointer(call.sinks),
        steps.pointer(call.qq_bias),
        *score_scale(call.scale, call.softcap),
    )
