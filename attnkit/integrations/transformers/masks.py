"""The mask function. It describes a mask instead of building it wherever it can."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attnkit.errors import InputError
from attnkit.functions.trace import trace
from attnkit.integrations.transformers.families import form_for
from attnkit.integrations.transformers.lazy_mask import Source, lazy_mask
from attnkit.integrations.transformers.packing import Packed
from attnkit.integrations.transformers.pattern import Pattern, is_long, read_pattern, shifted
from attnkit.ops.tracing import is_exporting


class UnsupportedModelError(InputError):
    """The model has attention code of its own, and would never call attnkit."""


def make_mask(*args: Any, config: Any = None, **kwargs: Any) -> Tensor | None:
    """What `masking_utils.sdpa_mask` gives, or a plainer mask for a model not written for that."""
    form = "implicit" if config is None else form_for(type(config))
    if form == "refused":
        raise UnsupportedModelError(
            f"{config.model_type or type(config).__name__} models compute attention themselves: "
            "they would never call attnkit and would misread its mask. Load this one with "
            'attn_implementation="eager"'
        )
    function = kwargs.get("mask_function", masking_utils.causal_mask_function)
    documents = None
    if isinstance(packed := kwargs.get("q_offset"), Packed):
        documents = packed.documents
        apart = masking_utils.packed_sequence_mask_function(documents)
        kwargs["q_offset"] = packed.q_offset
        kwargs["mask_function"] = masking_utils.and_masks(function, apart)
    never_none = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if form != "implicit" or documents is not None:
        kwargs |= never_none
    make: Any = masking_utils.eager_mask if form == "additive" else masking_utils.sdpa_mask

    if isinstance(kwargs.get("q_offset"), Tensor):
        # A static cache advances its offset in place.
        kwargs["q_offset"] = kwargs["q_offset"].clone()
    pattern = None if args else _pattern(function, documents, kwargs)
    if pattern is None:
        mask: Tensor | None = make(*args, config=config, **kwargs)
        return mask
    if _goes_without_saying(pattern, kwargs):
        return None
    kwargs |= never_none
    dtype = kwargs.get("dtype", torch.float32) if form == "additive" else torch.bool
    shape = kwargs["batch_size"], 1, kwargs["q_length"], kwargs["kv_length"]
    like = torch.empty((), dtype=dtype, device=kwargs.get("device", "cpu")).expand(shape)
    return lazy_mask(Source(partial(make, config=config, **kwargs)), pattern, like)


def _pattern(function: Any, documents: Tensor | None, given: dict[str, Any]) -> Pattern | None:
    """None where the mask is to be built: a small one, or one that attnkit cannot follow."""
    batch, q_len, kv_len = given["batch_size"], given["q_length"], given["kv_length"]
    compiling = torch.compiler.is_dynamo_compiling() and not is_exporting()
    if q_len <= 1 or not (is_long(q_len, kv_len) if compiling else _can_read(given)):
        return None
    q_start, kv_start = given.get("q_offset", 0), given.get("kv_offset", 0)
    padding = masking_utils.prepare_padding_mask(given.get("attention_mask"), kv_len, kv_start)
    if padding is not None:
        if padding.dim() != 2 or len(padding) != batch:
            return None
        padding = padding[:, kv_start : kv_start + kv_len].to(torch.bool, copy=True)
    whole = given.get("mask_function", function)
    only_function = Pattern(
        function=shifted(whole, (q_start, kv_start), padding), needs_function=True, causal=False
    )
    if compiling:
        causal = whole is masking_utils.causal_mask_function
        plain = causal or whole is masking_utils.bidirectional_mask_function
        if plain and padding is None and not isinstance(q_start, Tensor):
            own = shifted(whole, (kv_start, kv_start), None)
            return Pattern(function=own, causal=causal, q_offset=q_start - kv_start)
        # `use_vmap` marks a mask function that the model wrote itself. attnkit may be unable to
        # trace it, and a compiled call could not then fall back to a built mask.
        return None if given.get("use_vmap") else only_function
    starts = int(q_start), int(kv_start)
    if pattern := read_pattern(function, (batch, q_len, kv_len), starts, padding, documents):
        return replace(pattern, function=shifted(whole, (kv_start, kv_start), padding))
    return only_function if is_long(q_len, kv_len) and _traces(only_function, given) else None


def _can_read(given: dict[str, Any]) -> bool:
    if is_tracing():
        return False
    probe = torch.empty((), device=given.get("device", "cpu"))
    return not (probe.is_meta or is_tracing(probe) or torch._C._are_functorch_transforms_active())


def _traces(pattern: Pattern, given: dict[str, Any]) -> bool:
    """Whether attnkit can trace the function. A model's own may use a reduction, for example."""
    try:
        trace(torch.empty((), device=given.get("device", "cpu")).device, pattern.function, None)
    except InputError:
        return False
    return True


def _goes_without_saying(pattern: Pattern, given: dict[str, Any]) -> bool:
    """Whether None may stand for the mask. Attention then asks the layer whether it is causal."""
    if pattern.needs_function or pattern.window:
        return False
    if pattern.padding is not None or pattern.offsets is not None:
        return False
    if pattern.causal:
        return pattern.q_offset == 0 and bool(given.get("allow_is_causal_skip", True))
    return bool(given.get("allow_is_bidirectional_skip"))
