"""The counts behind the choice of dense tiles, the table of their prices, and its fit."""

import math
from itertools import islice, product
from operator import mul

import pytest
from typer.testing import CliRunner

from attnkit.backends.cuda import backend
from attnkit.backends.cuda.estimates import Kernel, is_sensible, kernel_of, timings
from attnkit.backends.cuda.loads import Load, drifts, group_shares, load_of, overlapped
from attnkit.backends.cuda.passes import Tiling, _sections
from attnkit.backends.cuda.work import Work, counter
from attnkit.bench.calibrate.__main__ import app, line_of
from attnkit.bench.calibrate.fit import as_csv, fit
from attnkit.bench.calibrate.shapes import random_problems
from attnkit.dispatch.decision import decide
from attnkit.dispatch.device import describe_device
from tests.cuda_backend.compiling import hopper_problem

HOPPER = describe_device("sm90")
PRICES = Work(launch=3, rows=0.1, tiles=0.5, steps=1.25, edges=0.4)


def busiest_by_brute_force(tiling, lanes, lengths, blocks, causal):
    """The most steps of any block, when the longest tiles are dealt first, back and forth."""
    q_len, kv_len = lengths
    own, streamed = lengths[::-1] if tiling.owns_keys else lengths
    steps = []
    for first in range(0, own, tiling.own):
        if tiling.owns_keys:
            seen = sum(row + kv_len - q_len >= first for row in range(q_len))
        else:
            seen = sum(key < first + tiling.own + kv_len - q_len for key in range(kv_len))
        steps += [math.ceil((seen if causal else streamed) / tiling.streamed)] * lanes
    totals = [0] * blocks
    for index, count in enumerate(sorted(steps, reverse=True)):
        wave, place = divmod(index, blocks)
        totals[-1 - place if wave % 2 else place] += count
    return max(totals)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("owns_keys", [False, True])
def test_a_load_is_that_of_the_busiest_block(causal, owns_keys):
    tiling = Tiling(
        own=128, streamed=64, stages=2, shared_bytes=0, blocks_per_unit=1, owns_keys=owns_keys
    )
    shapes = [(100, 100), (1000, 1000), (2048, 2048), (300, 1500)]
    for lanes, lengths in product((1, 12, 33, 256), shapes):
        load = load_of(tiling, lanes, lengths, 132, causal=causal, paired=False)
        exact = busiest_by_brute_force(tiling, lanes, lengths, 132, causal)
        assert load.steps == pytest.approx(exact, rel=0.1 * causal), (lanes, lengths)


def test_query_heads_are_shared_out_only_where_units_would_idle():
    assert group_shares(8, 4096, waves=0.125, uneven=False) == 8
    assert group_shares(8, 4096, waves=8, uneven=False) == 1
    assert group_shares(7, 4096, waves=0.5, uneven=True) == 7
    assert group_shares(2, 1024, waves=0.5, uneven=False) == 2
    assert group_shares(2, 1024, waves=0.5, uneven=False, passes=3) == 1


def test_a_long_causal_block_takes_few_query_heads():
    found = [group_shares(n, 4096, waves=8, uneven=True, drifting=True) for n in (4, 5, 7, 8)]
    assert found == [1, 1, 2, 2]
    assert group_shares(8, 512, waves=8, uneven=True, drifting=True) == 1
    problem = hopper_problem("backward", features="causal gqa")
    assert [drifts(problem, True, 1024, keys) for keys in (1024, 131072)] == [True, False]


def test_causal_groups_go_in_pairs_where_those_fill_their_waves():
    def schedule(batch, length, heads):
        sizes = {"batch": batch, "q_len": length, "kv_len": length, "heads": heads, "kv_heads": 8}
        return decide(hopper_problem("backward", features="causal gqa", **sizes)).knobs["schedule"]

    assert (schedule(8, 2048, 32), schedule(3, 3000, 24)) == ("paired", "tiles")
    assert group_shares(8, 4096, waves=8, uneven=True, drifting=True, in_step=True) == 1
    assert [schedule(4, length, 64) for length in (32 * 128, 31 * 128)] == ["paired", "tiles"]
    short = hopper_problem(
        "backward", features="causal gqa", batch=32, q_len=512, kv_len=512, kv_heads=8
    )
    assert decide(short).knobs["backward"] == "split"


