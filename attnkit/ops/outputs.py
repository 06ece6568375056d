"""What the calls that take `out` share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def span(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


class Overlaps:
    """Whether `out` shares memory with an input, for any tensors of these shapes and strides."""

    def __init__(self, out: Tensor, inputs: Sequence[Any]) -> None:
        """Those of `inputs` that are no tensors are ignored."""
        self._limits = [
            (place, -span(out), span(value))
            for place, value in enumerate(inputs)
            if isinstance(value, Tensor)
        ]
        """How far before and after each input the start of `out` would make them overlap."""

    def any(self, out: Tensor, inputs: Sequence[Any]) -> bool:
        start = out.data_ptr()
        return any(low < start - inputs[at].data_ptr() < high for at, low, high in self._limits)


def copy_out(out: Tensor, result: Any) -> Any:
    """A call's `result`, an output or an `(output, lse)` pair, with the output moved to `out`."""
    return (out.copy_(result[0]), result[1]) if isinstance(result, tuple) else out.copy_(result)
