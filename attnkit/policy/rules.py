"""A policy, once read."""

from dataclasses import dataclass
from weakref import WeakValueDictionary

from attnkit.policy.conditions import Condition, Facts, all_hold
from attnkit.policy.values import KnobValue

DEFAULT = "default"


@dataclass(frozen=True, kw_only=True)
class Source:
    """What made a choice: a rule in a file, a variable or an argument."""

    name: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        if not self.file:
            return self.name
        place = f"{self.file}:{self.line}"
        return f"{place} ({self.name})" if self.name else place


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Effects, and the conditions under which they apply."""

    source: Source
    when: tuple[Condition, ...] = ()
    prefer: tuple[str, ...] = ()
    avoid: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    knobs: tuple[tuple[str, KnobValue], ...] = ()
    force: str | None = None
    """The only backend to try. Files cannot say this: `backend=` and `ATTNKIT_BACKEND` do."""
    policy: str = ""
    """The policy that the rule is part of, its own file's or one that extends it."""

    @property
    def by_user(self) -> bool:
        """False for the rules of `default`, whose knobs give way without a warning."""
        return self.policy != DEFAULT

    def matches(self, facts: Facts) -> bool:
        return all_hold(self.when, facts)


# Compared by identity, because a policy is part of the plan cache's key.
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Policy:
    """What `load_policy` returns: a file's rules, then those of the files that it extends."""

    name: str
    rules: tuple[Rule, ...]

    def __post_init__(self) -> None:
        policies_by_id[id(self)] = self

    def __setstate__(self, fields: dict[str, object]) -> None:
        vars(self).update(fields)
        self.__post_init__()

    def __repr__(self) -> str:
        return f"<Policy {self.name!r} with {len(self.rules)} rules>"


policies_by_id: WeakValueDictionary[int, Policy] = WeakValueDictionary()
"""For `torch.compile`, which in torch 2.11 can pass on a policy's id but not the policy."""
