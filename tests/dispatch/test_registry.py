"""Finding backends, and adding one's own."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import attnkit
from attnkit import InputError
from attnkit.dispatch import registry
from attnkit.dispatch.planner import plan_for
from tests.dispatch.fixtures import Toy, problem

EXAMPLE = Path(__file__).parents[2] / "examples" / "third_party_backend"
USER = """
import json, torch, attnkit
from attnkit.cli import main
q = torch.randn(1, 2, 100, 16)
decision = attnkit.explain(q, q, q, causal=True, knobs={"block_m": 64})
declined = attnkit.explain(q, q, q, softcap=5.0).rejected["chunked"]
print(json.dumps([decision.backend, decision.knobs, declined]), flush=True)
main(["selftest", "--backend", "chunked"])
"""


def test_the_built_in_backends_all_load():
    listed = {backend.name: backend for backend in attnkit.list_backends("cpu")}
    assert listed.keys() >= {"cuda", "hip", "reference", "sdpa", "triton"}
    assert all(backend.capabilities for backend in listed.values())
    assert (listed["reference"].available, listed["reference"].reason) == (True, None)
    assert not listed["cuda"].available
    assert "sm90" in listed["cuda"].reason
    with pytest.raises(InputError, match="device is 'abacus'"):
        attnkit.list_backends("abacus")


def test_the_example_installs_and_is_found_through_its_entry_point(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True)
    path = os.pathsep.join([str(site), str(EXAMPLE.parents[1])])
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, "-c", USER], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    first, *report = run.stdout.splitlines()
    assert json.loads(first) == ["chunked", {"block_m": 64}, ["does not support softcap (softcap)"]]
    assert any(line.split()[:3] == ["chunked", "forward", "passed"] for line in report)


FUTURE = Toy("future", protocol=99)
MISNAMED = Toy("other")


def test_a_broken_entry_point_is_listed_and_never_fatal(monkeypatch, warned):
    targets = {
        "missing": "no_such_module:backend",
        "number": "math:pi",
        "future": f"{__name__}:FUTURE",
        "misnamed": f"{__name__}:MISNAMED",
        "reference": "math:pi",
    }
    entries = [
        metadata.EntryPoint(name, value, "attnkit.backends") for name, value in targets.items()
    ]
    monkeypatch.setattr(metadata, "entry_points", lambda group: entries)
    found = registry._discovered.__wrapped__()
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_discovered", lambda: found)
        listed = {backend.name: backend for backend in attnkit.list_backends("cpu")}
    assert "no_such_module" in listed["missing"].reason
    assert "attnkit.Backend" in listed["number"].reason
    assert "upgrade attnkit" in listed["future"].reason
    assert "calls itself 'other'" in listed["misnamed"].reason
    assert listed["reference"].available
    assert "already named reference" in warned()[0]


def test_registering_takes_effect_at_once_and_can_be_undone(install):
    install(Toy("slow", last_resort=True))
    assert plan_for(problem()).backend == "slow"
    attnkit.register_backend(Toy("mine"))
    try:
        assert plan_for(problem()).backend == "mine"
        with pytest.raises(InputError, match="replace=True"):
            attnkit.register_backend(Toy("mine"))
        attnkit.register_backend(Toy("mine", [{"block_m": 8}]), replace=True)
        assert plan_for(problem()).knobs == {"block_m": 8}
    finally:
        attnkit.unregister_backend("mine")
    assert plan_for(problem()).backend == "slow"
    with pytest.raises(InputError, match="no such backend"):
        attnkit.unregister_backend("slow")


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        ("triton", "instance of attnkit.Backend"),
        (Toy("My Kernel"), "backend.name"),
        (Toy("mine", capabilities=["forward"]), "backend.capabilities"),
        (Toy("mine", knobs={"warps": int}), "backend.knobs"),
    ],
)
def test_a_malformed_backend_is_refused(backend, cause):
    with pytest.raises(InputError, match=cause):
        attnkit.register_backend(backend)
