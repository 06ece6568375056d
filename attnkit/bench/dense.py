"""Rows that call `attention`: forward or a training step, with masks and score features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Self

import attnkit
from attnkit.bench import peers
from attnkit.bench.contestants import (
    OWN_KERNELS,
    DeclinedError,
    call_options,
    describe_choice,
    is_ours,
)
from attnkit.bench.timing import Method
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

# Tokens out of 8,192. Uneven, so that no boundary falls on a tile's edge.
_DOCUMENTS = (700, 1900, 350, 2600, 1100, 542, 1000)
_UNPADDED = 5000
_SAMPLED_ROWS = 64
_TRAINING_WORK = 3.5


@dataclass(frozen=True)
class Dense(Workload):
    """Self-attention on inputs that are stored token-major, as a model gives them."""

    batch: int = 2
    length: int = 8192
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    value_dim: int | None = None
    causal: bool = False
    mask: Literal["documents", "causal", "padding"] | None = None
    """A bool tensor. `padding` hides the end of the last sequence's keys."""
    window: int | None = None
    """How many keys a causal row sees."""
    softcap: float | None = None
    alibi: bool = False
    dtype: str = "bfloat16"
    train: bool = False
    deterministic: bool = False

    @property
    def label(self) -> str:
        dims = f"{self.head_dim}/{self.value_dim}" if self.value_dim else self.head_dim
        words = [
            f"{self.batch}x{self.length}x{self.heads}/{self.kv_heads}x{dims}",
            self.causal and "causal",
            self.mask and f"{self.mask} mask",
            self.window and f"window {self.window}",
            self.softcap and "softcap",
            self.alibi and "alibi",
            self.dtype != "bfloat16" and self.dtype,
            self.train and "train",
            self.deterministic and "deterministic",
        ]
        return ", ".join(word for word in words if isinstance(word, str))

    @property
    def unit(self) -> str:
        return "TFLOP/s"

    @property
    def method(self) -> Method:
        return "events" if self.train else "graph"

    def tiny(self) -> Self:
        return replace(
            self,
            batch=min(self.batch, 2),
            length=min(self.length, 160),
            heads=2 * self.heads // self.kv_heads,
            kv_heads=2,
            window=self.window and 40,
        )

    def prepare(self, device: torch.device) -> Entrants:
        return self.inputs(device).entry

    def inputs(self, device: torch.device) -> "DenseInputs":
        return DenseInputs(self, device)


