"""Triton kernels for every op, on any GPU that Triton supports."""

import os
import pkgutil
from collections.abc import Mapping, Sequence
from importlib import metadata
from importlib.util import find_spec

from packaging.version import Version

from attnkit.backends.triton.op import Op
from attnkit.dispatch.backend import Backend, Kernel, Knobs, KnobValue
from attnkit.dispatch.device import Device
from attnkit.dispatch.problem import Problem
from attnkit.errors import KernelError

OPS: Mapping[str, Op] = {}


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class TritonBackend(Backend):
    name = "triton"

    def __init__(self) -> None:
        self.capabilities = {name: op.capability for name, op in OPS.items()}

    def unavailable(self, device: Device) -> str | None:
        on_cpu = device.vendor == "cpu" or device.emulated
        if on_cpu and not _interpreting():
            return "needs a GPU, or TRITON_INTERPRET=1 for Triton's slow interpreter"
        if not device.present:
            return None
        if find_spec("triton") is None:
            return "Triton is not installed: pip install 'triton>=3.6'"
        if on_cpu and Version(metadata.version("numpy")).release >= (2, 4):
            return "Triton's interpreter fails with this numpy: pip install 'numpy<2.4'"
        return None

    def note(self, device: Device) -> str:
        return "interpreted" if _interpreting() else ""

    def variants(self, problem: Problem) -> Sequence[Knobs]:
        return OPS[problem.op].variants(problem)

    def open_knobs(self, problem: Problem) -> Mapping[str, KnobValue]:
        return OPS[problem.op].open_knobs(problem)

    def kernel(self, problem: Problem, knobs: Knobs) -> Kernel:
        try:
            build = pkgutil.resolve_name(OPS[problem.op].builder)
        except (ImportError, AttributeError) as error:
            raise KernelError(f"the kernels need Triton 3.6 or later: {error}") from error
        kernel: Kernel = build(problem, knobs)
        return kernel


backend = TritonBackend()
