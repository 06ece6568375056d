"""What the generated cases cannot show: skipped work, long sums, dropout's bits, huge tensors."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch

import attnkit
from attnkit.backends.hip import OPS, building
from attnkit.backends.hip.chips import CDNA_ARCHS, NATIVE_FP8
from attnkit.backends.hip.dense import backward, masks
from attnkit.backends.hip.emulator import recording
from attnkit.dispatch import faults
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.device import describe_device
from attnkit.runtime import Recorder, inputs_of
from attnkit.testing import check_call, oracle, run_call
from tests.hip.support import emulating, executed, qkv
from tests.ops.hard_inputs import RISES, check_few_rows, check_gradient_over_whole_rows, rising

FORMS = ("fused", "split")


@pytest.fixture
def gfx942():
    with emulating("gfx942"):
        yield


def mfmas(*tensors, kernel="forward", **options):
    """Checks a call, and counts the MFMAs of one of its kernels."""
    arguments = dict(zip("qkv", tensors, strict=True), backend="hip", **options)
    check_call(**arguments)  # the first-use check launches too
    with recording() as runs:
        run_call(arguments)
    return executed(runs, "v_mfma", kernel)


@pytest.mark.parametrize("arch", CDNA_ARCHS)
def test_hip_is_the_first_choice(arch):
    with emulating(arch):
        tensors = qkv(70, 70, 128, grad=True)
        for op in ("forward", "backward"):
            decision = attnkit.explain(*tensors, causal=True, op=op)
            assert decision.backend == "hip"
            assert decision.knobs == decision.requested


@pytest.mark.parametrize("kernel", ["forward", "backward_keys", "backward_queries"])
@pytest.mark.parametrize("kind", ["bool", "float", "window"])
def test_hidden_tiles_are_skipped(gfx942, kernel, kind):
    tensors = qkv(256, 256, 32, grad=kernel != "forward")
    block = torch.arange(256) // 64
    keep = block[:, None] == block
    hiding = {
        "bool": {"mask": keep},
        "float": {"mask": torch.randn(256, 256).masked_fill(~keep, -math.inf)},
        "window": {"window": (0, 0)},
    }[kind]
    knobs = {"backward": "split"}
    whole = mfmas(*tensors, kernel=kernel, knobs=knobs)
    assert mfmas(*tensors, kernel=kernel, knobs=knobs, **hiding) * 4 == whole


def test_a_mask_is_read_only_where_it_hides_part_of_a_tile(gfx942):
    tensors = qkv(128, 256, 32)
    mask = torch.ones(128, 256, dtype=torch.bool)

    def reads():
        check_call(*tensors, mask=mask, backend="hip")
        with recording() as runs:
            attnkit.attention(*tensors, mask, backend="hip")
        return executed(runs, "global_load", "forward")

    none = reads()
    mask[3, 70] = False
    one = reads()
    mask[100, 200] = False
    assert reads() - one == one - none > 0


@pytest.mark.parametrize("long_side", ["keys", "queries"])
def test_a_mask_of_more_tiles_than_one_ballot_holds(gfx942, long_side):
    keep = torch.zeros(20, 9000, dtype=torch.bool)
    keep[:, 30:200] = keep[:, 4090:4100] = keep[3:, 8990:] = True
    mask = keep if long_side == "keys" else keep.T
    check_call(*qkv(*mask.shape, 32, grad=True), mask=mask, backend="hip")


def test_faint_tiles_are_skipped_only_with_permission_and_without_nan(gfx942):
    q, k, v = qkv(64, 640, 32)
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, :64, 0] = 24
    whole = mfmas(q, k, v)
    # Each of ten tiles has two products, and nine lose their second.
    assert mfmas(q, k, v, skip_threshold=1e-3) * 20 == whole * 11
    assert mfmas(q, k, v, skip_threshold=1e-30) == whole
    k[0, 0, 300, 5] = math.nan
    assert attnkit.attention(q, k, v, skip_threshold=1e-3, backend="hip").isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rise", RISES)
@pytest.mark.parametrize("arch", ["gfx90a", "gfx942"])
def test_scores_that_rise_from_tile_to_tile(arch, rise, dtype):
    with emulating(arch):
        check_call(*rising(rise, dtype), return_lse=True, backend="hip")


@pytest.mark.parametrize("arch", CDNA_ARCHS)
def test_the_gradients_of_a_handful_of_rows(arch):
    with emulating(arch):
        check_few_rows("hip")


def test_a_captured_gradient_that_sums_whole_rows():
    with emulating("gfx942"):
        check_gradient_over_whole_rows("hip")


@pytest.mark.parametrize("bias", [-1e8, -5e7, -3e7])
@pytest.mark.parametrize(("arch", "dtype"), [("gfx90a", "float16"), ("gfx942", "float8_e4m3fnuz")])
def test_a_bias_that_leaves_the_scores_no_digits_gives_no_overflow(arch, dtype, bias):
    q, k, v = qkv(20, 200, dtype=getattr(torch, dtype))
    with emulating(arch):
        out = attnkit.attention(q, k, v, torch.full((20, 200), bias), backend="hip")
    assert out.abs().max() <= v.float().abs().max()


@pytest.mark.parametrize("cap", [50.0, 1e3, 1e6, 1e20])
def test_a_softcap_far_above_the_scores(gfx942, cap):
    check_call(*qkv(20, 70, 32, dtype=torch.float16, grad=True), softcap=cap, backend="hip")


@pytest.mark.parametrize("arch", CDNA_ARCHS)
def test_dropout_drops_what_the_reference_drops(arch):
    """With equal weights, an identity for v or d_out makes the mask the result."""
    length = 96
    eye = torch.eye(length, dtype=torch.bfloat16).expand(2, 3, length, length)
    arguments = {"dropout_p": 0.4, "dropout_seed": 2**40 + 17}
    arguments |= {"q": torch.zeros_like(eye), "k": eye, "v": eye.clone().requires_grad_()}
    with emulating(arch):
        ours = run_call(arguments | {"backend": "hip"}, eye)
        kept = run_call(arguments | {"backend": "reference"}, eye)["out"] != 0
    assert 0.57 < kept.float().mean() < 0.63
    assert torch.equal(ours["out"] != 0, kept)
    assert torch.equal(ours["d_v"].mT != 0, kept)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_fp8_error_does_not_grow_with_the_keys(arch):
    dtype = getattr(torch, NATIVE_FP8[arch][0])

    def error(kv_len):
        q, k, v = qkv(16, kv_len, dtype=torch.float32)
        q, k, v = (tensor.to(dtype) for tensor in (q, k, v + 1))
        exact = oracle(q, k, v)[0]
        with emulating(arch):
            return (attnkit.attention(q, k, v, backend="hip") - exact).norm() / exact.norm()

    assert error(131072) <= 2 * error(4096) <= 0.1


@pytest.mark.parametrize("sink", [0, 9000])
def test_many_faint_fp8_weights_add_up(gfx942, sink):
    """One key with no value takes most of the weight, as an attention sink does."""
    q, k, v = qkv(4, 20000, dtype=torch.float32)
    q[..., 0], k[..., 0], v = 8, 0, v + 1
    k[:, :, sink, 0], v[:, :, sink] = 14, 0
    check_call(*(x.to(torch.float8_e4m3fnuz) for x in (q, k, v)), backend="hip", return_lse=True)


@pytest.mark.parametrize("sequences", [255, 256, 17000])
def test_the_offsets_of_a_long_batch_are_checked(gfx942, sequences, monkeypatch):
    monkeypatch.setattr(faults, "checks_now", lambda indices: False)
    x = qkv(3, 3, 32)[0][0].transpose(0, 1)
    good = (torch.arange(sequences + 1) * 3 // sequences).int()
    assert not attnkit.varlen_attention(x, x, x, good, good, backend="hip").isnan().any()
    attnkit.check("cpu")
    for index in (sequences // 2, sequences):
        bad = good.clone()
        bad[index] = 0
        assert attnkit.varlen_attention(x, x, x, good, bad, backend="hip").isnan().all()
        with pytest.raises(attnkit.InputError, match=rf"cu_seqlens_k\[{index}\]"):
            attnkit.check("cpu")


@pytest.mark.parametrize(
    ("arch", "dtype", "words"),
    [
        ("gfx90a", torch.float8_e4m3fn, "no FP8 format"),
        ("gfx942", torch.float8_e4m3fn, "multiplies float8_e4m3fnuz"),
        ("gfx950", torch.float8_e5m2fnuz, "multiplies float8_e4m3fn and"),
        ("gfx938", torch.float8_e4m3fn, "no FP8 format on a DCU"),
    ],
)
def test_what_the_chip_cannot_multiply_is_declined(arch, dtype, words):
    with emulating(arch), pytest.raises(attnkit.NoBackendError, match=words):
        attnkit.attention(*qkv(5, 5, dtype=dtype), backend="hip")


def test_offsets_past_32_bits(gfx942):
    """The storage is never touched outside the views, so it takes no memory."""
    far = 2**31 + 64

    def spread(values):
        strides = (far, *values.stride()[1:])
        storage = torch.empty(far + values[0].numel(), dtype=values.dtype)
        return storage.as_strided(values.shape, strides).copy_(values)

    q, k, v = (tensor.view(2, 1, 40, 32) for tensor in qkv(80, 80, 32))
    mask = spread(torch.rand(2, 1, 40, 40) < 0.7)
    tensors = (spread(q).requires_grad_(), spread(k), v)
    check_call(*tensors, spread(v), mask=mask, backend="hip")


def test_a_grid_too_long_for_one_axis_is_folded(monkeypatch):
    assert building.folded_grid(5) == (5, 1)
    assert building.folded_grid(2**22 + 1) == (2**22, 2)
    with pytest.raises(attnkit.AttnkitError, match="workgroups"):
        building.folded_grid(2**31)
    # Only the first workgroups of that grid's two rows run.
    monkeypatch.setattr(masks, "folded_grid", lambda count: (2, 2))
    mask = torch.ones(2**22 + 1, 1, 1, 1, dtype=torch.bool)
    mask[-1] = False
    steps = Recorder(call := ForwardCall(q=mask, k=mask, v=mask, scale=1.0))
    cells = masks.scan_mask(steps, steps.call.q, describe_device("gfx942", emulated=True))
    cells = steps.finish([cells]).run(inputs_of(call))[0].flatten()
    assert cells[[0, 1, -1]].tolist() == [1, 1, 2]


@pytest.mark.parametrize(("workgroups", "copies"), [(304, 1), (160, 2), (80, 6), (1, 6)])
def test_few_kv_heads_are_shared_out_until_the_chip_is_full(workgroups, copies):
    assert backward.head_copies(6, workgroups, 304) == copies


def test_a_group_shared_out_in_part(gfx942, monkeypatch):
    monkeypatch.setattr(backward, "head_copies", lambda *sizes: 2)
    q = qkv(40, 70, 32, heads=12, grad=True)[0]
    check_call(q, *qkv(40, 70, 32, heads=2, grad=True)[1:], causal=True, backend="hip")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_one_plan_takes_masks_of_any_float_dtype(gfx942, dtype):
    for keys in (128, 77):  # with and without vector loads
        mask = torch.randn(20, keys, generator=torch.Generator().manual_seed(0)).to(dtype)
        mask[3], mask[5, :70] = torch.finfo(dtype).min, -math.inf
        check_call(*qkv(20, keys, 32), mask=mask, return_lse=True, backend="hip")


def decoding(**options):
    """Checks one query for each of eight heads on 2100 keys, and returns the launches' grids."""
    q, k, v = qkv(1, 2100, 32, heads=8)
    arguments = {"q": q, "k": k[:, :2], "v": v[:, :2], "return_lse": True, **options}
    assert attnkit.explain(**arguments).backend == "hip"
    check_call(**arguments)
    with recording() as runs:
        run_call(arguments)
    return {run.code.name.removeprefix("attnkit_"): run.grid for run in runs}


