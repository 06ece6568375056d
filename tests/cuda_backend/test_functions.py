"""Mask and score functions in the dense CUDA kernels: on the GPU, or else on the simulator."""

import math

import pytest
import torch

import attnkit
from attnkit import InputError, attention
from attnkit.backends.cuda import function_scan
from attnkit.testing import check_call
from tests.functions.programs import random_mask, random_score

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
SMALL_TILES = {"block_m": 64, "block_n": 64}


@pytest.fixture
def place(request):
    if not ON_HOPPER:
        request.getfixturevalue("simulator")
    return "cuda" if ON_HOPPER else "cpu"


def inputs(place, rows, keys, batch=1, heads=2, dim=64, grad=True):
    torch.manual_seed(0)
    shapes = (batch, heads, rows, dim), *[(batch, 1, keys, dim)] * 2
    return [torch.randn(shape).to(place, torch.bfloat16).requires_grad_(grad) for shape in shapes]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        count = 48 if ON_HOPPER or metafunc.config.getoption("--exhaustive") else 2
        metafunc.parametrize("seed", range(count))


def test_random_programs(place, seed):
    options = {"mask": random_mask(seed, place), "causal": seed % 3 == 2, "backend": "cuda"}
    options["score_mod"] = random_score(seed, place, learns=seed % 4 > 0)
    q, k, v = inputs(place, 150, 210, 2, dim=(64, 128, 256, 96)[seed // 2 % 4])
    if seed % 2:
        q, k, v = (x.detach().transpose(1, 2).flatten(0, 1).requires_grad_() for x in (q, k, v))
        for name, offsets in (("q", [0, 70, 70, 290]), ("k", [0, 200, 230, 410])):
            options[f"cu_seqlens_{name}"] = torch.tensor(offsets, dtype=torch.int32, device=place)
    check_call(q, k, v, **options)


def test_mixed_tiles_beyond_the_room_for_bits(place, monkeypatch):
    monkeypatch.setattr(function_scan, "_MOST_BITS_PER_LINE", 1)
    q, k, v = inputs(place, 200, 330)
    check_call(q, k, v, mask=lambda b, h, i, j: (i * 3 + j) % 5 > 1, backend="cuda")


@pytest.mark.parametrize("most_bytes", [0, 2**27])
def test_first_keys_that_every_row_sees_in_part(place, monkeypatch, most_bytes):
    def mask(b, h, i, j):
        return (j < 5 + h + i % 3) | (i // 32 == j)

    monkeypatch.setattr(function_scan, "_MOST_BITS_BYTES", most_bytes)
    knobs = {"block_m": 32, "block_n": 64}
    # Over 32 tiles of rows. The lengths differ so that no call is remembered.
    q, k, v = inputs(place, 1100 + bool(most_bytes), 70)
    check_call(q, k, v, mask=mask, backend="cuda", knobs=knobs)


def test_empty_tiles_of_a_long_line_are_never_loaded(place):
    def mask(b, h, i, j):
        return (j < 70) | (j // 64 == 1100) | (i - j < 9)

    keys = 64 * 2300
    q, k, v = inputs(place, 20, keys, heads=1, grad=False)
    seen = mask(0, 0, torch.tensor(keys - 20), torch.arange(keys, device=place))
    options = {"mask": mask, "backend": "cuda", "knobs": SMALL_TILES}
    check_call(q, k, v, **options)
    expected = attention(q, k, v, **options)
    v[:, :, ~seen.view(-1, 64).any(1).repeat_interleave(64)] = math.nan
    assert torch.equal(attention(q, k, v, **options), expected)


@pytest.mark.parametrize("learns", [False, True])
def test_what_a_score_function_gives_for_hidden_pairs_has_no_effect(place, learns):
    weight = torch.tensor(0.7, device=place, requires_grad=learns)

    def score_mod(score, b, h, i, j):
        return score * torch.log(weight * (i - j) + 0.5).sqrt()

    mask = lambda b, h, i, j: i > j  # noqa: E731
    check_call(*inputs(place, 100, 130), mask=mask, score_mod=score_mod, backend="cuda")


def test_an_index_outside_a_tensor_counts_only_for_a_visible_pair(place):
    q, k, v = inputs(place, 100, 100, grad=False)
    table = torch.randn(2, 99, device=place)

    def call(short, **functions):
        out = attention(q, k, v, causal=True, window=(99 - short, 0), backend="cuda", **functions)
        attnkit.check(place)
        return out

    def score_mod(score, b, h, i, j):
        return score + table[h, i - j]

    def mask(b, h, i, j):
        return table[h, i - j] > 0

    for functions in ({"score_mod": score_mod}, {"mask": mask}):
        assert call(1, **functions).isfinite().all()
        with pytest.raises(InputError, match=r"row 99.*key 0"):
            call(0, **functions)


@pytest.mark.gpu
def test_a_million_tokens_need_little_memory():
    length = 2**20
    q, k, v = inputs("cuda", length, length, heads=1, grad=False)
    documents = torch.arange(length, device="cuda") // 3000
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = attention(q, k, v, lambda b, h, i, j: documents[i] == documents[j])
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < 2**28
    own = slice(900_000, 903_000)
    expected = attention(*(x[:, :, own] for x in (q, k, v)))
    torch.testing.assert_close(out[:, :, own], expected, atol=2e-3, rtol=1e-2)
