"""Split KV and stream-K."""

from unittest import mock

import pytest
import torch

import attnkit
from attnkit.testing.serving import check_mla_decode, check_paged
from tests.ops.poison import Poisoned
from tests.ops.support import ON_GPU, normal
from tests.serving.support import BACKENDS, latent, on, paged

splitting = pytest.mark.parametrize(
    "backend", [n for n in BACKENDS["paged"] if n not in ("reference", "sdpa")]
)


@splitting
@pytest.mark.parametrize("schedule", ["tiles", "stream_k"])
def test_splits_with_empty_sequences_count_a_sink_once(backend, schedule):
    arguments = paged([4, 0, 9, 150], heads=6) | {"sinks": normal(6).float() + 2}
    knobs = {"schedule": schedule, "kv_splits": 3, "block_n": 32}
    with Poisoned():
        check_paged(**on(backend, "paged", arguments, knobs=knobs, return_lse=True))


@splitting
@pytest.mark.parametrize("schedule", ["tiles", "stream_k"])
def test_more_than_128_splits(backend, schedule):
    if not ON_GPU and schedule == "stream_k":
        pytest.skip("the two share the merge, and the interpreter is slow")
    arguments = paged([40000 if ON_GPU else 130 * 16], heads=1, kv_heads=1)
    knobs = {"schedule": schedule, "kv_splits": 130, "block_n": 16}
    check_paged(**on(backend, "paged", arguments, knobs=knobs, return_lse=True))


@splitting
def test_stream_k_finds_its_place_among_many_sequences(backend):
    lengths, rows = [0] * 600, [0] * 600
    for index, length in ((3, 70), (255, 200), (256, 5), (400, 130), (599, 260)):
        lengths[index], rows[index] = length, 1 + index % 2
    arguments = paged(lengths, rows, heads=2, kv_heads=1)
    knobs = {"schedule": "stream_k", "block_m": 16}
    with Poisoned():
        check_paged(**on(backend, "paged", arguments, knobs=knobs, return_lse=True))


@pytest.mark.skipif("cuda" not in BACKENDS["paged"], reason="only cuda has this schedule")
@pytest.mark.parametrize("longest", [37, 7000 if ON_GPU else 300], ids=["cuda-few", "cuda-many"])
def test_mixed_sends_each_sequence_to_one_launch(longest):
    rows = [1, longest, 0, 4, 5, 1, 2]
    arguments = paged([900, longest + 60, 7, 4, 300, 0, 130], rows, heads=8, kv_heads=2)
    options = {"knobs": {"schedule": "mixed"}, "sinks": normal(8).float(), "return_lse": True}
    arguments = on("cuda", "paged", arguments, **options)
    assert attnkit.explain(**arguments, op="paged").knobs["schedule"] == "mixed"
    with Poisoned():
        check_paged(**arguments)


@splitting
def test_stream_k_over_prefills_and_decodes(backend):
    arguments = paged([90, 200, 41], [37, 1, 41], heads=2, kv_heads=1)
    knobs = {"schedule": "stream_k", "block_m": 16, "block_n": 32, "kv_splits": 1}
    with Poisoned():
        check_paged(**on(backend, "paged", arguments, knobs=knobs, return_lse=True))


@pytest.mark.parametrize("backend", [n for n in BACKENDS["mla_decode"] if n != "reference"])
def test_stream_k_with_several_tiles_of_rows(backend):
    knobs = {"schedule": "stream_k", "block_m": 16, "kv_splits": 2}
    arguments = latent([150, 1, 40], 2, heads=12)
    check_mla_decode(**on(backend, "mla_decode", arguments, knobs=knobs, return_lse=True))


@pytest.mark.skipif(ON_GPU, reason="it watches Triton's interpreter")
def test_triton_stream_k_shares_a_ragged_batch_evenly():
    pytest.importorskip("triton")
    from triton.runtime.interpreter import interpreter_builder

    from attnkit.backends.triton.serving import stream

    steps, attend = {}, stream.attend

    def counting(*args):
        first, last = (int(bound.handle.data.item()) for bound in args[6][:2])
        program = interpreter_builder.grid_idx[0]
        steps[program] = steps.get(program, 0) + last - first
        return attend(*args)

    arguments = paged([16 * 40, 16 * 3, 16 * 2, 16 * 3], heads=1, kv_heads=1, dtype=torch.float16)
    knobs = {"schedule": "stream_k", "block_n": 16, "kv_splits": 1}
    with mock.patch.object(stream, "attend", counting):
        attnkit.paged_attention(**arguments, backend="triton", knobs=knobs)
    assert len(steps) == 4
    assert sum(steps.values()) == 48
    assert max(steps.values()) <= 13
