"""Rows in which a float mask hides every key with a finite number, such as -1e9.

attnkit treats such a number as hiding its key, so the row's output is zero. torch merely adds it,
so the row attends to the keys with the largest mask value. If that value is so large that the
scores are rounded away, it attends to them equally.
"""

import math

import torch
from torch import Tensor

_HIDES = -1e8
# float64 has 29 more bits than float32, in which `_HIDES` rounds ordinary scores away.
_ROUNDS_FLOAT64_AWAY = _HIDES * 2**29


def is_concrete(x: Tensor) -> bool:
    """Whether this tensor's values and strides may be read.

    A tracer would bake what is read into a graph that later runs on other tensors.
    """
    return not (
        torch.compiler.is_compiling()
        or type(x) not in (Tensor, torch.nn.Parameter)
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or torch._C._is_tracing()
    )


def compact(mask: Tensor) -> Tensor:
    """The mask with size 1 on the axes that it is merely expanded along."""
    if mask.requires_grad or not is_concrete(mask):
        return mask
    return mask[tuple(slice(None if step else 1) for step in mask.stride())]


def has_hidden_rows(mask: Tensor) -> bool:
    """Whether the mask has such a row. It reads the mask, so on a GPU it waits."""
    return bool(_is_hidden(compact(mask).amax(-1)).any())


def show_hidden_rows(q: Tensor, mask: Tensor, kv_len: int, causal: bool) -> tuple[Tensor, Tensor]:
    """`q` and `mask` with which attnkit gives torch's result for those rows too."""
    mask = compact(mask[(None,) * (4 - mask.dim())])
    seen = mask.detach()
    readable = mask.is_cpu and is_concrete(mask)
    # A causal row sees a prefix of the keys, so any prefix may matter.
    if readable and not _is_hidden(seen.cummax(-1).values if causal else seen.amax(-1)).any():
        return q, mask
    if causal:
        ahead = torch.ones(q.shape[2], kv_len, dtype=torch.bool, device=q.device).triu(1)
        seen = seen.masked_fill(ahead, -math.inf)
    top = seen.amax(-1, keepdim=True)
    shift = torch.where(_is_hidden(top), top, 0)
    if mask.dtype != torch.float16:
        even = shift < (_ROUNDS_FLOAT64_AWAY if q.dtype == torch.float64 else _HIDES)
        q = q.masked_fill(even, 0)
    shifted = mask - shift
    return q, shifted.masked_fill(ahead, -math.inf) if causal else shifted


def _is_hidden(values: Tensor) -> Tensor:
    hides = (
        values < _HIDES
        if values.dtype != torch.float16
        else values == torch.finfo(values.dtype).min
    )
    return hides & (values != -math.inf)
