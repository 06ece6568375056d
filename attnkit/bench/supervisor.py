"""Runs a request in worker processes, so that a crash or a hang costs only its contestant."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from multiprocessing.connection import Connection

from attnkit.bench.request import Finished, Message, Request, Running, Started, Stopped
from attnkit.bench.results import Results
from attnkit.errors import AttnkitError

Observer = Callable[[Message, Results], None]
Serve = Callable[[Request, Connection], None]


def _serve(request: Request, connection: Connection) -> None:
    # Only workers load torch.
    from attnkit.bench.worker import serve

    serve(request, connection)


def run(
    request: Request,
    observe: Observer = lambda message, results: None,
    *,
    jobs: int = 1,
    timeout: float = 600,
    serve: Serve = _serve,
) -> Results:
    """The results. `observe` sees each message, and `timeout` bounds the silence between two."""
    results, lock = Results(), threading.Lock()

    def receive(message: Message) -> None:
        with lock:
            if isinstance(message, Started) and not results.groups:
                results.machine = message.machine
                results.groups = {group.name: group for group in message.groups}
            elif isinstance(message, Finished):
                results.groups[message.group].rows.append(message.row)
            observe(message, results)

    def supervise(index: int) -> None:
        remaining: Request | None = replace(request, share=(index, jobs))
        while remaining is not None:
            remaining = _attempt(remaining, receive, timeout, serve)

    if jobs == 1:
        supervise(0)
    else:
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(supervise, range(jobs)))
    return results


def _attempt(
    request: Request, receive: Callable[[Message], None], timeout: float, serve: Serve
) -> Request | None:
    """Run one worker. Returns what is left to do if a contestant ended it."""
    context = get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    worker = context.Process(target=serve, args=(request, theirs))
    worker.start()
    theirs.close()
    running, cause = None, f"no answer in {timeout:g} s"
    try:
        # The timeout starts with the first contestant, so that a slow import of torch does not
        # count.
        while ours.poll(timeout if running else None):
            message = ours.recv()
            if isinstance(message, Stopped):
                if message.error is None:
                    worker.join(5)
                    return None
                if isinstance(message.error, AttnkitError):
                    raise message.error
                cause = str(message.error)
                break
            receive(message)
            if isinstance(message, Running):
                running = message
            elif isinstance(message, Finished):
                request = replace(request, finished=request.finished | {message.row.name})
    except EOFError:
        worker.join(5)
        cause = f"the process ended with status {worker.exitcode}"
    finally:
        worker.kill()
        worker.join()
        ours.close()
    if running is None or not running.contestant:
        where = f"the inputs of {running.row}" if running else "its start"
        raise AttnkitError(f"the benchmark stopped at {where}: {cause}")
    crash = {(running.group, running.contestant): f"out since {running.row}: {cause}"}
    return replace(request, crashed=request.crashed | crash)
