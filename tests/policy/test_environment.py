"""The variables."""

import logging

import pytest
import torch

import attnkit
from attnkit import NoBackendError, PolicyError
from attnkit.dispatch import planner
from attnkit.dispatch.decision import decide
from attnkit.dispatch.device import describe_device
from attnkit.dispatch.planner import device_of, plan_for
from attnkit.policy import environment
from attnkit.policy.environment import settings
from tests.dispatch.fixtures import Toy, problem

EVERY_OP = ("forward", "backward", "paged")


@pytest.mark.parametrize(
    ("name", "value", "knobs", "ops"),
    [
        ("ATTNKIT_BLOCK_M", " 064 ", {"block_m": 64}, EVERY_OP),
        ("ATTNKIT_PREFETCH", "Off", {"prefetch": False}, EVERY_OP),
        ("FLASH_ATTENTION_FWD_PREFETCH", "1", {"prefetch": True}, ("forward", "paged")),
        ("FLASH_ATTENTION_FWD_PREFETCH", "0", {"prefetch": False}, ("forward", "paged")),
        ("FLASH_ATTENTION_force_blockm64", "1", {"block_m": 64}, ("forward", "paged")),
        ("FLASH_ATTENTION_force_blockm128", "true", {"block_m": 128}, ("forward", "paged")),
        ("FLASH_ATTENTION_force_blockm128", "0", {}, ()),
        ("FLASH_ATTENTION_prefix_cache_force_use_128", "1", {"block_m": 128}, ("paged",)),
        ("ATTNKIT_BLOCK_M", "", {}, ()),
        ("ATTNKIT_POLICY", "prefetch, no-prefetch,", {"prefetch": True}, EVERY_OP),
    ],
)
def test_a_variable_requests_its_knob(toys, variables, name, value, knobs, ops):
    variables(**{name: value})
    for op in EVERY_OP:
        assert decide(problem(op=op)).requested == (knobs if op in ops else {})


def test_the_paged_switch_is_an_exception_to_the_general_one(toys, variables):
    variables(FLASH_ATTENTION_force_blockm64=1, FLASH_ATTENTION_prefix_cache_force_use_128=1)
    assert decide(problem()).knobs["block_m"] == 64
    paged = decide(problem(op="paged"))
    assert paged.knobs["block_m"] == 128
    assert paged.sources["block_m"] == "FLASH_ATTENTION_prefix_cache_force_use_128=1"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"ATTNKIT_POLICY": "prefech"}, "ATTNKIT_POLICY: .*Did you mean 'prefetch'"),
        ({"ATTNKIT_BACKEND": "tilde"}, "ATTNKIT_BACKEND: .*Did you mean 'tiled'"),
        ({"ATTNKIT_PREFETCH": "ture"}, "ATTNKIT_PREFETCH: .*Did you mean 'true'"),
        ({"ATTNKIT_BLOCK_M": "big"}, "ATTNKIT_BLOCK_M: 'big' is not a whole number"),
        ({"ATTNKIT_CHECK": "maybe"}, "ATTNKIT_CHECK"),
        ({"ATTNKIT_EMULATE": "cpu"}, "ATTNKIT_EMULATE: .*gfx942"),
        ({"ATTNKIT_EMULATE": "gfx9*"}, "ATTNKIT_EMULATE: .*gfx942"),
        (
            {"FLASH_ATTENTION_force_blockm64": 1, "FLASH_ATTENTION_force_blockm128": 1},
            "blockm64=1 and .*blockm128=1 contradict",
        ),
        ({"ATTNKIT_BLOCK_M": 128, "FLASH_ATTENTION_force_blockm64": 1}, "contradict"),
        ({"ATTNKIT_PREFETCH": 1, "FLASH_ATTENTION_FWD_PREFETCH": 0}, "contradict"),
    ],
)
def test_a_wrong_variable_fails_every_call(toys, monkeypatch, values, cause):
    with monkeypatch.context() as patch:
        for name, value in values.items():
            patch.setenv(name, str(value))
        patch.setattr(environment, "_current", None)
        for _ in range(2):
            with pytest.raises(PolicyError, match=cause):
                plan_for(problem())


