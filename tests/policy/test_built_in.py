"""The policies that ship, and the JSON Schema."""

import csv
import json
from pathlib import Path

import jsonschema
import pytest
import yaml

import attnkit
from attnkit.dispatch import layers
from attnkit.dispatch.decision import decide, decide_by
from attnkit.dispatch.device import describe_device
from attnkit.policy.json_schema import json_schema
from attnkit.policy.library import built_in_names, locate
from attnkit.policy.reader import read_policy
from attnkit.policy.review import review
from tests.dispatch.fixtures import problem

DATA = Path(__file__).parent / "data"
DOCS = Path(__file__).parents[2] / "docs"
with open(DATA / "dcu-dispatch.csv", newline="") as table:
    ROWS = list(csv.DictReader(table))


@pytest.mark.parametrize("arch", ["gfx928", "gfx936", "gfx938"])
def test_every_row_of_the_dcu_table(arch):
    rows = [row for row in ROWS if row["arch"] == arch]
    assert len(rows) > 50
    for row in rows:
        sizes = ("batch", "heads", "q_len", "kv_len", "head_dim", "value_dim")
        call = problem(
            row["has"].split(),
            device=describe_device(arch, int(row["units"])),
            page_size=16 * (row["op"] != "forward"),
            **{name: row[name] for name in ("op", "dtype", "kv_dtype")},
            **{name: int(row[name]) for name in sizes},
        )
        expected = {name: row[name] for name in ("block_m", "block_n", "prefetch") if row[name]}
        alone = decide_by(attnkit.load_policy("dcu").rules, call).requested
        assert {name: str(value) for name, value in alone.items()} == expected, row
        assert alone.items() <= decide(call).requested.items(), row


@pytest.mark.parametrize(
    ("arch", "dtype", "head_dim", "q_len", "batch", "block_m"),
    [
        ("gfx936", "bfloat16", 256, 4096, 20, 128),
        ("gfx936", "bfloat16", 256, 64, 200, 64),
        ("gfx936", "bfloat16", 256, 65, 1, 64),
        ("gfx938", "float8_e4m3fn", 256, 63, 1, 64),
        ("gfx938", "float8_e4m3fn", 256, 64, 1, 128),
    ],
)
def test_fp8_pages_on_dcus(arch, dtype, head_dim, q_len, batch, block_m):
    sizes = {"head_dim": head_dim, "value_dim": head_dim, "q_len": q_len, "batch": batch}
    types = {"dtype": dtype, "kv_dtype": "float8_e4m3fn"}
    call = problem(op="paged", device=describe_device(arch), page_size=16, **sizes, **types)
    requested = decide(call).requested
    assert (requested["block_m"], requested["block_n"], requested["prefetch"]) == (
        block_m,
        64,
        True,
    )


def test_on_a_dcu_hip_is_first():
    decision = decide(problem(device=describe_device("gfx936")))
    assert decision.backend == "hip"


@pytest.mark.parametrize(
    ("arch", "file", "plain", "masked"),
    [
        ("cpu", "cpu", "sdpa", "sdpa"),
        ("gfx90a", "gfx90a", "hip", "hip"),
        ("gfx942", "gfx942", "hip", "hip"),
        ("gfx950", "gfx950", "hip", "hip"),
        ("gfx1100", "rdna", "sdpa", "sdpa"),
        ("sm80", "sm80", "cuda", "cuda"),
        ("sm86", "sm86", "cuda", "cuda"),
        ("sm89", "sm86", "cuda", "cuda"),
        ("sm90", "sm90", "cuda", "cuda"),
        ("sm100", "sm100", "sdpa", "sdpa"),
    ],
)
def test_each_chip_has_its_defaults(arch, file, plain, masked):
    for features, expected in (([], plain), (["mask"], masked)):
        decision = decide(problem(features, device=describe_device(arch), q_len=4096, kv_len=4096))
        assert decision.backend == expected
        assert f"policies/{file}.yaml" in decision.sources["backend"]


@pytest.mark.parametrize("name", built_in_names())
def test_a_built_in_policy_passes_the_checks_that_a_users_would(name):
    vocabulary, data = layers.library().vocabulary, locate(name).read_bytes()
    read_policy(data, name, vocabulary, lenient=False)
    assert review(attnkit.load_policy(name).rules, vocabulary) == []
    jsonschema.Draft202012Validator(json_schema(vocabulary)).validate(yaml.safe_load(data))


@pytest.mark.parametrize("policy", [None, "blockm64", "prefetch", "deterministic"])
def test_a_cpu_never_gets_the_interpreter_unasked(policy, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    call = problem(["softcap"], device=describe_device("cpu"))
    assert decide(call, policy=policy).backend == "reference"
    assert decide(call, backend="triton", policy=policy).backend == "triton"


def test_the_switches_speak_of_their_ops(toys):
    for op in ("forward", "backward", "paged", "mla_decode"):
        for height in (64, 128):
            requested = decide(problem(op=op), policy=f"blockm{height}").requested
            assert requested == ({"block_m": height} if op in ("forward", "paged") else {})
        assert decide(problem(op=op), policy="prefetch").requested == {"prefetch": True}
        assert decide(problem(op=op), policy="no-prefetch").requested == {"prefetch": False}


def test_the_json_schema_takes_the_whole_language_and_refuses_mistakes():
    schema = json_schema(layers.library().vocabulary)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    text = (DATA / "version-1.yaml").read_text()
    validator.validate(yaml.safe_load(text))
    for old, new in [
        ("head_dim", "headdim"),
        ("[hip,", "[hop,"),
        ("block_m: 64", "block_m: many"),
        ("max: 64", "most: 64"),
        ("window", "windows"),
        ("gfx936", "mi300"),
        ("version: 1\n", "version: 2\n"),
    ]:
        assert not validator.is_valid(yaml.safe_load(text.replace(old, new))), new


def test_the_stored_json_schema_is_current():
    stored = json.loads((DOCS / "policy.schema.json").read_text())
    fix = "run: attnkit policy schema > docs/policy.schema.json"
    assert stored == json_schema(layers.library().vocabulary), fix
