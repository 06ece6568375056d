"""Runs the CUDA kernels' own source on the CPU, through the public calls.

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
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import attnkit
from attnkit.backends.common.sources import read_sources
from attnkit.backends.cuda import runtime
from attnkit.backends.cuda.chips import target_of
from attnkit.dispatch import planner
from attnkit.dispatch.device import describe_device
from attnkit.runtime import executor, prepared
from attnkit.runtime.drivers import Driver, EntryPoints, address_of

HERE = Path(__file__).parent


def simulated_device(arch):
    """So few units make every block take several tiles."""
    return describe_device(arch, 3, present=True, emulated=True)


DEVICE = simulated_device("sm90")

_FLAGS = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique"]
_FLAGS += [
    "-U_FORTIFY_SOURCE",
    "-Wno-psabi",
    f"-I{HERE}",
    *["-mf16c"] * (platform.machine() == "x86_64"),
]
_REGISTER_HINT = re.compile(r'asm volatile\("" .*;')
_GUARD = 256
_MAP = struct.Struct("P10q40x")


class Simulator(Driver):
    """Stands in for the driver and for the compiler."""

    stream = int

    def __init__(self, folder, device):
        self.device = device
        self.edit = lambda path, text: text
        self.launches = []
        self._folder = folder
        self._seeds = itertools.count()
        self._scratch = []
        self._names = {}
        self._building = threading.Lock()
        self._machine = self._build({"main.cpp": '#include "machine.cpp"'}, "-O2")
        self._simulate = ctypes.CDLL(self._machine).simulate
        self._simulate.restype = ctypes.c_char_p
        self._callbacks = {
            name: self._callback(name, getattr(self, f"_{name}"))
            for name in ("memset_d32_async", "launch_kernel_ex", "encode_tensor_map")
        }
        self.entry_points = EntryPoints(**{n: address_of(f) for n, f in self._callbacks.items()})

    def _callback(self, name, function):
        def call(*arguments):
            try:
                function(*arguments)
            except BaseException as error:
                self._error = error
                return 1
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *executor.SIGNATURES[name])(call)

    def fail(self, entry_point, status):
        raise self._error

    def compile(self, program):
        assert program.target == target_of(self.device)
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
        with self._building:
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
        assert shared_bytes <= self.device.shared_memory
        function = address_of(ctypes.CDLL(image.decode())[f"run_{name}"])
        self._names[function] = name
        return function

    def allocate(self, shape, strides, dtype):
        """Results and scratch start as NaN, and scratch lies between guards."""
        if dtype != torch.uint8:
            return torch.empty_strided(shape, strides, dtype=dtype).fill_(torch.nan)
        memory = torch.full((shape[0] + 2 * _GUARD,), 0xFF, dtype=torch.uint8)
        self._scratch = [memory]
        return memory[_GUARD:-_GUARD]

    def _encode_tensor_map(self, encoded, data_type, rank, data, sizes, strides, box, *rest):
        shape = (ctypes.c_int64 * 4).from_address(sizes)[::-1]
        steps = (ctypes.c_int64 * 3).from_address(strides)[::-1]
        columns, rows, *ones = (ctypes.c_uint32 * 4).from_address(box)
        assert (data_type, rank, columns, ones, encoded % 64) == (1, 4, 64, [1, 1], 0)
        assert all(value % 16 == 0 for value in (data, *steps))
        assert rows <= 256
        fields = _MAP.pack(data, 2, rows, *shape, *(step // 2 for step in steps), 1)
        ctypes.memmove(encoded, fields, _MAP.size)

    def _memset_d32_async(self, data, value, words, stream):
        self.launches.append("memset")
        ctypes.memset(data, value, 4 * words)

    def _launch_kernel_ex(self, config, function, parameters, extra):
        blocks, _, _, threads, _, _, shared_bytes = (ctypes.c_uint32 * 7).from_address(config)
        self.launches.append(self._names[function])
        entry, pointers = ctypes.c_void_p(function), ctypes.c_void_p(parameters)
        failure = self._simulate(entry, blocks, threads, shared_bytes, pointers, next(self._seeds))
        if failure:
            raise attnkit.KernelError(failure.decode())
        for memory in self._scratch:
            assert (torch.cat([memory[:_GUARD], memory[-_GUARD:]]) == 0xFF).all()


@contextmanager
def simulated(folder, arch="sm90"):
    """Dispatches CPU tensors as on a card of `arch`. Compiled kernels are kept in `folder`."""
    device = simulated_device(arch)
    simulator = Simulator(folder, device)
    card = SimpleNamespace(multi_processor_count=device.units, L2_cache_size=1 << 18)
    try:
        with (
            mock.patch.object(planner, "probe_device", return_value=device),
            mock.patch.object(torch.cuda, "get_device_properties", return_value=card),
            mock.patch.object(prepared, "allocator", return_value=simulator.allocate),
            mock.patch.multiple(runtime, cuda_driver=lambda _: simulator, cubin=simulator.compile),
        ):
            _forget()
            yield simulator
    finally:
        _forget()


def _forget():
    planner.forget_plans()
    runtime.gpu_at.cache_clear()
