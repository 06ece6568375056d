"""A cached decision equals a fresh one, and the cache is both hit and bounded."""

import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import attnkit
from attnkit import Exclusion
from attnkit.dispatch import layers, plan, planner, registry
from attnkit.dispatch.decision import decide
from attnkit.dispatch.device import describe_device
from attnkit.dispatch.planner import plan_for
from attnkit.policy.cascade import thresholds
from tests.dispatch.fixtures import TILES, Toy, problem

EDGES = (2, 16, 64, 100, 512)


def near(rng, edges):
    return max(1, int(rng.choice(edges)) + rng.choice((-1, 0, 1)))


def random_rules(rng):
    def condition(depth=0):
        bound = rng.choice(("min", "max", "above", "below"))
        return rng.choice(
            [
                f"{rng.choice(('batch', 'q_len', 'kv_len'))}: {{{bound}: {rng.choice(EDGES)}}}",
                f"{rng.choice(('batch', 'q_len', 'kv_len'))}: [{rng.choice(EDGES)}, 63]",
                f"tiles_per_unit: {{{bound}: {rng.choice((1.6, 3.2, 12.8))}}}",
                f"{rng.choice(('has', 'lacks'))}: {rng.choice(('causal', 'deterministic'))}",
                "head_dim: 64",
                *([] if depth else [f"any: [{{{condition(1)}}}, {{{condition(1)}}}]"] * 2),
            ]
        )

    effects = ["prefer: tiled", "prefer: [short, plain]", "avoid: short", "require: deterministic"]
    effects += ["set: {block_m: 128}", "set: {block_m: 256}", "set: {prefetch: false}"]
    return "\n".join(f"- {{when: {{{condition()}}}, {rng.choice(effects)}}}" for _ in range(6))


def assert_cached_equals_fresh(call, **arguments):
    fresh, cached = decide(call, **arguments), plan_for(call, **arguments)
    assert (cached.backend, cached.knobs) == (fresh.backend, fresh.knobs), str(fresh)
    assert cached.features == fresh.problem.features
    return cached.backend, tuple(cached.knobs.items())


@pytest.fixture
def slow_paths(monkeypatch):
    taken = []
    decide_by = plan.decide_by
    monkeypatch.setattr(plan, "decide_by", lambda *a: taken.append(a) or decide_by(*a))
    return taken


def test_cached_equals_fresh_across_thresholds_and_policy_changes(
    install, variables, write, slow_paths
):
    gap = Exclusion(reason="a gap", has=["causal"], sizes={"kv_len": range(16, 65)})
    limits = {"sizes": {"q_len": range(2, 101), "batch": range(513)}, "exclusions": [gap]}
    install(Toy("short", TILES, capability=limits), Toy("plain"), Toy("tiled", TILES))
    rng, answers, calls = random.Random(0), set(), 0
    for _ in range(8):
        variables(ATTNKIT_POLICY=write(random_rules(rng), "standing.yaml"))
        policies = [None, write(random_rules(rng), "argument.yaml")]
        scopes = [attnkit.load_policy(write(random_rules(rng))), None]
        for _ in range(10):
            scope, policy = rng.choice(scopes), rng.choice(policies)
            knobs = rng.choice((None, None, {"block_m": 64}))
            fields = {name: near(rng, EDGES) for name in ("batch", "q_len", "kv_len")}
            fields |= {"has": rng.choice(([], ["causal"])), "head_dim": rng.choice((64, 128))}
            varied = rng.choice(("batch", "q_len", "kv_len"))
            sizes = [edge + step for edge in EDGES for step in range(-3, 4) if edge > -step]
            with attnkit.use_policy(scope) if scope else nullcontext():
                for size in rng.sample(sizes, len(sizes)):
                    call = problem(**fields | {varied: size})
                    answers.add(assert_cached_equals_fresh(call, policy=policy, knobs=knobs))
                    calls += 1
    assert len(answers) > 6
    assert len(slow_paths) < calls / 2


@pytest.mark.parametrize("bound", ["min", "max", "above", "below"])
@pytest.mark.parametrize("edge", ["batch 4", "q_len 4", "kv_len 4", "tiles_per_unit 12.8"])
def test_cached_equals_fresh_at_each_kind_of_edge(
    toys, write, slow_paths, edge, bound, monkeypatch
):
    monkeypatch.setattr(layers, "rules_of", lambda settings: ())
    fact, value = edge.split()
    policy = write(f"- {{when: {{{fact}: {{{bound}: {value}}}}}, prefer: tiled}}")
    # A batch of 4 has exactly 12.8 tiles for each unit.
    calls = [problem(**{fact.replace("tiles_per_unit", "batch"): size}) for size in range(1, 8)]
    assert len({assert_cached_equals_fresh(call, policy=policy) for call in calls}) == 2
    assert len(slow_paths) == 2


