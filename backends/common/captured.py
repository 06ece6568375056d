"""What a call's functions captured, as the kernel parameter that `functions.cpp` declares."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from attnkit.functions import cpp
from attnkit.functions.kernel_form import parameter_values
from attnkit.functions.program import Functions, Program
from attnkit.runtime import Recorder
from attnkit.runtime.parameters import Parameter, Pointer, Struct

_CODES = {"int": "i", "i64": "q", "float": "f", "double": "d"}


@cache
def captured_struct(program: Program | None) -> Struct:
    fields = (f"{name}:{_CODES.get(kind, 'P')}" for name, kind in cpp.fields(program))
    return Struct("Captured", " ".join(fields))


def new_gradients(steps: Recorder, functions: Functions | None) -> list[Tensor | None]:
    """Unwritten float32 sums for the tensors that need a gradient."""
    if functions is None:
        return []
    return [
        steps.empty(tensor.shape, torch.float32) if kind.needs_grad else None
        for kind, tensor in zip(functions.program.tensors, functions.tensors, strict=True)
    ]


def pack_captured(
    steps: Recorder,
    functions: Functions | None,
    faults: Tensor | None = None,
    gradients: Sequence[Tensor | None] = (),
) -> Parameter:
    """The kernel parameter. `faults` is where a forward pass reports a bad index."""
    if functions is None:
        return captured_struct(None).zeros

    def address(tensor: Tensor | None) -> Pointer:
        # An index outside a tensor becomes 0, so even an empty one needs an entry.
        return steps.pointer(tensor) if tensor is None or tensor.numel() else steps.scratch(8)

    pointers = [steps.pointer(faults)]
    for slot, kind in enumerate(functions.program.tensors):
        pointers.append(address(functions.tensors[slot]))
        if kind.needs_grad:
            pointers.append(address(gradients[slot] if gradients else None))
    return captured_struct(functions.program).pack(*pointers, *parameter_values(functions))
