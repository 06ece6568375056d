"""The light objects that stand for a function's arguments, and the tape of what it does to them."""

import math
import numbers
import sys
from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from types import EllipsisType
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled

from attnkit.functions import operations
from attnkit.functions.decompose import decomposed
from attnkit.functions.nodes import FLOATS, Node, make, ordered
from attnkit.functions.operations import ALIASES, NO_COPY, OPERATIONS, SPECIAL_EXPONENTS
from attnkit.functions.program import (
    MOST_AXES,
    MOST_NODES,
    MOST_NUMBERS,
    MOST_TENSORS,
    SMALL_NUMBER,
)
from attnkit.functions.terms import NUMBER, Term, Unsupported, as_term, can_hold, name_of, term_of

Function = Callable[..., Any]
_AUTOGRAD_FUNCTION = "calls an autograd.Function, whose backward pass kernels cannot run"
_ALL = slice(None)
# What each operation on given terms has become, for each default dtype.
_results: dict[torch.dtype, dict[Hashable, tuple[Term, tuple[Node, ...]]]] = {}


@cache
def _number(slot: int, dtype: str, small: bool) -> Term:
    if slot >= MOST_NUMBERS:
        raise Unsupported(f"uses more than {MOST_NUMBERS} numbers; put them in a tensor")
    return term_of(make("number", dtype, value=(slot, small)), NUMBER)


def _in_autograd_function() -> bool:
    """Whether this runs inside the `forward` of an `autograd.Function`.

    That turns off both reverse and forward mode, while `no_grad` turns off only the first.
    """
    return not (is_grad_enabled() or torch._C._is_fwd_grad_enabled())


