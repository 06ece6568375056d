"""How the forward kernel gets FP8 values. Q K always runs on the 8-bit tensor cores.

P V does too for e4m3 values of up to 128 channels, with weights rounded to e4m3. Wider values leave
no registers for a second set of sums, so they, like e5m2, are multiplied in float16.
"""

from dataclasses import replace

import torch
from torch import Tensor

from attnkit.backends.cuda.arguments import ROWS, STRUCTS, pack_rows, pack_shape, tile_count
from attnkit.backends.cuda.compiler import Program
from attnkit.backends.cuda.runtime import Function, Gpu
from attnkit.backends.cuda.structs import INT, Struct
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.problem import Problem

_SHAPE = Struct("WidenShape", "batch:I heads:I rows:I")
_THREADS = 256
_ROW_PAIRS = 64


def has_byte_weights(problem: Problem) -> bool:
    return problem.dtype == "float8_e4m3fn" and problem.value_dim <= 128


def in_pairs(tensor: Tensor) -> Tensor:
    """The same memory as 16-bit elements, which is how tiles and tensor maps count channels."""
    return tensor.view(torch.int16)


class Widen:
    """The pass that copies V to float16."""

    def __init__(self, problem: Problem) -> None:
        program = Program(
            path="cuda/widen.cu",
            dtype=problem.dtype,
            constants={"value_dim": problem.value_dim, "threads": _THREADS},
            structs=(ROWS, _SHAPE),
        )
        self._function = Function(program, "attnkit_widen")

    def __call__(self, gpu: Gpu, call: ForwardCall) -> Tensor:
        # A broadcast axis is copied once, and the others in the order that they are stored in.
        stored = call.v[tuple(slice(None if stride else 1) for stride in call.v.stride())]
        axes = (*sorted(range(3), key=stored.stride, reverse=True), 3)
        wide = torch.empty_permuted(stored.shape, axes, dtype=torch.float16, device=stored.device)
        source, target = in_pairs(stored).permute(axes), wide.permute(axes)
        blocks = -(-wide.numel() // (16 * _THREADS))
        parameters = pack_rows(source), pack_rows(target), _SHAPE.pack(*target.shape[:3])
        self._function.launch(gpu, blocks, _THREADS, *parameters)
        return wide.expand(call.v.shape)


class Transpose:
    """The pass that copies V to `(B, Hk, tiles * channels, 128)` bytes, a tile's keys in a row."""

    def __init__(self, problem: Problem, keys: int, channels: int) -> None:
        packed = "varlen" in problem.features
        program = Program(
            path="cuda/transpose.cu",
            dtype=problem.dtype,
            constants={"value_dim": channels, "keys": keys, "packed": packed, "owns_keys": True},
            structs=STRUCTS,
        )
        self._function = Function(program, "attnkit_transpose")
        self._keys, self._channels = keys, channels

    def __call__(self, gpu: Gpu, call: ForwardCall) -> Tensor:
        v = call.v
        batch, heads = (v.shape[axis] if v.stride(axis) else 1 for axis in range(2))
        stored, tiles = in_pairs(v[:batch, :heads]), tile_count(call, v.shape[2], self._keys)
        turned = stored.new_empty((batch, heads, tiles * self._channels, _ROW_PAIRS))
        shape = pack_shape(replace(call, q=stored, k=stored))
        parameters = shape, pack_rows(stored), pack_rows(turned), INT(tiles)
        self._function.launch(gpu, batch * heads * tiles, self._channels, *parameters)
        return turned.expand(*v.shape[:2], -1, -1)
