"""Trains a small GPT on packed documents twice: with attnkit, and with plain PyTorch attention.

Each document repeats a short motif of its own, so a model that let one document see another
would learn something else, and the two loss curves would part.

    python examples/train.py [--steps 200] [--compile]
"""

import argparse
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import attnkit

VOCABULARY, TOKENS, WIDTH, HEADS, KV_HEADS, HEAD_DIM = 32, 256, 128, 4, 2, 64
LONGEST = 40

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def attnkit_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
    out: Tensor = attnkit.varlen_attention(q, k, v, offsets, offsets, LONGEST, LONGEST, causal=True)
    return out


def plain_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
    document = torch.bucketize(torch.arange(len(q), device=q.device), offsets, right=True)
    visible = (document[:, None] == document).tril()
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * HEAD_DIM**-0.5
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


class Block(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.qkv = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        )
        self.out = nn.Linear(HEADS * HEAD_DIM, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], 1)
        x = x + self.out(self.attend(q, k, v, offsets).flatten(1))
        mixed: Tensor = self.mlp(x)
        return x + mixed


class GPT(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.ModuleList(Block(attend) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, positions: Tensor, offsets: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(positions)
        for block in self.blocks:
            x = block(x, offsets)
        logits: Tensor = self.head(x)
        return logits


def batches(device: torch.device) -> Iterator[list[Tensor]]:
    """Tokens, their positions, the documents' offsets and the next tokens."""
    generator = torch.Generator().manual_seed(0)
    while True:
        offsets, texts = [0], []
        while offsets[-1] < TOKENS:
            length = int(torch.randint(8, LONGEST + 1, (), generator=generator))
            length = min(length, TOKENS - offsets[-1])
            motif = torch.randint(VOCABULARY, (3,), generator=generator)
            texts.append(motif[torch.arange(length + 1) % 3])
            offsets.append(offsets[-1] + length)
        batch = (
            torch.cat([text[:-1] for text in texts]),
            torch.cat([torch.arange(len(text) - 1) for text in texts]),
            torch.tensor(offsets, dtype=torch.int32),
            torch.cat([text[1:] for text in texts]),
        )
        yield [tensor.to(device) for tensor in batch]


def train(attend: Attend, device: torch.device, compiled: bool = False) -> Iterator[float]:
    """The loss of each step. Every run starts from the same weights and sees the same data."""
    torch.manual_seed(0)
    model = GPT(attend).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    if compiled:
        model.compile(fullgraph=True, dynamic=True)
    for *inputs, targets in batches(device):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = nn.functional.cross_entropy(model(*inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT on packed documents.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compile", action="store_true", help="compile the attnkit model")
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    runs = train(attnkit_attention, device, arguments.compile), train(plain_attention, device)
    print("step  attnkit    plain")
    for step, ours, plain in zip(range(1, arguments.steps + 1), *runs, strict=False):
        if step % 10 == 0 or step in (1, arguments.steps):
            print(f"{step:4}  {ours:7.4f}  {plain:7.4f}", flush=True)


if __name__ == "__main__":
    main()
