"""`attnkit bench`."""

import json
import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from attnkit.bench import report, supervisor
from attnkit.bench.request import Finished, Message, Request, Started
from attnkit.bench.results import Results
from attnkit.cli.options import words, write_out
from attnkit.cli.output import AsJson, print_json, print_line, print_table, progress
from attnkit.errors import InputError


def bench(
    selectors: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[GROUP|GROUP.ROW]...",
            help="forward, training, training-other, masks, features, fp8, decode, mla, overhead, "
            "first-call, memory, cpu, transformers, engines, engines-own, everyday, functions (or "
            "a part of those two, such as everyday-training), or one row such as forward.3. "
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
            "fa3, flash-attn-4, efficient, flex, flex-fa4, vllm-fa3, vllm-fa3-unsplit, flashmla, "
            "torch, matmuls, or peers for those that a row's target names.",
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
    rounds: Annotated[
        int, typer.Option(min=1, help="The fewest timed bursts for each contestant.")
    ] = 5,
    tiny: Annotated[bool, typer.Option("--tiny", help="Shrink every row, to try a run.")] = False,
    warm: Annotated[
        bool, typer.Option("--warm", help="Check but do not time: fills the compile caches.")
    ] = False,
    jobs: Annotated[int, typer.Option(min=1, help="Processes that share a --warm run.")] = 1,
    timeout: Annotated[
        float, typer.Option(min=1, help="Seconds after which a silent contestant is stopped.")
    ] = 600,
    as_json: AsJson = False,
) -> None:
    """Race attnkit against the peers that are installed. Exits 1 if a result is wrong or fails."""
    if jobs > 1 and not warm:
        raise InputError(f"--jobs is {jobs}; it needs --warm, since timings need the machine alone")
    if out is not None:
        _make_folder(out)
    request = Request(
        selectors=tuple(words(selectors)),
        shapes=tuple(shapes or ()),
        contestants=tuple(words(contestants)),
        tiny=tiny,
        warm=warm,
        rounds=rounds,
    )
    with progress() as show:
        observe = partial(_follow, show, None if warm else out)
        results = supervisor.run(request, observe, jobs=jobs, timeout=timeout)
    if as_json:
        print_json(results.as_json())
    elif not warm:
        _print_tables(results)
    if not as_json:
        for line in report.absences(results):
            print_line(line)
    if out is not None and not warm:
        _save_plot(results, out)
    if results.faults:
        raise typer.Exit(1)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out is {str(folder)!r}; it must be a folder: {error}") from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"--out is {str(folder)!r}; it must be a folder that can be written")


def _follow(
    show: Callable[[str], None], out: Path | None, message: Message, results: Results
) -> None:
    if isinstance(message, Started) and not results.rows:
        show(f"rows to run: {len(message.rows)}")
    elif isinstance(message, Finished):
        show(report.row_line(message.row))
        if out is not None:
            write_out(out / "bench.json", json.dumps(results.as_json(), indent=2).encode())
            write_out(out / "bench.md", report.markdown(results).encode())


def _print_tables(results: Results) -> None:
    print_line(report.machine_line(results))
    for table in report.tables(results):
        print_line(f"\n{table.title}", bold=True)
        print_table(table.header, table.lines)
        for note in table.footnotes:
            print_line(note)


def _save_plot(results: Results, folder: Path) -> None:
    if find_spec("matplotlib") is None:
        typer.echo("No plot: it needs matplotlib, which the extra `plot` installs.", err=True)
        return
    from attnkit.bench.plot import draw

    write_out(folder / "bench.png", draw(results))
