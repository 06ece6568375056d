"""Runs the clang and lld of the `ziglang` wheel."""

import subprocess
from functools import cache
from importlib import metadata, util
from pathlib import Path

from attnkit.errors import CompileError

PINNED = "0.17.1"
"""The emulator has executed what this version compiles, so no other is used."""


@cache
def toolchain_problem() -> str | None:
    """Why kernels cannot be compiled here, and what to install."""
    advice = "pip install 'attnkit[hip]'"
    try:
        version = metadata.version("ziglang")
    except metadata.PackageNotFoundError:
        return f"its compiler is not installed: {advice}"
    return None if version == PINNED else f"needs ziglang {PINNED}, not {version}: {advice}"


def run_tool(*arguments: str, folder: Path) -> str:
    """Runs `zig ARGUMENTS` in `folder` and returns what it printed."""
    # Importing the package is not needed, and would not say where its program is.
    spec = util.find_spec("ziglang")
    if toolchain_problem() or spec is None or spec.origin is None:
        raise CompileError(f"the hip backend cannot compile: {toolchain_problem()}")
    command = [str(Path(spec.origin).with_name("zig")), *arguments]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    except OSError as error:
        raise CompileError(f"could not run {command[0]}: {error}") from error
    if result.returncode:
        raise CompileError(f"{' '.join(arguments)} failed:\n{result.stderr[:6000]}")
    return result.stdout


def write_files(folder: Path, files: dict[str, str]) -> None:
    """Writes each text to its relative path below `folder`."""
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
