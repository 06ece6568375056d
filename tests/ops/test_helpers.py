"""`merge_attention`, `attention_weights`, `alibi_slopes` and `explain`."""

import math
from itertools import islice

import pytest
import torch
from torch.autograd import gradgradcheck

import attnkit
from attnkit.testing import Shape, check_results, make_arguments, oracle, random_cases
from tests.ops.support import BACKENDS, DEVICE, TARGET, normal, packed, qkv

EXACT = {"dtype": torch.float64, "grad": True}


def assert_same_with_gradients(found, expected, leaves):
    torch.testing.assert_close(found, expected)
    seeds = [normal(*result.shape, dtype=result.dtype) for result in expected]
    torch.testing.assert_close(
        torch.autograd.grad(found, leaves, seeds), torch.autograd.grad(expected, leaves, seeds)
    )


@pytest.mark.parametrize("layout", ["bhld", "blhd"])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_merged_parts_are_the_whole(layout, with_sinks):
    q, k, v = leaves = qkv(12, 9, batch=2, heads=4, kv_heads=2, dim=8, **EXACT)
    sinks = normal(4, **EXACT) if with_sinks else None
    turn = (lambda x: x.transpose(1, 2)) if layout == "blhd" else (lambda x: x)
    parts = [
        attnkit.attention(
            *map(turn, (q, k[:, :, start:stop], v[:, :, start:stop])),
            causal=True,
            q_offset=-3 - start,
            layout=layout,
            return_lse=True,
            sinks=None if start else sinks,
        )
        for start, stop in ((0, 4), (4, 4), (4, 9))
    ]
    found = attnkit.merge_attention(*zip(*parts, strict=True), layout=layout)
    expected = oracle(*map(turn, leaves), causal=True, sinks=sinks, layout=layout)
    assert_same_with_gradients(found, expected, [*leaves, *[sinks] * with_sinks])


def test_merged_packed_parts_are_the_whole():
    whole = packed([3, 2], [4, 6], tail=2, dim=8, **EXACT)
    halves = whole["cu_seqlens_k"] // 2
    parts = [
        attnkit.varlen_attention(
            **whole | {"k": whole["k"][i::2], "v": whole["v"][i::2], "cu_seqlens_k": halves},
            return_lse=True,
        )
        for i in range(2)
    ]
    found = attnkit.merge_attention(*zip(*parts, strict=True), layout="thd")
    expected = attnkit.varlen_attention(**whole, return_lse=True)
    assert_same_with_gradients(found, expected, [whole[name] for name in "qkv"])


def test_merging_keeps_empty_rows_empty_and_nan_visible():
    outs = torch.zeros(2, 1, 1, 2, 4, dtype=torch.bfloat16, requires_grad=True)
    lses = torch.full((2, 1, 1, 2), -math.inf)
    lses[0, 0, 0, 1] = math.nan
    out, lse = attnkit.merge_attention(outs, lses.requires_grad_())
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert out[0, 0, 0].tolist() == [0] * 4
    assert lse[0, 0, 0] == -math.inf
    assert out[0, 0, 1].isnan().all()
    assert lse[0, 0, 1].isnan()
    (out.sum() + lse.sum()).backward()
    assert not lses.grad[:, 0, 0, 0].any()
    assert not outs.grad[:, 0, 0, 0].any()


OUT, LSE = torch.zeros(1, 2, 3, 4), torch.zeros(1, 2, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], []), "outs is .*at least one"),
        (([OUT, OUT], [LSE]), r"len\(lses\) is 1"),
        (([OUT, OUT[..., :2]], [LSE, LSE]), r"outs\[1\] is .*\(1, 2, 3, 2\).*\(1, 2, 3, 4\)"),
        (([OUT, OUT.half()], [LSE, LSE]), r"outs\[1\] is a tensor of float16"),
        (([OUT], [LSE], "blhd"), r"lses\[0\] is .*\(1, 2, 3\).*\(1, 3, 2\)"),
        (([OUT], [LSE], "thd"), r"outs\[0\] is .*3 axes"),
        (([OUT], [LSE], "tdh"), "layout is 'tdh'"),
    ],
)
def test_bad_parts(arguments, message):
    with pytest.raises(attnkit.InputError, match=message):
        attnkit.merge_attention(*arguments)


