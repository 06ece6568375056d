"""The process that runs the rows. A kernel's fault ends it, and the supervisor starts another."""

import math
import os
import platform
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

import attnkit
from attnkit.bench.contestants import DeclinedError, check_name, is_ours
from attnkit.bench.request import Finished, Message, Request, Running, Started, Stopped
from attnkit.bench.results import RATES, TIMES, GroupResult, Outcome, RowResult
from attnkit.bench.rows import GROUPS, SUITES, Group, Row, group_of_shapes
from attnkit.bench.timing import Timing, race, synchronize
from attnkit.bench.workload import Entrants, Entry
from attnkit.dispatch.notices import describe_error
from attnkit.errors import InputError, NoBackendError, PolicyError

_OWN_BACKENDS = ("cuda", "hip", "triton")


def serve(request: Request, connection: Connection) -> None:
    """Run the request, and report through the connection."""
    # Whatever a peer prints must stay out of the JSON on standard output.
    os.dup2(2, 1)
    # torch gives one warning for each of its kernels that declines a call.
    warnings.filterwarnings("ignore", category=UserWarning, module="attnkit.bench.peers")
    try:
        work(request, connection.send)
    except KeyboardInterrupt:
        # This is no contestant's crash, so the supervisor must not start another worker.
        connection.send(Stopped(None))
    except (InputError, PolicyError) as error:
        connection.send(Stopped(error))
    except Exception as error:
        connection.send(Stopped(RuntimeError(describe_error(error))))
    else:
        connection.send(Stopped(None))


def work(request: Request, send: Callable[[Message], None]) -> None:
    """Run the request in this process."""
    for contestant in request.contestants:
        if contestant != "peers":
            check_name(contestant)
    groups = GROUPS | ({"shapes": group_of_shapes(request.shapes)} if request.shapes else {})
    chosen = select_rows(request, groups)
    used = dict.fromkeys(name.partition(".")[0] for name in chosen)
    headings = [
        GroupResult(name=name, title=groups[name].title, mean_target=groups[name].mean_target)
        for name in used
    ]
    send(Started(_machine(request), headings, list(chosen)))
    index, workers = request.share
    runs = [
        _RowRun(name, chosen[name], groups[name.partition(".")[0]], request, send)
        for name in list(chosen)[index::workers]
        if name not in request.finished
    ]
    ahead = [run for run in runs if run.group.compiles_ahead and run.device.type == "cuda"]
    if ahead and not request.crashed:
        # If a kernel faults here, the next worker goes row by row and finds whose it was.
        send(Running(ahead[0].group_name, ahead[0].name, "compiling ahead"))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(_RowRun.compile_kernels, ahead))
        synchronize(ahead[0].device)
    for run in runs:
        send(Finished(run.group_name, run.result()))


def select_rows(request: Request, groups: dict[str, Group]) -> dict[str, Row]:
    """The requested rows by name, in the order asked for."""
    runnable = [
        name
        for name, group in groups.items()
        if group.on_cpu or name == "shapes" or request.tiny or torch.cuda.is_available()
    ]
    chosen: dict[str, Row] = {}
    selectors = [part for word in request.selectors for part in SUITES.get(word, [word])]
    for selector in [*selectors, *["shapes"] * bool(request.shapes)] or runnable:
        name = selector.partition(".")[0]
        if name not in groups:
            raise InputError(
                f"group is {name!r}; it must be one of {', '.join([*groups, *SUITES])}"
            )
        if name not in runnable:
            raise InputError(f"group {name!r} needs a GPU; --tiny tries it on the CPU")
        rows = {f"{name}.{number}": row for number, row in enumerate(groups[name].rows, 1)}
        if selector != name and selector not in rows:
            raise InputError(f"row is {selector!r}; it must be {name}.1 to {name}.{len(rows)}")
        chosen |= rows if selector == name else {selector: rows[selector]}
    return chosen


