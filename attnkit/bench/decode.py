"""Rows that decode from a cache of shuffled pages: `paged_attention` and `mla_decode`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from typing_extensions import Self

import attnkit
from attnkit.bench import peers, vllm_kernels
from attnkit.bench.contestants import DeclinedError, call_options, describe_choice, is_ours
from attnkit.bench.workload import (
    Entrants,
    Entry,
    Random,
    Workload,
    exact_rows,
    hiding,
    relative_error,
)

_SAMPLED_SEQUENCES = 6
_HEADS, _KV_HEADS, _HEAD_DIM = 32, 8, 128
_LATENT_DIM, _MLA_DIM = 512, 576
MLA_SCALE = 192**-0.5


class Pages:
    """A block table that scatters sequences of the given lengths over a pool."""

    def __init__(self, lengths: list[int], size: int, random: Random) -> None:
        self.lengths, self.size = lengths, size
        self.counts = [-(-length // size) for length in lengths]
        shuffled = random.permutation(sum(self.counts)).int()
        self.table = pad_sequence(list(shuffled.split(self.counts)), batch_first=True)
        self.kv_lengths = torch.tensor(lengths, dtype=torch.int32, device=random.device)
        self.sampled = sorted({0, *random.spread_out(_SAMPLED_SEQUENCES, len(lengths)).tolist()})

    def contiguous(self, pool: Tensor) -> Tensor:
        """An even batch's cache as `(B, Hk, L, D)`, stored token-major."""
        return pool[self.table].flatten(1, 2)[:, : self.lengths[0]].transpose(1, 2)

    def sequence(self, pool: Tensor, index: int) -> Tensor:
        """One sequence's keys or values, as float64 `(1, Hk, L, D)`."""
        # Bytes, because not every build can index FP8.
        pages = pool.view(torch.uint8)[self.table[index, : self.counts[index]]].view(pool.dtype)
        return pages.flatten(0, 1)[None, : self.lengths[index]].transpose(1, 2).double()

    def exact(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Causal attention of the sampled sequences, `(sequences, Lq, H, Dv)`."""
        outs = []
        for index in self.sampled:
            keys = torch.arange(self.lengths[index], device=q.device)
            bias = hiding(keys <= keys[-q.shape[1] :, None])
            rows = q[index, None].transpose(1, 2).double()
            cache = self.sequence(k, index), self.sequence(v, index)
            outs.append(exact_rows(rows, *cache, bias, scale))
        return torch.cat(outs).transpose(1, 2)

    def entry(self, step: Callable[[], Tensor], exact: Tensor, work: float, note: str) -> Entry:
        def check() -> float:
            return relative_error(step()[self.sampled], exact)

        return Entry(step=step, check=check, work=work, note=note)


@dataclass(frozen=True)
class Decode(Workload):
    """One new token for each sequence, with 32/8 heads of 128 on 16-token pages."""

    batch: int
    length: int
    longest: int | None = None
    """The first sequence's length, where it differs from the others'."""
    fp8: bool = False

    @property
    def label(self) -> str:
        if self.longest:
            return f"1x{self.longest} among {self.batch - 1}x{self.length}"
        return f"{self.batch}x{self.length}" + (", FP8 pages" if self.fp8 else "")

    @property
    def unit(self) -> str:
        return "us" if self.fp8 else "TB/s"

    def tiny(self) -> Self:
        return replace(self, batch=min(self.batch, 3), length=48, longest=self.longest and 144)

    def prepare(self, device: torch.device) -> Entrants:
        random = Random(device)
        lengths = [self.longest or self.length] + [self.length] * (self.batch - 1)
        pages = Pages(lengths, 16, random)
        q = random.normal(self.batch, 1, _HEADS, _HEAD_DIM)
        k, v = (random.normal(sum(pages.counts), pages.size, _KV_HEADS, _HEAD_DIM) for _ in "kv")
        if self.fp8:
            k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
        exact = pages.exact(q, k, v, _HEAD_DIM**-0.5)
        work = 1 if self.fp8 else 2 * sum(lengths) * _KV_HEADS * _HEAD_DIM * k.itemsize

        def ours(name: str, k: Tensor, v: Tensor) -> Entry:
            arguments = (q, k, v, pages.table, pages.kv_lengths)
            options: dict[str, Any] = dict(call_options(name), max_seqlen_k=max(lengths))
            note = describe_choice(*arguments, op="paged", **options)
            step = partial(attnkit.paged_attention, *arguments, **options)
            return pages.entry(step, exact, work, note)

        def entry(name: str) -> Entry | float:
            if is_ours(name):
                return ours(name, k, v)
            if name == "own-bf16" and self.fp8:
                return ours(name, k.bfloat16(), v.bfloat16())
            if name == "own-even" and self.longest:
                return Decode(self.batch, sum(lengths) // self.batch).prepare(device)("attnkit")
            if self.fp8 or self.longest or name not in ("fa3", "torch", *peers.SDPA_KERNELS):
                raise DeclinedError("does not run this row")
            attend = peers.flash(name, num_splits=0) if name == "fa3" else peers.sdpa(name)
            qkv = q.transpose(1, 2), pages.contiguous(k), pages.contiguous(v)
            return pages.entry(lambda: attend(*qkv).transpose(1, 2), exact, work, "contiguous")

        return entry


@dataclass(frozen=True)
class MlaDecode(Workload):
    """DeepSeek's absorbed decode on 64-token pages."""

    heads: int
    tokens: int = 1
    batch: int = 128
    length: int = 4096
    compute_bound: bool = False

    @property
    def label(self) -> str:
        tokens = f", {self.tokens} tokens" if self.tokens > 1 else ""
        return f"decode {self.batch}x{self.length}, {self.heads} heads{tokens}"

    @property
    def unit(self) -> str:
        return "TFLOP/s" if self.compute_bound else "TB/s"

    def tiny(self) -> Self:
        return replace(self, batch=2, length=128)

    def prepare(self, device: torch.device) -> Entrants:
        random = Random(device)
        pages = Pages([self.length] * self.batch, 64, random)
        q = random.normal(self.batch, self.tokens, self.heads, _MLA_DIM)
        cache = random.normal(sum(pages.counts), pages.size, 1, _MLA_DIM)
        exact = pages.exact(q, cache, cache[..., :_LATENT_DIM], MLA_SCALE)
        flops = 2 * self.tokens * self.heads * (_MLA_DIM + _LATENT_DIM)
        work = self.batch * self.length * (flops if self.compute_bound else _MLA_DIM * q.itemsize)

        def entry(name: str) -> Entry | float:
            if is_ours(name):
                arguments = (q, cache, pages.table, pages.kv_lengths)
                options: dict[str, Any] = dict(
                    call_options(name), scale=MLA_SCALE, max_seqlen_k=self.length
                )
                note = describe_choice(*arguments, op="mla_decode", **options)
                step = partial(attnkit.mla_decode, *arguments, **options)
                return pages.entry(step, exact, work, note)
            if name == "flashmla":
                tables = pages.table, pages.kv_lengths
                decode = vllm_kernels.dense_mla(q, cache, *tables, MLA_SCALE, causal=True)
                return pages.entry(lambda: decode()[0], exact, work, "")
            if name == "matmuls":
                step = partial(_two_matmuls, q, pages.contiguous(cache)[:, 0])
                return pages.entry(step, exact, work, "contiguous")
            if name == "cublas" and self.compute_bound:
                return _square_matmul(2 * self.length, random)
            if name == "cudnn" and not self.compute_bound:
                return Decode(self.batch // 2, self.length).prepare(device)(name)
            raise DeclinedError("does not run this row")

        return entry


def _two_matmuls(q: Tensor, cache: Tensor) -> Tensor:
    batch, tokens, heads, _ = q.shape
    scores = (q.flatten(1, 2) * MLA_SCALE) @ cache.mT
    for token in range(tokens - 1):
        scores[:, token * heads : (token + 1) * heads, token + 1 - tokens :].fill_(-math.inf)
    return (scores.softmax(-1) @ cache[..., :_LATENT_DIM]).view(batch, tokens, heads, -1)


def _square_matmul(size: int, random: Random) -> Entry:
    a, b = random.normal(size, size), random.normal(size, size)
    return Entry(
        step=lambda: a @ b.T,
        check=lambda: relative_error((a @ b.T)[-8:], a[-8:].double() @ b.double().T),
        work=2 * size**3,
        note=f"a square matmul of {size}",
    )
