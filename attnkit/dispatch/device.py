"""A device as plain data, whether or not this machine has it."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache

import torch

from attnkit.errors import InputError, PolicyError
from attnkit.policy.chips import OTHER_DEVICES, architecture_of

_KIB = 1024

# Architecture glob: vendor, compute units of a typical card, shared memory for one block.
_CHIPS = {
    "gfx950": ("amd", 256, 160 * _KIB),
    "gfx942": ("amd", 304, 64 * _KIB),
    "gfx90a": ("amd", 104, 64 * _KIB),
    "gfx*": ("amd", 64, 64 * _KIB),
    "sm90": ("nvidia", 132, 227 * _KIB),
    "sm10?": ("nvidia", 148, 227 * _KIB),
    "sm8[07]": ("nvidia", 108, 163 * _KIB),
    "sm7?": ("nvidia", 40, 64 * _KIB),
    "sm*": ("nvidia", 84, 99 * _KIB),
    **{name: (name, 8, 0) for name in OTHER_DEVICES},
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Device:
    """What a decision needs to know of a device."""

    vendor: str
    arch: str
    units: int
    """Compute units: multiprocessors on a GPU, threads on a CPU."""
    shared_memory: int = 0
    """Bytes of shared memory that one block may use."""
    present: bool = True
    """False for a device that is only described. Its libraries are assumed to be installed."""
    emulated: bool = False
    """True where CPU tensors are dispatched as on this GPU."""
    stand_in: str = ""
    """The architecture of a newer NVIDIA card whose tensors are dispatched as on this one."""

    @property
    def card(self) -> str:
        """The architecture that kernels are compiled for."""
        return self.stand_in or self.arch

    @property
    def emulation(self) -> str:
        """What to print after `arch`. It is empty for a real device."""
        return f" (emulated on {self.stand_in})" if self.stand_in else " (emulated)" * self.emulated


def describe_device(
    arch: str, units: int | None = None, *, present: bool = False, emulated: bool = False
) -> Device:
    """The device of this name, such as `gfx942:xnack-`, `sm90`, `H100`, `mps` or `cpu`."""
    name = architecture_of(arch)
    for pattern, (vendor, typical_units, shared_memory) in _CHIPS.items():
        if fnmatchcase(name, pattern):
            return Device(
                vendor=vendor,
                arch=name,
                units=units or typical_units,
                shared_memory=shared_memory,
                present=present,
                emulated=emulated,
            )
    raise InputError(f"arch is {arch!r}; it must be a name such as 'cpu', 'gfx942' or 'H100'")


def standing_in(real: Device, arch: str) -> Device:
    """The NVIDIA card `real`, held to the instructions and the shared memory of `arch`."""
    if arch == real.arch:
        return real
    other = describe_device(arch, real.units, present=True)
    if real.arch != "sm90" or other.shared_memory >= real.shared_memory:
        raise PolicyError(
            f"ATTNKIT_EMULATE: {real.arch} cannot stand in for {arch}. Only sm90 can, "
            "and only for a chip with less shared memory"
        )
    return replace(other, stand_in=real.arch)


@cache
def probe_device(device: torch.device) -> Device:
    """The device that torch calls `device`."""
    if device.type != "cuda":
        return Device(vendor=device.type, arch=device.type, units=torch.get_num_threads())
    card = torch.cuda.get_device_properties(device)
    arch = card.gcnArchName if torch.version.hip else f"sm{card.major}{card.minor}"
    return describe_device(arch, card.multi_processor_count, present=True)
