"""Tensors in the form that torch's fused kernels need, which their private operators assume."""

import torch
from torch import Tensor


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
