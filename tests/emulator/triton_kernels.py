"""Triton kernels compiled for AMD chips, and a way to run their assembly on the emulator.

Triton's code generator is tested on real cards, so its kernels only give right answers here if the
emulator's MFMA layouts, transposing reads, DPP and buffer rules are the cards'. Compiling needs a
process without TRITON_INTERPRET, so `compiled` runs this file.
"""

import json
import os
import struct
import subprocess
import sys
from tempfile import TemporaryDirectory

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def product(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns, depth = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, 64)
    total = tl.zeros((M, N), tl.float32)
    for first in range(0, K, 64):
        left = tl.load(a + rows * K + first + depth[None, :])
        total = tl.dot(left, tl.load(b + (first + depth[:, None]) * N + columns), total)
    tl.store(c + rows * N + columns, total - tl.max(total, 1)[:, None])


@triton.jit
def reductions(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    at = tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]
    x, y = tl.load(a + at, at < K, 1), tl.load(b + at)
    across = tl.sum(x, 1)[:, None] + tl.max(y, 0)[None, :] + tl.min(x * y)
    tl.store(c + at, across + tl.cumsum(y, 1))


def _compile(kernel, arch, element, sizes, options):
    signature = {"a": f"*{element}", "b": f"*{element}", "c": "*fp32"}
    signature |= dict.fromkeys("MNK", "constexpr")
    hints = {(i,): [["tt.divisibility", 16], ["tt.pointer_range", 32]] for i in range(3)}
    constants = dict(zip("MNK", sizes, strict=True))
    source = triton.compiler.ASTSource(globals()[kernel], signature, constants, hints)
    result = triton.compile(source, target=GPUTarget("hip", arch, 64), options=options)
    return kernel, arch, result.asm["amdgcn"], result.metadata.shared


def compiled(requests):
    """For each `(kernel, arch, element, (M, N, K), options)`, the arguments of `launch`."""
    with TemporaryDirectory() as cache:
        environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": cache}
        command = [sys.executable, __file__, json.dumps(requests)]
        return json.loads(subprocess.check_output(command, env=environment))


def launch(name, arch, assembly, shared, *tensors):
    """Runs one workgroup of a kernel whose arguments are all pointers, and returns its `Run`."""
    # Not at the top: the compiling process has no need of torch.
    from attnkit.backends.hip import emulator
    from attnkit.backends.hip.code_object import CodeObject

    memory = emulator.Memory()
    packed = struct.pack(f"<{len(tensors)}Q", *(memory.address_of(x, True) for x in tensors))
    kernel = emulator.EmulatedKernel(
        CodeObject(name=name, arch=arch, assembly=assembly, records="")
    )
    with emulator.recording() as runs:
        kernel.launch_packed((1, 1, 1), packed, memory, dynamic_lds=shared)
    return runs[0]


if __name__ == "__main__":
    json.dump([_compile(*request) for request in json.loads(sys.argv[1])], sys.stdout)
