"""A call that is remembered reaches the kernel exactly as a checked one does."""

import gc
import random
import weakref
from dataclasses import fields

import pytest
import torch

import attnkit
from attnkit.backends.reference import ReferenceBackend
from attnkit.ops import dense, shortcut
from attnkit.testing import check_call, check_results
from tests.ops.support import claims, every_backend, normal


class Recorder(ReferenceBackend):
    name = "recorder"

    def kernel(self, problem, knobs):
        def record(call):
            values = [getattr(call, field.name) for field in fields(call)]
            self.seen = [
                (x.data_ptr(), x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x
                for x in (*values, problem.features, problem.alignment, problem.device)
            ]
            return call.new_output(), call.new_lse()

        return record


@pytest.fixture
def recorder():
    backend = Recorder()
    attnkit.register_backend(backend)
    yield backend
    attnkit.unregister_backend("recorder")
    torch.use_deterministic_algorithms(False)


def test_a_walk_that_changes_one_thing_at_a_time(recorder):
    storage = torch.zeros(600)
    plain = storage[:256].view(2, 4, 4, 8)
    tensors = [plain, plain.transpose(1, 2), storage[1:257].view_as(plain), plain[:, :2]]
    tensors += [storage[:512:2].view_as(plain), plain.half(), plain.to("meta"), None]
    tensors += [plain.clone().requires_grad_()] * 3
    choices = {name: [plain] * 8 + tensors for name in "qkv"} | {
        "causal": [False, True],
        "q_offset": [None, 0, 2],
        "scale": [None, 0.5, -1.0],
        "window": [None, (1, 2), [2, 1]],
        "softcap": [None, None, 3.0, -3.0],
        "layout": ["bhld", "blhd"],
        "deterministic": [None, False, True],
        "return_lse": [False, True],
        "policy": [None, "deterministic"],
    }

    def outcome(**arguments):
        recorder.seen = None
        try:
            result = attnkit.attention(**arguments, backend="recorder")
        except attnkit.InputError as error:
            return str(error)
        out = result[0] if arguments["return_lse"] else result
        return recorder.seen, out.shape, out.stride(), out.requires_grad

    rng, ran = random.Random(0), 0
    arguments = {name: values[0] for name, values in choices.items()}
    for _ in range(1500):
        name = rng.choice(list(choices))
        arguments[name] = rng.choice(choices[name])
        torch.use_deterministic_algorithms(rng.random() < 0.1)
        # Any `knobs` sends a call the long way.
        expected = outcome(**arguments, knobs={})
        assert outcome(**arguments) == outcome(**arguments) == expected
        ran += not isinstance(expected, str)
    assert ran > 300
    assert len(shortcut._known) <= shortcut.MOST_REMEMBERED


def test_a_known_call_skips_the_checks_unless_its_setting_changed(recorder, monkeypatch):
    q = torch.zeros(1, 2, 3, 8)
    attnkit.attention(q, q, q, backend="recorder")
    with monkeypatch.context() as patch:
        patch.setattr(dense, "make_request", None)
        attnkit.attention(q, q, q, backend="recorder")
    with torch.autocast("cpu", torch.bfloat16):
        assert attnkit.attention(q, q, q, backend="recorder").dtype == torch.bfloat16
    assert attnkit.attention(q, q, q.clone().requires_grad_(), backend="recorder").requires_grad
    try:
        monkeypatch.setenv("ATTNKIT_EMULATE", "gfx942")
        attnkit.reload_policy()
        attnkit.attention(q, q, q, backend="recorder")
        assert recorder.seen[-1].arch == "gfx942"
    finally:
        monkeypatch.undo()
        attnkit.reload_policy()


def check_repeats(backend, layout, **options):
    for seed in range(0, 12, 3):
        q, k, v = (normal(2, 6, 6, 64, seed=seed + n, **options) for n in range(3))
        arguments = {"q": q, "k": k, "v": v, "causal": True, "layout": layout, "return_lse": True}
        out, lse = attnkit.attention(**arguments, backend=backend)
        check_results({"out": out, "lse": lse}, arguments)
        references = [weakref.ref(x.untyped_storage()) for x in (q, k, v, out, lse)]
        del q, k, v, out, lse, arguments
        gc.collect()
        assert not any(reference() for reference in references)


def check_repeated_steps(backend, **options):
    """Each step differs from the one before in its addresses, and in at most one layout."""
    for seed, swapped in enumerate(("", "", "q", "", "k", "", "v", "", "d")):
        q, k, v, d_out = (
            x.transpose(1, 2) if name == swapped else x
            for n, name in enumerate("qkvd")
            for x in [normal(1, 6, 6, 64, seed=4 * seed + n, grad=name != "d", **options)]
        )
        assert claims(backend, q, k, v, causal=True)
        check_call(q, k, v, d_out, causal=True, backend=backend)


def test_a_step_leaves_no_cycle_that_holds_its_tensors():
    gc.disable()
    try:
        for _ in range(2):
            leaves = [normal(1, 2, 6, 64, grad=True) for _ in "qkv"]
            out = attnkit.attention(*leaves, causal=True)
            torch.autograd.grad(out, leaves, out)
            references = [weakref.ref(x) for x in (*leaves, out)]
            del leaves, out
        assert not any(reference() for reference in references)
    finally:
        gc.enable()


@every_backend
def test_a_repeated_step_follows_its_own_tensors(backend):
    check_repeated_steps(backend)


@every_backend
@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_a_repeated_call_reads_its_own_tensors_and_keeps_none(backend, layout):
    check_repeats(backend, layout)
