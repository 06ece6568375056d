import shutil

import pytest

from tests.cuda_backend.simulator import simulated


@pytest.fixture
def simulator(tmp_path_factory, arch):
    pytest.importorskip("cuda.bindings.nvrtc")
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    with simulated(tmp_path_factory.getbasetemp() / "simulated-kernels", arch) as running:
        yield running
