"""A dense or packed call as the parameters of csrc/cuda/arguments.cuh."""

from itertools import chain

import torch
from torch import Tensor

from attnkit.backends.common.dropout import threshold
from attnkit.backends.common.scores import score_scale
from attnkit.backends.common.sizes import broadcast_strides
from attnkit.dispatch.calls import ForwardCall
from attnkit.runtime import Recorder
from attnkit.runtime.parameters import Parameter, Pointer, Struct, TensorMap


def head_table_fields(*names: str) -> str:
    """The fields of some `HeadTable` members, for a `Struct`."""
    return " ".join(f"{name}.data:P {name}.batch_stride:q {name}.head_stride:q" for name in names)


SHAPE = Struct(
    "Shape",
    "q_offsets:P k_offsets:P batch:i heads:i group:i q_len:i kv_len:i q_offset:i bottom_right:i "
    "left:i right:i",
)
SCHEDULE = Struct(
    "Schedule",
    "counter:P order.heads:i order.tiles:i order.section:i tail:i heads_per_batch:i paired:i "
    "shares:i share_heads:i",
)
SCORING = Struct(
    "Scoring",
    "slopes:P sinks:P seed:P slope_batch_stride:i slope_head_stride:i scale.inner:f scale.outer:f "
    "scale.outer_log2:f scale.outer_inverse:f drop_threshold:I keep_factor:f seed_in_memory:i",
)
ROWS = Struct("Rows", "data:P batch_stride:q head_stride:q row_stride:q width:i")
SOURCE = Struct("Source", "data:P batch_stride:q head_stride:q row_stride:q")
MASK = Struct(
    "Mask",
    "entries:P head_scales:P batch_stride:q head_stride:q row_stride:q key_stride:q type:i "
    "has_pairs:i is_staged:i",
)
MASK_TILES = Struct(
    "MaskTiles",
    "states:P bits:P batch_stride:i head_stride:i own_stride:i streamed_stride:i "
    "states_per_line:i bits_per_line:i",
)
ROW_SCRATCH = Struct(
    "RowScratch",
    "pairs:P d_query:P lse:P bad_offsets:P counters:P rows_per_head:i granule:i mask_copy_stride:i",
)
MASK_GRADIENT = Struct("MaskGradient", "sums:P rounded:P count:q type:i copies:i")
HEAD_SCALES = Struct("HeadScales", head_table_fields("q", "k", "v"))
STRUCTS = (SHAPE, SCHEDULE, SCORING, ROWS, MASK, MASK_TILES, MASK_GRADIENT, ROW_SCRATCH)
NO_MAP = Parameter(bytes(128))
"""In place of a `TensorMap` that the kernel does not use."""

