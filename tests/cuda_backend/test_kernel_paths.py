"""Paths of the dense Hopper kernels that only certain shapes and layouts take.

They run on a Hopper if there is one, and otherwise on the CPU simulator.
"""

import pytest
import torch

import attnkit
from attnkit.backends.cuda import backward, backward_passes, forward, passes, runtime
from attnkit.ops import into
from attnkit.testing import check_call, check_results
from tests.ops.support import ON_GPU, normal, packed, qkv

pytestmark = pytest.mark.usefixtures("hopper")

BF16 = {"dtype": torch.bfloat16}


@pytest.mark.parametrize(
    ("view", "staged"),
    [
        (lambda x: x[..., :200].contiguous(), True),
        (lambda x: x[:1, :, :, 8:208], True),
        (lambda x: x[:, :1, :, :200], True),
        (lambda x: x[:1, :1, :, :200].expand(2, 2, -1, -1), True),
        (lambda x: x[..., 1:201], False),
        (lambda x: x[..., :400:2], False),
        (lambda x: x[..., :200].float(), False),
    ],
    ids=["whole", "slice", "one head", "expanded", "misaligned", "strided", "float32"],
)
def test_a_bias_comes_by_the_copy_engine_where_its_layout_allows(watch, view, staged):
    maps, bias = watch(forward, "mask_map"), 3 * normal(2, 2, 150, 400, **BF16)
    # Tiles that are all zeros, all hidden and partly hidden, among those that add something.
    bias[0, :, :64, :80] = 0
    bias[1, :, 64:128, 60:140] = -torch.inf
    bias[:, :, 140] = torch.finfo(bias.dtype).min
    check_call(*qkv(150, 200, batch=2, **BF16), mask=view(bias), return_lse=True, backend="cuda")
    assert [found is not None for found in maps] == [staged]


@pytest.mark.parametrize("tile", [(64, 80), (128, 128), (192, 64)], ids=str)
def test_a_staged_bias_in_other_tiles(watch, tile):
    maps, half = watch(forward, "mask_map"), {"dtype": torch.float16}
    options = {"causal": True, "mask_scale": normal(2, dtype=torch.float32)}
    options |= {"backend": "cuda", "knobs": {"block_m": tile[0], "block_n": tile[1]}}
    check_call(*qkv(210, 264, **half), mask=normal(2, 210, 264, **half), **options)
    assert any(maps)


@pytest.mark.parametrize(("heads", "rows"), [(4, 128), (12, 128), (6, 192)])
def test_query_heads_that_share_their_keys_share_a_block(heads, rows):
    lengths = [130, 1, 0, 70]
    call = packed(lengths, lengths, heads=heads, kv_heads=2, tail=9, dim=96, **BF16)
    call |= {"causal": True, "sinks": normal(heads, dtype=torch.float32), "backend": "cuda"}
    call["knobs"] = {"schedule": "grouped", "block_m": rows, "block_n": 64}
    assert call["knobs"].items() <= attnkit.explain(**call).knobs.items()
    check_call(**call, return_lse=True)


@pytest.mark.parametrize(("heads", "grouped"), [(8, True), (7, False), (1, False)])
def test_short_documents_are_grouped_by_default_where_heads_pair_up(heads, grouped):
    call = packed([300, 20], [300, 20], heads=heads, kv_heads=1, dim=128, **BF16)
    knobs = attnkit.explain(**call, causal=True, backend="cuda").knobs
    assert (knobs["schedule"] == "grouped", knobs["block_m"]) == (grouped, 128 if grouped else 64)


def test_a_staged_store_writes_only_its_own_rows_and_channels(watch, monkeypatch):
    # On a CPU the offsets are checked at once, and the result is then copied.
    monkeypatch.setattr(into.faults, "checks_now", lambda out: False)
    copies, call = watch(into, "copy_out"), packed([17, 70], [17, 70], dim=40, **BF16)
    room = call["q"].new_full((120, 2, 40), 7)
    for _ in range(4):  # Only a call that has repeated writes straight to `out`.
        copies.clear()
        out = attnkit.varlen_attention(**call, backend="cuda", out=room[16:103])
    assert not copies
    check_results({"out": out}, call)
    assert (room[:16] == 7).all()
    assert (room[103:] == 7).all()


