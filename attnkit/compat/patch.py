"""`patch_sdpa`: attnkit in the place of torch's own attention kernels.

The operators are replaced in torch's dispatcher, so it does not matter how a program imported
them, and tensor subclasses and TorchScript find the functions that they know. torch's
`register_flash_attention_impl` replaces only the flash kernel, which no call with a mask, in
float32 or on a CPU reaches.
"""

import sys
import threading
import warnings
from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

import attnkit
from attnkit.compat._hidden_rows import has_hidden_rows, is_concrete
from attnkit.compat._multi_head import multi_head_attention
from attnkit.compat.sdpa import Tensors, as_four_axes
from attnkit.errors import InputError, NoBackendError
from attnkit.ops.tracing import is_exporting

TORCH = "torch"
TRACED = "traced"

_STAND_INS = (FakeTensor, FunctionalTensor)
_TYPES = (Tensor, torch.nn.Parameter, *_STAND_INS)
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CACHE_TAG = "+attnkit"
_MOST_SIGNATURES = 4096

_lock = threading.Lock()
_patches: list["SdpaPatch"] = []
_library: torch.library.Library | None = None
_was_patched = False


class SdpaPatch:
    """What `patch_sdpa` returns. The patch lasts until each of these is removed."""

    def __init__(self, count: bool) -> None:
        self.calls: Counter[str] | None = Counter() if count else None
        """With `count`: forward calls by backend, `torch` for those left to it, and `traced` for
        each time that the compiler met one. A compiled graph runs uncounted."""

    def remove(self) -> None:
        with _lock:
            if self in _patches:
                _patches.remove(self)
                if not _patches:
                    _restore()

    def __enter__(self) -> "SdpaPatch":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def patch_sdpa(*, count: bool = False) -> SdpaPatch:
    """Sends torch's `scaled_dot_product_attention` to attnkit, in every thread.

    It lasts for good, or until the end of a `with` block. A call that attnkit cannot express goes
    to torch unchanged.
    """
    patch = SdpaPatch(count)
    with _lock:
        if not _patches:
            _replace()
        _patches.append(patch)
    return patch


def _replace() -> None:
    global _library, _was_patched
    _library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for device in ("CPU", "CUDA"):
            # Inference mode skips the autograd keys.
            for key in (device, f"Autograd{device}"):
                _library.impl("scaled_dot_product_attention", _sdpa, key)
            for key in (device, f"NestedTensor{device}"):
                name = "aten::_native_multi_head_attention"
                if torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
                    kernel = partial(_fast_path, torch.library.get_kernel(name, key))
                    _library.impl(name, kernel, key, with_keyset=True, allow_override=True)
    # The compiler's disk caches identify a graph by torch's operators, which the patch does not
    # change. The tag keeps patched graphs apart from unpatched ones.
    torch.compiler.config.cache_key_tag += _CACHE_TAG
    if not _was_patched and "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    _was_patched = True


def _restore() -> None:
    global _library
    assert _library is not None
    _library._destroy()
    _library = None
    config = torch.compiler.config
    config.cache_key_tag = config.cache_key_tag.removesuffix(_CACHE_TAG)


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if _can_express(query, key, value, attn_mask, is_causal, enable_gqa):
        try:
            tensors, unfold = as_four_axes(query, key, value, attn_mask, is_causal, enable_gqa)
            out = _attend(tensors, causal=is_causal, q_offset=0, scale=scale, dropout_p=dropout_p)
            return out if unfold is None else unfold.apply(out)
        except (InputError, NoBackendError) as error:
            if not _is_about_this_call(error):
                raise
    _count(TORCH)
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _fast_path(stock: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """The inference path of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`."""
    try:
        if _is_wanted() and (out := multi_head_attention(_attend, *args, **kwargs)) is not None:
            return out, None
    except (InputError, NoBackendError) as error:
        if not _is_about_this_call(error):
            raise
    _count(TORCH)
    return stock.call_boxed(keys, *args, **kwargs)


def _is_about_this_call(error: Exception) -> bool:
    """False for the report of an earlier call's bad index, which must reach the program."""
    return "earlier call" not in str(error)


def _is_wanted() -> bool:
    """False where a program chose a kernel with `sdpa_kernel`, or needs torch's operator."""
    return not (
        not torch.backends.cuda.flash_sdp_enabled()
        or is_exporting()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _can_express(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, gqa: bool
) -> bool:
    """Whether attnkit can give torch's result for this call.

    It is also False for a call that attnkit would accept but torch refuses, so that torch raises
    its usual error.
    """
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if not (_is_wanted() and q.dtype in _DTYPES and q.dtype == k.dtype == v.dtype):
        return False
    if any(type(x) not in _TYPES or x.layout != torch.strided or x.dim() < 2 for x in tensors):
        return False
    if gqa and min(q.dim(), k.dim(), v.dim()) < 3:
        return False
    if mask is None or mask.dtype == torch.bool:
        return mask is None or not causal
    if causal or mask.dtype not in (torch.float32, q.dtype):
        return False
    # On a CPU it is cheap to look for rows that a finite mask value hides wholly. Such calls go to
    # torch, so that the gradients are exactly torch's too.
    return not (mask.is_cpu and is_concrete(mask) and mask.numel() and has_hidden_rows(mask))


def _attend(tensors: Tensors | tuple[Tensor, ...], **options: Any) -> Any:
    """A dense call, or a packed one if `tensors` ends with two of offsets."""
    call: Any = attnkit.attention if len(tensors) == 4 else attnkit.varlen_attention
    out = call(*tensors, **options)
    if any(patch.calls is not None for patch in _patches):
        _count(TRACED if type(out) in _STAND_INS else _backend(tensors, options))
    return out


_backends: dict[Hashable, str] = {}


def _backend(tensors: Any, options: dict[str, Any]) -> str:
    kinds = (
        x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.requires_grad)
        for x in tensors
    )
    signature = (*kinds, *options.items(), torch.is_grad_enabled())
    if signature not in _backends:
        if len(_backends) >= _MOST_SIGNATURES:
            _backends.clear()
        _backends[signature] = attnkit.explain(*tensors, **options).backend or "none"
    return _backends[signature]


def _count(name: str) -> None:
    for patch in _patches:
        if patch.calls is not None:
            patch.calls[name] += 1
