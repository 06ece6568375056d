"""`explain`."""

from collections.abc import Callable
from dataclasses import replace
from inspect import signature
from typing import Any

from torch.autograd import forward_ad

from attnkit.dispatch import registry
from attnkit.dispatch.decision import Decision, decide
from attnkit.dispatch.problem import Problem
from attnkit.ops.checks import bad
from attnkit.ops.dense import attention, varlen_attention
from attnkit.ops.library import DENSE
from attnkit.ops.merge import MERGE, merge_attention
from attnkit.ops.op import Op
from attnkit.ops.request import DEFAULTS, check_option_names, plain_call
from attnkit.ops.serving import append, decode, paged, preprocess
from attnkit.ops.tile_map import TileMap
from attnkit.ops.tracing import is_opaque

_OPS: dict[str, tuple[Op, Callable[..., Any]]] = {
    "forward": (DENSE, attention),
    "backward": (DENSE, attention),
    "paged": (paged.PAGED, paged.paged_attention),
    "append": (append.APPEND, append.append_kv),
    "mla_decode": (decode.MLA_DECODE, decode.mla_decode),
    "mla_preprocess": (preprocess.MLA_PREPROCESS, preprocess.mla_preprocess),
    "merge": (MERGE, merge_attention),
}
_HIGHER = "forward-mode and second derivatives run on a tiled PyTorch path, in no backend"


def explain(*args: Any, op: str = "forward", **options: Any) -> Decision:
    """Who would run a call, with which knobs, and why. Nothing is compiled or run.

    It takes the arguments of that op's call: for `forward` and `backward`, those of `attention`
    or of `varlen_attention`. Print the result to see the rule behind each choice, and for a mask
    the shares of empty, full and mixed tiles. `.tiles.draw()` draws them.
    """
    if not isinstance(op, str) or op not in _OPS:
        raise bad("op", op, "one of " + ", ".join(_OPS))
    (own, function), named = _OPS[op], {}
    if own is DENSE:
        packed = len(args) > 4 or "cu_seqlens_q" in options or "cu_seqlens_k" in options
        function = varlen_attention if packed else attention
        named = DEFAULTS | {"grad": op == "backward", "layout": "packed" if packed else "bhld"}
        known = signature(function).parameters
        check_option_names(function.__name__, {n: None for n in options if n not in known})
    bound = signature(function).bind(*args, **options)
    bound.apply_defaults()
    named |= bound.arguments | bound.arguments.get("options", {})
    checked = own.check(own.usual(own.flatten(named)))
    problem, steering = own.problem(checked), checked.steering()
    decision = (_decide_backward if op == "backward" else decide)(problem, *steering)
    q = checked.values[0]
    if own is DENSE and named["mask"] is not None and not q.is_meta and not is_opaque(q):
        decision = replace(decision, tiles=TileMap(plain_call(checked)))
    derives = own is DENSE and ("grad" in checked.features or forward_ad._current_level >= 0)
    return replace(decision, notes=(_HIGHER,)) if derives else decision


def _decide_backward(forward: Problem, backend: str | None, *steering: Any) -> Decision:
    """A backend that draws its own dropout takes both passes, or neither."""
    problem, first = replace(forward, op="backward"), decide(forward, backend, *steering)
    if backend is None and _draws_its_own(first):
        decision = decide(problem, first.backend, *steering)
        why = "drew the forward pass's dropout"
        return replace(decision, sources=decision.sources | {"backend": why})
    decision = decide(problem, backend, *steering)
    if _draws_its_own(decision) and not _draws_its_own(first):
        seeded = replace(problem, features=problem.features | {"dropout_seed"})
        return decide(seeded, backend, *steering)
    return decision


def _draws_its_own(decision: Decision) -> bool:
    chosen = registry.backends().get(decision.backend or "")
    return "dropout" in decision.problem.features and getattr(chosen, "own_dropout", False)
