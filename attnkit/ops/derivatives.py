"""Forward-mode and higher derivatives: plain PyTorch on a tile of rows at a time.

Attention maps its differentiable tensors to `(out, lse)`. A string of steps names a derivative of
that map. Each letter makes a new map from the one before, and gives it further inputs, its vectors:

    f   forward mode: with a tangent for each input, the tangents of the results
    r   reverse mode: with a gradient for each result, the gradients of the inputs
    b   the backward pass: `r`, less the gradients that are not asked for

Rows are independent, so each such map is a sum over tiles of rows, in memory linear in length.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from attnkit.dispatch import indices
from attnkit.dispatch.autograd import recording_gradients
from attnkit.dispatch.calls import ForwardCall
from attnkit.ops.checked import Values
from attnkit.ops.plain import plain_weights
from attnkit.ops.request import PLACES, TO_KERNEL, Name, differentiable, is_asked, tensor_named

# Scores in one tile. A second derivative holds some tens of tensors of this size.
_CPU_TILE, _GPU_TILE, _LEAST_ROWS = 2**19, 2**23, 16


def roles(arguments: Values, steps: str) -> tuple[list[Name], list[Name]]:
    """Names the tensor of the call whose shape each input and each result of a derivative has."""
    inputs, results = differentiable(arguments), list[Name](("out", "lse"))
    for step in steps:
        inputs, results = (inputs * 2, results) if step == "f" else (inputs + results, inputs)
        if step == "b":
            results = [name for name in results if is_asked(arguments, name)]
    return inputs, results


def add_derivative(
    call: ForwardCall, arguments: Values, steps: str, vectors: list[Tensor], results: list[Tensor]
) -> None:
    """Adds the derivative to `results`, which are in at least float32 and the caller's layout."""
    inputs = [tensor_named(arguments, name) for name in differentiable(arguments)] + vectors
    input_roles, result_roles = roles(arguments, steps)
    layout, wide = arguments[PLACES["layout"]], results[0].dtype
    with recording_gradients(call.q.device):
        for tile in _tiles(call):
            leaves = [
                tile.part(role, _as_kernels_see(role, tensor.detach(), layout))
                for role, tensor in zip(input_roles, inputs, strict=True)
            ]
            leaves = [
                leaf.to(
                    _widened(leaf) if isinstance(role, int) else wide, copy=True
                ).requires_grad_()
                for role, leaf in zip(input_roles, leaves, strict=True)
            ]
            found = _evaluate(tile.attend, arguments, steps, leaves)
            for role, total, part in zip(result_roles, results, found, strict=True):
                tile.part(role, _as_kernels_see(role, total, layout)).add_(part.detach())


def _widened(captured: Tensor) -> torch.dtype:
    return torch.promote_types(captured.dtype, torch.float32)


def _as_kernels_see(role: Name, tensor: Tensor, layout: str) -> Tensor:
    if isinstance(role, int):
        return tensor
    if role in ("mask", "lse", "sinks"):
        return tensor[(None,) * ({"mask": 4, "lse": 3, "sinks": 1}[role] - tensor.dim())]
    view = TO_KERNEL[layout]
    return tensor if view is None else view(tensor)


def _evaluate(
    attend: Callable[..., Any], arguments: Values, steps: str, inputs: list[Tensor]
) -> Sequence[Tensor]:
    if not steps:
        return list(attend(dict(zip(differentiable(arguments), inputs, strict=True))))
    names, _ = roles(arguments, steps[:-1])
    inputs, vectors = inputs[: len(names)], inputs[len(names) :]
    results = _evaluate(attend, arguments, steps[:-1], inputs)
    if steps[-1] == "f":
        # Reverse mode is linear in its vectors, so its own reverse is forward mode.
        blanks = [torch.zeros_like(result, requires_grad=True) for result in results]
        return _pull(_pull(results, inputs, blanks), blanks, vectors)
    found = zip(names, _pull(results, inputs, vectors), strict=True)
    return [x for name, x in found if steps[-1] == "r" or is_asked(arguments, name)]


def _pull(
    results: Sequence[Tensor], inputs: Sequence[Tensor], vectors: Sequence[Tensor]
) -> Sequence[Tensor]:
    live = [pair for pair in zip(results, vectors, strict=True) if pair[0].requires_grad]
    if not live:
        return [torch.zeros_like(tensor) for tensor in inputs]
    results, vectors = zip(*live, strict=True)
    return torch.autograd.grad(results, inputs, vectors, create_graph=True, materialize_grads=True)


class _Tile:
    """Some rows of a dense call or of one packed sequence, with all its keys."""

    def __init__(self, call: ForwardCall, sequence: int, rows: range, keys: range, own: range):
        """`own` are the tile's rows, among the sequence's `rows`."""
        self._sequence, self._row = sequence, own.start - rows.start
        self._rows, self._keys = slice(own.start, own.stop), slice(keys.start, keys.stop)
        offset = len(keys) - len(rows) if call.q_offset is None else call.q_offset
        self._call = replace(call, q_offset=offset + self._row)
        if call.cu_seqlens_q is not None and call.alibi_slopes is not None:
            self._call.alibi_slopes = call.alibi_slopes[sequence, None]

    def part(self, role: Name, tensor: Tensor) -> Tensor:
        if isinstance(role, int) or role == "sinks" or (role == "mask" and tensor.shape[2] == 1):
            return tensor
        return tensor[:, :, self._keys if role in ("k", "v") else self._rows]

    def attend(self, tensors: dict[Name, Tensor]) -> tuple[Tensor, Tensor]:
        named: dict[str, Any] = {name: x for name, x in tensors.items() if isinstance(name, str)}
        call = replace(self._call, **named)
        if (functions := call.functions) is not None:
            captured = tuple(tensors.get(*pair) for pair in enumerate(functions.tensors))
            call.functions = replace(functions, tensors=captured)
        if (mask := self._call.mask) is not None:
            mask = self.part("mask", mask)
            # The lowest value of the mask's own dtype hides its key, and widening would lose that.
            lowest = None if mask.dtype == torch.bool else mask == torch.finfo(mask.dtype).min
            call.mask = mask if lowest is None else tensors["mask"].masked_fill(lowest, -torch.inf)
        weights, lse = plain_weights(call, self._sequence, self._row)
        return weights @ call.v.repeat_interleave(call.q.shape[1] // call.v.shape[1], 1), lse


def _tiles(call: ForwardCall) -> Iterator[_Tile]:
    batch, heads, q_len, _ = call.q.shape
    ends = [[0, q_len], [0, call.k.shape[2]]]
    if call.cu_seqlens_q is not None and call.cu_seqlens_k is not None:
        indices.check_now(call)
        ends = [call.cu_seqlens_q.tolist(), call.cu_seqlens_k.tolist()]
    for sequence, spans in enumerate(zip(*map(pairwise, ends), strict=True)):
        rows, keys = (range(*span) for span in spans)
        scores = _CPU_TILE if call.q.is_cpu else _GPU_TILE
        height = max(scores // max(batch * heads * len(keys), 1), _LEAST_ROWS)
        for first in range(0, len(rows), height):
            yield _Tile(call, sequence, rows, keys, rows[first : first + height])
