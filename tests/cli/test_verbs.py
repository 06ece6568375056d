"""Every verb but `bench` and `tune`."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import pytest
import torch
import yaml

import attnkit
from attnkit.dispatch import registry
from attnkit.dispatch.device import describe_device
from attnkit.dispatch.planner import device_of
from attnkit.dispatch.problem import OPS
from attnkit.dispatch.shapes import make_problem
from attnkit.policy import environment
from attnkit.policy.writer import rule_as_data
from attnkit.testing import Case, Shape, check_case
from attnkit.testing.schedule import compile_case, compilers, when_ready
from tests.dispatch.fixtures import Toy, problem, reference_kernel

ROOT = Path(__file__).parents[2]
HELP = """
import runpy, sys
for words in ([], ["explain"], ["policy", "check"], ["tune"], ["selftest"], ["bench"]):
    sys.argv[1:] = [*words, "--help"]
    try:
        runpy.run_module("attnkit", run_name="__main__")
    except SystemExit as stop:
        assert stop.code == 0
assert "torch" not in sys.modules
"""


def test_help_does_not_import_torch():
    run = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True, cwd=ROOT)
    assert run.returncode == 0, run.stderr
    for verb in ("demo", "backends", "explain", "policy", "selftest", "bench", "tune"):
        assert f"\n  {verb} " in run.stdout


def test_demo(command):
    result = command("demo --json").json
    assert result["backend"] != "reference"
    assert 0 < result["error"]["attnkit"] < 5e-3
    assert min(result["seconds"].values()) > 0


def test_demo_fails_on_a_wrong_result(command, install):
    install(
        Toy("wrong", build=lambda problem, knobs: lambda call: (call.new_output().zero_(), None))
    )
    run = command("demo")
    assert run.status == 1
    assert "wrong is wrong here" in run.err


def test_backends(command):
    listed = {backend["name"]: backend for backend in command("backends --arch sm90 --json").json}
    assert listed["cuda"]["available"]
    assert "AMD" in listed["hip"]["reason"]
    assert listed["reference"]["capabilities"].keys() == set(OPS)
    forward = listed["cuda"]["capabilities"]["forward"]
    assert "causal" in forward["features"]
    assert forward["sizes"]["head_dim"].keys() == {"min", "max", "step"}
    lines = [line.split() for line in command("backends --arch cpu").out.splitlines()]
    assert ["cuda", "no"] in [line[:2] for line in lines]


def test_backends_lists_only_what_runs_on_the_chip(command):
    _, takes, exceptions = command("backends --arch V100").out.split("\n\nbackend")[1:]
    listed = {tuple(line.split()[:2]) for line in takes.splitlines()[1:]}
    expected = {("sdpa", "forward"), ("sdpa", "backward"), *(("reference", op) for op in OPS)}
    assert listed == expected
    assert "bfloat16 from sm80" in exceptions
    assert "on a CPU" not in exceptions


def test_the_docs_support_table_is_current(command):
    table = command("backends --markdown").out
    fix = "put the output of `attnkit backends --markdown` in docs/backends.md"
    assert f"-->\n{table}<!--" in (ROOT / "docs" / "backends.md").read_text(), fix


def test_explain_for_an_absent_device(command):
    line = (
        "explain --arch gfx936 --units 80 --op forward --batch 2 --heads 32 --kv-heads 8 "
        "--q-len 4096 --kv-len 4096 --head-dim 128 --value-dim 128 --dtype bfloat16 "
        "--kv-dtype bfloat16 --has causal,dropout"
    )
    decision = command(f"{line} --json").json
    assert decision.keys() >= {"backend", "requested", "knobs", "rejected", "sources"}
    assert decision["backend"] == "hip"
    assert decision["requested"].items() >= dict(block_m=128, block_n=64, prefetch=True).items()  # noqa: C408
    assert decision["sources"]["block_m"].startswith("policies/dcu.yaml:")
    assert "cuda" in decision["rejected"]
    assert command(f"{line} --units 2000 --json").json["requested"]["block_m"] == 64
    assert command(f"{line} --policy blockm64 --json").json["knobs"]["block_m"] == 64
    assert command(f"{line} --knob block_m=32 --json").json["sources"]["block_m"] == "knobs="
    text = command(line).out
    assert all(source in text for source in decision["sources"].values())
    assert text.isascii()
    assert "\x1b" not in text


def test_a_backend_that_cannot_run_on_the_device_gets_one_line_with_that_reason(command):
    line = "explain --arch sm75 --dtype float64 --has softcap"
    rejected = command(f"{line} --json").json["rejected"]
    assert len(rejected["hip"]) > 1
    assert len(rejected["sdpa"]) > 1
    verdicts = command(line).out.split("verdict\n")[1].splitlines()
    assert sorted(verdict.split()[0] for verdict in verdicts) == sorted(rejected)
    said = dict(verdict.split(maxsplit=1) for verdict in verdicts)
    assert said["hip"] == rejected["hip"][0]
    assert said["sdpa"] == "; ".join(rejected["sdpa"])


@pytest.mark.parametrize("op", OPS)
def test_explain_has_defaults_for_every_op(command, op):
    assert command(f"explain --arch sm80 --op {op} --json").json["backend"] in (
        "cuda",
        "triton",
        "sdpa",
    )


def test_typed_sizes_make_the_problem_that_the_call_would():
    q, k, v = (torch.zeros(2, *shape) for shape in ((4, 5, 6), (2, 9, 6), (2, 9, 4)))
    called = attnkit.explain(q, k, v, torch.zeros(9), causal=True).problem
    sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "q_len": 5, "kv_len": 9, "head_dim": 6}
    features = ["causal", "padding_mask", "float_mask"]
    device = device_of(q.device)
    typed = make_problem(
        device, op="forward", dtype="fp32", value_dim=4, features=features, **sizes
    )
    assert typed == called


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("explain --arch hopper", "unknown architecture"),
        ("explain --arch gfx9*", "not a glob"),
        ("explain --has casual", "Did you mean 'causal'"),
        ("explain --op decode", "Did you mean 'mla_decode'"),
        ("explain --dtype float8_*", "unknown dtype"),
        ("explain --kv-heads 5", "must divide"),
        ("explain --batch 0", "--batch"),
        ("explain --units many", "--units"),
        ("explain --knob block_m", "NAME=VALUE"),
        ("explain --knob prefetch=7", "prefetch"),
        ("explain --backend cudnn", "Did you mean 'cuda'"),
        ("explain --policy gone.yaml --json", "no policy file"),
        ("policy check gone.yaml", "no policy file"),
        ("policy show defualt", "Did you mean 'default'"),
        ("selftest --backend cudnn", "Did you mean 'cuda'"),
        ("selftest --backend sdpa --op append", "nothing was tested"),
        ("sefltest", "No such command"),
    ],
)
def test_bad_input_exits_2_with_a_message(command, line, cause):
    run = command(line)
    assert (run.status, run.out) == (2, "")
    assert cause in run.err


@pytest.mark.parametrize("verb", ["demo", "backends", "explain", "selftest"])
def test_a_wrong_variable_is_bad_input(command, monkeypatch, verb):
    with monkeypatch.context() as patch:
        patch.setenv("ATTNKIT_PREFETCH", "maybe")
        patch.setattr(environment, "_current", None)
        run = command(verb)
    assert run.status == 2
    assert "ATTNKIT_PREFETCH" in run.err


def test_policy_check(command, write):
    path = write(
        "- prefer: sdpa\n- {when: {batch: {min: 9, max: 1}}, avoid: hip}", head="extends: default\n"
    )
    run = command("policy check", path)
    assert run.status == 0
    assert run.out.splitlines()[:-1] == [f"{path}:5: can never match: no batch is in the range"]
    (warning,) = command("policy check --json", path).json["warnings"]
    assert (warning["file"], warning["line"]) == (path, 5)
    run = command("policy check", path := write("- prefer: spda"))
    assert run.status == 2
    assert f"{path}:3: " in run.err


def test_policy_list_and_show(command, tmp_path):
    names = {entry["name"] for entry in command("policy list --json").json}
    assert names >= {"default", "dcu", "prefetch", "no-prefetch", "deterministic", "reference"}
    assert "blockm64" in command("policy list").out
    copy = tmp_path / "copy.yaml"
    copy.write_text(command("policy show dcu").out)
    expected = [rule_as_data(rule) for rule in attnkit.load_policy("dcu").rules]
    assert [rule_as_data(rule) for rule in attnkit.load_policy(copy).rules] == expected
    assert len(list(yaml.safe_load_all(command("policy show default").out))) > 10
    shown = command("policy show dcu --json").json["rules"]
    assert [rule.pop("source").split(":")[0] for rule in shown] == ["policies/dcu.yaml"] * len(
        shown
    )
    copy.write_text(json.dumps({"version": 1, "rules": shown}))
    assert [rule_as_data(rule) for rule in attnkit.load_policy(copy).rules] == expected


@pytest.mark.parametrize("terminal", [False, True])
def test_users_text_stays_text(command, write, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("COLUMNS", "300")
    path = write('- {name: "[/red] :smile: \\e[2J", prefer: sdpa}', "[bold]\x1b[2J.yaml")
    for line in ("explain --arch cpu --policy", "policy show", "policy check"):
        run = command(line, path)
        assert run.status == 0
        assert "\x1b[2J" not in run.out
    text = command("explain --arch cpu --policy", path).out
    assert "[bold]" in text
    assert "[/red] :smile:" in text
    assert ("─" in text) == terminal


def test_selftest_covers_every_op(command):
    run = command("selftest --backend reference --cases 1 --json")
    assert (run.status, run.json["passed"]) == (0, True)
    assert [(r["op"], r["passed"]) for r in run.json["results"]] == [(op, 1) for op in OPS]
    assert run.json["machine"]["torch"] == torch.__version__


@pytest.mark.parametrize("option", ["", "--all", "--backend toy"])
def test_selftest_stops_on_time_by_default_once_each_op_has_had_a_case(
    command, install, monkeypatch, option
):
    monkeypatch.setattr(import_module("attnkit.cli.selftest"), "_SECONDS", 0)
    limits = {"dtypes": ["float32"], "features": ("grad",), "head_dims": [(8, 8), (16, 16)]}
    right = registry.backends()["reference"].kernel
    install(Toy("toy", ops=["forward", "backward"], capability=limits, build=right))
    run = command(f"selftest {option} --json")
    assert run.status == 0, run
    assert [result["op"] for result in run.json["results"]] == ["forward", "backward"]
    for result in run.json["results"]:
        assert result["generated"] > 1
        assert result["passed"] == (result["generated"] if option else 1)


def test_a_case_that_is_slow_to_compile_holds_up_no_other():
    slow, *quick = (Case(seed=seed) for seed in range(3))
    compiled = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        cases = when_ready([[slow], quick], lambda case: case != slow or compiled.wait(60), pool)
        assert [next(cases), next(cases)] == quick
        compiled.set()
        assert list(cases) == [slow]


def test_compilers_fill_the_disk_cache_and_stop_when_left(variables, tmp_path):
    variables(ATTNKIT_CACHE_DIR=str(tmp_path))
    pytest.importorskip("cuda.bindings")
    case = Case(backend="cuda", shapes=(Shape(1, 70, 90),))
    with compilers() as pool:
        pool.submit(compile_case, case, describe_device("sm90", present=True)).result()
        endless = pool.submit(time.sleep, 3600)
    assert list((tmp_path / "cuda").iterdir())
    assert isinstance(endless.exception(), BrokenExecutor)


def test_compilers_do_not_outlive_a_parent_that_is_killed():
    program = (
        "import os, attnkit.testing.schedule as schedule\n"
        "with schedule.compilers() as pool:\n"
        "    print(pool.submit(os.getppid).result() == os.getpid(), flush=True)\n"
        "    os._exit(0)"
    )
    # A worker that lived on would keep the pipe open.
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert run.stdout.strip() == b"True"


def test_selftest_checks_a_registered_backend_beside_a_gpu(command, install, variables):
    variables(ATTNKIT_EMULATE="gfx942")
    install(Toy("toy", build=registry.backends()["reference"].kernel))
    run = command("selftest --backend toy --op forward --cases 1")
    assert ["toy", "forward", "passed", "1/1"] in [
        line.split()[:4] for line in run.out.splitlines()
    ]


def test_a_compiled_case_runs_the_kernels_that_were_built_for_it(install):
    toy = Toy("toy", build=registry.backends()["reference"].kernel, compiles=True)
    install(toy)
    case = Case(backend="toy", op="backward", dtype="float32", shapes=(Shape(1, 7, 9),))
    compile_case(case, device_of(torch.device("cpu")))
    assert toy.built == 2
    check_case(case, torch.device("cpu"))
    assert toy.built == 2


def test_selftest_on_the_emulator(command, variables):
    pytest.importorskip("ziglang")
    variables(ATTNKIT_EMULATE="gfx942")
    run = command("selftest --backend hip,cuda --op forward --cases 1")
    assert run.status == 0, run
    assert ["hip", "forward", "passed", "1/1"] in [
        line.split()[:4] for line in run.out.splitlines()
    ]
    assert "gfx942 emulated" in run.out
    assert "cuda was not tested" in run.out


def test_selftest_reports_a_wrong_backend(command, install):
    right = reference_kernel(problem())

    def kernel(call):
        out, lse = right(call)
        return out * 1.001, lse

    limits = {"dtypes": ["float32"], "features": ()}
    install(Toy("sloppy", ops=["forward"], capability=limits, build=lambda problem, knobs: kernel))
    run = command("selftest --cases 2")
    assert run.status == 1
    assert "FAILED" in run.out
    assert "sloppy-forward-float32" in run.out


def test_policy_check_points_out_a_thousands_separator(command, write):
    run = command("policy check", write("- {when: {kv_len: [1,024]}, prefer: sdpa}"))
    assert run.status == 0
    assert ":3: '1,024' is read as 2 numbers. If one number is meant, write 1024" in run.out
    assert "idle" not in run.out
