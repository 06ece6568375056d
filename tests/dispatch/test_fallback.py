"""What happens when a backend fails, and the first-use check."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import attnkit
from attnkit import CompileError, KernelError
from attnkit.dispatch import first_use
from attnkit.dispatch.decision import decide
from attnkit.dispatch.device import describe_device
from attnkit.dispatch.planner import device_of, plan_for
from attnkit.dispatch.trial import Mismatch, Trial
from attnkit.testing import check_call
from tests.dispatch.fixtures import Toy, problem, reference_kernel

CPU = torch.device("cpu")


def raising(error):
    def fail(*arguments):
        raise error

    return fail


def failing(when, error):
    build = raising(error) if when == "built" else lambda problem, knobs: raising(error)
    return Toy("faulty", build=build)


@pytest.mark.parametrize(
    ("when", "error"),
    [
        ("built", KernelError("ptxas said no")),
        ("built", ImportError("ptxas said no")),
        ("built", OSError("ptxas said no")),
        ("launched", CompileError("ptxas said no")),
    ],
)
def test_a_kernel_that_cannot_be_built_gives_way_with_one_warning(install, warned, when, error):
    faulty, _ = install(failing(when, error), Toy("next", last_resort=True))
    for heads in (8, 8, 16):
        assert plan_for(problem(heads=heads)).kernel(None) == ("next", {})
    assert faulty.built == 2
    (warning,) = warned()
    assert "from faulty to next" in warning
    assert "ptxas said no" in warning
    decision = decide(problem())
    assert decision.backend == plan_for(problem()).backend == "next"
    assert "ptxas said no" in decision.rejected["faulty"][0]
    with pytest.raises(type(error), match="ptxas said no"):
        plan_for(problem(), "faulty").kernel(None)
    attnkit.reload_policy()
    assert decide(problem()).backend == "faulty"


@pytest.mark.parametrize(
    ("when", "error"),
    [
        ("built", torch.OutOfMemoryError()),
        ("built", MemoryError()),
        ("launched", torch.OutOfMemoryError()),
        ("launched", KernelError("the launch failed")),
    ],
)
def test_running_out_of_memory_or_a_failed_launch_is_an_error(install, warned, when, error):
    install(failing(when, error), Toy("next"))
    for _ in range(2):
        with pytest.raises(type(error)):
            plan_for(problem()).kernel(None)
    assert warned() == []


def test_a_backend_that_failed_to_import_is_passed_over_with_one_warning(install, warned):
    install(Toy("next"), triton="failed to load: no libfoo")
    assert plan_for(problem(device=describe_device("cpu"))).backend == "next"
    assert warned() == []
    for heads in (8, 16):
        assert plan_for(problem(heads=heads)).backend == "next"
    (warning,) = warned()
    assert "triton" in warning
    assert "no libfoo" in warning


def test_a_descriptor_that_raises_is_a_reason(install):
    broken = Toy("one", unavailable=raising(OSError("no driver")))
    other = Toy("two")
    other.variants = raising(KeyError("no table"))
    install(broken, other, Toy("next"))
    decision = decide(problem())
    assert decision.backend == "next"
    assert "no driver" in decision.rejected["one"][0]
    assert "no table" in decision.rejected["two"][0]


def test_the_last_resort_on_a_gpu_is_warned_of_once_unless_asked_for(install, write, warned):
    install(Toy("fast", capability={"features": ()}), Toy("slow", last_resort=True))
    plan_for(problem(["sinks"], device=describe_device("cpu")))
    plan_for(problem(["sinks"]), "slow")
    plan_for(problem(["sinks"]), policy=write("- prefer: slow"))
    assert warned() == []
    for heads in (8, 16):
        assert plan_for(problem(["sinks"], heads=heads)).backend == "slow"
    (warning,) = warned()
    assert "fast: does not support attention sinks" in warning


@pytest.fixture
def untested(install, variables, tmp_path):
    """Installs a backend that asks for the first-use check. It spoils its output as told."""
    variables(ATTNKIT_CACHE_DIR=tmp_path)

    def make(spoil=lambda out: None):
        def build(problem, knobs):
            def kernel(call):
                toy.launches += 1
                out, lse = reference_kernel(problem)(call)
                spoil(out)
                return out, lse

            return kernel

        toy = Toy("new", ops=["forward"], build=build, launches=0)
        toy.needs_first_use_check = lambda device: True
        install(toy, keep=["reference"])
        return toy

    return make


def inputs():
    return torch.randn(3, 1, 2, 20, 16).unbind()


def test_a_right_kernel_is_checked_once_and_the_verdict_is_kept(untested, warned):
    toy, q = untested(), torch.ones(1, 2, 20, 16)
    state = torch.get_rng_state()
    for _ in range(3):
        attnkit.attention(q, q, q)
    assert toy.launches == 3 + 1
    assert torch.equal(torch.get_rng_state(), state)
    toy = untested()
    attnkit.attention(q, q, q)
    assert toy.launches == 1
    attnkit.attention(q, q, q, causal=True)
    assert toy.launches == 1 + 2
    assert warned() == []


SPOILS = {
    "scaled": lambda out: out.mul_(1.05),
    "last row": lambda out: out[-1, -1, -1].zero_(),
    "one nan": lambda out: out[0, 0, 5, 5].fill_(torch.nan),
    "crash": raising(RuntimeError("invalid instruction")),
}


@pytest.mark.parametrize("fault", SPOILS)
def test_a_wrong_kernel_never_reaches_the_user(untested, warned, fault):
    toy = untested(SPOILS[fault])
    for _ in range(2):
        check_call(*inputs(), causal=True)
    assert toy.launches == 1
    (warning,) = warned()
    assert "from new to reference" in warning
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"first-use check|invalid instruction"):
            attnkit.attention(*inputs(), causal=True, backend="new")


def test_the_check_is_hidden_from_the_callers_dispatch_mode(untested):
    toy, counts = untested(), []
    for _ in range(2):
        with FlopCounterMode(display=False) as mode:
            attnkit.attention(*inputs())
        counts.append(mode.get_total_flops())
    assert toy.launches == 3
    assert counts[0] == counts[1] > 0


def test_the_check_waits_for_the_end_of_a_graph_capture(untested, monkeypatch):
    toy = untested(SPOILS["scaled"])
    with monkeypatch.context() as patch:
        patch.setattr(first_use, "can_check_now", lambda device: False)
        attnkit.attention(*inputs())
    assert toy.launches == 1
    check_call(*inputs())
    assert toy.launches == 2


DENSE = ["causal", "window", "q_offset", "softcap", "alibi", "sinks", "lse", "dropout", "gqa"]
PAGED = ["causal", "window", "alibi", "sinks", "lse", "kv_starts", "qq_bias", "prefix_ranges"]
MLA = {"head_dim": 96, "value_dim": 64, "kv_heads": 1}
FP8 = "float8_e4m3fn"
PACKED = {"head_dim": 512, "value_dim": 512, "kv_heads": 1, "kv_dtype": FP8}
TRIALS = [
    ("forward", [*DENSE, "mask", "float_mask", "mask_scale"], {}),
    ("forward", ["varlen", "causal", "scales"], {"dtype": FP8, "kv_dtype": FP8}),
    ("backward", [*DENSE, "varlen", "grad"], {}),
    ("backward", ["mask", "padding_mask", "float_mask", "mask_grad", "grad"], {}),
    ("paged", PAGED, {}),
    ("paged", ["varlen", "lse", "scales"], {"kv_dtype": FP8}),
    ("mla_decode", ["causal", "lse", "split_rope"], MLA),
    ("paged", ["page_scales"], {"kv_dtype": "int8"}),
    ("mla_decode", ["varlen", "lse", "window", "sinks", "scales"], MLA | {"kv_dtype": FP8}),
    ("mla_decode", ["indices", "lse", "max_scores", "packed_584"], PACKED),
    ("append", ["keys_only", "packed_584"], PACKED | {"heads": 1}),
    ("merge", [], {}),
    ("append", ["rotary", "scales"], {"kv_dtype": FP8, "heads": 2}),
    ("mla_preprocess", ["int8_weights", "split_rope", "nz_cache"], MLA | {"kv_dtype": "int8"}),
]


@pytest.mark.parametrize(("op", "features", "changes"), TRIALS, ids=[row[0] for row in TRIALS])
def test_a_trial_tells_right_from_wrong_for_every_op(op, features, changes):
    sizes = {"heads": 4, "kv_heads": 2, "q_len": 9, "kv_len": 40, "head_dim": 16, "value_dim": 16}
    call = problem(features, op=op, device=device_of(CPU), page_size=4, **sizes | changes)
    trial, right = Trial(call, CPU), reference_kernel(call)
    trial.verify(right)

    def wrong(call):
        if op == "backward":
            return right(replace(call, d_out=call.d_out * 1.2))
        # A serving kernel that writes nothing must not pass on an earlier kernel's results.
        return right(replace(call, scale=call.scale * 1.5)) if op == "forward" else None

    with pytest.raises(Mismatch, match="is off by"):
        trial.verify(wrong)


def test_the_check_of_an_append_does_not_grow_with_the_cache(variables, tmp_path):
    variables(ATTNKIT_CACHE_DIR=str(tmp_path))
    pools = []

    def build(call, knobs):
        return lambda own: pools.append(own.k_pages.shape[:2]) or reference_kernel(call)(own)

    for page_size in (2**12, 2**13):
        call = problem(op="append", device=device_of(CPU), page_size=page_size)
        first_use.check(Toy("toy", build=build), call, {}, build(call, {}))
    assert pools == [(2, 256)]
