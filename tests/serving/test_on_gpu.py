"""No waiting, captured graphs, and huge sizes."""

import pytest
import torch

import attnkit
from attnkit.testing import serving
from tests.ops.support import DEVICE, DTYPE, TARGET, normal
from tests.serving.support import (
    BACKENDS,
    CALLS,
    PAIRS,
    every_backend,
    every_pair,
    example,
    ints,
    latent,
    on,
    outcome,
    paged,
    same_bits,
)

pytestmark = pytest.mark.gpu
CACHES = ("k_pages", "v_pages", "cache")


@pytest.fixture(autouse=True)
def _release_memory():
    yield
    torch.cuda.empty_cache()


@every_pair
def test_no_call_waits_for_the_gpu(backend, op):
    cases = serving.cases(BACKENDS[op][backend], TARGET, op)
    if not cases:
        pytest.skip("runs this op on a CPU only")
    richest = max(cases, key=lambda case: len(case.features))
    rich = serving.make_arguments(richest, richest.shapes[0], DEVICE)
    for arguments in (on(backend, op, example(op)), rich):
        first = [result.clone() for result in outcome(op, arguments)]
        torch.cuda.set_sync_debug_mode("error")
        try:
            again = outcome(op, arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert same_bits(again, first)


def replayed(op, captured, later):
    """Captures a call with the first arguments, and replays it on the contents of the later."""
    CALLS[op](**captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = outcome(op, captured)
    for name, value in later.items():
        if isinstance(value, torch.Tensor):
            captured[name].copy_(value)
    graph.replay()
    return results


@pytest.mark.parametrize(
    ("backend", "op", "rows"),
    [(name, "paged", rows) for name in BACKENDS["paged"] for rows in (1, [1, 40, 2])]
    + [(name, "mla_decode", 2) for name in BACKENDS["mla_decode"]],
    ids=str,
)
def test_a_graph_follows_new_lengths_and_tables(backend, op, rows):
    make = paged if op == "paged" else latent
    later = on(backend, op, make([3000, 70, 900], rows), max_seqlen_k=64)
    captured = {n: v.clone() if isinstance(v, torch.Tensor) else v for n, v in later.items()}
    captured["kv_lengths"].fill_(5)
    captured["block_table"].fill_(1)
    if "cu_seqlens_q" in captured:
        captured["cu_seqlens_q"].copy_(ints([0, 1, 2, 3]))
    assert same_bits(replayed(op, captured, later), outcome(op, later))
    (serving.check_paged if op == "paged" else serving.check_mla_decode)(**later)


@pytest.mark.parametrize(("backend", "op"), [p for p in PAIRS if "slots" in example(p[1])])
def test_a_graph_follows_new_slots(backend, op):
    later = on(backend, op, example(op), slots=ints([-1, 9, 2]))
    assert same_bits(replayed(op, on(backend, op, example(op)), later), outcome(op, later))


@every_pair
def test_a_pool_of_more_than_2_to_the_31_elements(backend, op):
    small, large = (on(backend, op, example(op)) for _ in range(2))
    like = next(small[name] for name in CACHES if name in small)
    skipped = 2**31 // like[0].numel() + 5
    for name in set(CACHES) & set(small):
        large[name] = like.new_empty(skipped + len(like), *like.shape[1:])
        large[name][skipped:] = small[name]
    if "slots" in small:
        large["slots"] = small["slots"].where(
            small["slots"] < 0, small["slots"] + skipped * like.shape[1]
        )
    else:
        large["block_table"] = small["block_table"] + skipped
    found = [x[skipped:] if len(x) > skipped else x for x in outcome(op, large)]
    assert same_bits(found, outcome(op, small))


@every_backend("paged")
@pytest.mark.parametrize("packed", [False, True])
def test_more_than_65535_sequences(backend, packed):
    if backend == "reference":
        pytest.skip("it loops over the sequences in Python")
    count, few = 70000, [0, 65535, 65536, 69999]
    q, k, v = normal(count, 1, 4, 64), *(normal(count, 16, 2, 64, seed=seed) for seed in (1, 2))
    table, lengths = ints(range(count)).flip(0)[:, None], 1 + ints(range(count)) % 16
    arguments = {"q": q, "k_pages": k, "v_pages": v, "block_table": table, "kv_lengths": lengths}
    if packed:
        arguments |= {"q": q[:, 0], "cu_seqlens_q": ints(range(count + 1)), "max_seqlen_q": 1}
    out = attnkit.paged_attention(**on(backend, "paged", arguments)).view(q.shape)
    assert out.isfinite().all()
    sample = q[few], k, v, table[few], lengths[few]
    exact, plain = (serving.paged_oracle(*sample, dtype=d)[0] for d in (torch.float64, DTYPE))
    attnkit.testing.assert_accurate(out[few], exact, plain)


@every_backend("paged")
def test_fp8_over_128k_keys_is_no_worse_than_twice_4k(backend):
    def error(length):
        arguments = paged([length], heads=8, kv_heads=1, dim=128, kv_dtype=torch.float8_e4m3fn)
        exact, _ = serving.paged_oracle(**arguments)
        out = attnkit.paged_attention(**on(backend, "paged", arguments))
        return (out - exact).norm() / exact.norm()

    assert error(131072) <= 2 * error(4096)


@every_pair
def test_a_call_runs_on_the_current_stream(backend, op):
    arguments, expected = on(backend, op, example(op)), outcome(op, on(backend, op, example(op)))
    name = next(iter(arguments))
    values, arguments[name] = arguments[name], torch.zeros_like(arguments[name])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        arguments[name].copy_(values)
        found = outcome(op, arguments)
    torch.cuda.synchronize()
    assert same_bits(found, expected)
