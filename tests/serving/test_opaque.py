"""The serving ops and tensors that autograd or a subclass keeps an eye on."""

from dataclasses import replace

import pytest
import torch

from tests.ops.opaque import KINDS, awaited
from tests.ops.support import normal
from tests.serving.support import BACKENDS, CALLS, every_pair, example, on, outcome, same_bits

WRITTEN = {"paged": "out", "append": "k_pages", "mla_decode": "out", "mla_preprocess": "cache"}


@every_pair
def test_each_tensor_as_a_collective_returns_it(backend, op):
    def call():
        sinks = {"sinks": normal(4, dtype=torch.float32)} if op == "paged" else {}
        return on(backend, op, example(op), **sinks)

    expected = outcome(op, call())
    for name in [name for name, value in call().items() if torch.is_tensor(value)]:
        arguments = call()
        given = arguments | {name: awaited(arguments[name])}
        found = outcome(op, arguments, lambda given=given, **_: CALLS[op](**given))
        assert same_bits(found, expected), name


@pytest.mark.parametrize("backend", list(BACKENDS["mla_preprocess"]))
@pytest.mark.parametrize("kind", KINDS)
def test_a_weight(backend, kind):
    arguments = on(backend, "mla_preprocess", example("mla_preprocess"))
    weights = replace(arguments["weights"], uk=kind(arguments["weights"].uk))
    found = CALLS["mla_preprocess"](**arguments | {"weights": weights})
    assert same_bits([found], [CALLS["mla_preprocess"](**arguments)])


@every_pair
def test_autograd_notices_that_a_saved_tensor_was_overwritten(backend, op):
    arguments = on(backend, op, example(op))
    if WRITTEN[op] == "out":
        arguments["out"] = CALLS[op](**arguments)
    loss = (normal(1, grad=True) * arguments[WRITTEN[op]]).sum()
    CALLS[op](**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
