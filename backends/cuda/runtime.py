"""An NVIDIA card, and the compiled kernels that a prepared call launches on it."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import torch

from attnkit.backends.cuda.compiler import Program, cubin
from attnkit.runtime import Recorder
from attnkit.runtime.drivers import Driver, cuda_driver
from attnkit.runtime.parameters import Address, Parameter, TensorMap


class Gpu(NamedTuple):
    driver: Driver
    units: int
    l2_bytes: int


@cache
def gpu_at(device: torch.device) -> Gpu:
    card = torch.cuda.get_device_properties(device)
    return Gpu(cuda_driver(device.index), card.multi_processor_count, card.L2_cache_size)


def cleared(steps: Recorder, words: int) -> Address:
    """Scratch of 32-bit zeros, at the cost of a launch."""
    address = steps.scratch(4 * words)
    steps.clear(gpu_at(steps.device).driver, address, words)
    return address


class Function:
    """One kernel of a program: compile it, and it is loaded on a card at its first use there."""

    _image: bytes

    def __init__(self, program: Program, name: str, shared_bytes: int = 0) -> None:
        self._name = name
        self._shared_bytes = shared_bytes
        self._program = program

    def compile(self) -> None:
        self._image = cubin(self._program)

    def launch(
        self,
        steps: Recorder,
        blocks: int,
        threads: int,
        *parameters: Parameter | TensorMap,
        overlap: bool = False,
    ) -> None:
        """With `overlap` it may start before the stream's last kernel ends, on a Hopper."""
        overlap &= self._program.target.chip.hopper
        driver, shared = gpu_at(steps.device).driver, self._shared_bytes
        handle = driver.load(self._image, self._name, shared)
        steps.launch(driver, handle, (blocks, 1, 1), threads, shared, parameters, overlap)


def compile_all(*functions: Function) -> None:
    """Side by side, since NVRTC lets other threads run."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(Function.compile, functions))
