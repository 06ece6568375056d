"""compute-sanitizer finds no bad access and no race on ragged sizes."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.cuda_backend.ragged import PARTS
from tests.ops.support import BACKENDS


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool, backend, part):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    if backend not in BACKENDS:
        pytest.skip(f"{backend} does not run on this GPU")
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--print-limit=3"]
    # torch's own kernels are not ours to judge, and would take most of the time.
    command += ["--kernel-name-exclude=kns=at6native"] * (tool == "racecheck")
    command += ["--report-api-errors=no", sys.executable, "-m", "tests.cuda_backend.ragged"]
    run = subprocess.run(
        [*command, backend, str(part)],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "ran " in run.stdout
    assert re.search(r"SUMMARY: (0 errors|0 hazards displayed)", run.stdout)