def test_only_the_last_section_may_overflow_the_cache_and_it_has_two_waves():
    assert _sections(32, 256, 1, cached=1, resident=132, one_head=True) == (1, 30)
    for heads, tiles, sharing, cached in product((8, 48, 128), (3, 32, 300), (1, 4), (0, 10, 50)):
        section, tail = _sections(heads, tiles, sharing, cached, resident=132, one_head=True)
        assert tail % section == section % sharing == 0
        assert tail == 0 or (heads - tail) * tiles >= 2 * 132
        assert tail == 0 or section // sharing <= max(cached // 3, 1)


def test_passes_hide_each_other_only_where_they_leave_units_idle():
    def share(blocks, filled):
        return overlapped([(Load(1, 10, 0, filled, blocks), 256)] * 2, 132)

    assert share(33, 0.25) == 0.5
    assert 0.5 < share(132, 0.55) < 1
    assert share(1320, 1) == 1


def test_each_row_of_the_table_prices_a_variant_that_exists():
    assert {kernel.kind for kernel in timings()} == {"forward", "fp8", "stream_k", "fused", "split"}
    for kernel, prices in timings().items():
        op = "backward" if kernel.kind in ("fused", "split") else "forward"
        dtype = "float8_e4m3fn" if kernel.kind == "fp8" else "bfloat16"
        problem = hopper_problem(op, kernel.head_dim, kernel.value_dim, dtype=dtype)
        assert kernel in {kernel_of(problem, knobs) for knobs in backend.variants(problem)}
        assert min(prices) >= 0 < prices.steps, kernel


@pytest.mark.parametrize("op", ["forward", "backward"])
@pytest.mark.parametrize("features", ["", "causal", "causal varlen", "mask dropout"])
def test_any_lengths_get_a_variant(op, features):
    for batch, q_len, kv_len in product((0, 1, 70000), (0, 3, 2**28), (0, 3, 2**28)):
        sizes = {"batch": batch, "q_len": q_len, "kv_len": kv_len}
        problem = hopper_problem(op, 80, 40, features, **sizes)
        knobs = decide(problem, backend="cuda").knobs
        assert any(variant.items() <= knobs.items() for variant in backend.variants(problem))


def test_the_choice_follows_the_grid_and_gives_way_to_a_knob():
    small = hopper_problem("forward", batch=1, heads=4, kv_heads=4, q_len=512, kv_len=512)
    assert decide(small).knobs["block_m"] == 64
    assert decide(hopper_problem("forward")).knobs["block_m"] > 64
    assert decide(small, knobs={"block_m": 192}).knobs["block_m"] == 192


def test_pairs_win_a_tie_unless_their_keys_would_crowd_the_cache():
    def schedule(op, batch, q_len, kv_len):
        sizes = {"batch": batch, "heads": 16, "kv_heads": 16, "q_len": q_len, "kv_len": kv_len}
        return decide(hopper_problem(op, 96, 96, **sizes)).knobs["schedule"]

    assert schedule("forward", 8, 729, 729) == "paired"
    assert schedule("forward", 1, 1024, 1024) == "tiles"  # Pairs would leave half the units idle.
    assert schedule("forward", 16, 210, 1500) == "tiles"
    assert schedule("backward", 8, 729, 729) == "tiles"


def races_at(prices, count):
    """Every variant takes the time that `prices` give its work."""
    problems = (p for p in random_problems(HOPPER, "forward", 0) if p.head_dim == 128)
    for problem in islice((p for p in problems if p.dtype == "bfloat16"), count):
        variants = (k for k in backend.variants(problem) if k["prefetch"] and k["block_n"] == 128)
        sensible = [knobs for knobs in variants if is_sensible(problem, knobs)]
        yield problem, [(k, sum(map(mul, prices, counter(problem, k)(problem)))) for k in sensible]


def test_the_fit_finds_the_prices_that_made_the_times():
    found = fit(list(races_at(PRICES, 60)))[Kernel("forward", 128, 128, 128, 128)]
    assert found == pytest.approx(PRICES, abs=1e-6)


def test_measured_lines_give_a_table_and_a_verdict(tmp_path):
    races = list(races_at(PRICES, 30))
    path = tmp_path / "measured.jsonl"
    path.write_text("".join(line_of(race) + "\n" for race in races))
    assert CliRunner().invoke(app, ["table", str(path)]).stdout == as_csv(fit(races))

    problem = races[0][0]
    chosen = decide(problem, backend="cuda").knobs
    rivals = [(problem, [(chosen, taken), ({}, 100)]) for taken in (90, 102, 108, 150)]
    path.write_text("".join(line_of(race) + "\n" for race in rivals))
    verdict = CliRunner().invoke(app, ["judge", str(path)]).stdout
    assert "Of 4 problems, 2 within 3% and 3 within 10%" in verdict
    assert "worst 1.50x" in verdict
