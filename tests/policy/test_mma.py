"""Who runs a dense call on NVIDIA's chips other than Hopper, and with which tiles."""

import pytest

from attnkit.backends.cuda.chips import MMA_ARCHS
from attnkit.dispatch import registry
from attnkit.dispatch.decision import decide
from attnkit.dispatch.device import describe_device
from attnkit.dispatch.shapes import read_shape


def decisions(arch, shape):
    return [decide(problem) for problem in read_shape(shape, describe_device(arch))]


@pytest.mark.parametrize("arch", MMA_ARCHS)
def test_both_passes_are_native_and_prove_themselves(arch):
    for options in ("causal", "padding_mask,dropout"):
        found = decisions(arch, f"2x2048x32/8x128,fp16,train,{options}")
        assert [decision.backend for decision in found] == ["cuda", "cuda"]
    assert registry.backends()["cuda"].needs_first_use_check(describe_device(arch, present=True))


@pytest.mark.parametrize("arch", ["sm75", "sm80", "sm89"])
def test_decoding_splits_a_long_cache(arch):
    (decision,) = decisions(arch, "1x1/8192x32/8x128,fp16")
    assert (decision.backend, decision.knobs["schedule"]) == ("cuda", "stream_k")


@pytest.mark.parametrize(
    ("arch", "shape", "backends"),
    [
        ("sm80", "1x1/8192x32/8x128,padding_mask", ["triton"]),
        ("sm80", "1x128/65536x8x128", ["sdpa"]),
        ("sm80", "2x2048x8x512,train", ["sdpa", "sdpa"]),
        ("sm75", "2x2048x8x256,fp16,train", ["sdpa", "sdpa"]),
        ("sm75", "2x2048x8x256,fp16,train,softcap", ["cuda", "cuda"]),
        ("sm89", "2x2048x8x192,train", ["cuda", "sdpa"]),
    ],
)
def test_where_another_backend_comes_first(arch, shape, backends):
    assert [decision.backend for decision in decisions(arch, shape)] == backends


@pytest.mark.parametrize("arch", ["sm80", "sm89"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_tiles_that_a_rule_names_fit(arch, dim):
    for decision in decisions(arch, f"2x8192x32x{dim},train,causal"):
        assert decision.knobs.items() >= decision.requested.items()
