"""Seeded serving cases, generated from a backend's descriptor."""

import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, count, islice

import torch

from attnkit.dispatch.backend import Backend
from attnkit.dispatch.capability import Capability
from attnkit.dispatch.device import Device
from attnkit.dispatch.packed_caches import PACKED_FEATURES, VALUE_DIM, format_in
from attnkit.dispatch.problem import FOLDED_FEATURES, FUNCTION_FEATURES, Problem
from attnkit.testing.cases import Case, Shape, draw_functions, function_traits
from attnkit.testing.cover import cover, knob_traits

_ATTENTION = ("causal", "nonpositive_scale", "lse", "batch_invariant")

OPTIONAL_FEATURES = {
    "paged": (
        *(*_ATTENTION, "window", "softcap", "alibi", "alibi_sqrt", "sinks", "gqa", "varlen"),
        *("scales", "kv_starts", "qq_bias", "prefix_ranges", "mask_mod", "score_mod"),
        "page_scales",
    ),
    "append": ("rotary", "scales", "page_scales", "keys_only", *PACKED_FEATURES),
    "mla_decode": (
        *(*_ATTENTION, "split_rope", "varlen", "window", "sinks", "scales", "latent_heads"),
        *("indices", "padded_pages", "max_scores", *PACKED_FEATURES),
    ),
    "mla_preprocess": ("int8_weights", "split_rope", "nz_cache", "scales", "packed_656"),
}
"""What a case of each op may be given."""

OPS = tuple(OPTIONAL_FEATURES)

_HEAD_DIMS = {
    "paged": ((1, 1), (17, 33), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (576, 576)),
    "append": ((3, 1), (17, 33), (128, 128), (192, 128), (576, 576)),
    "mla_decode": ((576, 512), (512, 512), (40, 24), (33, 33)),
    "mla_preprocess": ((576, 512), (48, 32), (26, 20)),
}
_HEADS = {
    "paged": ((4, 1), (6, 2), (20, 1)),
    "append": ((3, 3),),
    "mla_decode": ((16, 1), (5, 1), (40, 1)),
    "mla_preprocess": ((3, 1),),
}
_LATENT_HEADS = (6, 2)
_BESIDE_FUNCTIONS = ("causal", "window", "varlen", "gqa", "kv_starts", "prefix_ranges")
_PAGE_SIZES = (1, 7, 16, 64, 256)
_QUANTISATIONS = ("per_token", "per_tensor", "mixed")
_STORAGES = ("aligned", "aligned", "aligned", "offset", "strided")


