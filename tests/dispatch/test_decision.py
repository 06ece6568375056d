"""Conditions, effects and the cascade."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from packaging.version import Version

import attnkit
from attnkit import InputError, NoBackendError, PolicyError
from attnkit.dispatch import facts
from attnkit.dispatch.decision import decide
from attnkit.dispatch.device import describe_device
from attnkit.dispatch.planner import plan_for
from tests.dispatch.fixtures import TILES, Toy, problem


@pytest.mark.parametrize(
    ("when", "matching", "other"),
    [
        ("op: [paged, mla_*]", {"op": "mla_decode"}, {}),
        ("vendor: nvidia", {"device": describe_device("sm75")}, {}),
        ("arch: gfx11*", {"device": describe_device("gfx1100:xnack-")}, {}),
        ("dtype: fp16", {"dtype": "float16", "kv_dtype": "float16"}, {}),
        ("kv_dtype: float8_*", {"kv_dtype": "float8_e5m2"}, {}),
        ("batch: {min: 3}", {"batch": 3}, {"batch": 2}),
        ("heads: {max: 8}", {"heads": 8}, {"heads": 9}),
        ("kv_heads: {below: 8}", {"kv_heads": 7}, {"kv_heads": 8}),
        ("q_len: {above: 64}", {"q_len": 65}, {"q_len": 64}),
        ("kv_len: [1, {min: 5, max: 6}]", {"kv_len": 6}, {"kv_len": 4}),
        ("head_dim: [64, 96]", {"head_dim": 96}, {"head_dim": 80}),
        ("value_dim: 64", {"value_dim": 64}, {"head_dim": 64}),
        ("page_size: 16", {"page_size": 16}, {}),
        ("alignment: {below: 16}", {"alignment": 0}, {}),
        ("tiles_per_unit: {max: 6.4}", {"q_len": 256}, {"q_len": 257}),
        ("tiles_per_unit: {below: 6.4}", {"q_len": 192}, {"q_len": 193}),
        ("has: [causal, mask]", {"has": ["causal", "mask", "lse"]}, {"has": ["causal"]}),
        ("lacks: [causal, mask]", {"has": ["lse"]}, {"has": ["mask"]}),
        ("exactly: causal", {"has": ["causal"]}, {"has": ["causal", "lse"]}),
        ("any: [batch: 1, {heads: 1, q_len: 1}]", {"heads": 1, "q_len": 1}, {"heads": 1}),
    ],
)
def test_a_condition_tells_two_calls_apart(toys, write, when, matching, other):
    policy = write(f"- {{when: {{{when}}}, set: {{kv_splits: 7}}}}")
    assert decide(problem(**matching), policy=policy).requested == {"kv_splits": 7}
    assert decide(problem(**other), policy=policy).requested == {}


@pytest.mark.parametrize(
    ("when", "matches"),
    [
        ("torch: 2.10", True),
        ("torch: 2.1", False),
        ("torch: 2", True),
        ("torch: [2.9, 2.10.1]", True),
        ("torch: '>=2.9,<2.10'", False),
        ("torch: '>=2.10.1'", True),
        ("triton: '>=0'", False),
    ],
)
def test_versions(toys, write, monkeypatch, when, matches):
    monkeypatch.setattr(facts, "library_versions", lambda: {"torch": Version("2.10.1")})
    policy = write(f"- {{when: {{{when}}}, prefer: tiled}}")
    assert (decide(problem(), policy=policy).backend == "tiled") == matches


def test_a_nightly_counts_as_its_release(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.11.0a0+git1234")
    assert facts.library_versions.__wrapped__()["torch"] == Version("2.11.0")


def test_the_layers_in_order(toys, variables, write):
    def height(**arguments):
        decision = decide(problem(device=describe_device("gfx928")), **arguments)
        return decision.requested["block_m"], decision.sources["block_m"]

    first, second, third, fourth, fifth = (write(f"- set: {{block_m: {n}}}") for n in range(1, 6))
    assert height()[1].startswith("policies/dcu.yaml:")
    variables(ATTNKIT_POLICY=f"{second},{first}")
    assert height() == (2, f"{second}:3")
    variables(ATTNKIT_BLOCK_M=9)
    assert height() == (9, "ATTNKIT_BLOCK_M=9")
    with attnkit.use_policy(third):
        assert height()[0] == 3
        with attnkit.use_policy(fourth):
            assert height()[0] == 4
            assert height(policy=fifth)[0] == 5
            assert height(policy=fifth, knobs={"block_m": 6}) == (6, "knobs=")
        assert height()[0] == 3
    assert height()[0] == 9


def test_each_knob_has_its_own_first_rule(toys, write):
    rules = """
        - {when: {has: mask}, set: {block_n: 32}}
        - {when: {backend: plain}, set: {block_n: 16}}
        - {set: {block_m: 128}}
        - {name: second, set: {block_m: 64, prefetch: false}, prefer: tiled}
        - {prefer: plain}
    """
    path = write(rules)
    decision = decide(problem(), policy=path)
    assert (decision.backend, decision.alternatives) == ("tiled", ["plain", "slow"])
    assert decision.requested == {"block_m": 128, "prefetch": False}
    assert decision.knobs == {"block_m": 128, "block_n": 64, "prefetch": False}
    second = f"{path}:6 (second)"
    assert decision.sources == {"backend": second, "block_m": f"{path}:5", "prefetch": second}
    assert all(source in str(decision) for source in decision.sources.values())


def test_weaker_knobs_give_way_to_the_nearest_that_exists(toys, write):
    policy = write("- {prefer: tiled, set: {block_n: 128, prefetch: true}}")
    assert decide(problem(), policy=policy).knobs == TILES[1]
    assert decide(problem(), policy=policy, knobs={"block_m": 256}).knobs == TILES[4]
    assert decide(problem(), policy=policy, knobs={"block_m": 120}).knobs == TILES[2]


def test_an_overruled_value_settles_what_the_request_leaves_open(install, write):
    install(Toy("one", [{"schedule": "tiles"}, {"schedule": "paired"}]))
    policy = write("- set: {schedule: paired}")
    assert decide(problem(), policy=policy, knobs={"schedule": "stream_k"}).knobs == {
        "schedule": "paired"
    }


def test_an_open_knob_takes_any_value(install):
    install(Toy("one", open_knobs=lambda problem: {"kv_splits": 0}))
    assert plan_for(problem()).knobs == {"kv_splits": 0}
    assert plan_for(problem(), knobs={"kv_splits": 37}).kernel(None) == ("one", {"kv_splits": 37})


def test_a_backend_that_honours_the_users_knob_goes_ahead(toys, warned):
    assert decide(problem()).backend == "plain"
    decision = decide(problem(), policy="blockm128")
    assert (decision.backend, decision.knobs["block_m"]) == ("tiled", 128)
    assert "ahead of plain" in decision.sources["backend"]
    plan_for(problem(), policy="blockm128")
    assert warned() == []


def test_the_defaults_knobs_move_no_backend_and_warn_nobody(toys, write, warned):
    call = problem(device=describe_device("gfx936"))
    for policy in (None, write("", head="extends: default\n")):
        assert decide(call, policy=policy).requested
        assert plan_for(call, policy=policy).backend == "plain"
    assert warned() == []


def test_a_knob_for_one_backend_does_not_promote_another(install, write):
    install(Toy("tiled", TILES), Toy("plain"))
    policy = write("- {when: {backend: tiled}, set: {block_m: 32}}")
    assert decide(problem(), policy=policy).backend == "tiled"


@pytest.mark.parametrize("why", ["order", "forced", "last resort"])
def test_a_knob_that_is_not_honoured_is_said_and_warned_of_once(install, write, warned, why):
    tiled = Toy("tiled", TILES, last_resort=why == "last resort")
    install(Toy("plain"), tiled)
    arguments = {"knobs": {"block_m": 64}}
    arguments |= {
        "order": {"policy": write("- prefer: plain")},
        "forced": {"backend": "plain"},
    }.get(why, {})
    assert "not honoured" in str(decide(problem(), **arguments))
    assert warned() == []
    for heads in (8, 8, 16):
        assert plan_for(problem(heads=heads), **arguments).kernel(None) == ("plain", {})
    (warning,) = warned()
    assert "cannot honour block_m=64 from knobs=" in warning


def test_each_pass_of_a_training_call_takes_its_own_knobs(install, warned):
    forward = Toy("forward", ops=["forward"], open_knobs=lambda problem: {"kv_splits": 0})
    install(forward, Toy("backward", [{"backward": "split"}], ops=["backward"]))
    knobs = {"backward": "split", "kv_splits": 2}
    assert plan_for(problem(), knobs=knobs).knobs == {"kv_splits": 2}
    assert plan_for(problem(op="backward"), knobs=knobs).knobs == {"backward": "split"}
    assert warned() == []
    plan_for(problem(op="backward"), knobs={"backward": "fused"})
    assert "backward uses split" in warned()[0]


def test_avoid_adds_up_and_yields_to_a_stronger_wish(toys, write):
    avoiding = write("- avoid: plain\n- prefer: [tiled, plain]\n- avoid: tiled")
    decision = decide(problem(), policy=avoiding)
    assert decision.backend == "slow"
    assert decision.rejected == {
        "plain": [f"avoided by {avoiding}:3"],
        "tiled": [f"avoided by {avoiding}:5"],
    }
    with attnkit.use_policy(avoiding):
        assert decide(problem(), policy=write("- prefer: tiled")).backend == "tiled"
        assert decide(problem(), backend="plain").backend == "plain"


def test_require_acts_as_the_argument_does(install, write):
    install(Toy("loose", capability={"features": ()}), Toy("exact", TILES))
    policy = write("- {when: {has: deterministic}, set: {block_m: 256}}\n- require: deterministic")
    decision = decide(problem(), policy=policy)
    assert (decision.backend, decision.knobs["block_m"]) == ("exact", 256)
    assert "(deterministic)" in decision.rejected["loose"][0]
    assert plan_for(problem(), policy=policy).features == {"deterministic"}
    assert plan_for(problem(), policy=policy, waived=("deterministic",)).backend == "loose"
    invariant = write("- require: batch_invariant")
    assert plan_for(problem(op="paged"), policy=invariant).features == {"batch_invariant"}
    assert plan_for(problem(), policy=invariant).features == set()


def test_deterministic_false_turns_down_the_policy():
    q = torch.zeros(1, 1, 4, 8)
    for deterministic, required in ((None, True), (False, False)):
        decision = attnkit.explain(q, q, q, deterministic=deterministic, policy="deterministic")
        assert ("deterministic" in decision.problem.features) == required


def test_batch_invariance_gets_one_kernel_for_every_batch(toys, write):
    rules = """
        - {when: {any: [batch: 1, tiles_per_unit: {below: 4}]}, set: {block_m: 64}}
        - set: {block_m: 128}
    """
    policy = write(rules)

    def heights(*features):
        calls = [problem(features, op="paged", batch=batch) for batch in (1, 64)]
        return [plan_for(call, policy=policy).knobs["block_m"] for call in calls]

    assert heights() == [64, 128]
    assert heights("batch_invariant") == [128, 128]


def test_all_the_reasons_of_every_backend_are_given(install):
    install(
        Toy("narrow", capability={"features": (), "head_dims": [(64, 64)]}),
        Toy("absent", unavailable=lambda device: "pip install it"),
        Toy("decoder", ops=["paged"]),
        Toy("cramped", variants=()),
    )
    decision = decide(problem(["causal"]), policy="blockm64")
    assert (decision.backend, decision.requested) == (None, {"block_m": 64})
    assert [len(reasons) for reasons in decision.rejected.values()] == [2, 1, 1, 1]
    with pytest.raises(NoBackendError) as error:
        plan_for(problem(["causal"]))
    assert error.value.rejected == decision.rejected
    for reason in ("head dims 64, not 128", "causal", "pip install it", "no forward", "fits"):
        assert reason in str(error.value)


def test_a_forced_backend_never_falls_back(install):
    install(Toy("narrow", capability={"features": ()}), Toy("wide"))
    with pytest.raises(NoBackendError, match=r"backend='narrow' cannot run .* These could: wide"):
        plan_for(problem(["mask"]), "narrow")


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"backend": "tilde"}, InputError, "Did you mean 'tiled'"),
        ({"backend": ["tiled"]}, InputError, "backend is"),
        ({"policy": {"version": 1}}, InputError, "policy is"),
        ({"policy": "prefech"}, PolicyError, "Did you mean 'prefetch'"),
        ({"knobs": "block_m=64"}, InputError, "knobs is"),
        ({"knobs": {"blockm": 64}}, PolicyError, "Did you mean 'block_m'"),
        ({"knobs": {"block_m": [64]}}, PolicyError, "not a whole number"),
        ({"knobs": {"block_m": True}}, PolicyError, "not a whole number"),
        ({"knobs": {"prefetch": None}}, PolicyError, "prefetch"),
    ],
)
def test_a_wrong_argument_is_named(toys, arguments, error, cause):
    with pytest.raises(error, match=cause):
        plan_for(problem(), **arguments)


def test_a_backend_adds_its_own_knob(install, write):
    knobs = {"flavour": attnkit.Knob(kind=str, help="", choices=("mild", "hot"))}
    install(Toy("one", [{"flavour": "mild"}, {"flavour": "hot"}], knobs=knobs))
    assert plan_for(problem(), policy=write("- set: {flavour: Hot}")).knobs == {"flavour": "hot"}
    with pytest.raises(PolicyError, match="Did you mean 'mild'"):
        attnkit.load_policy(write("- set: {flavour: wild}"))


def test_use_policy_is_local_to_the_thread_and_ends_with_its_block(toys):
    with pytest.raises(KeyError), attnkit.use_policy("blockm64"), ThreadPoolExecutor(1) as pool:  # noqa: PT012
        assert plan_for(problem()).backend == "tiled"
        assert pool.submit(plan_for, problem()).result().backend == "plain"
        raise KeyError
    assert plan_for(problem()).backend == "plain"


def test_use_policy_is_local_to_the_task(toys):
    async def height(policy):
        with attnkit.use_policy(policy):
            await asyncio.sleep(0)
            return plan_for(problem()).knobs["block_m"]

    async def both():
        return await asyncio.gather(height("blockm64"), height("blockm128"))

    assert asyncio.run(both()) == [64, 128]
