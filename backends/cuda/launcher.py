"""The calls on every launch's path: the compiled extension's, or the same in Python."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from importlib import import_module
from typing import cast

from attnkit.errors import KernelError

_NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_L2_TO_128, _FILL_ZEROS = 0, 3, 2, 0
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_LAUNCH_CONFIG = struct.Struct("7I2PI4x")
_OVERLAP = ctypes.create_string_buffer(struct.pack("i4xi60x", 6, 1))


class Driver:
    """The CUDA driver library. Calls raise `KernelError` unless they succeed."""

    def __init__(self, library: str) -> None:
        try:
            self._library = ctypes.CDLL(library)
        except OSError as error:
            raise KernelError(f"the CUDA driver could not be opened: {error}") from error

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise KernelError(f"{function} failed: {name.value.decode() if name.value else status}")


class Launcher:
    """Launches in one context. csrc/launcher has the same class, and explains its details."""

    def __init__(self, library: str, context: int) -> None:
        self._call = Driver(library).call
        self._context = context

    def activate(self) -> None:
        """Makes the context this thread's."""
        current = c_void_p()
        self._call("cuCtxGetCurrent", byref(current))
        if current.value != self._context:
            self._call("cuCtxSetCurrent", c_void_p(self._context))

    def tensor_map(
        self,
        data: int,
        element_bytes: int,
        shape: Sequence[int],
        strides: Sequence[int],
        box_rows: int,
    ) -> bytes:
        """The TMA descriptor of a 4-D tensor, for swizzled boxes of `box_rows` by 128 bytes."""
        room = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
        start = -ctypes.addressof(room) % _MAP_ALIGNMENT
        self.activate()
        self._call(
            "cuTensorMapEncodeTiled",
            byref(room, start),
            element_bytes - 1,
            4,
            c_void_p(data),
            (c_uint64 * 4)(*reversed(shape)),
            (c_uint64 * 3)(*(stride * element_bytes // 16 * 16 for stride in strides[2::-1])),
            (c_uint32 * 4)(128 // element_bytes, box_rows, 1, 1),
            (c_uint32 * 4)(1, 1, 1, 1),
            _NO_INTERLEAVE,
            _SWIZZLE_128,
            _PROMOTE_L2_TO_128,
            _FILL_ZEROS,
        )
        return room.raw[start : start + _MAP_BYTES]

    def zero(self, data: int, words: int, stream: int) -> None:
        """Clears 32-bit words, in the stream's order."""
        self.activate()
        self._call("cuMemsetD32Async", c_void_p(data), 0, c_size_t(words), c_void_p(stream))

    def launch(
        self,
        function: int,
        blocks: int,
        threads: int,
        shared_bytes: int,
        stream: int,
        parameters: tuple[bytes, ...],
        overlap: bool,
    ) -> None:
        """Starts a kernel on a one-dimensional grid."""
        pointers = (c_char_p * len(parameters))(*parameters)
        config = _LAUNCH_CONFIG.pack(
            blocks, 1, 1, threads, 1, 1, shared_bytes, stream, ctypes.addressof(_OVERLAP), overlap
        )
        self.activate()
        self._call("cuLaunchKernelEx", config, c_void_p(function), pointers, None)


def fastest_launcher() -> type[Launcher]:
    """The compiled class if the install could build it, else the one above."""
    try:
        return cast(type[Launcher], import_module("attnkit._launcher").Launcher)
    except ImportError:
        return Launcher
