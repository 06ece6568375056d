"""The 16-bit copy of a prefill's 8-bit keys, on a Hopper or else on the CPU simulator."""

import pytest
import torch

import attnkit
from attnkit.backends.cuda.serving.widened_keys import KeyWidener
from attnkit.dispatch import faults
from attnkit.testing import AccuracyError, serving
from tests.ops.support import DEVICE, ON_GPU, normal
from tests.serving.support import ints, paged

pytestmark = pytest.mark.usefixtures("hopper")

E4M3 = torch.float8_e4m3fn
TYPES = {"dtype": torch.bfloat16, "kv_dtype": E4M3}
TILES = {"block_m": 128, "block_n": 128, "schedule": "tiles"}
EAGER = {"min_widened_rows": 16, "max_widened_mib": 1}
"""So that small calls get a copy."""


def batch(dim=96, kv_dtype=E4M3, kv_heads=2):
    """Two prefills, which get a copy, among sequences that do not. NaN lies round their keys."""
    lengths, rows = [200, 300, 5, 0, 700], [1, 70, 5, 0, 9]
    sizes = {"heads": 2 * kv_heads, "kv_heads": kv_heads, "dim": dim, "page": 7}
    call = paged(lengths, rows, dtype=torch.bfloat16, kv_dtype=kv_dtype, **sizes)
    return call | {"max_seqlen_q": 70, "max_seqlen_k": 700, "backend": "cuda"}


def assert_the_copy_changes_nothing(call, knobs):
    out = attnkit.paged_attention(**call, knobs=knobs | EAGER)
    serving.check_paged(**call, knobs=knobs | EAGER)
    assert torch.equal(out, attnkit.paged_attention(**call, knobs=knobs | {"max_widened_mib": 0}))


@pytest.mark.parametrize("schedule", ["tiles", "mixed"])
@pytest.mark.parametrize("window", [None, (150, 0)], ids=str)
def test_results_have_the_same_bits(watch, schedule, window):
    copies, call = watch(KeyWidener, "record"), batch()
    call |= {"window": window, "kv_starts": ints([0, 3, 0, 0, 21]), "k_scale": 0.5}
    assert_the_copy_changes_nothing(call, TILES | {"schedule": schedule})
    assert copies[0]
    assert not copies[-1]


def test_split_keys_with_ranges_that_reach_beyond_the_window():
    ranges = ints([[[0, 0]], [[20, 260]], [[0, 0]], [[0, 0]], [[600, 699]]])
    call = batch() | {"window": (100, 0), "prefix_ranges": ranges}
    assert_the_copy_changes_nothing(call, TILES | {"kv_splits": 3})


def test_batch_invariant_calls_get_a_copy_too(watch):
    copies = watch(KeyWidener, "record")
    call = paged([300], 260, heads=4, kv_heads=1, **TYPES) | {"batch_invariant": True}
    out = attnkit.paged_attention(**call, backend="cuda")
    assert copies[0]
    plain = attnkit.paged_attention(**call, backend="cuda", knobs={"max_widened_mib": 0})
    assert torch.equal(out, plain)


def test_a_wide_table_without_hints_does_not_size_the_copy(watch):
    rows, sizes = watch(KeyWidener, "_rows"), {"heads": 8, "kv_heads": 1, "width": 8192, **TYPES}
    for call in (paged([20] * 48, [1] * 48, **sizes), paged([100], [48], **sizes)):
        attnkit.paged_attention(**call, backend="cuda", knobs=TILES)
    assert rows == [0, 256]


def test_int8_keys_with_a_scale_each_in_64_row_tiles():
    call = batch(64, torch.bfloat16)
    for name in "kv":
        pages = call[f"{name}_pages"]
        call[f"{name}_pages"] = (30 * pages).nan_to_num().clamp(-127, 127).to(torch.int8)
        scales = normal(*pages.shape[:3], dtype=torch.float32).abs() / 30
        call[f"{name}_page_scales"] = scales.where(~pages[..., 0].isnan(), torch.nan)
    assert_the_copy_changes_nothing(call, TILES | {"block_m": 64, "block_n": 32})


def test_keys_that_find_no_room_are_widened_by_each_tile(watch):
    rows = watch(KeyWidener, "_rows")
    # The first prefill takes 384 rows, and leaves the second too few.
    assert_the_copy_changes_nothing(batch(kv_heads=4), TILES)
    assert rows[0] == 640


def test_hints_that_are_too_low_only_make_the_copy_smaller(watch):
    rows, call = watch(KeyWidener, "_rows"), batch()
    assert_the_copy_changes_nothing(call | {"max_seqlen_k": 1}, TILES)
    assert rows[0] == 5 * 128


def test_many_sequences_without_offsets():
    call = paged([130 + n for n in range(35)], 8, dim=32, kv_heads=1, **TYPES)
    assert_the_copy_changes_nothing(call | {"backend": "cuda"}, TILES)


@pytest.mark.parametrize(
    ("queries", "options", "rows"),
    [
        (256, {}, 4096),
        (255, {}, 0),
        (256, {"window": (254, 0)}, 0),
        (256, {"window": (255, 0)}, 512),
    ],
)
def test_by_default_only_keys_that_many_rows_read_get_a_copy(monkeypatch, queries, options, rows):
    def stop(widener, steps, call, *parameters):
        raise StopIteration(widener._rows(call))

    monkeypatch.setattr(KeyWidener, "record", stop)
    call = paged([4096], queries, heads=4, kv_heads=1, dim=128, width=256, **TYPES)
    with pytest.raises(StopIteration) as stopped:
        attnkit.paged_attention(**call, **options, backend="cuda")
    assert stopped.value.value == rows


def test_a_bad_page_in_the_copy_is_reported_and_spoils_only_its_sequence(monkeypatch):
    monkeypatch.setattr(faults, "checks_now", lambda out: False)
    call = batch() | {"knobs": TILES | EAGER}
    good = attnkit.paged_attention(**call)
    call["block_table"][1, 2] = 10**6
    out = attnkit.paged_attention(**call)
    with pytest.raises(attnkit.InputError, match=r"block_table\[1, 2\]"):
        attnkit.check(DEVICE)
    assert out[1:71].isnan().all()
    assert torch.equal(out[71:], good[71:])


@pytest.mark.skipif(ON_GPU, reason="edits the simulator's source")
def test_the_attention_reads_the_copy(simulator):
    stored = "first_row, head, 0)"
    simulator.edit = lambda path, text: text.replace(stored, stored.replace("head", "head ^ 1"))
    with pytest.raises(AccuracyError):
        serving.check_paged(**batch(), knobs=TILES | EAGER)
