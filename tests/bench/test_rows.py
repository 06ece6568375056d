import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

import attnkit
from attnkit.bench import peers, vllm_kernels, worker
from attnkit.bench.contestants import DeclinedError
from attnkit.bench.dense import Dense
from attnkit.bench.request import Finished, Request
from attnkit.bench.rows import GROUPS, group_of_shapes
from tests.bench.faulty import Faulty

CPU = torch.device("cpu")
IN_NEW_PROCESSES = ("first-call", "everyday-stalls")


def run(*selectors, **options):
    messages = []
    worker.work(Request(selectors=selectors, tiny=True, rounds=1, **options), messages.append)
    return [message.row for message in messages if isinstance(message, Finished)]


@pytest.mark.parametrize("group", [name for name in GROUPS if name not in IN_NEW_PROCESSES])
def test_every_row_runs_and_is_right(group):
    # FlexAttention is left out: compiling it takes minutes.
    rivals = "torch", "matmuls", "cublas", "own-causal", "own-varlen", "own-bf16", "own-even"
    rivals += ("own-native", "fa2", "own-blocks", "own-arguments", "own-split")
    rows = run(group, contestants=("attnkit", *rivals), warm=True)
    assert len(rows) == len(GROUPS[group].rows)
    for row in rows:
        statuses = {name: outcome.status for name, outcome in row.outcomes.items()}
        assert set(statuses.values()) <= {"ok", "declined"}, row
        assert all(statuses[name] == "ok" for name in {"attnkit", *row.peers} & set(statuses)), row


def test_a_suite_selects_all_its_groups():
    rows = worker.select_rows(Request(selectors=("everyday",), tiny=True), GROUPS)
    groups = {name.partition(".")[0] for name in rows}
    assert groups == {name for name in GROUPS if name.startswith("everyday-")}
    assert len(groups) == 9


def test_the_block_mask_and_the_work_are_those_of_torch_s_blocks():
    from torch.nn.attention.flex_attention import create_block_mask

    inputs = GROUPS["functions-bare"].rows[6].workload.tiny().inputs(CPU)
    ours, length = inputs.blocks, inputs.shape.length
    theirs = create_block_mask(ours.mask_mod, None, None, length, length, CPU)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name))
    pairs = int(theirs.to_dense().sum()) * 128**2
    assert inputs.entry("attnkit").work == 2 * inputs.shape.heads * pairs * 256


def test_eager_rows_give_the_time_of_one_step():
    (row,) = run("everyday-training.2")
    assert set(row.outcomes) == {"default", "torch"}
    for outcome in row.outcomes.values():
        assert outcome.value == pytest.approx(outcome.seconds / 20 * 1e6)


@pytest.mark.parametrize(("row", "gradient"), [(4, "k"), (8, "mask"), (15, "q")])
def test_a_wrong_gradient_of_an_everyday_row_is_noticed(row, gradient):
    def fault(found):
        return replace(found, **{gradient: getattr(found, gradient) * 1.05})

    attnkit.register_backend(Faulty("faulty", fault, "backward"))
    try:
        (found,) = run(f"everyday-training.{row}", contestants=("faulty",), warm=True)
    finally:
        attnkit.unregister_backend("faulty")
    assert found.outcomes["faulty"].status == "wrong"


def test_the_stall_rows_time_the_first_step_and_the_slowest_other():
    first, slowest = run("everyday-stalls")
    assert (first.unit, slowest.unit) == ("s", "ms")
    assert min(first.value("default"), slowest.value("default")) > 0


def test_rates_follow_from_work_and_time():
    (row,) = run(shapes=("1x64x2x32/16,causal,train",), contestants=("attnkit", "torch"))
    ours, theirs = row.outcomes["attnkit"], row.outcomes["torch"]
    flops = 3.5 * 2 * 2 * (64 * 65 // 2) * (32 + 16)
    assert ours.value == pytest.approx(flops / ours.seconds / 1e12)
    assert row.ratio("attnkit", "torch") == pytest.approx(theirs.seconds / ours.seconds)


@pytest.mark.parametrize(
    ("options", "pairs"),
    [
        ({"causal": True, "window": 4}, 2 * (1 + 2 + 3 + 4 * 13)),
        ({"mask": "padding"}, 16 * 16 + 16 * 9),
        ({"mask": "causal"}, 2 * 136),
    ],
)
def test_only_visible_pairs_count_as_work(options, pairs):
    entry = Dense(2, 16, 1, 1, 8, **options).prepare(CPU)("default")
    assert entry.work == 2 * pairs * 16


def one_head_off(result):
    result[0][-1, -1] *= 1.05
    return result


def one_nan(result):
    result[0][0, 0, -1, 0] = torch.nan
    return result


def raising(result):
    raise RuntimeError("the kernel is broken")


@pytest.mark.parametrize(
    ("fault", "op", "status"),
    [
        (one_head_off, "forward", "wrong"),
        (one_nan, "forward", "wrong"),
        (lambda found: replace(found, k=found.k * 1.05), "backward", "wrong"),
        (raising, "forward", "failed"),
    ],
)
def test_a_faulty_contestant_is_not_timed_and_the_rest_are(fault, op, status):
    attnkit.register_backend(Faulty("faulty", fault, op))
    try:
        (row,) = run("training.4", contestants=("faulty", "reference"))
    finally:
        attnkit.unregister_backend("faulty")
    assert (row.outcomes["faulty"].status, row.value("faulty")) == (status, None)
    assert row.value("reference") > 0


@pytest.mark.parametrize(
    ("message", "raised"),
    [("This flash attention build does not support FP16.", DeclinedError), ("bad", RuntimeError)],
)
def test_what_fa3_was_built_without_is_declined(monkeypatch, message, raised):
    module = mock.Mock(flash_attn_func=mock.Mock(side_effect=RuntimeError(message)))
    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", module)
    with pytest.raises(raised, match=message):
        peers.flash("fa3")(*torch.zeros(3, 1, 1, 1, 8))


@pytest.mark.parametrize("row", ["engines.11", "engines.21", "engines.22", "engines.23"])
def test_without_vllm_s_kernels_only_their_cells_are_empty(monkeypatch, row):
    monkeypatch.setattr(vllm_kernels, "find_spec", lambda name: None)
    monkeypatch.setattr(vllm_kernels, "_operators", vllm_kernels._operators.__wrapped__)
    (found,) = run(row, warm=True)
    assert found.outcomes["attnkit"].status == "ok"
    assert {found.outcomes[peer].note for peer in found.peers} == {
        "needs the package vllm, built for CUDA"
    }


def test_a_shape_reads_as_its_label():
    (row,) = group_of_shapes(("2x5003x32/8x192/128, causal,float16,train",)).rows
    assert row.workload.label == "2x5003x32/8x192/128, causal, float16, train"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selectors": ("forwards",)}, "group is 'forwards'"),
        ({"selectors": ("forward.11",)}, r"forward\.1 to forward\.10"),
        ({"contestants": ("fa5",)}, "contestant is 'fa5'"),
        ({"contestants": ("triton:block_m",)}, "block_m=128"),
        ({"shapes": ("2x0x4x64",)}, "BxLxH"),
        ({"shapes": ("2x8x4/3x64",)}, "must divide"),
    ],
)
def test_bad_requests_are_named(options, message):
    with pytest.raises(attnkit.InputError, match=message):
        worker.work(Request(tiny=True, **options), print)
