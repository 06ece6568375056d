"""Inputs that aim at how fused kernels work, for real, emulated and simulated backends alike."""

import torch

from attnkit.testing import Case, Shape, check_call, check_case

RISES = (0.5, 3.0, 5.4, 14.0, 89.0)
"""Kernels keep an old maximum while the weights stay small. These do, pass that, or overflow."""


def rising(rise, dtype, device="cpu"):
    """Scores that step by `rise` every 64 keys: up for even rows, and down for odd ones."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 1, length, 64, generator=generator) for length in (20, 330, 330))
    q[..., 0], k[..., 0] = 8.0, torch.arange(330) // 64 * rise
    q[:, :, 1::2, 0] = -8.0
    return [tensor.to(device, dtype) for tensor in (q, k, v)]


def check_few_rows(backend, device="cpu", with_options=True, dtype="bfloat16"):
    """A backward pass that starts from the rounded output breaks the rule on most of these."""
    for seed in (1, 2, 3, 4, 5, 12):
        q, k, v = torch.randn(3, 1, 2, 2, 64, generator=torch.Generator().manual_seed(seed))
        k, v = k[:, :1], v[:, :1, :1] + 0.1 * v[:, :1]
        tensors = (
            tensor.to(device, getattr(torch, dtype)).requires_grad_() for tensor in (q, k, v)
        )
        check_call(*tensors, causal=True, backend=backend)
    if with_options:
        features = frozenset({"varlen", "softcap", "alibi", "sinks", "dropout", "lse"})
        shapes = Shape(1, 5, 70), Shape(1, 70, 5)
        case = Case(backend=backend, op="backward", dtype=dtype, features=features, shapes=shapes)
        check_case(case, device)


def check_gradient_over_whole_rows(backend, device="cpu", dtype=torch.bfloat16):
    """The table's last entry sums most of each row's dS, whose total is zero. Rounding `out` would
    add the same error to all those terms."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 1, rows, 64, generator=generator) for rows in (70, 130, 130))
    table = torch.randn(2, generator=generator).to(device).requires_grad_()
    tensors = (tensor.to(device, dtype).requires_grad_() for tensor in (q, k, v + 4))
    check_call(*tensors, score_mod=lambda s, b, h, i, j: s + table[j.clamp(max=1)], backend=backend)
