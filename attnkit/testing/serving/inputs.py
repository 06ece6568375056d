"""The arguments of a generated serving case.

Pages are shuffled. Page 0 and every slot that holds no key are NaN, and tables are padded with -1.
"""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attnkit.dispatch.mla_weights import Linear, MlaWeights, QuantizedLinear
from attnkit.dispatch.packed_caches import format_in
from attnkit.testing.cases import Shape
from attnkit.testing.inputs import Draw, guarded
from attnkit.testing.serving.cases import ServingCase
from attnkit.testing.serving.packed import pack

Arguments = dict[str, Any]


class _CacheDraw(Draw):
    case: ServingCase

    def indices(self, values: object) -> Tensor:
        dtype = self.rng.choice((torch.int32, torch.int32, torch.int64))
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    def pool(self, values: Tensor, head_major: bool = False) -> Tensor:
        if found := format_in(self.case.features):
            return self.packed_pool(values, found.token_bytes)
        values = values.to(getattr(torch, self.case.kv_dtype or self.case.dtype))
        if self.has("padded_pages"):
            return guarded(values.repeat(1, 2, 1, 1), self.device, self.case.storage)[
                :, : values.shape[1]
            ]
        if head_major and not self.has("indices"):
            return guarded(values.transpose(1, 2), self.device, self.case.storage).transpose(1, 2)
        return guarded(values, self.device, self.case.storage)

    def packed_pool(self, values: Tensor, token_bytes: int) -> Tensor:
        """With padding after each page, which is NaN in any format."""
        cache = pack(values, token_bytes, self.generator)
        padding = self.rng.choice((16, 576)) + -cache[0].numel() % 16
        pages = torch.nn.functional.pad(cache.flatten(1), (0, padding), value=255).to(self.device)
        return pages[:, :-padding].view(cache.shape)


