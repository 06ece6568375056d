"""Tensors as the structs of csrc/hip/tensor.h and mask_cells.h."""

from torch import Tensor

from attnkit.backends.common.sizes import broadcast_strides

Argument = tuple[Tensor | int | None, ...]

_MAX_STRIDE = 4 * 2**20  # of `RowWindow` in csrc/hip/memory.h


def _is_addressable(x: Tensor, channels: int) -> bool:
    if x.shape[3] != channels or x.stride(3) != 1 or x.data_ptr() % 16:
        return False
    if x.shape[2] > 1 and not channels <= x.stride(2) <= _MAX_STRIDE // x.itemsize:
        return False
    return all(x.shape[axis] == 1 or x.stride(axis) * x.itemsize % 16 == 0 for axis in range(3))


def readable(x: Tensor, channels: int) -> Tensor:
    """`x` if its rows are aligned, apart and `channels` long; else such a copy, zero-padded."""
    if _is_addressable(x, channels):
        return x
    copy = x.new_zeros((*x.shape[:3], channels))
    copy[..., : x.shape[3]] = x
    return copy


def writable(x: Tensor, channels: int, copies: int = 1) -> Tensor:
    """`x`, or a stand-in that a kernel can write, with `copies` heads for each of `x`."""
    if copies == 1 and _is_addressable(x, channels):
        return x
    batch, heads, length, _ = x.shape
    return x.new_empty((batch, heads * copies, length, channels))


def deliver(written: Tensor, x: Tensor) -> Tensor:
    """`x`, with what a kernel wrote to `writable(x)`, summed over the copies."""
    if written is x:
        return x
    if written.shape[1] > x.shape[1]:
        written = written.unflatten(1, (x.shape[1], -1)).sum(2)
    return x.copy_(written[..., : x.shape[3]])


def as_rows(x: Tensor | None) -> Argument:
    """A `Tensor`, from `(B, H, L, D)` or from `(B, H, L)` with one number to a row."""
    if x is None:
        return None, 0, 0, 0
    batch, head, row = x.stride()[:3]
    if x.shape[2] == 1:
        row = x.shape[3] if x.dim() == 4 else 1
    return x, batch * x.itemsize, head * x.itemsize, row * x.itemsize


def as_table(x: Tensor | None) -> Argument:
    """A `Table`."""
    return (None, 0, 0) if x is None else (x, *broadcast_strides(x))


def as_strided(x: Tensor | None) -> Argument:
    """A `Strided`."""
    return (None, 0, 0, 0, 0) if x is None else (x, *broadcast_strides(x))
