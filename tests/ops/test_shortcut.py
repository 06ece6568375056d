"""A call that is remembered reaches the kernel exactly as a checked one does."""

import gc
import random
import weakref
from contextlib import nullcontext
from dataclasses import fields
from functools import partial

import pytest
import torch

import attnkit
from attnkit.backends.reference import ReferenceBackend
from attnkit.ops import dense, shortcut
from attnkit.testing import check_call, check_results
from attnkit.testing.check import run_call
from tests.ops.support import claims, every_backend, normal, on_this_thread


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


def check_steps_like_the_first(backend, layout, **options):
    """Steps with equal arguments, whose backward passes get what the one before did not."""
    sizes = (2, 40, 4, 64) if layout == "blhd" else (2, 4, 40, 64)
    usual = normal(*sizes, seed=99, **options)
    restored = partial(
        torch.autograd.graph.saved_tensors_hooks,
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2) if x.ndim == 4 else x,
        lambda x: x,
    )
    steps = [(usual, nullcontext)] * 3 + [(usual, restored), (usual, nullcontext)]
    steps += [(usual[:1, :1].expand(sizes), nullcontext)]
    for seed, (d_out, saving) in enumerate(steps):
        q, k, v = (normal(*sizes, seed=3 * seed + n, grad=True, **options) for n in range(3))
        arguments = {"q": q, "k": k, "v": v, "causal": True, "layout": layout}
        with saving():
            found = run_call(arguments | {"backend": backend}, d_out)
        check_results(found, arguments, d_out)
    arguments |= {"return_lse": True, "backend": backend}
    if claims(**arguments):
        # A launch that was prepared without a gradient of the LSE must not drop one.
        for _ in range(2):
            torch.autograd.grad(attnkit.attention(**arguments)[0], q, usual)
            check_call(**arguments, d_out=usual)


def check_steps_keep_nothing(backend, **options):
    """Neither a prepared launch nor a reference cycle holds a step's tensors."""
    gc.disable()
    try:
        for step in range(4):
            leaves = [normal(1, 2, 6, 64, grad=True, **options) for _ in "qkv"]
            out = attnkit.attention(*leaves, causal=True, backend=backend)
            with on_this_thread():
                tensors = (*leaves, out, *torch.autograd.grad(out, leaves, out))
            references = [weakref.ref(x.untyped_storage()) for x in tensors]
            del leaves, out, tensors
            # The first step may compile, which leaves cycles.
            assert not step or not any(reference() for reference in references)
    finally:
        gc.enable()


def test_a_step_keeps_none_of_its_tensors():
    check_steps_keep_nothing(None)


@every_backend
def test_a_repeated_step_follows_its_own_tensors(backend):
    check_repeated_steps(backend)


@every_backend
@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_a_prepared_backward_launch_serves_only_steps_like_its_own(backend, layout):
    check_steps_like_the_first(backend, layout)


@every_backend
@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_a_repeated_call_reads_its_own_tensors_and_keeps_none(backend, layout):
    check_repeats(backend, layout)
