"""Finds policies by name or path, and follows `extends`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path

from attnkit.errors import PolicyError
from attnkit.policy.reader import PolicyFile, read_policy
from attnkit.policy.rules import DEFAULT, Policy
from attnkit.policy.schema import Vocabulary
from attnkit.policy.tree import MOST_BYTES, MOST_LEVELS
from attnkit.policy.values import Invalid, quote, unknown

PolicyName = str | os.PathLike[str]


@cache
def built_in_names() -> tuple[str, ...]:
    names = (entry.name for entry in files("attnkit.policies").iterdir())
    return tuple(sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml")))


@dataclass(frozen=True)
class Location:
    """A built-in policy's name, or a file's path."""

    name: str
    built_in: bool

    @property
    def label(self) -> str:
        return f"policies/{self.name}.yaml" if self.built_in else self.name

    def read_bytes(self) -> bytes:
        if self.built_in:
            return files("attnkit.policies").joinpath(f"{self.name}.yaml").read_bytes()
        try:
            with open(self.name, "rb") as file:
                return file.read(MOST_BYTES + 1)
        except OSError as error:
            raise PolicyError(f"{self.name}: cannot read the policy: {error.strerror}") from None


def locate(name: PolicyName, folder: str = "") -> Location:
    """A string is a built-in name if there is one such, else a path from `folder`."""
    text = os.fspath(name)
    if isinstance(name, str) and text.strip().lower() in built_in_names():
        return Location(text.strip().lower(), built_in=True)
    path = os.path.join(folder, os.path.expanduser(text)) if "\0" not in text else ""
    if text and os.path.exists(path):
        return Location(path, built_in=False)
    if isinstance(name, str) and Path(text).name == text and "." not in text:
        raise Invalid(f"{unknown('policy', text, built_in_names())} No file has that name either.")
    raise Invalid(f"there is no policy file {path!r}" if path else f"{quote(text)} is not a path")


class Library:
    """Reads policies in one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._parse = lru_cache(maxsize=64)(self._parse_anew)
        # Equal policies are one object, so that reading a file again does not empty the plan cache.
        self._intern = lru_cache(maxsize=64)(Policy)

    def load(self, name: PolicyName, origin: str = "") -> Policy:
        """The policy as its files are now. `origin` says who named it, for an error."""
        found = self.files(name, origin)
        top = next(iter(found))
        rules = [
            replace(rule, policy=_identity(top) if file.by_user else DEFAULT)
            for file in found.values()
            for rule in file.rules
        ]
        return self._intern(name=top.name, rules=tuple(rules))

    def files(self, name: PolicyName, origin: str = "") -> dict[Location, PolicyFile]:
        """The named file, then those that it extends, strongest first and each once."""
        try:
            location = locate(name)
        except Invalid as error:
            raise PolicyError(f"{origin}: {error}" if origin else str(error)) from None
        return dict(self._follow(location, {}, set()))

    def read(self, location: Location) -> PolicyFile:
        """One file, without what it extends."""
        return self._parse(location.read_bytes(), location)

    def _parse_anew(self, data: bytes, location: Location) -> PolicyFile:
        return read_policy(data, location.label, self.vocabulary, lenient=location.built_in)

    def _follow(
        self, location: Location, chain: dict[str, str], seen: set[str]
    ) -> Iterator[tuple[Location, PolicyFile]]:
        seen.add(_identity(location))
        chain = {**chain, _identity(location): location.label}
        file = self.read(location)
        yield location, replace(file, by_user=DEFAULT not in chain)
        for name, line in file.extends:
            try:
                base = locate(name, "" if location.built_in else os.path.dirname(location.name))
                if _identity(base) in chain:
                    raise Invalid(f"a cycle: {' -> '.join([*chain.values(), base.label])}")
                if len(chain) >= MOST_LEVELS:
                    raise Invalid(f"more than {MOST_LEVELS} files extend one another")
            except Invalid as error:
                raise PolicyError(f"{location.label}:{line}: extends: {error}") from None
            if _identity(base) not in seen:
                yield from self._follow(base, chain, seen)


def _identity(location: Location) -> str:
    return location.name if location.built_in else os.path.realpath(location.name)
