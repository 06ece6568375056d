"""Common mask functions, which combine with `&`, `|` and `~`.

Each is an ordinary function of `(b, h, i, j)`: the batch entry, the query head, the query's
position and the key's. So they also run on index tensors, and in torch's FlexAttention.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.errors import InputError
from attnkit.ops import checks

__all__ = [
    "Mask",
    "causal",
    "chunks",
    "dilated",
    "documents",
    "first_keys",
    "neighbourhood",
    "prefix_lm",
    "sliding_tiles",
    "streaming",
    "tile_order",
    "window",
]

MaskFunction = Callable[[Any, Any, Any, Any], Any]
_WHOLE_NUMBERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Mask:
    """A mask function that combines with other ones, plain functions included."""

    def __init__(self, function: MaskFunction) -> None:
        if not callable(function):
            raise checks.bad("a mask", function, "a function of (b, h, i, j)")
        self.function = function

    def __call__(self, b: Any, h: Any, i: Any, j: Any) -> Any:
        return self.function(b, h, i, j)

    def __and__(self, other: MaskFunction) -> "Mask":
        second = Mask(other)
        return Mask(lambda b, h, i, j: self(b, h, i, j) & second(b, h, i, j))

    def __or__(self, other: MaskFunction) -> "Mask":
        second = Mask(other)
        return Mask(lambda b, h, i, j: self(b, h, i, j) | second(b, h, i, j))

    def __invert__(self) -> "Mask":
        return Mask(lambda b, h, i, j: ~self(b, h, i, j))

    def __bool__(self) -> bool:
        if not torch.compiler.is_dynamo_compiling() and torch._guards.CompileContext.try_get():
            # It is not the user who asks: torch 2.11's compiler does so of all that it calls.
            return True
        # `first and second` would silently be `second` alone.
        raise InputError("combine masks with &, | and ~, not with `and`, `or` and `not`")

    __rand__ = __and__
    __ror__ = __or__


def causal() -> Mask:
    """Keys up to the query's position, as `causal=True` keeps."""
    return Mask(lambda b, h, i, j: j <= i)


def window(left: int, right: int = 0) -> Mask:
    """Keys from `left` before the query's position to `right` after it."""
    left, right = checks.check_int("left", left, 0), checks.check_int("right", right, 0)
    return Mask(lambda b, h, i, j: (i - j <= left) & (j - i <= right))


def first_keys(count: int | Tensor) -> Mask:
    """The first `count` keys. A tensor `(B,)` has a count for each batch entry."""
    if not isinstance(count, Tensor) or count.dim() == 0:
        limit = count if isinstance(count, Tensor) else checks.check_int("count", count, 0)
        return Mask(lambda b, h, i, j: j < limit)
    if checks.check_tensor("count", count, dtypes=_WHOLE_NUMBERS).dim() != 1:
        raise checks.bad("count", count, "an integer, or a tensor of shape (B,)")
    return Mask(lambda b, h, i, j: j < count[b])


def prefix_lm(length: int | Tensor) -> Mask:
    """Causal, but every query sees the whole prefix. Call attention without `causal`."""
    return first_keys(length) | causal()


def streaming(first: int, left: int) -> Mask:
    """Causal, over the `first` keys and the `left` before the query's own, as in StreamingLLM."""
    return causal() & (first_keys(first) | window(left))


def documents(ids: Tensor) -> Mask:
    """Keys of the query's own document. `ids (L,)` or `(B, L)` has each position's document."""
    if checks.check_tensor("ids", ids, dtypes=_WHOLE_NUMBERS).dim() not in (1, 2):
        raise checks.bad("ids", ids, "of shape (L,) or (B, L)")
    if ids.dim() == 1:
        return Mask(lambda b, h, i, j: ids[i] == ids[j])
    if len(ids) == 1:
        return documents(ids[0])
    return Mask(lambda b, h, i, j: ids[b, i] == ids[b, j])


