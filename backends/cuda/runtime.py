"""Loads compiled kernels on a GPU and launches them on torch's current stream."""

from ctypes import byref, c_int, c_void_p
from functools import cache

import torch
from torch import Tensor

from attnkit.backends.cuda.compiler import Program, cubin
from attnkit.backends.cuda.launcher import Driver, fastest_launcher

_LIBRARY = "libcuda.so.1"
_MAX_DYNAMIC_SHARED_BYTES = 8


class Gpu:
    """One card's primary context, which is the one that torch uses."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.device = torch.device("cuda", index)
        self._driver = Driver(_LIBRARY)
        device, context = c_int(), c_void_p()
        self._driver.call("cuDeviceGet", byref(device), index)
        self._driver.call("cuDevicePrimaryCtxRetain", byref(context), device)
        self.launcher = fastest_launcher()(_LIBRARY, context.value or 0)
        card = torch.cuda.get_device_properties(index)
        self.units: int = card.multi_processor_count
        self.l2_bytes: int = card.L2_cache_size

    def load(self, image: bytes, name: str, shared_bytes: int) -> int:
        module, function = c_void_p(), c_void_p()
        self.launcher.activate()
        self._driver.call("cuModuleLoadData", byref(module), image)
        self._driver.call("cuModuleGetFunction", byref(function), module, name.encode())
        self._driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        return function.value or 0

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.index)

    def scratch(self, size: int) -> Tensor:
        """Unwritten bytes from torch's allocator. Keep the tensor until the launch is made."""
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def counter(self) -> Tensor:
        """Scratch with one int32 of zero, from which a launch's blocks draw their tiles."""
        memory = self.scratch(4)
        self.launcher.zero(memory.data_ptr(), 1, self.stream())
        return memory


@cache
def gpu_at(index: int) -> Gpu:
    return Gpu(index)


_functions: dict[tuple[int, bytes, str], int] = {}


class Function:
    """One kernel of a program: compiled at once, and loaded on a card at its first launch there."""

    def __init__(self, program: Program, name: str, shared_bytes: int = 0) -> None:
        self._name = name
        self._shared_bytes = shared_bytes
        self._image = cubin(program)
        self._handles: dict[Gpu, int] = {}

    def launch(
        self, gpu: Gpu, blocks: int, threads: int, *parameters: bytes, overlap: bool = False
    ) -> None:
        """With `overlap` it may start before the stream's last kernel ends, if that allows it."""
        handle, stream = self._handles.get(gpu) or self._load(gpu), gpu.stream()
        gpu.launcher.launch(
            handle, blocks, threads, self._shared_bytes, stream, parameters, overlap
        )

    def _load(self, gpu: Gpu) -> int:
        # Modules are never unloaded, since a CUDA graph may hold them, so plans must share them.
        key = (gpu.index, self._image, self._name)
        if key not in _functions:
            _functions[key] = gpu.load(self._image, self._name, self._shared_bytes)
        self._handles[gpu] = _functions[key]
        return _functions[key]
