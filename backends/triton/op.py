"""One row of the backend's table of ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from attnkit.dispatch.backend import Knobs, KnobValue
from attnkit.dispatch.capability import Capability
from attnkit.dispatch.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Op:
    """The `Backend` methods for one op. Making one must not import Triton."""

    capability: Capability
    builder: str
    """`module:name` of what turns a problem and knobs into a kernel. It is imported late."""
    variants: Callable[[Problem], Sequence[Knobs]] = lambda problem: ({},)
    open_knobs: Callable[[Problem], Mapping[str, KnobValue]] = lambda problem: {}
