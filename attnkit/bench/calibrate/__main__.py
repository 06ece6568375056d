"""`python -m attnkit.bench.calibrate`."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import torch
import typer

from attnkit.bench.calibrate.fit import Race, as_csv, fit
from attnkit.bench.calibrate.measure import Stopwatch
from attnkit.bench.calibrate.shapes import random_problems
from attnkit.dispatch.decision import decide
from attnkit.dispatch.device import describe_device, probe_device
from attnkit.dispatch.problem import Problem

app = typer.Typer(add_completion=False)


def line_of(race: Race) -> str:
    problem, times = race
    fields = asdict(problem) | {"device": problem.device.units, "features": list(problem.features)}
    return json.dumps([fields, times])


def _races(paths: list[Path]) -> Iterator[Race]:
    for line in (line for path in paths for line in path.read_text().splitlines()):
        fields, times = json.loads(line)
        device, features = describe_device("sm90", fields["device"]), frozenset(fields["features"])
        yield Problem(**fields | {"device": device, "features": features}), times


@app.command()
def measure(op: str, count: int = 500, seed: int = 0) -> None:
    """Time every variant on random `forward` or `backward` problems. Prints JSON lines."""
    device = torch.device("cuda", torch.cuda.current_device())
    stopwatch = Stopwatch(device)
    for problem in islice(random_problems(probe_device(device), op, seed), count):
        print(line_of((problem, stopwatch.measure(problem))), flush=True)


@app.command()
def table(measured: list[Path]) -> None:
    """Print the timing table that fits what `measure` printed."""
    print(as_csv(fit(list(_races(measured)))), end="")


@app.command()
def judge(measured: list[Path]) -> None:
    """Say how far the default policy's choices are from the fastest variants."""
    ratios = []
    for problem, times in _races(measured):
        knobs = decide(problem, backend="cuda").knobs
        # Hopeless variants were not timed. If the policy chose one, it counts as the slowest that
        # was.
        slowest, fastest = (pick(taken for _, taken in times) for pick in (max, min))
        ratios.append(next((taken for own, taken in times if own == knobs), slowest) / fastest)
    within = (f"{sum(r <= 1 + gap / 100 for r in ratios)} within {gap}%" for gap in (3, 10))
    print(f"Of {len(ratios)} problems, {' and '.join(within)} of the fastest variant.")
    print(f"Geometric mean {statistics.geometric_mean(ratios):.3f}x, worst {max(ratios):.2f}x.")


if __name__ == "__main__":
    app()
