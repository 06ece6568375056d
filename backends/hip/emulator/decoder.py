"""Turns one line of assembly into the core's `Instruction`. What it does not know is an error."""

import re
import struct
from functools import lru_cache

from attnkit.backends.hip.emulator import lanes
from attnkit.backends.hip.emulator.core import MAX_OPERANDS, Instruction, Operand, opcodes

_SCALAR, _VECTOR, _INTEGER, _REAL, _OFF = range(1, 6)
_FIRST_ACCUMULATOR = 256
_NAMED_REGISTERS = {
    "flat_scratch_lo": (102, 1),
    "flat_scratch_hi": (103, 1),
    "vcc": (106, 2),
    "vcc_lo": (106, 1),
    "vcc_hi": (107, 1),
    "m0": (124, 1),
    "exec": (126, 2),
    "exec_lo": (126, 1),
    "exec_hi": (127, 1),
}
_SELECTS = ("BYTE_0", "BYTE_1", "BYTE_2", "BYTE_3", "WORD_0", "WORD_1", "DWORD")
_UNUSED = ("UNUSED_PAD", "UNUSED_SEXT", "UNUSED_PRESERVE")
_DWORD = _SELECTS.index("DWORD")

# The modifiers by the names under which an opcode of the core accepts them.
_FAMILIES = {
    "offset": {"offset"},
    "offsets": {"offset0", "offset1"},
    "counts": {"vmcnt", "lgkmcnt", "expcnt"},
    "cache": {"glc", "slc", "scc", "sc0", "sc1", "nt"},
    "offen": {"offen"},
    "clamp": {"clamp"},
    "omod": {"mul", "div"},
    "op_sel": {"op_sel"},
    "packed": {"op_sel_hi", "neg_lo", "neg_hi"},
    "mixed": {"op_sel_hi"},
    "bitop3": {"bitop3"},
    "sdwa": {"dst_sel", "dst_unused", "src0_sel", "src1_sel"},
    "dpp": {*lanes.DPP_CONTROLS, "row_mask", "bank_mask", "bound_ctrl"},
    "inactive_lanes": {"bound_ctrl", "fi"},
    "swizzle": {"swizzle"},
}
_MODIFIER_NAMES = "|".join(sorted({"lds"}.union(*_FAMILIES.values())))
_MODIFIER = re.compile(rf"(?:\boffset:)?\b({_MODIFIER_NAMES})\b(?::(\S+)|\((\S+)\))?")
_REGISTER = re.compile(r"([vsa])(?:(\d+)|\[(\d+):(\d+)\])")
_WRAPPERS = {
    "negate": re.compile(r"-([|a-z].*)|neg\((.*)\)"),
    "absolute": re.compile(r"\|(.*)\||abs\((.*)\)"),
    "sign_extend": re.compile(r"sext\((.*)\)"),
}


@lru_cache(maxsize=4096)
def _operand(text: str) -> Operand:
    for flag, wrapper in _WRAPPERS.items():
        if wrapped := wrapper.fullmatch(text):
            operand = Operand.from_buffer_copy(_operand(wrapped[wrapped.lastindex or 0]))
            setattr(operand, flag, True)
            return operand
    if register := _REGISTER.fullmatch(text):
        first = int(register[2] or register[3])
        return Operand(
            kind=_SCALAR if register[1] == "s" else _VECTOR,
            index=first + _FIRST_ACCUMULATOR * (register[1] == "a"),
            count=int(register[4] or first) - first + 1,
        )
    if text in _NAMED_REGISTERS:
        index, count = _NAMED_REGISTERS[text]
        return Operand(kind=_SCALAR, index=index, count=count)
    if text == "off":
        return Operand(kind=_OFF)
    if re.fullmatch(r"-?\d+\.\d+", text):
        return Operand(kind=_REAL, value=struct.unpack("I", struct.pack("f", float(text)))[0])
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", text):
        return Operand(kind=_INTEGER, value=int(text, 0))
    raise ValueError(f"unknown operand {text}")


def _number(text: str, bits_each: int = 1) -> int:
    """A number, 1 for a bare flag, or a list packed with its first item lowest."""
    if text.startswith("["):
        return sum(int(item) << bits_each * i for i, item in enumerate(text[1:-1].split(",")))
    return int(text or "1", 0)


def _apply(instruction: Instruction, modifiers: dict[str, str], operands: int) -> None:
    for name, text in modifiers.items():
        if name in lanes.DPP_CONTROLS:
            masks = (_number(modifiers.get(mask, "15")) for mask in ("row_mask", "bank_mask"))
            instruction.dpp, instruction.dpp_lanes = True, lanes.dpp_written(*masks)
            instruction.source_lane[:] = lanes.dpp_sources(name, _number(text, bits_each=2))
        elif name == "swizzle":
            instruction.source_lane[:] = lanes.swizzle_sources(*text.split(","))
        elif name == "dst_unused":
            instruction.dst_unused = _UNUSED.index(text)
        elif name in _FAMILIES["sdwa"]:
            setattr(instruction, name, _SELECTS.index(text))
        elif name in _FAMILIES["omod"]:
            instruction.output_scale = _number(text) ** (1 if name == "mul" else -1)
        elif name in ("glc", "sc0"):
            instruction.returns = True
        elif name == "bound_ctrl":
            instruction.bound_ctrl = True  # also when it is spelt `bound_ctrl:0`
        elif hasattr(Instruction, name):
            setattr(instruction, name, _number(text))
    # A list with an item for every operand ends with the destination's.
    halves = modifiers.get("op_sel", "").split(",")
    instruction.high_destination = len(halves) >= operands and halves[-1] == "1]"


@lru_cache(maxsize=1 << 16)
def decode(line: str, arch: str) -> bytes:
    """The `Instruction` for a line whose labels are already numbers. Raises `ValueError`."""
    name, _, rest = line.partition(" ")
    name = re.sub(r"_(e32|e64|sdwa|dpp)$", "", name)
    modifiers = {found[1]: found[2] or found[3] or "" for found in _MODIFIER.finditer(rest)}
    if modifiers.pop("lds", None) is not None:
        name = name.replace("_load_", "_load_lds_")
    opcode = opcodes(arch).get(name)
    if opcode is None:
        raise ValueError(f"unknown opcode {name}")
    for modifier in modifiers:
        if not any(modifier in _FAMILIES[family] for family in opcode.modifiers.decode().split()):
            raise ValueError(f"unknown modifier {modifier} on {name}")
    operands = [_operand(text) for text in _MODIFIER.sub("", rest).replace(",", " ").split()]
    if len(operands) > MAX_OPERANDS or (name == "s_waitcnt" and operands):
        raise ValueError(f"unknown form of {name}")
    instruction = Instruction(
        run=opcode.run,
        variant=opcode.variant,
        loads_through=opcode.loads_through,
        operands=tuple(operands),
        vmcnt=-1,
        lgkmcnt=-1,
        op_sel_hi=-1,
        dst_sel=_DWORD,
        src0_sel=_DWORD,
        src1_sel=_DWORD,
        output_scale=1,
    )
    if modifiers:
        _apply(instruction, modifiers, len(operands))
    return bytes(instruction)
