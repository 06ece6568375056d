"""Compares a kernel with the last resort on a random call.

This catches a broken kernel, not a slightly inexact one: `attnkit.testing` has the accuracy rule.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnkit.dispatch import serving_samples
from attnkit.dispatch.backend import Kernel
from attnkit.dispatch.calls import BackwardCall
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.registry import last_resort_kernel
from attnkit.dispatch.samples import Sampler, forward_call
from attnkit.errors import KernelError

# For each serving op: how to make its call, and the fields that its kernel writes.
_SERVING: dict[str, tuple[Callable[[Sampler], Any], tuple[str, ...]]] = {
    "paged": (serving_samples.paged_call, ("out", "lse")),
    "mla_decode": (serving_samples.mla_decode_call, ("out", "lse", "max_scores")),
    "append": (
        serving_samples.append_call,
        ("k_pages", "v_pages", "k_page_scales", "v_page_scales"),
    ),
    "merge": (serving_samples.merge_call, ("out", "lse")),
    "mla_preprocess": (
        serving_samples.mla_preprocess_call,
        ("latent_pages", "rope_pages", "latent_scales", "q_latent", "q_rope"),
    ),
}
_SIXTEEN_BIT_LIMIT = 0.02
_EIGHT_BIT_LIMITS = {"float8_e5m2": 0.1, "float8_e5m2fnuz": 0.1}
_EIGHT_BIT_LIMIT = 0.05
# One entry may be this many times further off than the tensor as a whole.
_WORST_ENTRY = 2.5


class Mismatch(KernelError):
    """A kernel's result differs from that of the fallback backend, `reference`."""


class Trial:
    """One random call of `problem`, and the results that `reference` gives for it."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem = problem
        draw = Sampler(problem, device)
        self.call: Any
        self._blanks: dict[str, Tensor] = {}
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            if problem.op in _SERVING:
                make, written = _SERVING[problem.op]
                self.call = make(draw)
                fields = {name: getattr(self.call, name) for name in written}
                self._blanks = {n: t.clone() for n, t in fields.items() if t is not None}
            else:
                self.call = forward_call(draw) if problem.op == "forward" else _backward_call(draw)
        self._device = device
        self._expected = {
            name: t.clone() for name, t in self._run(last_resort_kernel(problem)).items()
        }

    def verify(self, kernel: Kernel) -> None:
        """Raises `Mismatch` unless `kernel` gives what `reference` does."""
        p = self.problem
        coarse = "float8" in p.dtype or p.kv_dtype != p.dtype or "int8_weights" in p.features
        limit = (
            _EIGHT_BIT_LIMITS.get(p.kv_dtype, _EIGHT_BIT_LIMIT) if coarse else _SIXTEEN_BIT_LIMIT
        )
        results = self._run(kernel)
        for name, expected in self._expected.items():
            if name == "lse" and not getattr(kernel, "gives_lse", True):
                continue
            actual = results.get(name)
            if actual is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                raise Mismatch(f"its {name} is not a {expected.dtype} {tuple(expected.shape)}")
            error = _error(name, actual, expected)
            if not error <= limit:
                raise Mismatch(f"its {name} is off by {error:.0%}, where {limit:.0%} is allowed")

    def _run(self, kernel: Kernel) -> dict[str, Tensor]:
        call = self.call
        for name, blank in self._blanks.items():
            getattr(call, name).copy_(blank)
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            result = kernel(call)
        if self.problem.op == "forward":
            found = {"out": result[0], "lse": result[1] if call.needs_lse else None}
        elif self.problem.op == "backward":
            found = {f"gradient of {n}": getattr(result, n) for n in ("q", "k", "v", "mask")}
            found |= {f"gradient of captured tensor {n}": x for n, x in enumerate(result.captured)}
        else:
            found = {name: getattr(call, name) for name in self._blanks}
        return {name: tensor for name, tensor in found.items() if tensor is not None}


def _backward_call(draw: Sampler) -> BackwardCall:
    forward = forward_call(draw)
    forward.needs_lse = True
    out, lse = last_resort_kernel(replace(draw.problem, op="forward"))(forward)
    return BackwardCall(
        forward=forward,
        out=out,
        lse=lse,
        d_out=torch.empty_like(out).copy_(draw.normal(out.dtype, *out.shape)),
        d_lse=draw.normal(lse.dtype, *lse.shape) if draw.has("lse") else None,
        needs_mask_grad=draw.has("mask_grad"),
    )


def _error(name: str, actual: Tensor, expected: Tensor) -> float:
    """Relative to the expected tensor, as a whole or in its worst entry. NaN if any entry is."""
    stepped = expected.dtype.itemsize == 1
    actual, expected = actual.float(), expected.float()
    errors = (actual - expected).masked_fill_(actual == expected, 0).abs_()
    if name in ("lse", "max_scores"):
        # A difference of logarithms is a relative error already.
        return float(errors.max()) / _WORST_ENTRY
    # Inputs are of size 1, so a result that cancels to nothing is judged against a floor.
    floor = 1e-3
    whole = errors.norm() / expected.norm().clamp(min=floor * expected.numel() ** 0.5)
    worst = errors.max() / expected.abs().max().clamp(min=floor) / _WORST_ENTRY
    return float(whole if stepped else torch.maximum(whole, worst))
