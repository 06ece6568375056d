"""Makes the table of counts in docs/backends.md: `python -m tests.hip.counts [--write | --json]`.

Both backends' forward kernels are compiled as the default policy would for a large causal problem,
and executed on the emulator. The main loop's counts are those of a long run less a short one's.
It needs a process without TRITON_INTERPRET.
"""

import json
import re
import struct
import sys
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from unittest import mock

import torch
import triton

from attnkit.backends.hip import emulator
from attnkit.backends.hip.chips import ARCHS
from attnkit.backends.hip.code_object import CodeObject
from attnkit.backends.triton import launch
from attnkit.dispatch import registry
from attnkit.dispatch.calls import ForwardCall
from attnkit.dispatch.decision import decide
from attnkit.dispatch.device import describe_device
from attnkit.testing import Case, Shape, check_results
from tests.hip.assembly import is_mfma, mfma_flops
from tests.hip.support import qkv
from tests.triton_backend.compiling import Launch

PAGE = Path(__file__).parents[2] / "docs/backends.md"
TABLE = re.compile(r"^\| chip \| head dim \| backend \|.*\n(?:\|.*\n)*", re.M)
LARGE = Shape(64, 8192, 8192)
UNIT_FLOPS = 2 * 16 * 16 * 16


@dataclass
class Counts:
    arch: str
    dim: int
    backend: str
    tile: str
    registers: int
    waves: int
    conflicts: float
    per_mfma: float
    per_unit: float


def _packed(values, kinds, memory):
    data = b""
    for value, kind in zip(values, kinds, strict=True):
        if kind != "constexpr":
            code = {"i32": "i", "i64": "q", "fp32": "f"}.get(kind, "Q")
            data += bytes(-len(data) % struct.calcsize(code))
            data += struct.pack(code, memory.address_of(value, True) if code == "Q" else value)
    return data


def _leaves(values, kinds):
    for value, kind in zip(values, kinds, strict=True):
        yield from _leaves(value, kind) if isinstance(kind, tuple) else [(value, kind)]


def _emulate_triton(arch, dynamic_lds):
    """Stands in for Triton's launch, and notes the LDS that it asks for."""

    def execute(kernel, grid, args, warps, stages):
        source = launch.source_of(kernel, args)
        options = {"num_warps": warps, "num_stages": stages, "sanitize_overflow": False}
        compiled = Launch(kernel.__name__, grid, source, options).compile(arch)
        code = CodeObject(
            name=kernel.__name__, arch=arch, assembly=compiled.asm["amdgcn"], records=""
        )
        memory = emulator.Memory()
        packed = _packed(*zip(*_leaves(args, source.signature.values()), strict=True), memory)
        dynamic_lds.append(compiled.metadata.shared)
        emulator.EmulatedKernel(code).launch_packed(grid, packed, memory, dynamic_lds[-1])

    return mock.patch.object(launch, "_execute", execute)


def _totals(run):
    """Instructions, MFMAs, their work in units, and cycles lost to bank conflicts."""
    counts = run.by_opcode()
    mfmas = {opcode: count for opcode, count in counts.items() if is_mfma(opcode)}
    units = sum(mfma_flops(opcode) * count for opcode, count in mfmas.items()) / UNIT_FLOPS
    return counts.total(), sum(mfmas.values()), units, run.conflict_cycles


def _waves_per_simd(resources, lds_bytes, device):
    """Of whole workgroups. The compiler's own figure leaves out LDS that is asked for at launch."""
    waves = resources.threads // 256
    by_registers = min(512 // (-(-resources.vector_registers // 8) * 8), 8) // waves
    return waves * min(by_registers, device.shared_memory // lds_bytes)


def measure(arch, dim, backend):
    device = describe_device(arch, emulated=True)
    case = Case(head_dim=dim, value_dim=dim, features=frozenset({"causal", "q_offset"}))
    problem = case.problem(device, LARGE)
    with mock.patch.object(registry.backends()[backend], "unavailable", return_value=None):
        knobs = decide(problem, backend=backend).knobs
    kernel = registry.backends()[backend].kernel(problem, knobs | {"kv_splits": 1})
    dynamic_lds = [0]
    with emulator.recording() as runs, _emulate_triton(arch, dynamic_lds):
        for kv_len in (512, 1024):
            inputs = dict(zip("qkv", qkv(knobs["block_m"], kv_len, dim), strict=True), causal=True)
            out, _ = kernel(ForwardCall(**inputs, scale=dim**-0.5))
            check_results({"out": out}, inputs)
    short, long = map(_totals, runs)
    instructions, mfmas, units, conflicts = (b - a for a, b in zip(short, long, strict=True))
    resources = runs[0].code.resources
    return Counts(
        arch=arch,
        dim=dim,
        backend=backend,
        tile=f"{knobs['block_m']}x{knobs['block_n']}",
        registers=resources.vector_registers,
        waves=_waves_per_simd(resources, resources.lds_bytes + dynamic_lds[-1], device),
        conflicts=conflicts / units,
        per_mfma=instructions / mfmas,
        per_unit=(instructions - mfmas) / units,
    )


def table(rows):
    lines = [
        "| chip | head dim | backend | tile | registers | waves per SIMD | instructions per MFMA "
        "| other instructions per unit | bank-conflict cycles per unit |",
        "|---" * 9 + "|",
    ]
    for row in rows:
        cells = [row.arch, row.dim, f"`{row.backend}`", row.tile, row.registers, row.waves]
        cells += [f"{row.per_mfma:.1f}", f"{row.per_unit:.1f}", f"{row.conflicts:.2g}"]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    assert not triton.knobs.runtime.interpret, "unset TRITON_INTERPRET"
    torch.set_num_threads(1)
    rows = [measure(*which) for which in product(ARCHS, (64, 128), ("hip", "triton"))]
    if "--write" in sys.argv:
        PAGE.write_text(TABLE.sub(table(rows), PAGE.read_text("utf-8")), "utf-8")
    print(json.dumps(list(map(asdict, rows))) if "--json" in sys.argv else table(rows))
