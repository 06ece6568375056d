"""Rows that call attention as ordinary models do, against a plain call of torch's SDPA."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from typing_extensions import Self

import attnkit
from attnkit.bench import peers
from attnkit.bench.contestants import DeclinedError, call_options, describe_choice, is_ours
from attnkit.bench.timing import BRISK, Method, Pace
from attnkit.bench.workload import Entrants, Entry, Random, Workload, relative_error
from attnkit.testing import oracle

QUEUED_STEPS = 20
_DROPOUT, _SEED = 0.1, 7
_CHECKED = 2
"""How many batch entries and KV heads are held against float64."""


@dataclass(frozen=True)
class Everyday(Workload):
    """One attention layer of a model, on token-major inputs."""

    model: str
    batch: int
    length: int
    heads: int
    head_dim: int
    keys: int | None = None
    """The keys' length, in cross-attention."""
    kv_heads: int | None = None
    causal: bool = False
    mask: Literal["padding", "bias", "packed"] | None = None
    """A bias is `(1, H, Lq, Lk)` and learned. For packed sequences, torch gets a padded batch."""
    dropout: bool = False
    dtype: Literal["bfloat16", "float32", "autocast"] = "bfloat16"
    train: bool = False
    graph: bool = False

    @property
    def label(self) -> str:
        keys, kv_heads = (f"/{size}" if size else "" for size in (self.keys, self.kv_heads))
        words = [
            f"{self.model} {self.batch}x{self.length}{keys}x{self.heads}{kv_heads}x{self.head_dim}",
            self.causal and "causal",
            self.mask,
            self.dropout and "dropout",
            self.dtype != "bfloat16" and self.dtype,
        ]
        return ", ".join(word for word in words if isinstance(word, str))

    @property
    def unit(self) -> str:
        return "us"

    @property
    def method(self) -> Method:
        return "graph" if self.graph else "wall"

    @property
    def pace(self) -> Pace:
        return BRISK

    def tiny(self) -> Self:
        kv_heads = self.kv_heads and 2
        return replace(self, batch=3, length=24, heads=4, kv_heads=kv_heads, keys=self.keys and 7)

    def prepare(self, device: torch.device) -> Entrants:
        return _Inputs(self, device).entry


class _Inputs:
    def __init__(self, layer: Everyday, device: torch.device) -> None:
        self.layer, self.device = layer, device
        random = Random(device, torch.bfloat16 if layer.dtype == "bfloat16" else torch.float32)
        keys, kv_heads = layer.keys or layer.length, layer.kv_heads or layer.heads
        sides = (layer.length, layer.heads), (keys, kv_heads)
        q, k, grad_out, v = (
            random.normal(layer.batch, length, heads, layer.head_dim).transpose(1, 2)
            for length, heads in sides * 2
        )
        self.grad_out = grad_out.bfloat16() if layer.dtype == "autocast" else grad_out
        # From the whole length down to half of it.
        lengths = keys - torch.arange(layer.batch, device=device) * keys // (2 * layer.batch)
        self.real = torch.arange(keys, device=device) < lengths[:, None]
        self.offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
        self.padding = self.real[:, None, None] if layer.mask == "padding" else None
        bias = [random.normal(1, layer.heads, layer.length, keys)] if layer.mask == "bias" else []
        self.leaves = [tensor.requires_grad_(layer.train) for tensor in (q, k, v, *bias)]
        self.group = layer.heads // kv_heads

    def entry(self, name: str) -> Entry:
        layer = self.layer
        if not is_ours(name) and name != "torch":
            raise DeclinedError("does not run this row")
        packs = layer.mask == "packed" and is_ours(name)
        leaves, grad_out = self.leaves, self.grad_out
        if packs:
            leaves = [self._packed(leaf).requires_grad_(layer.train) for leaf in leaves]
            grad_out = self._packed(grad_out)
        attend, note = self._ours(name, leaves) if is_ours(name) else (self._sdpa(leaves), "")
        steps = 1 if layer.graph else QUEUED_STEPS

        def step() -> None:
            with self._autocast():
                for _ in range(steps):
                    out = attend()
                    if layer.train:
                        torch.autograd.grad(out, leaves, grad_out)

        def check() -> float:
            # Nothing tells which weights torch drops, so it is checked without dropout.
            seeded = {"dropout_seed": _SEED} if is_ours(name) else {"dropout_p": 0.0}
            with self._autocast():
                results = [attend(**seeded) if layer.dropout else attend()]
            if layer.train:
                pull = self._packed(self._pull) if packs else self._pull
                results += torch.autograd.grad(results[0], leaves, pull)
            results = [self._padded(result) if packs else result for result in results]
            return self._error(results, _DROPOUT if layer.dropout and is_ours(name) else 0.0)

        return Entry(step=step, check=check, work=steps, note=note)

    def _autocast(self) -> torch.autocast:
        # Autocast's cache is off. It would keep the casts of these leaf tensors, which it cannot do
        # for a real model's activations.
        enabled = self.layer.dtype == "autocast"
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def _ours(self, name: str, leaves: list[Tensor]) -> tuple[Callable[..., Any], str]:
        layer, arguments = self.layer, list[Any](leaves)
        function: Callable[..., Any] = attnkit.attention
        if layer.mask == "packed":
            function = attnkit.varlen_attention
            arguments += [self.offsets, self.offsets, layer.length, layer.length]
        elif layer.mask == "padding":
            arguments.append(self.padding)
        given = {"causal": layer.causal, "dropout_p": layer.dropout * _DROPOUT}
        options = {option: value for option, value in given.items() if value} | call_options(name)
        with self._autocast():
            ops = ("forward", "backward") if layer.train else ("forward",)
            note = "; ".join(describe_choice(*arguments, op=op, **options) for op in ops)
        return partial(function, *arguments, **options), note

    def _sdpa(self, leaves: list[Tensor]) -> Callable[..., Any]:
        layer = self.layer
        given = {
            "is_causal": layer.causal,
            "dropout_p": layer.dropout * _DROPOUT,
            "enable_gqa": self.group > 1,
        }
        options: dict[str, Any] = {option: value for option, value in given.items() if value}
        tensors: list[Any] = leaves if self.padding is None else [*leaves, self.padding]
        return partial(scaled_dot_product_attention, *tensors, **options)

    def _packed(self, tensor: Tensor) -> Tensor:
        return tensor.detach().transpose(1, 2)[self.real]

    def _padded(self, tensor: Tensor) -> Tensor:
        padded = tensor.new_zeros(*self.real.shape, *tensor.shape[1:])
        padded[self.real] = tensor.detach()
        return padded.transpose(1, 2)

    @cached_property
    def _counted(self) -> Tensor:
        """1 for the rows that are checked, else 0."""
        counted = torch.zeros_like(self.grad_out[..., :1])
        counted[:_CHECKED] = 1
        return counted * self.real[:, None, :, None] if self.layer.mask == "packed" else counted

    @cached_property
    def _pull(self) -> Tensor:
        return self.grad_out * self._counted

    def _sample(self, tensor: Tensor) -> Tensor:
        of_queries = tensor.shape[1] == self.layer.heads
        return tensor[:_CHECKED, : _CHECKED * (self.group if of_queries else 1)]

    def _error(self, results: list[Tensor], dropout_p: float) -> float:
        layer = self.layer
        leaves = [self._sample(x).detach().double().requires_grad_() for x in self.leaves]
        masks = [] if self.padding is None else [self.padding[:_CHECKED]]
        dropout = {"dropout_p": dropout_p, "dropout_seed": _SEED} if dropout_p else {}
        function: Callable[..., Any] = oracle
        out, _ = function(*leaves, *masks, causal=layer.causal, **dropout)
        exact = [out.detach() * self._sample(self._counted)]
        if layer.train:
            exact += torch.autograd.grad(out, leaves, self._sample(self._pull).double())
        found = [results[0] * self._counted, *results[1:]]
        return max(map(relative_error, map(self._sample, found), exact))


