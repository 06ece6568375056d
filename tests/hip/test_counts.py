"""The table of counts in docs/backends.md is true, and the native kernel is no worse in it."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from tests.hip.counts import PAGE, TABLE, Counts, table


@pytest.fixture(scope="module")
def rows():
    command = [sys.executable, "-m", "tests.hip.counts", "--json"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.check_output(command, env=environment, cwd=PAGE.parents[1])
    return [Counts(**row) for row in json.loads(printed)]


def test_ours_are_no_worse_than_tritons(rows):
    assert [row.backend for row in rows] == ["hip", "triton"] * 6
    for ours, theirs in zip(rows[::2], rows[1::2], strict=True):
        assert ours.registers <= theirs.registers, (ours, theirs)
        assert ours.waves >= theirs.waves, (ours, theirs)
        assert ours.per_mfma <= theirs.per_mfma, (ours, theirs)
        assert ours.per_unit <= theirs.per_unit, (ours, theirs)
        assert ours.conflicts == 0, ours


def test_the_page_has_todays_table(rows):
    found = TABLE.search(PAGE.read_text("utf-8"))[0]
    assert found == table(rows), "run `python -m tests.hip.counts --write`"
