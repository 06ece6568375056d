"""Other libraries' attention, each as a function of `(B, H, L, D)` tensors."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attnkit.bench.contestants import DeclinedError

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

SDPA_KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def sdpa(name: str, *, mask: Tensor | None = None, causal: bool = False) -> Attend:
    """One of `SDPA_KERNELS`, or for `torch` whichever kernel torch picks."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        gqa = q.shape[1] != k.shape[1]
        return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=gqa)

    def forced(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if name == "efficient" and q.shape[1] != k.shape[1]:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        try:
            with sdpa_kernel(SDPA_KERNELS[name]):
                return attend(q, k, v)
        except RuntimeError as error:
            if "No available kernel" in str(error) or "No viable backend" in str(error):
                raise DeclinedError("torch has no such kernel for this call") from error
            raise

    return attend if name == "torch" else forced


def fa3(**options: Any) -> Attend:
    """FlashAttention-3's forward pass."""
    try:
        function = import_module("fa3_fwd_interface").flash_attn_func
    except ImportError as error:
        raise DeclinedError(f"needs the package fa3-fwd ({error})") from error

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        try:
            out: Tensor = function(
                q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options
            )
        except RuntimeError as error:
            if "build does not support" in str(error):
                raise DeclinedError(str(error)) from error
            raise
        return out.transpose(1, 2)

    return attend


def flex(
    keep: Callable[..., Tensor] | None,
    score: Callable[..., Tensor] | None,
    batch: int | None,
    length: int,
    device: torch.device,
) -> Attend:
    """Compiled FlexAttention. Its block mask is made here, outside the timing."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    # Past its limit on recompiles, Dynamo would run the unfused form.
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    blocks = create_block_mask(keep, batch, None, length, length, device) if keep else None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        gqa = q.shape[1] != k.shape[1]
        out: Tensor = compiled(q, k, v, score_mod=score, block_mask=blocks, enable_gqa=gqa)
        return out

    return attend
