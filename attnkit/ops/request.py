"""From the arguments of a dense or packed call to a checked request."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor

from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.layers import PolicyLike
from attnkit.errors import InputError
from attnkit.ops import checks
from attnkit.ops.checks import FLOATS, FP8, Scale, Window, bad

_DTYPES = FLOATS + FP8
_MASK_DTYPES = (torch.bool, *FLOATS)
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_AXES = {"bhld": "(B, H, L, D)", "blhd": "(B, L, H, D)", "thd": "(tokens, H, D)"}


class Options(TypedDict, total=False):
    """The keywords that dense and packed calls have in common."""

    causal: bool
    q_offset: int | None
    scale: float | None
    window: Window
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    dropout_p: float
    dropout_seed: int | Tensor | None
    q_scale: Scale
    k_scale: Scale
    v_scale: Scale
    skip_threshold: float | None
    deterministic: bool | None
    return_lse: bool
    backend: str | None
    policy: PolicyLike | None
    knobs: Knobs | None


OPTION_NAMES = tuple(Options.__annotations__)


@dataclass(slots=True)
class Request:
    """A checked call, with what the dispatcher needs to know besides."""

    call: ForwardCall
    backend: str | None = None
    policy: PolicyLike | None = None
    knobs: Knobs | None = None
    deterministic: bool | None = None
    return_lse: bool = False
    given_seed: bool = False
    grad: bool = False
    mask_grad: bool = False


def check_option_names(function: str, options: Mapping[str, object]) -> None:
    for name in options:
        if name not in OPTION_NAMES:
            raise InputError(f"{function} has no option {name}; it has {', '.join(OPTION_NAMES)}")


def dense_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    mask_scale: Tensor | None = None,
    layout: str = "bhld",
) -> ForwardCall:
    """The tensors of `attention`, checked."""
    if layout != "bhld" and layout != "blhd":
        raise bad("layout", layout, "'bhld' or 'blhd'")
    call = _call(q, k, v, layout)
    if mask is not None:
        call.mask = _check_mask(mask, call)
    if mask_scale is not None:
        if mask is None or mask.dtype == torch.bool:
            raise InputError(f"mask_scale needs a float mask, and mask is {checks.shown(mask)}")
        call.mask_scale = checks.check_per_head("mask_scale", mask_scale, call.q.shape[1], call.q)
        checks.check_no_grad("mask_scale", mask_scale)
    return call


def packed_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
) -> ForwardCall:
    """The tensors of `varlen_attention`, checked."""
    call = _call(q, k, v, "thd")
    call.cu_seqlens_q = checks.check_cu_seqlens("cu_seqlens_q", cu_seqlens_q, q.device)
    call.cu_seqlens_k = checks.check_cu_seqlens("cu_seqlens_k", cu_seqlens_k, q.device)
    if cu_seqlens_k.shape != cu_seqlens_q.shape:
        needed = f"of the shape of cu_seqlens_q, {tuple(cu_seqlens_q.shape)}"
        raise bad("cu_seqlens_k", cu_seqlens_k, needed)
    # A bound is only a hint, so one that is too low must not make the call look empty.
    call.max_seqlen_q = max(checks.check_bound("max_seqlen_q", max_seqlen_q, q.shape[0]), 1)
    call.max_seqlen_k = max(checks.check_bound("max_seqlen_k", max_seqlen_k, k.shape[0]), 1)
    return call


def _call(q: Tensor, k: Tensor, v: Tensor, layout: str) -> ForwardCall:
    if not (type(q) is type(k) is type(v) is Tensor) or q.is_nested:
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            checks.check_tensor(name, tensor)
    device = q.device
    if k.device != device or v.device != device:
        checks.check_tensor("k", k, device)
        checks.check_tensor("v", v, device)
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    dtype = q.dtype
    if dtype not in _DTYPES or k.dtype != dtype or v.dtype != dtype:
        checks.check_tensor("q", q, dtypes=_DTYPES)
        name, tensor = ("k", k) if k.dtype != dtype else ("v", v)
        raise bad(name, tensor, f"of q's dtype, {checks.dtype_name(dtype)}")

    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if not (len(q_shape) == len(k_shape) == len(v_shape) == len(layout)):
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            if tensor.dim() != len(layout):
                raise bad(name, tensor, f"of shape {_AXES[layout]}")
    if k_shape[-1] != q_shape[-1] or (layout != "thd" and k_shape[0] != q_shape[0]):
        same = "head dim" if k_shape[-1] != q_shape[-1] else "batch size"
        raise bad("k", k, f"{_AXES[layout]} with the {same} of q, of shape {tuple(q_shape)}")
    if v_shape[0] != k_shape[0] or v_shape[1] != k_shape[1] or v_shape[-2] != k_shape[-2]:
        raise bad("v", v, f"of k's shape, {tuple(k_shape)}, in all but the last axis")
    if q_shape[-1] == 0 or v_shape[-1] == 0:
        name, tensor = ("q", q) if q_shape[-1] == 0 else ("v", v)
        raise bad(name, tensor, "of a head dim of at least 1")
    axis = 2 if layout == "blhd" else 1
    checks.check_heads(q_shape[axis], k_shape[axis])

    if layout == "bhld":
        # The output is stored like the queries, so that a model's reshape of it is free.
        strides = q.stride()
        token_major = bool(strides[1] < strides[2])
    else:
        if layout == "thd":
            q, k, v = q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0)
        q, k, v, token_major = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), True
    # `index` keeps the head dim, and so the scale, a constant in a compiled graph.
    scale = operator.index(q_shape[-1]) ** -0.5
    return ForwardCall(q=q, k=k, v=v, scale=scale, token_major=token_major)


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would hand it to a matrix product."""
    kind = tensor.device.type
    if tensor.dtype in _AUTOCAST_DTYPES and kind != "meta" and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def _check_mask(mask: Tensor, call: ForwardCall) -> Tensor:
    checks.check_tensor("mask", mask, call.q.device)
    if mask.dtype not in _MASK_DTYPES:
        needed = "bool (True keeps a key) or float (added to the scores)"
        raise bad("mask", mask, f"{needed}; for ones and zeros pass mask.bool()")
    batch, heads, rows, _ = call.q.shape
    full = (batch, heads, rows, call.k.shape[2])
    if not checks.broadcasts(mask.shape, full):
        hint = f"key padding is (B, 1, 1, Lk) = {batch, 1, 1, full[3]}"
        raise bad("mask", mask, f"broadcastable to (B, H, Lq, Lk) = {full}; {hint}")
    if mask.dim() < 4:
        mask = mask[(None,) * (4 - mask.dim())]
    if not (mask.requires_grad and torch.is_grad_enabled()):
        for axis, stride in enumerate(mask.stride()):
            if stride == 0 and mask.shape[axis] > 1:
                mask = mask.narrow(axis, 0, 1)
    return mask


