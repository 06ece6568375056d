"""What attnkit says of chips that this machine does not have."""

from dataclasses import replace

import pytest

import attnkit
from attnkit.dispatch import notices, registry
from attnkit.dispatch.decision import decide
from attnkit.dispatch.device import describe_device
from attnkit.dispatch.planner import plan_for
from attnkit.dispatch.shapes import named_device, read_shape


@pytest.mark.parametrize(
    ("name", "vendor", "arch"),
    [
        ("H100", "nvidia", "sm90"),
        ("rtx 4090", "nvidia", "sm89"),
        ("MI300X", "amd", "gfx942"),
        ("Tesla V100-SXM2-16GB", "nvidia", "sm70"),
        ("NVIDIA H100 80GB HBM3", "nvidia", "sm90"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "nvidia", "sm89"),
        ("AMD Radeon RX 7900 XTX", "amd", "gfx1100"),
        ("MPS", "mps", "mps"),
        ("npu", "npu", "npu"),
    ],
)
def test_a_chip_goes_by_its_cards_name_or_torchs(name, vendor, arch, tmp_path):
    device = named_device(name)
    assert (device.vendor, device.arch) == (vendor, arch)
    policy = tmp_path / "mine.yaml"
    policy.write_text(f"version: 1\nrules:\n  - when: {{arch: {name}}}\n    prefer: [reference]\n")
    for other, chosen in ((device, True), (named_device("A100"), False)):
        (problem,) = read_shape("1x256x2x64,fp16", other)
        assert (decide(problem, policy=policy).backend == "reference") == chosen


@pytest.mark.parametrize("arch", ["sm70", "gfx900", "gfx906", "mps"])
def test_a_backend_with_no_kernel_for_a_chip_is_not_available_there(arch):
    listed = attnkit.list_backends(describe_device(arch))
    assert {info.name for info in listed if info.available} == {"reference", "sdpa"}


def test_triton_proves_itself_where_no_gpu_test_has_run():
    needs = registry.backends()["triton"].needs_first_use_check
    chips = ("sm80", "sm90", "sm120", "gfx1100", "cpu")
    assert [arch for arch in chips if not needs(describe_device(arch))] == ["sm90", "cpu"]


def test_an_amd_card_without_the_extra_hears_of_it_once(monkeypatch, caplog):
    missing = "its compiler is not installed: pip install 'attnkit[hip]'"
    monkeypatch.setattr("attnkit.backends.hip.toolchain_problem", lambda: missing)
    notices.forget()
    for arch, count in (("gfx1100", 0), ("gfx942", 1)):
        for heads in (2, 4):
            (problem,) = read_shape(f"1x256x{heads}x64", describe_device(arch))
            assert (
                plan_for(replace(problem, device=replace(problem.device, present=True))).backend
                != "hip"
            )
        assert caplog.text.count(missing) == count
    attnkit.reload_policy()
