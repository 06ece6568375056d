"""Reads kernel sources from the installed package."""

import re
from functools import cache
from importlib.resources import files

_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


@cache
def read_sources(entry: str) -> dict[str, str]:
    """`entry` and all that it includes, by their paths below `csrc`, as `#include` spells them."""
    sources: dict[str, str] = {}
    pending = [entry]
    while pending:
        path = pending.pop()
        if path not in sources:
            sources[path] = files("attnkit.csrc").joinpath(path).read_text(encoding="utf-8")
            pending += _INCLUDE.findall(sources[path])
    return sources
