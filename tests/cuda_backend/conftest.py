import shutil

import pytest

import attnkit
from tests.cuda_backend.simulator import simulated
from tests.ops.support import ON_GPU, TARGET


@pytest.fixture
def simulator(tmp_path_factory, arch):
    pytest.importorskip("cuda.bindings.nvrtc")
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    with simulated(tmp_path_factory.getbasetemp() / "simulated-kernels", arch) as running:
        yield running


@pytest.fixture
def hopper(request):
    """The GPU if there is one, and otherwise the simulator."""
    if not ON_GPU:
        request.getfixturevalue("simulator")
    elif TARGET.arch != "sm90":
        pytest.skip("needs a Hopper")
    attnkit.reload_policy()


@pytest.fixture
def watch(monkeypatch):
    """`watch(owner, name)` is a list of all that this function returns from then on."""

    def start(owner, name):
        function, results = getattr(owner, name), []

        def watched(*args, **kwargs):
            results.append(function(*args, **kwargs))
            return results[-1]

        monkeypatch.setattr(owner, name, watched)
        return results

    return start
