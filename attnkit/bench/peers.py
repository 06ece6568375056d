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

BLOCK = 128
"""The side of a `BlockMask`'s blocks."""

SDPA_KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
FLASH_PACKAGES = {
    "fa3": ("fa3-fwd", "fa3_fwd_interface"),
    "flash-attn-4": ("flash-attn-4", "flash_attn.cute"),
}
"""Each contestant's package and module. `fa3-fwd` has no backward pass."""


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


def flash(name: str, offsets: Tensor | None = None, longest: int = 0, **options: Any) -> Attend:
    """One of `FLASH_PACKAGES`. With `offsets`, the batch's one entry holds packed documents."""
    package, module = FLASH_PACKAGES[name]
    try:
        interface = import_module(module)
    except ImportError as error:
        raise DeclinedError(f"needs the package {package} ({error})") from error
    function = interface.flash_attn_func
    if offsets is not None:
        function = interface.flash_attn_varlen_func
        options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
        options |= {"max_seqlen_q": longest, "max_seqlen_k": longest}

    def attend(*qkv: Tensor) -> Tensor:
        by_token = (x.transpose(1, 2) for x in qkv)
        try:
            found = function(*(x if offsets is None else x.squeeze(0) for x in by_token), **options)
        except RuntimeError as error:
            if "build does not support" in str(error):
                raise DeclinedError(str(error)) from error
            raise
        out: Tensor = found[0] if isinstance(found, tuple) else found
        return (out if offsets is None else out[None]).transpose(1, 2)

    return attend


def block_mask(
    keep: Callable[..., Tensor], length: int, device: torch.device, batch: int = 1
) -> Any:
    """What `create_block_mask` gives, found a band of rows at a time so that long masks fit."""
    from torch.nn.attention.flex_attention import BlockMask

    side = -(-length // BLOCK)
    tokens = torch.arange(side * BLOCK, dtype=torch.int32, device=device)
    real, tokens = tokens < length, tokens.clamp(max=length - 1)
    b = torch.arange(batch, device=device)[:, None, None]
    some, every = [], []
    for rows, real_rows in zip(tokens.split(8 * BLOCK), real.split(8 * BLOCK), strict=True):
        pairs = keep(b, b[:1], rows[:, None], tokens) & real_rows[:, None] & real
        pairs = pairs.expand(batch, -1, -1).reshape(batch, 1, -1, BLOCK, side, BLOCK)
        some.append(pairs.any(5).any(3))
        every.append(pairs.all(5).all(3))
    full = torch.cat(every, 2)
    lists: list[Any] = []
    for listed in (torch.cat(some, 2) & ~full, full):
        order = listed.int().argsort(dim=3, descending=True, stable=True)
        lists += [listed.sum(3).int(), order.int()]
    partial_counts, partial_indices, full_counts, full_indices = lists
    return BlockMask.from_kv_blocks(
        partial_counts, partial_indices, full_counts, full_indices, BLOCK, keep, (length, length)
    )


def flex(blocks: Any, score: Callable[..., Tensor] | None, **options: Any) -> Attend:
    """Compiled FlexAttention with a ready `BlockMask`, and these `kernel_options`."""
    from torch.nn.attention.flex_attention import flex_attention

    if options.get("BACKEND") == "FLASH":
        try:
            import_module("flash_attn.cute")
        except ImportError as error:
            raise DeclinedError(f"needs the package flash-attn-4 ({error})") from error
    # Each row compiles it anew, and Dynamo gives up after eight times by default.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        gqa = q.shape[1] != k.shape[1]
        out: Tensor = compiled(q, k, v, score, blocks, enable_gqa=gqa, kernel_options=options)
        return out

    return attend
