"""`DTensor` inputs. Each rank runs the call on its own batch entries and heads."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from attnkit.functions.nodes import Node, make, rewritten
from attnkit.functions.program import program_of
from attnkit.ops.batching import axes_of
from attnkit.ops.checked import Values
from attnkit.ops.checks import bad
from attnkit.ops.numbers import draw_seed
from attnkit.ops.request import CAPTURED, PLACES, PROGRAM, SEED, changed, sizes_of


def holds_shards(arguments: Values) -> bool:
    for value in arguments[:CAPTURED] + (arguments[CAPTURED] or ()):
        # Whoever has a DTensor has imported its module, which takes a second.
        if value is not None and type(value) is not Tensor:
            module = sys.modules.get("torch.distributed.tensor")
            if module is not None and isinstance(value, module.DTensor):
                return True
    return False


def run_on_shards(call: Callable[[Values], Any], arguments: Values) -> Any:
    """The other tensors are brought to the sharding of `q`. A plain one counts as replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    q, layout = arguments[0], arguments[PLACES["layout"]]
    if not isinstance(q, DTensor):
        raise bad("q", q, "a DTensor, since another input is one")
    mesh, splits = q.device_mesh, _splits(arguments, Shard)

    def placements(name: str, shape: Any, elsewhere: Any) -> list[Any]:
        """`elsewhere` is for a tensor that is the same across a split."""
        found: list[Any] = []
        for split in splits:
            axis = None if split is None else axes_of(name, layout)[split]
            if axis is not None and len(shape) >= -axis and shape[axis] != 1:
                found.append(Shard(len(shape) + axis))
            else:
                found.append(Replicate() if split is None else elsewhere)
        return found

    def local(name: str, value: Any) -> Any:
        if name == "captured" and isinstance(value, tuple):
            return tuple(local(name, tensor) for tensor in value)
        if not isinstance(value, Tensor):
            return value
        if not isinstance(value, DTensor):
            value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)
        value = value.redistribute(mesh, placements(name, value.shape, Replicate()))
        return value.to_local(grad_placements=placements(name, value.shape, Partial()))

    def shard_along(*kinds: int) -> int:
        """This rank's place among those that split the batch (0) or the heads (1)."""
        shard = 0
        for dim, split in enumerate(splits):
            shard = shard * mesh.size(dim) + mesh.get_local_rank(dim) if split in kinds else shard
        return shard

    arguments = tuple(local(*pair) for pair in zip(PLACES, arguments, strict=True))
    if arguments[PROGRAM] is not None:
        batch, heads = sizes_of(arguments[0], layout)[:2]
        arguments = _counted_from(arguments, shard_along(0) * batch, shard_along(1) * heads)
    if arguments[PLACES["dropout_p"]] and arguments[SEED] is None:
        # Replicas must drop the same weights, and shards must not.
        own = DTensor.from_local(draw_seed(q.device), mesh, [Partial("max")] * mesh.ndim)
        seed = own.full_tensor() + shard_along(0, 1)
        arguments = changed(arguments, dropout_seed=seed, drawn_seed=True)

    def whole(name: str, result: Tensor) -> Tensor:
        return DTensor.from_local(result, mesh, placements(name, [0] * result.dim(), None))

    results = call(arguments)
    if isinstance(results, Tensor):
        return whole("out", results)
    return whole("out", results[0]), whole("lse", results[1])


def _counted_from(arguments: Values, batch: int, head: int) -> Values:
    """The functions of a shard that starts at this batch entry and head of the whole call."""
    program, numbers = arguments[PROGRAM], arguments[PLACES["numbers"]] or ()
    slots = {"batch": len(numbers), "head": len(numbers) + 1}

    def shifted(node: Node) -> Node:
        slot = slots.get(node.op)
        return node if slot is None else node + make("number", "int64", value=(slot, True))

    roots = [root and rewritten([root], shifted)[0] for root in program.roots]
    program = program_of(roots, program.tensors)
    return changed(arguments, program=program, numbers=(*numbers, batch, head))


def _splits(arguments: Values, shard: type) -> list[int | None]:
    """For each axis of the mesh: 0 if it splits the batch, 1 the heads, and None to gather."""
    q, k, layout = arguments[0], arguments[1], arguments[PLACES["layout"]]
    axes = [None if axis is None else q.dim() + axis for axis in axes_of("q", layout)]
    # With an explicit seed, dropout depends on the batch and head index in the whole call.
    seeded = arguments[SEED] is not None and arguments[PLACES["dropout_p"]]
    ranks: list[int] = [1, 1]
    splits: list[int | None] = []
    for dim, placement in enumerate(q.placements):
        split = None
        if type(placement) is shard and placement.dim in axes and not seeded:  # type: ignore[attr-defined]
            axis = placement.dim  # type: ignore[attr-defined]
            parts = ranks[axes.index(axis)] * q.device_mesh.size(dim)
            one_kv_head = axis == axes[1] and k.shape[axis] == 1
            if q.shape[axis] % parts == 0 and (k.shape[axis] % parts == 0 or one_kv_head):
                split = axes.index(axis)
                ranks[split] = parts
        splits.append(split)
    return splits