def serving_shapes(op: str, longest: int) -> tuple[Shape, ...]:
    """Decoding, several new tokens and a prefill. For the two ops that write, `q_len` tokens."""
    if op == "paged":
        prefill = Shape(1, longest // 4 | 1, longest * 2 // 3 | 1)
        return Shape(3, 1, longest), Shape(2, 3, longest - 1), prefill
    if op == "mla_decode":
        return Shape(3, 1, longest), Shape(2, 2, longest // 2 | 1)
    return Shape(1, 1, 1), Shape(1, longest // 4 | 1, longest // 4 | 1)


@dataclass(frozen=True, kw_only=True)
class ServingCase(Case):
    """A `Case` of a serving op. The first sequence has the shape's lengths, and none is longer."""

    op: str = "paged"
    kv_dtype: str = ""
    """The dtype of the pages, where it is not that of the queries."""
    page_size: int = 16
    head_counts: tuple[int, int] | None = None
    """Query and KV heads. By default they follow from the op and from `gqa`."""
    quantisation: str = "per_token"
    """With `int8_weights`: `per_token`, `per_tensor`, or `mixed`, whose `down` is plain."""
    shapes: tuple[Shape, ...] = serving_shapes("paged", 150)

    @property
    def id(self) -> str:
        words = [super().id, "h{}:{}".format(*self.heads), f"page{self.page_size}", self.kv_dtype]
        words += [self.quantisation] if "int8_weights" in self.features else []
        return "-".join(filter(None, words))

    @property
    def heads(self) -> tuple[int, int]:
        if self.head_counts is None and self.op == "paged":
            return super().heads
        if self.head_counts is None and "latent_heads" in self.features:
            return _LATENT_HEADS
        return self.head_counts or _HEADS[self.op][0]

    def problem(self, device: Device, shape: Shape | None = None) -> Problem:
        problem, kv_dtype = super().problem(device, shape), self.kv_dtype or self.dtype
        features = set(problem.features)
        features -= {"value_dim"} if self.op.startswith("mla") else set()
        features |= {"rotary"} if self.op == "mla_preprocess" else set()
        itemsize = 1 if "int8_weights" in features else getattr(torch, kv_dtype).itemsize
        bits = 16 | (self.head_dim | self.value_dim | (self.storage == "offset")) * itemsize
        if "indices" in features:
            problem = replace(problem, batch=problem.batch * problem.q_len, q_len=1)
        return replace(
            problem,
            kv_dtype=kv_dtype,
            page_size=self.page_size,
            features=frozenset(features),
            alignment=min(problem.alignment, bits & -bits),
        )


def _draw_case(rng: random.Random, op: str, capability: Capability) -> ServingCase:
    dtype = rng.choice(sorted(capability.dtypes))
    others = sorted(set(capability.kv_dtypes) - {dtype})
    kv_dtype = rng.choice(others) if others and rng.random() < 0.4 else ""
    head_dim, value_dim = rng.choice(sorted(capability.head_dims or _HEAD_DIMS[op]))
    density = rng.choice((0.0, 0.2, 0.5, 0.8))
    claimed = [name for name in OPTIONAL_FEATURES[op] if name in capability.features]
    options = [name for name in claimed if name not in FUNCTION_FEATURES]
    features = {name for name in options if rng.random() < (0.6 if name == "causal" else density)}
    features |= draw_functions(rng, claimed)
    features -= FOLDED_FEATURES if "score_mod" in features else set()
    features -= {"nonpositive_scale"} if rng.random() < 0.7 else set()
    features -= set(PACKED_FEATURES)
    if (formats := [name for name in claimed if name in PACKED_FEATURES]) and rng.random() < 0.3:
        features.add(rng.choice(formats))
    case = ServingCase(
        op=op,
        dtype=dtype,
        kv_dtype=kv_dtype,
        head_dim=head_dim,
        value_dim=value_dim,
        features=frozenset(features),
        page_size=rng.choice(_PAGE_SIZES),
        head_counts=(2, 2) if op == "paged" and "gqa" not in features else rng.choice(_HEADS[op]),
        quantisation=rng.choice(_QUANTISATIONS),
        storage=rng.choice(_STORAGES),
    )
    return coherent(case)


def coherent(case: ServingCase) -> ServingCase:
    """The case, less the features that exclude others, and with the dtypes and sizes they need."""
    case = _with_its_cache(case)
    features = set(case.features)
    features -= set() if "alibi" in features else {"alibi_sqrt"}
    features -= {"causal", "window", "varlen"} if "indices" in features else {"max_scores"}
    features -= set() if "indices" in features and case.page_size > 1 else {"padded_pages"}
    heads = _LATENT_HEADS if "latent_heads" in features else case.head_counts
    return replace(case, features=frozenset(features), head_counts=heads)


def _with_its_cache(case: ServingCase) -> ServingCase:
    features, kv_dtype = set(case.features), case.kv_dtype
    if packed := format_in(features):
        features -= {
            "scales",
            "page_scales",
            "rotary",
            "split_rope",
            "latent_heads",
            "padded_pages",
        }
        stores = case.op == "append"
        features -= {"nz_cache"}
        return replace(
            case,
            dtype=case.dtype if stores or case.dtype in ("float32", "float64") else "bfloat16",
            kv_dtype="float8_e4m3fn",
            head_dim=packed.dim,
            value_dim=packed.dim if stores else VALUE_DIM,
            head_counts=(1, 1) if stores else case.head_counts,
            storage="aligned",
            features=frozenset(features | {"keys_only"} if stores else features),
        )
    if case.op == "mla_preprocess":
        features -= {"nz_cache"} if kv_dtype.startswith("float8") else set()
        if (case.head_dim | case.value_dim) % 16 or case.value_dim % 32:
            features -= {"nz_cache"}
            kv_dtype = "" if kv_dtype == "int8" else kv_dtype
        features |= {"nz_cache"} if kv_dtype == "int8" else set()
        features |= {"split_rope"} if "nz_cache" in features else set()
    elif case.dtype.startswith("float8") or "keys_only" in features:
        features -= {"page_scales"}
        kv_dtype = "" if kv_dtype == "int8" else kv_dtype
    else:
        features |= {"page_scales"} if kv_dtype == "int8" else set()
    features -= set() if getattr(torch, kv_dtype or case.dtype).itemsize == 1 else {"page_scales"}
    if "page_scales" in features or not (kv_dtype or case.dtype).startswith("float8"):
        features -= {"scales"}
    value_dim = case.head_dim if "keys_only" in features else case.value_dim
    return replace(case, features=frozenset(features), kv_dtype=kv_dtype, value_dim=value_dim)


def random_cases(
    backend: Backend,
    device: Device,
    op: str = "paged",
    *,
    seed: int = 0,
    shapes: Sequence[Shape] | None = None,
) -> Iterator[ServingCase]:
    """An endless seeded stream of cases that the backend claims; empty if it claims none."""
    capability = backend.capabilities.get(op)
    if capability is None:
        return
    on_card = device.vendor != "cpu" and device.present and not device.emulated
    shapes = shapes or serving_shapes(op, 1100 if on_card else 150)
    rng = random.Random(f"{backend.name} {op} {seed}")
    misses = 0
    for index in count():
        case = _draw_case(rng, op, capability)
        claimed = tuple(s for s in shapes if not capability.refusals(case.problem(device, s)))
        case = replace(case, backend=backend.name, shapes=claimed, seed=seed * 1_000_003 + index)
        variants = backend.variants(case.problem(device)) if claimed else ()
        if variants:
            misses, knobs = 0, dict(rng.choice(variants))
            if "kv_splits" in backend.open_knobs(case.problem(device)):
                knobs["kv_splits"] = rng.choice((0, 0, 1, 3))
            yield replace(case, knobs=knobs)
        elif (misses := misses + 1) > 2000:
            return


def cases(
    backend: Backend,
    device: Device,
    op: str = "paged",
    *,
    seed: int = 0,
    shapes: Sequence[Shape] | None = None,
    exhaustive: bool = False,
) -> list[ServingCase]:
    """Few cases that between them have all that the backend claims of a serving op.

    They show each dtype, head dim, page size, storage and variant, each feature both present and
    absent, and the bare causal call. `exhaustive` shows each pair of those instead.
    """
    stream = random_cases(backend, device, op, seed=seed, shapes=shapes)
    candidates = list(islice(stream, 3000 if exhaustive else 400))
    of_knobs = knob_traits([case.knobs for case in candidates])

    def traits(case: ServingCase) -> list[Hashable]:
        kv_dtype, features = case.kv_dtype or case.dtype, case.features
        single: list[Hashable] = [case.dtype, ("pages", kv_dtype), (case.head_dim, case.value_dim)]
        single += [case.storage, case.page_size, ("heads", case.heads)]
        single += [case.quantisation] if "int8_weights" in features else []
        # The rule for quantised inputs is loose, so what they show stands for no other dtype.
        loose = "float8" in kv_dtype or "page_scales" in features or "int8_weights" in features
        single += [(name, name in features, loose) for name in OPTIONAL_FEATURES[op]]
        single += [("alibi", "alibi_sqrt" in features, loose, "form")] * ("alibi" in features)
        single += ["bare"] if features - {"gqa"} == {"causal"} and not loose else []
        if not exhaustive and not features.isdisjoint(FUNCTION_FEATURES):
            return [] if loose else function_traits(features, _BESIDE_FUNCTIONS)
        if exhaustive:
            return [*combinations([*single, *case.knobs.items()], 2), frozenset(case.knobs.items())]
        return single + of_knobs(case.knobs)

    return cover(candidates, traits)
