"""The environment variables, read once."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from attnkit.errors import PolicyError
from attnkit.policy.chips import architecture_of
from attnkit.policy.conditions import Named
from attnkit.policy.rules import Rule, Source
from attnkit.policy.schema import CORE_KNOBS
from attnkit.policy.values import Boolean, Invalid, KnobValue, quote, unknown

T = TypeVar("T")

VARIABLES = (
    "ATTNKIT_POLICY",
    "ATTNKIT_BACKEND",
    "ATTNKIT_PREFETCH",
    "ATTNKIT_BLOCK_M",
    "ATTNKIT_LOG",
    "ATTNKIT_CACHE_DIR",
    "ATTNKIT_COMPILE_AHEAD",
    "ATTNKIT_CHECK",
    "ATTNKIT_RECORD",
    "ATTNKIT_EMULATE",
)

_LOG_SWITCHES = ("ATTNKIT_LOG", "FLASH_ATTENTION_debug_env")
_FORWARD_OPS = ("forward", "paged", "append", "mla_decode", "mla_preprocess")
# The DCU port's switches for the tile height: the height, and the only ops that it is for.
_TILE_SWITCHES = {
    "FLASH_ATTENTION_prefix_cache_force_use_128": (128, ("paged",)),
    "FLASH_ATTENTION_force_blockm64": (64, ("forward", "paged")),
    "FLASH_ATTENTION_force_blockm128": (128, ("forward", "paged")),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the variables say."""

    policies: tuple[str, ...]
    backend: str | None
    knob_rules: tuple[Rule, ...]
    log: bool
    compile_ahead: bool
    check: bool
    record: str | None
    emulate: str | None
    """The AMD architecture that CPU tensors are dispatched for."""
    stand_in_for: str | None
    """The NVIDIA architecture that a Hopper's tensors are dispatched for."""


_current: Settings | None = None


def settings() -> Settings:
    """This process's settings, as they were at first use or at the last `reload_policy`."""
    return _current or adopt(read_settings(os.environ))


def adopt(chosen: Settings) -> Settings:
    global _current
    _current = chosen
    return chosen


def read_settings(environment: Mapping[str, str]) -> Settings:
    given = {name: text.strip() for name, text in environment.items() if text.strip()}
    for name in given:
        if name.upper().startswith("ATTNKIT_") and name not in VARIABLES:
            logging.getLogger("attnkit").warning(
                "Ignoring %s", unknown("variable", name, VARIABLES)
            )
    policies = (name.strip() for name in given.get("ATTNKIT_POLICY", "").split(","))
    logs = [_read(given, name, Boolean().read) for name in _LOG_SWITCHES]
    record = given.get("ATTNKIT_RECORD")
    emulated = _read(given, "ATTNKIT_EMULATE", _gpu_architecture) or ""
    return Settings(
        policies=tuple(filter(None, policies)),
        backend=given.get("ATTNKIT_BACKEND"),
        knob_rules=_knob_rules(given),
        log=any(logs),
        compile_ahead=_read(given, "ATTNKIT_COMPILE_AHEAD", Boolean().read) is not False,
        check=bool(_read(given, "ATTNKIT_CHECK", Boolean().read)),
        record=record and os.path.abspath(os.path.expanduser(record)),
        emulate=emulated if emulated.startswith("gfx") else None,
        stand_in_for=emulated if emulated.startswith("sm") else None,
    )


def _read(given: Mapping[str, str], name: str, read: Callable[[str], T]) -> T | None:
    try:
        return read(given[name]) if name in given else None
    except Invalid as error:
        raise PolicyError(f"{name}: {error}") from None


def _gpu_architecture(text: str) -> str:
    if re.fullmatch(r"gfx[0-9a-f]+|sm\d+", name := architecture_of(text)):
        return name
    raise Invalid(f"{quote(text)} is not a GPU's architecture, such as gfx942 or sm80")


def _knob_rules(given: Mapping[str, str]) -> tuple[Rule, ...]:
    rules: list[Rule] = []
    first: dict[str, tuple[str, KnobValue]] = {}
    for name, knob, value, ops in _switches(given):
        source = f"{name}={given[name]}"
        # A switch for `paged` alone is an exception to the others, not a contradiction of them.
        if ops != ("paged",):
            other, others_value = first.setdefault(knob, (source, value))
            if others_value != value:
                raise PolicyError(f"{other} and {source} contradict each other; unset one")
        when = (Named("op", ops),) if ops else ()
        rules.append(Rule(source=Source(name=source), when=when, knobs=((knob, value),)))
    return tuple(rules)


def _switches(given: Mapping[str, str]) -> Iterator[tuple[str, str, KnobValue, tuple[str, ...]]]:
    for name, (height, ops) in _TILE_SWITCHES.items():
        if _read(given, name, Boolean().read):
            yield name, "block_m", height, ops
    for name, knob, ops in (
        ("ATTNKIT_BLOCK_M", "block_m", ()),
        ("ATTNKIT_PREFETCH", "prefetch", ()),
        ("FLASH_ATTENTION_FWD_PREFETCH", "prefetch", _FORWARD_OPS),
    ):
        read: Callable[[str], KnobValue] = CORE_KNOBS[knob].type.read
        if (value := _read(given, name, read)) is not None:
            yield name, knob, value, ops
