"""torch's own fused kernels: on CPUs, on NVIDIA GPUs, and through its public call on any other.

Each kernel is a module with `forward` and `backward`. `is_enabled()` is torch's switch for it,
and `takes(call)` says whether it can run these lengths and this diagonal.
"""

from collections.abc import Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

from attnkit.backends.sdpa import cpu, cudnn, efficient, flash, paged, public
from attnkit.backends.sdpa.limits import CAPABILITIES
from attnkit.dispatch.backend import Backend, Kernel, Knob, Knobs
from attnkit.dispatch.calls import BackwardCall, ForwardCall
from attnkit.dispatch.device import Device
from attnkit.dispatch.facts import describe
from attnkit.dispatch.notices import warn_once
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.registry import last_resort_kernel

_ON_NVIDIA = {"flash": flash, "efficient": efficient, "cudnn": cudnn}
"""In torch's order, but for the chips on which it puts cuDNN first."""
_CUDNN_FIRST = ("sm90", "sm100", "sm103")


class _FirstAble:
    """Runs the first of torch's kernels that is switched on and takes the call.

    It chooses on every call, as torch does, since the switches can change at any time.
    """

    def __init__(self, problem: Problem, kernels: Sequence[ModuleType]) -> None:
        self._problem, self._kernels = problem, kernels
        self._on_nvidia = problem.device.vendor == "nvidia"
        self.gives_lse = public not in kernels

    def __call__(self, call: Any) -> Any:
        backward = self._problem.op == "backward"
        if "dropout" in self._problem.features and (call.forward if backward else call).dropout_p:
            return self._dropping_backward(call) if backward else self._dropping_forward(call)
        exact = backward and self._on_nvidia and call.needs_exact_delta
        if exact and not call.forward.cannot_read_offsets:
            return self._last_resort(call)
        kernel = self._first(call.forward if backward else call)
        if kernel is None:
            return self._last_resort(call)
        return getattr(kernel, self._problem.op)(call)

    def _dropping_forward(self, call: ForwardCall) -> Any:
        """torch's kernels draw their own dropout, and the last resort follows the call's seed.

        The choice must not depend on whether a backward pass follows: a reentrant checkpoint runs
        the call once without gradients and once with them, and needs the same dropout.
        """
        # With only a few rows the last resort computes the gradients, so it must draw the dropout
        # too.
        few_rows = call.has_few_rows and not call.cannot_read_offsets
        if call.draws is None or few_rows or (kernel := self._first(call)) is None:
            return self._last_resort(call)
        call.draws["kernel"] = kernel
        return kernel.forward(call)

    def _dropping_backward(self, call: BackwardCall) -> Any:
        """Only the kernel that dropped the weights knows which, whatever the switches say now."""
        draws = call.forward.draws
        return draws["kernel"].backward(call) if draws else self._last_resort(call)

    def _first(self, call: ForwardCall) -> ModuleType | None:
        for kernel in self._kernels:
            if kernel.is_enabled() and kernel.takes(call):
                return kernel
        if self._on_nvidia:
            warn_once(
                ("sdpa", self._problem.features),
                f"attnkit is falling back to plain PyTorch, which is slow, for "
                f"{describe(self._problem)}: no kernel of torch's that is switched on can run it",
            )
        return None

    @cached_property
    def _last_resort(self) -> Kernel:
        return last_resort_kernel(self._problem)


class SdpaBackend(Backend):
    name = "sdpa"
    capabilities = CAPABILITIES
    own_dropout = True
    knobs = {  # noqa: RUF012
        "torch_kernel": Knob(
            kind=str,
            choices=tuple(_ON_NVIDIA),
            help="The kernel that `sdpa` tries first on NVIDIA.",
        )
    }

    def note(self, device: Device) -> str:
        if device.vendor != "nvidia":
            return "torch's CPU flash kernel" if device.vendor == "cpu" else "torch's public call"
        names = [n for n, x in _ON_NVIDIA.items() if x.runs_on(device) and x.is_enabled()]
        return f"torch's kernels: {', '.join(names) or 'all switched off'}"

    def needs_first_use_check(self, device: Device) -> bool:
        return device.arch != "cpu"

    def variants(self, problem: Problem) -> Sequence[Knobs]:
        if problem.device.arch.startswith("gfx1"):
            # torch has kernels for some Radeons only, and its plain maths must not displace Triton.
            return ({},) if public.has_fused_kernel(problem) else ()
        if problem.device.vendor != "nvidia":
            return ({},)
        return [{"torch_kernel": name} for name in _able(problem)]

    def kernel(self, problem: Problem, knobs: Knobs) -> Kernel:
        if problem.op == "paged":
            return _FirstAble(problem, [paged])
        if problem.device.vendor != "nvidia":
            return _FirstAble(problem, [cpu if problem.device.vendor == "cpu" else public])
        names = sorted(_able(problem), key=lambda name: name != knobs["torch_kernel"])
        return _FirstAble(problem, [_ON_NVIDIA[name] for name in names])


def _able(problem: Problem) -> list[str]:
    """The kernels that can run such problems on NVIDIA, in torch's order of preference."""
    device = problem.device
    names = [name for name, x in _ON_NVIDIA.items() if x.runs_on(device) and x.fits(problem)]
    return sorted(names, key=lambda name: not (name == "cudnn" and device.arch in _CUDNN_FIRST))


backend = SdpaBackend()