class _RowRun:
    def __init__(
        self, name: str, row: Row, group: Group, request: Request, send: Callable[[Message], None]
    ) -> None:
        self.name, self.row, self.group, self.request, self.send = name, row, group, request, send
        self.group_name = name.partition(".")[0]
        self.workload = row.workload.tiny() if request.tiny else row.workload
        on_gpu = torch.cuda.is_available() and not group.on_cpu
        self.device = torch.device("cuda:0" if on_gpu else "cpu")
        self.entries: dict[str, Entry] = {}

    def compile_kernels(self) -> None:
        """Runs our contestants once. Errors are ignored, since `result` meets and reports them."""
        # Autograd has one thread for each GPU, which would compile the backward passes one after
        # another.
        with suppress(Exception), torch.autograd.set_multithreading_enabled(False):
            entrants = self.workload.prepare(self.device)
            for entry in map(entrants, filter(is_ours, self._contestants())):
                if isinstance(entry, Entry):
                    entry.step()

    def result(self) -> RowResult:
        self._announce("")
        try:
            entrants = self.workload.prepare(self.device)
        except Exception as error:
            outcomes = dict.fromkeys(self._contestants(), self._mishap(error))
        else:
            outcomes = {name: self._enter(entrants, name) for name in self._contestants()}
        if not self.request.warm:
            timings = race(
                {name: entry.step for name, entry in self.entries.items()},
                self.device,
                method=self.workload.method,
                rounds=self.request.rounds,
                pace=self.workload.pace,
                on_turn=self._announce,
            )
            for name, timing in timings.items():
                outcomes[name] = self._timed(outcomes[name], self.entries[name], timing)
        self.entries.clear()
        self._release_memory()
        return RowResult(
            name=self.name,
            label=self.workload.label,
            unit=self.workload.unit,
            subject=self.group.subject,
            peers=self.row.peers,
            target=self.row.target,
            outcomes=outcomes,
        )

    def _contestants(self) -> list[str]:
        names = self.request.contestants
        if not names:
            backends = []
            if self.group.each_backend and self.device.type == "cuda":
                available = {entry.name for entry in attnkit.list_backends() if entry.available}
                backends = [name for name in _OWN_BACKENDS if name in available]
            names = (self.group.subject, *backends, "peers", *self.row.also)
        expanded = (self.row.peers if name == "peers" else (name,) for name in names)
        return list(dict.fromkeys(name for part in expanded for name in part))

    def _announce(self, contestant: str) -> None:
        self.send(Running(self.group_name, self.name, contestant))

    def _enter(self, entrants: Entrants, name: str) -> Outcome:
        if crash := self.request.crashed.get((self.group_name, name)):
            return Outcome(status="failed", note=crash)
        self._announce(name)
        try:
            entry = entrants(name)
            if not isinstance(entry, Entry):
                return Outcome(status="ok", value=entry)
            error = entry.check()
        except Exception as mishap:
            return self._mishap(mishap)
        if error > entry.tolerance:
            note = f"relative error {error:.2g}, above {entry.tolerance}. {entry.note}"
            return Outcome(status="wrong", error=error if error < math.inf else None, note=note)
        self.entries[name] = entry
        return Outcome(status="ok", error=error, note=entry.note)

    def _mishap(self, error: Exception) -> Outcome:
        synchronize(self.device)
        if isinstance(error, DeclinedError | NoBackendError):
            return Outcome(status="declined", note=" ".join(str(error).split()))
        return Outcome(status="failed", note=describe_error(error))

    def _timed(self, checked: Outcome, entry: Entry, timing: Timing | Exception) -> Outcome:
        if isinstance(timing, Exception):
            return self._mishap(timing)
        unit, note = self.workload.unit, checked.note
        if unit in RATES:
            value = entry.work / timing.seconds / RATES[unit]
        else:
            value = timing.seconds / entry.work / TIMES[unit]
        if timing.method == "events" != self.workload.method:
            note += " (timed eagerly: it could not be captured in a graph)"
        return replace(
            checked, value=value, seconds=timing.seconds, spread=timing.spread, note=note
        )

    def _release_memory(self) -> None:
        # The pools of finished graphs are not reused, and freeing them takes a while.
        if self.device.type == "cuda":
            total = torch.cuda.get_device_properties(self.device).total_memory
            if self.request.warm or torch.cuda.memory_reserved(self.device) > total / 3:
                torch.cuda.empty_cache()


def _machine(request: Request) -> dict[str, str]:
    machine = {"attnkit": attnkit.__version__, "torch": str(torch.__version__)}
    if torch.cuda.is_available():
        machine["GPU"] = torch.cuda.get_device_name()
        machine["cuDNN"] = str(torch.backends.cudnn.version())
    machine["CPU"] = f"{platform.machine()}, {torch.get_num_threads()} threads"
    return machine | ({"sizes": "tiny"} if request.tiny else {})
