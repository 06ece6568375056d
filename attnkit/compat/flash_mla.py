"""FlashMLA's dense decode."""

import torch
from torch import Tensor

import attnkit
from attnkit.compat._flash import flash_lse
from attnkit.errors import InputError
from attnkit.ops import checks

__all__ = ["flash_mla_with_kvcache", "get_mla_metadata"]

_FP8_ENTRY_BYTES = 656
_NO_FP8 = f"attnkit does not read FlashMLA's {_FP8_ENTRY_BYTES}-byte FP8 cache; use a 16-bit one"


def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A pair to pass on. Nothing reads it: attnkit schedules from the lengths at each call."""
    _refuse(is_fp8_kvcache, topk=topk)
    if cache_seqlens is None:
        return torch.zeros(1, 8, dtype=torch.int32), None
    return cache_seqlens.new_zeros(1, 8), cache_seqlens.new_zeros(len(cache_seqlens) + 1)


@torch.no_grad()
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(out (B,Lq,H,head_dim_v), lse (B,H,Lq))` for `q (B,Lq,H,D)` and `k_cache (P,page,1,D)`."""
    _refuse(
        is_fp8_kvcache,
        indices=indices,
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        topk_length=topk_length,
        extra_topk_length=extra_topk_length,
    )
    if checks.check_tensor("k_cache", k_cache).shape[-1] == _FP8_ENTRY_BYTES:
        raise InputError(f"k_cache is {checks.shown(k_cache)}; {_NO_FP8}")
    out, lse = attnkit.mla_decode(
        q,
        k_cache,
        block_table,
        cache_seqlens,
        scale=q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,
        causal=causal,
        value_dim=head_dim_v,
        return_lse=True,
    )
    return out, flash_lse(lse)


def _refuse(is_fp8_kvcache: bool, **sparse: object) -> None:
    if is_fp8_kvcache:
        raise InputError(f"is_fp8_kvcache is True; {_NO_FP8}")
    for name, value in sparse.items():
        if value is not None:
            raise checks.bad(name, value, "None: attnkit has FlashMLA's dense decode, not sparse")