def make_request(
    call: ForwardCall,
    causal: bool = False,
    q_offset: int | None = None,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    skip_threshold: float | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    policy: PolicyLike | None = None,
    knobs: Knobs | None = None,
) -> Request:
    """Checks the `Options` and writes them into `call`. It draws no dropout seed."""
    q = call.q
    request = Request(call, backend, policy, knobs)
    if causal is not False:
        call.causal = checks.check_flag("causal", causal)
    if scale is not None:
        call.scale = checks.check_number("scale", scale)
    if window is not None:
        call.left, call.right = checks.check_window(window)
    if softcap is not None:
        call.softcap = checks.check_softcap(softcap)
    if alibi_slopes is not None:
        call.alibi_slopes = checks.check_slopes(alibi_slopes, sequences(call), q.shape[1], q.device)
    if q_offset is not None:
        offset = checks.check_int("q_offset", q_offset)
        call.q_offset = offset if uses_positions(call) else None
    if sinks is not None:
        call.sinks = checks.check_per_head("sinks", sinks, q.shape[1], q)
    if type(dropout_p) is not float or dropout_p != 0.0 or dropout_seed is not None:
        _set_dropout(request, dropout_p, dropout_seed)
    if q_scale is not None or k_scale is not None or v_scale is not None:
        _set_scales(call, q_scale, k_scale, v_scale)
    if skip_threshold is not None:
        threshold = checks.check_number("skip_threshold", skip_threshold)
        if threshold < 0:
            raise bad("skip_threshold", skip_threshold, "at least 0")
        call.skip_threshold = threshold if threshold > 0 else None
    if deterministic is not None:
        request.deterministic = checks.check_flag("deterministic", deterministic)
    if return_lse is not False:
        request.return_lse = call.needs_lse = checks.check_flag("return_lse", return_lse)
    if torch.is_grad_enabled():
        request.mask_grad = call.mask is not None and call.mask.requires_grad
        if (
            q.requires_grad
            or call.k.requires_grad
            or call.v.requires_grad
            or request.mask_grad
            or (call.sinks is not None and call.sinks.requires_grad)
        ):
            expect_backward(request)
    return request


