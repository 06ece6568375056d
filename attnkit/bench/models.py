"""Rows that run a random model under Hugging Face transformers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Self

import attnkit
from attnkit.bench.contestants import DeclinedError, call_options, is_ours
from attnkit.bench.timing import Method
from attnkit.bench.workload import Entrants, Entry, Random, Workload, relative_error

_VOCABULARY = 1024
_CHECKED_TOKENS = 1024
_BERT_TOKENS = 128
# The yardstick is the `eager` model, which rounds to bfloat16 in every layer too.
_TOLERANCE = 0.06


@dataclass(frozen=True)
class Llama(Workload):
    """A training step on sequences of `lengths`, or eager generation of `new_tokens` after them."""

    lengths: tuple[int, ...]
    new_tokens: int = 0
    heads: int = 32
    layers: int = 4

    @property
    def label(self) -> str:
        lengths = " and ".join(map(str, self.lengths))
        if self.new_tokens:
            return f"generation per token, {self.new_tokens} after {lengths}"
        return f"training step, {lengths} tokens" + ", padded" * (len(set(self.lengths)) > 1)

    @property
    def unit(self) -> str:
        return "ms"

    @property
    def method(self) -> Method:
        return "wall"

    def tiny(self) -> Self:
        lengths = tuple(length // 128 for length in self.lengths)
        return replace(self, lengths=lengths, new_tokens=min(self.new_tokens, 3), heads=4, layers=1)

    def prepare(self, device: torch.device) -> Entrants:
        if find_spec("transformers") is None:
            raise DeclinedError("needs the package transformers")
        model = _model(self.heads, self.layers, device)
        shape = len(self.lengths), max(self.lengths)
        ids = Random(device).permutation(shape[0] * shape[1]).view(shape) % _VOCABULARY
        lengths = torch.tensor(self.lengths, device=device)
        mask = (torch.arange(shape[1], device=device) < lengths[:, None]).long()

        def train(name: str) -> tuple[Tensor, Tensor]:
            with _running(model.train(), name):
                labels = ids.masked_fill(mask == 0, -100)
                result = model(ids, attention_mask=mask, labels=labels, use_cache=False)
                result.loss.backward()
            model.zero_grad()
            checked = min(_CHECKED_TOKENS, *self.lengths)
            return ids[:, :checked], result.logits[:, :checked]

        def generate(name: str) -> tuple[Tensor, Tensor]:
            with _running(model.eval(), name):
                result = model.generate(
                    ids,
                    attention_mask=mask,
                    max_new_tokens=self.new_tokens,
                    do_sample=False,
                    output_logits=True,
                    return_dict_in_generate=True,
                )
            return result.sequences[:, :-1], torch.stack(result.logits, 1)

        def check(step: Callable[[], tuple[Tensor, Tensor]]) -> float:
            tokens, logits = step()
            with _running(model, "eager"), torch.no_grad():
                expected = model(tokens, use_cache=False).logits[:, -logits.shape[1] :]
            return relative_error(logits, expected.double())

        def entry(name: str) -> Entry:
            _require_a_policy_or_torch(name)
            step = partial(generate if self.new_tokens else train, name)
            work = self.new_tokens or 1
            return Entry(step=step, check=partial(check, step), work=work, tolerance=_TOLERANCE)

        return entry


@dataclass(frozen=True)
class ContinuousBatching(Workload):
    """The Llama's `generate_batch`, on prompts of an eighth of `longest` up to `longest` tokens."""

    requests: int
    longest: int
    new_tokens: int
    heads: int = 32
    layers: int = 4

    @property
    def label(self) -> str:
        return f"generate_batch, {self.new_tokens} after {self.requests} of up to {self.longest}"

    @property
    def unit(self) -> str:
        return "tokens/s"

    @property
    def method(self) -> Method:
        return "wall"

    def tiny(self) -> Self:
        return replace(self, requests=2, longest=16, new_tokens=3, heads=4, layers=1)

    def prepare(self, device: torch.device) -> Entrants:
        if find_spec("transformers") is None:
            raise DeclinedError("needs the package transformers")
        from transformers import ContinuousBatchingConfig, GenerationConfig

        if not hasattr(ContinuousBatchingConfig, "auto_switch_to_flash"):
            raise DeclinedError("needs a transformers that can be kept on sdpa, from 5.19")
        # It would warn, in every step, that the manager is kept.
        logging.getLogger("ContinuousBatchingLogger").setLevel(logging.ERROR)
        model = _model(self.heads, self.layers, device).eval()
        ids = Random(device).permutation(self.requests * self.longest) % _VOCABULARY
        lengths = torch.linspace(self.longest // 8, self.longest, self.requests).int().tolist()
        rows = ids.view(self.requests, -1).tolist()
        prompts = [row[:length] for row, length in zip(rows, lengths, strict=True)]
        greedy = GenerationConfig(max_new_tokens=self.new_tokens, do_sample=False, eos_token_id=-1)  # type: ignore[no-untyped-call]
        pages = -(-(self.longest + self.new_tokens) // ContinuousBatchingConfig.page_size)
        settings = ContinuousBatchingConfig(
            num_blocks=2 * self.requests * pages,
            max_batch_tokens=4 * self.longest,
            # With sharing, every step but the first would find its prompts in the cache.
            allow_block_sharing=False,
            auto_switch_to_flash=False,
        )

        def generate(engine: Any) -> list[list[int]]:
            results = engine.generate_batch(
                prompts, greedy, settings, progress_bar=False, persistent_manager=True
            )
            return [result.generated_tokens for result in results.values()]

        @torch.no_grad()
        def check(engine: Any) -> float:
            """The worst error of a generated token, by the logits of the `eager` model.

            It is 0 for the token that `eager` would choose, and 1 for a token with the mean logit.
            """
            answers = generate(engine)
            if [len(answer) for answer in answers] != [self.new_tokens] * self.requests:
                return torch.inf
            errors = []
            for prompt, answer in (prompts[0], answers[0]), (prompts[-1], answers[-1]):
                tokens = torch.tensor([prompt + answer], device=device)
                with _running(model, "eager"):
                    logits = model(tokens).logits[0, len(prompt) - 1 : -1].float()
                best, chosen = logits.amax(1), logits.gather(1, tokens[:, len(prompt) :].T)[:, 0]
                errors.append(float(((best - chosen) / (best - logits.mean(1))).max()))
            return max(errors)

        def entry(name: str) -> Entry:
            _require_a_policy_or_torch(name)
            # A model keeps one manager, with its cache and its graphs.
            engine = deepcopy(model)
            engine.config._attn_implementation = "sdpa" if name == "torch" else "attnkit"
            if name != "torch" and (policy := call_options(name).get("policy")):
                # The manager runs the model in a thread of its own.
                engine.forward = attnkit.use_policy(policy)(engine.forward)
            return Entry(
                step=partial(generate, engine),
                check=partial(check, engine),
                work=self.requests * self.new_tokens,
                tolerance=_TOLERANCE,
            )

        return entry


@dataclass(frozen=True)
class Encoder(Workload):
    """An eager training step of BERT-base, padded and with dropout, or of ViT-B, under autocast."""

    kind: Literal["BERT-base", "ViT-B"]
    batch: int
    layers: int = 12

    @property
    def label(self) -> str:
        return f"{self.kind} {self.batch}x{_BERT_TOKENS if self.kind == 'BERT-base' else 197}"

    @property
    def unit(self) -> str:
        return "ms"

    @property
    def method(self) -> Method:
        return "wall"

    def tiny(self) -> Self:
        return replace(self, batch=1, layers=1)

    def prepare(self, device: torch.device) -> Entrants:
        if find_spec("transformers") is None:
            raise DeclinedError("needs the package transformers")
        import transformers

        from attnkit.integrations.transformers import register

        register()
        torch.manual_seed(0)
        with device:
            if self.kind == "ViT-B":
                config: Any = transformers.ViTConfig(num_hidden_layers=self.layers)
                inputs = {"pixel_values": torch.randn(self.batch, 3, 224, 224)}
            else:
                config = transformers.BertConfig(num_hidden_layers=self.layers)
                lengths = torch.linspace(_BERT_TOKENS // 2, _BERT_TOKENS, self.batch)
                inputs = {
                    "input_ids": torch.randint(_VOCABULARY, (self.batch, _BERT_TOKENS)),
                    "attention_mask": (torch.arange(_BERT_TOKENS) < lengths[:, None]).long(),
                }
            model = transformers.AutoModel.from_config(config)  # type: ignore[no-untyped-call]

        def states(name: str) -> Tensor:
            with _running(model, name), torch.autocast(device.type, torch.bfloat16):
                return model(**inputs).last_hidden_state  # type: ignore[no-any-return]

        def train(name: str) -> None:
            states(name)[..., 0].sum().backward()
            model.zero_grad()

        @torch.no_grad()
        def check(name: str) -> float:
            model.eval()
            error = relative_error(states(name), states("eager").double())
            model.train()
            return error

        def entry(name: str) -> Entry:
            _require_a_policy_or_torch(name)
            return Entry(
                step=partial(train, name), check=partial(check, name), work=1, tolerance=_TOLERANCE
            )

        return entry


def _require_a_policy_or_torch(name: str) -> None:
    if name != "torch" and not (is_ours(name) and set(call_options(name)) <= {"policy"}):
        raise DeclinedError("does not run this row")


@lru_cache(maxsize=1)
def _model(heads: int, layers: int, device: torch.device) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    from attnkit.integrations.transformers import register

    register()
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=128 * heads,
        intermediate_size=448 * heads,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        vocab_size=_VOCABULARY,
        max_position_embeddings=8192,
        pad_token_id=0,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]


@contextmanager
def _running(model: Any, name: str) -> Iterator[None]:
    implementation = {"torch": "sdpa", "eager": "eager"}.get(name, "attnkit")
    model.config._attn_implementation = implementation
    with ExitStack() as stack:
        if implementation == "attnkit" and (policy := call_options(name).get("policy")):
            stack.enter_context(attnkit.use_policy(policy))
        yield
