"""Dense calls whose keys grow from one to the next, as in decoding from a plain cache.

Each length is a new signature, but the checks cannot come out differently. So once two lengths of
a call have been seen, its kernel is asked for a prepared call that takes the number of keys and
the strides of k and v as inputs. That serves all the lengths that its plan does.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from attnkit.dispatch import planner
from attnkit.ops.checked import Values
from attnkit.ops.request import PLACES, PROGRAM
from attnkit.policy.environment import settings
from attnkit.runtime.signature import signature

if TYPE_CHECKING:
    from attnkit.ops.step import Step

_MASK, _LAYOUT = PLACES["mask"], PLACES["layout"]
_ROW_AXES = {"bhld": 2, "blhd": 1}


def step_for(values: Values, new_step: Callable[[], "Step"]) -> "Step":
    """The runner for a call with a new signature.

    A call that differs from a known one only in its number of keys reuses that call's launch. For
    any other, `new_step` checks and plans it in full.
    """
    table = planner.remembered
    key, numbers = _split(values)
    if key is None:
        return new_step()
    known = table.get(key)
    for lengths, step, run in known or ():
        if numbers[0] in lengths:
            return step.with_forward(partial(run, numbers))  # type: ignore[no-any-return]
    step = new_step()
    if known is None:
        planner.remember(table, key, [])
    elif not settings().record and (found := step.for_other_keys(values)):
        known.append((found[0], step, found[1]))
    return step


def _split(values: Values) -> tuple[Hashable | None, tuple[int, ...]]:
    """Splits a signature into the keys' length and strides (a `GrowingKeys`), and the rest.

    Returns None unless k and v agree and are aligned to 16 bytes. Then any such length and strides
    pass the checks and give the same problem.
    """
    k, v, layout = values[1], values[2], values[_LAYOUT]
    axis = _ROW_AXES.get(layout) if type(layout) is str else None
    if axis is None or values[_MASK] is not None or not type(k) is type(v) is Tensor:
        return None, ()
    if values[PROGRAM] is not None:
        return None, ()
    k_shape, v_shape, size = k.shape, v.shape, k.itemsize
    if not (len(k_shape) == len(v_shape) == 4 and k_shape[axis] == v_shape[axis]):
        return None, ()
    (k0, k1, k2, k3), (v0, v1, v2, v3) = k.stride(), v.stride()
    bits = (k0 | k1 | k2 | v0 | v1 | v2) * size | k.data_ptr() | v.data_ptr()
    if bits % 16 or not k3 == v3 == 1 or k.requires_grad or v.requires_grad:
        return None, ()
    if axis == 1:
        k1, k2, v1, v2 = k2, k1, v2, v1
    rest: Any = signature((values[0], *values[3:]))
    sizes = k_shape[0], k_shape[3 - axis], k_shape[3], v_shape[0], v_shape[3 - axis], v_shape[3]
    key = rest and ("growing", rest, sizes, k.dtype, v.dtype, k.device, v.device)
    return key, (k_shape[axis], k0 * size, k1 * size, k2 * size, v0 * size, v1 * size, v2 * size)
