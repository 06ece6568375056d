"""Tensors in the form that other libraries' fused kernels need, and their private calls assume."""

import math

import torch
from torch import Tensor

from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.device import Device

ALIGNMENT = 16
"""Bytes. NVIDIA's kernels read rows in vectors of this size."""


def generation(device: Device) -> int:
    """NVIDIA's compute capability, such as 90."""
    return int(device.arch.removeprefix("sm"))


def whole_vectors(dim: int) -> int:
    """The least head dim from `dim` on that 16-bit rows can have."""
    return dim + -dim % 8


def part(tensor: Tensor, lines: range) -> Tensor:
    """Some rows or keys of a `(B, H, L, ...)` tensor."""
    return tensor if len(lines) == tensor.shape[2] else tensor.narrow(2, lines.start, len(lines))


def nothing_seen(call: ForwardCall) -> tuple[Tensor, Tensor]:
    return call.new_output().zero_(), call.new_lse().fill_(-math.inf)


def packed_rows(tensor: Tensor, dim: int, alignment: int = 0) -> Tensor:
    """The tensor with dense, distinct rows of `dim` channels, copied only if it must be.

    Added channels are zero, which changes neither the scores nor the other channels' results.
    """
    batch, head, row, channel = tensor.stride()
    width = tensor.shape[3]
    dense = channel == 1 and width == dim and batch >= dim and head >= dim and row >= dim
    if dense and not (
        alignment and (tensor.data_ptr() | (batch | head | row) * tensor.itemsize) % alignment
    ):
        return tensor
    copy = tensor.new_empty((*tensor.shape[:3], dim))
    copy[..., :width] = tensor
    copy[..., width:] = 0
    return copy


def unpadded(gradient: Tensor, like: Tensor) -> Tensor:
    """A gradient with the channels and the dtype of its input."""
    if gradient.shape == like.shape and gradient.dtype == like.dtype:
        return gradient
    return torch.empty_like(like).copy_(gradient[..., : like.shape[3]])
