"""A tensor that is computed when it is first used."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def deferred(compute: Callable[[], Tensor], shape: tuple[int, ...], like: Tensor) -> Tensor:
    """The result of `compute`, which has this shape and the dtype and device of `like`."""
    if torch.compiler.is_compiling():
        # The compiler drops a result that nothing uses.
        return compute()
    tensor = Tensor._make_wrapper_subclass(_Deferred, shape, dtype=like.dtype, device=like.device)
    tensor.value = cache(torch.autocast(like.device.type, enabled=False)(compute))
    return tensor


class _Deferred(Tensor):
    value: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.value(), (args, kwargs or {}))
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]
