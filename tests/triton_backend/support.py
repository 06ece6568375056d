import os
import subprocess
import sys


def assert_survey_finds_nothing(module, check, request):
    """Runs a module that compiles kernels and prints their faults, away from the interpreter."""
    command = [sys.executable, "-m", module, check]
    command += ["--exhaustive"] * request.config.getoption("--exhaustive")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        command, env=environment, cwd=request.config.rootpath, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert not done.stdout, done.stdout
