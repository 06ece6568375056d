"""Finds documents that share a row of the batch, from positions that start again.

transformers looks for them only in a call with neither a cache nor an `attention_mask`, and does
not show `position_ids` to a mask function. So this wraps the step that reads a mask's arguments.
"""

from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

_KEEPS_ORDER = ("add", "unsqueeze", "view", "expand", "to")

_offsets = WeakIdKeyDictionary()
"""For each `position_ids` of this forward pass: its documents' offsets, or None if there are no
documents or the mask already keeps them apart.
"""
_verdicts: list[bool] = []


@dataclass
class Packed:
    """Stands in for `q_offset`, which transformers passes on to `make_mask` unread."""

    q_offset: int | Tensor
    documents: Tensor
    """`(B, L)`: each token's document."""


def find_documents(position_ids: Tensor, real: Tensor | None) -> Tensor | None:
    """A document begins at each real token that has its row's lowest position.

    None if each row has just one, which a tracer cannot know.
    """
    if real is not None:
        position_ids = position_ids.masked_fill(~real, torch.iinfo(position_ids.dtype).max)
    documents = (position_ids == position_ids.amin(1, keepdim=True)).cumsum(1)
    if is_tracing(documents):
        return documents
    if real is None:
        return documents if (documents[:, 0] != documents[:, -1]).any() else None
    return documents if ((documents != documents[:, -1:]) & real).any() else None


def unmasked_offsets(position_ids: Tensor, real: Tensor | None) -> Tensor | None:
    """The documents' offsets, for a family that shows its positions only to attention."""
    if position_ids not in _offsets:
        documents = find_documents(position_ids, real)
        found = None
        if documents is not None:
            firsts = pad(documents.diff() != 0, (1, 0), value=True).flatten().nonzero()[:, 0]
            found = pad(firsts, (0, 1), value=documents.numel()).int()
        _offsets[position_ids] = found
    offsets: Tensor | None = _offsets[position_ids]
    return offsets


def _is_plain_count(positions: Tensor) -> bool:
    """Whether the graph being compiled makes the positions by `arange`, as a model does by default.

    Any others get a mask of documents there, since their values are not known.
    """
    if not torch.compiler.is_dynamo_compiling():
        return False
    comptime(_trace_back)
    return bool(_take_verdict())


def _trace_back(compiler: Any) -> None:
    node = compiler.get_local("positions").as_proxy().node
    while node.op.startswith("call_"):
        sources = [n for n in node.all_input_nodes if torch.is_tensor(n.meta.get("example_value"))]
        if len(sources) != 1 or getattr(node.target, "__name__", node.target) not in _KEEPS_ORDER:
            _verdicts.append(node.target is torch.arange)
            return
        (node,) = sources
    _verdicts.append(False)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _take_verdict() -> bool:
    return _verdicts.pop()


def watch_positions(name: str) -> None:
    """Wraps transformers so that the mask function of `name` learns of packed documents."""
    stock = masking_utils._preprocess_mask_arguments
    if hasattr(stock, "finds_documents"):
        return

    @wraps(stock)
    def read_arguments(
        config: Any, inputs_embeds: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result: Any = stock(config, inputs_embeds, attention_mask, *args, **kwargs)
        done, real, found, q_len, kv_len, q_offset, kv_offset = result
        cache, positions = args[:2] if len(args) > 1 else (None, kwargs.get("position_ids"))
        if done or config._attn_implementation != name:
            return result
        if not torch.compiler.is_compiling():
            _offsets.clear()
            if positions is not None:
                _offsets[positions] = None
        looked = cache is None and attention_mask is None
        # A model's own positions are one row for the whole batch, or have several axes.
        shape = inputs_embeds.shape[0], q_len
        if looked or positions is None or positions.shape != shape or not 1 < q_len == kv_len:
            return result
        if positions.is_floating_point() or (real is not None and real.shape != shape):
            return result
        if _is_plain_count(positions):
            return result
        documents = find_documents(positions.to(inputs_embeds.device), real)
        if documents is None:
            return result
        return done, real, found, q_len, kv_len, Packed(q_offset, documents), kv_offset

    read_arguments.finds_documents = True  # type: ignore[attr-defined]
    masking_utils._preprocess_mask_arguments = read_arguments
