from functools import cache
from itertools import product

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import attnkit
from attnkit.integrations.transformers import UnsupportedModelError, attention_forward, register

register()

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GQA = SIZES | {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
DECODERS = {
    "llama": GQA,
    "mistral": GQA | {"sliding_window": 5},
    "gemma2": GQA
    | {"sliding_window": 5, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gpt_oss": GQA | EXPERTS | {"sliding_window": 5, "num_local_experts": 2},
    "deepseek_v3": SIZES
    | EXPERTS
    | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 16}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "first_k_dense_replace": 2},
}
SEQ2SEQ = {"vocab_size": 64, "d_model": 64, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 4}
CONFIGS = DECODERS | {
    "bert": SIZES,
    "modernbert": SIZES | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    "t5": SEQ2SEQ,
    # These call the attention function but were never made to read SDPA's masks.
    "longt5": SEQ2SEQ | {"local_radius": 3},
    "splinter": SIZES,
    "deepseek_v4": SIZES
    | EXPERTS
    | {"head_dim": 16, "q_lora_rank": 16, "n_routed_experts": 2, "moe_intermediate_size": 16}
    | {"o_lora_rank": 16, "o_groups": 2, "num_hidden_layers": 4, "sliding_window": 5},
}


def build(family, implementation, device, **settings):
    config = AutoConfig.for_model(family, **CONFIGS.get(family, SIZES) | settings)
    auto = AutoModelForCausalLM if family in DECODERS else AutoModel
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation=implementation).eval()
    # At the usual initialisation all scores are near zero, and a lost softcap changes nothing.
    with torch.no_grad():
        for name, weights in model.named_parameters():
            if weights.dim() > 1 or "sinks" in name:
                spread = (
                    1 if weights.dim() == 1 or "bias" in name else 0.08 if "t5" in family else 0.2
                )
                weights.normal_(0, spread)
    return model.to(device)


@cache
def pair(family, device):
    return build(family, "attnkit", device), build(family, "eager", device)


def batch(device, padding=None, length=17):
    ids = torch.randint(3, 64, (2, length), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    if padding:
        mask[1, slice(6) if padding == "left" else slice(-6, None)] = 0
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def assert_close(found, expected):
    assert found.shape == expected.shape
    error, size = ((found - expected).abs().max().item(), expected.abs().max().item())
    assert error <= 2e-4 * size + 1e-6


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("family", CONFIGS)
def test_outputs_and_gradients_equal_eagers(family, padding, device, monkeypatch):
    calls = []

    def counted(*args, **kwargs):
        calls.append(1)
        return attention_forward(*args, **kwargs)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "attnkit", counted)
    inputs, results = batch(device, padding), []
    real = inputs["attention_mask"].bool()
    if "t5" in family:
        inputs["decoder_input_ids"], real = inputs["input_ids"][:, 6:11], ...
    for model in pair(family, device):
        model.zero_grad()
        out = model(**inputs)[0][real]
        out.sin().mean().backward()
        results.append([out, *(p.grad for p in model.parameters() if p.grad is not None)])
    assert len(calls) >= 2
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)


def generated_logits(model, inputs, cache_implementation):
    result = model.generate(
        **inputs,
        max_new_tokens=5,
        do_sample=False,
        cache_implementation=cache_implementation,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(result.logits)


@pytest.mark.parametrize("cache_implementation", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("family", DECODERS)
def test_generation_equals_eagers(family, padding, cache_implementation, device):
    inputs = batch(device, padding, 4 if padding is None else 9)
    assert_close(*(generated_logits(m, inputs, cache_implementation) for m in pair(family, device)))


@pytest.mark.parametrize("cache_implementation", ["dynamic", "static"])
def test_t5_generation_equals_eagers(cache_implementation, device):
    config = {"decoder_start_token_id": 0, "eos_token_id": None, **SEQ2SEQ}
    found = []
    for name in ("attnkit", "eager"):
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(
            AutoConfig.for_model("t5", **config), attn_implementation=name
        )
        inputs = batch(device, "right")
        found.append(generated_logits(model.to(device).eval(), inputs, cache_implementation))
    assert_close(*found)


def test_a_model_that_drops_queries_keeps_its_causality(device):
    """Gemma 4 cuts its last layers down to the rows whose logits are wanted."""
    sizes = GQA | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 16}
    sizes |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
    sizes["layer_types"] = ["sliding_attention", "full_attention"] * 2
    found = []
    for name in ("attnkit", "eager"):
        torch.manual_seed(0)
        config = AutoConfig.for_model("gemma4_text", **sizes)
        model = AutoModelForCausalLM.from_config(config, attn_implementation=name).to(device)
        found.append(model.eval()(**batch(device), logits_to_keep=4).logits)
    assert_close(*found)


def test_a_real_model_generates_as_eager_does(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="attnkit", dtype=torch.float32
        )
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    prompts = ["The capital of France is", "One, two, three, four, five, six, seven,"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
    found = [generated_logits(model.to(device), inputs, kind) for kind in ("dynamic", "static")]
    model.set_attn_implementation("eager")
    expected = generated_logits(model, inputs, "dynamic")
    assert tokenizer.decode(expected[0].argmax(-1)) == " Paris eight"
    for logits in found:
        assert_close(logits, expected)


@pytest.mark.parametrize(
    ("family", "how"),
    [
        *product(["llama", "mistral"], ["positions"]),
        *product(["llama", "mistral", "gpt_oss"], ["offsets", "offsets and weights"]),
    ],
)
def test_packed_documents_do_not_see_each_other(family, how, device):
    ours, eager = pair(family, device)
    ids = batch(device)["input_ids"][:1]
    offsets = torch.tensor([0, 10, 17], dtype=torch.int32, device=device)
    inputs = {"position_ids": torch.tensor([[*range(10), *range(7)]], device=device)}
    if how == "positions":
        inputs["use_cache"] = False
    else:
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        inputs |= {"max_length_q": 10, "max_length_k": 10, "output_attentions": "weights" in how}
    apart = torch.cat([eager(part).logits for part in ids.split(10, 1)], 1)
    assert_close(ours(ids, **inputs).logits, apart)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "bert"])
def test_output_attentions(family, device):
    inputs = batch(device, "right")
    ours, eager = (m(**inputs, output_attentions=True).attentions for m in pair(family, device))
    # A padded row may see no key at all, where eager spreads its weights evenly.
    assert_close(torch.stack(ours)[..., :11, :], torch.stack(eager)[..., :11, :])


def test_the_weights_show_the_calls_dropout(device):
    q, k, v = torch.randn(3, 1, 2, 24, 16, device=device)
    out, weights = attention_forward(torch.nn.Module(), q, k, v, None, 0.5, output_attentions=True)
    assert 0.4 < (weights != 0).sum() / (2 * 24 * 25 / 2) < 0.6
    assert_close(out, (weights @ v).transpose(1, 2))


def test_a_padded_model_compiles_into_one_graph(device):
    ours, eager = pair("llama", device)
    inputs = batch(device, "right") | {"use_cache": False}
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_close(compiled(**inputs).logits, eager(**inputs).logits)


@pytest.mark.parametrize("family", ["bloom", "mpt", "mpnet"])
def test_a_model_that_would_misread_the_mask_is_refused(family, device):
    with pytest.raises(UnsupportedModelError, match=f"{family} models .* attnkit"):
        build(family, "attnkit", device)(**batch(device))


def test_an_unknown_tensor_is_not_dropped(device):
    inputs = batch(device)
    with pytest.raises(attnkit.InputError, match="LlamaAttention passes indices"):
        pair("llama", device)[0](**inputs, indices=inputs["input_ids"])
