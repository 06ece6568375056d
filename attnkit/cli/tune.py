"""`attnkit tune`."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from attnkit.cli.options import write_out
from attnkit.cli.output import AsJson, duration, print_json, print_line, print_table, progress
from attnkit.errors import InputError, KernelError, NoBackendError

if TYPE_CHECKING:
    import torch

    from attnkit.bench.tune.search import Outcome
    from attnkit.dispatch.device import Device
    from attnkit.dispatch.problem import Problem


def tune(
    recorded: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RECORDED]...", help="Files that ATTNKIT_RECORD wrote."),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            help="BATCHxLENGTHxHEADSxDIM, then features, dtypes, an op or `train`: "
            "2x4096x32/8x128,causal,train or 64x1/4096x32/8x128,paged,causal,page=16",
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="The policy file to write.")] = Path("tuned.yaml"),
    policy: Annotated[
        str | None, typer.Option(help="The policy to improve on, which the new one extends.")
    ] = None,
    budget: Annotated[
        int, typer.Option(min=1, help="The most kernels to try, for each backend and problem.")
    ] = 12,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
    as_json: AsJson = False,
) -> None:
    """Race backends and knobs here, and write a policy."""
    import torch

    from attnkit.bench.tune import search
    from attnkit.bench.tune.policy_file import policy_text
    from attnkit.dispatch import layers
    from attnkit.dispatch.facts import describe
    from attnkit.dispatch.planner import device_of
    from attnkit.dispatch.steering import best_device
    from attnkit.policy.rules import DEFAULT

    device = best_device()
    if device_of(device).emulation:
        raise InputError("ATTNKIT_EMULATE is set; unset it, for an emulator's times mean nothing")
    problems = _problems(recorded or [], shapes or [], device_of(device))
    _check_target(out, force)
    base_rules, extends = layers.stack(None, policy, None), _extends(policy, out)
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"

    outcomes: list[Outcome] = []
    skipped: dict[str, str] = {}
    with progress() as show:
        for number, problem in enumerate(problems, 1):
            report = partial(show, f"[{number}/{len(problems)}]")
            report(describe(problem))
            try:
                _check_room(problem, device)
                outcome = search.tune(
                    problem,
                    device,
                    default_rules=layers.load(DEFAULT).rules,
                    base_rules=base_rules,
                    budget=budget,
                    report=report,
                )
            except (KernelError, NoBackendError, torch.OutOfMemoryError, MemoryError) as error:
                skipped[describe(problem)] = str(error)
                continue
            outcomes.append(outcome)
            # Written after each problem, so that an interrupted run keeps what it has measured.
            text = policy_text(outcomes, f"{chip} with torch {torch.__version__}", extends)
            write_out(out, text.encode())

    if as_json:
        tuned = [_as_json(outcome) for outcome in outcomes]
        print_json({"policy": str(out) if tuned else None, "tuned": tuned, "skipped": skipped})
    else:
        _print(outcomes, skipped, out)
    if skipped:
        raise typer.Exit(1)


def _problems(recorded: list[Path], shapes: list[str], device: "Device") -> list["Problem"]:
    from attnkit.bench.tune.policy_file import scope_of
    from attnkit.dispatch.recording import kind_of, read_problems
    from attnkit.dispatch.sample_functions import with_sample_program
    from attnkit.dispatch.shapes import read_shape

    found = [
        replace(problem, device=device) for path in recorded for problem in read_problems(path)
    ]
    problems = [problem for text in shapes for problem in read_shape(text, device)]
    # A user's functions cannot run without the tensors that they captured.
    problems += {kind_of(problem): problem for problem in map(with_sample_program, found)}.values()
    if not problems:
        raise InputError(
            "there is nothing to tune: give --shape, or a file that ATTNKIT_RECORD filled"
        )
    return list({scope_of(problem): problem for problem in problems}.values())


def _extends(policy: str | None, out: Path) -> str | None:
    from attnkit.dispatch.layers import library

    if policy is None:
        return None
    base, *inherited = library().files(policy)
    if any(
        not at.built_in and Path(at.name).resolve() == out.resolve() for at in (base, *inherited)
    ):
        raise InputError(f"--out is {str(out)!r}, which --policy reads; it must be another file")
    if base.built_in:
        return base.name
    if out.resolve().parent != out.parent.resolve():
        # The output is a link into another folder. No relative path is right from both folders, so
        # this one is absolute.
        return str(Path(base.name).resolve())
    return os.path.join(".", os.path.relpath(Path(base.name).resolve(), out.parent.resolve()))


def _check_target(out: Path, force: bool) -> None:
    target = Path(os.path.realpath(out))
    if not (os.path.isdir(target.parent) and os.access(target.parent, os.W_OK)):
        raise InputError(f"--out is {str(out)!r}; it must be in a folder that can be written")
    if os.path.lexists(target) and not target.is_file():
        raise InputError(f"--out is {str(out)!r}; it must be a plain file")
    if os.path.lexists(target) and not force:
        raise InputError(f"--out is {str(out)!r}, which exists; pass --force to replace it")


def _check_room(problem: "Problem", device: "torch.device") -> None:
    """Refuses a problem that cannot fit in memory.

    On a CPU, running out of memory would kill the process. A GPU raises an error by itself, unless
    the size is so large that it overflows.
    """
    import torch

    p = problem
    rows = p.batch * (p.heads * p.q_len + p.kv_heads * (p.kv_len + p.page_size))
    mask = p.q_len * p.kv_len * ("mask" in p.features and "padding_mask" not in p.features)
    needed = rows * (p.head_dim + p.value_dim) + mask
    if device.type == "cuda":
        needed, room = needed // 2, torch.cuda.get_device_properties(device).total_memory
    else:
        # Inputs, results and the check's copies of them, all in float32.
        needed, room = 16 * needed, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > room:
        raise MemoryError(f"it needs {needed / 2**30:.3g} GiB or more, which this machine lacks")


def _as_json(outcome: "Outcome") -> dict[str, Any]:
    from attnkit.dispatch.facts import describe

    choices = {"best": outcome.best, "default": outcome.default, "base": outcome.base}
    return {
        "problem": describe(outcome.problem),
        **{
            title: {"backend": c.backend, "knobs": dict(c.knobs), "seconds": outcome.seconds.get(c)}
            for title, c in choices.items()
        },
        "tried": outcome.tried,
        "failures": {str(choice): why for choice, why in outcome.failures.items()},
    }


def _print(outcomes: list["Outcome"], skipped: dict[str, str], out: Path) -> None:
    from attnkit.dispatch.facts import describe

    rows = []
    for outcome in outcomes:
        gains = (outcome.speedup(choice) for choice in (outcome.default, outcome.base))
        cells = (
            describe(outcome.problem),
            str(outcome.best),
            duration(outcome.seconds[outcome.best]),
        )
        rows.append((*cells, *(f"{gain:.2f}x" if gain else "failed" for gain in gains)))
        for choice, why in outcome.failures.items():
            print_line(f"Left out {choice} for {describe(outcome.problem)}: {why}")
    for problem, why in skipped.items():
        print_line(f"Could not tune {problem}: {why}")
    if rows:
        print_table(("problem", "winner", "time", "over default", "over base"), rows)
        print_line(f"\nWrote {out}. Use it with ATTNKIT_POLICY={out.absolute()}")
