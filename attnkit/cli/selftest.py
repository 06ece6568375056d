"""`attnkit selftest`."""

import math
import os
import platform
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from attnkit import __version__
from attnkit.cli.options import words
from attnkit.cli.output import AsJson, print_json, print_line, print_table, progress
from attnkit.errors import InputError

if TYPE_CHECKING:
    import torch

    from attnkit.dispatch.backend import Backend
    from attnkit.dispatch.device import Device
    from attnkit.testing import Case

_SECONDS = 35
"""By default no new case starts after this long, once every op has had one."""
# The emulator and Triton's interpreter are thousands of times slower than a GPU.
_SIMULATED_CASES, _SIMULATED_LENGTH = 2, 70


@dataclass
class _Result:
    backend: str
    op: str
    generated: int
    passed: int = 0
    worst: float = 0.0
    """The largest share of the allowed error that a passing case used."""
    failures: list[str] = field(default_factory=list)


def selftest(
    backend: Annotated[
        list[str] | None, typer.Option(help="Only these backends, comma-separated.")
    ] = None,
    op: Annotated[list[str] | None, typer.Option(help="Only these ops, comma-separated.")] = None,
    cases: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The most cases for each backend and op. Default: enough to show all that it "
            f"claims, or {_SIMULATED_CASES} for a GPU's kernels on a CPU.",
        ),
    ] = None,
    everything: Annotated[
        bool,
        typer.Option(
            "--all",
            help=f"Do not stop after {_SECONDS} s. --backend, --op and --cases imply this.",
        ),
    ] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**31, help="Draws other cases.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Check every available backend against the oracle."""
    started = time.monotonic()
    from attnkit.dispatch import layers, registry
    from attnkit.dispatch.backend import Backend
    from attnkit.dispatch.planner import device_of
    from attnkit.dispatch.problem import OPS
    from attnkit.dispatch.shapes import read
    from attnkit.dispatch.steering import best_device
    from attnkit.policy.values import Word

    device = best_device()
    names = [read("--backend", n, layers.library().vocabulary.backend.read) for n in words(backend)]
    ops = [read("--op", name, Word("op", OPS).read) for name in words(op)] or OPS
    # A wrong variable is bad input, and must not show as a failure of every case.
    layers.stack(None, None, None)
    described = device_of(device)
    limits: dict[tuple[str, str], int | None] = {}
    unavailable: dict[str, str] = {}
    for name, found in registry.backends().items():
        if names and name not in names:
            continue
        if reason := registry.why_unavailable(found, described):
            unavailable[name] = reason
        elif isinstance(found, Backend):
            limit = cases or (_SIMULATED_CASES if _is_simulated(found, described) else None)
            limits |= {(name, each): limit for each in ops if each in found.capabilities}
    timed = not (everything or backend or op or cases)
    results = _check(limits, device, seed, started + _SECONDS if timed else math.inf)
    if not any(result.generated for result in results):
        reasons = "".join(f"; {name}: {why}" for name, why in unavailable.items())
        raise InputError(f"no available backend has these ops, so nothing was tested{reasons}")
    machine = _machine(device) | {"seed": str(seed)}
    failed = any(result.failures for result in results)
    if as_json:
        report = {"passed": not failed, "machine": machine, "unavailable": unavailable}
        print_json(report | {"results": [asdict(result) for result in results]})
    else:
        _print(machine, results, unavailable)
    if failed:
        raise typer.Exit(1)


