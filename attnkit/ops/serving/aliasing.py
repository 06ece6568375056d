"""Keeps a compiled graph from losing writes to tensors that are views of one buffer.

torch runs a writing operator on a copy of each written tensor's base, and then writes those copies
back, one after another. A view as another dtype counts as a base of its own. So where two such
bases cover the same bytes, the later copy would put stale bytes over the earlier one's new ones.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from attnkit.ops.tracing import LIBRARY

# The dispatch key that tells a view its base. It is off inside a mode.
_NOTES_BASES = torch._C.DispatchKey.ADInplaceOrView


def keep_aliased_writes(name: str, written: list[int]) -> None:
    """Keeps `torch.compile` from losing the operator's writes to views of one buffer.

    `written` has the positions of the arguments that the operator `name` writes to.
    """
    rule = partial(_functionalize, written)
    torch.library.register_torch_dispatch(
        f"attnkit::{name}", FunctionalTensorMode, rule, lib=LIBRARY
    )


def _functionalize(
    written: list[int], mode: Any, operator: Any, types: Any, arguments: Any, named: Any
) -> Any:
    places = [place for place in written if isinstance(arguments[place], FunctionalTensor)]
    safe, copied = list(arguments), []
    with mode:
        for index, place in enumerate(places):
            own = arguments[place]
            for earlier in (arguments[at] for at in places[:index]):
                if not torch._C._is_alias_of(own.elem, earlier.elem):  # type: ignore[attr-defined]
                    continue
                base = _base(earlier)
                if own.dtype != earlier.dtype:
                    # This view is written as a copy. Copying it back changes only its own elements.
                    safe[place] = own.clone()
                    copied.append(place)
                    break
                if base is not _base(own) and _layout(base) == _layout(_base(own)):
                    # The buffer was viewed twice alike, so one base can serve both.
                    with torch._C._SetExcludeDispatchKeyGuard(_NOTES_BASES, False):
                        safe[place] = base.as_strided(*_layout(own))
                    break
    results = mode.__torch_dispatch__(operator, types, tuple(safe), named)
    with mode:
        for place in copied:
            arguments[place].copy_(safe[place])
    return results


def _layout(tensor: Tensor) -> tuple[Any, Any, Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _base(tensor: FunctionalTensor) -> Tensor:
    base = tensor._inference_mode_base if torch.is_inference_mode_enabled() else tensor._base
    return tensor if base is None else base
