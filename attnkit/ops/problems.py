"""From a checked request to the `Problem` that describes it."""

from functools import lru_cache

import torch
from torch import Tensor

from attnkit.dispatch.device import Device
from attnkit.dispatch.planner import device_of
from attnkit.dispatch.problem import Problem
from attnkit.ops.checks import dtype_name
from attnkit.ops.request import Request, uses_positions

_FAR = 2**28


def alignment(*tensors: Tensor) -> int:
    """`Problem.alignment`. Row lengths count too, so that results are as aligned as inputs."""
    bits = 16
    for tensor in tensors:
        strides = tensor.stride()
        if strides[-1] != 1:
            return 0
        elements = tensor.shape[-1]
        for stride in strides[:-1]:
            elements |= stride
        bits |= tensor.data_ptr() | elements * tensor.itemsize
    return bits & -bits


@lru_cache(maxsize=1024)
def cached_problem(
    op: str,
    device: Device,
    dtype: torch.dtype,
    kv_dtype: torch.dtype,
    sizes: tuple[int, int, int, int, int, int, int, int],
    features: tuple[str, ...],
    aligned: int,
) -> Problem:
    """A problem, at less cost than making one. `sizes` is in the order of `SIZES`."""
    batch, heads, kv_heads, q_len, kv_len, head_dim, value_dim, page_size = sizes
    return Problem(
        op=op,
        device=device,
        dtype=dtype_name(dtype),
        kv_dtype=dtype_name(kv_dtype),
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        q_len=q_len,
        kv_len=kv_len,
        head_dim=head_dim,
        value_dim=value_dim,
        page_size=page_size,
        features=frozenset(features),
        alignment=aligned,
    )


def describe(request: Request, op: str) -> Problem:
    """The `forward` or `backward` problem of a request."""
    call = request.call
    q, k, v = call.q, call.k, call.v
    batch, heads, q_len, head_dim = q.shape
    _, kv_heads, kv_len, value_dim = v.shape
    features = []
    offset = call.q_offset
    if call.cu_seqlens_q is not None:
        features.append("varlen")
        batch, q_len, kv_len = call.cu_seqlens_q.shape[0] - 1, call.max_seqlen_q, call.max_seqlen_k
    elif offset is None:
        offset = kv_len - q_len
    if call.causal:
        features.append("causal")
    if call.left is not None or call.right is not None:
        features.append("window")
    if offset != 0 and uses_positions(call):
        features.append("q_offset")
        if offset is not None and abs(offset) > _FAR:
            features.append("far_offset")
    if call.scale <= 0:
        features.append("nonpositive_scale")
    if call.softcap is not None:
        features.append("softcap")
    if call.alibi_slopes is not None:
        features.append("alibi")
    if call.mask is not None:
        features.append("mask")
        if call.mask.shape[2] == 1:
            features.append("padding_mask")
        if call.mask.dtype != torch.bool:
            features.append("float_mask")
        if call.mask_scale is not None:
            features.append("mask_scale")
        if request.mask_grad:
            features.append("mask_grad")
    if call.sinks is not None:
        features.append("sinks")
    if kv_heads != heads:
        features.append("gqa")
    if value_dim != head_dim:
        features.append("value_dim")
    if request.return_lse:
        features.append("lse")
    if call.dropout_p:
        features.append("dropout")
        if request.given_seed:
            features.append("dropout_seed")
    if request.grad:
        features.append("grad")
    if call.q_scale is not None:
        features.append("scales")
    if call.skip_threshold is not None:
        features.append("skip_threshold")
    deterministic = request.deterministic
    if deterministic or (deterministic is None and torch.are_deterministic_algorithms_enabled()):
        features.append("deterministic")
    sizes = (batch, heads, kv_heads, q_len, kv_len, head_dim, value_dim, 0)
    dtype = q.dtype
    # `alignment`, unrolled: every call pays for it.
    (q0, q1, q2, q3), (k0, k1, k2, k3), (v0, v1, v2, v3) = q.stride(), k.stride(), v.stride()
    elements = q0 | q1 | q2 | k0 | k1 | k2 | v0 | v1 | v2 | head_dim | value_dim
    bits = 16 | elements * dtype.itemsize | q.data_ptr() | k.data_ptr() | v.data_ptr()
    aligned = bits & -bits if q3 == k3 == v3 == 1 else 0
    return cached_problem(op, device_of(q.device), dtype, dtype, sizes, tuple(features), aligned)
