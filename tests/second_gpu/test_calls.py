"""Calls on a GPU that is not the current one run there, and leave the current one alone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import attnkit
from attnkit import testing
from attnkit.testing import check_call, check_results, run_call, serving
from tests.ops import support
from tests.ops.support import TARGET, every_backend
from tests.serving.support import BACKENDS as SERVING_BACKENDS

TWO_GPUS = torch.cuda.device_count() > 1
pytestmark = pytest.mark.skipif(not TWO_GPUS, reason="needs two GPUs")
CURRENT, OTHER = torch.device("cuda", 0), torch.device("cuda", 1)


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        tables = [(testing, op, support.BACKENDS) for op in ("forward", "backward")]
        tables += [(serving, op, backends) for op, backends in SERVING_BACKENDS.items()]
        found = [
            pytest.param(kit, case, id=case.id)
            for kit, op, backends in (tables if TWO_GPUS else ())
            for backend in backends.values()
            for case in kit.cases(backend, TARGET, op)
        ]
        metafunc.parametrize(("kit", "case"), found)


@contextmanager
def current_gpu_untouched():
    def state():
        allocations = torch.cuda.memory_stats(CURRENT).get("allocation.all.allocated")
        return torch.cuda.current_device(), allocations, torch.cuda.get_rng_state(CURRENT).tolist()

    before = state()
    yield
    assert state() == before


def leaves(device):
    tensors = zip("qkv", support.qkv(130, 130), strict=True)
    return {name: x.cpu().to(device).requires_grad_() for name, x in tensors} | {"causal": True}


def test_claim(kit, case):
    # Alike GPUs share their plans, so each GPU also meets what the other left there.
    kit.check_case(case, CURRENT)
    with current_gpu_untouched():
        kit.check_case(case, OTHER)
    with torch.cuda.device(OTHER):
        kit.check_case(case, CURRENT)


@every_backend
def test_a_repeated_call_takes_turns_between_gpus(backend):
    here, there = leaves(CURRENT), leaves(OTHER)
    for _ in range(3):
        check_call(**here, backend=backend)
        with current_gpu_untouched():
            check_call(**there, backend=backend)


@every_backend
def test_a_call_runs_on_the_stream_of_its_own_gpu(backend):
    arguments = leaves(OTHER) | {"backend": backend}
    run_call(arguments)
    late = torch.zeros_like(arguments["q"])
    torch.cuda.synchronize(OTHER)
    with torch.cuda.stream(torch.cuda.Stream(OTHER)), torch.no_grad():
        # A kernel on any other stream would read the queries before they are written.
        torch.cuda._sleep(100_000_000)
        late.copy_(arguments["q"])
        with torch.cuda.device(CURRENT):
            found = run_call(arguments | {"q": late})
    torch.cuda.synchronize(OTHER)
    check_results(found, arguments)


@every_backend
def test_threads_each_drive_a_gpu(backend):
    calls = [leaves(device) | {"backend": backend} for device in (CURRENT, OTHER) * 8]
    with ThreadPoolExecutor(4) as pool:
        for found, arguments in zip(pool.map(run_call, calls), calls, strict=True):
            check_results(found, arguments)


@every_backend
def test_a_compiled_call(backend):
    arguments = leaves(OTHER) | {"backend": backend}
    compiled = torch.compile(attnkit.attention, backend="aot_eager", fullgraph=True)
    out = compiled(**arguments)
    gradients = torch.autograd.grad(out, [arguments[name] for name in "qkv"], out.detach())
    found = dict(zip(("out", "d_q", "d_k", "d_v"), (out, *gradients), strict=True))
    check_results(found, arguments, out.detach())
    assert torch.cuda.current_device() == CURRENT.index


@every_backend
def test_tensors_on_two_gpus_are_an_error(backend):
    with pytest.raises(attnkit.InputError, match=r"k .*cuda:0.*cuda:1"):
        attnkit.attention(**leaves(OTHER) | {"k": leaves(CURRENT)["k"]}, backend=backend)
