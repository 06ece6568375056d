"""Turns a backend's launch code into a prepared call.

The code runs once, on meta tensors that stand for the call's. It may take any view of them. All
that touches their values must go through the recorder, since a meta tensor has none.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.dispatch.calls import BackwardCall, ForwardCall, Gradients
from attnkit.runtime.drivers import Driver
from attnkit.runtime.inputs import captured_by, input_names, inputs_of, replace_inputs
from attnkit.runtime.parameters import Address, Parameter, Pointer, TensorMap
from attnkit.runtime.prepared import Prepared, map_leaves
from attnkit.runtime.steps import Allocation, Clear, Launch, PythonStep, Step, View

_META = torch.device("meta")
_SCRATCH_ALIGNMENT = 256


def _layout(tensor: Tensor) -> Allocation:
    return Allocation(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class GrowingKeys(NamedTuple):
    """Integer inputs that follow a dense call's own, in this order. Strides are in bytes."""

    length: Address
    k_strides: tuple[Address, ...]
    """Of the batch, the head and the row."""
    v_strides: tuple[Address, ...]


class Recorder:
    """Collects the steps of one call. `call` is its copy with meta tensors."""

    device: torch.device
    """The device of the real tensors."""

    keys: GrowingKeys | None = None
    """If given, the launches must take these from here, and not from `call`."""

    def __init__(self, call: Any, growing: bool = False) -> None:
        self._input_count = len(input_names(call.__class__)) + len(captured_by(call))
        if growing:
            length, *strides = [Address(self._input_count + index) for index in range(7)]
            self.keys = GrowingKeys(length, tuple(strides[:3]), tuple(strides[3:]))
            self._input_count += 7
        self._buffers: dict[int, int] = {}  # by the identity of a storage
        self._stand_ins: list[Tensor] = []
        self._misaligned: dict[int, int] = {}
        self._sizes: list[int] = []  # of the buffers that are not inputs
        self._steps: list[Step] = []
        self._constants: list[Tensor] = []
        self._driver: Driver | None = None
        self.call = replace_inputs(call, self._stand_in)

    def _stand_in(self, index: int, value: Tensor | int) -> Tensor | Address:
        if isinstance(value, int):
            return Address(index)
        self.device = value.device
        self._misaligned[index] = value.data_ptr() % 16
        meta = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
        return self._register(meta, index)

    def _register(self, meta: Tensor, buffer: int) -> Tensor:
        self._buffers[meta.untyped_storage()._cdata] = buffer
        self._stand_ins.append(meta)  # so that no other storage takes its identity
        return meta

    def scratch(self, size: int) -> Address:
        """Unwritten bytes that last until the call's end."""
        self._sizes.append(size)
        return Address(self._input_count + len(self._sizes) - 1)

    def allocate(self, meta: Tensor) -> Tensor:
        """Makes a new meta tensor, such as `call.new_output()`, an unwritten one of each run."""
        return self._register(meta, self.scratch(meta.untyped_storage().nbytes()).buffer)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An unwritten, contiguous tensor."""
        return self.allocate(torch.empty(shape, dtype=dtype, device=_META))

    def empty_like(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """With a contiguous last axis, and the others stored in the order of `like`'s.

        torch's own would import SymPy for a meta tensor, and take 100 us each time.
        """
        strides, step = [*like.stride()[:-1], 1], like.shape[-1]
        for axis in sorted(range(like.dim() - 1), key=lambda axis: (strides[axis], -axis)):
            # Compiled graphs expect the input's own stride on an axis of size 1.
            if like.shape[axis] > 1:
                strides[axis], step = step, step * like.shape[axis]
        dtype = dtype or like.dtype
        return self.allocate(torch.empty_strided(like.shape, strides, dtype=dtype, device=_META))

    def flattened(self, tensor: Tensor) -> Tensor:
        """With its first two axes as one: a view, or a copy where the strides allow none."""
        outer, inner = tensor.shape[:2]
        if min(outer, inner) > 1 and tensor.stride(0) != inner * tensor.stride(1):
            source, tensor = tensor, self.empty(tensor.shape, tensor.dtype)
            self.python(Tensor.copy_, tensor, source)
        return tensor.flatten(0, 1)

    def address(self, tensor: Tensor) -> Address:
        """The address of an input, of an allocated tensor, or of a view of either."""
        buffer = self._buffers.get(tensor.untyped_storage()._cdata)
        assert buffer is not None, "a copy was made outside the recorder, and would hold nothing"
        return Address(buffer, int(tensor.storage_offset()) * tensor.itemsize)

    def pointer(self, value: Tensor | Address | int | None) -> Pointer:
        """Like `address`, but it also takes None, a seed, and a real tensor that never changes."""
        if not isinstance(value, Tensor):
            return value or 0
        if value.is_meta:
            return self.address(value)
        self._constants.append(value)
        return value.data_ptr()

    def misalignment(self, tensor: Tensor) -> int:
        """The real tensor's address modulo 16."""
        buffer, offset = self.address(tensor)
        return (self._misaligned.get(buffer, 0) + offset) % 16

    def launch(
        self,
        driver: Driver,
        function: int,
        grid: tuple[int, int, int],
        threads: int,
        shared_bytes: int,
        parameters: Sequence[Parameter | TensorMap],
        overlap: bool = False,
    ) -> None:
        self._driver = driver
        self._steps.append(
            Launch(function, grid, threads, shared_bytes, overlap, tuple(parameters))
        )

    def clear(self, driver: Driver, address: Address, words: int) -> None:
        """Sets 32-bit words to zero."""
        self._driver = driver
        self._steps.append(Clear(address, words))

    def python(self, function: Callable[..., object], *arguments: Any) -> None:
        """Calls `function` in each run, with real tensors in place of meta ones, at any depth."""

        def view(value: Any) -> Any:
            is_meta = isinstance(value, Tensor) and value.is_meta
            return View(self.address(value), _layout(value)) if is_meta else value

        self._steps.append(PythonStep(function, map_leaves(view, arguments)))

    def finish(self, results: Sequence[Tensor | None]) -> Prepared:
        """Ends the recording. Each result gets its own allocation, and all scratch shares one."""
        inputs = self._input_count
        homes = {index: (index, 0) for index in range(inputs)}
        allocations: list[Allocation] = []
        indices: list[int | None] = []
        for result in results:
            indices.append(None if result is None else len(allocations))
            if result is not None:
                buffer, offset = self.address(result)
                assert buffer not in homes, "a result must be allocated for itself"
                assert (offset, result.nbytes) == (0, self._sizes[buffer - inputs])
                homes[buffer] = inputs + len(allocations), 0
                allocations.append(_layout(result))
        end = 0
        for buffer, size in enumerate(self._sizes, inputs):
            if buffer not in homes:
                homes[buffer] = inputs + len(allocations), end
                end += -(-max(size, 1) // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        if end:
            allocations.append(Allocation((end,), (1,), torch.uint8))
        return Prepared(
            device=self.device,
            driver=self._driver,
            input_count=inputs,
            allocations=tuple(allocations),
            homes=tuple([homes[buffer] for buffer in range(len(homes))]),
            steps=tuple(self._steps),
            results=tuple(indices),
            constants=tuple(self._constants),
        )


class PreparingKernel(ABC):
    """A kernel whose launch code runs once for each kind of call."""

    takes_int_seed = False
    """Whether `ForwardCall.seed` may be an integer. `record` then finds an `Address` there."""

    @abstractmethod
    def record(self, steps: Recorder, call: Any) -> Sequence[Tensor | None]:
        """Returns `(out, lse)`, or for serving nothing. A backward pass returns the gradients of
        q, k, v and the mask, and then those of `Gradients.captured`.
        """

    def prepare(self, call: Any) -> Prepared:
        steps = Recorder(call)
        return steps.finish(self.record(steps, steps.call))

    def takes_growing_keys(self, call: Any) -> bool:
        """Whether `record` follows `Recorder.keys`, and gives the bits that it would without."""
        return False

    def prepare_growing(self, call: Any) -> Prepared | None:
        """For a dense forward call with no mask: one that also takes a `GrowingKeys`."""
        if not self.takes_growing_keys(call):
            return None
        steps = Recorder(call, growing=True)
        return steps.finish(self.record(steps, steps.call))

    def __call__(self, call: Any) -> Any:
        results = self.prepare(call).run(inputs_of(call))
        if isinstance(call, BackwardCall):
            q, k, v, mask = results[:4]
            return Gradients(q=q, k=k, v=v, mask=mask, captured=results[4:])
        return results if isinstance(call, ForwardCall) else None
