import json
import subprocess
import sys

from attnkit.bench import supervisor
from attnkit.bench.request import Request
from tests.bench import faulty


def bench(*arguments):
    command = [sys.executable, "-m", "attnkit", "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_it_writes_json_markdown_and_a_plot(tmp_path):
    done = bench("cpu", "first-call", "--tiny", "--json", "--rounds", 1, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found == json.loads((tmp_path / "bench.json").read_text())
    cpu, first_call = found["groups"]
    assert cpu["rows"][0]["ratio"] > 0
    assert all(row["outcomes"]["attnkit"]["value"] > 0 for row in first_call["rows"])
    assert "cpu.2" in done.stderr
    assert "### CPU" in (tmp_path / "bench.md").read_text()
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_bad_input_exits_2_without_a_traceback():
    done = bench("[red]nothing")
    assert done.returncode == 2
    assert "group is '[red]nothing'" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_crash_and_a_hang_cost_only_their_contestants():
    contestants = "reference", "crashing", "hanging", "torch"
    request = Request(selectors=("cpu.1", "cpu.2"), contestants=contestants, tiny=True, rounds=1)
    results = supervisor.run(request, timeout=10, serve=faulty.serve)
    assert [row.name for row in results.rows] == ["cpu.1", "cpu.2"]
    for row in results.rows:
        assert row.ratio("reference", "torch") > 0
        assert "status 7" in row.outcomes["crashing"].note
        assert "no answer in 10 s" in row.outcomes["hanging"].note


def test_warming_shares_the_rows_and_times_nothing():
    request = Request(selectors=("cpu.1", "cpu.2"), tiny=True, warm=True)
    rows = supervisor.run(request, jobs=2).rows
    assert sorted(row.name for row in rows) == ["cpu.1", "cpu.2"]
    for outcome in (outcome for row in rows for outcome in row.outcomes.values()):
        assert (outcome.status, outcome.seconds) == ("ok", None)
