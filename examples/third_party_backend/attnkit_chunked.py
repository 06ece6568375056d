"""A whole backend: plain or causal attention, a chunk of rows at a time."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

import attnkit


class Chunked(attnkit.Backend):
    name = "chunked"

    def __init__(self) -> None:
        # Whatever is not named here is declined for us, with a reason.
        forward = attnkit.Capability(
            dtypes=("float32", "float64"),
            features=("causal", "value_dim", "lse", "deterministic"),
        )
        self.capabilities = {"forward": forward}

    def variants(self, problem: attnkit.Problem) -> Sequence[Mapping[str, int]]:
        return [{"block_m": rows} for rows in (128, 64, 256)]

    def kernel(
        self, problem: attnkit.Problem, knobs: Mapping[str, int | bool | str]
    ) -> Callable[[attnkit.ForwardCall], tuple[Tensor, Tensor]]:
        rows = int(knobs["block_m"])

        def run(call: attnkit.ForwardCall) -> tuple[Tensor, Tensor]:
            out, lse = call.new_output(), call.new_lse()
            for first in range(0, call.q.shape[2], rows):
                chunk = slice(first, first + rows)
                scores = call.q[:, :, chunk] @ call.k.mT * call.scale
                if call.causal:
                    # Without the `q_offset` feature, the diagonal is top-left.
                    later = torch.ones_like(scores, dtype=torch.bool).triu(first + 1)
                    scores = scores.masked_fill(later, -torch.inf)
                out[:, :, chunk] = scores.softmax(-1) @ call.v
                lse[:, :, chunk] = scores.logsumexp(-1)
            return out, lse

        return run