@pytest.mark.parametrize("shares", [2, 3])
def test_seven_query_heads_in_unequal_shares(monkeypatch, shares):
    monkeypatch.setattr(backward, "group_shares", lambda *_: shares)
    inputs = qkv(70, 70, heads=14, kv_heads=2, grad=True, **BF16)
    check_call(*inputs, causal=True, backend="cuda")


@pytest.mark.skipif(not ON_GPU, reason="takes the simulator too long")
def test_a_share_for_each_of_very_many_query_heads(monkeypatch):
    heads = 70_000
    monkeypatch.setattr(backward, "group_shares", lambda *_: heads)
    q, k, v = qkv(2, 8, heads=heads, kv_heads=1, dim=8, grad=True, **BF16)
    d_out = torch.zeros_like(q)
    d_out[:, -1] = 1
    check_call(q, k, v, d_out, backend="cuda")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_small_shared_bias_sums_its_gradient_in_copies(watch, dtype):
    gradients = watch(backward, "_mask_gradient")
    inputs = qkv(9, 11, batch=65, dim=32, grad=True, **BF16)
    check_call(*inputs, mask=normal(9, 11, dtype=dtype, grad=True), backend="cuda")
    assert [copies for _, _, copies in gradients] == [32]


@pytest.mark.parametrize("keys", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_head_dims_192_and_128_take_one_backward_pass(dtype, keys):
    q, k, _ = qkv(200, 200, dim=192, dtype=dtype, grad=True)
    v = normal(1, 2, 200, 128, dtype=dtype, grad=True)
    options = {"causal": True, "backend": "cuda"}
    options["knobs"] = {"backward": "fused", "block_m": 64, "block_n": keys}
    decision = attnkit.explain(q, k, v, op="backward", **options)
    (only,) = backward_passes.pass_shapes(decision.problem, decision.knobs)
    assert only.late_dp
    check_call(q, k, v, **options)


@pytest.mark.parametrize(("q_len", "kv_len", "shares"), [(330, 330, 1), (500, 260, 2)])
def test_paired_tiles_take_each_tile_of_rows_for_all_their_heads(
    monkeypatch, q_len, kv_len, shares
):
    monkeypatch.setattr(backward, "group_shares", lambda *_: shares)
    inputs = qkv(q_len, kv_len, heads=6, kv_heads=2, grad=True, **BF16)
    options = {"causal": True, "dropout_p": 0.2, "dropout_seed": 5, "backend": "cuda"}
    options["alibi_slopes"] = normal(6, dtype=torch.float32).abs() / 50
    options["knobs"] = {"schedule": "paired", "backward": "fused", "block_m": 64, "block_n": 64}
    assert attnkit.explain(*inputs, op="backward", **options).knobs["schedule"] == "paired"
    check_call(*inputs, **options)


@pytest.mark.parametrize(("heads", "section", "tail"), [(11, 1, 5), (13, 3, 6), (5, 5, 0)])
def test_a_wider_last_section_leaves_out_no_tile(watch, monkeypatch, heads, section, tail):
    monkeypatch.setattr(passes, "_sections", lambda *_: (section, tail))
    schedules, inputs = (
        watch(passes.Pass, "schedule"),
        qkv(70, 70, heads=heads, kv_heads=heads, grad=True, **BF16),
    )
    # So few units that the tiles take several waves.
    narrow = runtime.gpu_at(inputs[0].device)._replace(units=2)
    for module in (forward, backward):
        monkeypatch.setattr(module, "gpu_at", lambda device: narrow)
    knobs = {"schedule": "tiles", "block_m": 64, "block_n": 64}
    check_call(*inputs, mask=lambda b, h, i, j: (i + h) % 5 != j % 5, backend="cuda", knobs=knobs)
    assert {schedule.fields[2:4] for schedule in schedules} == {(section, tail)}
