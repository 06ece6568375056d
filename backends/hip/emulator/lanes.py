"""The lane that each lane reads under a DPP control or a swizzle. -1 stands for none."""

from collections.abc import Callable

from attnkit.backends.hip.emulator.core import LANES

_ROW = 16
_Source = Callable[[int, int], int]


def _within_row(lane: int, step: int) -> int:
    return lane + step if 0 <= lane % _ROW + step < _ROW else -1


def _broadcast(lane: int, source: int) -> int:
    # Lane 15 of each row goes to the next row; lane 31 goes to the upper two.
    return lane // (source + 1) * (source + 1) - 1


DPP_CONTROLS: dict[str, _Source] = {
    "quad_perm": lambda lane, order: lane & ~3 | order >> 2 * (lane & 3) & 3,
    "row_shl": lambda lane, n: _within_row(lane, n),
    "row_shr": lambda lane, n: _within_row(lane, -n),
    "row_ror": lambda lane, n: lane // _ROW * _ROW + (lane - n) % _ROW,
    "wave_shl": lambda lane, n: lane + n if lane + n < LANES else -1,
    "wave_shr": lambda lane, n: lane - n,
    "wave_rol": lambda lane, n: (lane + n) % LANES,
    "wave_ror": lambda lane, n: (lane - n) % LANES,
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_bcast": _broadcast,
    "row_newbcast": lambda lane, n: lane // _ROW * _ROW + n,
}


def dpp_sources(control: str, amount: int) -> list[int]:
    return [DPP_CONTROLS[control](lane, amount) for lane in range(LANES)]


def dpp_written(row_mask: int, bank_mask: int) -> int:
    """The lanes that the two masks allow, as bits. A bank is four lanes of each row."""
    return sum((row_mask >> i // _ROW & bank_mask >> i // 4 % 4 & 1) << i for i in range(LANES))


def swizzle_sources(mode: str, *arguments: str) -> list[int]:
    """For the arguments of the assembler's `swizzle(...)`."""
    if mode == "BITMASK_PERM":
        # From the top bit down: force to 0 or 1, preserve or invert.
        keep, force, flip = (
            int("".join("01"[letter in chosen] for letter in arguments[0].strip('"')), 2)
            for chosen in ("pi", "1", "i")
        )
        return [(lane & (32 | keep) | force) ^ flip for lane in range(LANES)]
    numbers = [int(argument) for argument in arguments]
    size = numbers[0]
    modes: dict[str, Callable[[int], int]] = {
        "QUAD_PERM": lambda lane: lane & ~3 | numbers[lane & 3],
        "SWAP": lambda lane: lane ^ size,
        "REVERSE": lambda lane: lane ^ (size - 1),
        "BROADCAST": lambda lane: lane // size * size + numbers[1],
    }
    if mode not in modes:
        raise ValueError(f"unknown swizzle {mode}")
    return [modes[mode](lane) for lane in range(LANES)]
