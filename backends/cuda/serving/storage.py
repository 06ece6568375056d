"""A problem's cache in the terms of csrc/cuda/serving/storage.cuh and key_places.cuh."""

from attnkit.dispatch.packed_caches import format_in
from attnkit.dispatch.problem import Problem


def has_stored_scales(problem: Problem) -> bool:
    """Whether keys are multiplied by scales of their own on their way into shared memory."""
    return "page_scales" in problem.features or format_in(problem.features) is not None


def lists_slots(problem: Problem) -> bool:
    """Whether `indices` lead into a pool that cannot be viewed as pages of one slot."""
    gaps = "padded_pages" in problem.features or format_in(problem.features) is not None
    return gaps and "indices" in problem.features


def storage_constants(problem: Problem) -> dict[str, int | bool]:
    packed = format_in(problem.features)
    return {
        "stored_scales": has_stored_scales(problem),
        "lists_slots": lists_slots(problem),
        "int8_pages": problem.kv_dtype == "int8",
        "aligned": problem.alignment >= 16,
        "coded_dim": packed.coded_dim if packed else 0,
        "scale_group": packed.group if packed else 0,
        "scale_bytes": packed.scale_dtype.itemsize if packed else 0,
        "ropeless": packed is not None and packed.dim == problem.value_dim,
    }
