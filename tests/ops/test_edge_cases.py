"""Inputs that broke other attention libraries, on every backend that claims the call."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnkit
from attnkit.testing import assert_accurate, check_call, oracle, run_call
from tests.ops.hard_inputs import RISES, check_few_rows, check_gradient_over_whole_rows, rising
from tests.ops.support import (
    BACKENDS,
    DEVICE,
    DTYPE,
    ON_GPU,
    check_all_claimed,
    claims,
    every_backend,
    normal,
    packed,
    qkv,
    skip_unless_claimed,
)

pytestmark = every_backend


def results(backend, **arguments):
    """The output and LSE, then the gradients if the backend claims them."""
    skip_unless_claimed(backend, **arguments, return_lse=True)
    trained = arguments | {name: arguments[name].detach().requires_grad_() for name in "qkv"}
    if claims(backend, **trained, return_lse=True):
        return run_call(trained | {"backend": backend, "return_lse": True})
    found = run_call(trained | {"backend": backend}) if claims(backend, **trained) else {}
    return found | run_call(arguments | {"backend": backend, "return_lse": True})


def assert_empty_rows(found, rows):
    assert not found["out"][:, :, rows].any()
    assert (found["lse"][:, :, rows] == -math.inf).all()
    assert "d_q" not in found or not found["d_q"][:, :, rows].any()
    assert not any(result.isnan().any() for result in found.values())


def test_causal_with_more_queries_than_keys(backend):
    q, k, v = qkv(9, 3)
    check_all_claimed(backend, q, k, v, causal=True)
    assert_empty_rows(results(backend, q=q, k=k, v=v, causal=True), slice(6))


@pytest.mark.parametrize("hidden", [False, "lowest", -1e9, -math.inf])
def test_a_row_that_the_mask_hides_whole(backend, hidden):
    q, k, v = qkv(20, 13)
    mask = normal(20, 13) > -1 if hidden is False else normal(20, 13)
    mask[4] = torch.finfo(DTYPE).min if hidden == "lowest" else hidden
    check_all_claimed(backend, q, k, v, mask=mask)
    assert_empty_rows(results(backend, q=q, k=k, v=v, mask=mask), 4)


def test_a_nan_query_in_a_row_that_sees_nothing(backend):
    q, k, v = qkv(20, 40)
    mask = normal(20, 40) > -1
    q[:, :, 4], mask[4] = math.nan, False
    skip_unless_claimed(backend, q, k, v, mask, return_lse=True)
    out, lse = attnkit.attention(q, k, v, mask, return_lse=True, backend=backend)
    assert_empty_rows({"out": out, "lse": lse}, 4)


def test_the_lowest_float16_hides_and_the_next_value_does_not(backend):
    q, k, v = qkv(20, 13, dtype=torch.float16)
    mask = torch.zeros(20, 13, dtype=torch.float16, device=DEVICE)
    mask[4], mask[5] = -65504, -65472
    skip_unless_claimed(backend, q, k, v, mask, return_lse=True)
    out, lse = attnkit.attention(q, k, v, mask, return_lse=True, backend=backend)
    assert_empty_rows({"out": out, "lse": lse}, 4)
    torch.testing.assert_close(
        out[:, :, 5].double(), oracle(q, k, v)[0][:, :, 5], atol=0.03, rtol=0
    )


@pytest.mark.parametrize(("batch", "q_len", "kv_len"), [(2, 5, 0), (2, 0, 5), (0, 5, 5)])
def test_a_size_of_zero(backend, batch, q_len, kv_len):
    q, k, v = qkv(q_len, kv_len, batch=batch, grad=True)
    found = run_call({"q": q, "k": k, "v": v, "return_lse": True, "backend": backend})
    assert_empty_rows(found, slice(None))
    for name, like in (("out", q), ("lse", q[..., 0]), ("d_q", q), ("d_k", k), ("d_v", v)):
        assert found[name].shape == like.shape
    assert not found["d_k"].any()
    assert not found["d_v"].any()


@pytest.mark.parametrize(
    ("q_lens", "kv_lens"),
    [([0, 2, 0, 1], [3, 5, 0, 70]), ([3, 2, 1], [4, 0, 9]), ([0, 0], [2, 3]), ([2, 3], [0, 0])],
)
def test_empty_packed_sequences(backend, q_lens, kv_lens):
    check_all_claimed(backend, **packed(q_lens, kv_lens, heads=6, kv_heads=2), causal=True)


def test_an_empty_packed_sequence_with_split_keys(backend):
    arguments = packed([3, 2, 1], [4, 0, 9], heads=6, kv_heads=2)
    arguments |= {"causal": True, "return_lse": True, "knobs": {"kv_splits": 3}}
    if attnkit.explain(**arguments, backend=backend).knobs.get("kv_splits") != 3:
        pytest.skip(f"{backend} does not split the keys")
    check_call(**arguments, backend=backend)


def test_a_packed_tail_of_nan(backend):
    arguments = packed([5, 0, 30], [7, 2, 30], heads=6, kv_heads=2, tail=70) | {"causal": True}
    for name in "qkv":
        arguments[name][-70:] = math.nan
    check_all_claimed(backend, **arguments)
    found = results(backend, **arguments)
    assert (found.pop("lse")[:, -70:] == -math.inf).all()
    assert not any(result[-70:].any() for result in found.values())


def test_bounds_on_packed_lengths_never_change_the_result(backend):
    arguments = packed([3, 140], [3, 140], heads=6, kv_heads=2) | {"causal": True}
    check_all_claimed(backend, **arguments, max_seqlen_q=2, max_seqlen_k=torch.tensor(1))


@pytest.mark.parametrize("length", [3, 40])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_visible_nan_reaches_the_rows_that_use_it(backend, name, length):
    arguments = dict(zip("qkv", qkv(length, length), strict=True), causal=True, return_lse=True)
    arguments[name][0, 1, 0, 5] = math.nan
    skip_unless_claimed(backend, **arguments)
    out, lse = attnkit.attention(**arguments, backend=backend)
    exact, exact_lse = oracle(arguments["q"], arguments["k"], arguments["v"], causal=True)
    assert exact.isnan().any()
    assert torch.equal(out.isnan(), exact.isnan())
    assert torch.equal(lse.isnan(), exact_lse.isnan())


@pytest.mark.parametrize(("q_len", "kv_len"), [(70, 140), (140, 70)])
@pytest.mark.parametrize("window", [(3, 2), (64, 0), (0, 0), (1000, 2**40)])
def test_a_windows_first_and_last_key(backend, window, q_len, kv_len):
    check_all_claimed(backend, *qkv(q_len, kv_len, heads=1), window=window)


@pytest.mark.parametrize("q_offset", [-200, -3, 0, 200, 2**28, -(2**28), 2**31 + 3, -(2**70)])
def test_any_offset_is_legal(backend, q_offset):
    check_all_claimed(backend, *qkv(9, 20), causal=True, q_offset=q_offset)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_keys_and_values_with_stride_zero(backend, axis):
    q, k, v = qkv(33, 21, batch=2)
    expanded = k.narrow(axis, 0, 1).expand_as(k)
    # Where every key and every value is the same, no result depends on the scores.
    values = v if axis == 2 else v.narrow(axis, 0, 1).expand_as(v)
    check_all_claimed(backend, q, expanded, values, causal=True)


def test_a_last_axis_with_stride_two(backend):
    check_all_claimed(backend, *(tensor[..., ::2] for tensor in qkv(33, 21, dim=128)), causal=True)


def test_storage_that_starts_one_element_late(backend):
    tensors = [normal(2 * 21 * 64 + 1, seed=seed)[1:].view(1, 2, 21, 64) for seed in range(3)]
    check_all_claimed(backend, *tensors, causal=True)


@pytest.mark.parametrize("form", ["transposed", "offset", "strided", "expanded", "rows only"])
def test_a_mask_with_13_keys_and_any_strides(backend, form):
    keep = normal(40, 40) > -0.5
    mask = {
        "transposed": keep[:13, :20].T,
        "offset": keep[1:21, 1:14],
        "strided": keep[::2, :39:3],
        "expanded": keep[:20, :13].expand(2, 2, 20, 13),
        "rows only": keep[:20, :1],
    }[form]
    check_all_claimed(backend, *qkv(20, 13, batch=2), mask=mask)


@pytest.mark.parametrize("form", ["transposed", "token-major", "expanded", "offset"])
def test_an_output_gradient_with_any_strides(backend, form):
    d_out = {
        "transposed": normal(1, 2, 64, 33).mT,
        "token-major": normal(1, 33, 2, 64).transpose(1, 2),
        "expanded": normal(1, 1, 1, 64).expand(1, 2, 33, 64),
        "offset": normal(1, 2, 33, 65)[..., 1:],
    }[form]
    check_all_claimed(backend, *qkv(33, 33), d_out, causal=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_a_float32_mask_with_other_inputs(backend, dtype):
    mask = normal(20, 13, dtype=torch.float32)
    mask[:, 3], mask[2, 7] = -1e5, -1e9
    check_all_claimed(backend, *qkv(20, 13, dtype=dtype), mask=mask)


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_a_scale_of_zero_or_less_with_causal(backend, scale):
    check_all_claimed(backend, *qkv(70, 70), causal=True, scale=scale)


@pytest.mark.parametrize("sign", [1, -1])
def test_float16_scores_far_beyond_its_range(backend, sign):
    q, k, v = qkv(21, 21, dtype=torch.float16)
    q, k = q.fill_(100), k.fill_(100 * sign)
    found = results(backend, q=q, k=k, v=v)
    assert all(result.isfinite().all() for result in found.values())
    mean = v.double().mean(2, keepdim=True).expand_as(v)
    assert_accurate(found["out"], mean, mean.half())


def test_scores_that_are_all_far_below_zero(backend):
    """A key past the end scores 0, which overflows against such an LSE unless it is hidden."""
    q, k, v = qkv(21, 21)
    q[..., 0], k[..., 0] = 32, -32
    check_all_claimed(backend, q, k, v)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("rise", RISES)
def test_scores_that_rise_from_tile_to_tile(backend, rise, dtype):
    tensors = rising(rise, dtype, DEVICE)
    skip_unless_claimed(backend, *tensors, return_lse=True)
    check_call(*tensors, return_lse=True, backend=backend)


def test_the_gradients_of_a_handful_of_rows(backend):
    dtype = "float16" if torch.float16 == DTYPE else "bfloat16"
    check_few_rows(backend, DEVICE, with_options=backend != "sdpa", dtype=dtype)


def test_a_captured_gradient_that_sums_whole_rows(backend):
    if "captured_grad" not in BACKENDS[backend].capabilities["backward"].features:
        pytest.skip("has no gradients of captured tensors")
    check_gradient_over_whole_rows(backend, DEVICE, DTYPE if ON_GPU else torch.bfloat16)


def test_softcap_with_scores_a_thousand_times_the_cap(backend):
    q, k, v = qkv(21, 40)
    found = results(backend, q=q * 30, k=k * 30, v=v, softcap=1.0)
    assert all(result.isfinite().all() for result in found.values())
    check_call(q * 30, k * 30, v, softcap=1.0, return_lse=True, backend=backend)


@pytest.mark.parametrize("softcap", [1e6, 1e20])
def test_a_softcap_far_above_the_scores(backend, softcap):
    q, k, v = qkv(21, 40)
    skip_unless_claimed(backend, q, k, v, softcap=softcap, return_lse=True)
    check_call(q, k, v, softcap=softcap, return_lse=True, backend=backend)


def test_softcap_with_dropout(backend):
    check_all_claimed(backend, *qkv(21, 40), softcap=1.0, dropout_p=0.4)


def test_dropout_twice_gives_a_new_mask_unless_seeded(backend):
    tensors = qkv(21, 40)
    skip_unless_claimed(backend, *tensors, dropout_p=0.5)

    def run(**options):
        return attnkit.attention(*tensors, dropout_p=0.5, backend=backend, **options)

    torch.manual_seed(3)
    first, second = run(), run()
    torch.manual_seed(3)
    assert not torch.equal(first, second)
    assert torch.equal(run(), first)
    skip_unless_claimed(backend, *tensors, dropout_p=0.5, dropout_seed=7)
    assert torch.equal(run(dropout_seed=7), run(dropout_seed=torch.tensor(7, device=DEVICE)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpoint_keeps_its_mask(backend, reentrant):
    options = {"dropout_p": 0.5, "deterministic": True}
    skip_unless_claimed(backend, *qkv(21, 40, grad=True), **options)

    def layer(q, k, v):
        return attnkit.attention(q, k, v, **options, backend=backend).square()

    def gradients(run):
        tensors = qkv(21, 40, grad=True)
        torch.manual_seed(0)
        run(*tensors).sum().backward()
        return torch.cat([tensor.grad for tensor in tensors], 2)

    recomputed = gradients(lambda *tensors: checkpoint(layer, *tensors, use_reentrant=reentrant))
    assert torch.equal(recomputed, gradients(layer))


def test_fp8_error_does_not_grow_with_the_keys(backend):
    if backend == "triton" and not ON_GPU:
        pytest.skip("the interpreter has no FP8 accumulator, and takes a minute over 128k keys")
    if "float8_e4m3fn" not in BACKENDS[backend].capabilities["forward"].dtypes:
        pytest.skip(f"{backend} has no FP8")

    def error(kv_len):
        q, k, v = qkv(16, kv_len, heads=1, dtype=torch.float32)
        # Values of one sign make the sums grow, which is what a short accumulator loses.
        q, k, v = (tensor.to(torch.float8_e4m3fn) for tensor in (q, k, v + 1))
        skip_unless_claimed(backend, q, k, v)
        exact = oracle(q, k, v)[0]
        return (attnkit.attention(q, k, v, backend=backend) - exact).norm() / exact.norm()

    assert error(131072) <= 2 * error(4096) <= 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("kv_len", [1024, 32768])
def test_fp8_keeps_the_many_faint_keys_beside_a_peak(backend, kv_len):
    q, k, v = qkv(130, kv_len, dim=128)
    # From row to row, the last key leads by 6 to 13.
    q[..., 0], k[..., 0], k[:, :, -1] = torch.linspace(6, 13, 130, device=DEVICE), 0, 0
    k[:, :, -1, 0] = 128**0.5
    tensors = [tensor.to(torch.float8_e4m3fn) for tensor in (q, k, v + 1)]
    skip_unless_claimed(backend, *tensors)
    out, exact = attnkit.attention(*tensors, backend=backend), oracle(*tensors)[0]
    assert ((out - exact).norm(dim=-1) / exact.norm(dim=-1)).max() <= 0.05


def test_a_mask_changed_in_place_between_calls(backend):
    q, k, v = qkv(70, 140, heads=1)
    mask = torch.ones(70, 140, dtype=torch.bool, device=DEVICE).tril_()
    skip_unless_claimed(backend, q, k, v, mask, return_lse=True)
    check_call(q, k, v, mask=mask, return_lse=True, backend=backend)
    # Through `.data`, so that not even the version counter tells.
    mask.data.logical_not_()
    check_call(q, k, v, mask=mask, return_lse=True, backend=backend)
