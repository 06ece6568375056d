"""Rules that can never match."""

import pytest

import attnkit
from attnkit.dispatch import layers
from attnkit.policy.review import review


def findings(path):
    found = review(attnkit.load_policy(path).rules, layers.library().vocabulary)
    return [(finding.source.line, finding.text) for finding in found]


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        ("{q_len: {min: 128, max: 64}}", "no q_len"),
        ("{q_len: {above: 3, below: 4}}", "no q_len"),
        ("{batch: {below: 0}}", "no batch"),
        ("{head_dim: 64, any: [head_dim: 96, head_dim: {min: 128}]}", "no head_dim"),
        ("{has: causal, lacks: [mask, causal]}", "both have and lack causal"),
        ("{has: mask, exactly: causal}", "leaves out mask"),
        ("{vendor: nvidia, arch: gfx942}", "arch and vendor"),
        ("{vendor: nvidia, arch: gfx9*}", "arch and vendor"),
        ("{op: forward, any: [op: mla_*]}", "no op"),
        ("{has: batch_invariant, q_len: 1}", "hides its q_len"),
    ],
)
def test_a_contradiction_is_named(write, when, cause):
    ((line, text),) = findings(write(f"- {{when: {when}, prefer: sdpa}}"))
    assert line == 3
    assert text.startswith("can never match: ")
    assert cause in text


@pytest.mark.parametrize(
    "when",
    [
        "{q_len: {min: 64, max: 64}}",
        "{tiles_per_unit: {above: 3, below: 4}}",
        "{head_dim: 64, any: [head_dim: 96, q_len: 1]}",
        "{vendor: amd, arch: [sm90, gfx942]}",
        "{vendor: amd, arch: '*'}",
    ],
)
def test_a_narrow_rule_is_not_named(write, when):
    assert findings(write(f"- {{when: {when}, prefer: sdpa}}")) == []


def test_a_rule_that_always_loses_is_named(write):
    rules = """
        - {when: {arch: gfx9*, q_len: {max: 128}}, set: {block_m: 64}}
        - {when: {has: causal}, set: {prefetch: true}}
        - {when: {arch: gfx942, q_len: 64, has: [causal, mask]}, set: {block_m: 32, prefetch: no}}
        - {when: {arch: gfx942, q_len: 64}, set: {block_m: 32, block_n: 32}}
        - {when: {arch: gfx942, q_len: 129}, set: {block_m: 32}}
        - {when: {op: forward}, require: batch_invariant}
        - {prefer: [sdpa]}
        - {when: {has: mask}, avoid: sdpa}
    """
    (first, overruled), (second, in_vain) = findings(write(rules))
    assert (first, second) == (5, 8)
    assert "matches whenever it does" in overruled
    assert "in vain" in in_vain
