"""torch's own fused kernels: its flash kernel on CPUs and cuDNN on NVIDIA GPUs."""

import torch

from attnkit.backends.sdpa import cpu, cudnn
from attnkit.dispatch.backend import Backend, Kernel, Knobs
from attnkit.dispatch.capability import Capability, Exclusion
from attnkit.dispatch.device import Device
from attnkit.dispatch.problem import FEATURES, Problem

_LEAST_CUDNN = 91002
_GPUS = ("sm8?", "sm90", "sm1??")
_ANY = 2**63 - 1
_DTYPES = ("float16", "bfloat16", "float32", "float64")
_CPU_ONLY = ("q_offset", "window", "mask", "varlen")
_FEATURES = (
    *("causal", "gqa", "value_dim", "grad", "deterministic", "padding_mask", "float_mask"),
    *_CPU_ONLY,
)


def _on_gpus(reason: str, **sizes: range) -> Exclusion:
    return Exclusion(reason=reason, archs=_GPUS, sizes=sizes)


_CUDNN_LIMITS = (
    Exclusion(reason="cuDNN takes 16-bit inputs", archs=_GPUS, dtypes=("float32", "float64")),
    *(
        Exclusion(reason=f"takes {FEATURES[name]} ({name}) on CPUs only", archs=_GPUS, has=(name,))
        for name in _CPU_ONLY
    ),
    *(
        Exclusion(
            reason=f"cuDNN takes {size} up to {most} on this chip",
            archs=archs,
            sizes={size: range(most + 1, _ANY)},
        )
        for archs, most in ((("sm90",), 256), (("sm8?", "sm1??"), 128))
        for size in ("head_dim", "value_dim")
    ),
    _on_gpus("cuDNN needs more than one key", kv_len=range(2)),
    _on_gpus("cuDNN takes a batch of up to 65535", batch=range(65536, _ANY)),
)


class SdpaBackend(Backend):
    name = "sdpa"

    def __init__(self) -> None:
        self.capabilities = {
            "forward": Capability(
                archs=("cpu", *_GPUS),
                dtypes=_DTYPES,
                features=(*_FEATURES, "lse", "skip_threshold"),
                exclusions=_CUDNN_LIMITS,
            ),
            "backward": Capability(
                archs=("cpu", *_GPUS),
                dtypes=_DTYPES,
                features=_FEATURES,
                exclusions=(
                    *_CUDNN_LIMITS,
                    _on_gpus("cuDNN's backward needs more than one query", q_len=range(2)),
                    Exclusion(
                        reason="cuDNN's backward is not deterministic",
                        archs=_GPUS,
                        has=("deterministic",),
                    ),
                ),
            ),
        }

    def unavailable(self, device: Device) -> str | None:
        if device.vendor == "nvidia" and device.present:
            version = torch.backends.cudnn.version() or 0
            if version < _LEAST_CUDNN:
                return f"needs a torch with cuDNN 9.10.2 or later, and this one has {version}"
        return None

    def note(self, device: Device) -> str:
        return {"cpu": "torch's CPU flash kernel", "nvidia": "cuDNN"}.get(device.vendor, "")

    def needs_first_use_check(self, device: Device) -> bool:
        return device.arch != "cpu"

    def kernel(self, problem: Problem, knobs: Knobs) -> Kernel:
        module = cpu if problem.device.arch == "cpu" else cudnn
        kernel: Kernel = module.forward if problem.op == "forward" else module.backward
        return kernel


backend = SdpaBackend()
