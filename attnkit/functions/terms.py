"""Nodes under torch's rules of type promotion."""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import torch

from attnkit.functions.nodes import DTYPES, FLOATS, Node, constant

NUMBER, TENSOR = range(2)
"""What stands behind a term. As in FlexAttention, no tensor has axes, so each counts alike."""
_OF_PYTHON: dict[type[Any], str] = {bool: "bool", int: "int64", float: "float64"}


class Unsupported(Exception):
    """A function did something that kernels cannot. The tracer adds the user's line."""


class Term:
    """A node, and the kind of thing that it would be in plain PyTorch. Made by `term_of`."""

    __slots__ = ("kind", "node")

    def __init__(self, node: Node, kind: int) -> None:
        self.node, self.kind = node, kind


term_of = cache(Term)


def name_of(dtype: Any) -> str:
    name = _OF_PYTHON.get(dtype) or str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise Unsupported(f"uses the dtype {name}; it may use {', '.join(DTYPES)}")
    return name


def as_term(operand: Any) -> Term:
    if isinstance(operand, Term):
        return operand
    for kind, dtype in _OF_PYTHON.items():
        if isinstance(operand, kind):
            return term_of(constant(operand, dtype), NUMBER)
    raise TypeError(f"{type(operand).__name__} is neither a tensor nor a number")


def default_float() -> str:
    return name_of(torch.get_default_dtype())


def _category(dtype: str) -> int:
    return 2 if dtype in FLOATS else dtype != "bool"


def can_hold(target: str, dtype: str) -> bool:
    """Whether torch writes a result of `dtype` into a tensor of `target`."""
    return _category(target) >= _category(dtype)


def common_dtype(terms: Sequence[Term]) -> str:
    """What `torch.result_type` gives."""
    best = None
    for kind in (TENSOR, NUMBER):
        if dtypes := [getattr(torch, term.node.dtype) for term in terms if term.kind == kind]:
            own = name_of(reduce(torch.promote_types, dtypes))
            own = default_float() if kind == NUMBER and own in FLOATS else own
            best = own if best is None or _category(own) > _category(best) else best
    assert best is not None
    return best


def arithmetic_dtype(dtype: str) -> str:
    """torch computes with 16-bit floats in float32, and rounds the result."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def tensor_of(node: Node) -> Term:
    return term_of(node, TENSOR)
