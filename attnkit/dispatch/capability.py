"""What a backend can run, as data."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from attnkit.dispatch.problem import FEATURES, Problem


def _named(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(frozen=True, kw_only=True)
class Exclusion:
    """A combination that a capability leaves out. It applies when all its conditions hold."""

    reason: str
    has: Collection[str] = ()
    lacks: Collection[str] = ()
    archs: Collection[str] = ("*",)
    other_than: Collection[str] = ()
    """Architectures that it spares."""
    dtypes: Collection[str] = ("*",)
    kv_dtypes: Collection[str] = ("*",)
    sizes: Mapping[str, range] = field(default_factory=dict)

    def holds_on(self, arch: str) -> bool:
        return _named(arch, self.archs) and not _named(arch, self.other_than)

    def applies(self, problem: Problem) -> bool:
        return (
            problem.features.issuperset(self.has)
            and problem.features.isdisjoint(self.lacks)
            and self.holds_on(problem.device.arch)
            and _named(problem.dtype, self.dtypes)
            and _named(problem.kv_dtype, self.kv_dtypes)
            and all(getattr(problem, size) in span for size, span in self.sizes.items())
        )


@dataclass(frozen=True, kw_only=True)
class Capability:
    """What a backend can run of one op. A feature that it does not name is refused."""

    dtypes: Collection[str]
    features: Collection[str] = ()
    kv_dtypes: Collection[str] = ()
    """The dtypes that keys and values may have besides that of the queries."""
    archs: Collection[str] = ("*",)
    """Globs of architecture names."""
    head_dims: Collection[tuple[int, int]] | None = None
    """The only `(head_dim, value_dim)` pairs, for a backend that has a fixed list."""
    sizes: Mapping[str, range] = field(default_factory=dict)
    """Limits on the problem's sizes. Those on `batch`, `q_len` and `kv_len` have step 1."""
    alignment: int = 0
    """The least `Problem.alignment`."""
    exclusions: Collection[Exclusion] = ()

    def refusals(self, problem: Problem) -> list[str]:
        """Every reason why this cannot run `problem`. An empty list means that it can."""
        unnamed = sorted(problem.features.difference(self.features))
        return [
            *self._type_refusals(problem),
            *self._size_refusals(problem),
            *(f"does not support {FEATURES.get(name, name)} ({name})" for name in unnamed),
            *(exclusion.reason for exclusion in self.exclusions if exclusion.applies(problem)),
        ]

    def runs_on(self, arch: str) -> bool:
        return _named(arch, self.archs)

    def edges(self, size: str) -> set[int]:
        """The values of `size` at which the answer may differ from that for one less."""
        tables = [self.sizes, *(exclusion.sizes for exclusion in self.exclusions)]
        spans = [table[size] for table in tables if size in table]
        return {edge for span in spans for edge in (span.start, span.stop)}

    def _type_refusals(self, problem: Problem) -> Iterator[str]:
        if not self.runs_on(problem.device.arch):
            yield f"runs on {', '.join(self.archs)}, not {problem.device.arch}"
        if problem.dtype not in self.dtypes:
            yield f"takes {', '.join(self.dtypes)}, not {problem.dtype}"
        if problem.kv_dtype != problem.dtype and problem.kv_dtype not in self.kv_dtypes:
            yield f"does not take {problem.kv_dtype} keys under {problem.dtype} queries"

    def _size_refusals(self, problem: Problem) -> Iterator[str]:
        dims = (problem.head_dim, problem.value_dim)
        if self.head_dims is not None and dims not in self.head_dims:
            listed = ", ".join(format_head_dims(*pair) for pair in self.head_dims)
            yield f"takes head dims {listed}, not {format_head_dims(*dims)}"
        for size, span in self.sizes.items():
            if getattr(problem, size) not in span:
                steps = f" in steps of {span.step}" if span.step > 1 else ""
                yield f"needs {size} from {span.start} to {span[-1]}{steps}"
        if problem.alignment < self.alignment:
            rows = f" and rows aligned to {self.alignment} bytes" if self.alignment > 1 else ""
            yield f"needs a contiguous last axis{rows}"


def format_head_dims(head_dim: int, value_dim: int) -> str:
    """`128`, or `192/128` where the values' differs."""
    return str(head_dim) if head_dim == value_dim else f"{head_dim}/{value_dim}"
