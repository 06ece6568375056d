"""The four switches change the machine code that is launched, and not the result."""

import pytest
import torch

import attnkit
from attnkit.backends.cuda.runtime import Function
from attnkit.backends.hip import backend as hip
from attnkit.backends.hip.launch import Launcher
from attnkit.dispatch import first_use
from attnkit.dispatch.decision import decide
from attnkit.dispatch.planner import device_of
from attnkit.testing import check_call
from tests.dispatch.fixtures import problem

SWITCHES = {
    "prefetch": ("prefetch", True),
    "no-prefetch": ("prefetch", False),
    "blockm64": ("block_m", 64),
    "blockm128": ("block_m", 128),
}


def assert_each_switch_shows_at_the_launch(variables, launched, backend, shape, device):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, *shape, generator=generator).to(device, torch.bfloat16)
    code = {}
    for switch, (knob, value) in SWITCHES.items():
        variables(ATTNKIT_POLICY=switch)
        decision = attnkit.explain(q, k, v, causal=True)
        assert (decision.backend, decision.knobs[knob]) == (backend, value)
        check_call(q, k, v, causal=True)
        code[switch] = launched[-1]
        # The same knobs by argument launch the same code, so `explain` tells the truth.
        variables(ATTNKIT_POLICY="")
        launched.clear()
        attnkit.attention(q, k, v, causal=True, backend=backend, knobs=decision.knobs)
        assert launched[-1] == code[switch]
        launched.clear()
    assert code["prefetch"] != code["no-prefetch"]
    assert code["blockm64"] != code["blockm128"]


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128])
def test_on_hopper(variables, monkeypatch, warned, head_dim):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    launched, launch = [], Function.launch

    def spy(function, *arguments, **options):
        launch(function, *arguments, **options)
        launched.append(function._image)

    monkeypatch.setattr(Function, "launch", spy)
    shape = (2, 4, 1000, head_dim)
    assert_each_switch_shows_at_the_launch(variables, launched, "cuda", shape, "cuda")
    assert warned() == []


@pytest.fixture
def emulated(variables):
    variables(ATTNKIT_EMULATE="gfx942")
    device = device_of(torch.device("cpu"))
    if reason := hip.unavailable(device):
        pytest.skip(reason)
    return device


def test_on_the_emulator(emulated, variables, monkeypatch, warned):
    launched = []
    launch = Launcher.__call__

    def spy(launcher, *arguments):
        launch(launcher, *arguments)
        launched.append(launcher.code.assembly)

    monkeypatch.setattr(Launcher, "__call__", spy)
    monkeypatch.setattr(hip, "needs_first_use_check", lambda device: False)
    assert_each_switch_shows_at_the_launch(variables, launched, "hip", (1, 1, 70, 64), "cpu")
    assert warned() == []


def test_a_native_kernel_passes_its_first_use_check(emulated, variables, tmp_path):
    sizes = {"heads": 1, "kv_heads": 1, "head_dim": 64, "value_dim": 64}
    decision = decide(problem(["causal"], device=emulated, **sizes), "hip")
    kernel = hip.kernel(decision.problem, decision.knobs)
    variables(ATTNKIT_CACHE_DIR=tmp_path)
    first_use.check(hip, decision.problem, decision.knobs, kernel)
    assert len(list((tmp_path / "first-use").iterdir())) == 1
