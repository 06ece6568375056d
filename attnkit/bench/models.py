"""Rows that run a random Llama under Hugging Face transformers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any, Self

import torch
from torch import Tensor

import attnkit
from attnkit.bench.contestants import DeclinedError, call_options, is_ours
from attnkit.bench.timing import Method
from attnkit.bench.workload import Entrants, Entry, Random, Workload, relative_error

_VOCABULARY = 1024
_CHECKED_TOKENS = 1024
# The yardstick is the `eager` model, which rounds to bfloat16 in every layer too.
_TOLERANCE = 0.06


@dataclass(frozen=True)
class Llama(Workload):
    """A training step on sequences of `lengths`, or eager generation of `new_tokens` after them."""

    lengths: tuple[int, ...]
    new_tokens: int = 0
    heads: int = 32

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
        return replace(self, lengths=lengths, new_tokens=min(self.new_tokens, 3), heads=4)

    def prepare(self, device: torch.device) -> Entrants:
        if find_spec("transformers") is None:
            raise DeclinedError("needs the package transformers")
        model = _model(self.heads, device)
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
            if name != "torch" and not (is_ours(name) and set(call_options(name)) <= {"policy"}):
                raise DeclinedError("does not run this row")
            step = partial(generate if self.new_tokens else train, name)
            work = self.new_tokens or 1
            return Entry(step=step, check=partial(check, step), work=work, tolerance=_TOLERANCE)

        return entry


@lru_cache(maxsize=1)
def _model(heads: int, device: torch.device) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    from attnkit.integrations.transformers import register

    register()
    config = LlamaConfig(
        num_hidden_layers=4,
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
