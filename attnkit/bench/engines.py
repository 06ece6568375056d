"""Batches as a serving engine sends them: packed queries of any mix, and DeepSeek's sparse MLA."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from random import Random as HostRandom
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Self

import attnkit
from attnkit.bench import vllm_kernels
from attnkit.bench.contestants import DeclinedError, call_options, describe_choice, is_ours
from attnkit.bench.decode import MLA_SCALE, Pages
from attnkit.bench.timing import BRISK, Pace
from attnkit.bench.workload import (
    FP8_TOLERANCE,
    TOLERANCE,
    Entrants,
    Entry,
    Random,
    Workload,
    exact_rows,
    hiding,
    relative_error,
)
from attnkit.dispatch.packed_caches import CODE_DTYPE, FORMATS, VALUE_DIM

_SAMPLED_ROWS = 8
_FP8_SCALE = 0.75
_FA3_MOST_HEAD_DIM = 256


@dataclass(frozen=True)
class Requests:
    """`count` sequences of `queries` new tokens, whose lengths are drawn from a range."""

    count: int
    queries: int
    shortest: int
    longest: int | None = None

    def __str__(self) -> str:
        keys = f"{self.shortest}-{self.longest}" if self.longest else self.shortest
        return f"{self.count}x{self.queries} on {keys}"


@dataclass(frozen=True)
class Batch(Workload):
    """One causal `paged_attention` over shuffled pages of 16 tokens."""

    requests: tuple[Requests, ...]
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    window: int | None = None
    sinks: bool = False
    softcap: float | None = None
    fp8: Literal["pages", "pages and queries"] | None = None

    @property
    def label(self) -> str:
        parts = {
            " + ".join(map(str, self.requests)): True,
            f"{self.heads}/{self.kv_heads}x{self.head_dim}": True,
            f"window {self.window}": self.window,
            "sinks": self.sinks,
            "softcap": self.softcap,
            f"FP8 {self.fp8}": self.fp8,
        }
        return ", ".join(part for part, applies in parts.items() if applies)

    @property
    def unit(self) -> str:
        return "us"

    @property
    def pace(self) -> Pace:
        return BRISK

    def tiny(self) -> Self:
        requests = (Requests(min(r.count, 2), min(r.queries, 20), 24, 60) for r in self.requests)
        return replace(self, requests=tuple(requests), window=self.window and 16)

    def prepare(self, device: torch.device) -> Entrants:
        return _BatchInputs(self, Random(device)).entry


class _BatchInputs:
    def __init__(self, batch: Batch, random: Random) -> None:
        self.batch, draw = batch, HostRandom(0).randint
        each = [requests for requests in batch.requests for _ in range(requests.count)]
        self.queries = [requests.queries for requests in each]
        self.offsets = [0, *accumulate(self.queries)]
        self.pages = Pages([draw(r.shortest, r.longest or r.shortest) for r in each], 16, random)
        # FA3 reads FP8 pages only with FP8 queries. So every contestant gets queries that FP8 holds
        # exactly.
        stored = Random(random.device, CODE_DTYPE) if batch.fp8 else random
        self.q = stored.normal(self.offsets[-1], batch.heads, batch.head_dim)
        pool = sum(self.pages.counts), self.pages.size, batch.kv_heads, batch.head_dim
        self.k, self.v = stored.normal(*pool), stored.normal(*pool)
        self.scale = torch.full((), _FP8_SCALE, device=random.device)
        # The sinks are about as large as the LSE of a short window, so that the check notices a
        # kernel that ignores them.
        self.sinks = (random.normal(batch.heads) + 4).float() if batch.sinks else None
        firsts = accumulate((requests.count for requests in batch.requests[:-1]), initial=0)
        self.sampled_rows = {
            sequence: random.spread_out(_SAMPLED_ROWS, self.queries[sequence])
            for sequence in sorted({*firsts, *self.pages.sampled})
        }

    def entry(self, name: str) -> Entry:
        everything, fp8_queries = range(len(self.queries)), self.batch.fp8 == "pages and queries"
        note = ""
        if is_ours(name):
            arguments, options = self._call(everything, fp8_queries)
            options |= call_options(name)
            note = describe_choice(*arguments, op="paged", **options)
            calls = [partial(attnkit.paged_attention, *arguments, **options)]
        elif name == "own-split" and len(set(self.queries)) > 1:
            decodes = self.queries.count(self.queries[0])
            parts = (self._call(x, fp8_queries) for x in (range(decodes), everything[decodes:]))
            attend = partial(attnkit.paged_attention, **call_options(name))
            calls = [partial(attend, *arguments, **options) for arguments, options in parts]
        elif name in vllm_kernels.FA3_SPLITS and self.batch.head_dim <= _FA3_MOST_HEAD_DIM:
            fp8_queries, splits = bool(self.batch.fp8), vllm_kernels.FA3_SPLITS[name]
            arguments, options = self._call(everything, fp8_queries)
            calls = [partial(vllm_kernels.paged_fa3(*arguments, **options, num_splits=splits))]
        else:
            raise DeclinedError("does not run this row")

        def step() -> list[Any]:
            return [call() for call in calls]

        def check() -> float:
            tokens = [self.offsets[sequence] + rows for sequence, rows in self.sampled_rows.items()]
            return relative_error(torch.cat(step())[torch.cat(tokens)], self._exact)

        tolerance = FP8_TOLERANCE if fp8_queries else TOLERANCE
        return Entry(step=step, check=check, tolerance=tolerance, note=note)

    def _call(
        self, sequences: range, fp8_queries: bool
    ) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        """The arguments of `paged_attention` for some neighbouring sequences."""
        own, offsets = slice(sequences.start, sequences.stop), self.offsets[sequences.start :]
        q = self.q[offsets[0] : offsets[len(sequences)]]
        ends = [0, *accumulate(self.queries[own])]
        options = {
            "cu_seqlens_q": torch.tensor(ends, dtype=torch.int32, device=q.device),
            "max_seqlen_q": max(self.queries[own]),
            "max_seqlen_k": max(self.pages.lengths[own]),
            "window": self.batch.window and (self.batch.window - 1, 0),
            "softcap": self.batch.softcap,
            "sinks": self.sinks,
        }
        if self.batch.fp8:
            options |= {"k_scale": self.scale, "v_scale": self.scale}
        if fp8_queries:
            options["q_scale"] = torch.ones_like(self.scale)
        q = q if fp8_queries else q.bfloat16()
        return (q, self.k, self.v, self.pages.table[own], self.pages.kv_lengths[own]), options

    @cached_property
    def _exact(self) -> Tensor:
        return torch.cat([self._exact_rows(*sample) for sample in self.sampled_rows.items()])

    def _exact_rows(self, sequence: int, rows: Tensor) -> Tensor:
        batch, length = self.batch, self.pages.lengths[sequence]
        first, last = self.offsets[sequence : sequence + 2]
        q = self.q[first:last].double()[None, rows].transpose(1, 2)
        factor = _FP8_SCALE if batch.fp8 else 1
        k, v = (self.pages.sequence(pool, sequence) * factor for pool in (self.k, self.v))
        behind = rows[:, None] + length - (last - first) - torch.arange(length, device=rows.device)
        bias = hiding((behind >= 0) & (behind < (batch.window or length)))
        if self.sinks is not None:
            # A sink is one more key, of zeros, whose bias is the sink.
            k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
            sinks = self.sinks.double()[:, None, None].expand(-1, len(rows), 1)
            bias = torch.cat([bias.expand(batch.heads, -1, -1), sinks], 2)
        return exact_rows(q, k, v, bias, batch.head_dim**-0.5, batch.softcap)[0].transpose(0, 1)


@dataclass(frozen=True)
class SparseMla(Workload):
    """Each of `tokens` queries reads `topk` of `keys` slots, in pages of 64."""

    tokens: int
    topk: int
    keys: int
    heads: int = 128
    token_bytes: int | None = None
    """Of a packed FP8 cache. Without it the keys are 576 channels of bfloat16."""

    @property
    def label(self) -> str:
        packed = f", {self.token_bytes}-byte FP8" if self.token_bytes else ""
        return f"sparse MLA {self.tokens} on {self.topk} of {self.keys}, {self.heads} heads{packed}"

    @property
    def unit(self) -> str:
        return "us"

    @property
    def pace(self) -> Pace:
        return BRISK

    def tiny(self) -> Self:
        return replace(self, tokens=2, topk=128, keys=256)

    def prepare(self, device: torch.device) -> Entrants:
        random = Random(device)
        stored, keys = self._cache(random)
        q = random.normal(self.tokens, self.heads, keys.shape[1])
        ranks = torch.rand(self.tokens, self.keys, generator=random.generator, device=device)
        indices = ranks.topk(self.topk).indices.int()
        sampled = random.spread_out(_SAMPLED_ROWS, self.tokens)
        seen = keys[indices[sampled]].double()
        exact = (q[sampled].double() @ seen.mT * MLA_SCALE).softmax(2) @ seen[..., :VALUE_DIM]

        def entry(name: str) -> Entry:
            note = ""
            if is_ours(name):
                options: dict[str, Any] = dict(call_options(name), indices=indices, scale=MLA_SCALE)
                note = describe_choice(q, stored, op="mla_decode", **options)
                step: Any = partial(attnkit.mla_decode, q, stored, **options)
            elif name != "flashmla":
                raise DeclinedError("does not run this row")
            elif self.token_bytes:
                decode = vllm_kernels.sparse_mla(q[:, None], stored, indices[:, None], MLA_SCALE)
                step = partial(_first, decode)
            else:
                arguments = q, stored.flatten(0, 1), indices[:, None], MLA_SCALE
                step = partial(_first, vllm_kernels.sparse_mla_prefill(*arguments))

            def check() -> float:
                return relative_error(step()[sampled].view(exact.shape), exact)

            return Entry(step=step, check=check, note=note)

        return entry

    def _cache(self, random: Random) -> tuple[Tensor, Tensor]:
        """As it is stored, and the keys `(slots, D)` that it stands for."""
        pool = self.keys // 64, 64, 1
        if self.token_bytes is None:
            keys = random.normal(*pool, 576)
            return keys, keys.flatten(0, 2)
        (packed,) = (each for each in FORMATS if each.token_bytes == self.token_bytes)
        stored = torch.zeros(*pool, self.token_bytes, dtype=torch.uint8, device=random.device)
        codes, scales, rest = packed.parts(stored)
        exponents = random.normal(*scales.shape).round().clamp(-2, 0)
        scales.copy_(exponents + 127 if scales.dtype == torch.uint8 else exponents.exp2())
        codes.copy_(random.normal(*codes.shape))
        rest.copy_(random.normal(*rest.shape))
        coded = codes.bfloat16() * exponents.exp2().repeat_interleave(packed.group, 3)
        return stored, torch.cat([coded, rest], 3).flatten(0, 2)


def _first(call: Any) -> Any:
    return call()[0]
