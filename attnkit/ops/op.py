"""An op as a list of names in the table of options, from which its checks and operator follow."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnkit.dispatch.problem import Problem
from attnkit.ops.checked import Checked, Feed, Values
from attnkit.ops.operators import number_in
from attnkit.ops.options import OPTIONS, Option

_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_NUMBERS = ("Scalar", "Scalar?", "SymInt", "SymInt?")


class Runner(Protocol):
    """Runs calls that have one signature, with no further checks or planning."""

    def run(self, values: Values) -> Any:
        """What the public call returns."""


def autocast_dtype(like: Any) -> torch.dtype | None:
    """What autocast casts to on the device of `like`, if it is on there."""
    kind = like.device.type if isinstance(like, Tensor) else "meta"
    return (
        torch.get_autocast_dtype(kind)
        if kind != "meta" and torch.is_autocast_enabled(kind)
        else None
    )


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would hand it to a matrix product."""
    dtype = autocast_dtype(tensor)
    return tensor.to(dtype) if dtype is not None and tensor.dtype in _AUTOCAST_DTYPES else tensor


def names_of(function: Callable[..., Any]) -> str:
    """The names of an op whose arguments are just the parameters of its public call."""
    return " ".join(signature(function).parameters)


class Op(ABC):
    """One public call, or two that share an operator."""

    by_name: ClassVar[dict[str, "Op"]] = {}
    own_options: ClassVar[Mapping[str, Option]] = {}
    """Arguments that take more forms in this op than the table's entry does."""

    def __init__(
        self,
        name: str,
        names: str,
        kind: Any,
        casts: Mapping[str, str | None],
        writes: tuple[str, ...] = (),
    ) -> None:
        """`kind` is the class of the op's call object, and `writes` the arguments that it changes.

        The keys of `casts` are the arguments that autocast casts. A value names a cache or a
        weight: the argument is left alone if it already has that tensor's dtype.
        """
        self.name, self.names, self.writes = name, tuple(names.split()), writes
        Op.by_name[name] = self
        self.places = {name: place for place, name in enumerate(self.names)}
        self._fields = frozenset(kind.__slots__)
        self._casts = [
            (self.places[n], self.places[kept or n], bool(kept)) for n, kept in casts.items()
        ]
        self._options = [(name, self.own_options.get(name) or OPTIONS[name]) for name in self.names]
        # For each option, the value that means "not given". A required option has `...` here.
        self._absent = [
            None if option.schema[-1] in "?]" else False if option.schema == "bool" else ...
            for _, option in self._options
        ]
        self._checked_by_table = [
            (name, option, absent)
            for (name, option), absent in zip(self._options, self._absent, strict=True)
            if option.check or not option.schema.startswith("Tensor") or name == "dropout_seed"
        ]
        self._numbers = [
            self.places[name]
            for name, option in self._options
            if option.schema in _NUMBERS and not name.startswith("max_seqlen")
        ]
        self._either = [self.places[n] for n, o in self._options if " or " in o.schema]
        self._packed = [(self.places[n], o.unpack) for n, o in self._options if o.unpack]

    @abstractmethod
    def check(self, values: Values) -> Checked:
        """Checks a call's arguments, after autocast. It reads no tensor's contents."""

    @abstractmethod
    def problem(self, checked: Checked) -> Problem:
        """The call without its tensors."""

    @abstractmethod
    def runner(self, checked: Checked) -> Runner:
        """What runs this call, and later ones with its signature."""

    def new_runner(self, values: Values, hashable: Values) -> Runner:
        """Checks a call whose signature is new, and returns its runner.

        `hashable` is the form of the values from which the signature was taken.
        """
        return self.runner(self.check(values))

    @abstractmethod
    def through_operator(self, arguments: Values) -> Any:
        """What the public call returns, by way of its `torch.library` operator."""

    def check_options(self, checked: Checked) -> None:
        """Runs the table's checks, in the order of the names."""
        given, fields = checked.given, self._fields
        for name, option, absent in self._checked_by_table:
            value = given[name]
            if value is absent:
                continue
            value = given[name] = option.read(name, value)
            if value is absent:
                continue
            if option.check is not None and (value := option.check(checked, name, value)) is None:
                continue
            if option.feature is not None:
                checked.features.append(option.feature)
            if isinstance(value, Feed):
                checked.feeds[name] = value
            elif name in fields:
                checked.fields[name] = value

    def flatten(self, named: dict[str, Any]) -> Values:
        """The arguments that the public call makes of its parameters."""
        return tuple(named[name] for name in self.names)

    def places_to_cast(self, values: Values) -> list[int]:
        """Where autocast would change a tensor's dtype now. A cache or a weight is never cast."""
        dtype, places = autocast_dtype(values[0]), []
        for place, other, keeps in self._casts if dtype is not None else ():
            own, stored = (getattr(values[at], "dtype", None) for at in (place, other))
            if own in _AUTOCAST_DTYPES and own != dtype and not (keeps and own == stored):
                places.append(place)
        return places

    def tensors_for_numbers(self, values: Values) -> list[int]:
        """Where a tensor with no axes and no derivative stands for a number."""
        return [
            place
            for place in self._numbers
            if isinstance(values[place], Tensor)
            and values[place].dim() == 0
            and not values[place].requires_grad
            and forward_ad.unpack_dual(values[place]).tangent is None
        ]

    def usual(self, arguments: Values) -> Values:
        """Applies autocast, and replaces each tensor that stands for a number by that number."""
        values = list(arguments)
        for place in self.tensors_for_numbers(arguments):
            values[place] = number_in(self.names[place], values[place])
        if torch._C._is_any_autocast_enabled():
            for place in self.places_to_cast(arguments):
                values[place] = autocast(values[place])
        return tuple(values)

    def schema(self) -> str:
        """The operator's parameters. An option of two types has a second one, at the end."""
        parameters = []
        for name, option in self._options:
            kind = option.schema.partition(" ")[0]
            if name in self.writes:
                kind = kind.replace("Tensor", f"Tensor({'abcd'[self.writes.index(name)]}!)")
            parameters.append(f"{kind} {name}")
        for name, option in (self._options[place] for place in self._either):
            parameters.append(f"{option.schema.rpartition(' ')[2]} {name}_number")
        return ", ".join(parameters)

    def pack(self, arguments: Values) -> list[Any]:
        """The operator's arguments. It checks them when it runs, so this guards on no size."""
        packed = []
        for (name, option), absent, value in zip(self._options, self._absent, arguments):  # noqa: B905
            if value is not absent:
                value = option.read(name, value)
                if option.pack is not None:
                    value = option.pack(value)
            elif name == "captured":
                value = []
            packed.append(value)
        for place in self._either:
            value = packed[place]
            second: Any
            if isinstance(value, tuple):
                pairs = [
                    (0, x) if isinstance(x, (float, torch.SymFloat)) else (x, 0.0) for x in value
                ]
                packed[place], second = [x for x, _ in pairs], [float(x) for _, x in pairs]
            else:
                packed[place], second = (
                    (value, None) if isinstance(value, Tensor) else (None, value)
                )
            packed.append(second)
        return packed

    def unpack(self, packed: Values) -> Values:
        """The arguments that `pack` was given."""
        count = len(self.names)
        values = list(packed[:count])
        for place, number in zip(self._either, packed[count:], strict=True):
            if isinstance(number, list):
                values[place] = tuple(x or n for n, x in zip(values[place], number, strict=True))
            elif number is not None:
                values[place] = number
        for place, unpack in self._packed:
            if values[place] is not None:
                values[place] = unpack(values[place])
        return tuple(values)
