"""examples/train.py."""

import runpy
import sys
from pathlib import Path

import pytest

from tests.ops.support import ON_GPU

ROOT = Path(__file__).parents[2]


def test_the_loss_follows_that_of_plain_attention(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train.py", "--steps", "40"])
    runpy.run_path(str(ROOT / "examples" / "train.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    steps, ours, plain = ([float(cell) for cell in column] for column in zip(*rows, strict=True))
    assert steps[-1] == 40
    assert ours == pytest.approx(plain, abs=0.03 if ON_GPU else 0.001)
    assert ours[-1] < ours[0] - 0.5
