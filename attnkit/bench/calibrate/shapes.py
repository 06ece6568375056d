"""Random dense problems, from tiny ones to those that take a millisecond or two."""

import random
from collections.abc import Iterator

from attnkit.dispatch.device import Device
from attnkit.dispatch.problem import Problem

_DIMS = (*[(64, 64), (128, 128)] * 2, (96, 96), (192, 128), (256, 256))
_HEADS = ((4, 4), (8, 8), (12, 12), (16, 16), (20, 20), (32, 32), (32, 8), (14, 2), (16, 4), (8, 1))
_BATCHES = (1, 1, 1, 2, 2, 3, 4, 8, 16, 32, 64)
_OTHER_KEYS = (77, 256, 512, 1500, 4096, 16384)
_MOST_FLOPS, _MOST_ROWS = 7e11, 2**20


def random_problems(device: Device, op: str, seed: int) -> Iterator[Problem]:
    """Half of the lengths are powers of two, and a third of the calls have other keys."""
    rng = random.Random(f"{op} {seed}")
    while True:
        (head_dim, value_dim), (heads, kv_heads) = rng.choice(_DIMS), rng.choice(_HEADS)
        batch, length = rng.choice(_BATCHES), int(2 ** rng.uniform(5, 13.5))
        q_len = kv_len = rng.choice((length, 1 << length.bit_length() - 1))
        if rng.random() < 1 / 3:
            q_len, kv_len = q_len // rng.choice((1, 8)), rng.choice(_OTHER_KEYS)
        fp8 = op == "forward" and q_len > 128 and head_dim != 96 and rng.random() < 0.35
        dtype = "float8_e4m3fn" if fp8 else "bfloat16"
        causal = q_len <= kv_len and rng.random() < 0.55
        features = {
            "causal": causal,
            "q_offset": causal and q_len < kv_len,
            "gqa": heads > kv_heads,
            "value_dim": head_dim != value_dim,
            "grad": op == "backward",
        }
        flops = 2 * batch * heads * q_len * kv_len * (head_dim + value_dim)
        if flops < _MOST_FLOPS and batch * heads * max(q_len, kv_len) <= _MOST_ROWS:
            yield Problem(
                op=op,
                device=device,
                dtype=dtype,
                kv_dtype=dtype,
                batch=batch,
                heads=heads,
                kv_heads=kv_heads,
                q_len=q_len,
                kv_len=kv_len,
                head_dim=head_dim,
                value_dim=value_dim,
                features=frozenset(name for name, holds in features.items() if holds),
            )
