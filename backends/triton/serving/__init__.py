"""The serving ops' rows in the Triton backend's table."""

from attnkit.backends.common.function_limits import LONG_CACHES
from attnkit.backends.common.op_table import Op
from attnkit.backends.triton import chips
from attnkit.backends.triton.serving import config
from attnkit.dispatch.backend import Knob
from attnkit.dispatch.calls import OPEN
from attnkit.dispatch.capability import Capability
from attnkit.dispatch.packed_caches import PACKED_FEATURES

_FLOATS = ("float16", "bfloat16", "float32")
_DIMS = range(1, 577)
_LENGTHS = range(OPEN)
_REPEATABLE = ("deterministic", "batch_invariant")
_ATTENTION = (*_REPEATABLE, "causal", "nonpositive_scale", "lse")

KNOBS = {
    "programs_per_unit": Knob(
        kind=int, help="How many programs of a serving kernel a compute unit runs at once."
    ),
}

OPS = {
    "paged": Op(
        capability=Capability(
            archs=chips.ARCHS,
            dtypes=(*_FLOATS, *chips.FP8),
            kv_dtypes=(*chips.FP8, "int8"),
            features=(
                *(*_ATTENTION, "window", "softcap", "alibi", "alibi_sqrt", "sinks", "gqa"),
                *("value_dim", "varlen", "scales", "kv_starts", "qq_bias", "prefix_ranges"),
                *("mask_mod", "score_mod", "page_scales"),
            ),
            sizes={"head_dim": _DIMS, "value_dim": _DIMS, "kv_len": _LENGTHS},
            exclusions=LONG_CACHES,
        ),
        builder=f"{__name__}.attention:Attention",
        variants=config.variants,
        open_knobs=config.open_knobs,
    ),
    "mla_decode": Op(
        capability=Capability(
            archs=chips.ARCHS,
            dtypes=(*_FLOATS, *chips.FP8),
            kv_dtypes=chips.FP8,
            features=(
                *(*_ATTENTION, "split_rope", "varlen", "window", "sinks", "scales", "latent_heads"),
                *("indices", "padded_pages", "max_scores", *PACKED_FEATURES),
            ),
            sizes={"head_dim": _DIMS, "value_dim": range(1, 513), "kv_len": _LENGTHS},
        ),
        builder=f"{__name__}.attention:Attention",
        variants=config.variants,
        open_knobs=config.open_knobs,
    ),
    "append": Op(
        capability=Capability(
            archs=chips.ARCHS,
            dtypes=_FLOATS,
            kv_dtypes=(*chips.FP8, "int8"),
            features=(
                *(*_REPEATABLE, "rotary", "scales", "value_dim"),
                *("page_scales", "keys_only", *PACKED_FEATURES),
            ),
            sizes={"head_dim": range(1, 4097), "value_dim": range(1, 4097)},
        ),
        builder=f"{__name__}.append:Append",
    ),
    "mla_preprocess": Op(
        capability=Capability(
            archs=chips.ARCHS,
            dtypes=_FLOATS,
            kv_dtypes=(*chips.FP8, "int8"),
            features=(
                *(*_REPEATABLE, "rotary", "int8_weights", "split_rope", "nz_cache"),
                *("scales", "packed_656"),
            ),
            sizes={"heads": range(1, 2**16)},
        ),
        builder=f"{__name__}.preprocess:Preprocess",
        variants=lambda problem: [
            {"block_m": tokens, "prefetch": prefetch}
            for tokens in (32, 16, 64, 128)
            for prefetch in (True, False)
        ],
    ),
    "merge": Op(
        capability=Capability(
            archs=chips.ARCHS,
            dtypes=_FLOATS,
            features=_REPEATABLE,
            sizes={"head_dim": range(1, 4097), "value_dim": range(1, 4097)},
        ),
        builder=f"{__name__}.merge:Merge",
    ),
}
