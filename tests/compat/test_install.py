"""`install()`, for programs that cannot be edited."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

import attnkit
from attnkit.compat import flash_attn

PROGRAM = """
import importlib.metadata, importlib.util, torch, transformers.utils.import_utils as probes

assert not probes.is_flash_attn_2_available()
MANUAL
attnkit.compat.flash_attn.install()

# What vLLM, xformers, Megatron, TransformerEngine and verl ask for.
import flash_attn.ops.triton.rotary
from flash_attn.bert_padding import index_first_axis, pad_input, rearrange, unpad_input
from flash_attn.flash_attn_interface import _flash_attn_varlen_backward, flash_attn_gpu
from flash_attn.layers.rotary import RotaryEmbedding
from flash_attn_2_cuda import varlen_bwd
from flash_attn_3.flash_attn_interface import _flash_attn_forward
from flash_attn_interface import flash_attn_with_kvcache

assert flash_attn.ops.triton.rotary.apply_rotary and rearrange == "einops'"
assert importlib.metadata.version("flash-attn") == flash_attn.__version__ == "2.8.3"
assert importlib.util.find_spec("flash_attn") and not importlib.util.find_spec("flash_attn_3._C")

# The rest of a package that is really installed.
from flash_attn.losses import loss
from flash_attn.ops.triton.layer_norm import norm
from flash_attn.cute import utils

import transformers

# transformers wants a GPU for FlashAttention.
probes.is_torch_cuda_available = lambda: True
sizes = dict(vocab_size=12, hidden_size=32, intermediate_size=8, num_hidden_layers=1)
sizes |= dict(num_attention_heads=2, num_key_value_heads=1, sliding_window=3, initializer_range=0.3)
ids, found = torch.arange(12).view(2, 6), []
for name in ("eager", "flash_attention_2", "flash_attention_3"):
    torch.manual_seed(0)
    config = transformers.MistralConfig(**sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation=name)
    assert model.config._attn_implementation == name
    found.append(model(ids, attention_mask=ids != 0)[0][ids != 0])
    torch.testing.assert_close(found[-1], found[0], atol=1e-4, rtol=1e-4)

if not importlib.util.find_spec("diffusers"):
    raise SystemExit

import diffusers
from diffusers.models.attention_dispatch import dispatch_attention_fn as attend

# diffusers wraps "_flash_3" in an operator for GPUs alone.
gpu = torch.cuda.is_available()
q, k, v = torch.randn(3, 1, 5, 2, 16, device="cuda" if gpu else "cpu")
for name in ["flash", "flash_varlen", "_flash_varlen_3"] + ["_flash_3"] * gpu:
    with diffusers.attention_backend(name):
        torch.testing.assert_close(attend(q, k, v), attend(q, k, v, backend="native"))
"""
# FlashAttention-4 adds this folder, and no `flash_attn/__init__.py`.
FOUR = {
    "flash_attn/cute/__init__.py": "import flash_attn.cute.utils as utils",
    "flash_attn/cute/utils.py": "",
}
INSTALLED = FOUR | {
    "einops.py": 'rearrange = "einops\'"',
    "flash_attn/__init__.py": "raise ImportError('undefined symbol')",
    "flash_attn-2.5.dist-info/METADATA": "Name: flash_attn\nVersion: 2.5",
    "flash_attn/losses.py": "loss = 1",
    "flash_attn/ops/__init__.py": "",
    "flash_attn/ops/triton/__init__.py": "",
    "flash_attn/ops/triton/layer_norm.py": "from flash_attn.losses import loss as norm",
}


def run_beside(files, program, folder):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(text)
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_libraries_find_what_they_import_and_run_on_it(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "integrations.md").read_text()
    (example,) = re.findall(r"```py\n(.*?)```", manual, re.DOTALL)
    run_beside(INSTALLED, PROGRAM.replace("MANUAL", example), tmp_path)


def test_flash_attention_4_may_be_imported_first(tmp_path):
    program = """
import flash_attn.cute as four, attnkit.compat.flash_attn as ours
ours.install()
import flash_attn.bert_padding
assert flash_attn.cute is four and flash_attn.flash_attn_func is ours.flash_attn_func
"""
    run_beside(FOUR, program, tmp_path)


def test_an_imported_flash_attn_is_not_replaced(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", ModuleType("flash_attn"))
    with pytest.raises(attnkit.AttnkitError, match="already imported"):
        flash_attn.install()
