"""With one NVIDIA GPU, runs the tests that need two in a process that sees it twice."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.ops.support import every_backend

HERE = Path(__file__).parent
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() > 1, reason="there is a real second GPU"),
    pytest.mark.skipif(not torch.version.cuda, reason="needs CUDA"),
]


@pytest.fixture(scope="module")
def preload(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    torch.cuda.init()
    loaded = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    needed = []
    for stem in ("libcuda.so", "libcudart.so"):
        # An empty library named after the real one's path makes the loader open that very file.
        real = next(path for path in sorted(loaded) if path.name.startswith(stem))
        needed.append(folder / stem)
        name = f"-Wl,-soname,{real}"
        subprocess.run(["cc", "-shared", name, "-xc", os.devnull, "-o", needed[-1]], check=True)
    library = folder / "two_contexts.so"
    link = ["-Wl,-soname,libcuda.so.1,--no-as-needed", *needed, "-o", library]
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "two_contexts.c", *link], check=True)
    return str(library)


@every_backend
def test_a_second_context_as_the_second_gpu(backend, preload, request):
    options = ["-p", "tests.second_gpu.plugin", "-k", backend, "-n4", "-q", "-rfEs"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", HERE / "test_calls.py", *options],
        env=os.environ | {"LD_PRELOAD": preload},
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    assert "needs two GPUs" not in run.stdout
