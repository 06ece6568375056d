"""Triton kernels for every op, on any GPU that Triton supports."""

import os
from collections.abc import Mapping
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from typing import Any, cast

from packaging.version import Version

from attnkit.backends.common.op_table import Op
from attnkit.backends.common.streams import StreamingBackend
from attnkit.backends.triton import dense, serving
from attnkit.dispatch.backend import Kernel, Knobs
from attnkit.dispatch.device import Device
from attnkit.dispatch.facts import library_versions
from attnkit.dispatch.problem import Problem
from attnkit.errors import KernelError
from attnkit.runtime import executor

OPS: Mapping[str, Op] = {**dense.OPS, **serving.OPS}
_FOR_SM110 = Version("3.7.1")


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _interpreter_fails() -> bool:
    """Triton 3.6's interpreter cannot run a loop with run-time bounds under numpy 2.4."""
    if Version(metadata.version("numpy")).release < (2, 4):
        return False
    import triton

    return Version(triton.__version__).release < (3, 7, 1)


class TritonBackend(StreamingBackend):
    name = "triton"
    knobs = serving.KNOBS
    checks_indices = True

    def unavailable(self, device: Device) -> str | None:
        on_cpu = device.vendor == "cpu" or device.emulated
        if on_cpu and not _interpreting():
            return "needs a GPU, or TRITON_INTERPRET=1 for Triton's slow interpreter"
        if not device.present:
            return None
        if find_spec("triton") is None:
            return "Triton is not installed: pip install 'triton>=3.6'"
        if device.arch == "sm110" and library_versions().get("triton", _FOR_SM110) < _FOR_SM110:
            return "this Triton cannot compile for sm110: pip install 'triton>=3.7.1'"
        if on_cpu and _interpreter_fails():
            return "this Triton's interpreter fails with this numpy: pip install 'numpy<2.4'"
        return None

    def note(self, device: Device) -> str:
        return "interpreted" if _interpreting() else executor.describe()

    def needs_first_use_check(self, device: Device) -> bool:
        """The GPU tests have run on sm90 alone. Without a GPU the interpreter runs the kernels."""
        return device.arch not in ("sm90", "cpu") and not device.emulated

    def kernel(self, problem: Problem, knobs: Knobs) -> Kernel:
        try:
            kernel: Any = super().kernel(problem, knobs)
            from attnkit.backends.triton.ahead import compile_ahead
        except (ImportError, AttributeError) as error:
            raise KernelError(f"the kernels need Triton 3.6 or later: {error}") from error
        kernel.compile_ahead = partial(compile_ahead, kernel, problem)
        return cast(Kernel, kernel)


backend = TritonBackend(OPS)
