"""Continuous batching over a paged cache, with the decode step in one CUDA graph.

    python examples/serve.py --requests 32

The model is a small transformer with random weights. Requests join the batch as soon as a seat and
enough pages are free, and leave it when they are done. Without a GPU the decode step runs eagerly.
"""

import argparse
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor, nn

import attnkit

VOCABULARY, WIDTH, LAYERS = 512, 256, 2
HEADS, KV_HEADS, HEAD_DIM = 8, 2, 64
PAGE = 16

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Takes a layer's number and its `q`, `k` and `v`, each `(tokens, heads, dim)`."""


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        )
        self.mix = nn.Linear(HEADS * HEAD_DIM, WIDTH)
        self.mlp = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, layer: int, attend: Attend) -> Tensor:
        q, k, v = self.qkv(x).unflatten(1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], 1)
        x = x + self.mix(attend(layer, q, k, v).flatten(1))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
        for weight in self.parameters():
            if weight.dim() == 2:
                # Large enough for the context to decide the next token.
                nn.init.normal_(weight, std=1.5 * weight.shape[1] ** -0.5)

    def forward(self, tokens: Tensor, attend: Attend) -> Tensor:
        x = self.embed(tokens)
        for layer, block in enumerate(self.blocks):
            x = block(x, layer, attend)
        return self.head(x)


def angles_at(positions: Tensor) -> tuple[Tensor, Tensor]:
    rates = 10000 ** -(torch.arange(0, HEAD_DIM, 2, device=positions.device) / HEAD_DIM)
    angles = positions[:, None] * rates
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


@dataclass
class Request:
    prompt: list[int]
    wanted: int
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)

    @property
    def pages_needed(self) -> int:
        return -(-(len(self.prompt) + self.wanted) // PAGE)

    def slot(self, position: int) -> int:
        return self.pages[position // PAGE] * PAGE + position % PAGE


class Engine:
    def __init__(self, model: Model, seats: int, pages: int, longest: int) -> None:
        self.model, self.seats, self.table_width = model, seats, min(-(-longest // PAGE), pages)
        like = model.embed.weight
        self.device = like.device
        self.cache = like.new_empty(LAYERS, 2, pages, PAGE, KV_HEADS, HEAD_DIM)
        self.free = list(range(pages))
        self.running: list[Request] = []
        # The graph reads these two tensors, so a step only overwrites them.
        self.step_inputs, self.step_table = self._decode_inputs()
        self.decode_step = self._captured(lambda: self._forward(self.step_inputs, self.step_table))

    def _forward(
        self, inputs: Tensor, table: Tensor, offsets: Tensor | None = None, longest: int = 1
    ) -> Tensor:
        """Each sequence's next token. `inputs` holds the new tokens, their positions and slots."""
        tokens, positions, slots = inputs
        last = slice(None) if offsets is None else offsets[1:] - 1
        lengths = positions[last] + 1
        cos, sin = angles_at(positions)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            k_pages, v_pages = self.cache[layer]
            attnkit.append_kv(k, v, k_pages, v_pages, slots, cos=cos, sin=sin)
            q, cache = rotate(q, cos, sin), (k_pages, v_pages, table, lengths)
            if offsets is None:
                return attnkit.paged_attention(q[:, None], *cache)[:, 0]
            return attnkit.paged_attention(q, *cache, cu_seqlens_q=offsets, max_seqlen_q=longest)

        return self.model(tokens, attend)[last].argmax(1)

    def _captured(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self.device.type != "cuda":
            return step
        step()  # Compiles the kernels, which cannot happen during a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def _ints(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _table(self, pages: list[list[int]]) -> Tensor:
        return self._ints([row + [-1] * (self.table_width - len(row)) for row in pages])

    def _decode_inputs(self) -> tuple[Tensor, Tensor]:
        # An empty seat has length 0, which reads nothing, and slot -1, which writes nothing.
        empty = self.seats - len(self.running)
        rows = [(r.answer[-1], r.length - 1, r.slot(r.length - 1)) for r in self.running]
        inputs = self._ints(rows + [(0, -1, -1)] * empty).T.contiguous()
        return inputs, self._table([r.pages for r in self.running] + [[]] * empty)

    def _admit(self, waiting: deque[Request]) -> list[Request]:
        admitted: list[Request] = []
        while waiting and len(self.running) + len(admitted) < self.seats:
            if waiting[0].pages_needed > len(self.free):
                break
            request = waiting.popleft()
            request.pages = [self.free.pop() for _ in range(request.pages_needed)]
            admitted.append(request)
        return admitted

    def _prefill(self, admitted: list[Request]) -> Tensor:
        """The new prompts and the running requests' next tokens, packed into one batch."""
        new = [range(r.length - 1, r.length) for r in self.running]
        new += [range(r.length) for r in admitted]
        self.running += admitted
        rows = []
        for request, positions in zip(self.running, new, strict=True):
            tokens = request.prompt + request.answer
            rows += [(tokens[position], position, request.slot(position)) for position in positions]
        offsets = self._ints([0, *accumulate(map(len, new))])
        table = self._table([r.pages for r in self.running])
        return self._forward(self._ints(rows).T, table, offsets, max(map(len, new)))

    def _decode(self) -> Tensor:
        inputs, table = self._decode_inputs()
        self.step_inputs.copy_(inputs)
        self.step_table.copy_(table)
        return self.decode_step()

    def serve(self, requests: list[Request]) -> int:
        """Fills in each request's answer, and returns the number of steps."""
        for request in requests:
            if not request.prompt or request.wanted < 1 or request.pages_needed > self.table_width:
                raise ValueError(f"a request must have from 2 to {self.table_width * PAGE} tokens")
        waiting, steps = deque(requests), 0
        while waiting or self.running:
            admitted = self._admit(waiting)
            tokens = self._prefill(admitted) if admitted else self._decode()
            for request, token in zip(self.running, tokens.tolist(), strict=False):
                request.answer.append(token)
                if len(request.answer) == request.wanted:
                    self.free += request.pages
            self.running = [r for r in self.running if len(r.answer) < r.wanted]
            steps += 1
        return steps


def random_requests(count: int) -> list[Request]:
    rng = random.Random(0)
    return [
        Request(rng.choices(range(VOCABULARY), k=rng.randint(1, 100)), rng.randint(1, 28))
        for _ in range(count)
    ]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description="Continuous batching over a paged cache.")
    parser.add_argument("--requests", type=int, default=32)
    count = parser.parse_args().requests
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    torch.manual_seed(0)
    engine = Engine(Model().to(device, dtype), seats=8, pages=48, longest=128)
    requests, start = random_requests(count), time.perf_counter()
    steps = engine.serve(requests)
    seconds, tokens = time.perf_counter() - start, sum(len(r.answer) for r in requests)
    print(f"{count} requests, {tokens} tokens, {steps} steps, {seconds:.2f} s on {device}")


if __name__ == "__main__":
    main()