_MASK_TYPES = (torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_UINT16, _SWIZZLE_128, _PROMOTE_L2_TO_128 = 1, 3, 2
_BOX_COLUMNS = 64


def head_table(steps: Recorder, tensor: Tensor | None) -> tuple[Pointer, ...]:
    return (0, 0, 0) if tensor is None else (steps.address(tensor), *tensor.stride())


def tile_count(call: ForwardCall, length: int, rows: int) -> int:
    """The tiles of an axis. A packed one has the slots that csrc/common/segments.h describes."""
    if call.cu_seqlens_q is None:
        return -(-length // rows)
    return length // rows + call.cu_seqlens_q.numel() + 1


def pack_shape(steps: Recorder, call: ForwardCall) -> Parameter:
    batch, heads, q_len, _ = call.q.shape
    _, kv_heads, kv_len, _ = call.k.shape
    offsets = call.cu_seqlens_q
    return SHAPE.pack(
        steps.pointer(offsets),
        steps.pointer(call.cu_seqlens_k),
        batch if offsets is None else offsets.numel() - 1,
        heads,
        heads // kv_heads,
        q_len,
        steps.keys.length if steps.keys else kv_len,
        call.q_offset or 0,
        call.q_offset is None,
        *call.reach,
    )


def pack_scoring(steps: Recorder, call: ForwardCall) -> Parameter:
    slopes, *slope_strides = head_table(steps, call.alibi_slopes)
    return SCORING.pack(
        slopes,
        steps.pointer(call.sinks),
        steps.pointer(call.seed),
        *slope_strides,
        *score_scale(call.scale, call.softcap),
        threshold(call.dropout_p) if call.dropout_p else 0,
        1 / (1 - call.dropout_p),
        isinstance(call.seed, Tensor),
    )


def pack_head_scales(steps: Recorder, call: ForwardCall) -> Parameter:
    if call.q_scale is None:
        return HEAD_SCALES.zeros
    scales = call.q_scale, call.k_scale, call.v_scale
    return HEAD_SCALES.pack(*chain(*(head_table(steps, scale) for scale in scales)))


def pack_rows(steps: Recorder, tensor: Tensor) -> Parameter:
    return ROWS.pack(steps.address(tensor), *tensor.stride()[:3], tensor.shape[3])


def pack_source(steps: Recorder, tensor: Tensor) -> Parameter:
    return SOURCE.pack(steps.address(tensor), *(2 * stride for stride in tensor.stride()[:3]))


def pack_key_sources(steps: Recorder, k: Tensor, v: Tensor) -> list[Parameter]:
    """Those of k and v, which follow `Recorder.keys`."""
    if steps.keys is None:
        return [pack_source(steps, k), pack_source(steps, v)]
    pairs = (k, steps.keys.k_strides), (v, steps.keys.v_strides)
    return [SOURCE.pack(steps.address(tensor), *strides) for tensor, strides in pairs]


def pack_mask(
    steps: Recorder, mask: Tensor | None, head_scales: Tensor | None = None, staged: bool = False
) -> Parameter:
    if mask is None:
        return MASK.zeros
    addresses = steps.address(mask), steps.pointer(head_scales)
    strides = batch, head, row, key = broadcast_strides(mask)
    is_even = (batch | head | row | steps.misalignment(mask) // mask.itemsize) % 2 == 0
    has_pairs = is_even and key == 1
    return MASK.pack(*addresses, *strides, _MASK_TYPES.index(mask.dtype), has_pairs, staged)


def mask_map(steps: Recorder, call: ForwardCall, rows: int) -> TensorMap | None:
    """For a bias in the queries' dtype whose rows the copy engine can read. Otherwise None."""
    mask = call.mask
    if mask is None or mask.dtype != call.q.dtype:
        return None
    batch, head, row, key = broadcast_strides(mask)
    if key != 1 or not row or (2 * (batch | head | row) | steps.misalignment(mask)) % 16:
        return None
    return tensor_map(steps, mask, rows, packed=False)


def pack_mask_gradient(
    steps: Recorder, sums: Tensor | None, result: Tensor | None, copies: int
) -> Parameter:
    if sums is None or result is None:
        return MASK_GRADIENT.zeros
    rounded = 0 if result is sums else steps.address(result)
    return MASK_GRADIENT.pack(
        steps.address(sums), rounded, sums.numel(), _MASK_TYPES.index(result.dtype), copies
    )


def tensor_map(steps: Recorder, tensor: Tensor, rows: int, packed: bool) -> TensorMap:
    """Through this `load_tile` reads 16-bit elements, in swizzled boxes of `rows` by 128 bytes."""
    batch, heads, length, dim = tensor.shape
    # The stride of an axis of size 1 may be anything, but the driver wants it aligned too.
    batch_step, head_step, row_step = [2 * stride // 16 * 16 for stride in tensor.stride()[:3]]
    address = steps.address(tensor)
    if packed:
        batch_step = row_step = row_step if length > 1 else 0
        batch, length = length + 1, rows
        # The map starts a tile before the tensor; `load_tile` adds that much to every address.
        address = address.plus(-rows * row_step)
    sizes, strides = (dim, length, heads, batch), (row_step, head_step, batch_step)
    box = _BOX_COLUMNS, rows, 1, 1
    return TensorMap(address, _UINT16, sizes, strides, box, _SWIZZLE_128, _PROMOTE_L2_TO_128)


def key_maps(steps: Recorder, k: Tensor, v: Tensor, rows: int, packed: bool) -> list[TensorMap]:
    """Those of k and v, which follow `Recorder.keys`."""
    maps = [tensor_map(steps, x, rows, packed) for x in (k, v)]
    if steps.keys is None:
        return maps
    length, *strides = steps.keys
    return [
        fixed._replace(sizes=(fixed.sizes[0], length, *fixed.sizes[2:]), strides=own[::-1])
        for fixed, own in zip(maps, strides, strict=True)
    ]
