"""Attention that runs on any machine at that machine's best speed."""

from importlib import import_module
from typing import TYPE_CHECKING

from attnkit.errors import (
    AttnkitError,
    CompileError,
    InputError,
    KernelError,
    NoBackendError,
    PolicyError,
)

if TYPE_CHECKING:
    from attnkit.api import *  # noqa: F403

__version__ = "0.1.0"

_ERRORS = (AttnkitError, CompileError, InputError, KernelError, NoBackendError, PolicyError)


def _load_api() -> None:
    api = import_module("attnkit.api")
    globals().update({name: getattr(api, name) for name in api.__all__})
    globals()["__all__"] = [*api.__all__, *(error.__name__ for error in _ERRORS)]


if not TYPE_CHECKING:
    # The calls load on first use, so that `attnkit --help` does not wait for torch.
    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            _load_api()
        if name in globals():
            return globals()[name]
        raise AttributeError(f"module 'attnkit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        _load_api()
        return sorted(globals())
