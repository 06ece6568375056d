"""Inputs for the scenarios, and their comparison with one process."""

from functools import partial

import torch
import torch.distributed as dist

import attnkit
from attnkit.distributed import gather, shard
from attnkit.testing import assert_accurate, oracle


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
