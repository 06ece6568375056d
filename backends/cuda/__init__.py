"""Native kernels for NVIDIA GPUs, compiled at first use."""

import sys
from collections.abc import Sequence
from functools import cache

from attnkit.backends.common.op_table import Op
from attnkit.backends.common.streams import StreamingBackend
from attnkit.backends.cuda import backward_passes, estimates, forward, serving
from attnkit.backends.cuda.chips import CHIPS, MMA_ARCHS
from attnkit.backends.cuda.compiler import nvrtc_version
from attnkit.dispatch.backend import Chooser, Knobs
from attnkit.dispatch.capability import Capability, Exclusion
from attnkit.dispatch.device import Device
from attnkit.dispatch.problem import FUNCTION_FEATURES, Problem
from attnkit.runtime import executor

_FEATURES = (
    *("causal", "window", "q_offset", "nonpositive_scale", "softcap", "alibi", "sinks"),
    *("mask", "padding_mask", "float_mask", "mask_scale", "mask_grad", "dropout", "dropout_seed"),
    *("gqa", "value_dim", "lse", "varlen", "grad", "deterministic"),
    *FUNCTION_FEATURES,
)
_SIZES = {
    "head_dim": range(8, 513, 8),
    "value_dim": range(8, 513, 8),
    "q_len": range(2**28 + 1),
    "kv_len": range(2**28 + 1),
}
_MMA_LIMITS = (
    *(
        Exclusion(
            archs=MMA_ARCHS,
            sizes={size: range(257, 513)},
            reason=f"takes a {size} above 256 on Hopper only",
        )
        for size in ("head_dim", "value_dim")
    ),
    Exclusion(archs=("sm75",), dtypes=("bfloat16",), reason="Turing multiplies no bfloat16"),
)
_NO_FP8 = Exclusion(archs=MMA_ARCHS, dtypes=serving.FP8, reason="takes dense FP8 on Hopper only")


def _dense(*exclusions: Exclusion, fp8: bool = False) -> Capability:
    return Capability(
        dtypes=("float16", "bfloat16", *(serving.FP8 if fp8 else ())),
        features=(*_FEATURES, "scales") if fp8 else _FEATURES,
        archs=tuple(CHIPS),
        sizes=_SIZES,
        alignment=16,
        exclusions=(*exclusions, *_MMA_LIMITS, *[_NO_FP8] * fp8),
    )


OPS = {
    "forward": Op(
        capability=_dense(fp8=True),
        variants=forward.variants,
        builder=f"{__name__}.forward:Forward",
    ),
    "backward": Op(
        capability=_dense(
            Exclusion(
                has=("mask_grad", "deterministic"), reason="sums the mask's gradient with atomics"
            ),
            Exclusion(
                has=("captured_grad", "deterministic"),
                reason="sums a captured tensor's gradient with atomics",
            ),
        ),
        variants=backward_passes.variants,
        builder=f"{__name__}.backward:Backward",
    ),
    **serving.OPS,
}


@cache
def _missing_compiler() -> str | None:
    try:
        version = nvrtc_version()
    except Exception as error:
        return f"NVRTC did not load ({error}): install torch's CUDA build, which brings it"
    return None if version >= (12, 4) else "needs NVRTC 12.4 or later: install a newer torch"


class CudaBackend(StreamingBackend):
    name = "cuda"
    checks_indices = True
    knobs = serving.KNOBS

    def chooser(self, problem: Problem, variants: Sequence[Knobs]) -> Chooser | None:
        return estimates.chooser(problem, variants) if problem.device.arch == "sm90" else None

    def needs_first_use_check(self, device: Device) -> bool:
        """The GPU tests have run on sm90 alone."""
        return device.arch != "sm90" and not device.emulated

    def unavailable(self, device: Device) -> str | None:
        if device.arch not in CHIPS:
            return f"needs an NVIDIA GPU ({', '.join(CHIPS)}), not {device.arch}"
        if not device.present:
            return None
        return _missing_compiler() if sys.platform == "linux" else "runs on Linux only"

    def note(self, device: Device) -> str:
        return executor.describe()


backend = CudaBackend(OPS)
