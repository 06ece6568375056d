"""The on-disk cache of compiled kernels and first-use verdicts.

An entry is its SHA-256 followed by its content. A damaged one is rebuilt, and a folder that cannot
be written only costs the next process a rebuild.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    """`ATTNKIT_CACHE_DIR`, or attnkit's folder in the user's cache."""
    if chosen := os.environ.get("ATTNKIT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "attnkit"


def cached(kind: str, key: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returns. `key` holds all that it depends on: source, flags, compiler, target."""
    name = hashlib.sha256("\0".join(key).encode()).hexdigest()
    path = cache_directory() / kind / name
    with suppress(OSError):
        entry = path.read_bytes()
        digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:
            return content
    content = build()
    with suppress(OSError):
        write_whole(path, hashlib.sha256(content).digest() + content)
    return content


def write_whole(path: Path, data: bytes) -> None:
    """Puts all of `data` at `path` or leaves it as it was, even if the process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
