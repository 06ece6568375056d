"""What the dispatcher tells the `attnkit` logger, each thing once."""

import logging
from collections.abc import Hashable

logger = logging.getLogger("attnkit")

_MOST_REMEMBERED = 10_000
_LONGEST_ERROR = 600
_said: dict[Hashable, object] = {}


def warn_once(subject: Hashable, message: str) -> None:
    if _is_new(subject):
        logger.warning("%s", message)


def inform_once(message: str) -> None:
    """Logs at INFO, to standard error if the program has not set up logging itself."""
    if not logger.isEnabledFor(logging.INFO):
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    if _is_new(message):
        logger.info("%s", message)


def forget() -> None:
    _said.clear()


def describe_error(error: BaseException) -> str:
    """An exception on one line of bounded length."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= _LONGEST_ERROR else text[:_LONGEST_ERROR] + "..."


def _is_new(subject: Hashable) -> bool:
    if len(_said) >= _MOST_REMEMBERED:
        forget()
    # setdefault is atomic, so of two threads only one finds its own token.
    token = object()
    return _said.setdefault(subject, token) is token
