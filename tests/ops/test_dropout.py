"""The dropout function."""

import shutil
import subprocess
from importlib.resources import files

import pytest
import torch

from attnkit.backends.common.dropout import keep_mask, threshold

SEED = 0xFEDCBA9876543210


def kept(seed=1, share=0.3, batches=range(2), rows=range(256), keys=range(256)):
    return keep_mask(torch.tensor([seed]), share, batches, 4, rows, keys)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_it_is_the_function_of_the_native_kernels(tmp_path):
    (tmp_path / "common").mkdir()
    (tmp_path / "common" / "platform.h").write_text(
        "#define DEVICE\nusing u32 = unsigned; using u64 = unsigned long long;\n"
    )
    (tmp_path / "dropout.h").write_text((files("attnkit.csrc") / "common/dropout.h").read_text())
    (tmp_path / "main.cc").write_text(f"""
        #include "dropout.h"
        extern "C" int putchar(int);
        int main() {{
          for (u32 n = 0; n < 2 * 4 * 9 * 11; ++n) {{
            attnkit::Dropout d({SEED}ull, 70000 + n / 396, n / 99 % 4, {threshold(0.7)}u);
            putchar('0' + d.keeps(d.row_hash(100000 + n / 11 % 9), d.key_hash(5 + n % 11)));
          }}
        }}""")
    subprocess.run(["g++", "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    native = subprocess.run([tmp_path / "main"], check=True, capture_output=True).stdout.decode()
    ours = kept(SEED - 2**64, 0.7, range(70000, 70002), range(100000, 100009), range(5, 16))
    assert native == "".join(map(str, ours.flatten().int().tolist()))


@pytest.mark.parametrize("share", [0.0, 0.01, 0.3, 0.9])
def test_the_share_that_is_dropped(share):
    mask = kept(share=share)
    deviation = (share * (1 - share) / mask.numel()) ** 0.5
    assert abs((~mask).double().mean() - share) <= 4 * deviation


def test_neighbours_along_any_axis_or_seed_are_unrelated():
    signs = kept(share=0.5).double() * 2 - 1
    others = [signs.roll(1, axis) for axis in range(4)] + [signs.mT]
    others += [kept(seed, 0.5).double() * 2 - 1 for seed in (2, 1 + 2**32)]
    others += [signs.roll(1, 2) * signs.roll(1, 3) * signs.roll((1, 1), (2, 3))]
    # The transpose shares its diagonal, which is 1 entry in 256.
    assert max(abs((signs * other).mean()) for other in others) < 0.01


def test_a_tile_is_a_part_of_the_whole():
    tile = kept(batches=range(1, 2), rows=range(30, 70), keys=range(100, 256))
    assert torch.equal(tile, kept()[1:, :, 30:70, 100:])
