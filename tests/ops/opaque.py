"""Ways to give the same values in a tensor whose own memory does not hold them."""

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor


class _Awaited(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return AsyncCollectiveTensor(tensor.detach())

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def awaited(tensor):
    """As a functional collective returns it."""
    return _Awaited.apply(tensor)


def negated(tensor):
    """As `z.conj().imag` stores it, for any dtype."""
    return torch._neg_view(torch.stack([tensor, -tensor], -1))[..., 1]


KINDS = (awaited, negated)
