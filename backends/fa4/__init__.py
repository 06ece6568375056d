"""FlashAttention-4's kernels, where the package `flash-attn-4` is installed."""

from functools import cache, cached_property
from importlib import metadata
from typing import Any

from attnkit.backends.common.flash_layout import Span, span_of
from attnkit.backends.fa4 import passes
from attnkit.dispatch.backend import Backend, Kernel, Knobs
from attnkit.dispatch.capability import Capability, Exclusion
from attnkit.dispatch.device import Device
from attnkit.dispatch.problem import FEATURES, Problem
from attnkit.dispatch.registry import last_resort_kernel

_FEATURES = (
    *("causal", "window", "q_offset", "softcap", "sinks", "varlen"),
    *("gqa", "value_dim", "lse", "grad"),
)
_BOTH_PASSES: dict[str, Any] = {
    "archs": ("sm90", "sm100", "sm103"),
    "dtypes": ("float16", "bfloat16"),
    "head_dims": ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256)),
    "sizes": {"q_len": range(2**28), "kv_len": range(2**28)},
}
_TOP_LEFT = [
    Exclusion(
        reason="has no top-left diagonal for packed sequences",
        has=("varlen", name),
        lacks=("q_offset",),
    )
    for name in ("causal", "window")
]
_WIDE_ON_BLACKWELL = [
    Exclusion(
        reason=f"at head dim 256 has no backward pass with {FEATURES[name]}",
        archs=("sm10?",),
        has=(name,),
        sizes={"head_dim": range(256, 257)},
    )
    for name in ("window", "softcap", "lse")
]


@cache
def _version() -> str | None:
    """From the metadata, since importing the package takes seconds."""
    try:
        return metadata.version("flash-attn-4")
    except metadata.PackageNotFoundError:
        return None


class _Kernel:
    """Leaves to the last resort what a problem does not show and FlashAttention-4 cannot do."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def __call__(self, call: Any) -> Any:
        if self._problem.op == "forward":
            span = span_of(call)
            return self._last_resort(call) if span is None else passes.forward(call, span)
        span = span_of(call.forward)
        exact = call.needs_exact_delta and not call.forward.cannot_read_offsets
        if span is None or exact or self._lacks_window(span):
            return self._last_resort(call)
        return passes.backward(call, span)

    def _lacks_window(self, span: Span) -> bool:
        """Another diagonal becomes a window too, which Blackwell's widest backward pass lacks."""
        wide = self._problem.head_dim == 256 and self._problem.device.arch != "sm90"
        return wide and not (span.left is None and span.right in (None, 0))

    @cached_property
    def _last_resort(self) -> Kernel:
        return last_resort_kernel(self._problem)


class Fa4Backend(Backend):
    name = "fa4"
    capabilities = {  # noqa: RUF012
        "forward": Capability(
            features=(*_FEATURES, "deterministic", "skip_threshold"),
            exclusions=_TOP_LEFT,
            **_BOTH_PASSES,
        ),
        "backward": Capability(
            features=_FEATURES, exclusions=_TOP_LEFT + _WIDE_ON_BLACKWELL, **_BOTH_PASSES
        ),
    }

    def unavailable(self, device: Device) -> str | None:
        if not self.capabilities["forward"].runs_on(device.arch) or device.emulated:
            return "needs a Hopper or a datacentre Blackwell"
        if device.present and _version() is None:
            return "FlashAttention-4 is not installed: pip install --pre 'flash-attn-4[cu13]'"
        return None

    def note(self, device: Device) -> str:
        return f"flash-attn-4 {_version()}" if _version() else ""

    def needs_first_use_check(self, device: Device) -> bool:
        """Its releases change often, and these are its private calls."""
        return True

    def kernel(self, problem: Problem, knobs: Knobs) -> Kernel:
        return _Kernel(problem)


backend = Fa4Backend()
