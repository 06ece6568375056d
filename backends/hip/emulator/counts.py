"""How often each instruction ran, and what it lost to LDS bank conflicts."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from attnkit.backends.hip.code_object import CodeObject


@dataclass(frozen=True, slots=True)
class InstructionCount:
    text: str
    executed: int
    """Summed over all waves."""
    conflict_cycles: int
    """LDS cycles beyond those of an access without conflicts."""

    @property
    def opcode(self) -> str:
        return self.text.partition(" ")[0]


@dataclass(frozen=True, kw_only=True)
class Run:
    """One launch. `instructions` are in the order of the assembly."""

    code: CodeObject
    grid: tuple[int, int, int]
    instructions: list[InstructionCount]

    @property
    def conflict_cycles(self) -> int:
        return sum(instruction.conflict_cycles for instruction in self.instructions)

    def by_opcode(self) -> Counter[str]:
        """How often each opcode ran."""
        counts: Counter[str] = Counter()
        for instruction in self.instructions:
            counts[instruction.opcode] += instruction.executed
        return +counts


# Not local to a thread, because autograd may launch the backward from another.
RECORDINGS: dict[object, list[Run]] = {}


@contextmanager
def recording() -> Iterator[list[Run]]:
    """Gives a list that every launch on the emulator within the block is added to."""
    key = object()
    RECORDINGS[key] = []
    try:
        yield RECORDINGS[key]
    finally:
        del RECORDINGS[key]
