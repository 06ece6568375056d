"""Scenarios of what context parallelism computes."""

import pytest
import torch
import torch.distributed as dist

import attnkit
from attnkit import masks
from attnkit.distributed import gather, shard, ulysses_attention
from attnkit.testing import assert_accurate, oracle
from tests.distributed.support import matches_one_process, tensors


def documents_match_a_mask(function):
    """45 tokens, which the shards pad. On a GPU there are 25 times as many."""
    on_gpu = dist.get_backend() == "nccl"
    times, dim, dtype = (25, 128, torch.bfloat16) if on_gpu else (1, 16, torch.float64)
    slopes, sinks = torch.arange(8.0).view(2, 4) / 16 / times, torch.arange(4.0)
    for rows, options in [
        ([[0, 45]], {}),
        ([[0, 2, 2, 5, 12, 30, 31, 45]], {"causal": True, "alibi_slopes": slopes}),
        ([[7, 9, 10, 40], [0, 3, 25]], {"window": (9, 4), "alibi_slopes": slopes}),
        ([[0], [0, 1, 2, 3, 44]], {"causal": True, "sinks": sinks, "balanced": False}),
    ]:
        balanced = options.pop("balanced", True)
        rows = [[offset * times for offset in row] for row in rows]
        sizes = {"q_len": 45 * times, "kv_len": 45 * times, "dim": dim, "value_dim": dim}
        whole, tokens = tensors(**sizes, dtype=dtype), torch.arange(45 * times)
        numbers = torch.stack(
            [torch.bucketize(tokens, torch.tensor(row), right=True) for row in rows]
        )
        real = (numbers > 0) & (numbers < torch.tensor([[len(row)] for row in rows]))
        mask = ((numbers[:, :, None] == numbers[:, None]) & real[:, None])[:, None]
        d_out = torch.randn_like(whole[0])
        # Padding may hold anything.
        shards = [shard(x, 2, balanced=balanced, pad=1e4) for x in whole]
        given = rows if len(rows) > 1 else torch.tensor(rows[0])
        results = function(*shards, cu_seqlens=given, balanced=balanced, return_lse=True, **options)
        out, lse = (gather(x, 2, balanced=balanced)[:, :, : len(tokens)] for x in results)
        found = [out, lse, *(x.contiguous() for x in torch.autograd.grad(out, whole, d_out))]
        for gradient in found[2:]:
            dist.all_reduce(gradient)
        expected = []
        for precision in (torch.float64, dtype if on_gpu else torch.float32):
            out, lse = oracle(*whole, mask, dtype=precision, **options)
            expected.append([out, lse, *torch.autograd.grad(out, whole, d_out.to(out))])
        for index, three in enumerate(zip(found, *expected, strict=True)):
            assert_accurate(*three, dtype=dtype, gradient=index > 1, name=f"{rows}, {index}")


def functions_get_the_whole_calls_indices(function):
    on_gpu = dist.get_backend() == "nccl"
    times, dim, dtype = (25, 128, torch.bfloat16) if on_gpu else (1, 16, torch.float64)
    length = 48 * times
    whole = tensors(q_len=length, kv_len=length, dim=dim, value_dim=dim, dtype=dtype)
    table = torch.randn(
        2, 4, 9, dtype=torch.promote_types(dtype, torch.float32), requires_grad=True
    )
    colours, d_out = torch.randint(3, (2, length)), torch.randn_like(whole[0])

    def mask(b, h, i, j):
        return (colours[b, i] == colours[b, j]) | (j < h)

    def score_mod(score, b, h, i, j):
        # A tensor that is made inside the function is another one in each block.
        return score * table.sigmoid()[b, h, j % 9] + table[b, h, (i - j).clamp(-4, 4) + 4]

    for rows, options in [
        (None, {"causal": True, "q_offset": -2}),
        (None, {"balanced": False}),
        ([[0, 2, 5, 30, 48], [0, 3, 25, 27, 48]], {}),
    ]:
        balanced, dense = options.pop("balanced", True), mask
        if rows:
            rows = [[offset * times for offset in row] for row in rows]
            ids = torch.stack(
                [
                    torch.bucketize(torch.arange(length), torch.tensor(row), right=True)
                    for row in rows
                ]
            )
            dense = masks.documents(ids) & mask
        shards = [shard(x, 2, balanced=balanced) for x in whole]
        options["score_mod"] = score_mod
        out = function(*shards, mask, cu_seqlens=rows, balanced=balanced, **options)
        out = gather(out, 2, balanced=balanced)
        found = [out, *(x.contiguous() for x in torch.autograd.grad(out, [*whole, table], d_out))]
        for gradient in found[1:]:
            dist.all_reduce(gradient)
        expected = []
        for precision in (torch.float64, dtype if on_gpu else torch.float32):
            out, _ = oracle(*whole, dense, dtype=precision, **options)
            expected.append([out, *torch.autograd.grad(out, [*whole, table], d_out.to(out))])
        for index, three in enumerate(zip(found, *expected, strict=True)):
            assert_accurate(*three, dtype=dtype, gradient=index > 0, name=f"{rows}, {index}")


