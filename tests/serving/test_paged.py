"""What `paged_attention` means, and the inputs that break caches."""

import math

import pytest
import torch

import attnkit
from attnkit.testing import oracle
from attnkit.testing.serving import check_paged, paged_oracle
from tests.ops.support import DEVICE, DTYPE, ON_GPU, normal
from tests.serving.support import every_backend, ints, on, paged, same_bits

each_backend = every_backend("paged")


def weights_of(backend, rows, keys, start=0, **options):
    """One head's `(rows, keys)` weights when all dot products are 0, read off one-hot values."""
    v = torch.eye(64, dtype=DTYPE, device=DEVICE).roll(start, 0).view(4, 16, 1, 64)
    arguments = {"q": v.new_zeros(1, rows, 1, 64), "k_pages": v, "v_pages": v}
    arguments |= {"block_table": ints([[0, 1, 2, 3]]), "kv_lengths": ints([start + keys])}
    arguments |= {"kv_starts": ints([start])} if start else {}
    return attnkit.paged_attention(**on(backend, "paged", arguments, **options))[0, :, 0, :keys]


def assert_proportional(weights, expected):
    expected = torch.tensor(expected, dtype=torch.float32)
    expected /= expected.sum(1, keepdim=True)
    torch.testing.assert_close(weights.float().cpu(), expected, rtol=0.01, atol=0)


@each_backend
@pytest.mark.parametrize("start", [0, 19])
def test_prefix_ranges_beat_causality_and_the_window(backend, start):
    ranges = ints([[[0, 2], [3, 4], [5, 5], [5, 0]]])
    weights = weights_of(backend, 5, 6, start, window=(0, 0), prefix_ranges=ranges)
    first, second = [1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 0]
    assert_proportional(weights, [first, first, second, second, [0, 0, 0, 0, 0, 1]])


@each_backend
def test_square_root_alibi_leaves_later_keys_alone(backend):
    options = {"alibi_slopes": torch.ones(1, device=DEVICE), "alibi_sqrt": True, "causal": False}
    distances = [[3, 2, 1, 0, 0], [4, 3, 2, 1, 0]]
    expected = [[math.exp(-math.sqrt(distance)) for distance in row] for row in distances]
    assert_proportional(weights_of(backend, 2, 5, **options), expected)


@each_backend
def test_qq_bias_makes_a_tree_of_the_new_tokens(backend):
    bias = torch.tensor([[1, 1, 1], [2, 1, 1], [1, 0, 3]], device=DEVICE).log()
    expected = [[1, 1, 1, 0, 0], [1, 1, 2, 1, 0], [1, 1, 1, 0, 3]]
    assert_proportional(weights_of(backend, 3, 5, qq_bias=bias), expected)


def test_the_oracle_is_the_dense_one_on_a_contiguous_cache():
    q, k, v = normal(2, 3, 4, 8), normal(2, 9, 2, 8, seed=1), normal(2, 9, 2, 8, seed=2)
    options = {"causal": True, "window": (4, None), "softcap": 2.0, "sinks": normal(4)}
    options["alibi_slopes"] = attnkit.alibi_slopes(4).to(DEVICE)
    found = paged_oracle(q, k, v, ints([[0], [1]]), ints([9, 9]), **options)
    torch.testing.assert_close(found, oracle(q, k, v, layout="blhd", **options))


@each_backend
def test_garbage_in_unused_slots_and_table_entries_changes_no_bit(backend):
    dirty = on(backend, "paged", paged([37, 0, 16, 65], 2), return_lse=True)
    clean = dirty | {name: dirty[name].nan_to_num(0) for name in ("k_pages", "v_pages")}
    clean["block_table"] = dirty["block_table"].clamp(min=0)
    dirty["block_table"][1] = 2**31 - 1
    assert dirty["k_pages"][0].isnan().all()
    assert same_bits(attnkit.paged_attention(**dirty), attnkit.paged_attention(**clean))
    check_paged(**dirty)


@each_backend
@pytest.mark.parametrize("name", ["q", "k_pages", "v_pages"])
@pytest.mark.parametrize("splits", [1, 2])
def test_a_visible_nan_reaches_its_rows_and_no_others(backend, name, splits):
    arguments = paged([130, 20], heads=2, kv_heads=2)
    page = int(arguments["block_table"][0, 8])
    arguments[name][(0, 0, 1) if name == "q" else (page, 1, 1)] = math.nan
    knobs = None if backend in ("reference", "sdpa") else {"kv_splits": splits}
    out = attnkit.paged_attention(**on(backend, "paged", arguments, knobs=knobs))
    assert out.isnan().all(-1).flatten().tolist() == [False, True, False, False]
    assert out.isnan().sum() == 64


@each_backend
@pytest.mark.parametrize("sinks", [False, True])
def test_rows_that_see_nothing(backend, sinks):
    arguments = paged([3, 0], 9) | {"sinks": normal(4).float() if sinks else None}
    out, lse = attnkit.paged_attention(**on(backend, "paged", arguments, return_lse=True))
    empty = arguments["sinks"][:, None] if sinks else torch.full((4, 1), -math.inf, device=DEVICE)
    assert not out[0, :6].any()
    assert not out[1].any()
    assert out[0, 6:].all()
    torch.testing.assert_close(torch.cat([lse[0, :, :6], lse[1]], 1), empty.expand(4, 15))


