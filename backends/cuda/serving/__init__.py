"""The serving ops' rows in the cuda backend's table."""

from attnkit.backends.common import latent
from attnkit.backends.common.function_limits import LONG_CACHES
from attnkit.backends.common.op_table import Op
from attnkit.backends.common.stored_scales import LEAST_ALIGNMENT, ROW_LIMITS
from attnkit.backends.cuda.chips import CHIPS
from attnkit.backends.cuda.serving import layouts
from attnkit.dispatch.backend import Knob, Knobs
from attnkit.dispatch.calls import OPEN
from attnkit.dispatch.capability import Capability, Exclusion
from attnkit.dispatch.problem import Problem

_FLOATS = ("float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2")
_ATTENTION = ("deterministic", "batch_invariant", "causal", "nonpositive_scale", "lse")
_DIMS = range(8, 513, 8)
_LENGTHS = {"q_len": range(2**28 + 1), "kv_len": range(OPEN)}
_TURING = Exclusion(
    archs=("sm75",), dtypes=("bfloat16", *FP8), reason="takes only float16 queries on sm75"
)


KNOBS = {
    "min_widened_rows": Knob(
        kind=int, help="8-bit keys are widened once, ahead, if so many rows read each of them."
    ),
    "max_widened_mib": Knob(kind=int, help="The most memory for those widened keys; 0 for none."),
}


def _open_knobs(problem: Problem) -> Knobs:
    splits = {} if "batch_invariant" in problem.features else {"kv_splits": 0}
    return splits | dict.fromkeys(KNOBS if layouts.may_widen_ahead(problem) else (), 0)


def _op(capability: Capability) -> Op:
    return Op(
        capability=capability,
        builder=f"{__name__}.attention:Attention",
        variants=layouts.variants,
        open_knobs=_open_knobs,
    )


OPS = {
    "paged": _op(
        Capability(
            archs=tuple(CHIPS),
            dtypes=(*_FLOATS, *FP8),
            kv_dtypes=(*FP8, "int8"),
            features=(
                *(*_ATTENTION, "window", "softcap", "alibi", "alibi_sqrt", "sinks", "gqa"),
                *("value_dim", "varlen", "scales", "kv_starts", "qq_bias", "prefix_ranges"),
                *("mask_mod", "score_mod", "page_scales"),
            ),
            sizes={"head_dim": _DIMS, "value_dim": _DIMS, **_LENGTHS},
            alignment=LEAST_ALIGNMENT,
            exclusions=(*LONG_CACHES, _TURING, *ROW_LIMITS),
        )
    ),
    "mla_decode": _op(
        Capability(
            archs=tuple(CHIPS),
            dtypes=_FLOATS,
            kv_dtypes=FP8,
            features=(*_ATTENTION, *latent.FEATURES),
            head_dims=latent.HEAD_DIMS,
            sizes=_LENGTHS,
            alignment=16,
            exclusions=(_TURING,),
        )
    ),
}
