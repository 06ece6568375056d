"""The arithmetic of tiles and strides."""

from torch import Tensor


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def broadcast_strides(tensor: Tensor) -> list[int]:
    """Its strides, with 0 for an axis of size 1."""
    return [
        step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]
