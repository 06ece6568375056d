"""Scenarios under torch's compiler, checkpoints, autocast and tensor subclasses."""

import os
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnkit
from attnkit import masks
from attnkit.compat import scaled_dot_product_attention
from attnkit.distributed import gather, shard, ulysses_attention
from attnkit.testing import oracle, varlen_oracle
from tests.distributed.support import (
    CALLS,
    matches,
    tensors,
)
from tests.ops.opaque import KINDS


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
