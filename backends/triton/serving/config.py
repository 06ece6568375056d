"""What a paged or MLA kernel is compiled for, and which of those fit a chip."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from attnkit.backends.triton import chips
from attnkit.backends.triton.functions import NO_HOOK, Hook
from attnkit.dispatch.backend import Knobs, KnobValue
from attnkit.dispatch.packed_caches import format_in
from attnkit.dispatch.problem import Problem

_SCALED_FIRST = ("nonpositive_scale", "scales", "alibi", "qq_bias", "score_mod")
_UNALIGNED_TILES = ("kv_starts", "indices")
_MOST_TILE_PAGES = 8
_MOST_LOADS = 72
"""Of one thread for a tile of keys. More spill their addresses, and take long to compile."""
_SCRATCH_BYTES = 2048
"""For page numbers and for sums across warps."""
_REGISTER_BYTES = 128 * 1024
"""Half of a compute unit's registers: what the accumulator of one tile may take."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """A program holds one tile of rows, each a query of one of a KV head's `group` heads.

    Queries and keys have a main and a tail part, which for MLA are the latent and the rope part.
    Each `width` is its `dim`, padded to a power of two.
    """

    rows: int
    keys: int
    group: int
    main_dim: int
    main_width: int
    tail_dim: int
    tail_width: int
    latent: bool
    """Whether the main part of the keys is also the values, and the tail a tensor of its own."""
    value_dim: int
    value_width: int
    """Less than `value_dim` where programs share the channels of the output."""
    page_size: int
    """0 for a size that is given at run time."""
    tile_pages: int
    """The pages in a tile of keys, where they are few and it starts with one. Otherwise 0."""
    sparse: bool
    """Whether the table's entries are slots, of which the negative ones are skipped."""
    scale_group: int
    """For a packed cache, how many of its `coded_dim` FP8 channels share a scale. Otherwise 0."""
    coded_dim: int
    warps: int
    stages: int
    scales_first: bool
    """Whether the scale may be negative, differ by row or precede a bias."""
    rereads_queries: bool
    """Whether the loop for large scores loads the queries again, to keep them out of AMD's LDS."""
    biased: bool
    """Whether ALiBi or a score function may put all the scores of distant keys far below zero."""
    alibi_sqrt: bool
    precision: str
    fast_tanh: bool
    q_format: str
    kv_format: str
    hook: Hook

    @property
    def always_large(self) -> bool:
        """With so few scores for a thread, the slower arithmetic is cheaper than two loops."""
        return self.rows * self.keys <= 8 * 32 * self.warps

    @property
    def scan_pages(self) -> int:
        """How many entries of the block table are checked at a time."""
        return min(max(16384 // (self.page_size or 64), 128), 2048)

    @property
    def value_slices(self) -> int:
        return -(-self.value_dim // self.value_width)


def padded(channels: int, least: int = 16) -> int:
    """Triton's sizes are powers of two, and its matrix products have a least size."""
    return max(1 << (channels - 1).bit_length(), least) if channels else 0


def config_of(problem: Problem, knobs: Knobs, hook: Hook = NO_HOOK) -> Config:
    latent, dim, page = problem.op == "mla_decode", problem.head_dim, problem.page_size
    half = padded(dim) // 2
    main = problem.value_dim if latent else half if padded(max(dim - half, 0)) < half else dim
    main = min(main, dim)
    widest = 256 if chips.operand_size(problem) == 4 and not latent else 512
    rows, value_width = int(knobs["block_m"]), min(padded(problem.value_dim), widest)
    # A contiguous cache is one page a sequence, and its length must not cause a compile.
    page = page if page == padded(page, 1) and page <= 256 else 0
    keys, radeon = int(knobs["block_n"]), chips.is_radeon(problem.device)
    # For these chips Triton fails to pipeline the scalar loads of page numbers.
    needs_vectors = problem.device.arch == "gfx950" or (radeon and knobs["prefetch"])
    whole_pages = page and problem.features.isdisjoint(_UNALIGNED_TILES) and not needs_vectors
    packed = format_in(problem.features)
    own_scales = packed is not None or "page_scales" in problem.features
    warps = 8 if rows == 128 or rows * value_width >= 32 * 512 else 4
    if radeon:
        warps = 16 if problem.op == "paged" and dim > 128 else chips.radeon_warps(rows, keys)
    roomy = dim <= 256 or problem.device.shared_memory > 144 * 1024
    two_ahead = problem.device.vendor == "nvidia" and (roomy or problem.dtype != "float32")
    rescaled_queries = (
        problem.dtype == "bfloat16" and problem.kv_dtype in chips.FP8 and not own_scales
    )
    return Config(
        rows=rows,
        keys=keys,
        group=problem.heads // problem.kv_heads,
        main_dim=main,
        main_width=padded(main),
        tail_dim=dim - main,
        tail_width=padded(dim - main),
        latent=latent,
        value_dim=problem.value_dim,
        value_width=value_width,
        page_size=page,
        tile_pages=-(-keys // page) if whole_pages and keys <= _MOST_TILE_PAGES * page else 0,
        sparse="indices" in problem.features,
        scale_group=packed.group if packed else 0,
        coded_dim=packed.coded_dim if packed else 0,
        warps=warps,
        # Page numbers take half of the stages. NVIDIA's copies overlap work only from two ahead.
        stages=1 if not knobs["prefetch"] else 5 if two_ahead else 3,
        scales_first=rescaled_queries or not problem.features.isdisjoint(_SCALED_FIRST),
        rereads_queries=problem.device.vendor == "amd",
        biased=not problem.features.isdisjoint(("alibi", "score_mod")),
        alibi_sqrt="alibi_sqrt" in problem.features,
        # Three-pass TF32 keeps the queries twice, for which small chips lack the room.
        precision=chips.dot_precision(problem) if roomy or problem.dtype != "float32" else "ieee",
        fast_tanh=chips.has_fast_tanh(problem),
        q_format=chips.fp8_format(problem.device, problem.dtype),
        kv_format=chips.fp8_format(problem.device, problem.kv_dtype),
        hook=hook,
    )


def shared_memory(problem: Problem, config: Config) -> int:
    """An upper estimate, in bytes, of what Triton allocates. The compile tests hold it to that."""
    size, generation = chips.operand_size(problem), chips.generation(problem.device)
    key_width, pipelined = config.main_width + config.tail_width, config.stages > 1
    # The tensor cores of Hopper and later read their operands while the next ones arrive.
    asynchronous = generation >= 90 and config.rows >= 64
    reuses_keys = config.latent and pipelined and not (asynchronous and generation > 90)
    # Widened keys are written out anew for each product.
    reuses_keys &= chips.itemsize(problem.kv_dtype) > 1
    k, v = config.keys * key_width, 0 if reuses_keys else config.keys * config.value_width
    weights = config.rows * config.keys
    if not generation:
        # On AMD the queries only pass through on their way to registers, and so does the output.
        # A float32 tile of loaded entries or biases changes its layout where the weights do.
        scratch = weights * (4 // size if problem.features & {"score_mod", "qq_bias"} else 1)
        loop = chips.pipelined_bytes(problem.device, k + v) + scratch if pipelined else max(k, v)
        passing = config.rows * max(config.main_width, config.value_width)
        return max(size * loop, size * passing, 4 * weights)
    q = config.rows * key_width * (2 if config.precision == "tf32x3" else 1)
    buffers = 1 + (config.stages > 3) + (asynchronous and (pipelined or size == 4))
    return size * (q + (k + v) * buffers + 2 * weights) + _SCRATCH_BYTES


def _fits(problem: Problem, config: Config) -> bool:
    if config.rows * config.value_width * 4 > _REGISTER_BYTES:
        return False
    size = chips.itemsize(problem.kv_dtype)
    width = max(config.main_width + config.tail_width, config.value_width)
    loads = config.keys * width * size // max(problem.alignment, size) // (32 * config.warps)
    if loads > _MOST_LOADS and config.keys > 16:
        return False
    return problem.device.vendor == "cpu" or (
        shared_memory(problem, config) <= problem.device.shared_memory
    )


def variants(problem: Problem) -> list[Knobs]:
    # Where stream-K cuts a sequence depends on all the others.
    schedules = ("tiles",) if "batch_invariant" in problem.features else ("tiles", "stream_k")
    every: list[Knobs] = [
        {"block_m": rows, "block_n": keys, "prefetch": prefetch, "schedule": schedule}
        for rows, keys, prefetch, schedule in product(
            (16, 32, 64, 128), (64, 32, 16, 128), (True, False), schedules
        )
    ]
    return [knobs for knobs in every if _fits(problem, config_of(problem, knobs))]


def open_knobs(problem: Problem) -> Mapping[str, KnobValue]:
    splits = {} if "batch_invariant" in problem.features else {"kv_splits": 0}
    return {**splits, "programs_per_unit": 1}
