"""Lets `out=` be any tensor, while kernels write only to plain, aligned rows."""

import torch
from torch import Tensor

from attnkit.ops.problems import alignment


def staging_for(out: Tensor, aligned: int, *inputs: Tensor) -> Tensor:
    """`out` if a kernel can write to it while it reads `inputs`, else a stand-in to copy from."""
    merges = out.dim() == 3 or 1 in out.shape[:2] or out.stride(0) == out.shape[1] * out.stride(1)
    if merges and alignment(out) >= max(aligned, 1):
        storage = out.untyped_storage().data_ptr()
        if all(tensor.untyped_storage().data_ptr() != storage for tensor in inputs):
            return out
    return torch.empty(out.shape, dtype=out.dtype, device=out.device)