@pytest.mark.parametrize("arch", ["cpu", "gfx936", "gfx942", "sm80", "sm90"])
def test_cached_equals_fresh_on_both_sides_of_every_built_in_threshold(arch, monkeypatch):
    for backend in registry.backends().values():
        monkeypatch.setattr(backend, "kernel", lambda problem, knobs: None)
    device = describe_device(arch)
    for op in ("forward", "backward", "paged"):
        fixed = {"op": op, "device": device, "page_size": 16 * (op == "paged")}
        edges = thresholds(layers.stack(None, None, None), {"arch": arch, "op": op})
        for backend in registry.backends().values():
            for size in edges if op in backend.capabilities else ():
                edges[size] |= backend.capabilities[op].edges(size)
        edges["batch"] |= {edge * device.units // 32 for edge in edges.pop("tiles_per_unit")}
        for size, values in edges.items():
            for value in {max(1, int(edge) + step) for edge in values for step in (-1, 0, 1)}:
                assert_cached_equals_fresh(problem(["causal"], **fixed, **{size: value}))


@pytest.mark.parametrize("arch", ["gfx936", "gfx942", "sm90"])
@pytest.mark.parametrize("op", ["forward", "paged"])
def test_a_decode_loop_on_a_gpu_hits_the_cache(arch, op, monkeypatch, slow_paths):
    for backend in registry.backends().values():
        monkeypatch.setattr(backend, "kernel", lambda problem, knobs: None)
    fixed = {"op": op, "device": describe_device(arch), "page_size": 16 * (op == "paged")}
    for length in range(1, 4001):
        plan_for(problem(["causal"], q_len=1, kv_len=length, **fixed))
    assert 0 < len(slow_paths) < 20


def test_a_decode_loop_through_the_public_call_hits_the_cache(slow_paths):
    q, k = torch.randn(1, 1, 1, 8), torch.randn(1, 1, 4000, 8)
    for length in range(1, 4001):
        attnkit.attention(q, k[:, :, :length], k[:, :, :length], causal=True)
    assert 0 < len(slow_paths) < 20


def by_remainder(problem, variants):
    return lambda call: (call.batch + call.q_len + call.kv_len) % len(variants)


def test_a_chooser_picks_by_the_exact_lengths_among_what_the_policy_leaves(
    install, write, slow_paths, monkeypatch
):
    monkeypatch.setattr(layers, "rules_of", lambda settings: ())
    install(Toy("tiled", TILES, chooser=by_remainder))
    policy = write("- {when: {kv_len: {above: 50}}, set: {block_m: 128}}")
    calls = [problem(batch=batch, kv_len=length) for length in range(100) for batch in (1, 2)]
    for call in calls * 2:
        assert_cached_equals_fresh(call, policy=policy)
        left = TILES[2:4] if call.kv_len > 50 else TILES
        assert plan_for(call, policy=policy).knobs == left[by_remainder(call, left)(call)]
    assert len(slow_paths) == len(TILES) + 2


def test_a_chosen_variant_that_fails_leaves_the_other_lengths_theirs(install, warned):
    def build(problem, knobs):
        if knobs == TILES[1]:
            raise attnkit.CompileError("ptxas said no")
        return lambda call: knobs

    install(Toy("tiled", TILES, chooser=by_remainder, build=build), Toy("slow", last_resort=True))
    for length in range(20):
        call = problem(batch=1, q_len=5, kv_len=length)
        wanted = TILES[(length + 1) % len(TILES)]
        assert plan_for(call).kernel(None) == (("slow", {}) if wanted == TILES[1] else wanted)
        assert_cached_equals_fresh(call)
    assert len(warned()) == 1


def test_entering_a_policy_again_hits_the_cache(toys, write, slow_paths):
    path = write("- prefer: tiled")
    for _ in range(5):
        with attnkit.use_policy(path):
            assert plan_for(problem(), knobs={"block_m": 64}).backend == "tiled"
    assert len(slow_paths) == 1


def test_the_cache_is_bounded(install, write, monkeypatch):
    install(Toy("plain"), Toy("tiled", TILES, chooser=by_remainder))
    monkeypatch.setattr(planner, "MOST_FAMILIES", 16)
    monkeypatch.setattr(planner, "MOST_PLANS_IN_A_FAMILY", 8)
    policy = write(f"- {{when: {{kv_len: {list(range(2, 100, 2))}}}, prefer: tiled}}")
    for size in range(1, 100):
        plan_for(problem(heads=size))
        assert_cached_equals_fresh(problem(kv_len=size), policy=policy)
        assert len(planner._families) <= 16
        for family in planner._families.values():
            assert max(len(family.plans), len(family.exact)) <= 8


def test_threads_each_get_their_own_policys_plan(toys, monkeypatch, request):
    monkeypatch.setattr(planner, "MOST_FAMILIES", 8)
    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-5)

    def work(height):
        with attnkit.use_policy(f"blockm{height}"):
            if height == 64:
                attnkit.reload_policy()
            return {plan_for(problem(heads=n)).kernel(None)[1]["block_m"] for n in range(1, 30)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [64, 128] * 3)) == [{64}, {128}] * 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_while_another_thread_compiles_can_dispatch(install):
    compiling, finish, parent = threading.Event(), threading.Event(), os.getpid()

    def build(problem, knobs):
        if os.getpid() == parent:
            compiling.set()
            finish.wait(60)
        return lambda call: 7

    install(Toy("one", build=build))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(plan_for, problem())
        compiling.wait(60)
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            try:
                os._exit(plan_for(problem()).kernel(None))
            finally:
                os._exit(1)
        finish.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
