"""Adds a kernel's launch to a prepared call: its compiled image, or else Triton's interpreter."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from threading import Lock
from typing import Any

import numpy as np
import torch

from attnkit.backends.triton.arguments import Descriptor, kind_of, parameters_of, source_of
from attnkit.backends.triton.compiler import Binary, compile_kernel
from attnkit.backends.triton.language import INTERPRETED
from attnkit.dispatch.device import Device, probe_device
from attnkit.runtime import Recorder
from attnkit.runtime.drivers import cuda_driver, hip_driver

Grid = tuple[int, int, int]

_binaries: dict[Hashable, Binary] = {}
_locks: dict[Hashable, Lock] = {}


class Rehearsal(Recorder):
    """Runs launch code only to learn what it would compile for `target`."""

    def __init__(self, call: Any, target: Device) -> None:
        super().__init__(call)
        self.device, self.target = torch.device("cpu"), target
        self.compiles: dict[Hashable, Callable[[], Binary]] = {}


def _binary(key: Hashable, build: Callable[[], Binary]) -> Binary:
    with _locks.setdefault(key, Lock()):
        if key not in _binaries:
            _binaries[key] = build()
        return _binaries[key]


def _interpret(kernel: Any, grid: Grid, args: Sequence[Any]) -> None:
    args = [value.for_triton() if isinstance(value, Descriptor) else value for value in args]
    # Kernels rely on IEEE infinities, about which numpy warns.
    with np.errstate(all="ignore"):
        kernel[grid](*args)


def _record(
    steps: Recorder, kernel: Any, grid: Grid, args: Sequence[Any], warps: int, stages: int
) -> None:
    if INTERPRETED:
        steps.python(_interpret, kernel, grid, args)
        return
    device = steps.target if isinstance(steps, Rehearsal) else probe_device(steps.device)
    key = kernel.fn, device.arch, device.card, warps, stages, kind_of(kernel, args)
    binary = _binaries.get(key)
    if binary is None:
        build = partial(compile_kernel, source_of(kernel, args), device, warps, stages)
        if isinstance(steps, Rehearsal):
            steps.compiles[key] = partial(_binary, key, build)
        else:
            binary = _binary(key, build)
    if binary is None or isinstance(steps, Rehearsal):
        return
    driver = (cuda_driver if device.vendor == "nvidia" else hip_driver)(steps.device.index)
    function = driver.load(binary.image, binary.name, binary.shared_bytes)
    parameters = parameters_of(steps, kernel, args, binary.descriptors)
    steps.launch(driver, function, grid, binary.threads, binary.shared_bytes, parameters)


def launch(
    steps: Recorder,
    kernel: Callable[..., None],
    grid: tuple[int, ...],
    *args: Any,
    warps: int = 4,
    stages: int = 1,
) -> None:
    """arguments.py says what `args` may be. Only the grid's first axis may pass 65535."""
    x, y, z, *_ = *grid, 1, 1
    _record(steps, kernel, (x, y, z), args, warps, stages)
