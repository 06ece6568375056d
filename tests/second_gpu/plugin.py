"""Makes torch count devices through the CUDA runtime: NVML knows nothing of two_contexts.c."""

import torch

torch.cuda._device_count_nvml = lambda: -1
