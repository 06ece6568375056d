"""What the forward kernel needs for FP8 inputs.

Q K runs on the 8-bit tensor cores. P V is in bfloat16: they add with 14 bits, which loses
several percent of a long row's sum, and rounding P to 8 bits would drop its faint keys. Working
round both, with sums and a maximum for each run of 1,024 keys, costs all that 8-bit P V gains.
"""

import torch
from torch import Tensor

from attnkit.backends.cuda.arguments import ROWS, pack_rows
from attnkit.backends.cuda.compiler import Program
from attnkit.backends.cuda.runtime import Function, Gpu
from attnkit.backends.cuda.structs import Struct
from attnkit.dispatch.problem import Problem

_SHAPE = Struct("WidenShape", "batch:I heads:I rows:I")
_THREADS = 256


def in_pairs(tensor: Tensor) -> Tensor:
    """The same memory as 16-bit elements, which is how tiles and tensor maps count channels."""
    return tensor.view(torch.int16)


class Widen:
    """The pass that copies V to bfloat16."""

    def __init__(self, problem: Problem) -> None:
        program = Program(
            path="cuda/widen.cu",
            dtype=problem.dtype,
            constants={"value_dim": problem.value_dim, "threads": _THREADS},
            structs=(ROWS, _SHAPE),
        )
        self._function = Function(program, "attnkit_widen")

    def __call__(self, gpu: Gpu, v: Tensor) -> Tensor:
        # A broadcast axis is copied once, and the others in the order that they are stored in.
        stored = v[tuple(slice(None if stride else 1) for stride in v.stride())]
        axes = (*sorted(range(3), key=stored.stride, reverse=True), 3)
        wide = torch.empty_permuted(stored.shape, axes, dtype=torch.bfloat16, device=v.device)
        source, target = in_pairs(stored).permute(axes), wide.permute(axes)
        blocks = -(-wide.numel() // (16 * _THREADS))
        parameters = pack_rows(source), pack_rows(target), _SHAPE.pack(*target.shape[:3])
        self._function.launch(gpu, blocks, _THREADS, *parameters)
        return wide.expand(v.shape)
