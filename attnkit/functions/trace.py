"""Calls a user's functions on light objects that record what is done to them.

Every call is traced anew, so it sees what the functions would compute now. That takes a microsecond
or two for an operation, since what each becomes is remembered.
"""

import os
import traceback
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import is_grad_enabled

from attnkit.errors import InputError
from attnkit.functions.nodes import INDICES, Node, make
from attnkit.functions.program import Functions
from attnkit.functions.specialise import specialised
from attnkit.functions.tape import Function, Tape, Value
from attnkit.functions.terms import Term, Unsupported, as_term, tensor_of

_BATCH, _HEAD, _ROW, _POSITION, _KEY = (tensor_of(make(name, "int64")) for name in INDICES)
_NOT_THE_USERS = os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__)


def trace(
    device: torch.device,
    mask: Function | None,
    score_mod: Function | None,
    score_dtype: str = "float32",
) -> Functions:
    """Raises `InputError` for a function that kernels cannot run."""
    if not torch._C._is_torch_function_enabled():
        # It is off in a graph that Dynamo made for a tensor subclass, and `Value` needs it.
        with torch._C._EnableTorchFunction():
            return trace(device, mask, score_mod, score_dtype)
    tape, codes = Tape(device), []
    outcomes: list[tuple[Node, ...] | None] = []
    for name, function in (("mask", mask), ("score_mod", score_mod)):
        if function is None:
            outcomes.append(None)
            continue
        values = [Value(tape, term) for term in (_BATCH, _HEAD, _POSITION, _KEY)]
        if name == "score_mod":
            values.insert(0, Value(tape, _score(score_dtype)))
        tape.checks, tape.differentiates = [], name == "score_mod" and is_grad_enabled()
        try:
            outcomes.append((tape.result(name, function(*values), function), *tape.checks))
        except (Unsupported, TypeError, RuntimeError, IndexError) as error:
            raise _explained(name, function, error) from None
        codes.append(getattr(function, "__code__", None))
    tape.differentiates = False
    learns = is_grad_enabled()
    kinds = tuple([(x.dtype, x.ndim, learns and x.requires_grad) for x in tape.tensors])
    given = tuple(tape.numbers)
    program = specialised((*outcomes, kinds, score_dtype, *codes), given)
    return Functions(program, tuple(tape.tensors), given)


def row_of(i: Value) -> Value:
    """The query's row, given any argument of a function that is being traced."""
    return Value(i._tape, _ROW)


def constant(i: Value, number: float) -> Value:
    """A number that is compiled in even if it changes."""
    return Value(i._tape, as_term(number))


def only_where(condition: Value, compute: Callable[[], Any]) -> Any:
    """`compute()`, of which an index outside a tensor counts only where `condition` holds."""
    tape = condition._tape
    outer, tape.checks = tape.checks, []
    result = compute()
    tape.checks = outer + [_implied(condition._term.node, check) for check in tape.checks]
    return result


@cache
def _implied(condition: Node, check: Node) -> Node:
    return ~condition | check


@cache
def _score(dtype: str) -> Term:
    return tensor_of(make("score", dtype))


def _explained(name: str, function: Function, error: Exception) -> Exception:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    if own:
        place = f'File "{own[-1].filename}", line {own[-1].lineno}: {own[-1].line}'
    elif code := getattr(function, "__code__", None):
        place = f'File "{code.co_filename}", line {code.co_firstlineno}'
    else:
        place = repr(function)
    if isinstance(error, Unsupported):
        return InputError(f"{name} {error}\n  {place}")
    if type(error) not in (TypeError, RuntimeError, IndexError):
        return error
    parameters = "score, b, h, i, j" if name == "score_mod" else "b, h, i, j"
    return InputError(f"{name}({parameters}) failed: {error}\n  {place}")
