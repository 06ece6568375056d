"""Numbers that kernels read from a device: scales and dropout seeds, with no launch if possible."""

import operator

import torch
from torch import Tensor

from attnkit.dispatch.lasting import lasting_tensor

_MOST_CONSTANTS = 4096
# Never freed, since a captured graph keeps their addresses.
_constants: dict[tuple[torch.device, float | None], Tensor] = {}
_FAKE_OR_PROXY = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)


def constant(device: torch.device, number: float | None) -> Tensor:
    """The number, or 1 for None, as a float32 tensor with no axes. Never write to it."""
    tensor = _constants.get((device, number))
    if tensor is not None:
        return tensor
    if len(_constants) >= _MOST_CONSTANTS or _is_capturing(device):
        return filled(device, number)
    value = 1.0 if number is None else float(number)
    return _constants.setdefault((device, number), lasting_tensor(value, torch.float32, device))


def filled(device: torch.device, number: float | None) -> Tensor:
    """The same in a new tensor, at the cost of a launch."""
    return torch.full((), 1.0 if number is None else number, dtype=torch.float32, device=device)


def host_seed(device: torch.device) -> int | None:
    """A dropout seed from torch's generator, or None where only the device can draw one."""
    if device.type == "cpu":
        return int(torch.randint(2**62, (1,), device=device))
    if device.type != "cuda" or _is_capturing(device):
        return None
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    # A Philox offset advances in steps of four. The multipliers are odd, with well-mixed bits.
    generator.set_offset(offset + 4)
    mixed = generator.initial_seed() * 0x9E3779B97F4A7C15 + (offset // 4 + 1) * 0xD1B54A32D192ED03
    return mixed % 2**62


def draw_seed(device: torch.device) -> Tensor:
    """The seed that a call would draw now, as a tensor. In a graph each replay draws anew."""
    if device.type == "cuda" and not _records_draws():
        index = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.init()
        if (seed := host_seed(torch.device("cuda", index))) is not None:
            return seed_tensor(device, seed)
    return torch.randint(2**62, (1,), device=device)


def seed_tensor(device: torch.device, seed: int) -> Tensor:
    """A 64-bit seed as one int64."""
    signed = operator.index(seed) - 2**64 if seed >= 2**63 else seed
    return torch.full((1,), signed, dtype=torch.int64, device=device)


def _records_draws() -> bool:
    """Whether a tracer or `vmap` must see a random operator."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return (
        any(each.key() == torch._C._functorch.TransformType.Vmap for each in transforms)
        or any(torch._C._get_dispatch_mode(key) is not None for key in _FAKE_OR_PROXY)
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if device.index == torch._C._cuda_getDevice():
        return torch._C._cuda_isCurrentStreamCapturing()
    with torch.cuda.device(device):
        return torch._C._cuda_isCurrentStreamCapturing()
