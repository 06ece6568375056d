"""What each rank of a test group runs. A scenario passes by returning."""

import os
import weakref
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnkit
from attnkit import masks
from attnkit.compat import scaled_dot_product_attention
from attnkit.distributed import gather, ring, ring_attention, shard, ulysses_attention
from attnkit.testing import assert_accurate, oracle, varlen_oracle
from tests.ops.opaque import KINDS

FUNCTIONS = {"ring": ring_attention, "ulysses": ulysses_attention}


def tensors(heads=4, kv_heads=2, q_len=48, kv_len=48, dim=16, value_dim=16, dtype=torch.float64):
    torch.manual_seed(0)
    shapes = (heads, q_len, dim), (kv_heads, kv_len, dim), (kv_heads, kv_len, value_dim)
    return [torch.randn(2, *shape).to(dtype).requires_grad_() for shape in shapes]


def matches_one_process(function, sizes=(), balanced=True, layout="bhld", extra=None, **options):
    whole = tensors(**dict(sizes))
    shared = {name: x.requires_grad_() for name, x in (extra() if extra else {}).items()}
    d_out = torch.randn(*whole[0].shape[:3], whole[2].shape[3]).to(whole[0].dtype)
    d_lse = torch.randn(whole[0].shape[:3])
    cut = partial(shard, dim=2, balanced=balanced)
    turn = (lambda x: x.transpose(1, 2)) if layout == "blhd" else (lambda x: x)

    def results(out, lse, d_out, d_lse):
        loss = (out * d_out).sum() + (lse.nan_to_num(neginf=0) * d_lse).sum()
        return [out, lse, *torch.autograd.grad(loss, [*whole, *shared.values()])]

    options |= shared
    shards = [turn(cut(x)) for x in whole]
    out, lse = function(*shards, balanced=balanced, layout=layout, return_lse=True, **options)
    out, lse, *gradients = results(turn(out), lse, cut(d_out), cut(d_lse))
    for gradient in gradients:
        dist.all_reduce(gradient)
    found = [gather(x, 2, balanced=balanced) for x in (out, lse)] + gradients

    dtype = whole[0].dtype
    exact, plain = (
        results(*oracle(*whole, dtype=precision, **options), d_out, d_lse)
        for precision in (torch.float64, torch.float32 if dtype == torch.float64 else dtype)
    )
    for index, three in enumerate(zip(found, exact, plain, strict=True)):
        assert_accurate(*three, dtype=dtype, gradient=index > 1, name=f"result {index}")


def matches_on_the_gpu(function, sizes=(), extra=None, **options):
    """One of `CALLS` in bfloat16, with enough tokens for several tiles in a block."""
    small = {"q_len": 48, "kv_len": 48, "dim": 16, "value_dim": 16, "dtype": torch.bfloat16}
    sizes = small | dict(sizes)
    sizes |= {name: sizes[name] * 25 for name in ("q_len", "kv_len")}
    sizes |= {name: sizes[name] * 8 for name in ("dim", "value_dim")}
    options = {name: x.cuda() if torch.is_tensor(x) else x for name, x in options.items()}
    floats = extra and (lambda: {name: x.float() for name, x in extra().items()})
    matches_one_process(function, sizes, extra=floats, **options)


def matches(function, **call):
    on_gpu = dist.get_backend() == "nccl"
    (matches_on_the_gpu if on_gpu else matches_one_process)(function, **call)


