"""Continuous batching: `generate_batch`, and the manager behind it.

transformers packs a step's tokens into one row. For decodes alone it gives a block table, and
attention writes and reads the pages. Otherwise its cache gathers each request's keys.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor

from attnkit.dispatch.steering import list_backends
from attnkit.ops.dense import varlen_attention
from attnkit.ops.serving import append_kv, paged_attention

STEP_TENSORS = ("block_table", "k_cache", "v_cache", "logits_indices", "logits_processor_args")
"""The keywords of a step that are tensors, beside the offsets."""


class _Decodes(NamedTuple):
    last_layer: int
    lengths: Tensor
    slots: Tensor


_decodes = WeakIdKeyDictionary()
"""By a step's query offsets: what its first layer worked out for all of them."""


def watch_batching(name: str) -> None:
    """Wraps transformers so that continuous batching accepts the implementation `name`.

    By itself it takes only the names that it knows, and keeps its fast paths for FlashAttention.
    """
    if hasattr(ContinuousBatchingManager.switch_to_cb_friendly_attn, "keeps_attnkit"):
        return

    def is_ours(config: Any) -> bool:
        return getattr(config, "_attn_implementation", None) == name

    def switch(stock: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if not is_ours(model.config):
            stock(manager, model, *args, **kwargs)

    def is_flash(stock: Any, config: Any = None, *args: Any, **kwargs: Any) -> Any:
        # Without a version, this asks whether to capture graphs and to prepare steps ahead.
        ours = is_ours(config) and not args and not kwargs and _can_capture(config)
        return ours or stock(config, *args, **kwargs)

    def check_tables(stock: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if not (is_ours(config) and _takes_block_tables(config)):
            stock(config, *args, **kwargs)

    def clear_and_wait(stock: Any, processor: Any, *args: Any, **kwargs: Any) -> None:
        # Older releases clear a step's buffers on one stream and fill them on another, with no
        # wait in between. On a busy GPU the clearing comes last, and erases the first step.
        stock(processor, *args, **kwargs)
        if is_ours(processor.config) and processor.model_device.type == "cuda":
            torch.cuda.synchronize(processor.model_device)

    _wrap(ContinuousBatchProcessor, "__init__", clear_and_wait)
    _wrap(ContinuousBatchProcessor, "reset", clear_and_wait)
    _wrap(ContinuousBatchingManager, "switch_to_cb_friendly_attn", switch)
    _wrap(initialization, "is_flash_attention_requested", is_flash)
    for check in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):
        if hasattr(initialization, check):
            _wrap(initialization, check, check_tables)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    wrapped.keeps_attnkit = True  # type: ignore[attr-defined]
    setattr(owner, name, wrapped)


def _can_capture(config: Any) -> bool:
    """On a GPU without our kernels, a packed call reads its offsets on the host."""
    if waits_for_the_gpu(config):
        return False
    kernels = (found for found in list_backends() if found.name in ("cuda", "hip", "triton"))
    return torch.cuda.is_available() and any(found.available for found in kernels)


def waits_for_the_gpu(config: Any) -> bool:
    """Whether the model may read values on the host, as routing to experts and some RoPEs do."""
    fields = config.to_dict()
    has_experts = any(value for name, value in fields.items() if name.endswith("_experts"))
    rope = fields.get("rope_parameters") or {}
    # There is one set of parameters, or one for each type of layer.
    kinds = [each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)]
    return has_experts or "dynamic" in kinds or "longrope" in kinds


def _takes_block_tables(config: Any) -> bool:
    """transformers has no pages for a window, for latents, or for a layer with another's keys."""
    if getattr(config, "kv_lora_rank", None) or getattr(config, "num_kv_shared_layers", None):
        return False
    return all(_layer_type(config, i) == "full_attention" for i in range(config.num_hidden_layers))


def _layer_type(config: Any, layer: int) -> str:
    """As the cache tells them apart."""
    if (types := getattr(config, "layer_types", None)) is not None:
        return str(types[layer])
    windowed = getattr(config, "sliding_window", None) is not None
    return "sliding_attention" if windowed else "full_attention"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_to_step(
    module: Any, q: Tensor, k: Tensor, v: Tensor, step: dict[str, Any], options: dict[str, Any]
) -> Tensor:
    """`(1, tokens, H, Dv)` from `(1, H, tokens, D)` inputs. `step` has transformers' keywords."""
    kind = _layer_type(module.config, module.layer_idx)
    if kind == "sliding_attention":
        options = options | {"window": (module.config.sliding_window - 1, 0)}
    if (cache := step.get("cache")) is not None:
        k, v = _update_cache(cache, k, v, module.layer_idx, step)
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    q_offsets = step["cu_seq_lens_q"]
    k_offsets, longest_k = (
        each[kind] if isinstance(each, dict) else each
        for each in (step["cu_seq_lens_k"], step["max_length_k"])
    )

    if (table := step["block_table"]) is None:
        lengths = q_offsets, k_offsets, step["max_length_q"], longest_k
        packed: Tensor = varlen_attention(q, k, v, *lengths, causal=True, **options)
        return packed[None]
    pages = step["k_cache"], step["v_cache"]
    decodes = _find_decodes(q_offsets, k_offsets, table, pages[0].shape[1], module.layer_idx)
    append_kv(k[: len(table)], v[: len(table)], *pages, decodes.slots)
    out: Tensor = paged_attention(
        q, *pages, table, decodes.lengths, cu_seqlens_q=q_offsets, max_seqlen_q=1, **options
    )
    return out[None]


def _find_decodes(
    q_offsets: Tensor, k_offsets: Tensor, table: Tensor, page_size: int, layer: int
) -> _Decodes:
    """Each sequence's length and newest slot, computed by the first layer for all of them.

    They are computed again in each pass through the model. transformers runs a step twice to
    capture it, and the graph must contain this computation.
    """
    known: _Decodes | None = _decodes.get(q_offsets)
    if known is None or layer <= known.last_layer:
        lengths = k_offsets.diff()
        newest = (lengths - 1).clamp(min=0).long()
        pages = table.gather(1, newest[:, None] // page_size)[:, 0].long()
        slots = torch.where(lengths > 0, pages * page_size + newest % page_size, -1)
        known = _Decodes(layer, lengths, slots)
    _decodes[q_offsets] = known._replace(last_layer=layer)
    return known


def _update_cache(
    cache: Any, k: Tensor, v: Tensor, layer: int, step: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Does what the newest transformers does before it calls attention, and older ones do not."""
    if "max_seqlen_q" not in step:  # from 5.19
        k, v = cache.update(k, v, layer, step)
        return k, v
    step["max_length_q"], step["max_length_k"] = step["max_seqlen_q"], step["max_seqlen_k"]
    if step["block_table"] is None:
        k, v = cache.update(k, v, layer, step["read_index"], step["write_index"])
        return k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    if hasattr(cache, "get_cache_for_block_table"):  # 5.18
        group, *pages = cache.get_cache_for_block_table(layer)
    else:
        group, place = cache.layer_index_to_group_indices[layer]
        pools = cache.key_cache[place], cache.value_cache[place]
        pages = [pool.unflatten(0, (-1, cache.block_size)) for pool in pools]
    step["block_table"], (step["k_cache"], step["v_cache"]) = step["block_table"][group], pages
    return k, v