@each_backend
def test_empty_segments_and_a_nan_tail(backend):
    arguments = paged([5, 4, 0, 9], [0, 2, 0, 1], heads=6)
    tail = torch.full_like(arguments["q"], math.nan)
    arguments |= {"q": torch.cat([arguments["q"], tail]), "sinks": normal(6).float()}
    check_paged(**on(backend, "paged", arguments, return_lse=True))


@pytest.mark.parametrize(
    "change",
    [
        lambda a: paged([], 2),
        lambda a: paged([3], 0),
        lambda a: a | {"block_table": a["block_table"][:, :0]},
        lambda a: a | {"k_pages": a["k_pages"][:0], "v_pages": a["v_pages"][:0]},
        lambda a: paged([], []) | {"q": a["q"][0]},
    ],
    ids=["no sequence", "no query", "no table", "no page", "no packed sequence"],
)
def test_zero_sizes(change):
    check_paged(**change(paged([0, 0], 2)), sinks=normal(4).float(), return_lse=True)


@each_backend
def test_softcap_stays_finite_and_float16_does_not_overflow(backend):
    arguments = paged([40], dtype=torch.float16)
    arguments["q"].fill_(100)
    arguments["k_pages"].fill_(100)
    check_paged(**on(backend, "paged", arguments))
    check_paged(**on(backend, "paged", arguments, softcap=80.0))


@each_backend
def test_a_softcap_far_above_the_scores_changes_nothing(backend):
    check_paged(**on(backend, "paged", paged([40]), softcap=1e6))


@each_backend
@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_bfloat16_queries_keep_their_range_over_fp8_pages(backend, size):
    arguments = paged([40], dtype=torch.bfloat16, kv_dtype=torch.float8_e4m3fn)
    arguments["q"] *= size
    check_paged(**on(backend, "paged", arguments, scale=0.2 / size))


@each_backend
def test_keys_and_values_from_one_tensor_and_with_stride_0(backend):
    arguments = paged([21, 40], 2)
    both = torch.stack([arguments["k_pages"], arguments["v_pages"]], 1)
    arguments |= {"k_pages": both[:, 0], "v_pages": both[:, 1, :, :1].expand(-1, -1, 2, -1)}
    check_paged(**on(backend, "paged", arguments))


@each_backend
@pytest.mark.parametrize("kind", ["transposed", "strided", "offset", "the queries"])
def test_out_may_be_any_tensor(backend, kind):
    arguments = on(backend, "paged", paged([70, 9], 3))
    expected, q = attnkit.paged_attention(**arguments), arguments["q"]
    out = {
        "transposed": q.new_empty(2, 4, 3, 64).transpose(1, 2),
        "strided": q.new_empty(2, 3, 4, 128)[..., ::2],
        "offset": q.new_empty(q.numel() + 1)[1:].view(q.shape),
        "the queries": q,
    }[kind]
    assert attnkit.paged_attention(**arguments, out=out) is out
    assert torch.equal(out, expected)


@each_backend
def test_two_halves_of_a_cache_merge_into_the_whole(backend):
    arguments = on(backend, "paged", paged([50, 33], 2), causal=False, return_lse=True)
    early = attnkit.paged_attention(**arguments | {"kv_lengths": ints([20, 0])})
    late = attnkit.paged_attention(**on(backend, "paged", arguments, kv_starts=ints([20, 0])))
    merged = attnkit.merge_attention(*zip(early, late, strict=True), layout="blhd")
    eps = torch.finfo(DTYPE).eps
    whole = attnkit.paged_attention(**arguments)
    torch.testing.assert_close(merged, whole, rtol=8 * eps, atol=4 * eps)


@each_backend
@pytest.mark.parametrize("kv_dtype", [DTYPE, torch.float8_e4m3fn], ids=str)
def test_batch_invariant_bits_ignore_the_rest_of_the_batch(backend, kv_dtype):
    long = 20000 if ON_GPU else 600
    lengths, rows = (
        [long, 90, 530, 40] + [700] * (100 * ON_GPU),
        [1, 6, 2, 1] + [1] * (100 * ON_GPU),
    )
    batch = paged(lengths, rows, heads=2, kv_heads=1, kv_dtype=kv_dtype, page=64)
    batch = on(backend, "paged", batch, batch_invariant=True, return_lse=True)
    out, lse = attnkit.paged_attention(**batch)
    for index in range(3):
        own = slice(sum(rows[:index]), sum(rows[: index + 1]))
        alone = batch | {"q": batch["q"][own], "cu_seqlens_q": ints([0, rows[index]])}
        alone["block_table"] = batch["block_table"][index, None, : -(-lengths[index] // 64)]
        alone |= {"kv_lengths": ints([lengths[index]]), "max_seqlen_k": 1 + 500 * index}
        assert same_bits(attnkit.paged_attention(**alone), (out[own], lse[:, own]))
    check_paged(**batch)