def rows_hidden_by_a_number_give_the_mean_of_their_values(function):
    whole = tensors(dtype=torch.float32)
    fills = torch.tensor([-1e9, -3e38, -1e6, 3e7])
    table = torch.randn(4, 7, requires_grad=True)

    def score_mod(score, b, h, i, j):
        return torch.where((i > 30) & ((i + b) % 3 > 0), fills[i % 4], score + table[h, j % 7])

    sinks, d_out = torch.tensor([0.0, -1e20, 1.0, -1e20]), torch.randn_like(whole[0])
    documents = torch.bucketize(torch.arange(48), torch.tensor([5, 35]), right=True)
    for offsets, options in [
        (None, {"causal": True, "q_offset": -2}),
        (None, {"sinks": sinks.requires_grad_(), "window": (20, 3)}),
        ([0, 5, 35, 48], {"causal": True}),
    ]:
        leaves = [*whole, table, *[sinks] * ("sinks" in options)]
        options["score_mod"] = score_mod
        shards = [shard(x, 2) for x in whole]
        out, lse = function(*shards, cu_seqlens=offsets, return_lse=True, **options)
        out, lse = gather(out, 2), gather(lse, 2)
        gradients = [x.contiguous() for x in torch.autograd.grad(out, leaves, d_out)]
        for gradient in gradients:
            dist.all_reduce(gradient)
        exact = oracle(*whole, documents[:, None] == documents if offsets else None, **options)
        expected = *exact, *torch.autograd.grad(exact[0], leaves, d_out.double())
        for ours, theirs in zip((out, lse, *gradients), expected, strict=True):
            torch.testing.assert_close(ours, theirs.float(), rtol=1e-4, atol=1e-4)


def a_table_alone_may_need_a_gradient(function):
    shards, table = [shard(x.detach(), 2) for x in tensors()], torch.ones(48, requires_grad=True)
    # Under ring attention only the first rank has any work.
    out = function(*shards, cu_seqlens=[0, 3], score_mod=lambda s, b, h, i, j: s * table[j])
    out.square().sum().backward()
    dist.all_reduce(table.grad)
    assert table.grad.count_nonzero() == table.grad[:3].count_nonzero() == 3


def masks_follow_their_heads():
    bias = {"extra": lambda: {"mask": torch.randn(4, 48, 48).double()}}
    matches_one_process(ulysses_attention, **bias)
    matches_one_process(ulysses_attention, mask=torch.arange(48) % 3 > 0)


def dropout_is_the_same_in_both_passes(function):
    q, k, _ = tensors(kv_heads=4)
    # With the identity as values, the output is the weights, and so is dV's transpose.
    v = torch.eye(48).double().repeat(2, 4, 1, 1).requires_grad_()
    weights = function(*(shard(x, 2) for x in (q, k, v)), causal=True, dropout_p=0.25)
    (d_v,) = torch.autograd.grad(weights, v, shard(v.detach(), 2))
    dist.all_reduce(d_v)
    weights, undropped = gather(weights, 2), oracle(q, k, v, causal=True)[0]
    torch.testing.assert_close(d_v.mT, weights)
    torch.testing.assert_close(weights, undropped * (weights != 0) / 0.75)
    kept = weights.count_nonzero() / undropped.count_nonzero()
    assert kept.item() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(weights[:, 0] == 0, weights[:, 2] == 0)


def shards_round_trip():
    size, rank = dist.get_world_size(), dist.get_rank()
    x = torch.arange(4.0 * size, requires_grad=True)
    assert shard(x, 0).tolist() == [
        2 * rank,
        2 * rank + 1,
        *(4 * size - 2 * rank - n for n in (2, 1)),
    ]
    whole = gather(shard(x, -1), -1)
    assert torch.equal(whole, x)
    assert torch.equal(shard(torch.autograd.grad(whole, x, x)[0], 0), shard(x, 0))
    with pytest.raises(attnkit.InputError, match=f"multiple of {2 * size}"):
        shard(x[1:], 0)
    with pytest.raises(attnkit.InputError, match="same call"):
        gather(torch.zeros(2 + 2 * rank), 0)
    with pytest.raises(attnkit.InputError, match="must divide"):
        ulysses_attention(*tensors(heads=3, kv_heads=3))


def subgroups_work_alone(function):
    half = dist.get_world_size() // 2
    group, _ = dist.new_subgroups_by_enumeration([list(range(n, 2 * half, 2)) for n in (0, 1)])
    whole = [x * (1 + dist.get_rank() % 2) for x in tensors()]
    out = function(*(shard(x, 2, group=group) for x in whole), causal=True, group=group)
    out.sum().backward()
    torch.testing.assert_close(gather(out, 2, group=group), oracle(*whole, causal=True)[0])
