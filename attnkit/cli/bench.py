"""`attnkit bench`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.markup import escape
from rich.table import Column, Table

from attnkit.bench import report, supervisor
from attnkit.bench.request import Finished, Message, Request, Running, Started
from attnkit.bench.results import Results
from attnkit.errors import InputError


def bench(
    selectors: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[GROUP|GROUP.ROW]...",
            help="forward, training, masks, features, fp8, decode, mla, overhead, first-call, "
            "memory, cpu, transformers, or one row such as forward.3. "
            "Default: all that this machine can run.",
        ),
    ] = None,
    contestants: Annotated[
        list[str] | None,
        typer.Option(
            "--contestants",
            "-c",
            help="Comma-separated. attnkit (the default policy with sdpa avoided), default, a "
            "backend's name, any of these with knobs (cuda:block_m=64:prefetch=true), cudnn, fa2, "
            "fa3, efficient, flex, torch, matmuls, or peers for those that a row's target names.",
        ),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", help="A dense row of your own: 2x5003x32/8x128,causal,train"),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="A folder for bench.json, bench.md (both after each row) and bench.png."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed bursts for each contestant.")] = 5,
    tiny: Annotated[bool, typer.Option("--tiny", help="Shrink every row, to try a run.")] = False,
    warm: Annotated[
        bool, typer.Option("--warm", help="Check but do not time: fills the compile caches.")
    ] = False,
    jobs: Annotated[int, typer.Option(min=1, help="Processes that share a --warm run.")] = 1,
    timeout: Annotated[
        float, typer.Option(min=1, help="Seconds after which a silent contestant is stopped.")
    ] = 600,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Race attnkit against the peers that are installed. Exits 1 if a result is wrong or fails."""
    if jobs > 1 and not warm:
        raise InputError(f"--jobs is {jobs}; it needs --warm, since timings need the machine alone")
    if out is not None:
        _make_folder(out)
    request = Request(
        selectors=tuple(_split(selectors)),
        shapes=tuple(shapes or ()),
        contestants=tuple(_split(contestants)),
        tiny=tiny,
        warm=warm,
        rounds=rounds,
    )
    errors = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    with _following(errors, warm, out) as observe:
        results = supervisor.run(request, observe, jobs=jobs, timeout=timeout)
    if as_json:
        typer.echo(json.dumps(results.as_json(), indent=2))
    elif not warm:
        _print_tables(results)
    if out is not None and not warm:
        _save_plot(results, out, errors)
    if results.faults:
        raise typer.Exit(1)


def _split(lists: list[str] | None) -> list[str]:
    return [word.strip() for text in lists or () for word in text.split(",") if word.strip()]


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out is {str(folder)!r}; it must be a folder: {error}") from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"--out is {str(folder)!r}; it must be a folder that can be written")


@contextmanager
def _following(console: Console, warm: bool, out: Path | None) -> Iterator[supervisor.Observer]:
    total = 0
    with console.status("starting") as status:

        def observe(message: Message, results: Results) -> None:
            nonlocal total
            if isinstance(message, Started):
                total = len(message.rows)
            elif isinstance(message, Running):
                doing = f"{message.row} {message.contestant}"
                status.update(escape(f"{len(results.rows)}/{total} done; {doing}"))
            elif isinstance(message, Finished):
                console.print(report.row_line(message.row))
                for name, outcome in message.row.outcomes.items():
                    if outcome.status != "ok":
                        console.print(f"  {name} {outcome.status}: {outcome.note}")
                if out is not None and not warm:
                    _save(out / "bench.json", json.dumps(results.as_json(), indent=2).encode())
                    _save(out / "bench.md", report.markdown(results).encode())

        yield observe


def _print_tables(results: Results) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        typer.echo(report.markdown(results), nl=False)
        return
    console.print(report.machine_line(results))
    for table in report.tables(results):
        figures = (Column(heading, justify="right") for heading in table.header[1:])
        shown = Table(table.header[0], *figures, title=table.title)
        for line in table.lines:
            shown.add_row(*line)
        console.print(shown, *table.footnotes, sep="\n")


def _save_plot(results: Results, folder: Path, errors: Console) -> None:
    if find_spec("matplotlib") is None:
        errors.print("No plot: it needs matplotlib, which the extra `plot` installs.")
        return
    from attnkit.bench.plot import draw

    _save(folder / "bench.png", draw(results))


def _save(path: Path, content: bytes) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(content)
    partial.replace(path)
