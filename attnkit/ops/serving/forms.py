"""Checks of the shapes and dtypes of serving arguments. `torch.compile` traces them."""

import torch
from torch import Tensor

from attnkit.errors import InputError
from attnkit.ops import checks
from attnkit.ops.checks import FLOATS, FP8, INDICES, bad
from attnkit.ops.request import autocast


def check_shaped(
    name: str,
    value: object,
    device: torch.device | None,
    dtypes: tuple[torch.dtype, ...],
    axes: str,
    *sizes: int | None,
) -> Tensor:
    """A tensor that needs no gradient, with these sizes. None stands for any size."""
    tensor = checks.check_tensor(name, value, device, dtypes)
    checks.check_no_grad(name, tensor)
    fits = tensor.dim() == len(sizes)
    for size, needed in zip(tensor.shape, sizes, strict=False):
        fits = fits and (needed is None or size == needed)
    if not fits:
        known = ", ".join(["any" if size is None else str(size) for size in sizes])
        given = any(size is not None for size in sizes)
        raise bad(name, tensor, f"of shape {axes} = ({known})" if given else f"of shape {axes}")
    return tensor


def check_writable(name: str, tensor: Tensor) -> None:
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if stride == 0 and size > 1 and tensor.numel():
            raise InputError(f"{name} is an expanded view; it must be writable, element by element")


def cast_for(x: Tensor, stored: Tensor) -> Tensor:
    """`x` under autocast. A cache or a weight is never cast, so `x` stays if it matches that."""
    return x if x.dtype == stored.dtype else autocast(x)


def check_pages(
    k_pages: object, v_pages: object, x: Tensor, kv_heads: int | None, value_dim: int | None
) -> tuple[Tensor, Tensor]:
    """The two pools, for the queries or new keys `x`."""
    dtypes = FP8 if x.dtype in FP8 else (x.dtype, *FP8)
    sizes = (None, None, kv_heads, x.shape[-1])
    keys = check_shaped("k_pages", k_pages, x.device, dtypes, "(P, page, Hk, D)", *sizes)
    like = (*keys.shape[:3], value_dim)
    values = check_shaped("v_pages", v_pages, x.device, (keys.dtype,), "(P, page, Hk, Dv)", *like)
    check_page_size("k_pages", keys)
    for name, pages in (("k_pages", keys), ("v_pages", values)):
        if pages.shape[3] == 0:
            raise bad(name, pages, "of a head dim of at least 1")
    return keys, values


def check_page_size(name: str, pages: Tensor) -> None:
    if pages.shape[1] == 0:
        raise bad(name, pages, "of a page size of at least 1")


def check_indices(
    name: str, value: object, device: torch.device, axes: str, *sizes: int | None
) -> Tensor:
    """Lengths, positions or page numbers, as int32."""
    indices = check_shaped(name, value, device, INDICES, axes, *sizes)
    if indices.dtype == torch.int64:
        # A value that does not fit must stay out of range rather than wrap into it.
        indices = indices.clamp(-(2**31), 2**31 - 1).int()
    return indices


def check_table(
    block_table: object, kv_lengths: object, batch: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    table = check_indices("block_table", block_table, device, "(B, n)", batch, None)
    lengths = check_indices("kv_lengths", kv_lengths, device, "(B,)", batch)
    return table if table.stride(1) == 1 else table.contiguous(), lengths.contiguous()


def check_slots(slots: object, x: Tensor) -> Tensor:
    return check_shaped("slots", slots, x.device, INDICES, "(tokens,)", x.shape[0]).contiguous()


def check_angles(cos: object, sin: object, x: Tensor, pairs: int | None) -> tuple[Tensor, Tensor]:
    tokens, axes = x.shape[0], "(tokens, r / 2)"
    cosines = check_shaped("cos", cos, x.device, FLOATS, axes, tokens, pairs)
    return cosines, check_shaped("sin", sin, x.device, FLOATS, axes, tokens, cosines.shape[1])


def check_divisor(name: str, value: object, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A scale that values are divided by, as a float32 tensor of `shape`."""
    if isinstance(value, (int, float)) and value == 0:
        raise bad(name, value, "other than zero")
    return checks.check_scale_factor(name, value, shape, device)


def require_fp8(pages: Tensor) -> None:
    if pages.dtype not in FP8:
        dtype = checks.dtype_name(pages.dtype)
        raise InputError(f"a scale is given and k_pages is {dtype}; scales need FP8 pages")


def check_out(out: object, q: Tensor, value_dim: int, dtype: torch.dtype) -> Tensor:
    """Where the result goes: the caller's tensor, or a new one."""
    shape = (*q.shape[:-1], value_dim)
    if out is None:
        return torch.empty(shape, dtype=dtype, device=q.device)
    axes = "(B, Lq, H, Dv)" if q.dim() == 4 else "(tokens, H, Dv)"
    tensor = check_shaped("out", out, q.device, (dtype,), axes, *shape)
    check_writable("out", tensor)
    return tensor


def new_lse(q: Tensor) -> Tensor:
    """`(B, H, Lq)`, or `(H, tokens)` for packed queries."""
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    return torch.empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=dtype, device=q.device)
