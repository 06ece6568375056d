"""Compiles Triton kernels into attnkit's own cache.

`triton.compile` keeps its results in one folder for the whole process, and moving that would move
the user's other kernels too. So this runs the same stages itself.
"""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from attnkit.dispatch.device import Device
from attnkit.dispatch.disk_cache import cached
from attnkit.errors import CompileError

_TENSOR_MEMORY_COLUMNS = 512


class Binary(NamedTuple):
    """A cubin or an AMD code object, and what its launch must know."""

    image: bytes
    name: str
    threads: int
    shared_bytes: int
    descriptors: list[dict[str, Any]]
    """How the compiler wants each tensor descriptor encoded."""


def target_of(arch: str) -> GPUTarget:
    if arch.startswith("sm"):
        return GPUTarget("cuda", int(arch.removeprefix("sm")), 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


def options_of(warps: int, stages: int) -> dict[str, int]:
    """The compiler's options. Where a rounding matters, kernels say `fma` or `times`."""
    return {
        "num_warps": warps,
        "num_stages": stages,
        "sanitize_overflow": False,
        # Triton announces that from 3.10 it makes fused multiply-adds only when asked.
        "enable_fp_fusion": True,
    }


@cache
def _source_digest() -> str:
    """Triton's own key misses the classes that kernels use."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _run_stages(source: ASTSource, backend: Any, options: Any) -> bytes:
    """A line of JSON with the compiler's findings, and then the image."""
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    hooks = backend.get_codegen_implementation(options), backend.get_module_map()
    code = source.make_ir(backend.target, options, *hooks, context)
    found = {"target": backend.target, **vars(options)}
    for stage in stages.values():
        code = stage(code, found)
    image: bytes = code
    return json.dumps(found, default=str).encode() + b"\n" + image


def _compiled(source: ASTSource, arch: str, warps: int, stages: int) -> tuple[Any, bytes]:
    backend = make_backend(target_of(arch))
    options = backend.parse_options(options_of(warps, stages))
    variables = str(sorted(get_cache_invalidating_env_vars().items()))
    key = triton.__version__, backend.hash(), options.hash(), variables, _source_digest()
    entry = cached("triton", (*key, source.hash()), lambda: _run_stages(source, backend, options))
    line, _, image = entry.partition(b"\n")
    return json.loads(line), image


def compile_kernel(source: ASTSource, device: Device, warps: int, stages: int) -> Binary:
    """With as many of the `stages` as fit the device."""
    try:
        # How much shared memory a tile takes varies with Triton's version and a mask's dtype.
        for depth in range(stages, 0, -1):
            found, image = _compiled(source, device.card, warps, depth)
            columns = found.get("tmem_size") or 0
            if found["shared"] <= device.shared_memory and columns <= _TENSOR_MEMORY_COLUMNS:
                break
        else:
            raise MemoryError(f"it needs more on-chip memory than {device.arch} has")
        if found.get("global_scratch_size") or found.get("profile_scratch_size"):
            raise MemoryError("it needs scratch memory, as it does under Triton's instrumentation")
    except Exception as error:
        raise CompileError(f"Triton could not build {source.name}: {error}") from error
    threads = found["num_warps"] * target_of(device.arch).warp_size
    descriptors = found.get("tensordesc_meta") or []
    return Binary(image, found["name"], threads, found["shared"], descriptors)
