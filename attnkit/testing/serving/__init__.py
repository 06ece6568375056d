"""Oracles and generated cases for the serving ops, in the form of `attnkit.testing`'s own."""

from attnkit.testing.serving.cases import (
    OPS,
    OPTIONAL_FEATURES,
    ServingCase,
    cases,
    random_cases,
    serving_shapes,
)
from attnkit.testing.serving.check import (
    check_append,
    check_case,
    check_mla_decode,
    check_mla_preprocess,
    check_paged,
)
from attnkit.testing.serving.inputs import make_arguments
from attnkit.testing.serving.oracle import (
    mla_decode_oracle,
    mla_preprocess_oracle,
    paged_oracle,
    rotary_oracle,
)

__all__ = [
    "OPS",
    "OPTIONAL_FEATURES",
    "ServingCase",
    "cases",
    "check_append",
    "check_case",
    "check_mla_decode",
    "check_mla_preprocess",
    "check_paged",
    "make_arguments",
    "mla_decode_oracle",
    "mla_preprocess_oracle",
    "paged_oracle",
    "random_cases",
    "rotary_oracle",
    "serving_shapes",
]