class DenseInputs:
    """The tensors of a dense row, and each contestant's way to run them."""

    def __init__(self, shape: Dense, device: torch.device) -> None:
        self.shape, self.device = shape, device
        self.random = Random(device, getattr(torch, shape.dtype))
        self.fp8 = self.random.dtype.itemsize == 1
        self.value_dim = shape.value_dim or shape.head_dim
        self.qkv = tuple(
            self._token_major(heads, dim).requires_grad_(shape.train)
            for heads, dim in [
                (shape.heads, shape.head_dim),
                (shape.kv_heads, shape.head_dim),
                (shape.kv_heads, self.value_dim),
            ]
        )
        self.grad_out = self._token_major(shape.heads, self.value_dim) if shape.train else None
        self.slopes = attnkit.alibi_slopes(shape.heads).to(device) if shape.alibi else None
        self.positions = torch.arange(shape.length, device=device)
        self.rows = self.random.spread_out(_SAMPLED_ROWS, shape.length)
        self.first, self.stop = self._spans()
        self.learned: tuple[Tensor, ...] = ()
        """Further tensors that get a gradient."""

    def _token_major(self, heads: int, dim: int) -> Tensor:
        return self.random.normal(self.shape.batch, self.shape.length, heads, dim).transpose(1, 2)

    def _spans(self) -> tuple[Tensor, Tensor]:
        """Row `i` of sequence `b` sees the keys from `first[i]` to before `stop[b, i]`."""
        shape, rows = self.shape, self.positions
        first, stop = torch.zeros_like(rows), torch.full_like(rows, shape.length)
        if shape.causal or shape.mask in ("causal", "documents"):
            stop = rows + 1
        if shape.window:
            first = (rows + 1 - shape.window).clamp(min=0)
        if shape.mask == "documents":
            for end in accumulate(_DOCUMENTS[:-1]):
                start = end * shape.length // sum(_DOCUMENTS)
                first[start:] = start
        stop = stop.repeat(shape.batch, 1)
        if shape.mask == "padding":
            stop[-1] = _UNPADDED * shape.length // sum(_DOCUMENTS)
        return first, stop

    def _visible(self, rows: Tensor, sequences: int) -> Tensor:
        keys = self.positions
        return (keys >= self.first[rows, None]) & (keys < self.stop[:sequences, None, rows, None])

    @cached_property
    def mask(self) -> Tensor | None:
        if self.shape.mask == "padding":
            return self._visible(self.positions[:1], self.shape.batch)
        return self._visible(self.positions, 1) if self.shape.mask else None

    def _bias(self, *learned: Tensor) -> Tensor:
        """What is added to the sampled rows' scores, in float64."""
        bias = hiding(self._visible(self.rows, self.shape.batch))
        if self.slopes is None:
            return bias
        distance = (self.rows[:, None] - self.positions).abs()
        return bias - self.slopes.double()[:, None, None] * distance

    @cached_property
    def _exact(self) -> list[Tensor]:
        """Output and dQ on the sampled rows; dK and dV if only those rows have a gradient."""
        shape, rows = self.shape, self.rows
        q, k, v = (x.detach() for x in self.qkv)
        q = q.float()[:, :, rows]
        q, k, v = (x.double().requires_grad_(shape.train) for x in (q, k, v))
        learned = [x.detach().double().requires_grad_() for x in self.learned]
        out = exact_rows(q, k, v, self._bias(*learned), shape.head_dim**-0.5, shape.softcap)
        if self.grad_out is None:
            return [out]
        grads = torch.autograd.grad(out, (q, k, v, *learned), self.grad_out[:, :, rows].double())
        return [out.detach(), *grads]

    def error_of(self, attend: peers.Attend) -> float:
        out = attend(*self.qkv)
        got = [out[:, :, self.rows]]
        if self.grad_out is not None:
            sampled = torch.zeros_like(self.grad_out)
            sampled[:, :, self.rows] = self.grad_out[:, :, self.rows]
            dq, *others = torch.autograd.grad(out, self.qkv + self.learned, sampled)
            got += [dq[:, :, self.rows], *others]
        return max(map(relative_error, got, self._exact))

    def run(self, attend: peers.Attend) -> tuple[Tensor, ...]:
        """One forward pass or training step, and the tensors that it returns."""
        out = attend(*self.qkv)
        if self.grad_out is None:
            return (out,)
        return out, *torch.autograd.grad(out, self.qkv + self.learned, self.grad_out)

    def options(self, name: str) -> dict[str, Any]:
        """The keyword arguments of `attention` for one of our contestants."""
        shape = self.shape
        options = {
            "mask": self.mask,
            "causal": shape.causal or None,
            "window": (shape.window - 1, 0) if shape.window else None,
            "softcap": shape.softcap,
            "alibi_slopes": self.slopes,
            "deterministic": shape.deterministic or None,
        }
        given = {option: value for option, value in options.items() if value is not None}
        return given | call_options(name)

    def entry(self, name: str) -> Entry:
        shape, note = self.shape, ""
        if name == "own-bf16" and self.fp8:
            return DenseInputs(replace(shape, dtype="bfloat16"), self.device).entry(OWN_KERNELS)
        attend: peers.Attend
        if is_ours(name):
            attend, note = self._ours(self.options(name))
        else:
            attend = self._peer(name)
        flops = 2 * shape.heads * self._pairs() * (shape.head_dim + self.value_dim)
        return Entry(
            step=partial(self.run, attend),
            check=partial(self.error_of, attend),
            work=flops * (_TRAINING_WORK if shape.train else 1),
            tolerance=FP8_TOLERANCE if self.fp8 else TOLERANCE,
            note=note,
        )

    def _ours(self, options: dict[str, Any]) -> tuple[peers.Attend, str]:
        return partial(attnkit.attention, **options), self._choices(self.qkv, options)

    def _choices(self, qkv: Sequence[Tensor], options: dict[str, Any]) -> str:
        ops = ("forward", "backward") if self.shape.train else ("forward",)
        return "; ".join(describe_choice(*qkv, op=op, **options) for op in ops)

    def _pairs(self) -> int:
        """The number of query-key pairs that count as work."""
        return int((self.stop - self.first).sum())

    def _peer(self, name: str) -> peers.Attend:
        shape = self.shape
        plain_scores = not (shape.window or shape.softcap or shape.alibi)
        if name == "flex" and not self.fp8:
            return self._flex()
        if (name == "torch" or name in peers.SDPA_KERNELS) and plain_scores and not self.fp8:
            return peers.sdpa(name, mask=self.mask, causal=shape.causal)
        if self._suits_flash(name) and plain_scores and not shape.mask:
            return peers.flash(name, causal=shape.causal, deterministic=shape.deterministic)
        if name == "own-causal" and shape.mask == "causal":
            return partial(attnkit.attention, causal=True, **call_options(name))
        if name == "own-varlen" and shape.mask == "padding":
            return self._varlen(call_options(name))
        raise DeclinedError("does not run this row")

    def _suits_flash(self, name: str) -> bool:
        return not self.shape.train if name == "fa3" else name == "flash-attn-4" and not self.fp8

    def _varlen(self, options: dict[str, Any]) -> peers.Attend:
        batch, length = self.shape.batch, self.shape.length
        cu_q = torch.arange(batch + 1, device=self.device, dtype=torch.int32) * length
        cu_k = torch.cat([cu_q[:1], self.stop[:, 0].cumsum(0).int()])

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
            out: Tensor = attnkit.varlen_attention(q, k, v, cu_q, cu_k, length, length, **options)
            return out.view(batch, length, *out.shape[1:]).transpose(1, 2)

        return attend

    def _flex(self) -> peers.Attend:
        shape, first, slopes = self.shape, self.first.int(), self.slopes
        lengths = self.stop[:, 0].int().contiguous()
        window, softcap, mask = shape.window, shape.softcap, shape.mask

        def keep(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            if mask == "padding":
                return j < lengths[b]
            if mask == "documents":
                return (j <= i) & (j >= first[i])
            return (j <= i) & (i - j < window) if window else j <= i

        def score(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            if softcap:
                s = softcap * torch.tanh(s / softcap)
            return s if slopes is None else s - slopes[h] * (i - j).abs()

        blocks, batch = None, shape.batch if mask == "padding" else 1
        if shape.causal or mask:
            blocks = peers.block_mask(keep, shape.length, self.device, batch)
        return peers.flex(blocks, score if softcap or shape.alibi else None)


@dataclass(frozen=True)
class CallOverhead(Dense):
    """The host's time for an eager call whose kernel takes next to none."""

    @property
    def unit(self) -> str:
        return "us"

    @property
    def method(self) -> Method:
        return "wall"

    def prepare(self, device: torch.device) -> Entrants:
        inputs = DenseInputs(self, device)
        return lambda name: replace(inputs.entry(name), work=1)
