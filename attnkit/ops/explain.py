"""`explain`."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

from attnkit.dispatch.decision import Decision, decide
from attnkit.dispatch.problem import Problem
from attnkit.ops.checks import bad
from attnkit.ops.problems import describe
from attnkit.ops.request import (
    check_option_names,
    dense_call,
    expect_backward,
    make_request,
    packed_call,
    waived,
)
from attnkit.ops.serving import PROBLEMS


def _dense_problem(op: str, /, *args: Any, **options: Any) -> Problem:
    packed = len(args) > 4 or "cu_seqlens_q" in options or "cu_seqlens_k" in options
    make_call: Callable[..., Any] = packed_call if packed else dense_call
    names = signature(make_call).parameters
    call = make_call(*args, **{name: options.pop(name) for name in names if name in options})
    check_option_names("varlen_attention" if packed else "attention", options)
    request = make_request(call, **options)
    if op == "backward":
        expect_backward(request)
    return describe(request, op)


_PROBLEMS: dict[str, Callable[..., Problem]] = {
    "forward": partial(_dense_problem, "forward"),
    "backward": partial(_dense_problem, "backward"),
    **PROBLEMS,
}


def explain(*args: Any, op: str = "forward", **options: Any) -> Decision:
    """Who would run a call, with which knobs, and why. Nothing is compiled or run.

    It takes the arguments of that op's call: for `forward` and `backward`, those of `attention`
    or of `varlen_attention`. Print the result to see the rule behind each choice.
    """
    if not isinstance(op, str) or op not in _PROBLEMS:
        raise bad("op", op, "one of " + ", ".join(_PROBLEMS))
    backend, policy, knobs = (options.pop(name, None) for name in ("backend", "policy", "knobs"))
    problem = _PROBLEMS[op](*args, **options)
    return decide(problem, backend, policy, knobs, waived(options.get("deterministic")))
