"""What one of transformers' mask functions hides, in the terms of attnkit's calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

MaskFunction = Callable[..., Tensor]
LONGEST_BUILT = 1024


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """A mask described in linear memory.

    It holds the mask as a function and, where they can express it, as attnkit's arguments for
    causality, windows, padding and packing. It has `padding` or `offsets`, never both.
    """

    function: MaskFunction | None = None
    """The whole mask, for a call with `q_offset`."""
    needs_function: bool = False
    """True where the other fields do not describe the mask."""
    causal: bool
    window: tuple[int, int] | None = None
    q_offset: int = 0
    padding: Tensor | None = None
    """`(B, 1, 1, Lk)`, True for a real key."""
    offsets: Tensor | None = None
    """Where the documents begin in the flattened batch, as `varlen_attention` takes them."""
    longest: int | None = None
    only_documents: bool = True
    """False where the offsets also mark chunks or padding."""
    _implied: list[Tensor] = field(default_factory=list, init=False, compare=False)

    def implies(self, cu_q: Tensor, cu_k: Tensor) -> bool:
        """Whether every boundary in a caller's offsets is also one of ours.

        The answer is cached, so only the first layer waits for the GPU.
        """
        assert self.offsets is not None
        if self._implied and self._implied[0] is cu_q and self._implied[1] is cu_k:
            return True
        if not (torch.equal(cu_q, cu_k) and torch.isin(cu_q, self.offsets).all()):
            return False
        self._implied[:] = cu_q, cu_k
        return True

    def to(self, device: torch.device) -> "Pattern":
        padding, offsets = (x if x is None else x.to(device) for x in (self.padding, self.offsets))
        # The function is dropped, since the tensors that it captured are still on the old device.
        return replace(self, padding=padding, offsets=offsets, function=None)


def is_long(q_len: int, kv_len: int) -> bool:
    """Whether the mask is large enough to be passed as a function.

    A small one is better built: a tensor needs no kernel compiled for it, and on a CPU it can use
    torch's fused kernel.
    """
    return q_len > LONGEST_BUILT and kv_len > LONGEST_BUILT


def shifted(
    function: MaskFunction, starts: tuple[int | Tensor, int], padding: Tensor | None
) -> MaskFunction:
    """One of transformers' functions as attnkit's, whose `i` and `j` count from these `starts`."""

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        # transformers builds one mask for all heads, as head 0.
        visible = function(b, h.new_zeros(()), i + starts[0], j + starts[1])
        return visible if padding is None else visible & padding[b, j]

    return mask


def read_pattern(
    function: MaskFunction,
    shape: tuple[int, int, int],
    starts: tuple[int, int],
    padding: Tensor | None,
    documents: Tensor | None,
) -> Pattern | None:
    """The pattern that equals `function`, or None if there is none. It waits for the GPU.

    Args:
        shape: the batch, the queries and the keys.
        starts: the positions of the first query and of the first key.
        padding: `(B, Lk)`, True for a real key.
        documents: `(B, L)` numbers of documents that `function` does not yet keep apart.
    """
    batch, q_len, kv_len = shape
    q_offset = starts[0] - starts[1]
    terms: dict[str, dict[str, Any]] = {}
    for name, values in _terms(function):
        if name in terms or name not in _KNOWN:
            return None
        terms[name] = values
    causal = "causal_mask_function" in terms
    window = _window(terms, q_offset, q_len, kv_len)
    # A static cache's unfilled end counts as padding, which causality hides already.
    if padding is not None and padding[:, : max(q_offset + q_len, 0) if causal else None].all():
        padding = None

    if "packed_sequence_mask_function" in terms:
        documents = terms["packed_sequence_mask_function"]["packed_sequence_mask"]
    elif "remap_positions_for_packed_sequence" in terms:
        return None
    if documents is None and "chunked_overlay" not in terms:
        keys = None if padding is None else padding[:, None, None]
        return Pattern(causal=causal, window=window, q_offset=q_offset, padding=keys)
    if starts != (0, 0) or q_len != kv_len:
        return None
    firsts = _firsts(documents, padding, terms, (batch, q_len))
    if firsts is None:
        return None
    offsets = pad(firsts.flatten().nonzero()[:, 0], (0, 1), value=batch * q_len).int()
    return Pattern(
        causal=causal,
        window=window,
        offsets=offsets,
        longest=int(offsets.diff().max()),
        only_documents=padding is None and "chunked_overlay" not in terms,
    )


_KNOWN = (
    "causal_mask_function",
    "bidirectional_mask_function",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "chunked_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
)


def _describe(function: MaskFunction) -> tuple[str, dict[str, Any]]:
    """The name of the function in `masking_utils` that made this one, and what it was given."""
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return "", {}
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    values = dict(zip(function.__code__.co_freevars, cells, strict=True))
    return function.__qualname__.partition(".")[0], values


def _terms(function: MaskFunction) -> Iterator[tuple[str, dict[str, Any]]]:
    """The conditions that must all hold, as `_describe` gives them."""
    name, values = _describe(function)
    if name == "and_masks":
        for part in values["mask_functions"]:
            yield from _terms(part)
        return
    if name == "or_masks":
        parts = [part for part in values["mask_functions"] if not _shows_nothing(part)]
        if len(parts) == 1:
            yield from _terms(parts[0])
            return
    if name == "remap_positions_for_packed_sequence":
        # Within such a document positions rise by one, so distances are those of the indices.
        yield from _terms(values["mask_function"])
    yield name, values


def _shows_nothing(function: MaskFunction) -> bool:
    """Whether this is the overlay that lets an image see itself, on a batch without images."""
    name, values = _describe(function)
    return name == "blockwise_overlay" and bool((values["block_sequence_ids"] < 0).all())


def _window(
    terms: dict[str, dict[str, Any]], q_offset: int, q_len: int, kv_len: int
) -> tuple[int, int] | None:
    """The window, with a side that hides no key left open."""
    behind, ahead = q_offset + q_len - 1, kv_len - 1 - q_offset
    left, right = behind, ahead
    if "sliding_window_bidirectional_overlay" in terms:
        left = right = terms["sliding_window_bidirectional_overlay"]["sliding_window"]
    if "sliding_window_overlay" in terms:
        left = min(left, terms["sliding_window_overlay"]["sliding_window"] - 1)
    sides = left if left < behind else -1, right if right < ahead else -1
    return None if sides == (-1, -1) else sides


def _firsts(
    documents: Tensor | None,
    padding: Tensor | None,
    terms: dict[str, dict[str, Any]],
    shape: tuple[int, int],
) -> Tensor | None:
    """`(B, L)`, True where a run of tokens begins that see only each other.

    A run of padding is one of its own. None if padding lies in the middle of a document.
    """
    chunks = terms.get("chunked_overlay")
    if documents is None:
        assert chunks is not None
        documents = chunks["left_padding"].new_zeros(shape)
    firsts = _changes(documents.expand(shape))
    if padding is not None:
        real_documents = documents.masked_fill(~padding, -1)
        latest = pad(real_documents.cummax(1).values[:, :-1], (1, 0), value=-1)
        firsts = _changes(real_documents)
        if (firsts & padding & (documents == latest)).any():
            return None
    if chunks is not None:
        indices = torch.arange(shape[1], device=firsts.device)
        places = indices - (indices * firsts).cummax(1).values
        if remapped := terms.get("remap_positions_for_packed_sequence"):
            places = remapped["position_ids"]
        firsts |= places % chunks["chunk_size"] == 0
    return firsts


def _changes(numbers: Tensor) -> Tensor:
    return pad(numbers.diff() != 0, (1, 0), value=True)
