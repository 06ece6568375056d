"""Runs the Hopper kernels' own source on the CPU, through the public calls.

It checks their logic: indices, masks, schedules, barriers and the host's launch code. The headers
in `twins/` stand in for the instruction wrappers, so it says nothing of the chip or of NVRTC.
"""

import ctypes
import hashlib
import itertools
import platform
import re
import struct
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

import attnkit
from attnkit.backends.common.sources import read_sources
from attnkit.backends.cuda import runtime
from attnkit.dispatch import planner
from attnkit.dispatch.device import describe_device

HERE = Path(__file__).parent
# So few units make every block take several tiles.
DEVICE = describe_device("sm90", 3, present=True, emulated=True)

_FLAGS = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique"]
_FLAGS += [
    "-U_FORTIFY_SOURCE",
    "-Wno-psabi",
    f"-I{HERE}",
    *["-mf16c"] * (platform.machine() == "x86_64"),
]
_REGISTER_HINT = re.compile(r'asm volatile\("" .*;')
_GUARD = 256


class Simulator:
    """Stands in for `runtime.Gpu`, for its launcher and for the compiler."""

    index, units, l2_bytes, device = -1, DEVICE.units, 1 << 18, torch.device("cpu")
    counter = runtime.Gpu.counter

    def __init__(self, folder):
        self.launcher = self
        self.edit = lambda path, text: text
        self._folder = folder
        self._seeds = itertools.count()
        self._scratch = []
        self._machine = self._build({"main.cpp": '#include "machine.cpp"'}, "-O2")
        self._simulate = ctypes.CDLL(self._machine).simulate
        self._simulate.restype = ctypes.c_char_p

    def compile(self, program):
        sources = {
            path: twin.read_text() if twin.exists() else _REGISTER_HINT.sub(";", text)
            for path, text in read_sources(program.path).items()
            for twin in [HERE / "twins" / path]
        }
        sources = {path: self.edit(path, text) for path, text in sources.items()}
        names = set(re.findall(r"void\s+(attnkit_\w+)\(", sources[program.path]))
        sources["main.cpp"] = replace(program, matmul_widths=(), structs=()).source() + "".join(
            f'extern "C" void run_{name}(void **p) {{ call_kernel(attnkit::{name}, p); }}\n'
            for name in sorted(names)
        )
        return self._build(sources, self._machine).encode()

    def _build(self, sources, *more):
        ours = [path.read_text() for path in sorted(HERE.glob("*.[hc]*"))]
        folder = self._folder / hashlib.sha256(repr((sources, ours)).encode()).hexdigest()[:16]
        library = folder / "library.so"
        if not library.exists():
            for path, text in sources.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_text(text)
            command = ["c++", *_FLAGS, f"-I{folder}", folder / "main.cpp", *more, "-o", library]
            subprocess.run(command, check=True)
        return str(library)

    def load(self, image, name, shared_bytes):
        return ctypes.cast(ctypes.CDLL(image.decode())[f"run_{name}"], ctypes.c_void_p).value

    def stream(self):
        return 0

    def scratch(self, size):
        memory = torch.full((size + 2 * _GUARD,), 0xFF, dtype=torch.uint8)
        self._scratch = [*self._scratch[-8:], memory]
        return memory[_GUARD:-_GUARD]

    def tensor_map(self, data, element_bytes, shape, strides, box_rows):
        steps = [
            step * element_bytes for size, step in zip(shape, strides, strict=True) if size > 1
        ]
        assert all(value % 16 == 0 for value in (data, *steps[:-1]))
        assert steps[-1] == element_bytes
        assert box_rows <= 256
        return struct.pack("P10q40x", data, element_bytes, box_rows, *shape, *strides)

    def zero(self, data, words, stream):
        ctypes.memset(data, 0, 4 * words)

    def launch(self, function, blocks, threads, shared_bytes, stream, parameters, overlap):
        pointers = (ctypes.c_char_p * len(parameters))(*parameters)
        entry, seed = ctypes.c_void_p(function), next(self._seeds)
        if failure := self._simulate(entry, blocks, threads, shared_bytes, pointers, seed):
            raise attnkit.KernelError(failure.decode())
        for memory in self._scratch:
            assert (torch.cat([memory[:_GUARD], memory[-_GUARD:]]) == 0xFF).all()


@contextmanager
def simulated(folder):
    """Dispatches CPU tensors as on a Hopper card. Compiled kernels are kept in `folder`."""
    simulator = Simulator(folder)
    try:
        with (
            mock.patch.object(planner, "probe_device", return_value=DEVICE),
            mock.patch.multiple(runtime, Gpu=lambda index: simulator, cubin=simulator.compile),
        ):
            _forget()
            yield simulator
    finally:
        _forget()


def _forget():
    planner.forget_plans()
    runtime.gpu_at.cache_clear()
