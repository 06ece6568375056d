import os
import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    # Triton reads this when it is first imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Most tests meet each kind of call at one or two lengths.
os.environ.setdefault("ATTNKIT_COMPILE_AHEAD", "0")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Each core has a worker. The variable is for the processes that tests start.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

# `make test-vllm` runs these, in an environment of their own.
collect_ignore = ["vllm_engine"]
if not find_spec("triton"):
    collect_ignore += ["triton_backend", "serving/test_targets.py"]
if sys.platform != "linux":
    # These build Linux libraries, or run on the emulator.
    collect_ignore += ["cuda_backend", "emulator", "hip", "hip_serving", "runtime", "second_gpu"]


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive", action="store_true", help="run whole cross products instead of samples"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _quick_interpreter():
    # A third of the interpreter's time goes into overflow checks that it never reports.
    if not HAS_GPU and find_spec("triton"):
        from triton.runtime.interpreter import interpreter_builder as builder

        builder.options = replace(builder.options, sanitize_overflow=False)


@pytest.fixture
def arch(request):
    """The CUDA simulator's chip. A test with a parameter of this name chooses another."""
    return request.config.getoption("--simulated-arch", "sm90")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")
