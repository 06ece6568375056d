"""A user's mask and score functions, for a call that is only a part of the whole one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

Function = Callable[..., Any]


class Origin(NamedTuple):
    """Where a part lies in the whole call. A tensor has an entry for each packed sequence."""

    batch: int | Tensor = 0
    head: int = 0
    key: int | Tensor = 0
    """The position of the part's first key, from which its queries' positions count too."""

    def shifted(self, function: Function | None) -> Function | None:
        """A mask function or a `score_mod` that gets the whole call's indices."""
        if function is None:
            return None

        def in_part(*arguments: Any) -> Any:
            *score, b, h, i, j = arguments
            first = self.key[b] if isinstance(self.key, Tensor) else self.key
            b = self.batch[b].long() if isinstance(self.batch, Tensor) else b + self.batch
            return function(*score, b, h + self.head, i + first, j + first)

        return in_part


def lowered(score_mod: Function, baseline: Tensor, q_offset: int) -> Function:
    """`score_mod` less each row's `baseline`, `(B, H, Lq)`. The weights stay the same."""
    return lambda score, b, h, i, j: score_mod(score, b, h, i, j) - baseline[b, h, i - q_offset]
