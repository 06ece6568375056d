"""The one way to start a kernel, whether on a card or on the emulator."""

from collections.abc import Callable, Sequence

from attnkit.backends.hip.arguments import Arguments
from attnkit.backends.hip.code_object import CodeObject
from attnkit.dispatch.device import Device
from attnkit.errors import KernelError

Grid = tuple[int, int, int]

_MAX_THREADS_X = 2**32 - 1
_MAX_GROUPS_YZ = 65535


class Launcher:
    """A kernel that is ready for `device`. Call it with a grid of workgroups and its arguments."""

    def __init__(self, code: CodeObject, device: Device) -> None:
        if code.arch != device.arch:
            raise KernelError(f"{code.name} was compiled for {code.arch}, not {device.arch}")
        self.code = code
        _ = code.binary  # for the emulator too, so that all it has run is known to assemble
        self._start: Callable[[Grid, Arguments], object]
        # Either side is imported only where it is used.
        if device.emulated:
            from attnkit.backends.hip.emulator import EmulatedKernel

            self._start = EmulatedKernel(code).launch
        else:
            from attnkit.backends.hip.runtime import LoadedKernel, torch_runtime

            self._start = LoadedKernel(code, torch_runtime()).launch

    def __call__(self, grid: Sequence[int], arguments: Arguments) -> None:
        x, y, z = (*grid, *(1,) * (3 - len(grid)))
        threads = x * self.code.resources.threads
        if min(x, y, z) < 0 or threads > _MAX_THREADS_X or max(y, z) > _MAX_GROUPS_YZ:
            raise KernelError(f"{self.code.name} cannot have a grid of {x} x {y} x {z} workgroups")
        if x and y and z:
            self._start((x, y, z), arguments)
