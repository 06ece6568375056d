"""What at least one of torch's kernels can run on each kind of chip."""

from attnkit.dispatch.capability import Capability, Exclusion
from attnkit.dispatch.problem import FEATURES

_ANY = 2**63 - 1
_NVIDIA, _BEFORE_AMPERE = ("sm*",), ("sm[5-7]?",)
_DTYPES = ("float16", "bfloat16", "float32", "float64")
_FEATURES = (
    *("causal", "window", "q_offset", "mask", "padding_mask", "float_mask", "mask_grad"),
    *("varlen", "gqa", "value_dim", "grad", "deterministic", "dropout"),
)

_EXCLUSIONS = (
    Exclusion(reason="takes float64 on CPUs only", other_than=("cpu",), dtypes=("float64",)),
    Exclusion(reason="has no dropout on a CPU or on MPS", archs=("cpu", "mps"), has=("dropout",)),
    *(
        Exclusion(reason=f"has no dropout beside {FEATURES[name]}", has=("dropout", name))
        for name in ("lse", "deterministic")
    ),
    Exclusion(reason="takes bfloat16 from sm80 on", archs=_BEFORE_AMPERE, dtypes=("bfloat16",)),
    *(
        Exclusion(
            reason=f"takes {size} up to 65535", archs=_NVIDIA, sizes={size: range(65536, _ANY)}
        )
        for size in ("batch", "heads")
    ),
    *(
        Exclusion(
            reason=f"takes {FEATURES[name]} ({name}) on CPUs and NVIDIA GPUs only",
            other_than=("cpu", *_NVIDIA),
            has=(name,),
        )
        for name in ("lse", "deterministic")
    ),
)
_BACKWARD_EXCLUSIONS = (
    Exclusion(reason="has no gradient for a mask on a CPU", archs=("cpu",), has=("mask_grad",)),
    Exclusion(
        reason="torch's backward kernels are not deterministic",
        archs=_NVIDIA,
        has=("deterministic",),
    ),
)

_PAGED = (
    *("causal", "window", "gqa", "value_dim", "varlen", "kv_starts", "lse"),
    *("deterministic", "batch_invariant"),
)

CAPABILITIES = {
    "forward": Capability(
        dtypes=_DTYPES, features=(*_FEATURES, "lse", "skip_threshold"), exclusions=_EXCLUSIONS
    ),
    "backward": Capability(
        dtypes=_DTYPES, features=_FEATURES, exclusions=_EXCLUSIONS + _BACKWARD_EXCLUSIONS
    ),
    "paged": Capability(archs=("cpu",), dtypes=_DTYPES, features=_PAGED),
}