def test_decoding_splits_the_keys_and_reads_each_kv_head_once(gfx942):
    assert decoding(causal=True)["forward"] == (2, 1, 4)
    assert decoding(causal=True, q_offset=1500, window=(1100, None))["forward"] == (2, 1, 2)
    assert "merge" not in decoding(window=(100, 0))
    assert decoding(causal=True, q_offset=-1)["forward"][0] == 8  # it sees no key
    for heads in (1, 8):
        mask = torch.rand(1, heads, 1, 2100, generator=torch.Generator().manual_seed(0)) < 0.5
        mask[..., :600] = False
        assert decoding(mask=mask, window=(2060, 0))["forward"] == (2, 1, 4)
    assert decoding(sinks=torch.arange(8.0))["forward"] == (8, 1, 4)


def run_emulated(arch, *command):
    environment = os.environ | {"ATTNKIT_EMULATE": arch}
    result = subprocess.run(
        [sys.executable, "-m", *command], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    return result.stdout


def test_the_edge_cases_of_all_backends():
    arguments = ("tests/ops/test_edge_cases.py", "-k", "hip", "-v", "-p", "no:cacheprovider")
    assert run_emulated("gfx942", "pytest", *arguments).count("PASSED") > 50


def test_selftest():
    command = ("selftest", "--backend", "hip", "--cases", "1", "--json")
    report = json.loads(run_emulated("gfx950", "attnkit", *command))
    assert report["passed"]
    assert {row["op"]: row["passed"] for row in report["results"]} == dict.fromkeys(OPS, 1)
