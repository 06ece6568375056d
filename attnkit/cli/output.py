"""How the verbs print: styled in a terminal, plain in a pipe, and users' text always as text."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_STYLES = {"yes": "green", "passed": "green", "no": "yellow", "FAILED": "bold red"}


def printable(text: str) -> str:
    """`text` with what could steer a terminal spelled out. Line ends and tabs stay."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_line(text: str = "", *, bold: bool = False) -> None:
    typer.secho(printable(text), bold=bold or None)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A terminal gets wrapped cells; a pipe gets one whole line for each row."""
    cells = [[printable(cell) for cell in row] for row in rows]
    console = Console()
    if console.is_terminal:
        columns = (Column(title, overflow="fold") for title in header)
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in cells:
            table.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in row))
        console.print(table)
        return
    cells = [[cell.replace("\n", "; ") for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    for line in (header, *cells):
        typer.echo("  ".join(map(str.ljust, line, widths)).rstrip())


@contextmanager
def progress() -> Iterator[Callable[..., None]]:
    """Shows what is being done on standard error: one live line, or in a pipe a line for each."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda *words: typer.echo(printable(" ".join(words)), err=True)
        return
    with console.status("starting") as status:
        yield lambda *words: status.update(Text(printable(" ".join(words))))


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
