"""A kernel's assembly as the table of instructions that the core runs."""

import re

from attnkit.backends.hip.code_object import CodeObject
from attnkit.backends.hip.emulator.core import EmulatorFault
from attnkit.backends.hip.emulator.decoder import decode

_LABEL = re.compile(r"\.L\w+")
# How the compiler spells the two halves of a far branch's distance.
_DISTANCE = re.compile(r"\((\d+)-(\d+)\)(&4294967295|>>32)")


class Program:
    """`lines` are the instructions as written, and `table` the same ones decoded."""

    def __init__(self, code: CodeObject) -> None:
        self.lines: list[str] = []
        self._labels: dict[str, int] = {}
        body = code.assembly.partition(f"\n{code.name}:")[2].partition("\n.Lfunc_end")[0]
        for line in body.splitlines():
            text = line.partition(";")[0].strip().replace("\t", " ")
            if text.endswith(":"):
                self._labels[text[:-1]] = len(self.lines)
            elif text and not text.startswith("."):
                self.lines.append(text)
        decoded, unknown = [], {}
        for text in self.lines:
            try:
                decoded.append(decode(self._resolve(text) if ".L" in text else text, code.arch))
            except ValueError as error:
                unknown[str(error)] = text
        if unknown:
            listed = "".join(f"\n  {reason}: {text}" for reason, text in unknown.items())
            raise EmulatorFault(f"the emulator cannot run {code.name} on {code.arch}:{listed}")
        self.table = b"".join(decoded)

    def _resolve(self, text: str) -> str:
        def half(found: re.Match[str]) -> str:
            distance = int(found[1]) - int(found[2])
            return str(distance >> 32 if found[3] == ">>32" else distance & 0xFFFFFFFF)

        numbered = _LABEL.sub(lambda label: str(self._labels.get(label[0], label[0])), text)
        return _DISTANCE.sub(half, numbered)
