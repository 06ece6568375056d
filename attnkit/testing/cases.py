"""Seeded dense and packed cases, generated from a backend's descriptor."""

import random
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, count, islice
from typing import NamedTuple

import torch

from attnkit.dispatch.backend import Backend, Knobs
from attnkit.dispatch.capability import format_head_dims
from attnkit.dispatch.device import Device
from attnkit.dispatch.problem import FOLDED_FEATURES, FUNCTION_FEATURES, Problem
from attnkit.dispatch.sample_functions import with_sample_program
from attnkit.testing.cover import cover, knob_traits

OPTIONAL_FEATURES = (
    *FUNCTION_FEATURES,
    *("causal", "window", "alibi", "q_offset", "far_offset", "nonpositive_scale", "softcap"),
    *("mask", "padding_mask", "float_mask", "mask_scale", "mask_grad", "sinks", "gqa", "lse"),
    *("dropout", "dropout_seed", "varlen", "scales", "skip_threshold", "deterministic"),
)
"""What a case may be given. `value_dim` follows from its head dims and `grad` from its op."""

_NEEDS_ONE_OF = {
    "block_mask": {"mask_mod"},
    "captured_grad": {"score_mod"},
    "q_offset": {"causal", "window", "alibi", "mask_mod", "score_mod"},
    "far_offset": {"q_offset"},
    "padding_mask": {"mask"},
    "float_mask": {"mask"},
    "mask_scale": {"float_mask"},
    "mask_grad": {"float_mask"},
    "dropout_seed": {"dropout"},
}
_BESIDE_FUNCTIONS = ("causal", "window", "q_offset", "varlen", "gqa", "dropout", "sinks", "lse")
_RARE = {"far_offset": 0.1, "nonpositive_scale": 0.3}
_HEAD_DIMS = (
    *((1, 1), (17, 33), (40, 40), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256)),
    *((512, 512), (576, 576)),
)
_STORAGES = ("aligned", "aligned", "aligned", "offset", "strided")


class Shape(NamedTuple):
    """For a packed case, the lengths are those of the longest of `batch + 2` sequences."""

    batch: int
    q_len: int
    kv_len: int


def ragged_shapes(longest: int) -> tuple[Shape, ...]:
    """Square, wide, tall and decoding shapes, none longer than `longest`."""
    middle, short = longest * 2 // 3 | 1, longest // 4 | 1
    return (
        Shape(2, middle, middle),
        Shape(1, short + 2, longest - 1),
        Shape(1, middle + 2, short),
        Shape(2, 1, longest),
    )


@dataclass(frozen=True, kw_only=True)
class Case:
    """One combination of dtype, head dims, features and knobs, and the shapes to run it at."""

    backend: str | None = None
    op: str = "forward"
    """`backward` checks the gradients as well as the forward pass."""
    dtype: str = "bfloat16"
    head_dim: int = 64
    value_dim: int = 64
    features: frozenset[str] = frozenset()
    """Some of `OPTIONAL_FEATURES`."""
    knobs: Knobs = field(default_factory=dict)
    storage: str = "aligned"
    """`offset` starts the tensors one element late; `strided` gives the last axis stride 2."""
    shapes: tuple[Shape, ...] = ragged_shapes(150)
    seed: int = 0

    @property
    def id(self) -> str:
        """A name for reports and test ids."""
        words = [self.backend or "any", self.op, self.dtype]
        words += ["d" + format_head_dims(self.head_dim, self.value_dim).replace("/", "v")]
        words += [self.storage] if self.storage != "aligned" else []
        words += ["+".join(sorted(self.features)) or "plain"]
        return "-".join([*words, *(f"{knob}:{value}" for knob, value in self.knobs.items())])

    @property
    def heads(self) -> tuple[int, int]:
        """The numbers of query and KV heads."""
        return ((4, 2), (3, 1), (6, 2))[self.seed % 3] if "gqa" in self.features else (2, 2)

    def problem(self, device: Device, shape: Shape | None = None) -> Problem:
        """What the dispatcher will make of the case, at its first shape unless one is given."""
        batch, q_len, kv_len = shape or self.shapes[0]
        features = set(self.features)
        features |= {"grad"} if self.op == "backward" else set()
        features |= {"value_dim"} if self.value_dim != self.head_dim else set()
        itemsize: int = getattr(torch, self.dtype).itemsize
        bits = 16 | (self.head_dim | self.value_dim | (self.storage == "offset")) * itemsize
        problem = Problem(
            op=self.op,
            device=device,
            dtype=self.dtype,
            kv_dtype=self.dtype,
            batch=batch + 2 * ("varlen" in features),
            heads=self.heads[0],
            kv_heads=self.heads[1],
            q_len=q_len,
            kv_len=kv_len,
            head_dim=self.head_dim,
            value_dim=self.value_dim,
            features=frozenset(features),
            alignment=0 if self.storage == "strided" else bits & -bits,
        )
        return with_sample_program(problem)


def coherent(features: Collection[str], op: str, dtype: str) -> frozenset[str]:
    """The part of `features` that one call can have."""
    barred = {"skip_threshold"} if op == "backward" else {"mask_grad", "captured_grad"}
    barred |= set() if dtype.startswith("float8") else {"scales"}
    barred |= {"mask", "block_mask"} if "varlen" in features else set()
    barred |= {"mask", "far_offset"} if "mask_mod" in features else set()
    barred |= {*FOLDED_FEATURES, "far_offset"} if "score_mod" in features else set()
    # So far from the diagonal, a float32 ALiBi bias would leave no digits for the score.
    barred |= {"far_offset"} if "alibi" in features else set()
    kept: set[str] = set()
    for name in OPTIONAL_FEATURES:
        fits = name not in _NEEDS_ONE_OF or not kept.isdisjoint(_NEEDS_ONE_OF[name])
        if name in features and name not in barred and fits:
            kept.add(name)
    return frozenset(kept)


