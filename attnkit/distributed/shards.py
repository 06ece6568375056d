"""Which tokens each rank holds."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from attnkit.distributed.ranks import Ranks
from attnkit.errors import InputError
from attnkit.ops import checks


def chunks_of(rank: int, size: int, balanced: bool) -> tuple[int, ...]:
    """A rank's chunks of the sequence. Pairing an early and a late chunk evens out causal work."""
    return (rank, 2 * size - 1 - rank) if balanced else (rank,)


def check_shard_length(name: str, length: int, balanced: bool) -> None:
    if balanced and length % 2:
        raise InputError(
            f"{name} has {length} tokens on this rank; a balanced shard is two equal chunks, so "
            "pad the sequence or pass balanced=False"
        )


def split(x: Tensor, dim: int, rank: int, size: int, balanced: bool) -> Tensor:
    """A copy of one rank's tokens."""
    chunks = x.tensor_split(size * (1 + balanced), dim)
    return torch.cat([chunks[index] for index in chunks_of(rank, size, balanced)], dim)


def join(shards: Sequence[Tensor], dim: int, balanced: bool) -> Tensor:
    """All ranks' tokens, in order."""
    if balanced:
        early, late = zip(*(x.tensor_split(2, dim) for x in shards), strict=True)
        shards = [*early, *reversed(late)]
    return torch.cat(list(shards), dim)


def shard(
    x: Tensor,
    dim: int,
    *,
    group: "dist.ProcessGroup | None" = None,
    balanced: bool = True,
    pad: float | None = None,
) -> Tensor:
    """This rank's tokens of a whole sequence along `dim`. Nothing is sent.

    Shard the positions with the tokens: a balanced shard is not one run of the sequence. With
    `pad`, any length is taken, and filled up at its end with that value.
    """
    ranks = Ranks.of(group)
    chunks = ranks.size * (1 + balanced)
    if missing := -_length(x, dim) % chunks:
        if pad is None:
            raise InputError(
                f"x has {x.shape[dim]} tokens on axis {dim}, and they must be a multiple of "
                f"{chunks}; pass pad=, and give attention the real length in cu_seqlens"
            )
        shape = list(x.shape)
        shape[dim] = missing
        x = torch.cat([x, x.new_full(shape, pad)], dim)
    return split(x, dim, ranks.rank, ranks.size, balanced)


def gather(
    x: Tensor,
    dim: int,
    *,
    group: "dist.ProcessGroup | None" = None,
    balanced: bool = True,
    check: bool = True,
) -> Tensor:
    """The whole sequence from each rank's shard, on every rank.

    A shard's gradient is its own part of the result's, which is right when every rank goes on to
    compute the same loss.
    """
    ranks = Ranks.of(group)
    with ranks.agreeing("gather", {"x": x, "dim": dim, "balanced": balanced}, check):
        check_shard_length("x", _length(x, dim), balanced)
    shards = ranks.all_gather(x)
    shards[ranks.rank] = x
    return join(shards, dim, balanced)


def _length(x: Tensor, dim: int) -> int:
    axes = checks.check_tensor("x", x).dim()
    if not -axes <= checks.check_int("dim", dim) < axes:
        raise checks.bad("dim", dim, f"one of x's {axes} axes")
    return x.shape[dim]
