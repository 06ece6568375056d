"""What the supervisor asks of a worker process, and what it hears back."""

from dataclasses import dataclass, field

from attnkit.bench.results import GroupResult, RowResult


@dataclass(frozen=True, kw_only=True)
class Request:
    """Which rows and contestants to run, and how."""

    selectors: tuple[str, ...] = ()
    """Groups (`forward`) or single rows (`forward.3`). With none, all that this machine can run."""
    shapes: tuple[str, ...] = ()
    contestants: tuple[str, ...] = ()
    """`peers` stands for those that a row's target names. If empty, each row uses its own list."""
    tiny: bool = False
    warm: bool = False
    """Only run and check each contestant, which fills the compile caches."""
    rounds: int = 5
    share: tuple[int, int] = (0, 1)
    """This worker's index, and how many workers share the rows."""
    finished: frozenset[str] = frozenset()
    crashed: dict[tuple[str, str], str] = field(default_factory=dict)
    """By group and contestant, how it ended an earlier worker."""


@dataclass(frozen=True)
class Started:
    machine: dict[str, str]
    groups: list[GroupResult]
    rows: list[str]


@dataclass(frozen=True)
class Running:
    group: str
    row: str
    contestant: str
    """Empty while the row's inputs are made."""


@dataclass(frozen=True)
class Finished:
    group: str
    row: RowResult


@dataclass(frozen=True)
class Stopped:
    """The worker's last message: None after the last row, or else the error that ended it."""

    error: Exception | None


Message = Started | Running | Finished | Stopped
