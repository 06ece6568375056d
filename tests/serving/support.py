"""The backends that serve on this machine, and hand-made inputs for them."""

import math
from itertools import accumulate

import pytest
import torch

import attnkit
from attnkit.dispatch import registry
from attnkit.testing import serving
from attnkit.testing.inputs import guarded
from tests.ops.support import DEVICE, DTYPE, normal

BACKENDS = {
    op: {
        info.name: registry.backends()[info.name]
        for info in attnkit.list_backends(DEVICE)
        if info.available and op in info.capabilities
    }
    for op in serving.OPS
}
PAIRS = [(name, op) for op in serving.OPS for name in BACKENDS[op]]
every_pair = pytest.mark.parametrize(("backend", "op"), PAIRS)
CALLS = {
    "paged": attnkit.paged_attention,
    "append": attnkit.append_kv,
    "mla_decode": attnkit.mla_decode,
    "mla_preprocess": attnkit.mla_preprocess,
}
MLA_SCALE = 192**-0.5


def every_backend(op):
    return pytest.mark.parametrize("backend", list(BACKENDS[op]))


def on(backend, op, arguments, **more):
    """The arguments, bound to a backend. The test is skipped if that declines them."""
    bound = arguments | more | {"backend": backend}
    decision = attnkit.explain(**bound, op=op)
    if decision.backend is None:
        assert backend not in ("reference", "triton"), decision
        pytest.skip(f"{backend} declines the call")
    return bound


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def pools(lengths, dims, *, page=16, heads=1, dtype=DTYPE, width=None):
    """Shuffled pages, NaN wherever there is no key, with their table and the lengths."""
    counts = [-(-length // page) for length in lengths]
    numbers = 1 + torch.randperm(sum(counts) + 1, generator=torch.Generator().manual_seed(0))
    table = torch.full((len(lengths), width or max(counts, default=0) + 1), -1, dtype=torch.int32)
    used = torch.zeros(sum(counts) + 2, page, 1, 1, dtype=torch.bool)
    for index, own in enumerate(numbers[: sum(counts)].split(counts)):
        table[index, : len(own)] = own
        slots = torch.arange(lengths[index])
        used[own[slots // page], slots % page] = True
    values = (normal(len(used), page, heads, dim, seed=7 + n).cpu() for n, dim in enumerate(dims))
    pages = [guarded(rows.where(used, math.nan).to(dtype), DEVICE) for rows in values]
    return pages, {"block_table": table.to(DEVICE), "kv_lengths": ints(lengths)}


def paged(lengths, rows=1, *, heads=4, kv_heads=2, dim=64, dtype=DTYPE, kv_dtype=None, **layout):
    """The keywords of `paged_attention`. A list of `rows` makes the queries packed."""
    (k, v), where = pools(lengths, (dim, dim), heads=kv_heads, dtype=kv_dtype or dtype, **layout)
    lead = (len(lengths), rows) if isinstance(rows, int) else (sum(rows),)
    if not isinstance(rows, int):
        where["cu_seqlens_q"] = ints([0, *accumulate(rows)])
    return {"q": normal(*lead, heads, dim, dtype=dtype), "k_pages": k, "v_pages": v, **where}


def latent(lengths, rows=1, *, heads=16, page=64, **layout):
    """The keywords of `mla_decode`."""
    (cache,), where = pools(lengths, (576,), page=page, **layout)
    q = normal(len(lengths), rows, heads, 576)
    return {"q": q, "cache": cache, "scale": MLA_SCALE, **where}


def appended(slots, *, heads=2, dim=64, pages=3, page=4, kv_dtype=DTYPE):
    """The keywords of `append_kv`."""
    k, v = (normal(len(slots), heads, dim, seed=seed) for seed in (1, 2))
    old = (normal(pages, page, heads, dim, seed=seed, dtype=kv_dtype).cpu() for seed in (3, 4))
    k_pages, v_pages = (guarded(values, DEVICE) for values in old)
    return {"k": k, "v": v, "k_pages": k_pages, "v_pages": v_pages, "slots": ints(slots)}


def preprocessed(slots, *, heads=2, width=96, rank=64, pages=2, page=64, dtype=DTYPE):
    """The keywords of `mla_preprocess`, with each token at the position of its index."""

    def weight(seed, *shape):
        return (normal(*shape, seed=seed, dtype=torch.float32) * shape[-1] ** -0.5).to(dtype)

    def gain(seed, size):
        return 1 + normal(size, seed=seed, dtype=dtype) / 4

    matrices = (
        weight(1, 576 + rank, width),
        weight(2, heads * 192, rank),
        weight(3, heads, 128, 512),
    )
    angles = (torch.arange(len(slots))[:, None] * 10000 ** -(torch.arange(32) / 32)).to(DEVICE)
    return {
        "hidden": normal(len(slots), width, dtype=dtype),
        "weights": attnkit.MlaWeights(*matrices, gain(4, rank), gain(5, 512), gain(6, rank) - 1),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "slots": ints(slots),
        "cache": guarded(torch.full((pages, page, 1, 576), math.nan, dtype=dtype), DEVICE),
    }


def example(op):
    """A small, plain call of each op."""
    return {
        "paged": lambda: paged([40, 7], 2),
        "append": lambda: appended([5, -1, 0]),
        "mla_decode": lambda: latent([70, 7], 2),
        "mla_preprocess": lambda: preprocessed([5, -1, 0]),
    }[op]()


def outcome(op, arguments, call=None):
    """All that a call returns, and the caches that it may write."""
    result = (call or CALLS[op])(**arguments)
    results = [] if result is None else list(result) if isinstance(result, tuple) else [result]
    names = ("k_pages", "v_pages", "cache", "rope_cache")
    return results + [arguments[name] for name in names if torch.is_tensor(arguments.get(name))]


def same_bits(first, second):
    return all(
        a.shape == b.shape
        and torch.equal(*(x.flatten().contiguous().view(torch.uint8) for x in (a, b)))
        for a, b in zip(first, second, strict=True)
    )
