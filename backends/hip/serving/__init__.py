"""Paged attention and MLA decode: what the kernels of csrc/hip/serving can run."""

from attnkit.backends.common import latent
from attnkit.backends.common.op_table import Op
from attnkit.backends.common.stored_scales import LEAST_ALIGNMENT, ROW_LIMITS
from attnkit.backends.hip.chips import ARCHS, FOREIGN_FP8_QUERIES, FP8, HALVES
from attnkit.backends.hip.serving.tiling import open_knobs, variants
from attnkit.dispatch.capability import Capability, Exclusion

_FEATURES = ("causal", "nonpositive_scale", "lse", "deterministic", "batch_invariant")
_PAGED_FEATURES = (
    *("window", "softcap", "alibi", "alibi_sqrt", "sinks", "gqa", "value_dim", "varlen"),
    *("scales", "kv_starts", "qq_bias", "prefix_ranges", "mask_mod", "score_mod", "page_scales"),
)
_LENGTHS = {"q_len": range(2**28), "kv_len": range(2**28)}
_HEAD_DIMS = range(8, 257, 8)
_MIXED_FP8 = tuple(
    Exclusion(
        reason="multiplies FP8 queries only by pages of the same format",
        dtypes=(dtype,),
        kv_dtypes=[other for other in FP8 if other != dtype],
    )
    for dtype in FP8
)

OPS = {
    "paged": Op(
        capability=Capability(
            archs=ARCHS,
            dtypes=(*HALVES, *FP8),
            kv_dtypes=(*FP8, "int8"),
            features=(*_FEATURES, *_PAGED_FEATURES),
            sizes={"head_dim": _HEAD_DIMS, "value_dim": _HEAD_DIMS, **_LENGTHS},
            alignment=LEAST_ALIGNMENT,
            exclusions=(*FOREIGN_FP8_QUERIES, *_MIXED_FP8, *ROW_LIMITS),
        ),
        variants=variants,
        open_knobs=open_knobs,
        builder="attnkit.backends.hip.serving.kernels:Paged",
    ),
    "mla_decode": Op(
        capability=Capability(
            archs=ARCHS,
            dtypes=HALVES,
            kv_dtypes=FP8,
            features=(*_FEATURES, *latent.FEATURES),
            head_dims=latent.HEAD_DIMS,
            sizes=_LENGTHS,
            alignment=16,
        ),
        variants=variants,
        open_knobs=open_knobs,
        builder="attnkit.backends.hip.serving.kernels:MlaDecode",
    ),
}