class Tape:
    """What one call's functions capture."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.checks: list[Node] = []
        """Conditions for the indices and the divisors so far to be valid."""
        self.differentiates = False
        self._slots: dict[int, tuple[int, Tensor]] = {}
        self._versions: list[tuple[Tensor, int]] = []
        self._new_steps = 0
        self._last_asked: tuple[object, int] | None = None
        self._results = _results.setdefault(torch.get_default_dtype(), {})

    def operand(self, value: Any) -> Any:
        """A tensor or a number as a `Term`. Anything else stays as it is."""
        kind = type(value)
        if kind is Value:
            if value._tape is not self:
                raise Unsupported("uses a value that it kept from an earlier call")
            return value._term
        if kind is int or kind is torch.SymInt:
            small = kind is int and -SMALL_NUMBER <= value <= SMALL_NUMBER
            if kind is int and not small and not -(2**63) <= value < 2**63:
                raise Unsupported(f"uses {value}, which does not fit int64")
            self.numbers.append(value)
            return _number(len(self.numbers) - 1, "int64", small)
        # A zero's sign and a NaN would be lost among the numbers, which are compared by value.
        if kind is torch.SymFloat or (kind is float and value and math.isfinite(value)):
            self.numbers.append(value)
            return _number(len(self.numbers) - 1, "float64", False)
        if kind is float or kind is bool:
            return as_term(value)
        if isinstance(value, Tensor):
            if not value.ndim and value.is_cpu and self.device.type != "cpu":
                return self._host_scalar(value)
            if value.ndim and value.numel() != 1:
                raise Unsupported(f"uses a tensor of shape {tuple(value.shape)} with no index")
            return self.index(value, (Value(self, as_term(0)),) * value.ndim)._term
        if kind is Slice:
            value.refuse()
        if (number := _plain(value)) is not value:
            return self.operand(number)
        return tuple(value) if isinstance(value, list) else value

    def _host_scalar(self, tensor: Tensor) -> Any:
        """torch takes a CPU tensor with no axes, such as `torch.tensor(0.0)`, on any device."""
        if type(tensor) is not Tensor or tensor.requires_grad:
            return self.operand(tensor.to(self.device, non_blocking=True))
        return self.apply("to", tensor.item(), tensor.dtype)._term

    def slot(self, tensor: Tensor) -> int:
        slot, _ = self._slots.setdefault(id(tensor), (len(self.tensors), tensor))
        if slot == len(self.tensors):
            own, asked = tensor.device, self.device
            if own != asked and (asked.index is not None or own.type != asked.type):
                raise Unsupported(f"uses a tensor on {tensor.device}, and q is on {self.device}")
            if slot == MOST_TENSORS or tensor.ndim > MOST_AXES:
                raise Unsupported(f"may use {MOST_TENSORS} tensors of {MOST_AXES} axes at most")
            if tensor.layout is not torch.strided:
                raise Unsupported(f"uses a tensor of layout {tensor.layout}; make it dense")
            if not tensor.is_inference():
                self._versions.append((tensor, tensor._version))
            elif is_grad_enabled() and not torch.is_inference_mode_enabled():
                tensor = _savable(tensor)
            self.tensors.append(tensor)
        return slot

    def index(self, tensor: Tensor, indices: tuple[Any, ...]) -> Any:
        kinds = [*map(type, indices)]
        if EllipsisType in kinds:
            return Slice(self, tensor, ())[indices]
        if len(indices) < tensor.ndim or slice in kinds:
            return Slice(self, tensor, indices)
        terms = [*map(self.operand, indices)]
        if len(terms) > tensor.ndim or {*map(type, terms)} - {Term}:
            raise _misindexed(tensor)
        slot, dtype = self.slot(tensor), tensor.dtype
        key = ("index", slot, dtype, *terms)
        found = self._results.get(key)
        if found is None:
            term = operations.index(slot, name_of(dtype), terms)
            found = self._keep(key, term, term.node.args[:1])
        return self._value(found)

    def apply(self, name: str, *args: Any, **kwargs: Any) -> "Value":
        """One of `OPERATIONS`."""
        if name == "pow" and len(args) == 2:
            args = args[0], _plain(args[1])
        if name == "div" and len(args) == 2 and not any(kwargs.values()):
            return self.divide(*args)
        if name == "pow" and len(args) == 2 and _is_special(args[1]):
            # A power of 2.0 is a float, and one of 2 need not be.
            operands = [self.operand(args[0]), args[1]]
            key: tuple[Any, ...] = (name, *operands, type(args[1]))
        else:
            operands = [*map(self.operand, args)]
            key = (name, *operands)
        if kwargs:
            kwargs = {keyword: self.operand(x) for keyword, x in kwargs.items()}
            key += tuple(kwargs.items())
        found = self._results.get(key)
        if found is None:
            found = self._learn(key, name, partial(OPERATIONS[name], *operands, **kwargs))
        return self._value(found)

    def apply_operator(self, name: str, first: Term, other: Any) -> "Value":
        """`apply` for the commonest case, in half the time."""
        key = name, first, self.operand(other)
        found = self._results.get(key)
        return self._value(found or self._learn(key, name, partial(OPERATIONS[name], *key[1:])))

    def divide(self, dividend: Any, divisor: Any) -> "Value":
        """On a GPU torch multiplies by a number's reciprocal, which can show after `floor`."""
        if (
            type(divisor := _plain(divisor)) in (int, float)
            and divisor
            and self.device.type != "cpu"
        ):
            return self.apply_operator("mul", self.operand(dividend), 1 / divisor)
        return self.apply_operator("div", self.operand(dividend), divisor)

    def apply_other(self, function: Function, name: str, *args: Any, **kwargs: Any) -> "Value":
        """Any other operation. Its numbers are compiled in, since torch computes with them."""

        def operand(value: Any) -> Any:
            if isinstance(value, (torch.SymInt, torch.SymFloat)):
                return int(value) if isinstance(value, torch.SymInt) else float(value)
            value = _plain(value)
            return value if type(value) in (bool, int, float) else self.operand(value)

        operands, options = [*map(operand, args)], {k: operand(x) for k, x in kwargs.items()}
        given = (*operands, *options.values())
        key = (function, *options, *(x if type(x) is Term else repr(x) for x in given))
        found = self._results.get(key)
        if found is None:
            found = self._learn(key, name, partial(decomposed, function, operands, options))
        return self._value(found)

    def _learn(self, key: Any, name: str, lower: Callable[[], Term]) -> Any:
        try:
            term = lower()
        except (TypeError, AttributeError) as error:
            raise Unsupported(f"calls {name}, which it cannot use like this: {error}") from None
        nodes = ordered(term.node, known={x.node for x in key if type(x) is Term})
        return self._keep(key, term, tuple(filter(None, map(operations.divisor_checks, nodes))))

    def _keep(self, key: Any, term: Term, checks: tuple[Node, ...]) -> Any:
        self._new_steps += 1
        if self._new_steps > 2 * MOST_NODES:
            raise Unsupported(f"takes too many steps; at most {MOST_NODES} fit")
        return self._results.setdefault(key, (term, checks))

    def _value(self, found: tuple[Term, tuple[Node, ...]]) -> "Value":
        term, checks = found
        self.checks += checks
        self._last_asked = None
        if self.differentiates and not is_grad_enabled() and term.node.dtype in FLOATS:
            no_grad = "uses no_grad; use detach()"
            raise Unsupported(_AUTOGRAD_FUNCTION if _in_autograd_function() else no_grad)
        return Value(self, term)

    def notice_type_check(self, place: object) -> None:
        """Refuses an `autograd.Function` that only returns its input, and so records nothing.

        Its `apply` checks the input's type, makes a graph node, and checks the output's type, all
        from one `place` in the program.
        """
        last, nodes = self._last_asked, torch._C._autograd._get_sequence_nr()
        self._last_asked = place, nodes
        if _in_autograd_function() or (last and last[0] == place and last[1] != nodes):
            raise Unsupported(_AUTOGRAD_FUNCTION)

    def result(self, name: str, returned: Any, function: Function) -> Node:
        term = self.operand(returned)
        for tensor, version in self._versions:
            if tensor._version != version:
                raise Unsupported("changes a tensor in place after it has been read")
        if type(term) is not Term:
            raise Unsupported(f"returns {type(returned).__name__}; it must return a tensor")
        if (term.node.dtype == "bool") != (name == "mask"):
            needed = "a bool (True keeps a key)" if name == "mask" else "a score"
            raise Unsupported(f"returns {term.node.dtype}; it must return {needed}")
        return term.node