def _check(
    limits: dict[tuple[str, str], int | None], device: "torch.device", seed: int, deadline: float
) -> list[_Result]:
    """Runs up to so many cases of each backend and op."""
    import torch

    from attnkit.dispatch.planner import device_of
    from attnkit.testing.schedule import compile_case, compilers, when_ready

    described = device_of(device)
    compiles = described.vendor != "cpu"
    if compiles and not described.emulated:
        # Inputs are made on the CPU, where torch's threads would spin and wait for busy cores.
        torch.set_num_threads(1)
    prepare = partial(compile_case, device=described) if compiles else lambda case: None
    results: dict[tuple[str | None, str], _Result] = {}
    with progress() as show, compilers() if compiles else ThreadPoolExecutor(1) as pool:
        # Another process does not know a backend that this program has registered.
        known = [pair for pair in limits if _is_built_in(pair[0])]
        jobs = {pair: pool.submit(_generate, *pair, described, seed) for pair in known}
        groups = []
        for pair, limit in limits.items():
            generated = jobs[pair].result() if pair in jobs else _generate(*pair, described, seed)
            results[pair] = _Result(*pair, len(generated))
            groups.append(generated[:limit])
        ready = when_ready(groups, prepare, pool, deadline - time.monotonic())
        for number, case in enumerate(ready, 1):
            show(f"[{number}/{sum(map(len, groups))}]", case.id)
            _run(case, device, results[case.backend, case.op])
    return list(results.values())


def _is_built_in(name: str) -> bool:
    from attnkit.dispatch import registry

    return type(registry.backends()[name]).__module__.startswith(f"attnkit.backends.{name}")


def _generate(name: str, op: str, device: "Device", seed: int) -> list["Case"]:
    from attnkit import testing
    from attnkit.dispatch import registry
    from attnkit.testing import merge, serving

    backend: Any = registry.backends()[name]
    if op == "merge":
        return merge.cases(backend, device, seed=seed)
    simulated = _is_simulated(backend, device)
    if op in serving.OPS:
        shapes = serving.serving_shapes(op, _SIMULATED_LENGTH) if simulated else None
        return list(serving.cases(backend, device, op, seed=seed, shapes=shapes))
    shapes = testing.ragged_shapes(_SIMULATED_LENGTH) if simulated else None
    return testing.cases(backend, device, op, seed=seed, shapes=shapes)


def _is_simulated(backend: "Backend", device: "Device") -> bool:
    return not backend.last_resort and (device.emulated or "interpreted" in backend.note(device))


def _run(case: "Case", device: "torch.device", result: _Result) -> None:
    from attnkit import testing
    from attnkit.dispatch.notices import describe_error
    from attnkit.testing import merge, serving

    suite: Any = merge if case.op == "merge" else serving if case.op in serving.OPS else testing
    try:
        result.worst = max(result.worst, suite.check_case(case, device))
        result.passed += 1
    except testing.AccuracyError as error:
        result.failures.append(str(error))
    except Exception as error:
        result.failures.append(f"{case.id}: {describe_error(error)}")


def _machine(device: "torch.device") -> dict[str, str]:
    import torch

    from attnkit.dispatch.facts import library_versions
    from attnkit.dispatch.planner import device_of

    described = device_of(device)
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    steering = ("ATTNKIT_", "FLASH_ATTENTION_", "TRITON_INTERPRET")
    return {
        "attnkit": __version__,
        "torch": str(torch.__version__),
        "triton": str(library_versions().get("triton", "not installed")),
        "python": platform.python_version(),
        "system": platform.platform(),
        "device": f"{described.arch}{' emulated' * bool(described.emulation)} ({chip})",
        **{name: value for name, value in os.environ.items() if name.startswith(steering)},
    }


def _print(
    machine: dict[str, str], results: Sequence[_Result], unavailable: dict[str, str]
) -> None:
    for name, value in machine.items():
        print_line(f"{name}: {value}")
    print_line()
    rows = []
    for r in results:
        ran = r.passed + len(r.failures)
        verdict = "FAILED" if r.failures else "passed" if ran else "claims nothing here"
        count = f"{r.passed}/{ran}" + f" (of {r.generated})" * (ran < r.generated)
        rows.append((r.backend, r.op, verdict, count, f"{r.worst:.0%}" * bool(r.passed)))
    print_table(("backend", "op", "result", "cases", "of the allowed error"), rows)
    skipped = "\n".join(f"{name} was not tested: {why}" for name, why in unavailable.items())
    failures = [failure for result in results for failure in result.failures]
    for paragraph in filter(None, [skipped, *failures]):
        print_line(f"\n{paragraph}")
