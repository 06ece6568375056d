"""The tiles that fit a serving problem's chip, and the macros that each stands for."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

from attnkit.backends.common.latent import as_compiled, lists_slots
from attnkit.backends.common.stored_scales import has_stored_scales, storage_constants
from attnkit.backends.hip.chips import ELEMENTS, FP8, itemsize, most_registers, output_element
from attnkit.backends.hip.functions import mask_reads
from attnkit.dispatch.backend import Knob, Knobs
from attnkit.dispatch.problem import Problem

_STRIP = 64
_PANEL_BYTES = 128
_SIMDS = 4
_REGISTERS = 512
_WORKING_REGISTERS = 64
"""About what addresses, LDS reads in flight and the softmax take beside the matrices."""
_SCALE_FIRST = ("alibi", "qq_bias", "nonpositive_scale", "scales", "score_mod")
_SWITCHES = ("softcap", "alibi", "alibi_sqrt", "qq_bias")
_COSTLY = {*_SWITCHES, "mask_mod", "score_mod"}
"""The features that take registers."""

SPLIT_KNOBS = {
    "min_split_keys": Knob(kind=int, help="With kv_splits 0: the fewest keys in a split."),
    "max_split_keys": Knob(
        kind=int, help="With kv_splits 0: longer sequences are split even if the chip is full."
    ),
    "max_split_queries": Knob(
        kind=int, help="max_split_keys applies to sequences with at most this many queries."
    ),
    "max_split_rounds": Knob(
        kind=int, help="max_split_keys makes a grid at most this many times what the chip holds."
    ),
}
"""The thresholds of splits.py. The policies have their values."""


def _padded(dim: int) -> int:
    return dim + -dim % _STRIP


@dataclass(frozen=True)
class PagedTiling:
    """A workgroup holds `rows` query rows of one KV head, and takes `keys` keys at a time."""

    problem: Problem
    rows: int
    keys: int
    prefetch: bool

    @classmethod
    def of(cls, problem: Problem, knobs: Knobs) -> "PagedTiling":
        tile = int(knobs["block_m"]), int(knobs["block_n"]), bool(knobs["prefetch"])
        return cls(as_compiled(problem), *tile)

    @cached_property
    def scales_first(self) -> bool:
        return not self.problem.features.isdisjoint(_SCALE_FIRST)

    @property
    def slices(self) -> int:
        """How many waves hold the same rows, each with whole panels of the values' channels."""
        width = _padded(self.problem.value_dim) * itemsize(self.problem.dtype)
        most = _SIMDS if self.rows == 16 else 1
        return next((n for n in (4, 2) if n <= most and width % (n * _PANEL_BYTES) == 0), 1)

    @property
    def waves(self) -> int:
        return self.slices if self.rows == 16 else _SIMDS

    @property
    def lds_bytes(self) -> int:
        return self.keys * self._channels * itemsize(self.problem.dtype)

    @property
    def fits(self) -> bool:
        most = most_registers(self.problem.device.arch)
        # On a DCU, an eighth of the registers is too few for the features.
        spare = 40 if most < _REGISTERS and self.problem.features & _COSTLY else most // 8
        return (
            self.lds_bytes <= self.problem.device.shared_memory and self._registers <= most - spare
        )

    @property
    def waves_per_simd(self) -> range:
        """The register budgets that are worth trying, the tightest first."""
        two_fit = self._workgroups_in_lds * self.waves >= 2 * _SIMDS
        return range(2 if two_fit and self._registers <= _REGISTERS // 2 else 1, 0, -1)

    @cached_property
    def resident_workgroups(self) -> int:
        """About how many run at once on the whole chip."""
        by_registers = self.waves_per_simd[0] * _SIMDS // self.waves
        return self.problem.device.units * min(by_registers, self._workgroups_in_lds)

    def defines(self) -> dict[str, int | str]:
        """The macros of csrc/hip/serving/variant.h."""
        problem, (first, second) = self.problem, self._pool_dims
        element = ELEMENTS[problem.dtype]
        return {
            "INPUT": element,
            "STORED": element if problem.kv_dtype == problem.dtype else problem.kv_dtype,
            "OUTPUT": output_element(problem.dtype),
            "LATENT": problem.op == "mla_decode",
            "FIRST_DIM": first,
            "SECOND_DIM": second,
            "PAGE_SIZE": problem.page_size,
            "LISTS_SLOTS": lists_slots(problem),
            **{name.upper(): value for name, value in storage_constants(problem).items()},
            "GROUP": problem.heads // problem.kv_heads,
            "ROWS": self.rows,
            "KEYS": self.keys,
            "WAVES": self.waves,
            "SLICES": self.slices,
            "PREFETCH": self.prefetch,
            "MASK_READS_HEAD": mask_reads(problem.program, "head"),
            "SCALE_FIRST": self.scales_first,
            **{feature.upper(): feature in problem.features for feature in _SWITCHES},
        }

    @property
    def _pool_dims(self) -> tuple[int, int]:
        head, value = self.problem.head_dim, self.problem.value_dim
        return (value, head - value) if self.problem.op == "mla_decode" else (head, value)

    @property
    def _channels(self) -> int:
        return sum(map(_padded, self._pool_dims))

    @property
    def _workgroups_in_lds(self) -> int:
        return self.problem.device.shared_memory // self.lds_bytes

    @property
    def _registers(self) -> int:
        problem = self.problem
        queries = _padded(problem.head_dim) * itemsize(problem.dtype)
        sums = 4 * (_padded(problem.value_dim) // self.slices + self.keys)
        staged = (
            self.keys
            * self._channels
            * (1 if has_stored_scales(problem) else itemsize(problem.kv_dtype))
        )
        # A lane holds a scale for each strip that it copies.
        scales = self._channels // _STRIP * has_stored_scales(problem)
        held = self.rows * self.slices * (queries + sums)
        return (held + staged) // (self.waves * 256) + scales + _WORKING_REGISTERS


def variants(problem: Problem) -> list[Knobs]:
    problem, latent = as_compiled(problem), problem.op == "mla_decode"
    keys = (64,) if problem.dtype in FP8 else (32, 64)  # an FP8 fragment is 64 keys deep
    if "batch_invariant" in problem.features:
        few = latent and problem.heads <= 16
        rows = 16 if few or not PagedTiling(problem, 64, keys[0], True).fits else 64
        return [{"block_m": rows, "block_n": keys[0], "prefetch": True}]
    # Few rows gain nothing from more keys at a time, and would lose waves to their LDS.
    tiles = [(16, keys[0]), *product((64,) if latent else (64, 128), keys)]
    return [
        {"block_m": rows, "block_n": count, "prefetch": prefetch}
        for (rows, count), prefetch in product(tiles, (True, False))
        if PagedTiling(problem, rows, count, prefetch).fits
    ]


def open_knobs(problem: Problem) -> Knobs:
    if "batch_invariant" in problem.features:
        return {}
    return {"kv_splits": 0, **dict.fromkeys(SPLIT_KNOBS, 1)}
