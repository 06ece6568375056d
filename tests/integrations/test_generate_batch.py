"""transformers' continuous batching gives the tokens that `eager` gives each prompt alone."""

from dataclasses import fields
from unittest import mock

import pytest
import torch
import transformers
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs
from transformers.generation.continuous_batching.model_runner import ModelRunner

from attnkit.integrations.transformers import batching
from tests.integrations.support import build, pair

CACHES = "transformers.generation.continuous_batching.cache_allocators"
NEW_TOKENS = 6
TOKENS = torch.randint(3, 64, (60,), generator=torch.Generator().manual_seed(2)).tolist()
# More than a step takes. The last begins as the second does, for two pages.
PROMPTS = [TOKENS[:3], TOKENS[3:26], TOKENS[26:27], TOKENS[27:37], TOKENS[3:20] + TOKENS[40:42]]


def generate(model, prompts=PROMPTS, **settings):
    kind = transformers.ContinuousBatchingConfig
    page = "page_size" if "page_size" in {field.name for field in fields(kind)} else "block_size"
    sizes = {page: 8, "num_blocks": 64, "max_batch_tokens": 16, "max_requests_per_batch": 4}
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        kind(**sizes, **settings),
        progress_bar=False,
    )
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return [result.generated_tokens for result in results.values()]


@torch.no_grad()
def assert_stock_tokens(found, stock, prompts=PROMPTS):
    for prompt, tokens in zip(prompts, found, strict=True):
        logits = stock(torch.tensor([prompt + tokens], device=stock.device)).logits
        assert len(tokens) == NEW_TOKENS
        assert tokens == logits[0, len(prompt) - 1 : -1].argmax(-1).tolist()


def counting(name):
    return mock.patch.object(batching, name, wraps=getattr(batching, name))


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_the_tokens_are_the_stock_ones(family, device):
    if family == "deepseek_v3":
        # Older releases cannot batch MLA under any attention.
        pytest.importorskip(f"{CACHES}.compressed_latents")
    model, stock = pair(family, device)
    with counting("varlen_attention") as packed, counting("paged_attention") as paged:
        found = generate(model)
    assert_stock_tokens(found, stock)
    assert packed.called
    assert paged.called == (family == "llama")
    assert model.config._attn_implementation == "attnkit"


def test_steps_padded_as_for_graphs(device):
    model, stock = pair("llama", device)
    padding = mock.PropertyMock(return_value=True)
    with (
        mock.patch.object(ModelRunner, "pad_inputs", padding, create=True),
        counting("append_kv") as stores,
    ):
        found = generate(model, PROMPTS[:3], kv_padding_interval_size=32)
    assert_stock_tokens(found, stock, PROMPTS[:3])
    assert any((call.args[4] < 0).any() for call in stores.call_args_list)


@pytest.mark.gpu
def test_a_busy_gpu_does_not_erase_the_first_step(device, monkeypatch):
    reset = ContinuousBatchingIOs.reset

    def late_reset(buffers):
        torch.cuda._sleep(10**8)
        reset(buffers)

    monkeypatch.setattr(ContinuousBatchingIOs, "reset", late_reset)
    model, stock = pair("llama", device)
    assert_stock_tokens(generate(model, kv_padding_interval_size=32), stock)


@pytest.mark.parametrize(
    ("config", "waits"),
    [
        (transformers.LlamaConfig(), False),
        (transformers.Gemma3TextConfig(), False),
        (transformers.LlamaConfig(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), True),
        (transformers.GptOssConfig(), True),
        (transformers.Qwen3MoeConfig(), True),
        (transformers.DeepseekV3Config(), True),
    ],
)
def test_graphs_are_not_the_default_for_a_model_that_waits_for_the_gpu(config, waits):
    assert batching.waits_for_the_gpu(config) == waits


def test_other_implementations_are_left_alone(device):
    with counting("varlen_attention") as packed, counting("paged_attention") as paged:
        found = generate(build("llama", "sdpa", device))
    assert_stock_tokens(found, pair("llama", device)[1])
    assert not packed.called
    assert not paged.called


def test_each_pass_over_a_step_reads_its_buffers_again():
    """A graph is captured from the second pass, and must hold the work that finds the slots."""
    q_offsets, k_offsets, table = map(torch.tensor, ([0, 1, 1], [0, 9, 9], [[4, 2], [-1, -1]]))

    def slots(layer):
        return batching._find_decodes(q_offsets, k_offsets, table, 8, layer).slots

    first = slots(0)
    assert slots(1) is first
    assert first.tolist() == [16, -1]
    k_offsets[1:] = 3
    assert slots(0).tolist() == [34, -1]
