"""How one kernel cuts its work among waves, and what that takes of registers and LDS."""

from dataclasses import dataclass
from typing import Literal

from attnkit.backends.common.sizes import round_up
from attnkit.backends.hip.chips import itemsize, loads_to_lds, most_registers
from attnkit.dispatch.problem import Problem

Role = Literal["forward", "backward_queries", "backward_keys"]
"""The stem of the kernel's file."""

_SIMDS = 4
_REGISTERS = 512
"""For each lane of a SIMD, shared by its waves."""
_WORKING_REGISTERS = 56
"""About what addresses, LDS reads in flight and the softmax take beside the matrices."""
_COSTLY = {"softcap", "alibi", "dropout", "mask", "skip_threshold", "mask_mod", "score_mod"}
"""The features that take registers."""


def stored_dims(problem: Problem) -> tuple[int, int]:
    """The head dims of the tensors that kernels get, whose rows are whole 16-byte loads."""
    step = 16 // itemsize(problem.dtype)
    return round_up(problem.head_dim, step), round_up(problem.value_dim, step)


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A workgroup holds `held` lines in registers, and tiles of `streamed` lines pass them."""

    problem: Problem
    role: Role
    held: int
    streamed: int
    prefetch: bool
    fused: bool = False
    deltas: bool = False
    """Whether `backward_queries` gives exact deltas and LSE remainders in place of dQ."""

    @property
    def slices(self) -> int:
        """Among how many workgroups the gradients' channels are divided."""
        return (
            2
            if self.role == "backward_keys" and sum(self._whole_widths) > self._most_registers
            else 1
        )

    @property
    def widths(self) -> tuple[int, int]:
        """The head dims as padded in registers and LDS. A slice is a whole number of panels."""
        head, value = self._whole_widths
        return (round_up(head, 128), round_up(value, 128)) if self.slices > 1 else (head, value)

    @property
    def waves(self) -> int:
        has_room = self._most_registers == _REGISTERS
        return 8 if has_room and self.held == 256 and self._matrix_registers(4) > 160 else 4

    @property
    def load_path(self) -> str:
        """A `LoadPath` of csrc/hip/stream.h. The second buffer in LDS must not cost a wave."""
        if not self.prefetch:
            return "kPlain"
        wanted = min(2, _REGISTERS // min(self._registers("kDirect"), _REGISTERS))
        workgroups = -(-wanted * _SIMDS // self.waves)
        device = self.problem.device
        fits = workgroups * self._lds_bytes("kDirect") <= device.shared_memory
        return "kDirect" if fits and loads_to_lds(device.arch) else "kRegisters"

    @property
    def register_share(self) -> float:
        """Roughly the share of a wave's registers that this tiling takes without any features."""
        return self._registers(self.load_path) / (self._most_registers * _SIMDS // self.waves)

    @property
    def fits(self) -> bool:
        """Whether the chip has the LDS for it, and the registers."""
        return (
            self._tile_bytes <= self.problem.device.shared_memory
            and self.register_share < self._largest_share
        )

    @property
    def waves_per_simd(self) -> range:
        """The register budgets that are worth trying, the tightest first."""
        in_lds = self.problem.device.shared_memory // self._lds_bytes(self.load_path)
        by_registers = max(_REGISTERS // self._registers(self.load_path), 1)
        most = min(by_registers, 3 if in_lds >= 3 and self.waves == _SIMDS else 2)
        return range(most, self.waves // _SIMDS - 1, -1)

    @property
    def _largest_share(self) -> float:
        """The largest `register_share` that leaves room for the features. A DCU leaves less."""
        if self._most_registers == _REGISTERS:
            return 0.85
        lean = self.problem.features.isdisjoint(_COSTLY)
        return 0.95 if lean or (self.role != "forward" and not self.prefetch) else 0.85

    @property
    def _most_registers(self) -> int:
        return most_registers(self.problem.device.arch)

    @property
    def _whole_widths(self) -> tuple[int, int]:
        step = 64 // itemsize(self.problem.dtype)
        head, value = (
            round_up(dim, step if dim <= 256 else 128) for dim in stored_dims(self.problem)
        )
        return head, value

    @property
    def _tile_bytes(self) -> int:
        return self.streamed * sum(self.widths) * itemsize(self.problem.dtype)

    def _lds_bytes(self, load_path: str) -> int:
        scores = self.held * self.streamed * 2 if self.fused else 0
        return self._tile_bytes * (2 if load_path == "kDirect" else 1) + scores

    def _matrix_registers(self, waves: int) -> int:
        head, value = self.widths
        operands, sums = head + value, head + 2 * self.streamed
        if self.role == "forward":
            operands, sums = head, value + self.streamed
        elif self.role == "backward_keys":
            operands += head // self.slices if self.fused else 0
            sums = (head + value) // self.slices + 3 * self.streamed
        return self.held * (operands * itemsize(self.problem.dtype) + sums * 4) // (waves * 256)

    def _registers(self, load_path: str) -> int:
        staged = 0 if load_path == "kDirect" else self._tile_bytes // (self.waves * 256)
        return self._matrix_registers(self.waves) + staged + _WORKING_REGISTERS
