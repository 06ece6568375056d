"""A checked call's launch, repeated on the tensors of later calls with the same signature."""

import re
from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import Any, Literal

import torch

from attnkit.dispatch import faults, indices
from attnkit.dispatch.plan import Plan
from attnkit.ops.checked import Checked, Convert, Feed, NoWork, Values
from attnkit.runtime import Prepared, input_names
from attnkit.runtime.inputs import captured_by


class Launch:
    """Runs a planned kernel on a call's values, of which the last must be None.

    It keeps no tensor between calls.
    """

    def __init__(
        self,
        checked: Checked,
        plan: Plan | NoWork,
        build: Callable[..., Any],
        *,
        index_place: int | None = None,
        views: tuple[Convert | None, ...] = (),
        results: Callable[[Any, Any], Any] = lambda call, returned: (),
    ) -> None:
        """`build` makes the call object from its fields. `results` turns the call object and what
        the kernel returned into a tuple, and `views` put each result into the caller's layout.

        `index_place` is the position of a tensor of offsets or page numbers among the values. Its
        device decides whether the host checks indices before the launch.
        """
        self.plan = plan
        self._fields, self._feeds = checked.fields, checked.feeds
        self._functions = checked.functions
        self._build, self._results, self._views = build, results, views
        self._index_place = index_place
        self._gpu = checked.device.index if checked.device.type == "cuda" else None
        self._first: Prepared | Literal[False] | None = None
        """What the kernel prepared, or False if it declined to."""
        self._prepared: Callable[[Values], Any] | None = None
        """Runs the same with its results in the caller's layout, once the call has repeated."""

    def run(self, values: Values) -> Any:
        if self._gpu is not None and self._gpu != torch._C._cuda_getDevice():
            with torch.cuda.device(self._gpu):
                return self.run(values)
        prepared = self._prepared
        if prepared is None or (
            self._index_place is not None and faults.checks_now(values[self._index_place])
        ):
            return self._run_call(values)
        inputs = self._gather(values)
        if not self._copies:
            return prepared(inputs)
        converted = list(inputs)
        for slot, copy in self._copies:
            converted[slot] = copy(inputs[slot])
        return prepared(tuple(converted))

    def run_and_raise(self, values: Values) -> Any:
        """Like `run`, for functions that may index outside a tensor.

        Where the host checks indices, it waits for the kernel and raises what that reported.
        """
        results = self.run(values)
        if faults.checks_now(values[0]) and (note := faults.notes.get(values[0].device)):
            note.raise_for_this_call()
        return results

    def for_other_keys(self, values: Values) -> Callable[[tuple[int, ...], Values], Any] | None:
        """A version of `run` for any number of keys, or None if the kernel has none.

        Its first argument is the integers of a `GrowingKeys`.
        """
        kernel, feeds = self.plan.kernel, self._feeds
        if not hasattr(kernel, "prepare_growing") or any(feed.copy for feed in feeds.values()):
            return None
        call = self._build(**self._fields, **{name: f.of(values) for name, f in feeds.items()})
        if (prepared := kernel.prepare_growing(call)) is None:
            return None
        launch, gpu = prepared.viewed(*self._views).run, self._gpu
        slots = (feeds.get(name, Feed(-1)) for name in _flat_names(call.__class__))
        gather = itemgetter(*(feed.place for feed in slots))

        def run(numbers: tuple[int, ...], values: Values) -> Any:
            if gpu is None or gpu == torch._C._cuda_getDevice():
                return launch(gather(values) + numbers)
            with torch.cuda.device(gpu):
                return launch(gather(values) + numbers)

        return run

    def writing_to(self, place: int) -> Callable[[Values], Any] | None:
        """A `run` whose first result goes to the value at `place`, once the call has repeated.

        That value must be stored as the result would be. The host checks no indices.
        """
        if self._prepared is None:
            return None
        launch, gpu = self._repeated.writing_to_input().run, self._gpu

        def run(values: Values) -> Any:
            if gpu is not None and gpu != torch._C._cuda_getDevice():
                with torch.cuda.device(gpu):
                    return run(values)
            inputs = list(self._gather(values))
            for slot, copy in self._copies:
                inputs[slot] = copy(inputs[slot])
            return launch((*inputs, values[place]))

        return run

    def _run_call(self, values: Values) -> Any:
        """Makes the call object, to check its indices, to prepare it, or to give to the kernel."""
        kernel, feeds = self.plan.kernel, self._feeds
        if "seed" in feeds and getattr(kernel, "takes_int_seed", False):
            seed = values[feeds["seed"].place]
            if not isinstance(seed, torch.Tensor) and 0 <= seed < 2**63:
                feeds = feeds | {"seed": Feed(feeds["seed"].place)}
        tensors = {name: feed.of(values) for name, feed in feeds.items()}
        if self._functions is not None:
            tensors["functions"] = self._functions.of(values)
        call = self._build(**self._fields, **tensors)
        if self._index_place is not None and faults.checks_now(values[self._index_place]):
            indices.check_now(call)
        # Until a plan's first launch has gone well, its kernel is a wrapper with no `prepare`.
        if self._first is None and hasattr(kernel, "prepare"):
            self._first = kernel.prepare(call) or False
        elif self._first and self._prepared is None:
            # Set up on the second call, not the first: a call whose keys grow never comes again.
            self._repeat(self._first, feeds, tensors, values, _flat_names(call.__class__))
        if self._first:
            inputs = tuple(map(tensors.get, _flat_names(call.__class__)))
            results = self._first.run(inputs + captured_by(call))
        else:
            results = self._results(call, kernel(call))
        return tuple(map(_viewed, results, self._views))

    def _repeat(
        self, prepared: Prepared, feeds: Any, tensors: Any, values: Values, names: list[str]
    ) -> None:
        """Sets up the quick path, which takes the caller's tensors without making views of them.

        It also allocates the results directly in the caller's layout.
        """
        slots = [feeds.get(name, Feed(-1)) for name in names]
        named: Callable[[Values], Values] = itemgetter(*(feed.place for feed in slots))
        own = self._functions
        self._gather = named if own is None else lambda given: named(given) + own.tensors(given)
        self._copies = [(slot, feed.copy) for slot, feed in enumerate(slots) if feed.copy]
        shifts = {
            slot: _byte_offset(view) - _byte_offset(values[feed.place])
            for slot, (feed, view) in enumerate(zip(slots, map(tensors.get, names), strict=True))
            if feed.view and not feed.copy
        }
        prepared = prepared.shifted(shifts) if any(shifts.values()) else prepared
        self._repeated = prepared.viewed(*self._views) if any(self._views) else prepared
        self._prepared = self._repeated.run


@cache
def _flat_names(kind: Any) -> list[str]:
    """The names of the feeds, in the order in which a prepared call takes its inputs."""
    names = (re.sub(r"^(forward|weights)\.|\.weight$", "", name) for name in input_names(kind))
    return [name.replace(".", "_") for name in names]


def _byte_offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _viewed(result: torch.Tensor | None, view: Convert | None) -> torch.Tensor | None:
    if result is None:
        return None
    result = result if view is None else view(result)
    # Autograd would forbid any change in place to a view that a function returns.
    return result.detach() if result._is_view() else result
