"""Rows of many short documents, packed as fine-tuning data is."""

from dataclasses import dataclass, replace
from itertools import accumulate
from random import Random
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

import attnkit
from attnkit.bench import peers
from attnkit.bench.contestants import DeclinedError
from attnkit.bench.dense import Dense, DenseInputs

_SHORTEST = 10


@dataclass(frozen=True)
class Documents(Dense):
    """One causal `varlen_attention`. Each document has up to `length` tokens."""

    batch: int = 300
    length: int = 400
    causal: bool = True

    @property
    def label(self) -> str:
        return f"packed documents of up to {super().label}"

    def tiny(self) -> Self:
        return replace(super().tiny(), batch=3)

    def inputs(self, device: torch.device) -> "_PackedInputs":
        return _PackedInputs(self, device)


class _PackedInputs(DenseInputs):
    def __init__(self, documents: Documents, device: torch.device) -> None:
        draw = Random(0).randint
        self.lengths = [draw(_SHORTEST, documents.length) for _ in range(documents.batch)]
        self.offsets = torch.tensor([0, *accumulate(self.lengths)], device=device).int()
        super().__init__(replace(documents, batch=1, length=sum(self.lengths)), device)

    def _spans(self) -> tuple[Tensor, Tensor]:
        return self.offsets[:-1].repeat_interleave(self.offsets.diff()), super()._spans()[1]

    def _ours(self, options: dict[str, Any]) -> tuple[peers.Attend, str]:
        options |= {"cu_seqlens_q": self.offsets, "cu_seqlens_k": self.offsets}
        options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(self.lengths))

        def attend(*qkv: Tensor) -> Tensor:
            out: Tensor = attnkit.varlen_attention(*map(_packed, qkv), **options)
            return out[None].transpose(1, 2)

        return attend, self._choices([*map(_packed, self.qkv)], options)

    def _peer(self, name: str) -> peers.Attend:
        if not self._suits_flash(name):
            raise DeclinedError("does not run this row")
        return peers.flash(name, self.offsets, max(self.lengths), causal=True)


def _packed(tensor: Tensor) -> Tensor:
    return tensor.squeeze(0).transpose(0, 1)