def test_a_reload_that_fails_leaves_the_old_policy(toys, variables, write):
    variables(ATTNKIT_POLICY=write("- set: {block_m: 128}", "mine.yaml"))
    write("- set: {block_m: many}", "mine.yaml")
    with pytest.raises(PolicyError, match=r"mine\.yaml:3"):
        attnkit.reload_policy()
    assert plan_for(problem()).knobs["block_m"] == 128


def test_switches_that_agree_are_no_contradiction(toys, variables):
    variables(ATTNKIT_BLOCK_M=64, FLASH_ATTENTION_force_blockm64=1)
    assert decide(problem()).requested == {"block_m": 64}


def test_an_unknown_variable_gets_one_warning(toys, variables, warned):
    variables(ATTNKIT_POLCY="prefetch", ATTNKIT_EMPTY="")
    plan_for(problem())
    plan_for(problem(heads=16))
    (warning,) = warned()
    assert "'ATTNKIT_POLCY'. Did you mean 'ATTNKIT_POLICY'?" in warning


def test_the_environment_and_its_files_are_read_once(toys, variables, monkeypatch, write):
    variables(ATTNKIT_POLICY=write("- set: {block_m: 128}", "mine.yaml"))
    assert plan_for(problem()).knobs["block_m"] == 128
    write("- set: {block_m: 64}", "mine.yaml")
    monkeypatch.setenv("ATTNKIT_CHECK", "1")
    assert plan_for(problem(heads=16)).knobs["block_m"] == 128
    assert not settings().check
    attnkit.reload_policy()
    assert plan_for(problem()).knobs["block_m"] == 64
    assert settings().check


def test_the_backend_variable_binds_the_ops_that_the_backend_has(install, variables, write):
    dense = Toy("dense", ops=["forward"], capability={"features": ()})
    install(Toy("plain"), dense)
    variables(ATTNKIT_BACKEND="Dense")
    assert plan_for(problem()).backend == "dense"
    assert plan_for(problem(op="paged")).backend == "plain"
    with pytest.raises(NoBackendError, match="ATTNKIT_BACKEND=dense cannot run"):
        plan_for(problem(["causal"]))
    assert plan_for(problem(), "plain").backend == "plain"
    for stronger in ("- prefer: plain", "- avoid: dense"):
        with attnkit.use_policy(write(stronger)):
            assert plan_for(problem()).backend == "plain"


@pytest.mark.parametrize("name", ["ATTNKIT_LOG", "FLASH_ATTENTION_debug_env"])
def test_each_new_decision_is_logged_once(toys, variables, caplog, name):
    plan_for(problem())
    assert not caplog.records
    variables(**{name: 1})
    for heads in (8, 8, 16, 8):
        plan_for(problem(heads=heads, kv_heads=heads))
    assert [record.levelno for record in caplog.records] == [logging.INFO] * 2
    assert "heads 16" in caplog.messages[1]
    assert "plain" in caplog.messages[1]


def test_emulation_dispatches_cpu_tensors_as_on_that_chip(variables):
    assert device_of(torch.device("cpu")).arch == "cpu"
    variables(ATTNKIT_EMULATE="GFX942:xnack-")
    device = device_of(torch.device("cpu"))
    assert (device.arch, device.vendor, device.emulated) == ("gfx942", "amd", True)


def test_a_hopper_stands_in_for_a_smaller_nvidia_chip(variables, monkeypatch):
    cards = {"cuda:0": "sm90", "cuda:1": "sm86", "cpu": "cpu"}
    monkeypatch.setattr(planner, "probe_device", lambda at: describe_device(cards[str(at)], 114))
    variables(ATTNKIT_EMULATE="RTX4090")
    device = device_of(torch.device("cuda:0"))
    assert (device.arch, device.card, device.units) == ("sm89", "sm90", 114)
    assert (device.shared_memory, device.emulated) == (99 * 1024, False)
    assert device_of(torch.device("cpu")).arch == "cpu"
    with pytest.raises(PolicyError, match="sm86 cannot stand in for sm89"):
        device_of(torch.device("cuda:1"))
    variables(ATTNKIT_EMULATE="sm100")
    with pytest.raises(PolicyError, match="sm90 cannot stand in for sm100"):
        device_of(torch.device("cuda:0"))