CALLS = {
    "plain": {},
    "causal": {"causal": True},
    "contiguous": {"causal": True, "balanced": False},
    "token-major": {"causal": True, "layout": "blhd", "sizes": {"value_dim": 8}},
    "one KV head": {"causal": True, "sizes": {"kv_heads": 1}},
    "KV heads that do not divide": {"sizes": {"heads": 12, "kv_heads": 3}},
    "window": {"window": (7, 6), "softcap": 2.0, "scale": 0.4},
    "own key only": {"window": (0, 0)},
    "alibi": {"causal": True, "alibi_slopes": attnkit.alibi_slopes(4)},
    "sinks": {"causal": True, "extra": lambda: {"sinks": torch.randn(4).double()}},
    "more keys": {"causal": True, "sizes": {"q_len": 16}},
    "empty rows": {"causal": True, "sizes": {"kv_len": 16}},
    "offset": {"causal": True, "q_offset": -5},
    "float32": {"causal": True, "sizes": {"dtype": torch.float32}},
    "bfloat16": {"causal": True, "sizes": {"dtype": torch.bfloat16}},
    "a few rows in each block": {"sizes": {"q_len": 8, "dtype": torch.bfloat16}},
}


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


def bad_documents_are_an_error_everywhere(function):
    shards, last = [shard(x, 2) for x in tensors()], dist.get_rank() == dist.get_world_size() - 1
    with pytest.raises(attnkit.InputError, match=r"same call.*cu_seqlens is"):
        function(*shards, cu_seqlens=[0, 7 + last, 48])
    for offsets in ([0, 49], [0, 9, 8], [0.5], [], [[0, 48]] * 3):
        with pytest.raises(attnkit.InputError, match="cu_seqlens"):
            function(*shards, cu_seqlens=offsets if last else [0, 48])


def steps_without_work_send_nothing():
    size, shards = dist.get_world_size(), [shard(x, 2) for x in tensors()]
    # A window reaches only the two neighbouring ranks, and these documents no other rank.
    cases = ({"window": (3, 0)}, min(size - 1, 2)), ({"cu_seqlens": [*range(0, 49, 3)]}, 0)
    for options, hops in cases:
        with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as sent:
            out = ring_attention(*shards, **options)
            assert sent.call_count == hops
            torch.autograd.grad(out.sum(), shards)
        # Keys again, and their gradients, which make one more hop to get home.
        assert sent.call_count == 3 * hops + (hops > 0)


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


def checkpointing_and_autocast(function):
    shards = [shard(x, 2) for x in tensors(dtype=torch.float32)]
    attend = partial(function, causal=True, dropout_p=0.1)
    found = []
    for run in (attend, partial(checkpoint, attend, use_reentrant=False)):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16):
            out = run(*shards)
        assert out.dtype == torch.bfloat16
        found.append(torch.autograd.grad(out.float().square().sum(), shards))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def takes_opaque_tensors(function):
    for kind in KINDS:

        def given(*shards, sinks, kind=kind, **options):
            return function(*map(kind, shards), sinks=kind(sinks), **options)

        matches(given, **CALLS["sinks"])


def runs_inside_a_compiled_function(function):
    sources = []

    def compiler(graph, _):
        sources.extend(node.stack_trace or "" for node in graph.graph.nodes)
        return graph

    def layer(q, *rest, **options):
        return function(q.neg().neg(), *rest, **options)

    matches(torch.compile(layer, backend=compiler), causal=True)
    torch.compiler.reset()
    assert any("q.neg()" in source for source in sources)
    assert not any(f"attnkit{os.sep}backends" in source for source in sources)


def ulysses_compiles_to_one_graph():
    compiled = torch.compile(ulysses_attention, backend="aot_eager", fullgraph=True)
    # Under a default device, the compiler cannot follow some of a tensor's methods.
    with torch.get_default_device():
        matches(partial(compiled, check=False), causal=True)
        mask = masks.chunks(7) | (lambda b, h, i, j: j <= h)
        matches(partial(compiled, check=False), mask=mask, score_mod=lambda s, b, h, i, j: s * h)
    torch.compiler.reset()


def shards_round_trip_when_compiled():
    x = torch.arange(4.0 * dist.get_world_size(), requires_grad=True)
    whole = torch.compile(lambda x: gather(shard(x, 0), 0), backend="aot_eager")(x)
    torch.compiler.reset()
    assert torch.equal(whole, x)
    assert torch.equal(shard(torch.autograd.grad(whole, x, x)[0], 0), shard(x, 0))


