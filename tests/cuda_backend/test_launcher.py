"""The compiled launcher and the Python one make the same driver calls."""

import ctypes
import struct
import subprocess
from pathlib import Path

import pytest

from attnkit import KernelError
from attnkit.backends.cuda.launcher import Launcher

HIGH = 0x7F00_0000_0000


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libcuda.so"
    source = Path(__file__).with_name("stand_in_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path], check=True)
    return str(path)


@pytest.fixture(params=["python", "compiled"])
def launcher_class(request):
    if request.param == "python":
        return Launcher
    return pytest.importorskip("attnkit._launcher").Launcher


class StandIn:
    def __init__(self, library):
        driver = ctypes.CDLL(library)
        driver.cuCtxSetCurrent(None)
        self.journal = (ctypes.c_char * 4096).in_dll(driver, "journal")
        self.status = ctypes.c_int.in_dll(driver, "status")
        self.journal.value, self.status.value = b"", 0

    def calls(self):
        return self.journal.value.decode().splitlines()


@pytest.fixture
def driver(library):
    return StandIn(library)


@pytest.fixture
def launcher(launcher_class, library):
    return launcher_class(library, HIGH + 1)


PARAMETERS = (struct.pack("q", 256), struct.pack("q", -(2**40)))


def test_a_thread_without_a_context_gets_one_once(launcher, driver):
    launcher.zero(HIGH + 2, 3, HIGH + 4)
    launcher.launch(HIGH + 5, 132, 384, 200_000, HIGH + 4, PARAMETERS, False)
    assert driver.calls() == [
        "context 0x7f0000000001",
        "fill 0x7f0000000002 with 0 x 3 on 0x7f0000000004",
        "launch 0x7f0000000005 132x1x1 384x1x1 200000 on 0x7f0000000004 "
        "with 256 -1099511627776, extra 0",
    ]


def test_an_overlapping_launch_says_so(launcher, driver):
    launcher.launch(1, 1, 1, 0, 0, PARAMETERS, True)
    assert driver.calls()[1].endswith("extra 0, attribute 6 is 1")


def test_a_tensor_map_has_its_axes_innermost_first(launcher, driver):
    encoded = launcher.tensor_map(HIGH, 2, (2, 1, 1000, 96), (2**32, 3, 96, 1), 128)
    assert encoded == bytes(range(128))
    assert driver.calls()[1] == (
        "map 0x7f0000000000 type 1, aligned 1, modes 0 3 2 0: "
        "96/0/64/1 1000/192/128/1 1/0/1/1 2/8589934592/1/1"
    )


@pytest.mark.parametrize(("status", "words"), [(1, "CUDA_ERROR_INVALID_VALUE"), (9999, "9999")])
def test_every_failure_is_raised(launcher, driver, status, words):
    driver.status.value = status
    with pytest.raises(KernelError, match=f"cuLaunchKernelEx failed: {words}"):
        launcher.launch(1, 1, 1, 0, 0, PARAMETERS, False)
    with pytest.raises(KernelError, match="cuMemsetD32Async"):
        launcher.zero(1, 1, 0)
    with pytest.raises(KernelError, match="cuTensorMapEncodeTiled"):
        launcher.tensor_map(0, 2, (1, 1, 1, 8), (8, 8, 8, 1), 64)


def test_a_missing_driver_is_a_kernel_error(launcher_class, tmp_path):
    with pytest.raises(KernelError, match="absent"):
        launcher_class(str(tmp_path / "absent.so"), 1)
