"""The address space of one launch: each tensor far from every other, with nothing in between."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from attnkit.backends.hip.emulator.core import Region
from attnkit.errors import KernelError

_REGION_SHIFT = 40
_MAX_REGIONS = 1 << (48 - _REGION_SHIFT)
_PAGE = 4096
# A tensor starts just short of a 4 GiB boundary, so that a lost carry in an address shows.
_START = (1 << 32) - _PAGE


def _owned_bytes(tensor: Tensor, span: int) -> Tensor | None:
    """A flag for each byte from the tensor's first to its last, unless all would be set."""
    if tensor.is_contiguous():
        return None
    size = tensor.element_size()
    axes = [(n, step * size) for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step]
    flags = torch.from_numpy(np.zeros(span, np.uint8))  # numpy's untouched zeros take no memory
    flags.as_strided([*(n for n, _ in axes), size], [*(step for _, step in axes), 1]).fill_(1)
    return flags


class Memory:
    """Hands out addresses. The kernel then works on the tensors themselves."""

    def __init__(self) -> None:
        self._regions = [Region()]  # a null pointer is in none
        self._tensors: list[Tensor | None] = [None]
        self._flags: list[Tensor] = []

    def address_of(self, tensor: Tensor, writable: bool) -> int:
        if tensor.device.type != "cpu":
            raise KernelError(f"the emulator takes tensors on the CPU, not on {tensor.device}")
        if len(self._regions) == _MAX_REGIONS:
            raise KernelError(f"the emulator takes fewer than {_MAX_REGIONS} tensors")
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        span = (last + 1) * tensor.element_size() if tensor.numel() else 0
        address = (len(self._regions) << _REGION_SHIFT) + _START + tensor.data_ptr() % _PAGE
        region = Region(address=address, size=span, data=tensor.data_ptr(), writable=writable)
        if (flags := _owned_bytes(tensor, span)) is not None:
            self._flags.append(flags)
            region.owned = flags.data_ptr()
        self._regions.append(region)
        self._tensors.append(tensor)
        return address

    def constant(self, data: bytes) -> int:
        """The address of a read-only copy of `data`."""
        return self.address_of(torch.frombuffer(bytearray(data), dtype=torch.uint8), False)

    def regions(self) -> "ctypes.Array[Region]":
        return (Region * len(self._regions))(*self._regions)

    def describe(self, address: int) -> str:
        """Where `address` is, relative to the nearest tensor."""
        number = address >> _REGION_SHIFT
        tensor = self._tensors[number] if 0 <= number < len(self._tensors) else None
        if tensor is None:
            return f"address {address:#x}"
        offset = address - self._regions[number].address
        return f"byte {offset} of {tensor.dtype} {tuple(tensor.shape)}, strides {tensor.stride()}"
