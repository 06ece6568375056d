import pytest
import torch


@pytest.fixture
def dtype(device):
    """flash-attn's users have 16-bit tensors; on a CPU, float32 shows smaller mistakes."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


@pytest.fixture
def randn(device, dtype):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=device, dtype=dtype)


@pytest.fixture
def ints(device):
    return lambda values: torch.tensor(values, dtype=torch.int32, device=device)
