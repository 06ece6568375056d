"""The protocol that a backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from attnkit.dispatch.capability import Capability
from attnkit.dispatch.device import Device
from attnkit.dispatch.problem import Problem
from attnkit.policy.values import KnobValue as KnobValue

PROTOCOL_VERSION = 1

Knobs = Mapping[str, KnobValue]
Kernel = Callable[[Any], Any]
"""Takes the op's call object and returns its result: see `attnkit.dispatch.calls`.

A forward kernel whose attribute `gives_lse` is False only fills the LSE's place. Its backend must
then decline the feature `lse`, and it gets the backward pass too.
"""
Chooser = Callable[[Problem], int]
"""From a problem to the index of its fastest variant: see `Backend.chooser`."""


@dataclass(frozen=True, kw_only=True)
class Knob:
    """A knob that a backend adds to the policy language."""

    kind: type[int] | type[bool] | type[str]
    help: str
    choices: Sequence[KnobValue] = ()


class Backend(ABC):
    """A set of kernels. Subclass it, give `name` and `capabilities`, and implement `kernel`.

    One plan serves every `batch`, `q_len` and `kv_len` on the same side of the declared limits,
    so `variants`, `open_knobs` and `kernel` must not depend on those three.
    """

    protocol: int = 1
    """The version of this protocol that the backend was written for."""
    name: str
    capabilities: Mapping[str, Capability]
    """One for each op that the backend has."""
    knobs: Mapping[str, Knob] = MappingProxyType({})
    last_resort: bool = False
    """Runs only when nothing else can, and judges the first-use check of the others."""
    compiles: bool = False
    """Whether to build ahead, in threads side by side, all the kernels that lengths could choose.
    A kernel that would compile more at a launch does that in its `compile_ahead()`."""
    checks_indices: bool = False
    """Whether its kernels take unchecked offsets, lengths, tables and slots: they write NaN to the
    rows concerned and report in the device's note (see `attnkit.dispatch.faults`). Otherwise the
    framework does both, with some small launches, and its kernels get only good indices."""
    own_dropout: bool = False
    """Whether its dropout comes from torch's generator, and not from the seed: see
    `ForwardCall.draws`. It gets dropout only in eager calls, and then gets both passes."""

    def unavailable(self, device: Device) -> str | None:
        """Why the backend cannot run on `device` at all, and what to install."""
        return None

    def note(self, device: Device) -> str:
        """A line for the listing, such as which launcher is in use."""
        return ""

    def needs_first_use_check(self, device: Device) -> bool:
        """Whether to compare each kernel with the last resort once before trusting it."""
        return False

    def variants(self, problem: Problem) -> Sequence[Knobs]:
        """Every set of knobs that runs `problem` on its chip, the most likely first."""
        return ({},)

    def chooser(self, problem: Problem, variants: Sequence[Knobs]) -> Chooser | None:
        """What breaks the tie among the `variants` that the policy leaves open.

        It is called once for each new set of lengths, with a problem that differs only in those.
        Its attribute `candidates`, the indices that it can return, has those compiled ahead.
        """
        return None

    def open_knobs(self, problem: Problem) -> Mapping[str, KnobValue]:
        """Knobs that take any value with any variant, such as `kv_splits`, and their defaults."""
        return {}

    @abstractmethod
    def kernel(self, problem: Problem, knobs: Knobs) -> Kernel:
        """The function that runs such problems. Raise `KernelError` if it cannot be built."""