def draw_functions(rng: random.Random, claimed: Collection[str]) -> set[str]:
    """The features of functions for one case. Most cases get none."""
    named = [name for name in FUNCTION_FEATURES if name in claimed]
    return {name for name in named if rng.random() < 0.6} if named and rng.random() < 0.3 else set()


def function_traits(features: frozenset[str], beside: Collection[str]) -> list[Hashable]:
    """What a case with functions shows. Its kernel is another, so it stands for no other case."""
    traits: list[Hashable] = [(name, name in features) for name in FUNCTION_FEATURES]
    return traits + [("functions", name) for name in beside if name in features]


def random_cases(
    backend: Backend,
    device: Device,
    op: str = "forward",
    *,
    seed: int = 0,
    shapes: Sequence[Shape] | None = None,
) -> Iterator[Case]:
    """An endless seeded stream of cases that the backend claims; empty if it claims none."""
    capability = backend.capabilities.get(op)
    if capability is None:
        return
    on_card = device.vendor != "cpu" and device.present and not device.emulated
    shapes = shapes or ragged_shapes(520 if on_card else 150)
    rng = random.Random(f"{backend.name} {op} {seed}")
    dtypes, dims = sorted(capability.dtypes), sorted(capability.head_dims or _HEAD_DIMS)
    claimed = [name for name in OPTIONAL_FEATURES if name in capability.features]
    claimed = [name for name in claimed if name not in FUNCTION_FEATURES]
    if backend.own_dropout:
        # The oracle cannot know which weights it drops.
        claimed = [name for name in claimed if name != "dropout"]
    misses = 0
    for index in count():
        dtype, (head_dim, value_dim) = rng.choice(dtypes), rng.choice(dims)
        density = rng.choice((0.0, 0.2, 0.5, 0.8))
        drawn = {name for name in claimed if rng.random() < density * _RARE.get(name, 1)}
        drawn |= {"causal"} if "causal" in claimed and rng.random() < 0.3 else set()
        drawn |= draw_functions(rng, capability.features)
        case = Case(
            backend=backend.name,
            op=op,
            dtype=dtype,
            head_dim=head_dim,
            value_dim=value_dim,
            features=coherent(drawn, op, dtype),
            storage=rng.choice(_STORAGES),
            seed=seed * 1_000_003 + index,
        )
        case = replace(case, shapes=_claimed_shapes(backend, device, case, shapes))
        variants: Sequence[Knobs] = ()
        if case.shapes:
            # A case's own score function has a gain.
            variants = backend.variants(with_sample_program(case.problem(device), scaling=True))
        if variants:
            misses = 0
            yield replace(case, knobs=dict(rng.choice(variants)))
        elif (misses := misses + 1) > 2000:
            return


def _claimed_shapes(
    backend: Backend, device: Device, case: Case, shapes: Sequence[Shape]
) -> tuple[Shape, ...]:
    claimed = []
    for shape in shapes:
        if shape.q_len == 1 and "mask" in case.features and "padding_mask" not in case.features:
            shape = shape._replace(q_len=2)  # Any mask of one row is a padding mask.
        if shape.q_len < 3 and "causal" in case.features and "q_offset" not in case.features:
            shape = shape._replace(q_len=7)  # Top-left, so few rows would see next to nothing.
        problem = case.problem(device, shape)
        if not backend.capabilities[case.op].refusals(problem):
            forward = backend.capabilities.get("forward")
            if forward is None or not forward.refusals(replace(problem, op="forward")):
                claimed.append(shape)
    return tuple(claimed)


def cases(
    backend: Backend,
    device: Device,
    op: str = "forward",
    *,
    seed: int = 0,
    shapes: Sequence[Shape] | None = None,
    exhaustive: bool = False,
) -> list[Case]:
    """Few cases that between them have all that the backend claims of `forward` or `backward`.

    They show each dtype, head dim, storage and variant, each feature both present and absent, and
    the bare and the bare causal call, then a few with functions. `exhaustive` shows each pair of
    those instead.
    """
    stream = random_cases(backend, device, op, seed=seed, shapes=shapes)
    candidates = list(islice(stream, 3000 if exhaustive else 400))
    of_knobs = knob_traits([case.knobs for case in candidates])

    def traits(case: Case) -> list[Hashable]:
        single: list[Hashable] = [case.dtype, (case.head_dim, case.value_dim), case.storage]
        # FP8's rule is loose, so what it shows of a feature stands for no other dtype.
        fp8 = case.dtype.startswith("float8")
        single += [(name, name in case.features, fp8) for name in OPTIONAL_FEATURES]
        single += [case.features] if case.features <= {"causal"} and not fp8 else []
        if "far_offset" in case.features:
            # Most of its rows see all keys or none, so it shows little besides itself.
            return ["far_offset"]
        if not exhaustive and not case.features.isdisjoint(FUNCTION_FEATURES):
            return [] if fp8 else function_traits(case.features, _BESIDE_FUNCTIONS)
        if exhaustive:
            return [*combinations([*single, *case.knobs.items()], 2), frozenset(case.knobs.items())]
        return single + of_knobs(case.knobs)

    return cover(candidates, traits)
