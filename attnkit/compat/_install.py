"""Puts attnkit's modules under the names of flash-attn and FlashAttention-3."""

import re
import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from attnkit.errors import AttnkitError

_TWO, _THREE = "attnkit.compat.flash_attn", "attnkit.compat.flash_attn_3"
_PARTS_OF_TWO = (
    *("", ".flash_attn_interface", ".bert_padding", ".layers", ".layers.rotary"),
    *(".ops", ".ops.triton", ".ops.triton.rotary"),
)
# For each distribution, its modules and ours. A package comes before its modules.
_DISTRIBUTIONS = {
    "flash_attn": {f"flash_attn{part}": _TWO + part for part in _PARTS_OF_TWO}
    | {"flash_attn_2_cuda": f"{_TWO}._extension"},
    "flash_attn_3": {
        "flash_attn_3": _THREE,
        "flash_attn_3.flash_attn_interface": f"{_THREE}.flash_attn_interface",
        "flash_attn_interface": f"{_THREE}.flash_attn_interface",
    },
}


def install() -> None:
    """Makes `import flash_attn` and `import flash_attn_interface` give attnkit's versions.

    Call it before importing the libraries that look for them.
    """
    if "flash_attn" not in _Finder.served and _is_foreign("flash_attn"):
        raise AttnkitError("flash_attn is already imported; call install() before its first import")
    for distribution, modules in _DISTRIBUTIONS.items():
        if distribution in _Finder.served or any(map(_is_foreign, modules)):
            continue
        for name, ours in modules.items():
            _alias(name, import_module(ours))
        _Finder.served.append(distribution)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    # transformers remembers that it found none.
    probes = sys.modules.get("transformers.utils.import_utils")
    for name, value in vars(probes).items() if probes else ():
        if re.search("flash_attn|distribution", name) and hasattr(value, "cache_clear"):
            value.cache_clear()
        elif name == "PACKAGE_DISTRIBUTION_MAPPING":
            value.update(metadata.packages_distributions())


def _is_foreign(name: str) -> bool:
    """Whether another module has this name already.

    A namespace package does not count, since it holds no code. FlashAttention-4 alone makes
    `flash_attn` one.
    """
    if (module := sys.modules.get(name)) is None:
        return False
    return not hasattr(module, "__path__") or getattr(module, "__file__", None) is not None


def _alias(name: str, ours: ModuleType) -> None:
    module = _package(name, ours) if hasattr(ours, "__path__") else ours
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _package(name: str, ours: ModuleType) -> ModuleType:
    """A package with the contents of ours, in which the real one's other modules stay importable.

    It cannot be ours itself: `import flash_attn.cute.utils as utils`, inside `flash_attn.cute`,
    finds its way by the package's `__name__`.
    """
    parent = name.rpartition(".")[0]
    real = PathFinder.find_spec(name, sys.modules[parent].__path__ if parent else None)
    package = sys.modules.get(name) or ModuleType(name)
    places = getattr(package, "__path__", real and real.submodule_search_locations)
    spec = ModuleSpec(name, None, origin=ours.__file__)
    spec.submodule_search_locations = list(places or ())
    own = {"__name__": name, "__package__": name, "__spec__": spec, "__loader__": None}
    vars(package).update(vars(ours) | own, __path__=spec.submodule_search_locations)
    return package


class _Distribution(metadata.Distribution):
    """Metadata for the libraries that ask for a version before they import."""

    def __init__(self, name: str) -> None:
        self._served = name

    def read_text(self, filename: str) -> str | None:
        name, version = self._served, sys.modules[self._served].__version__
        return {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            "Summary: attnkit, under this name\n",
            "top_level.txt": "\n".join(
                module for module in _DISTRIBUTIONS[name] if "." not in module
            ),
        }.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder:
    served: list[str] = []  # noqa: RUF012

    @staticmethod
    def find_spec(*_: Any, **__: Any) -> None:
        return None

    @classmethod
    def find_distributions(cls, context: Any = None) -> Iterator[_Distribution]:
        wanted = getattr(context, "name", None)
        # A search of some folders is not a search of this process.
        if getattr(context, "path", sys.path) is sys.path:
            for name in cls.served:
                if wanted is None or re.sub(r"[-_.]+", "_", wanted).lower() == name:
                    yield _Distribution(name)
