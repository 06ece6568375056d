"""The oracle, the accuracy rule and generated cases, for testing any backend."""

from attnkit.testing.accuracy import (
    AccuracyError,
    assert_accurate,
    assert_accurate_quantized,
    quantized_limit,
)
from attnkit.testing.cases import Case, Shape, cases, ragged_shapes, random_cases
from attnkit.testing.check import check_call, check_case, check_results, run_call
from attnkit.testing.inputs import make_arguments
from attnkit.testing.oracle import oracle, varlen_oracle

__all__ = [
    "AccuracyError",
    "Case",
    "Shape",
    "assert_accurate",
    "assert_accurate_quantized",
    "cases",
    "check_call",
    "check_case",
    "check_results",
    "make_arguments",
    "oracle",
    "quantized_limit",
    "ragged_shapes",
    "random_cases",
    "run_call",
    "varlen_oracle",
]
