"""The serving ops in plain PyTorch."""

from attnkit.backends.reference.serving.append import append_kv
from attnkit.backends.reference.serving.attention import mla_decode, paged_attention
from attnkit.backends.reference.serving.preprocess import mla_preprocess
from attnkit.dispatch.backend import Kernel
from attnkit.dispatch.capability import Capability
from attnkit.dispatch.merging import MergeCall, merged
from attnkit.dispatch.packed_caches import PACKED_FEATURES

FLOATS = ("float16", "bfloat16", "float32", "float64")
FP8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_BYTES = (*FP8, "int8")
_REPEATABLE = ("deterministic", "batch_invariant")
_ATTENTION = (*_REPEATABLE, "causal", "nonpositive_scale", "lse")
_PAGED = (
    *(*_ATTENTION, "window", "softcap", "alibi", "alibi_sqrt", "sinks", "gqa", "value_dim"),
    *("varlen", "scales", "kv_starts", "qq_bias", "prefix_ranges", "mask_mod", "score_mod"),
    "page_scales",
)
_MLA = (
    *(*_ATTENTION, "split_rope", "varlen", "window", "sinks", "scales", "latent_heads"),
    *("indices", "padded_pages", "max_scores", *PACKED_FEATURES),
)
_APPEND = (
    *_REPEATABLE,
    "rotary",
    "scales",
    "value_dim",
    "page_scales",
    "keys_only",
    *PACKED_FEATURES,
)
_PREPROCESS = (
    *_REPEATABLE,
    "rotary",
    "int8_weights",
    "split_rope",
    "nz_cache",
    "scales",
    "packed_656",
)


def _merge(call: MergeCall) -> None:
    out, lse = merged([call.first, *call.rest], [call.first_lse, *call.rest_lses])
    call.out.copy_(out)
    call.lse.copy_(lse)


OPS: dict[str, tuple[Capability, Kernel]] = {
    "paged": (Capability(dtypes=FLOATS + FP8, kv_dtypes=_BYTES, features=_PAGED), paged_attention),
    "append": (Capability(dtypes=FLOATS, kv_dtypes=_BYTES, features=_APPEND), append_kv),
    "mla_decode": (Capability(dtypes=FLOATS + FP8, kv_dtypes=FP8, features=_MLA), mla_decode),
    "mla_preprocess": (
        Capability(dtypes=FLOATS, kv_dtypes=_BYTES, features=_PREPROCESS),
        mla_preprocess,
    ),
    "merge": (Capability(dtypes=FLOATS, features=_REPEATABLE), _merge),
}
