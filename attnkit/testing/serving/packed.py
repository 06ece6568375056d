"""FlashMLA's packed FP8 caches, byte by byte. It shares no code with the ops."""

import torch
from torch import Tensor

DIMS = {656: 576, 584: 512, 528: 512}
"""The channels of a key, by the bytes that a token takes."""
CODED = {656: (512, 128), 584: (448, 64), 528: (512, 32)}
"""How many channels are FP8, and how many of those share a scale."""


def byte_places(page_size: int, token_bytes: int) -> Tensor:
    """`(page, bytes)`: where in a page each token has its codes, scales and other channels."""
    token, byte = torch.arange(page_size)[:, None], torch.arange(token_bytes)
    if token_bytes != 584:
        return token * token_bytes + byte
    scales = page_size * 576 + token * 8 + byte - 448
    return torch.where(
        byte < 448, token * 576 + byte, scales.where(byte < 456, token * 576 + byte - 8)
    )


def unpack(cache: Tensor) -> tuple[Tensor, Tensor]:
    """The float64 keys `(P, page, 1, D)`, and the scale of each of their FP8 channels."""
    size, (coded, group) = cache.shape[3], CODED[cache.shape[3]]
    tokens = cache.flatten(1)[:, byte_places(cache.shape[1], size).to(cache.device)].unsqueeze(2)
    rest = size - 2 * (DIMS[size] - coded)
    if size == 656:
        scales = tokens[..., coded:rest].contiguous().view(torch.float32).double()
    else:
        exponents = tokens[..., coded : coded + coded // group].long()
        # As the bits of a float64, since a GPU's `exp2` need not be exact.
        powers = (exponents - 127 + 1023 << 52).view(torch.float64)
        scales = powers.masked_fill(exponents == 255, torch.nan)
    scales = scales.repeat_interleave(group, 3)
    codes = tokens[..., :coded].view(torch.float8_e4m3fn).double()
    others = tokens[..., rest:].view(torch.bfloat16).double()
    return torch.cat([codes * scales, others], 3), scales


def pack(keys: Tensor, token_bytes: int, generator: torch.Generator) -> Tensor:
    """A cache that holds about these `(P, page, 1, D)` keys, with random scales. On the CPU."""
    coded, group = CODED[token_bytes]
    exponents = -7 * torch.rand(*keys.shape[:3], coded // group, generator=generator)
    if token_bytes == 656:
        scales = exponents.exp2()
        stored = scales.view(torch.uint8)
    else:
        scales = exponents.ceil().exp2()
        padding = torch.full_like(exponents[..., : token_bytes == 584], 255)
        stored = torch.cat([exponents.ceil() + 127, padding], 3).to(torch.uint8)
    codes = (keys[..., :coded] / scales.repeat_interleave(group, 3)).clamp(-448, 448)
    parts = [codes.to(torch.float8_e4m3fn).view(torch.uint8), stored]
    parts += [keys[..., coded:].bfloat16().view(torch.uint8)] if keys.shape[3] > coded else []
    cache = torch.empty(*keys.shape[:3], token_bytes, dtype=torch.uint8)
    cache.flatten(1)[:, byte_places(keys.shape[1], token_bytes)] = torch.cat(parts, 3)[:, :, 0]
    return cache
