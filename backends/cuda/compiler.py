"""Specialises a kernel's source and compiles it with NVRTC, through the disk cache."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Any

from attnkit.backends.common.sources import read_sources
from attnkit.backends.cuda.chips import HOPPER, Target
from attnkit.backends.cuda.wgmma import wgmma_source
from attnkit.dispatch.disk_cache import cached
from attnkit.errors import CompileError
from attnkit.runtime.parameters import Struct

ELEMENTS = {
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float8_e4m3fn": "Float8E4m3",
    "float8_e5m2": "Float8E5m2",
}

_OPTIONS = ("--std=c++20", "-default-device", "--ptxas-options=-v")
_compiling: dict[str, Lock] = {}


@dataclass(frozen=True, kw_only=True)
class Program:
    """One specialisation of a source file below `csrc`, which sees it as `struct Config`."""

    path: str
    dtype: str
    constants: Mapping[str, int | bool]
    """In Python's spelling: `head_dim` becomes `Config::kHeadDim`."""
    if_it_spills: Mapping[str, int | bool] = field(default_factory=dict)
    """Other values for some constants, which give up speed for registers."""
    formats: Mapping[str, str] = field(default_factory=dict)
    """Dtypes beside `Config::Element`, which is `dtype`: `page` becomes `Config::Page`.
    There are matmuls of `dtype` and of `dotted`."""
    hook: str = ""
    """What `attnkit.functions.cpp` generated, for a source that includes common/functions.h."""
    matmul_widths: Sequence[int] = ()
    structs: Sequence[Struct] = ()
    """The parameters that the host packs. The compile fails if their layout differs."""
    target: Target = HOPPER

    @property
    def options(self) -> tuple[str, ...]:
        return (f"--gpu-architecture={self.target.nvrtc_name}", *_OPTIONS)

    def source(self) -> str:
        element = ELEMENTS[self.dtype]
        chip = ", ".join(
            f"{_constant(name)} = {int(value)}"
            for name, value in self.target.chip._asdict().items()
        )
        members = "".join(
            f"  static constexpr {type(value).__name__} {_constant(name)} = {str(value).lower()};\n"
            for name, value in self.constants.items()
        )
        for name, dtype in self.formats.items():
            members += f"  using {name.title()} = {ELEMENTS[dtype]};\n"
        operands = sorted({element, ELEMENTS[self.formats.get("dotted", self.dtype)]})
        matmuls = "".join(wgmma_source(operand, self.matmul_widths) for operand in operands)
        instructions = "cuda/hopper.cuh" if matmuls else "cuda/instructions.cuh"
        includes = (instructions, *["common/functions.h"] * bool(self.hook))
        return (
            f"namespace attnkit {{\nstruct Chip {{ enum {{ {chip} }}; }};\n}}\n"
            + "".join(f'#include "{path}"\n' for path in includes)
            + "namespace attnkit {\n"
            f"struct Config {{\n  using Element = {element};\n{members}}};\n"
            f'{self.hook}{matmuls}}}\n#include "{self.path}"\n'
            f"namespace attnkit {{\n{''.join(struct.assertions() for struct in self.structs)}}}\n"
        )


def _constant(name: str) -> str:
    return f"k{name.title().replace('_', '')}"


def nvrtc_version() -> tuple[int, int]:
    """Raises whatever `cuda-bindings` raises if it or NVRTC is missing."""
    from cuda.bindings import nvrtc

    major, minor = _checked(nvrtc.nvrtcVersion())
    return major, minor


def cubin(program: Program) -> bytes:
    """The compiled program, from the disk cache if it is there."""
    headers = read_sources(program.path).values()
    key = [
        program.source(),
        *headers,
        *program.options,
        str((nvrtc_version(), program.if_it_spills)),
    ]
    # Variants that differ only in their launch share a program, and are built side by side.
    with _compiling.setdefault(key[0], Lock()):
        return cached("cuda", key, lambda: compile_program(program)[0])


def compile_program(program: Program) -> tuple[bytes, str]:
    """The cubin, and the compiler's log with its count of registers and spills."""
    image, log = _compile(program)
    if program.if_it_spills and re.search(r"[1-9]\d* bytes stack frame", log):
        return _compile(replace(program, constants={**program.constants, **program.if_it_spills}))
    return image, log


def _compile(program: Program) -> tuple[bytes, str]:
    from cuda.bindings import nvrtc

    headers = read_sources(program.path)
    (handle,) = _checked(
        nvrtc.nvrtcCreateProgram(
            program.source().encode(),
            b"program.cu",
            len(headers),
            [text.encode() for text in headers.values()],
            [path.encode() for path in headers],
        )
    )

    def fetch(size: Any, copy: Any) -> bytes:
        buffer = bytearray(*_checked(size(handle)))
        _checked(copy(handle, buffer))
        return bytes(buffer)

    try:
        options = [option.encode() for option in program.options]
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        raw_log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"NVRTC could not compile {program.path}:\n{log}")
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise CompileError(f"NVRTC failed with {returned[0].name}")
    return returned[1:]
