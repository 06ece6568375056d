"""The serving calls. Each module's function checks a call; the ones here also run it."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec

from attnkit.dispatch.problem import Problem
from attnkit.ops.opaque import holds_opaque
from attnkit.ops.serving import append, decode, paged, preprocess
from attnkit.ops.serving.library import define_operator, run_as_operator
from attnkit.ops.serving.request import ServingRequest
from attnkit.ops.tracing import is_traced

Arguments = ParamSpec("Arguments")

PROBLEMS: dict[str, Callable[..., Problem]] = {}
"""For each op, a function from the arguments of its call to its problem."""


def _public(
    kind: type[ServingRequest], check: Callable[Arguments, ServingRequest]
) -> Callable[Arguments, Any]:
    @wraps(check, assigned=("__name__", "__qualname__", "__doc__"))
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        request = check(*args, **kwargs)
        if is_traced(getattr(request.call, kind.writes[0])) or holds_opaque(request.call):
            run_as_operator(request)
        else:
            request.run()
        return request.result

    call.__signature__ = signature(check).replace(return_annotation=Any)  # type: ignore[attr-defined]
    define_operator(kind)
    PROBLEMS[kind.op] = lambda *args, **kwargs: check(*args, **kwargs).problem()
    return call


paged_attention = _public(paged.PagedRequest, paged.paged_attention)
append_kv = _public(append.AppendRequest, append.append_kv)
mla_decode = _public(decode.MlaDecodeRequest, decode.mla_decode)
mla_preprocess = _public(preprocess.MlaPreprocessRequest, preprocess.mla_preprocess)
