"""What the native paged kernels share about caches that store scales beside their keys."""

from attnkit.dispatch.capability import Exclusion
from attnkit.dispatch.packed_caches import format_in
from attnkit.dispatch.problem import Problem

LEAST_ALIGNMENT = 4
"""Of rows that have a scale after each key, as vLLM's do."""

ROW_LIMITS = (
    Exclusion(
        lacks=("page_scales",),
        sizes={"alignment": range(16)},
        reason="needs rows aligned to 16 bytes, except beside page scales",
    ),
    *(
        Exclusion(
            has=("page_scales",),
            sizes={size: range(8, 2**16, 16)},
            reason=f"needs {size} in steps of 16 beside page scales",
        )
        for size in ("head_dim", "value_dim")
    ),
)


def has_stored_scales(problem: Problem) -> bool:
    """Whether keys are multiplied by scales of their own on their way into shared memory."""
    return "page_scales" in problem.features or format_in(problem.features) is not None


def storage_constants(problem: Problem) -> dict[str, int | bool]:
    """What a kernel is compiled with. The sizes are 0 for a cache that is not packed."""
    packed = format_in(problem.features)
    return {
        "stored_scales": has_stored_scales(problem),
        "aligned": problem.alignment >= 16,
        "coded_dim": packed.coded_dim if packed else 0,
        "scale_group": packed.group if packed else 0,
        "scale_bytes": packed.scale_dtype.itemsize if packed else 0,
    }
