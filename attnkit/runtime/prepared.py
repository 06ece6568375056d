"""A call as data: what to allocate, and the launches with their parameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from attnkit.runtime import executor
from attnkit.runtime.drivers import Driver
from attnkit.runtime.inputs import Input
from attnkit.runtime.parameters import Address
from attnkit.runtime.steps import Allocation, PythonStep, Step, View

Home = tuple[int, int]
"""Where a buffer lies: a tensor's index among the inputs and allocations, and a byte offset."""


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A call as data: what to allocate, and what to launch.

    It serves any inputs with the same shapes, strides, dtypes, device and addresses modulo 16. It
    holds none of them, and any number of threads may run it.
    """

    device: torch.device
    driver: Driver | None
    """None if all steps are Python's."""
    input_count: int
    allocations: tuple[Allocation, ...]
    homes: tuple[Home, ...]
    """One for each buffer that an `Address` can name."""
    steps: tuple[Step, ...]
    results: tuple[int | None, ...]
    """Indices of allocations."""
    constants: tuple[Tensor, ...] = ()
    """Tensors whose addresses are in the parameters."""

    @cached_property
    def run(self) -> Callable[[tuple[Input, ...]], tuple[Any, ...]]:
        """From the inputs, of which only addresses are read, to the results.

        It runs in the current stream of `device`, which must be the current device.
        """
        steps = tuple(
            partial(_run_python, step, self.homes) if isinstance(step, PythonStep) else step
            for step in self.steps
        )
        return executor.fastest()(
            self.driver,
            allocator(self.device),
            self.input_count,
            tuple(map(tuple, self.allocations)),  # the allocator takes no subclass
            self.homes,
            steps,
            self.results,
        )

    def viewed(self, *views: Callable[[Tensor], Tensor] | None) -> "Prepared":
        """The same call, with each result allocated as `view(result)` is laid out."""
        allocations = list(self.allocations)
        for index, view in zip(self.results, views, strict=False):
            if index is not None and view is not None:
                shape, strides, dtype = allocations[index]
                result = view(torch.empty_strided(shape, strides, dtype=dtype, device="meta"))
                allocations[index] = Allocation(tuple(result.shape), result.stride(), dtype)
        return replace(self, allocations=tuple(allocations))

    def writing_to_input(self) -> "Prepared":
        """The same call, with its first result as one more input, stored as it would have been."""
        assert self.results[0] == 0
        results = (None, *(index and index - 1 for index in self.results[1:]))
        # Allocations are numbered on from the inputs, so every buffer keeps its home.
        inputs, allocations = self.input_count + 1, self.allocations[1:]
        return replace(self, input_count=inputs, allocations=allocations, results=results)

    def shifted(self, shifts: Mapping[int, int]) -> "Prepared":
        """The same call, whose input `i` starts `shifts[i]` bytes into the tensor that is given."""
        homes = [(index, start + shifts.get(index, 0)) for index, start in self.homes]
        return replace(self, homes=tuple(homes))


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """From the fields of an `Allocation` to a tensor on the current GPU, or on the CPU."""
    if device.type not in ("cuda", "cpu"):
        return lambda shape, strides, dtype: torch.empty_strided(
            shape, strides, dtype=dtype, device=device
        )
    # What torch's compiled graphs allocate with. It spares the dispatcher's microsecond.
    allocate: Callable[..., Tensor] = getattr(
        torch._C._dynamo.guards, f"_empty_strided_{device.type}"
    )
    return allocate


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` inside tuples, lists and dicts. An `Address` or a `View` is a leaf."""
    if isinstance(value, dict):
        return {name: map_leaves(function, item) for name, item in value.items()}
    if isinstance(value, (tuple, list)) and not isinstance(value, (Address, View, torch.Size)):
        items = [map_leaves(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value)


def _run_python(step: PythonStep, homes: tuple[Home, ...], tensors: tuple[Any, ...]) -> None:
    def real(value: Any) -> Any:
        if isinstance(value, Address):
            return tensors[value.buffer]
        if not isinstance(value, View):
            return value
        (buffer, offset), (shape, strides, dtype) = value
        index, start = homes[buffer]
        base = tensors[index]
        first = (base.storage_offset() * base.itemsize + start + offset) // dtype.itemsize
        return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), first, shape, strides)

    step.function(*map_leaves(real, step.arguments))