def test_the_weights_are_attention_over_identity_values():
    shapes = [Shape(2, 11, 17)]
    stream = random_cases(BACKENDS["reference"], TARGET, shapes=shapes)
    for case in islice((case for case in stream if "varlen" not in case.features), 60):
        arguments = make_arguments(case, shapes[0], DEVICE) | {"v_scale": None}
        if "dropout" in case.features:
            arguments.setdefault("dropout_seed", 3)
        v, token_major = arguments.pop("v"), arguments["layout"] == "blhd"
        identity = torch.eye(17, device=DEVICE).to(v.dtype).expand(2, case.heads[1], 17, 17)
        result = attnkit.attention_weights(**arguments)
        found = {"out": result[0], "lse": result[1]} if "lse" in case.features else {"out": result}
        if token_major:
            found["out"], identity = found["out"].transpose(1, 2), identity.transpose(1, 2)
        check_results(found, arguments | {"v": identity})


def test_the_weights_show_the_dropout_of_a_call_with_the_same_generator_state():
    q, k, v = qkv(12, 9, dtype=torch.float32)
    torch.manual_seed(5)
    out = attnkit.attention(q, k, v, dropout_p=0.5)
    torch.manual_seed(5)
    torch.testing.assert_close(attnkit.attention_weights(q, k, dropout_p=0.5) @ v, out)


def test_the_weights_have_a_second_derivative():
    q, k, _ = qkv(4, 3, dim=2, **EXACT)
    assert gradgradcheck(lambda q, k: attnkit.attention_weights(q, k, causal=True), (q, k))


def test_the_usual_slopes():
    assert attnkit.alibi_slopes(8).tolist() == [2.0**-n for n in range(1, 9)]
    assert attnkit.alibi_slopes(6).tolist() == [2.0**-n for n in (2, 4, 6, 8, 1, 3)]
    assert attnkit.alibi_slopes(1, max_bias=3).tolist() == [0.125]
    assert attnkit.alibi_slopes(3).dtype == torch.float32
    with pytest.raises(attnkit.InputError, match="heads is 0"):
        attnkit.alibi_slopes(0)


def test_explain_gives_every_reason_and_runs_nothing():
    tensors = [tensor.cpu() for tensor in qkv(12, 9)]
    state = torch.get_rng_state()
    decision = attnkit.explain(*tensors, softcap=2.0, dropout_p=0.1)
    assert decision.backend == "reference"
    softcap, dropout = decision.rejected["sdpa"]
    assert "(softcap)" in softcap
    assert "no dropout on a CPU" in dropout
    assert torch.equal(torch.get_rng_state(), state)
    assert "policies/cpu.yaml" in str(attnkit.explain(*tensors))


def test_explain_takes_either_call_for_either_pass():
    arguments = packed([3, 2], [4, 6])
    problem = attnkit.explain(*arguments.values(), 3, op="backward").problem
    assert (problem.op, problem.batch, problem.q_len, problem.kv_len) == ("backward", 2, 3, 10)
    assert problem.features == {"varlen", "grad"}
    assert attnkit.explain(**arguments, max_seqlen_q=3, op="backward").problem == problem
    with pytest.raises(attnkit.InputError, match=r"op is 'sideways'.*forward, backward"):
        attnkit.explain(**arguments, op="sideways")
    with pytest.raises(attnkit.InputError, match="attention has no option casual"):
        attnkit.explain(*qkv(3, 3), casual=True)


def test_deterministic_follows_torch_and_the_policy_unless_it_is_given():
    def required(**options):
        return "deterministic" in attnkit.explain(*qkv(3, 3), **options).problem.features

    assert [required(), required(deterministic=True)] == [False, True]
    assert required(policy="deterministic")
    assert not required(policy="deterministic", deterministic=False)
    torch.use_deterministic_algorithms(True)
    try:
        assert [required(), required(deterministic=False)] == [True, False]
    finally:
        torch.use_deterministic_algorithms(False)
