"""Compiles small kernels and runs them on the emulator."""

from dataclasses import replace

from attnkit.backends.common.sources import read_sources
from attnkit.backends.hip.compiler import compile_sources
from attnkit.backends.hip.emulator import EmulatedKernel


def compile_body(arch, fields, body, *, threads=64, before=""):
    """A kernel with `fields` in its struct `p`, and `t` for the thread's index."""
    source = f"""
#include "hip/memory.h"
namespace attnkit {{
{before}
struct Params {{ {fields} }};
KERNEL({threads}, 1) probe(const Params p) {{
  [[maybe_unused]] const u32 t = thread_index();
  {body}
}}
}}"""
    sources = {**read_sources("hip/memory.h"), "probe.hip": source}
    return compile_sources(sources, "probe.hip", "probe", arch, {})


def run(code, groups=1, **arguments):
    EmulatedKernel(code).launch((groups, 1, 1), arguments)


def edited(code, edit):
    """`code` with the assembly that `edit` makes of its own."""
    assembly = edit(code.assembly)
    assert assembly != code.assembly
    return replace(code, assembly=assembly)