class _AttentionDraw(_CacheDraw):
    def lengths(self) -> tuple[list[int], list[int]]:
        """Each sequence's numbers of queries and of keys."""
        rng, (batch, q_len, kv_len) = self.rng, self.shape
        pairs = [(q_len, kv_len)]
        for _ in range(batch - 1):
            keys = rng.choice((rng.randint(0, kv_len), rng.randint(0, kv_len), min(kv_len, 2), 0))
            pairs.append((rng.randint(1, q_len) if self.has("varlen") else q_len, keys))
        if self.has("varlen"):
            pairs += [(0, min(rng.choice((0, 5)), kv_len)), (1, rng.randint(0, kv_len))]
            rng.shuffle(pairs)
        return [rows for rows, _ in pairs], [keys for _, keys in pairs]

    def cache(self, keys: list[int], *dims: int) -> tuple[list[Tensor], Arguments]:
        """A pool for each of `dims`, and the arguments that say where the keys are."""
        rng, size = self.rng, self.case.page_size
        starts = [rng.choice((0, 3, 21, 70)) * self.has("kv_starts") for _ in keys]
        ends = [start + count for start, count in zip(starts, keys, strict=True)]
        table = torch.full((len(keys), max(ends) // size + rng.choice((1, 3))), -1)
        slots = torch.arange(table.shape[1] * size)
        used = (slots >= torch.tensor(starts)[:, None]) & (slots < torch.tensor(ends)[:, None])
        used = used.view(*table.shape, size)
        taken = used.any(2)
        count = int(taken.sum())
        table[taken] = 1 + torch.randperm(count + 1, generator=self.generator)[:count]
        filled = torch.zeros(count + 2, size, 1, 1, dtype=torch.bool)
        filled[table[taken], :, 0, 0] = used[taken]
        head_major = rng.random() < 0.3
        values = (self.normal(count + 2, size, self.kv_heads, dim) for dim in dims)
        where = {"block_table": self.indices(table), "kv_lengths": self.indices(ends)}
        steps = 30 if self.case.kv_dtype == "int8" else 1
        pools = [self.pool((rows * steps).where(filled, math.nan), head_major) for rows in values]
        for name in "kv" if self.has("page_scales") else ():
            scales = self.normal(count + 2, size, self.kv_heads).mul(0.4).exp() / steps
            stored = scales.where(filled[..., 0], math.nan).float()
            where[f"{name}_page_scales"] = guarded(stored, self.device, self.case.storage)
        where |= {"kv_starts": self.indices(starts)} if self.has("kv_starts") else {}
        return pools, where

    def shared_options(self) -> Arguments:
        options = self.options() | {"causal": self.has("causal")}
        del options["deterministic"]
        kv_len = self.shape.kv_len
        # A bound is only a hint, so a wrong one must do no harm.
        options["max_seqlen_k"] = self.rng.choice((None, kv_len, kv_len // 3))
        return options | {"batch_invariant": self.has("batch_invariant")}

    def queries(self, rows: list[int]) -> tuple[Tensor, Arguments]:
        """Their values, and the arguments that say how they are packed."""
        (batch, q_len, _), inner = self.shape, (self.heads, self.case.head_dim)
        if not self.has("varlen"):
            return self.normal(batch, q_len, *inner), {}
        q = self.normal(sum(rows) + self.rng.choice((0, 3)), *inner)
        q[sum(rows) :] = math.nan
        offsets, hint = (
            self.indices([0, *accumulate(rows)]),
            self.rng.choice((None, q_len, q_len, 1)),
        )
        return q, {"cu_seqlens_q": offsets, "max_seqlen_q": hint}

    def paged(self) -> Arguments:
        rng, case, q_len = self.rng, self.case, self.shape.q_len
        rows, keys = self.lengths()
        (k_pages, v_pages), where = self.cache(keys, case.head_dim, case.value_dim)
        arguments: Arguments = {"k_pages": k_pages, "v_pages": v_pages, **where}
        q, offsets = self.queries(rows)
        arguments |= offsets | self.positions() | self.shared_options()
        del arguments["q_offset"]
        if self.has("qq_bias"):
            size = q_len + rng.choice((0, 2))
            hidden = (torch.rand(size, size, generator=self.generator) < 0.3).fill_diagonal_(False)
            bias = self.normal(size, size).masked_fill(hidden, -math.inf)
            arguments["qq_bias"] = guarded(bias.float(), self.device)
        if self.has("mask_mod") and not self.has("causal") and case.seed % 2:
            # It becomes part of the mask function, and so adds no feature.
            arguments["causal"] = torch.arange(len(keys), device=self.device) % 2 == 0
        if self.has("prefix_ranges"):
            ranges = [self.ranges(*pair) for pair in zip(rows, keys, strict=True)]
            arguments["prefix_ranges"] = self.indices(ranges)
        return arguments | {"q": self.stored(q), "alibi_sqrt": self.has("alibi_sqrt")}

    def ranges(self, rows: int, keys: int) -> list[tuple[int, int]]:
        """One that reaches far back, one among the new tokens, and two that are ignored."""
        rng, first = self.rng, keys - rows
        back = (rng.randint(0, keys // 4), first + rows // 3)
        return [back, (0, 0), (first + rows // 2, keys + rng.choice((-2, -1, 9))), (keys, 0)]

    def mla_decode(self) -> Arguments:
        case, (rows, keys) = self.case, self.lengths()
        dims = (case.value_dim, case.head_dim - case.value_dim)
        split = self.rng.choice(((True, True), (True, True), (True, False), (False, True)))
        q_dims, k_dims = (dims if s and self.has("split_rope") else (sum(dims),) for s in split)
        queries, offsets = self.queries(rows)
        cache, where = self.cache(keys, *k_dims)
        if self.has("indices"):
            queries = queries.flatten(0, 1) if case.seed % 2 else queries
            where = self.listed_slots(where["block_table"].cpu(), keys, queries.shape[:-2])
            self.sequences = self.shape.batch * self.shape.q_len
        arguments = self.positions() | self.shared_options() | where | offsets
        del arguments["q_offset"]
        arguments.pop("v_scale", None)
        if arguments["scale"] is None:
            arguments["scale"] = 1.2 * case.head_dim**-0.5
        q = [self.stored(part) for part in queries.split(list(q_dims), -1)]
        for name, parts in (("q", q), ("cache", cache)):
            arguments[name] = parts[0] if len(parts) == 1 else tuple(parts)
        return arguments | {"value_dim": case.value_dim}

    def listed_slots(self, table: Tensor, keys: list[int], rows: tuple[int, ...]) -> Arguments:
        """Some of each sequence's keys, a few of them twice, with negative slots anywhere."""
        (batch, q_len, topk), size = self.shape, self.case.page_size
        draws, skips = torch.rand(2, batch, q_len, topk, generator=self.generator)
        chosen = (draws * torch.tensor(keys)[:, None, None]).long().flatten(1)
        slots = (table.gather(1, chosen // size) * size + chosen % size).view(draws.shape)
        slots[skips < 0.2], slots[skips < 0.02] = -1, -(2**31)
        # A whole tile of keys may be skipped, before any that is seen.
        slots[0, 0, : topk * 3 // 4] = -1
        slots, arguments = slots.view(*rows, topk), {}
        if self.rng.random() < 0.6:
            shape = self.rng.choice((rows, (*rows[:-1], 1)))
            counts = torch.randint(topk * 7 // 8, topk + 1, shape, generator=self.generator)
            slots = slots.masked_fill(torch.arange(topk) >= counts[..., None], 2**31 - 1)
            arguments["index_counts"] = self.indices(counts)
        if self.has("max_scores"):
            dtype = torch.float64 if self.dtype == torch.float64 else torch.float32
            blank = torch.full((*rows, self.heads), math.nan, dtype=dtype)
            arguments["max_scores"] = guarded(blank, self.device)
        return arguments | {"indices": self.indices(slots)}


class _WriteDraw(_CacheDraw):
    @property
    def page_count(self) -> int:
        return self.shape.q_len // self.case.page_size + 3

    def slots(self) -> Tensor:
        capacity, tokens = self.page_count * self.case.page_size, self.shape.q_len
        slots = torch.randperm(capacity, generator=self.generator)[:tokens]
        slots[2::5], slots[4::11] = -1, -self.case.page_size - 2
        return self.indices(slots)

    def angles(self, pairs: int) -> Arguments:
        angles = self.normal(self.shape.q_len, pairs) * 3
        dtype = self.dtype if self.case.seed % 2 else torch.float32
        cos, sin = (guarded(x.to(dtype), self.device) for x in (angles.cos(), angles.sin()))
        return {"cos": cos, "sin": sin, "interleaved": self.rng.random() < 0.5}

    def append(self) -> Arguments:
        rng, case, tokens = self.rng, self.case, self.shape.q_len
        arguments: Arguments = {"slots": self.slots(), "v": None, "v_pages": None}
        head_major = rng.random() < 0.3
        dims = {"k": case.head_dim} | ({} if self.has("keys_only") else {"v": case.value_dim})
        own_scales = self.has("page_scales") or format_in(case.features) is not None
        for name, dim in dims.items():
            spread = self.normal(tokens, self.heads, 1).mul(2).exp() if own_scales else 1
            arguments[name] = self.stored(self.normal(tokens, self.heads, dim) * spread)
            old = self.normal(self.page_count, case.page_size, self.heads, dim)
            arguments[f"{name}_pages"] = self.pool(old, head_major)
            if self.has("page_scales"):
                scales = guarded(old[..., 0].float(), self.device, case.storage)
                arguments[f"{name}_page_scales"] = scales
        if self.has("rotary"):
            arguments |= self.angles(rng.choice((case.head_dim // 2, max(case.head_dim // 5, 1))))
        if self.has("scales"):
            # The first saturates some values.
            arguments["k_scale"] = 2 / torch.finfo(arguments["k_pages"].dtype).max
            arguments["v_scale"] = self.uniform(0.1, 2.0, self.heads) if "v" in dims else None
        return arguments

    def linear(self, outputs: int, inputs: int, quantisation: str) -> Linear:
        weight = self.normal(outputs, inputs) * inputs**-0.5
        if not self.has("int8_weights") or quantisation == "plain":
            return self.stored(weight)
        step = weight.abs().amax(1) / 127
        weight = (weight / step[:, None]).round().to(torch.int8)
        stored = guarded(weight, self.device, self.case.storage)
        if quantisation != "per_tensor":
            return QuantizedLinear(stored, step.float().to(self.device))
        scale, offset = 0.03, 11
        bias = (self.normal(outputs) * 3000).int() - offset * weight.sum(1, dtype=torch.int32)
        descale = (step * scale).float().to(self.device)
        return QuantizedLinear(stored, descale, bias.to(self.device), scale, offset)

    def weights(self, width: int) -> MlaWeights:
        case, latent = self.case, self.case.value_dim
        rank, plain = (272, 128) if latent == 512 else (80, 48)
        down = "plain" if case.quantisation == "mixed" else case.quantisation
        return MlaWeights(
            self.linear(case.head_dim + rank, width, down),
            self.linear(self.heads * (plain + case.head_dim - latent), rank, case.quantisation),
            self.stored(self.normal(self.heads, plain, latent) * plain**-0.5),
            self.uniform(0.5, 1.5, rank).to(self.dtype),
            self.uniform(0.5, 1.5, latent).to(self.dtype),
            self.uniform(-0.5, 0.5, rank).to(self.dtype) if case.seed % 3 else None,
            self.rng.choice((1e-6, 0.1)),
        )

    def mla_preprocess(self) -> Arguments:
        case, pages, size = self.case, self.page_count, self.case.page_size
        latent, rope, width = case.value_dim, case.head_dim - case.value_dim, 304
        hidden = self.normal(self.shape.q_len, width)
        hidden[3::13] = 0
        arguments = {"hidden": self.stored(hidden), "weights": self.weights(width)}
        arguments |= self.angles(rope // 2) | {"slots": self.slots()}
        arguments |= {"latent_scale": 0.03} if self.has("scales") else {}
        if not self.has("split_rope"):
            return arguments | {"cache": self.pool(self.normal(pages, size, 1, case.head_dim))}
        layout, shapes = "split", [(size, 1, latent), (size, 1, rope)]
        if self.has("nz_cache"):
            layout, group = ("nz_int8", 32) if case.kv_dtype == "int8" else ("nz", 16)
            shapes = [(latent // group, size, group), (rope // 16, size, 16)]
        if layout == "nz_int8":
            arguments |= {"latent_scale": 0.025, "q_latent_scale": self.uniform(20, 45, self.heads)}
        arguments["cache"] = self.pool(self.normal(pages, *shapes[0]) * 9)
        store = self.pool if case.kv_dtype.startswith("float8") else self.stored
        arguments["rope_cache"] = store(self.normal(pages, *shapes[1]))
        return arguments | {"cache_layout": layout}


def make_arguments(case: ServingCase, shape: Shape, device: torch.device | str) -> Arguments:
    """The keywords of the public call of the case's op."""
    kind = _AttentionDraw if case.op in ("paged", "mla_decode") else _WriteDraw
    arguments: Arguments = getattr(kind(case, shape, torch.device(device)), case.op)()
    return arguments | {"backend": case.backend, "knobs": dict(case.knobs) or None}
