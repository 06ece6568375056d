"""The words of the policy language. The reader and the JSON Schema are both driven by these."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from attnkit.policy.chips import OTHER_DEVICES
from attnkit.policy.values import (
    Architecture,
    Boolean,
    Integer,
    Invalid,
    KnobType,
    KnobValue,
    Number,
    Version,
    Word,
    unknown,
)

FORMAT_VERSION = 1

FILE_KEYS = {
    "version": "The version of the file format.",
    "description": "One line for `attnkit policy list`.",
    "extends": "Built-in names or paths, whose rules follow this file's.",
    "rules": "For the order and for each knob, the first matching rule that speaks wins.",
}
RULE_KEYS = {
    "name": "What `explain` calls the rule.",
    "when": "Conditions that must all hold. Without it, the rule always matches.",
    "prefer": "Backends to try first, in this order.",
    "avoid": "Backends to rule out.",
    "require": "Guarantees that act as the call's arguments do.",
    "set": "Knobs for the kernel.",
}
RANGE_KEYS = {"min": "At least.", "max": "At most.", "above": "More than.", "below": "Less than."}

REQUIREMENTS = {
    "deterministic": ("forward", "backward"),
    "batch_invariant": ("paged", "mla_decode"),
}
"""What `require` takes, and the ops whose calls have that argument."""

FEATURE_FACTS = ("has", "lacks", "exactly")

LENGTHS = ("batch", "q_len", "kv_len", "tiles_per_unit")
"""The facts that change from call to call under one plan."""

_DTYPE = Word(
    "dtype",
    (
        *("float16", "bfloat16", "float32", "float64", "int8"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    ),
    {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"},
    globs=True,
)


@dataclass(frozen=True)
class Fact:
    type: Integer | Number | Word | Architecture | Version
    help: str


@dataclass(frozen=True)
class KnobSpec:
    type: KnobType
    help: str


CORE_KNOBS = {
    "block_m": KnobSpec(Integer(1), "Query rows in a tile."),
    "block_n": KnobSpec(Integer(1), "Keys in a tile."),
    "prefetch": KnobSpec(Boolean(), "Load the next tile while this one is computed."),
    "kv_splits": KnobSpec(Integer(0), "Parts that the keys are split into; 0 decides per call."),
    "schedule": KnobSpec(
        Word("schedule", ("tiles", "paired", "grouped", "stream_k", "mixed")),
        "How tiles are dealt to compute units.",
    ),
    "backward": KnobSpec(
        Word("backward pass", ("fused", "split")), "One kernel for all gradients, or two."
    ),
}


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """The names that the dispatcher and the installed backends bring to the language."""

    ops: Collection[str]
    features: Collection[str]
    backends: Mapping[str, Collection[str]]
    """Each backend's ops."""
    knobs: Mapping[str, KnobSpec]

    @property
    def backend(self) -> Word:
        return Word("backend", tuple(self.backends))

    @property
    def facts(self) -> dict[str, Fact]:
        feature = Word("feature", self.features)
        bound = " For ragged batches, the bound that the host knows."
        return {
            "op": Fact(Word("op", self.ops, globs=True), "The operation."),
            "backend": Fact(self.backend, "The backend being configured. Not with `prefer`."),
            "vendor": Fact(
                Word("vendor", ("amd", "nvidia", *OTHER_DEVICES), globs=True), "The chip's maker."
            ),
            "arch": Fact(Architecture(OTHER_DEVICES), "The chip's architecture."),
            "dtype": Fact(_DTYPE, "The dtype of the queries."),
            "kv_dtype": Fact(_DTYPE, "The dtype of the keys and values."),
            "batch": Fact(Integer(), "Sequences in the call."),
            "heads": Fact(Integer(), "Query heads."),
            "kv_heads": Fact(Integer(), "Key and value heads."),
            "group_size": Fact(Integer(), "Query heads for each KV head."),
            "q_len": Fact(Integer(), "Queries in a sequence." + bound),
            "kv_len": Fact(Integer(), "Keys in a sequence." + bound),
            "head_dim": Fact(Integer(), "Channels of a query or key."),
            "value_dim": Fact(Integer(), "Channels of a value."),
            "page_size": Fact(Integer(), "Tokens in a page; 0 without pages."),
            "alignment": Fact(
                Integer(), "Bytes, up to 16, that rows are aligned to; 0 if strided."
            ),
            "tiles_per_unit": Fact(Number(), "batch * heads * ceil(q_len / 64) / compute units."),
            "has": Fact(feature, "Features that the call has, all of them."),
            "lacks": Fact(feature, "Features of which the call has none."),
            "exactly": Fact(feature, "The call's features, and no others. It may be empty."),
            "torch": Fact(Version(), "torch's version."),
            "triton": Fact(Version(), "Triton's version."),
        }

    def read_knob(self, name: str, text: str) -> KnobValue:
        if name not in self.knobs:
            raise Invalid(unknown("knob", name, self.knobs))
        return self.knobs[name].type.read(text)
