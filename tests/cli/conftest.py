import json
from typing import NamedTuple

import pytest

from attnkit.cli import main
from tests.dispatch.fixtures import install, toys, variables, warned, write  # noqa: F401


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def command(capsys):
    """Runs `attnkit` in this process. `line` is split at spaces; further arguments are not."""

    def run(line, *arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *map(str, arguments)])
        return Run(stop.value.code, *capsys.readouterr())

    return run
