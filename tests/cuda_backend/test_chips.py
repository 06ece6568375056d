"""What stands in for an instruction that a chip lacks."""

import ctypes

import pytest
import torch

from attnkit.backends.cuda.chips import target_of
from attnkit.backends.cuda.compiler import Program

_WIDEN_ALL = """
extern "C" void widen_all(const unsigned *bytes, uint2 *pairs) {
  for (int i = 0; i < 64; ++i)
    pairs[i] = attnkit::widen_four<attnkit::Config::Element, attnkit::Float16>(bytes[i]);
}
"""


@pytest.mark.parametrize("arch", ["sm80"])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_every_fp8_value_is_widened_exactly_in_software(simulator, dtype):
    simulator.edit = lambda path, text: text + _WIDEN_ALL * (path == "cuda/formats.cuh")
    target = target_of(simulator.device)
    program = Program(path="cuda/formats.cuh", dtype=dtype, constants={}, target=target)
    stored, wide = torch.arange(256).byte(), torch.zeros(256).half()
    library = ctypes.CDLL(simulator.compile(program).decode())
    library.widen_all(*(ctypes.c_void_p(x.data_ptr()) for x in (stored, wide)))
    expected = stored.view(getattr(torch, dtype)).half()
    torch.testing.assert_close(wide, expected, rtol=0, atol=0, equal_nan=True)