def disagreement_is_an_error_everywhere(function):
    last = dist.get_rank() == dist.get_world_size() - 1
    q, k, v = tensors()
    with pytest.raises(attnkit.InputError, match=r"\(2, 4, 48, 16\).*\(2, 4, 16, 16\)"):
        function(q[:, :, :16] if last else q, k, v)
    with pytest.raises(attnkit.InputError, match="causal is True"):
        function(q, k, v, causal=last)
    with pytest.raises(attnkit.InputError, match="needs a gradient"), torch.set_grad_enabled(last):
        function(q, k, v)
    with pytest.raises(attnkit.InputError, match="v is a tensor of float32"):
        function(q, k, v.float() if last else v)
    with pytest.raises(attnkit.InputError, match="two equal chunks"):
        function(q[:, :, :3], k, v)
    matches_one_process(function)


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


def causal_work_is_even_and_transfers_overlap_it():
    events, areas = [], []

    def noting(owner, name):
        original = getattr(owner, name)

        def noted(first, *rest):
            events.append(name[0])
            if name == "through_operator":
                areas.append(first[0].shape[2] * first[1].shape[2])
            return original(first, *rest)

        return mock.patch.object(owner, name, noted)

    shards = [shard(x, 2) for x in tensors()]
    with (
        noting(dist, "batch_isend_irecv"),
        noting(ring.DENSE, "through_operator"),
        noting(ring._Transfer, "wait"),
    ):
        ring_attention(*shards, causal=True)
    size = dist.get_world_size()
    assert "".join(events) == "btttw" + "bttw" * (size - 2) + "tt"
    assert sum(areas) == (2 * size + 1) * (48 // (2 * size)) ** 2


def selective_checkpointing(function):
    def gradients(layer):
        return torch.autograd.grad(layer(*shards).sin().sum(), shards)

    def policy(context, operator, *args, **kwargs):
        return saved in operator.name()

    shards = [shard(x.detach(), 2).requires_grad_() for x in tensors()]
    layer = partial(function, causal=True, softcap=30.0)
    contexts = partial(create_selective_checkpoint_contexts, policy)
    for saved in ("mm", "attnkit::attention"):  # noqa: B007
        found = gradients(partial(checkpoint, layer, use_reentrant=False, context_fn=contexts))
        torch.testing.assert_close(found, gradients(layer))


def dtensors_match_one_process():
    size = dist.get_world_size()
    mesh = init_device_mesh("cpu", (2, size // 2))

    def check(function, exact, whole, placements, **options):
        leaves = {name: x.detach().requires_grad_() for name, x in whole.items()}
        given = {
            name: distribute_tensor(x, mesh, placements if name in "qkv" else None).requires_grad_()
            for name, x in leaves.items()
        }
        out, expected = function(**given, **options), exact(**leaves, **options)[0]
        torch.testing.assert_close(out.full_tensor(), expected)
        found = torch.autograd.grad(out.full_tensor().sin().sum(), list(given.values()))
        wanted = torch.autograd.grad(expected.sin().sum(), list(leaves.values()))
        torch.testing.assert_close([x.full_tensor() for x in found], list(wanted))
        return list(out.placements)

    def sdpa(q, k, v):
        return scaled_dot_product_attention(q, k, v, enable_gqa=True)

    small = {"q_len": 6, "kv_len": 6, "dim": 4, "value_dim": 4}
    plain, one = (dict(zip("qkv", tensors(kv_heads=n, **small), strict=True)) for n in (2, 1))
    learned = {"mask": torch.randn(4, 6, 6).double(), "sinks": torch.randn(4).double()}
    both, slopes = [Shard(0), Shard(1)], attnkit.alibi_slopes(4)
    compiled = torch.compile(attnkit.attention, fullgraph=True, backend="aot_eager")
    for placements in (both, both[::-1]):
        found = check(attnkit.attention, oracle, plain | learned, placements, alibi_slopes=slopes)
        assert found == placements
    assert check(sdpa, oracle, plain, both) == check(compiled, oracle, plain, both) == both
    check(attnkit.attention, oracle, plain, [Shard(2), Shard(1)], causal=True)
    functions = {
        "mask": lambda b, h, i, j: j <= i + b,
        "score_mod": lambda score, b, h, i, j: score + slopes[h] * j,
    }
    check(attnkit.attention, oracle, plain, both, **functions)
    check(attnkit.attention, oracle, plain, both, dropout_p=0.5, dropout_seed=1)
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 2, 6]))
    packed = {name: x[0].transpose(0, 1) for name, x in plain.items()}
    check(attnkit.varlen_attention, varlen_oracle, packed, [Shard(1), Replicate()], **offsets)

    # One KV head serves every shard of the queries.
    q = distribute_tensor(one["q"].detach(), mesh, [Shard(1), Replicate()])
    out = attnkit.attention(q, one["k"], one["v"])
    torch.testing.assert_close(out.full_tensor(), oracle(**one)[0])
    assert out.placements == q.placements

    # Shards with equal inputs drop different weights, and replicas the same.
    torch.manual_seed(dist.get_rank() % (size // 2))
    x = DTensor.from_local(one["q"][:1].detach(), mesh, [Shard(0), Replicate()])
    parts = [torch.empty_like(one["q"][:1]) for _ in range(size)]
    dist.all_gather(parts, attnkit.attention(x, x, x, dropout_p=0.5).to_local().contiguous())
    assert torch.equal(parts[0], parts[size // 2 - 1])
    assert not torch.equal(parts[0], parts[-1])


class PeakBytes(TorchDispatchMode):
    """The most memory that the tensors made under it held at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and id(storage := x.untyped_storage()) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_bytes(function):
    whole = tensors(q_len=512, kv_len=512, dim=128, value_dim=128, dtype=torch.float32)
    shards = [shard(x.detach(), 2).requires_grad_() for x in whole]

    def step():
        for x in shards:
            x.grad = None
        with PeakBytes() as meter:
            function(*shards, causal=True).sum().backward()
        return meter.peak

    # gloo's thread sometimes frees a sent buffer late, which can only lift the peak.
    return min(step() for _ in range(5))


def alone(*checks):
    return {check.__name__: check for check in checks}


def for_both(*checks):
    pairs = product(FUNCTIONS.items(), checks)
    return {
        f"{name}, {check.__name__}": partial(check, function) for (name, function), check in pairs
    }


_ANYWHERE = {
    f"{name}, {label}": partial(matches, function, **call)
    for (name, function), (label, call) in product(FUNCTIONS.items(), CALLS.items())
} | for_both(
    dropout_is_the_same_in_both_passes,
    documents_match_a_mask,
    functions_get_the_whole_calls_indices,
    rows_hidden_by_a_number_give_the_mean_of_their_values,
    bad_documents_are_an_error_everywhere,
    takes_opaque_tensors,
    runs_inside_a_compiled_function,
    disagreement_is_an_error_everywhere,
)
_ANYWHERE |= alone(steps_without_work_send_nothing)
_ANYWHERE |= alone(ulysses_compiles_to_one_graph, shards_round_trip_when_compiled)
_ON_A_CPU = for_both(checkpointing_and_autocast, subgroups_work_alone, peak_bytes) | alone(
    masks_follow_their_heads, shards_round_trip, causal_work_is_even_and_transfers_overlap_it
)
_ON_A_CPU |= for_both(selective_checkpointing, a_table_alone_may_need_a_gradient) | alone(
    dtensors_match_one_process
)
# Each rank pays for torch's compiler, and what it traces does not depend on their number.
_COMPILED = for_both(runs_inside_a_compiled_function, selective_checkpointing) | alone(
    ulysses_compiles_to_one_graph, shards_round_trip_when_compiled
)


def scenarios(backend, size):
    if backend == "nccl":
        return _ANYWHERE
    every = _ANYWHERE | _ON_A_CPU
    return {name: run for name, run in every.items() if size == 2 or name not in _COMPILED}
