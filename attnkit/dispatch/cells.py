"""The ranges of lengths within which no rule and no capability changes its answer."""

import math
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from typing import Any

from attnkit.dispatch import registry
from attnkit.dispatch.backend import Backend
from attnkit.dispatch.facts import facts_of
from attnkit.dispatch.problem import Problem
from attnkit.policy.cascade import possible, thresholds
from attnkit.policy.rules import Rule


class Cells:
    """Cuts the lengths of one kind of problem into cells: ranges that no rule tells apart.

    It holds the sorted values at which a cell starts.
    """

    def __init__(self, rules: Sequence[Rule], problem: Problem) -> None:
        facts = facts_of(problem)
        self.rules = possible(rules, facts)
        """The rules that could match this kind of problem at some lengths."""
        self.variants: dict[Hashable, Any] = {}
        """For `decide_by` to keep the backends' variants in."""
        edges = thresholds(self.rules, facts)
        for backend in registry.backends().values():
            if isinstance(backend, Backend) and problem.op in backend.capabilities:
                for size, values in edges.items():
                    values.update(backend.capabilities[problem.op].edges(size))
        self.batch = sorted(edges["batch"])
        self.q_len = sorted(edges["q_len"])
        self.kv_len = sorted(edges["kv_len"])
        self.tiles_per_unit = sorted(edges["tiles_per_unit"])

    def of(self, batch: int, q_len: int, kv_len: int, tiles_per_unit: float) -> tuple[int, ...]:
        """The cell of these lengths."""
        return (
            bisect_right(self.batch, batch),
            bisect_right(self.q_len, q_len),
            bisect_right(self.kv_len, kv_len),
            bisect_right(self.tiles_per_unit, tiles_per_unit),
        )

    def kv_lens_beside(self, kv_len: int) -> range:
        """The numbers of keys in the same cell. Beyond 2**28, a problem may gain `far_offset`."""
        edges = [0, *self.kv_len, math.inf]
        after = bisect_right(edges, kv_len)
        return range(math.ceil(edges[after - 1]), math.ceil(min(edges[after], 2**28)))
