"""Huge scores, and huge or tiny values. The chips take turns, or with `--exhaustive` all run."""

import pytest
import torch

from attnkit.backends.hip import backend
from attnkit.backends.hip.chips import CDNA_ARCHS, NATIVE_FP8
from tests.hip.support import emulating
from tests.ops import extremes

FORMS = ("fused", "split")


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setattr(backend, "needs_first_use_check", lambda device: False)


def pytest_generate_tests(metafunc):
    if "form" not in metafunc.fixturenames:
        return
    turns = [("gfx90a", "fused"), ("gfx942", "split"), ("gfx950", "fused")]
    cases = [(name, *turns[index % 3]) for index, name in enumerate(extremes.DENSE)]
    if metafunc.config.getoption("--exhaustive"):
        cases = [
            (name, arch, form) for name in extremes.DENSE for arch in CDNA_ARCHS for form in FORMS
        ]
    metafunc.parametrize(("name", "arch", "form"), cases)


def test_both_passes(name, arch, form):
    with emulating(arch):
        extremes.check_dense(name, backend="hip", knobs={"backward": form})
        extremes.check_dense(name, grad=False, backend="hip", knobs={"kv_splits": 3})


@extremes.each_served
@pytest.mark.parametrize("arch", ["gfx90a", "gfx942"])
def test_paged_attention(arch, name):
    with emulating(arch):
        for splits in (1, 3):
            extremes.check_served(name, backend="hip", knobs={"kv_splits": splits})


def test_mla_decode():
    with emulating("gfx950"):
        extremes.check_latent(backend="hip", knobs={"kv_splits": 3})


@pytest.mark.parametrize(
    ("name", "arch"), [("few-rows", "gfx90a"), ("sinks", "gfx942"), ("masked", "gfx936")]
)
def test_rows_that_a_score_function_hides_with_a_number(name, arch):
    with emulating(arch):
        extremes.check_rows_hidden_by_a_number(name, backend="hip")


def test_huge_sinks():
    with emulating("gfx942"):
        extremes.check_huge_sinks(backend="hip")


@pytest.mark.parametrize("name", ["shared-offset", "negative", "cancelling", "scales"])
def test_fp8(name):
    with emulating("gfx950"):
        extremes.check_fp8(name, dtype=getattr(torch, NATIVE_FP8["gfx950"][0]), backend="hip")