def expect_backward(request: Request) -> None:
    """Marks the request as one that a backward pass follows."""
    call = request.call
    if call.q.dtype in FP8 or call.skip_threshold is not None:
        what = f"q is {checks.dtype_name(call.q.dtype)}, which"
        raise InputError(
            f"{what if call.q.dtype in FP8 else 'skip_threshold'} is forward only, and an input "
            "requires a gradient; detach the inputs or use torch.no_grad()"
        )
    request.grad = call.needs_lse = True


def waived(deterministic: bool | None) -> tuple[str, ...]:
    """The policy's requirements that the call turns down."""
    return () if deterministic is None or deterministic else ("deterministic",)


def sequences(call: ForwardCall) -> int:
    offsets = call.cu_seqlens_q
    return call.q.shape[0] if offsets is None else offsets.shape[0] - 1


def uses_positions(call: ForwardCall) -> bool:
    return (
        call.causal
        or call.left is not None
        or call.right is not None
        or call.alibi_slopes is not None
    )


def draw_seed(device: torch.device) -> Tensor:
    """A dropout seed from torch's generator, drawn on the device so that graph replays differ."""
    return torch.randint(2**62, (1,), device=device)


def _set_dropout(request: Request, dropout_p: object, seed: object) -> None:
    call = request.call
    call.dropout_p = checks.check_number("dropout_p", dropout_p)
    if not 0 <= call.dropout_p < 1:
        raise bad("dropout_p", dropout_p, "at least 0 and below 1")
    if seed is None:
        return
    if isinstance(seed, Tensor):
        checks.check_tensor("dropout_seed", seed, call.q.device, (torch.int64,))
        if seed.numel() != 1:
            raise bad("dropout_seed", seed, "an integer or a tensor with one element")
        # A copy, since the caller may advance the seed before the backward pass.
        tensor = seed.reshape(1).clone()
    else:
        number = checks.check_int("dropout_seed", seed)
        if not -(2**63) <= number < 2**64:
            raise bad("dropout_seed", seed, "an integer that fits 64 bits")
        signed = operator.index(number) - 2**64 if number >= 2**63 else number
        tensor = torch.full((1,), signed, dtype=torch.int64, device=call.q.device)
    if call.dropout_p > 0:
        call.seed, request.given_seed = tensor, True


def _set_scales(call: ForwardCall, q_scale: Scale, k_scale: Scale, v_scale: Scale) -> None:
    if call.q.dtype not in FP8:
        name = "q_scale" if q_scale is not None else "k_scale" if k_scale is not None else "v_scale"
        raise InputError(
            f"{name} is given and q is {checks.dtype_name(call.q.dtype)}; scales need FP8 inputs"
        )
    shape, device = (sequences(call), call.k.shape[1]), call.q.device
    call.q_scale = checks.check_scale_factor("q_scale", q_scale, shape, device)
    call.k_scale = checks.check_scale_factor("k_scale", k_scale, shape, device)
    call.v_scale = checks.check_scale_factor("v_scale", v_scale, shape, device)
