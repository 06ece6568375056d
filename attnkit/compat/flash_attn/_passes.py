"""The two passes as separate calls, for programs that write their own autograd function."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from attnkit.ops import checks
from attnkit.ops.dense import varlen_attention

Attend = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""`(out, lse)` from token-major `q`, `k` and `v`."""


def gradients(
    attend: Attend,
    inputs: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    targets: Sequence[Tensor | None],
) -> tuple[Tensor, ...]:
    """`(dq, dk, dv, rowsum(d_out * out))`, written into those of `targets` that are given.

    `out` and `lse` may cover more keys than `inputs`, as in ring attention. The forward pass is
    run again on these keys, and weighted by their share of each row.
    """
    with _recording():
        leaves = [(x.clone() if x.is_inference() else x).detach().requires_grad_() for x in inputs]
        own_out, own_lse = attend(*leaves)
        with torch.no_grad():
            if lse.shape != own_lse.shape:
                raise checks.bad("softmax_lse", lse, f"of shape {tuple(own_lse.shape)}")
            share = (own_lse - lse).exp().masked_fill(own_lse == -math.inf, 0)
            wide = d_out.to(own_lse.dtype)
            delta, own_delta = ((wide * x).sum(-1).mT for x in (out, own_out))
            pulls = (wide * share.mT[..., None]).to(own_out.dtype), share * (own_delta - delta)
        found = torch.autograd.grad((own_out, own_lse), leaves, pulls)
    with torch.no_grad():
        pairs = zip(targets, found, strict=True)
        return *(x if target is None else target.copy_(x) for target, x in pairs), delta


@contextmanager
def _recording() -> Iterator[None]:
    """Autograd, even inside a custom operator's kernel, where torch switches it off."""
    keys = torch._C.DispatchKey
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
    ):
        yield


def used_varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: tuple[Tensor, Tensor],
    bounds: tuple[Any, Any],
    used: tuple[Tensor | None, Tensor | None],
    leftpad: Tensor | None = None,
    **options: Any,
) -> Any:
    """`varlen_attention` on each sequence's first `used` rows and keys, less `leftpad` keys.

    Nothing is copied. Instead, the offsets describe each sequence as three: its skipped keys, with
    no queries; the part that is used; and its unused queries, with no keys.
    """
    cu_q, cu_k = offsets
    if used[0] is used[1] is leftpad is None:
        return varlen_attention(q, k, v, cu_q, cu_k, *bounds, **options)
    for name, cu in (("cu_seqlens_q", cu_q), ("cu_seqlens_k", cu_k)):
        checks.check_tensor(name, cu, q.device, checks.INDICES)
    batch = len(cu_q) - 1
    for name, x in (("seqused_q", used[0]), ("seqused_k", used[1]), ("leftpad_k", leftpad)):
        if x is not None and checks.check_tensor(name, x, q.device, checks.INDICES).shape != (
            batch,
        ):
            raise checks.bad(name, x, f"of shape (B,) = ({batch},)")
    q_ends = cu_q[1:] if used[0] is None else cu_q[:-1] + used[0]
    k_ends = cu_k[1:] if used[1] is None else cu_k[:-1] + used[1]
    k_starts = cu_k[:-1] if leftpad is None else cu_k[:-1] + leftpad
    cu_q, cu_k = (
        torch.nn.functional.pad(torch.stack(ends, 1).flatten(), (1, 0))
        for ends in ((cu_q[:-1], q_ends, cu_q[1:]), (k_starts, k_ends, k_ends))
    )
    for name in ("alibi_slopes", "q_scale", "k_scale", "v_scale"):
        if isinstance(x := options.get(name), Tensor) and x.dim() == 2 and len(x) > 1:
            options[name] = x[:, None].expand(-1, 3, -1).flatten(0, 1)
    return varlen_attention(q, k, v, cu_q, cu_k, *bounds, **options)