def chunks(size: int) -> Mask:
    """Keys of the query's own run of `size` positions: a block-diagonal mask."""
    size = checks.check_int("size", size, 1)
    return Mask(lambda b, h, i, j: i // size == j // size)


def dilated(dilation: int, left: int, right: int = 0) -> Mask:
    """The keys of `window(left, right)` whose distance is a multiple of `dilation`."""
    dilation = checks.check_int("dilation", dilation, 1)
    return window(left, right) & (lambda b, h, i, j: i % dilation == j % dilation)


def neighbourhood(
    grid: Sequence[int], kernel: Sequence[int], tile: Sequence[int] | None = None
) -> Mask:
    """The `kernel` of keys round each query of an image or a video, as in NATTEN.

    At a border the kernel shifts inwards, so that every query sees as many keys. Tokens after the
    grid, such as a prompt's, see all and are seen by all.

    Args:
        grid: the number of tokens along each axis, such as `(frames, height, width)`.
        kernel: how many of them a query sees along each axis.
        tile: None for tokens in row-major order, or the tile that `tile_order` was given.
    """
    grid = _sizes("grid", grid)
    kernel = _sizes("kernel", kernel, grid)
    tiles = None if tile is None else _in_tiles("grid", grid, _sizes("tile", tile, grid))

    def place(index: Any) -> list[Any]:
        if tile is None or tiles is None:
            return _coordinates(index, grid)
        outer = _coordinates(index // math.prod(tile), tiles)
        inner = _coordinates(index % math.prod(tile), tile)
        return [t * size + x for t, size, x in zip(outer, tile, inner, strict=True)]

    near = Mask(lambda b, h, i, j: _within_kernel(place(i), place(j), grid, kernel))
    return near | _after(math.prod(grid))


def sliding_tiles(grid: Sequence[int], kernel: Sequence[int], tile: Sequence[int]) -> Mask:
    """Sliding tile attention: a `neighbourhood` that moves a whole tile at a time.

    The tokens are in `tile_order`, and `tile` divides both `grid` and `kernel`. With tiles of a
    multiple of 128 tokens, kernels compute no hidden score.
    """
    grid = _sizes("grid", grid)
    tile = _sizes("tile", tile, grid)
    volume, tiles = math.prod(tile), _in_tiles("grid", grid, tile)
    reach = _in_tiles("kernel", _sizes("kernel", kernel, grid), tile)

    def near(b: Any, h: Any, i: Any, j: Any) -> Any:
        query, key = _coordinates(i // volume, tiles), _coordinates(j // volume, tiles)
        return _within_kernel(query, key, tiles, reach)

    return Mask(near) | _after(math.prod(grid))


def tile_order(
    grid: Sequence[int], tile: Sequence[int], *, device: torch.device | str | None = None
) -> Tensor:
    """Row-major tokens `x[:, :, order]` are then tile by tile. `order.argsort()` undoes it."""
    grid = _sizes("grid", grid)
    tile = _sizes("tile", tile, grid)
    axes = [size for pair in zip(_in_tiles("grid", grid, tile), tile, strict=True) for size in pair]
    tokens = torch.arange(math.prod(grid), device=device).view(axes)
    return tokens.permute(*range(0, len(axes), 2), *range(1, len(axes), 2)).flatten()


def _after(count: int) -> Mask:
    return Mask(lambda b, h, i, j: (i >= count) | (j >= count))


def _coordinates(index: Any, sizes: Sequence[int]) -> list[Any]:
    """A row-major index as one coordinate for each axis."""
    inner = []
    for size in reversed(sizes[1:]):
        inner.append(index % size)
        index = index // size
    return [index, *reversed(inner)]


def _within_kernel(
    query: Sequence[Any], key: Sequence[Any], grid: Sequence[int], kernel: Sequence[int]
) -> Any:
    inside = None
    for centre, other, size, width in zip(query, key, grid, kernel, strict=True):
        first = torch.clamp(centre - width // 2, 0, size - width)
        along_axis = (other >= first) & (other < first + width)
        inside = along_axis if inside is None else inside & along_axis
    return inside


def _sizes(name: str, sizes: object, grid: Sequence[int] | None = None) -> tuple[int, ...]:
    if not isinstance(sizes, tuple | list) or not sizes:
        raise checks.bad(name, sizes, "a tuple with a size for each axis")
    found = tuple(checks.check_int(f"a size of {name}", size, 1) for size in sizes)
    if grid and (len(found) != len(grid) or any(a > b for a, b in zip(found, grid, strict=True))):
        raise checks.bad(name, sizes, f"a size for each axis of the grid {grid}, and no larger")
    return found


def _in_tiles(name: str, sizes: Sequence[int], tile: Sequence[int]) -> tuple[int, ...]:
    if any(size % side for size, side in zip(sizes, tile, strict=True)):
        raise checks.bad(name, sizes, f"a multiple of the tile {tile} along each axis")
    return tuple(size // side for size, side in zip(sizes, tile, strict=True))
