"""Rows that give `attention` a mask function, a `BlockMask` or a `score_mod`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Self

import attnkit
from attnkit import masks
from attnkit.bench import peers
from attnkit.bench.contestants import DeclinedError, call_options
from attnkit.bench.dense import Dense, DenseInputs
from attnkit.bench.peers import BLOCK

_FIRST_KEYS, _WINDOW, _KERNEL = 64, 4096, 13
_REACH = 128
"""The table has an entry for each distance up to this, either way."""
_SMALL_FLEX_TILES = {"BLOCK_M1": 32, "BLOCK_N1": 64, "BLOCK_M2": 64, "BLOCK_N2": 32}
"""With a table's gradient, FlexAttention's own choice does not fit a Hopper's shared memory."""


@dataclass(frozen=True)
class Functions(Dense):
    """A dense call whose `softcap` and `alibi` are written as a `score_mod`."""

    batch: int = 1
    pattern: (
        Literal["prefix", "neighbourhood", "random", "streaming", "window", "chunks"] | None
    ) = None
    as_blocks: bool = False
    """Whether attnkit gets the pattern as a `BlockMask`."""
    table: Literal["fixed", "learned"] | None = None

    @property
    def label(self) -> str:
        words = self.pattern, self.table and f"{self.table} table", super().label
        return ", ".join(word for word in words if word)

    def tiny(self) -> Self:
        return replace(super().tiny(), length=20 * 20)

    def inputs(self, device: torch.device) -> "FunctionInputs":
        return FunctionInputs(self, device)


class FunctionInputs(DenseInputs):
    shape: Functions

    def __init__(self, shape: Functions, device: torch.device) -> None:
        super().__init__(shape, device)
        self.keep = self._mask_function()
        self.table = self.random.normal(shape.heads, 2 * _REACH + 1).float()
        if shape.table == "learned":
            self.learned = (self.table.requires_grad_(),)

    def _mask_function(self) -> Callable[..., Tensor]:
        """A plain function, as FlexAttention's users write one."""
        length, pattern = self.shape.length, self.shape.pattern
        window, prefix = min(_WINDOW, length // 4), length * 1000 // 8192
        if pattern == "prefix":
            return lambda b, h, i, j: (j < prefix) | (j <= i)
        if pattern == "neighbourhood":
            return _neighbourhood(math.isqrt(length))
        if pattern == "random":
            side = -(-length // BLOCK)
            chosen = self.random.permutation(side * side).view(side, side) < side * side // 10
            # No row is left without a key.
            chosen.fill_diagonal_(True)
            return lambda b, h, i, j: chosen[i // BLOCK, j // BLOCK]
        if pattern == "streaming":
            return lambda b, h, i, j: (j <= i) & ((j < _FIRST_KEYS) | (i - j < window))
        if pattern == "window":
            return masks.window(window - 1).function
        return (masks.chunks(window) if pattern == "chunks" else masks.causal()).function

    def _score_mod(self) -> Callable[..., Tensor] | None:
        table, cap, slopes = self.table, self.shape.softcap, self.slopes
        if self.shape.table:
            return lambda s, b, h, i, j: s + table[h, torch.clamp(i - j, -_REACH, _REACH) + _REACH]
        if cap:
            return lambda s, b, h, i, j: cap * torch.tanh(s / cap)
        return None if slopes is None else lambda s, b, h, i, j: s - slopes[h] * (i - j).abs()

    @cached_property
    def blocks(self) -> Any:
        return peers.block_mask(self.keep, self.shape.length, self.device)

    def options(self, name: str) -> dict[str, Any]:
        shape = self.shape
        if name == "own-arguments":
            if shape.pattern or shape.table:
                raise DeclinedError("does not run this row")
            return super().options(name)
        options = {"score_mod": self._score_mod(), **call_options(name)}
        if shape.as_blocks or name == "own-blocks":
            return options | {"mask": self.blocks}
        return options | ({"mask": self.keep} if shape.pattern else {"causal": True})

    def _visible(self, rows: Tensor, sequences: int) -> Tensor:
        return self.keep(0, 0, rows[:, None], self.positions)

    def _bias(self, *learned: Tensor) -> Tensor:
        if not self.shape.table:
            return super()._bias()
        (table,) = learned or (self.table.double(),)
        distance = (self.rows[:, None] - self.positions).clamp(-_REACH, _REACH)
        return super()._bias() + table[:, distance + _REACH]

    def _pairs(self) -> int:
        return (
            int(self.blocks.kv_num_blocks.sum() + self.blocks.full_kv_num_blocks.sum()) * BLOCK**2
        )

    def _peer(self, name: str) -> peers.Attend:
        if name in ("flex", "flex-fa4"):
            options = {"BACKEND": "FLASH"} if name == "flex-fa4" else {}
            tiles = _SMALL_FLEX_TILES if self.learned else {}
            return peers.flex(self.blocks, self._score_mod(), **options, **tiles)
        if name in ("own-blocks", "own-arguments"):
            return partial(attnkit.attention, **self.options(name))
        raise DeclinedError("does not run this row")


def _neighbourhood(side: int) -> Callable[..., Tensor]:
    def near(query: Tensor, key: Tensor) -> Tensor:
        # FlexAttention's FA4 backend has no `clamp` in torch 2.11.
        reach, last = _KERNEL // 2, side - 1 - _KERNEL // 2
        centre = torch.where(query < reach, reach, torch.where(query > last, last, query))
        return (centre - key <= reach) & (key - centre <= reach)

    return lambda b, h, i, j: near(i // side, j // side) & near(i % side, j % side)
