"""The chips that have native kernels, and which instructions a kernel may use on each.

A block's shared memory is `Device.shared_memory`.
"""

from typing import NamedTuple

from attnkit.dispatch.device import Device


class Chip(NamedTuple):
    """Kernels see this as `struct Chip`, where `async_copies` is `Chip::kAsyncCopies`."""

    hopper: bool = False
    """`wgmma`, TMA and overlapping launches. The other chips multiply with `mma.sync`."""
    async_copies: bool = True
    """`cp.async`."""
    deep_matmul: bool = True
    """Whether one `mma.sync` sums 16 products for each result, and not 8."""
    bfloat16: bool = True
    fp8: bool = False
    """Whether an instruction widens the 8-bit floats."""
    reserved_bytes: int = 1024
    """The shared memory that the hardware takes for each further block on a compute unit."""


_TURING = Chip(async_copies=False, deep_matmul=False, bfloat16=False, reserved_bytes=0)
CHIPS = {
    "sm75": _TURING,
    **dict.fromkeys(("sm80", "sm86", "sm87"), Chip()),
    "sm89": Chip(fp8=True),
    "sm90": Chip(hopper=True, fp8=True),
    **dict.fromkeys(("sm120", "sm121"), Chip(fp8=True)),
}
MMA_ARCHS = tuple(arch for arch, chip in CHIPS.items() if not chip.hopper)


class Target(NamedTuple):
    """What a program is compiled for."""

    chip: Chip
    """Whose instructions it keeps to."""
    card: str
    """Whose machine code it becomes. That is another chip's under `ATTNKIT_EMULATE`."""

    @property
    def nvrtc_name(self) -> str:
        return self.card.replace("sm", "sm_") + "a" * self.chip.hopper


HOPPER = Target(CHIPS["sm90"], "sm90")


def chip_of(device: Device) -> Chip:
    return CHIPS[device.arch]


def target_of(device: Device) -> Target:
    return Target(chip_of(device), device.card)


def shared_bytes_each(device: Device, blocks: int) -> int:
    """The shared memory of each of so many blocks on one compute unit."""
    return (device.shared_memory - (blocks - 1) * chip_of(device).reserved_bytes) // blocks