def _savable(tensor: Tensor) -> Tensor:
    """Autograd cannot keep a tensor that was made in inference mode. This one shares its memory."""
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.clone() if tensor.is_neg() else tensor.new_empty(0).set_(*place)


def _plain(value: Any) -> Any:
    """A number of another type, such as numpy's, as Python's own. Anything else stays as it is."""
    if type(value) in (Value, int, float, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    is_numpys = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return value.item() if is_numpys else value


def _misindexed(tensor: Tensor) -> Unsupported:
    what = f"indexes a tensor of shape {tuple(tensor.shape)}"
    return Unsupported(f"{what} with other than one integer for each axis")


def _is_special(exponent: Any) -> bool:
    return type(exponent) in (int, float) and exponent in SPECIAL_EXPONENTS


@cache
def _meaning(function: Any) -> Callable[..., Any]:
    """What to do for a function of torch's or a method of `Tensor`. It takes the tape first."""
    spelt = function.__name__.partition(".")[0]
    name = spelt.strip("_")
    in_place, swapped = spelt == name + "_", False
    if spelt.startswith("__") and ALIASES.get(name, name) not in OPERATIONS and name[0] in "ri":
        name, in_place, swapped = name[1:], name[0] == "i", name[0] == "r"
    name = ALIASES.get(name, name)
    if name == "getitem":
        return lambda tape, tensor, at: tape.index(tensor, at if type(at) is tuple else (at,))

    def meaning(tape: Tape, *args: Any, **kwargs: Any) -> Any:
        mutates = kwargs.pop("inplace", False) or in_place
        if "out" in kwargs or (mutates and type(args[0]) is not Value) or name == "setitem":
            raise Unsupported(f"changes a tensor in place with {spelt}")
        if function is Tensor.where and len(args) == 1:
            args += (kwargs.pop("condition", None),)
        if swapped or function is Tensor.where:
            args = (args[1], args[0], *args[2:])
        if name in ("to", "type_as"):
            args = args[0], *map(_dtype_of, args[1:])
            kwargs = {keyword: _dtype_of(x) for keyword, x in kwargs.items()}
        if name in OPERATIONS and "decimals" not in kwargs:
            result = tape.apply(name, *args, **kwargs)
        else:
            pure = getattr(Tensor, name, function) if in_place else function
            result = tape.apply_other(pure, spelt, *args, **kwargs)
        if not mutates:
            copies = name not in NO_COPY or kwargs.get("copy") or type(args[0]) is not Value
            return result if copies or result._term is not args[0]._term else args[0]
        target, dtype = args[0]._term.node.dtype, result._term.node.dtype
        if not can_hold(target, dtype):
            raise Unsupported(f"writes {dtype} into {target} with {spelt}, which torch refuses too")
        args[0]._term = operations.cast(result._term, target)
        return args[0]

    return meaning


def _dtype_of(target: Any) -> Any:
    """`x.to(tensor)` does not read the tensor."""
    return target.dtype if isinstance(target, Tensor) else target


def _torch_function(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    pending = [*args, *kwargs.values()] if kwargs else list(args)
    for value in pending:
        if type(value) is cls:
            return _meaning(function)(value._tape, *args, **kwargs or {})
        if isinstance(value, (tuple, list)):
            pending += value
    return NotImplemented


class Value:
    """Stands for a tensor with no axes: the value for one pair of a query and a key."""

    __slots__ = ("_tape", "_term")
    __array_ufunc__ = None
    shape, ndim = torch.Size(), 0
    __torch_function__ = classmethod(_torch_function)

    def __init__(self, tape: Tape, term: Term) -> None:
        self._tape, self._term = tape, term

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this, and so do torch's own checks of a type."""
        if self._tape.differentiates:
            caller = sys._getframe(1)
            self._tape.notice_type_check((caller.f_code, caller.f_lasti))
        return Value

    @property
    def dtype(self) -> Any:
        return getattr(torch, self._term.node.dtype)

    @property
    def device(self) -> torch.device:
        return self._tape.device

    def size(self) -> torch.Size:
        return self.shape

    def dim(self) -> int:
        return 0

    def is_floating_point(self) -> bool:
        return self._term.node.dtype in FLOATS

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(method := getattr(Tensor, name, None)):
            raise Unsupported(f"reads .{name}; it sees one pair at a time, with no axes")
        return partial(_meaning(method), self._tape, self)

    def __bool__(self) -> NoReturn:
        raise Unsupported(
            "uses an argument in a Python `if`, `and`, `or`, `not`, `min` or `max`; use "
            "torch.where, &, |, ~ or torch.clamp"
        )

    def __float__(self) -> NoReturn:
        raise Unsupported(
            "turns an argument into a Python number, as `math` and the index of a list do; use "
            "torch's functions and tensors"
        )

    __int__ = __index__ = item = tolist = __float__

    def __getitem__(self, index: Any) -> NoReturn:
        raise Unsupported("indexes an argument; it sees one pair at a time, with no axes")

    def __len__(self) -> NoReturn:
        raise Unsupported("gives an argument to len, torch.tensor or as_tensor; use .to(dtype)")

    def __hash__(self) -> NoReturn:
        raise Unsupported("looks an argument up in a set or a dict; use == or index a tensor")


def _add_operators() -> None:
    def operator(name: str, swapped: bool = False) -> Function:
        name = ALIASES.get(name, name)
        if swapped:
            return lambda self, other: self._tape.apply(name, other, self)
        if name in ("neg", "positive", "abs", "bitwise_not", "pow", "div"):
            return lambda self, *other: self._tape.apply(name, self, *other)
        return lambda self, other: self._tape.apply_operator(name, self._term, other)

    def in_place(method: Function) -> Function:
        return lambda self, other: _meaning(method)(self._tape, self, other)

    for name in ("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Value, f"__{name}__", operator(name))
    arithmetic = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
    for name in (*arithmetic, "and", "or", "xor", "lshift", "rshift"):
        setattr(Value, f"__{name}__", operator(name))
        setattr(Value, f"__r{name}__", operator(name, swapped=True))
        setattr(Value, f"__i{name}__", in_place(getattr(Tensor, ALIASES.get(name, name) + "_")))


_add_operators()


class Slice:
    """A captured tensor with some of its indices, as in `table[h][i]`. An open one may be `:`."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise Unsupported(f"calls {function.__name__} on a tensor that lacks an index for an axis")

    def __init__(self, tape: Tape, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self._tape, self._tensor = tape, tensor
        # Copies, since `+=` may change a value before the last index comes.
        self._indices = [Value(x._tape, x._term) if type(x) is Value else x for x in indices]
        if len(indices) > tensor.ndim or any(type(x) is slice and x != _ALL for x in indices):
            raise _misindexed(tensor)

    def __getitem__(self, at: Any) -> Any:
        parts = [*at] if type(at) is tuple else [at]
        if EllipsisType in (kinds := [*map(type, parts)]):
            place = kinds.index(EllipsisType)
            parts[place : place + 1] = [_ALL] * (len(self._open_axes()) - len(parts) + 1)
        given = iter(parts)
        filled = [next(given, x) if type(x) is slice else x for x in self._indices]
        return self._tape.index(self._tensor, (*filled, *given))

    def _open_axes(self) -> list[int]:
        given = {axis for axis, x in enumerate(self._indices) if type(x) is not slice}
        return [axis for axis in range(self._tensor.ndim) if axis not in given]

    def __bool__(self) -> NoReturn:
        self.refuse()

    def __len__(self) -> int:
        return self._tensor.shape[self._open_axes()[0]]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def refuse(self) -> NoReturn:
        shape, count = tuple(self._tensor.shape), self._tensor.ndim - len(self._open_axes())
        raise Unsupported(f"gives a tensor of shape {shape} {count} of its {len(shape)} indices")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()
