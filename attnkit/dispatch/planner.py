"""The plan cache, which serves calls whose signature is new.

Problems that differ only in their lengths form a family. Every limit on a length is data, in a
descriptor or a rule, so a family keeps one plan for each cell between the limits, and a cached
decision always equals a fresh one. Where a backend chooses by the exact lengths, a cell has a plan
for each choice.
"""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch

from attnkit.dispatch import ahead, layers
from attnkit.dispatch.backend import Knobs
from attnkit.dispatch.cells import Cells
from attnkit.dispatch.device import Device, describe_device, probe_device, standing_in
from attnkit.dispatch.layers import PolicyLike, scoped
from attnkit.dispatch.plan import Plan
from attnkit.dispatch.problem import Problem
from attnkit.dispatch.recording import recorder
from attnkit.policy.environment import settings
from attnkit.policy.rules import Rule

__all__ = ["Plan", "device_of", "forget_plans", "plan_for", "remember"]

K = TypeVar("K")
V = TypeVar("V")

MOST_CALLS = 1024
MOST_FAMILIES = 1024
MOST_PLANS_IN_A_FAMILY = 256


class _Family:
    __slots__ = ("cells", "exact", "plans", "recorder", "rules")

    def __init__(self, rules: Sequence[Rule], problem: Problem) -> None:
        self.rules, self.cells = rules, Cells(rules, problem)
        self.recorder = recorder()
        self.plans: dict[tuple[int, ...], Plan] = {}
        self.exact: dict[tuple[int, int, int], Plan] = {}

    def plan(self, p: Problem, waived: tuple[str, ...]) -> Plan:
        cell = self.cells.of(p.batch, p.q_len, p.kv_len, p.tiles_per_unit)
        first = self.plans.get(cell)
        plan = first or self._keep(cell, self._new(p, waived))
        if plan.choosers:
            choice = (*cell, *(choose(p) for choose in plan.choosers))
            plan = self.plans.get(choice) or self._keep(
                choice, self._new(p, waived) if first else plan
            )
            remember(self.exact, (p.batch, p.q_len, p.kv_len), plan, MOST_PLANS_IN_A_FAMILY)
        return plan

    def _new(self, problem: Problem, waived: tuple[str, ...]) -> Plan:
        plan = Plan(self.cells.rules, problem, waived, self.cells.variants)
        if not plan.choosers:
            plan.kv_lens = self.cells.kv_lens_beside(problem.kv_len)
        return plan

    def _keep(self, key: tuple[int, ...], plan: Plan) -> Plan:
        remember(self.plans, key, plan, MOST_PLANS_IN_A_FAMILY)
        return plan


# No lock guards this, so no fork can inherit a held one. Threads that race make equal plans.
_families: dict[tuple[object, ...], _Family] = {}
remembered: dict[Hashable, Any] = {}
"""The runner of each call signature. Runners hold plans, so both are forgotten together."""


def plan_for(
    problem: Problem,
    backend: str | None = None,
    policy: PolicyLike | None = None,
    knobs: Knobs | None = None,
    waived: tuple[str, ...] = (),
) -> Plan:
    """The plan for `problem` under the call's arguments, as `decision.decide` takes them."""
    p = problem
    families = _families
    try:
        key = (
            p.op, p.device, p.dtype, p.kv_dtype, p.heads, p.kv_heads, p.head_dim, p.value_dim,
            p.page_size, p.features, p.alignment, p.program,
            backend, policy, None if knobs is None else tuple(knobs.items()), waived, scoped.get(),
        )  # fmt: skip
        family = families.get(key)
    except (TypeError, AttributeError):
        # An unhashable argument is invalid. Building the rule stack raises the proper error.
        return Plan(layers.stack(backend, policy, knobs), p, waived)
    if family is None:
        family = _Family(layers.stack(backend, policy, knobs), p)
        ahead.on_first_call(family.rules, p, waived)
        remember(families, key, family, MOST_FAMILIES)
    plan = family.exact.get((p.batch, p.q_len, p.kv_len)) or family.plan(p, waived)
    if family.recorder is not None:
        family.recorder.add(p)
    return plan


@cache
def device_of(device: torch.device) -> Device:
    """The device that tensors on `device` are dispatched for. It honours `ATTNKIT_EMULATE`."""
    if device.type == "cpu" and (arch := settings().emulate):
        return describe_device(arch, present=True, emulated=True)
    real = probe_device(device)
    if real.vendor == "nvidia" and (arch := settings().stand_in_for):
        return standing_in(real, arch)
    return real


def forget_plans() -> None:
    # A new dict, so that a plan which another thread is still making lands in the old one.
    global _families, remembered
    _families, remembered = {}, {}
    ahead.forget()
    device_of.cache_clear()


def remember(table: dict[K, V], key: K, value: V, limit: int = MOST_CALLS) -> None:
    """Stores the value. A full table first loses its oldest quarter."""
    if len(table) >= limit:
        for oldest in list(table)[: limit // 4]:
            table.pop(oldest, None)
    table[key] = value
