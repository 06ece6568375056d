"""`pytest -p tests.cuda_backend.simulator.plugin` runs any tests as on a Hopper card.

With `--simulated-arch sm80` they run as on that chip.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from tests.cuda_backend.simulator import simulated


def pytest_addoption(parser):
    parser.addoption("--simulated-arch", default="sm90")


def pytest_configure(config):
    folder = TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    running = simulated(Path(folder.name), config.getoption("--simulated-arch"))
    running.__enter__()
    config.add_cleanup(lambda: running.__exit__(None, None, None))
