"""Checks of single arguments. `torch.compile` traces these, so none reads a tensor's values."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy
import torch
from torch import Tensor

from attnkit.errors import InputError
from attnkit.ops.outputs import span

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
INDICES = (torch.int32, torch.int64)
MOST_HELD = 1e36
"""Kernels hold numbers in float32, times factors such as log2(e), and also divide by them."""

Function = Callable[..., Any]
Scale = float | Tensor | None
Window = tuple[int | None, int | None] | None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shown(value: object) -> str:
    """A value as an error message gives it."""
    if isinstance(value, Tensor):
        return f"a tensor of {dtype_name(value.dtype)} with shape {tuple(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def bad(name: str, value: object, needed: str) -> InputError:
    """The error for an argument: its name, what it was and what is needed."""
    return InputError(f"{name} is {shown(value)}; it must be {needed}")


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an operation on these tensors."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def check_tensor(
    name: str,
    value: object,
    device: torch.device | None = None,
    dtypes: tuple[torch.dtype, ...] | None = None,
) -> Tensor:
    """An ordinary tensor, on `device` and of one of `dtypes` where those are given."""
    if not isinstance(value, Tensor):
        raise bad(name, value, "a tensor")
    if value.is_nested or value.layout != torch.strided:
        raise InputError(f"{name} is a nested or sparse tensor; it must be a dense one")
    if device is not None and value.device != device:
        raise InputError(f"{name} is on {value.device}; it must be on {device}, like the others")
    if dtypes is not None and value.dtype not in dtypes:
        raise bad(name, value, "of dtype " + " or ".join(dtype_name(dtype) for dtype in dtypes))
    return value


def check_no_grad(name: str, tensor: Tensor) -> None:
    if needs_gradient(tensor):
        raise InputError(f"{name} requires a gradient, and none is computed for it; detach it")


def check_writable(name: str, tensor: Tensor) -> None:
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if stride == 0 and size > 1 and tensor.numel():
            raise InputError(f"{name} is an expanded view; it must be writable, element by element")
    # Windows from `unfold` have more elements than memory. A compiled graph need not guard on this.
    if not torch.compiler.is_compiling() and tensor.numel() and tensor.nbytes > span(tensor):
        raise InputError(f"{name} overlaps itself; it must be writable, element by element")


def check_no_mask_tensor(mask: object) -> None:
    if mask is not None:
        raise bad("mask", mask, "a function of (b, h, i, j); only attention takes a mask tensor")


def check_flag(name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if not isinstance(value, (Integral, numpy.bool_)) or value not in (0, 1):
        raise bad(name, value, "True or False")
    return bool(value)


def check_int(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise bad(name, value, "an integer")
    number: int = value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[assignment]
    if least is not None and number < least:
        raise bad(name, value, f"an integer of at least {least}")
    return number


def read_number(name: str, value: Any) -> float:
    """A Python number, which in a tracer may be a symbol."""
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise bad(name, value, "a Python number, or a tensor with no axes and no gradient")
    if isinstance(value, int) and abs(value) >= 2**1024:
        raise bad(name, value, "finite")
    usual = isinstance(value, (float, torch.SymFloat)) or (
        type(value) is int and abs(value) < 2**53
    )
    number: float = value if usual else float(value)  # type: ignore[assignment]
    return number


def check_number(name: str, value: object) -> float:
    number = float(read_number(name, value))
    if not -math.inf < number < math.inf:
        raise bad(name, value, "finite")
    return number


def check_held(name: str, value: object, inputs: torch.dtype = torch.float32) -> float:
    """A number that kernels hold in float32, unless their inputs are float64."""
    number = check_number(name, value)
    if number and inputs != torch.float64 and not 1 / MOST_HELD <= abs(number) <= MOST_HELD:
        sizes = f"from {1 / MOST_HELD:g} to {MOST_HELD:g}"
        raise bad(name, value, f"0 or of a size {sizes}, since kernels hold it in float32")
    return number


def check_heads(heads: int, kv_heads: int, name: str = "k") -> None:
    if kv_heads == 0 or heads % kv_heads:
        raise InputError(
            f"{name} has {kv_heads} heads and q has {heads}; the first must divide the second "
            "(are the heads on the right axis?)"
        )


def read_window(name: str, window: object) -> tuple[int, int]:
    """`(left, right)`, with -1 for an open side."""
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise bad(name, window, "a pair (left, right), with None or -1 for an open side")
    left, right = window
    return (
        -1 if left is None else check_int(f"{name}[0]", left),
        -1 if right is None else check_int(f"{name}[1]", right),
    )


def check_window(window: object) -> tuple[int | None, int | None]:
    """`(left, right)`, with None for an open side."""
    left, right = read_window("window", window)
    return (
        None if check_int("window[0]", left, -1) == -1 else left,
        None if check_int("window[1]", right, -1) == -1 else right,
    )


def check_shaped(
    name: str,
    value: object,
    device: torch.device | None,
    dtypes: tuple[torch.dtype, ...],
    axes: str,
    *sizes: int | None,
) -> Tensor:
    """A tensor that needs no gradient, with these sizes. None stands for any size."""
    tensor = check_tensor(name, value, device, dtypes)
    check_no_grad(name, tensor)
    fits = tensor.dim() == len(sizes)
    for size, needed in zip(tensor.shape, sizes, strict=False):
        fits = fits and (needed is None or size == needed)
    if not fits:
        known = ", ".join(["any" if size is None else str(size) for size in sizes])
        given = any(size is not None for size in sizes)
        raise bad(name, tensor, f"of shape {axes} = ({known})" if given else f"of shape {axes}")
    return tensor


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    if len(shape) > len(target):
        return False
    for size, full in zip(shape, target[len(target) - len(shape) :], strict=True):
        # One condition, which a tracer can decide even where a size depends on data.
        if (size != 1) & (size != full):
            return False
    return True
