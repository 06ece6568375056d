"""The FlashAttention-3 and FlashMLA that vLLM 0.33 ships, called as vLLM calls them.

Only their two libraries are loaded. `vllm` is never imported, so its requirements may be absent.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnkit.bench.contestants import DeclinedError

FA3_SPLITS = {"vllm-fa3": 0, "vllm-fa3-unsplit": 1}
"""Each contestant's `num_splits`. With 0, FA3 chooses."""

_FA3, _FLASH_MLA = "vllm_flash_attn/_vllm_fa3_C", "_flashmla_C"
_VALUE_DIM = 512
# The operators' arguments have no defaults.
_UNUSED_BY_FA3 = ("cu_seqlens_k", "cu_seqlens_k_new", "seqused_q", "leftpad_k", "pack_gqa")
_UNUSED_BY_FA3_FORWARD = (
    *("k_new", "v_new", "q_v", "kv_batch_idx", "cp_tot_seqused_k"),
    *("rotary_cos", "rotary_sin", "seqlens_rotary"),
)


@cache
def _operators(library: str) -> Any:
    package = find_spec("vllm")
    folders = (package and package.submodule_search_locations) or ()
    paths = [path for folder in folders if (path := Path(folder, f"{library}.abi3.so")).exists()]
    if not paths:
        raise DeclinedError("needs the package vllm, built for CUDA")
    if not torch.version.cuda or not torch.cuda.is_available():
        raise DeclinedError("needs an NVIDIA GPU")
    if torch.cuda.get_device_capability()[0] != 9:
        raise DeclinedError("is raced on Hopper only")
    try:
        torch.ops.load_library(str(paths[0]))
    except OSError as error:
        raise DeclinedError(f"does not load beside this torch ({error.__cause__})") from error
    return getattr(torch.ops, Path(library).name)


def flash_mla_operators() -> Any:
    """FlashMLA's operators, or `DeclinedError`."""
    return _operators(_FLASH_MLA)


def paged_fa3(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    *,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    window: tuple[int, int] | None,
    softcap: float | None,
    sinks: Tensor | None,
    num_splits: int,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Callable[[], Tensor]:
    """A causal `paged_attention`, whose schedule is made here and so is not timed."""
    operators = _operators(_FA3)
    batch, (_, page_size, kv_heads, head_dim) = len(kv_lengths), k_pages.shape
    shared = {
        **dict.fromkeys(_UNUSED_BY_FA3),
        "cu_seqlens_q": cu_seqlens_q,
        "seqused_k": kv_lengths,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "is_causal": True,
        "window_size_left": window[0] if window else -1,
        "window_size_right": window[1] if window else -1,
        "num_splits": num_splits,
        "sm_margin": 0,
    }
    schedule = operators.get_scheduler_metadata(
        **shared,
        batch_size=batch,
        num_heads=q.shape[1],
        num_heads_k=kv_heads,
        headdim=head_dim,
        headdim_v=v_pages.shape[3],
        qkv_dtype=q.dtype,
        page_size=page_size,
        max_seqlen_k_new=0,
        has_softcap=bool(softcap),
    )
    scales = {"q_descale": q_scale, "k_descale": k_scale, "v_descale": v_scale}
    forward = partial(
        operators.fwd,
        *(q, k_pages, v_pages),
        **shared,
        **dict.fromkeys(_UNUSED_BY_FA3_FORWARD),
        **{name: x if x is None else x.expand(batch, kv_heads) for name, x in scales.items()},
        out=None,
        page_table=block_table,
        softmax_scale=head_dim**-0.5,
        softcap=softcap or 0.0,
        is_rotary_interleaved=True,
        scheduler_metadata=schedule,
        s_aux=None if sinks is None else sinks.bfloat16(),
        cp_world_size=1,
        cp_rank=0,
    )
    return lambda: forward()[0]


def dense_mla(
    q: Tensor, cache: Tensor, block_table: Tensor, kv_lengths: Tensor, scale: float, causal: bool
) -> Callable[[], tuple[Tensor, Tensor]]:
    """The output and the LSE of a decode over pages of 64 tokens."""
    arguments = q, cache, _VALUE_DIM, kv_lengths, block_table, scale, causal
    return _scheduled(partial(flash_mla_operators().dense_decode_fwd, *arguments, out_=None))


def sparse_mla(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    scale: float,
    *,
    topk_length: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> Callable[[], tuple[Tensor, Tensor]]:
    """The output and the LSE of a sparse decode over a packed cache."""
    decode = partial(
        flash_mla_operators().sparse_decode_fwd,
        *(q, cache, indices, topk_length, attn_sink),
        extra_kv=extra_k_cache,
        extra_indices=extra_indices_in_kvcache,
        extra_topk_length=extra_topk_length,
        d_v=_VALUE_DIM,
        sm_scale=scale,
    )
    return _scheduled(decode)


def sparse_mla_prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    *,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> Callable[[], list[Tensor]]:
    """The output, the largest scores and the LSE of sparse attention over 16-bit keys."""
    arguments = q, kv, indices, scale, _VALUE_DIM, attn_sink, topk_length, None
    return partial(flash_mla_operators().sparse_prefill_fwd, *arguments)


def _scheduled(decode: Callable[..., Any]) -> Callable[[], tuple[Tensor, Tensor]]:
    """A decode without a schedule makes one and returns it. Later calls reuse it, as layers do."""
    _, _, schedule, splits = decode(tile_scheduler_metadata=None, num_splits=None)
    return lambda: decode(tile_scheduler_metadata=schedule, num_splits=splits)[:2]
