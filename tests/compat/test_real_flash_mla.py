"""The FlashMLA shim beside the real FlashMLA. It needs a Hopper and the package `vllm`."""

import pytest
import torch

from attnkit.bench import vllm_kernels as real
from attnkit.bench.contestants import DeclinedError
from attnkit.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache
from attnkit.testing import assert_accurate_quantized
from attnkit.testing.serving.packed import DIMS, pack
from tests.ops.support import DEVICE, normal
from tests.serving.support import ints

pytestmark = pytest.mark.gpu

HALF, SCALE, PAGE = torch.bfloat16, 0.07, 64


@pytest.fixture(autouse=True)
def _installed():
    try:
        real.flash_mla_operators()
    except DeclinedError as error:
        pytest.skip(f"FlashMLA {error}")


def assert_same(ours, theirs, atol):
    """An output, and then statistics of its rows, whose infinities must be in the same places."""
    assert_accurate_quantized(ours[0], theirs[0], 0.01)
    torch.testing.assert_close(list(ours[1:]), list(theirs[1:]), atol=atol, rtol=0)


def sinks_for(heads):
    sinks = normal(heads, seed=5, dtype=torch.float32) + 6
    sinks[:2] = torch.tensor([-torch.inf, torch.inf])
    return sinks


def listed(*shape, slots):
    """Indices of which a fifth are -1, as are all the last token's."""
    generator = torch.Generator().manual_seed(slots)
    indices = torch.randint(slots, shape, generator=generator, dtype=torch.int32)
    indices[torch.rand(shape, generator=generator) < 0.2] = -1
    indices.view(-1, shape[-1])[-1] = -1
    return indices.to(DEVICE)


def packed_cache(pages, token_bytes):
    """Pages that are padded to a multiple of 576 bytes, as vLLM has them."""
    keys = normal(pages, PAGE, 1, DIMS[token_bytes], seed=pages).double().cpu()
    size = PAGE * token_bytes
    pool = torch.zeros(pages, size + -size % 576 * (token_bytes == 584), dtype=torch.uint8)
    pool[:, :size] = pack(keys, token_bytes, torch.Generator().manual_seed(0)).flatten(1)
    return pool.to(DEVICE)[:, :size].view(pages, PAGE, 1, token_bytes)


@pytest.mark.parametrize(("heads", "tokens", "causal"), [(16, 1, False), (128, 2, True)])
def test_dense_decode(heads, tokens, causal):
    q = normal(4, tokens, heads, 576, dtype=HALF)
    cache = normal(4 * 40, PAGE, 1, 576, seed=1, dtype=HALF)
    table = torch.randperm(160, generator=torch.Generator().manual_seed(0)).view(4, 40)
    table, lengths = table.int().to(DEVICE), ints([2500, 0, 1, 129])
    ours = flash_mla_with_kvcache(q, cache, table, lengths, 512, None, None, SCALE, causal)
    assert_same(ours, real.dense_mla(q, cache, table, lengths, SCALE, causal)(), 1e-3)


@pytest.mark.parametrize(
    ("token_bytes", "heads", "more"),
    [(656, 128, ""), (656, 64, "sinks"), (584, 64, ""), (584, 128, "sinks lengths extra")],
)
def test_sparse_decode_over_a_packed_cache(token_bytes, heads, more):
    q, cache = normal(3, 2, heads, DIMS[token_bytes], dtype=HALF), packed_cache(9, token_bytes)
    indices, options = listed(3, 2, 256, slots=9 * PAGE), {}
    if "sinks" in more:
        options["attn_sink"] = sinks_for(heads)
    if "lengths" in more:
        options["topk_length"] = ints([70, 0, 256])
    if "extra" in more:
        options["extra_k_cache"] = packed_cache(3, token_bytes)
        options["extra_indices_in_kvcache"] = listed(3, 2, 128, slots=3 * PAGE)
        options["extra_topk_length"] = ints([128, 5, 64])
    ours = flash_mla_with_kvcache(
        q, cache, None, None, 512, None, None, SCALE, False, True, indices, **options
    )
    # FlashMLA rounds float32 scales, and then each key, to bfloat16.
    atol = 0.02 if token_bytes == 656 else 1e-3
    assert_same(ours, real.sparse_mla(q, cache, indices, SCALE, **options)(), atol)


@pytest.mark.parametrize(("dim", "heads", "more"), [(576, 128, False), (512, 64, True)])
def test_sparse_prefill(dim, heads, more):
    q, kv = normal(5, heads, dim, dtype=HALF), normal(700, 1, dim, seed=1, dtype=HALF)
    # Some lie past the keys, and are skipped as -1 is.
    indices = listed(5, 1, 256, slots=800)
    options = {"attn_sink": sinks_for(heads), "topk_length": ints([256, 0, 3, 130, 256])}
    options = options if more else {}
    ours = flash_mla_sparse_fwd(q, kv, indices, SCALE, **options)
    assert_same(ours, real.sparse_mla_prefill(q, kv, indices, SCALE, **options)(), 1e-3)
