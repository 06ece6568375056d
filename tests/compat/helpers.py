import math

import torch

from attnkit.testing import assert_accurate


def assert_matches(out, maths, *inputs, lse=None):
    """Holds a result to `maths(dtype=...) -> (out, lse)`, and so its gradients for `inputs`."""
    (exact, exact_lse), (plain, plain_lse) = maths(dtype=torch.float64), maths(dtype=out.dtype)
    assert out.dtype == plain.dtype
    assert_accurate(out, exact, plain)
    if lse is not None:
        assert not (lse == -math.inf).any()
        assert_accurate(lse.where(lse != math.inf, -math.inf), exact_lse, plain_lse, name="lse")
    if inputs:
        d_out = torch.randn_like(out)
        found = (torch.autograd.grad(x, inputs, d_out.to(x.dtype)) for x in (out, exact, plain))
        for three in zip(*found, strict=True):
            assert_accurate(*three, gradient=True, name="gradient")


def rotated(x, angles, interleaved):
    """`x (..., H, D)` with its pairs, as complex numbers, turned by `angles (..., r/2)`."""
    half = angles.shape[-1]
    real = slice(0, 2 * half, 2) if interleaved else slice(half)
    imaginary = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    result = x.double().clone()
    pairs = torch.complex(x[..., real].double(), x[..., imaginary].double())
    turned = pairs * torch.exp(1j * angles.double()).unsqueeze(-2)
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.to(x.dtype)
