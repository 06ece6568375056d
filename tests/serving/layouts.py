"""Calls on caches that are laid out as an engine has them."""

import torch

from attnkit.testing import serving


def check_scales_after_keys(backend, device="cpu", dtype=torch.bfloat16):
    """vLLM's layout, with queries and an output that are no better aligned, and a padding row."""
    torch.manual_seed(0)
    raw = torch.randint(256, (9, 16, 2, 2, 32 + 4), dtype=torch.uint8).to(device)
    scales = raw[..., 32:].view(torch.float32)[..., 0].uniform_(0.005, 0.02).unbind(3)
    q, out = torch.randn(2, 22, 4, 32 + 2, dtype=dtype).to(device)[..., 2:]
    indices = ([[8, 1, 4, 2, 0, 7], [3, 5, 6, 0, 0, 0]], [90, 40], [0, 1, 21])
    table, lengths, offsets = (torch.tensor(x, dtype=torch.int32, device=device) for x in indices)
    options = dict(zip(("k_page_scales", "v_page_scales"), scales, strict=True))
    options |= {"cu_seqlens_q": offsets, "out": out, "backend": backend}
    knobs = {"block_m": 64, "block_n": 32, "kv_splits": 2}
    pages = raw[..., :32].view(torch.int8).unbind(3)
    serving.check_paged(q, *pages, table, lengths, **options, knobs=knobs)