@dataclass(frozen=True)
class GrowingKeys(Workload):
    """Eager decoding from a contiguous cache, with one more key in each call."""

    shortest: int = 512
    longest: int = 4096

    @property
    def label(self) -> str:
        return f"Llama decode 1x1/{self.shortest}...{self.longest}x32/8x128"

    @property
    def unit(self) -> str:
        return "us"

    @property
    def method(self) -> Method:
        return "wall"

    @property
    def pace(self) -> Pace:
        return BRISK

    def tiny(self) -> Self:
        return replace(self, shortest=8, longest=40)

    def prepare(self, device: torch.device) -> Entrants:
        random = Random(device)
        q = random.normal(1, 1, 32, 128).transpose(1, 2)
        k, v = (random.normal(1, 8, self.longest, 128) for _ in "kv")

        def entry(name: str) -> Entry:
            attend: Callable[..., Any] = partial(scaled_dot_product_attention, enable_gqa=True)
            note, lengths = "", cycle(range(self.shortest, self.longest + 1))
            if is_ours(name):
                attend = partial(attnkit.attention, **call_options(name))
                note = describe_choice(q, k, v, **call_options(name))
            elif name not in ("torch", "fa2"):
                raise DeclinedError("does not run this row")

            def step() -> None:
                # The context is entered once for the whole loop, since entering it takes about as
                # long as a call.
                with sdpa_kernel(peers.SDPA_KERNELS[name]) if name == "fa2" else nullcontext():
                    for _ in range(QUEUED_STEPS):
                        length = next(lengths)
                        attend(q, k[:, :, :length], v[:, :, :length])

            def check() -> float:
                cache = k[:, :, : self.shortest], v[:, :, : self.shortest]
                out = (attend if is_ours(name) else peers.sdpa(name))(q, *cache)
                return relative_error(out, oracle(q, *cache)[0])

            return Entry(step=step, check=check, work=QUEUED_STEPS, note=note)

        return entry


LAYERS = (
    Everyday("ViT-B", 64, 197, 12, 64),
    Everyday("BERT", 32, 128, 12, 64, mask="padding", dropout=True),
    Everyday("BERT", 32, 512, 12, 64, mask="padding", dropout=True),
    Everyday("GPT-2", 8, 1024, 12, 64, causal=True, dropout=True),
    Everyday("GPT-2", 8, 1024, 12, 64, causal=True, dtype="autocast"),
    Everyday("Stable Diffusion", 8, 4096, 8, 40, keys=77),
    Everyday("Stable Diffusion", 8, 256, 8, 160, keys=77),
    Everyday("Swin", 4096, 49, 3, 32, mask="bias"),
    Everyday("AlphaFold", 256, 256, 4, 32, mask="bias"),
    Everyday("T5", 16, 512, 12, 64, mask="bias"),
    Everyday("ViT-B", 64, 197, 12, 64, dtype="float32"),
    Everyday("GPT-2", 8, 1024, 12, 64, causal=True, dtype="float32"),
    Everyday("Llama", 2, 4096, 32, 128, kv_heads=8, causal=True),
    Everyday("Flux", 1, 4608, 24, 128),
    Everyday("GPT-2", 16, 512, 12, 64, causal=True, mask="packed"),
)
