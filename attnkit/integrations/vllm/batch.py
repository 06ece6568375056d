"""What vLLM's scheduler says about the requests of one step."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

_KEY_BOUND_STEP = 256


@dataclass
class Batch:
    """What vLLM calls the attention metadata.

    The fields have vLLM's names, because it reads and sets some of them. The tensors are vLLM's own
    buffers, so a captured graph follows what later steps write to them.
    """

    query_start_loc: Tensor
    """`(B+1,)` offsets of the requests' queries. Rows past the last one are padding."""
    seq_lens: Tensor
    """`(B,)` keys of each request, the new tokens included."""
    block_table: Tensor
    max_query_len: int
    max_seq_len: int
    slot_mapping: Tensor | None = None
    causal: bool | Tensor = True
    """For all requests, or `(B,)` integers."""
    mm_prefix_range_tensor: Tensor | None = None
    """`(B,r,2)` inclusive ranges of positions, such as an image's, that are not causal inside."""
    rswa_prefix_lens: Tensor | None = None
    """`(B,)` leading keys that stay visible. Of the others, a query sees the last `rswa_window`."""
    rswa_window: int | None = None

    @property
    def key_bound(self) -> int:
        """`max_seq_len`, rounded up so that most steps repeat an earlier call's signature."""
        return -(-self.max_seq_len // _KEY_BOUND_STEP) * _KEY_BOUND_STEP

    def one_query_each(self, tokens: int, page_size: int) -> "Batch":
        """The same causal attention, with each of the `tokens` rows as a request of its own.

        `batch_invariant` keeps a request's bits for a given number of queries. vLLM cuts a prompt
        wherever the rest of the batch leaves room, so there a token's bits must not depend on it.
        """
        offsets = self.query_start_loc
        rows = torch.arange(tokens + 1, dtype=offsets.dtype, device=offsets.device)
        request = torch.bucketize(rows[:-1], offsets[1:-1], right=True)
        later_queries = offsets[1:][request] - rows[1:]
        lengths = (self.seq_lens[request] - later_queries).clamp(min=0) * (later_queries >= 0)
        prefixes = self.rswa_prefix_lens
        return replace(
            self,
            query_start_loc=rows,
            seq_lens=lengths,
            block_table=self.block_table[:, : -(-self.key_bound // page_size)][request],
            max_query_len=1,
            rswa_prefix_lens=None if prefixes is None else prefixes[request],
        )


def one_request(device: torch.device) -> Batch:
    """One token in the first slot of page 0, for a warm-up."""
    offsets = torch.arange(2, dtype=torch.int32, device=device)
    table, slots = offsets.new_zeros(1, 1), offsets.new_zeros(1, dtype=torch.int64)
    return Batch(offsets, offsets.new_ones(1), table, 1, 1, slots)
