"""Huge scores and huge or tiny values, on the CPU simulator."""

import pytest

from attnkit.testing import AccuracyError
from tests.ops import extremes


@extremes.each_dense
def test_both_passes(simulator, name):
    extremes.check_dense(name, backend="cuda")


def test_the_deterministic_backward_pass(simulator):
    extremes.check_dense("some-rows", backend="cuda", deterministic=True)


@extremes.each_served
def test_paged_attention(simulator, name):
    for q_len in (2, 70):
        knobs = {"schedule": "tiles", "kv_splits": 3}
        extremes.check_served(name, q_len=q_len, backend="cuda", knobs=knobs)


def test_mla_decode(simulator):
    extremes.check_latent(backend="cuda", knobs={"kv_splits": 3})


@pytest.mark.parametrize("name", ["few-rows", "sinks"])
def test_rows_that_a_score_function_hides_with_a_number(simulator, name):
    extremes.check_rows_hidden_by_a_number(name, backend="cuda")


def test_huge_sinks(simulator):
    extremes.check_huge_sinks(backend="cuda")


@extremes.each_fp8
def test_fp8(simulator, name):
    extremes.check_fp8(name, backend="cuda", knobs={"schedule": "tiles"})


def test_the_8_bit_product_alone_would_fail(simulator):
    simulator.edit = lambda path, text: text.replace("> kLargestTerm", "> infinity()")
    with pytest.raises(AccuracyError):
        extremes.check_fp8("cancelling", backend="cuda", knobs={"schedule": "tiles"})


def test_the_rule_holds_up_to_its_stated_limit(simulator):
    extremes.check_rule_up_to_its_limit(extremes.FP16, backend="cuda")
