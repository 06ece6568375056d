"""`model.set_attention_backend("attnkit")` for diffusers."""

from functools import wraps
from typing import Any

import torch
from diffusers.models import attention_dispatch
from diffusers.models.attention_processor import Attention, MochiAttention
from diffusers.models.modeling_utils import ModelMixin
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnkit.compat.sdpa import scaled_dot_product_attention
from attnkit.errors import InputError

__all__ = ["register"]

_NAME = "attnkit"
_REGISTRY: Any = attention_dispatch._AttentionBackendRegistry
_OLDER_LAYERS: tuple[Any, ...] = (Attention, MochiAttention)


def register() -> None:
    """Adds the attention backend `"attnkit"`. Calling it again does no harm."""
    if _NAME not in _REGISTRY._backends:
        _REGISTRY.register(_new_name())(_attend)
        _reach_older_processors()


def _new_name() -> Any:
    """diffusers takes only members of this enumeration, and has no call that adds one."""
    names: Any = attention_dispatch.AttentionBackendName
    member: Any = str.__new__(names, _NAME)
    member._name_, member._value_ = _NAME.upper(), _NAME
    names._member_map_[member.name] = names._value2member_map_[_NAME] = member
    names._member_names_.append(member.name)
    return member


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Tensor:
    """What the backend `"native"` computes, on `(B, L, H, D)` tensors."""
    if return_lse or _parallel_config is not None:
        raise InputError('the backend "attnkit" takes neither return_lse nor context parallelism')
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    return scaled_dot_product_attention(
        q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    ).transpose(1, 2)


class _SdpaOnAttnkit(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            func = scaled_dot_product_attention
        return func(*args, **(kwargs or {}))


def _reach_older_processors() -> None:
    """Makes the backend apply to the attention processors of SD3, the UNets and the VAEs.

    Those call torch's SDPA whichever backend is set. So each of their layers remembers the chosen
    backend, and redirects SDPA to attnkit during its forward pass.
    """
    for layer_class in _OLDER_LAYERS:
        layer_class.forward = _redirecting(layer_class.forward)
    for method in ("set_attention_backend", "reset_attention_backend"):
        setattr(ModelMixin, method, _noting(getattr(ModelMixin, method)))


def _redirecting(stock: Any) -> Any:
    @wraps(stock)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        backend = getattr(layer, "_chosen_backend", None) or _REGISTRY._active_backend.value
        if backend != _NAME or hasattr(layer.processor, "_attention_backend"):
            return stock(layer, *args, **kwargs)
        with _SdpaOnAttnkit():
            return stock(layer, *args, **kwargs)

    return forward


def _noting(stock: Any) -> Any:
    @wraps(stock)
    def method(model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        stock(model, *args, **kwargs)
        backend = args[0] if args else kwargs.get("backend")
        for layer in model.modules():
            if isinstance(layer, _OLDER_LAYERS):
                layer._chosen_backend = backend and backend.lower()

    return method
