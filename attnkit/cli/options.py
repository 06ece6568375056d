"""What the verbs' options share. It imports no torch."""

from collections.abc import Iterable
from pathlib import Path

from attnkit.dispatch.disk_cache import write_whole
from attnkit.errors import InputError


def words(lists: Iterable[str] | None) -> list[str]:
    """The words of an option that may be repeated, each time with a comma-separated list."""
    return [word.strip() for text in lists or () for word in text.split(",") if word.strip()]


def write_out(path: Path, content: bytes) -> None:
    """Writes a file that `--out` asks for, whole or not at all."""
    try:
        write_whole(path, content)
        path.chmod(0o644)
    except OSError as error:
        raise InputError(f"--out: {str(path)!r} cannot be written: {error}") from None
