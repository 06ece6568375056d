"""Compiles the kernels that a call would launch, for a chip that is not there.

It needs a process without TRITON_INTERPRET. CPU tensors stand in for the chip's.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import triton
from triton._C.libtriton import amd, ir, nvidia, passes
from triton.backends.compiler import GPUTarget

from attnkit.backends.triton import launch


def target_of(arch):
    if arch.startswith("sm"):
        return GPUTarget("cuda", int(arch[2:]), 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


@dataclass
class Launch:
    name: str
    grid: tuple
    source: Any
    options: dict

    def compile(self, arch):
        return triton.compile(self.source, target=target_of(arch), options=self.options)

    def shared_memory(self, arch):
        """What `compile(arch).metadata.shared` would be, in a fraction of the time."""
        target = target_of(arch)
        backend = triton.compiler.make_backend(target)
        options = backend.parse_options(dict(self.options))
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        hooks = backend.get_codegen_implementation(options), backend.get_module_map()
        module = self.source.make_ir(target, options, *hooks, context)
        stages = {}
        backend.add_stages(stages, options, self.source.language)
        module = stages["ttgir"](stages["ttir"](module, {}), {})
        manager = ir.pass_manager(context)
        if target.backend == "cuda":
            passes.ttgpuir.add_combine_tensor_select_and_if(manager)
            passes.ttgpuir.add_allocate_warp_groups(manager)
            passes.convert.add_scf_to_cf(manager)
            nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target.arch, 87)
        else:
            amd.passes.ttgpuir.add_optimize_lds_usage(manager, arch, 0)
            passes.convert.add_scf_to_cf(manager)
            amd.passes.ttgpuir.add_allocate_shared_memory(manager)
        manager.run(module, "shared_memory")
        return module.get_int_attr("ttg.shared")


@contextmanager
def recorded_launches():
    """Collects a `Launch` for each kernel, and runs none."""
    launches = []

    def record(kernel, grid, args, warps, stages):
        options = {"num_warps": warps, "num_stages": stages, "sanitize_overflow": False}
        launches.append(Launch(kernel.__name__, grid, launch.source_of(kernel, args), options))

    with mock.patch.object(launch, "_execute", record):
        yield launches
